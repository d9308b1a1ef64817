/* float16 and bfloat16, which are storage: they are held as 16 bits, and computed with as float32.
 * Narrowing rounds to the nearest value with ties to even, and keeps NaN, infinities and
 * subnormal numbers. */
#ifndef OMEP_HALVES_H
#define OMEP_HALVES_H

#include "simd/vector.h"

typedef uint16_t f16, bf16;

#if defined(__F16C__) || defined(__aarch64__)

/* Each conversion is one instruction. Elsewhere the compiler would call a library. */
typedef _Float16 vfloat16 __attribute__((ext_vector_type(LANES)));

INLINE vf32 widen_f16(vu16 bits) { return CONVERT((vfloat16)bits, vf32); }
INLINE vu16 narrow_f16(vf32 x) { return (vu16)CONVERT(x, vfloat16); }

#else

/* What float32's exponent field has more than float16's, for the same number. */
#define F16_REBIAS ((127u - 15u) << 23)

INLINE vf32 widen_f16(vu16 bits) {
  const vu32 wide = CONVERT(bits, vu32), size = wide & 0x7fffu;
  const vu32 normal = (size << 13) + (size >= 0x7c00u ? (vu32)(2 * F16_REBIAS) : (vu32)F16_REBIAS);
  const vu32 subnormal = (vu32)(CONVERT((vi32)size, vf32) * 0x1p-24f);
  return (vf32)((size < 0x400u ? subnormal : normal) | (wide ^ size) << 16);
}

INLINE vu16 narrow_f16(vf32 x) {
  const vu32 size = (vu32)x & 0x7fffffffu;
  const vu32 normal = (size - F16_REBIAS + 0xfffu + (size >> 13 & 1u)) >> 13;
  /* The last place of 0.5 is that of a subnormal float16, so the addition does the rounding. */
  const vu32 subnormal = (vu32)((vf32)size + 0.5f) - (vu32)(vf32)0.5f;
  const vu32 too_large = x == x ? (vu32)0x7c00u : (vu32)0x7e00u;
  const vu32 bits = (vf32)size < 0x1p-14f ? subnormal : (vf32)size < 0x1p16f ? normal : too_large;
  return CONVERT(bits | ((vu32)x ^ size) >> 16, vu16);
}

#endif

/* The nearest bfloat16, in the upper half of each word, with the lower half 0. The instruction
 * of AVX-512 BF16 would flush subnormal numbers. */
INLINE vu32 round_to_bf16(vf32 x) {
  const vu32 bits = (vu32)x;
  return (x == x ? bits + 0x7fffu + (bits >> 16 & 1u) : bits | 0x400000u) & 0xffff0000u;
}

INLINE vf32 widen_bf16(vu16 bits) { return (vf32)(CONVERT(bits, vu32) << 16); }
INLINE vu16 narrow_bf16(vf32 x) { return CONVERT(round_to_bf16(x) >> 16, vu16); }

/* For a dot product, which takes subnormal numbers for 0 anyway. What would round up to infinity
 * is cut off instead. */
INLINE vu16 bf16_factor(vf32 x) {
  x = __builtin_elementwise_abs(x) > 0x1.fep127f ? (vf32)((vu32)x & 0xffff0000u) : x;
#if defined(__AVX512BF16__) && LANES == 16
  vu16 bits;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(bits) : "v"(x));
  return bits;
#else
  return narrow_bf16(x);
#endif
}

INLINE vf32 load_f16(const f16 *from, int n) { return widen_f16(load_u16(from, n)); }
INLINE vf32 load_bf16(const bf16 *from, int n) { return widen_bf16(load_u16(from, n)); }
INLINE void store_f16(f16 *to, int n, vf32 x) { store_u16(to, n, narrow_f16(x)); }
INLINE void store_bf16(bf16 *to, int n, vf32 x) { store_u16(to, n, narrow_bf16(x)); }

#endif
