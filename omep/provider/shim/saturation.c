/* Whether ONNX Runtime's integer GEMM saturates on this CPU. Its library, MLAS, multiplies uint8
 * by int8 with vpmaddubsw, which clamps the sum of each pair to int16, in the AVX2 and AVX-512
 * kernels that lack VNNI. Its other kernels are exact. */

#ifdef __x86_64__
#include <cpuid.h>

static bool has_bits(unsigned word, unsigned bits) { return (word & bits) == bits; }

/* The register states that the system saves, without which their instructions cannot be used. */
static unsigned saved_registers(void) {
  unsigned low, high;
  __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool mlas_saturates_bytes(void) {
  enum { YMM_STATE = 0x06, ZMM_STATE = 0xE0 };
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_bits(c, bit_OSXSAVE | bit_AVX | bit_FMA))
    return false;
  const unsigned saved = saved_registers();
  if (!has_bits(saved, YMM_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
    return false;
  if (has_bits(saved, ZMM_STATE) &&
      has_bits(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
    return !(c & bit_AVX512VNNI);
  __cpuid_count(7, 1, a, b, c, d);
  return !(a & bit_AVXVNNI);
}
#else
static bool mlas_saturates_bytes(void) { return false; }
#endif
