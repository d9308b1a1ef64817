/* Dot products within each 32-bit lane. They are assembly, because from intrinsics the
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

#if defined(__ARM_FEATURE_DOTPROD) && LANES == 4
/* Arm's dot products take signed bytes on both sides. */
#define ARM_DOTS
#ifdef __ARM_FEATURE_MATMUL_INT8
#define ARM_MATRICES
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
#elif defined(__aarch64__) && LANES == 4
  vi32 low, high;
  __asm__("smull %0.4s, %2.4h, %3.4h\nsmull2 %1.4s, %2.8h, %3.8h"
          : "=&w"(low), "=w"(high)
          : "w"(a), "w"(b));
  __asm__("addp %0.4s, %0.4s, %1.4s" : "+w"(low) : "w"(high));
  sum += low;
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

/* Adds the four products exactly. With ARM_DOTS, the bytes of `a` are signed too. */
INLINE vi32 dot_bytes(vi32 sum, vi32 a, vi32 b) {
#ifdef VNNI
  __asm__(VNNI "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(ARM_DOTS)
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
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
#elif defined(__ARM_FEATURE_BF16) && LANES == 4
/* All lanes of `a` are the same, so one is loaded. */
INLINE vf32 dot_bf16(vf32 sum, vi32 a, vi32 b) {
  __asm__("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(b), "w"(((vf32)a)[0]));
  return sum;
}
#endif

#ifdef ARM_DOTS
/* As dot_bytes, where all lanes of `word` are the same, so one is loaded. */
INLINE vi32 dot_with_word(vi32 sum, vi32 bytes, vi32 word) {
  __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(bytes), "w"(((vf32)word)[0]));
  return sum;
}
#endif

#ifdef ARM_MATRICES
/* Each half of `rows` and of `columns` is one of them. The sums are two rows of two. */
INLINE vi32 multiply_byte_matrices(vi32 sums, vi32 rows, vi32 columns) {
  __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
  return sums;
}

INLINE vf32 multiply_bf16_matrices(vf32 sums, vi32 rows, vi32 columns) {
  __asm__("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(rows), "w"(columns));
  return sums;
}

/* Two words of each. */
INLINE vi32 pair_of_rows(const void *upper, const void *lower) {
  typedef double halves __attribute__((ext_vector_type(2)));
  typedef double unaligned __attribute__((aligned(1)));
  return (vi32)(halves){*(const unaligned *)upper, *(const unaligned *)lower};
}

/* Two such sums that lie side by side become the upper row and the lower one. */
INLINE void sort_pair(vi32 *left, vi32 *right) {
  const vi32 upper = __builtin_shufflevector(*left, *right, 0, 1, 4, 5);
  *right = __builtin_shufflevector(*left, *right, 2, 3, 6, 7), *left = upper;
}
#endif

#endif
