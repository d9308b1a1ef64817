/* A test double of AVX-512's bf16 dot product, so that any CPU can test the code around it. */
#include "simd/vector.h"

#if !(defined(__AVX512BF16__) && LANES == 16)
INLINE vf32 dot_bf16(vf32 sum, vi32 a, vi32 b) {
  sum += (vf32)(a & ~0xffff) * (vf32)(b & ~0xffff);
  return sum + (vf32)(a << 16) * (vf32)(b << 16);
}
#endif
