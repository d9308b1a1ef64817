/* Dot products within each 32-bit lane. On x86 they are assembly, because from intrinsics the
 * compiler splits fused instructions and spills the sums. */
#ifndef OMEP_DOTS_H
#define OMEP_DOTS_H

#include "simd/vector.h"

#if defined(__AVX512F__) ? LANES == 16 : defined(__AVX2__) && LANES == 8
#define IS_NATIVE_X86
#if defined(__AVX512VNNI__)
#define VNNI ""
#elif defined(__AVXVNNI__) && LANES == 8
#define VNNI "%{vex%} "
#endif
#endif

INLINE vi32 dot_shorts(vi32 sum, vi32 a, vi32 b) {
#if defined(VNNI)
  __asm__(VNNI "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(IS_NATIVE_X86)
  vi32 pairs;
  __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
#else
  sum += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  return sum;
}

#ifdef IS_NATIVE_X86
/* The bytes of `a` are unsigned, and those of `b` signed. Each pair of products saturates at int16,
 * exactly as it does in ORT on a CPU without VNNI. */
INLINE vi32 pairs_of_bytes(vi32 a, vi32 b) {
  vi32 pairs;
  __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b));
  return pairs;
}

INLINE vi32 pairs_of_shorts(vi32 a, vi32 b) {
  vi32 pairs;
  __asm__("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b));
  return pairs;
}

/* Sums the pairs of bytes, or with VNNI the exact products. */
INLINE vi32 dot_bytes(vi32 sum, vi32 a, vi32 b) {
#ifdef VNNI
  __asm__(VNNI "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  static const vi32 ones = 0x10001;
  vi32 pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(pairs)
          : "v"(a), "v"(b), "m"(ones));
#endif
  return sum;
}
#endif

/* The nearest bf16, in the upper half of each word. Ties go away from zero. */
INLINE vu32 bf16_of(vf32 x) { return x == x ? ((vu32)x + 0x8000) & 0xffff0000 : 0x7fc00000; }

/* One word for each lane of the two. */
INLINE vf32 bf16_pairs(vf32 first, vf32 second) {
  return (vf32)(bf16_of(first) >> 16 | bf16_of(second));
}

INLINE vf32 dot_bf16(vf32 sum, vi32 a, vi32 b) {
#if defined(__AVX512BF16__) && LANES == 16
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += (vf32)(a & ~0xffff) * (vf32)(b & ~0xffff);
  sum += (vf32)(a << 16) * (vf32)(b << 16);
#endif
  return sum;
}

#endif
