/* Dot products within each 32-bit lane. On x86 they are assembly, because from intrinsics the
 * compiler splits fused instructions and spills the sums. */
#ifndef OMEP_DOTS_H
#define OMEP_DOTS_H

#include "simd/halves.h"

#if defined(__AVX512F__) ? LANES == 16 : defined(__AVX2__) && LANES == 8
#define IS_NATIVE_X86
#if defined(__AVX512VNNI__)
#define VNNI ""
#elif defined(__AVXVNNI__) && LANES == 8
#define VNNI "%{vex%} "
#endif
#endif

/* Two int16 in each 32-bit lane. */
typedef int16_t vpairs __attribute__((ext_vector_type(2 * LANES)));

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

/* The bytes of `a` are unsigned, and those of `b` signed. Each pair of products saturates at int16,
 * exactly as it does in ORT on a CPU without VNNI. */
INLINE vi32 pairs_of_bytes(vi32 a, vi32 b) {
  vi32 pairs;
#ifdef IS_NATIVE_X86
  __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b));
#else
  const vpairs even = (vpairs)(a & 0x00ff00ff) * ((vpairs)b << 8 >> 8);
  const vpairs odd = (vpairs)(a >> 8 & 0x00ff00ff) * ((vpairs)b >> 8);
  pairs = (vi32)__builtin_elementwise_add_sat(even, odd);
#endif
  return pairs;
}

INLINE vi32 pairs_of_shorts(vi32 a, vi32 b) {
#ifdef IS_NATIVE_X86
  vi32 pairs;
  __asm__("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b));
  return pairs;
#else
  return dot_shorts(0, a, b);
#endif
}

/* Adds the four products of each lane's bytes, with their pairs saturated. */
INLINE vi32 dot_bytes_saturating(vi32 sum, vi32 a, vi32 b) {
#ifdef IS_NATIVE_X86
  static const vi32 ones = 0x10001;
  vi32 pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(pairs)
          : "v"(a), "v"(b), "m"(ones));
  return sum;
#else
  return dot_shorts(sum, pairs_of_bytes(a, b), 0x10001);
#endif
}

/* Adds the four products exactly. */
INLINE vi32 dot_bytes(vi32 sum, vi32 a, vi32 b) {
#ifdef VNNI
  __asm__(VNNI "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  /* A product alone cannot saturate. */
  return dot_bytes_saturating(dot_bytes_saturating(sum, a & 0x00ff00ff, b), a & ~0x00ff00ff, b);
#endif
}

/* One word for each lane of the two. */
INLINE vf32 bf16_pairs(vf32 first, vf32 second) {
  return (vf32)(round_to_bf16(first) >> 16 | round_to_bf16(second));
}

#if defined(__AVX512BF16__) && LANES == 16
INLINE vf32 dot_bf16(vf32 sum, vi32 a, vi32 b) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

#endif
