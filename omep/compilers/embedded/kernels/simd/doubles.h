/* Exponentials and logarithms of float64 vectors, and the float32 functions that are built on them
 * because they need the spare digits. Each function passes NaN on. */
#ifndef OMEP_DOUBLES_H
#define OMEP_DOUBLES_H

#include "simd/functions.h"

/* ln 2 in two parts, the first so short that its product with an exponent is exact. */
#define LN2_HIGH_F64 0x1.62e42fefa2p-1
#define LN2_LOW_F64 0x1.9ef35793c7673p-41
/* Adding this rounds to an integer, which is left in the low bits. */
#define ROUNDER_F64 0x1.8p52

/* The type that a result will be rounded to, which decides where a series may stop. */
typedef enum { FOR_F32, FOR_F64 } result_precision;

INLINE vf64 to_f64(vf32 x) { return CONVERT(x, vf64); }
INLINE vf32 to_f32(vf64 x) { return CONVERT(x, vf32); }

/* The first terms of a power series, whose coefficients run from the lowest power up. The even and
 * the odd terms are summed apart, which halves the chain of dependent steps. */
INLINE vf64 power_series(vf64 x, const double *coefficients, int terms) {
  const vf64 square = x * x;
  vf64 sums[2];
  UNROLL for (int i = terms - 1; i >= 0; i--) {
    sums[i % 2] = i + 2 < terms ? sums[i % 2] * square + coefficients[i] : coefficients[i];
  }
  return sums[1] * x + sums[0];
}

/* For a whole number from -1022 to 1023. */
INLINE vf64 power_of_two(vf64 exponent) {
  return (vf64)((vu64)(exponent + (ROUNDER_F64 + 1023)) << 52);
}

/* Splits exp(x) into 2^exponent * (1 + the result). */
INLINE vf64 exp_fraction(vf64 x, vf64 *exponent, result_precision precision) {
  static const double taylor[] = {1. / 2,       1. / 6,        1. / 24,        1. / 120,
                                  1. / 720,     1. / 5040,     1. / 40320,     1. / 362880,
                                  1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
  *exponent = (x * 1.4426950408889634 + ROUNDER_F64) - ROUNDER_F64;
  vf64 rest = x - *exponent * LN2_HIGH_F64;
  rest = rest - *exponent * LN2_LOW_F64;
  return power_series(rest, taylor, precision == FOR_F64 ? 12 : 7) * (rest * rest) + rest;
}

INLINE vf64 exp_f64(vf64 x) {
  vf64 exponent;
  const vf64 fraction = exp_fraction(min_f64(max_f64(x, -746.), 710.), &exponent, FOR_F64);
  /* Two factors reach both subnormal results and infinity. */
  const vf64 half = (exponent * 0.5 + ROUNDER_F64) - ROUNDER_F64;
  return (fraction + 1.) * power_of_two(half) * power_of_two(exponent - half);
}

INLINE vf64 exp_nonpositive_f64(vf64 x) { return exp_f64(x); }

/* exp(x) - 1, with all its digits near 0. */
INLINE vf64 expm1_of_modest(vf64 x, result_precision precision) {
  vf64 exponent;
  const vf64 fraction = exp_fraction(x, &exponent, precision), scale = power_of_two(exponent);
  return fraction * scale + (scale - 1.);
}

INLINE vf64 tanh_f64(vf64 x) {
  const vf64 grown = expm1_of_modest(min_f64(__builtin_elementwise_abs(x) * 2., 40.), FOR_F64);
  return __builtin_elementwise_copysign(grown / (grown + 2.), x);
}

/* The logarithm of x / 2^shift, for a positive, normal and finite x. */
INLINE vf64 log_of_normal(vf64 x, vf64 shift, result_precision precision) {
  static const double odd[] = {2. / 3,  2. / 5,  2. / 7,  2. / 9,  2. / 11,
                               2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21};
  /* Split off a power of two that leaves a factor between sqrt(1/2) and sqrt(2). */
  const vu64 one = (vu64)(vf64)1., biased = ((vu64)x + (one - 0x3fe6a09e667f3bcdu)) >> 52;
  const vf64 rest = (vf64)((vu64)x - (biased << 52) + one) - 1.;
  const vf64 exponent = (vf64)(biased | (vu64)(vf64)0x1p52) - (shift + (0x1p52 + 1023));
  /* log(1 + rest) is 2 atanh(ratio), whose first term 2 ratio equals rest - ratio * rest. */
  const vf64 ratio = rest / (rest + 2.), square = ratio * ratio;
  const vf64 curve = power_series(square, odd, precision == FOR_F64 ? 10 : 6) * square - rest;
  return exponent * LN2_HIGH_F64 + (rest + (ratio * curve + exponent * LN2_LOW_F64));
}

INLINE vf64 with_edges_of_log(vf64 x, vf64 logarithm) {
  const vf64 special = x == 0. ? (vf64)-INFINITY : x < 0. ? (vf64)NAN : x;
  return ((x > 0.) & (x < (double)INFINITY)) ? logarithm : special;
}

INLINE vf64 log_f64(vf64 x) {
  const vi64 is_subnormal = x < 0x1p-1022;
  const vf64 normal = is_subnormal ? x * 0x1p52 : x, shift = is_subnormal ? (vf64)52. : (vf64)0.;
  return with_edges_of_log(x, log_of_normal(normal, shift, FOR_F64));
}

INLINE vf32 log_to_f32(vf64 x) {
  return to_f32(with_edges_of_log(x, log_of_normal(x, 0., FOR_F32)));
}

/* With the special cases of C's pow. */
INLINE vf32 pow_f32(vf32 x, vf32 y) {
  const vf32 size = __builtin_elementwise_abs(x);
  /* For 0, infinity and NaN, a term that outweighs the logarithm. */
  const vf32 edge = size == 0.f ? (vf32)-INFINITY : size < INFINITY ? (vf32)0.f : size;
  const vf64 product = (log_of_normal(to_f64(size), 0., FOR_F32) + to_f64(edge)) * to_f64(y);
  vf64 exponent;
  const vf64 fraction = exp_fraction(min_f64(max_f64(product, -110.), 90.), &exponent, FOR_F32);
  vf32 result = to_f32((fraction + 1.) * power_of_two(exponent));
  result = ((y == 0.f) | (size == 1.f)) ? (vf32)1.f : result;

  const vbool is_whole = __builtin_elementwise_floor(y) == y;
  const vbool is_odd = is_whole & (__builtin_elementwise_floor(y * 0.5f) * 2.f != y);
  result = is_odd ? __builtin_elementwise_copysign(result, x) : result;
  return ((x < 0.f) & (x > -INFINITY) & ~is_whole) ? (vf32)NAN : result;
}

INLINE vf32 sinh_f32(vf32 x) {
  const vf64 grown = expm1_of_modest(to_f64(min_f32(__builtin_elementwise_abs(x), 90.f)), FOR_F32);
  return __builtin_elementwise_copysign(to_f32((grown + grown / (grown + 1.)) * 0.5), x);
}

INLINE vf32 cosh_f32(vf32 x) {
  const vf64 grown = expm1_of_modest(to_f64(min_f32(__builtin_elementwise_abs(x), 90.f)), FOR_F32);
  return to_f32((grown + 1. + 1. / (grown + 1.)) * 0.5);
}

/* Below this, asinh(x) and atanh(x) round to x. */
#define NEARLY_ZERO 0x1p-13f

INLINE vf32 asinh_f32(vf32 x) {
  const vf32 size = __builtin_elementwise_abs(x);
  const vf64 wide = to_f64(size);
  const vf32 result = log_to_f32(wide + __builtin_elementwise_sqrt(wide * wide + 1.));
  return size < NEARLY_ZERO ? x : __builtin_elementwise_copysign(result, x);
}

INLINE vf32 acosh_f32(vf32 x) {
  const vf64 wide = to_f64(x);
  return x < 1.f ? (vf32)NAN : log_to_f32(wide + __builtin_elementwise_sqrt(wide * wide - 1.));
}

INLINE vf32 atanh_f32(vf32 x) {
  const vf32 result = log_to_f32((1. + to_f64(x)) / (1. - to_f64(x))) * 0.5f;
  return __builtin_elementwise_abs(x) < NEARLY_ZERO ? x : result;
}

#endif
