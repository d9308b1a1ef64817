/* Elementary functions on vectors. The polynomials are minimax fits for relative error, good to
 * float32's rounding. Each function passes NaN on. */
#ifndef OMEP_FUNCTIONS_H
#define OMEP_FUNCTIONS_H

#include "simd/halves.h"

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define LOG2_E 1.44269504089f
/* ln 2 in two parts, the first so short that its product with an exponent is exact. */
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f
/* Adding this rounds to an integer, which is left in the low bits. */
#define ROUNDER 0x1.8p23f

/* Coefficients run from the highest power down. */
#define POLYNOMIAL(x, ...)                                                      \
  ({                                                                            \
    const float coefficients[] = {__VA_ARGS__};                                 \
    vf32 sum = coefficients[0];                                                 \
    UNROLL for (unsigned i = 1; i < sizeof coefficients / sizeof(float); i++) { \
      sum = sum * (x) + coefficients[i];                                        \
    }                                                                           \
    sum;                                                                        \
  })

INLINE vf32 clamp_f32(vf32 x, float low, float high) { return min_f32(max_f32(x, low), high); }

/* Splits exp(x) into the result and a power of two, whose biased exponent is in the low bits. */
INLINE vf32 exp_factor(vf32 x, vi32 *biased) {
  const vf32 rounded = x * LOG2_E + (ROUNDER + 127), whole = rounded - (ROUNDER + 127);
  vf32 rest = x - whole * LN2_HIGH;
  rest = rest - whole * LN2_LOW;
  *biased = (vi32)rounded;
  return POLYNOMIAL(rest, 1.384353849e-3f, 8.374254801e-3f, 4.166800867e-2f, 1.666643012e-1f,
                    4.999999417e-1f, 1.f, 1.f);
}

INLINE vf32 exp_f32(vf32 x) {
  vi32 biased;
  const vf32 factor = exp_factor(clamp_f32(x, -104.f, 89.f), &biased);
  /* Two powers reach both subnormal results and infinity. */
  const vi32 twice = biased + 127, half = twice >> 1;
  return factor * (vf32)(half << 23) * (vf32)((twice - half) << 23);
}

/* One power will do: it is 0 or infinite only where the result is 1, or too small to be normal. */
INLINE vf32 sigmoid_f32(vf32 x) {
  vi32 biased;
  const vf32 factor = exp_factor(-clamp_f32(x, -89.f, 88.f), &biased);
  return 1.f / (factor * (vf32)(biased << 23) + 1.f);
}

/* For softmax: x is at most 0, and results too small to be normal become 0. It is right up to 88
 * too, and infinite at 89. Up to four vectors go through each step together, which hides latency.
 */
INLINE void exp_nonpositive_each(vf32 *x, int count) {
  const float coefficients[] = {9.671513055e-3f, 5.550733747e-2f, 2.402224208e-1f, 6.931469776e-1f,
                                1.f};
  vf32 rounded[4], power[4];
#define EACH UNROLL for (int i = 0; i < count; i++)
  EACH x[i] = max_f32(x[i], -88.f);
  EACH rounded[i] = x[i] * LOG2_E + (ROUNDER + 127);
  EACH x[i] = x[i] * LOG2_E - (rounded[i] - (ROUNDER + 127)), power[i] = 1.326472727e-3f;
  UNROLL for (int term = 0; term < 5; term++) EACH power[i] = power[i] * x[i] + coefficients[term];
  EACH x[i] = power[i] * (vf32)((vi32)rounded[i] << 23);
#undef EACH
}

INLINE vf32 exp_nonpositive_f32(vf32 x) { return exp_nonpositive_each(&x, 1), x; }

/* value * sigmoid(gate) */
INLINE vf32 gated_f32(vf32 value, vf32 gate) {
  return value / (exp_nonpositive_f32(min_f32(-gate, 89.f)) + 1.f);
}

INLINE vf32 log_f32(vf32 x) {
  const vbool subnormal = x < 0x1p-126f;
  const vi32 bits = (vi32)(subnormal ? x * 0x1p23f : x);
  /* Split off a power of two that leaves a factor between sqrt(1/2) and sqrt(2). */
  const vi32 exponent = (bits - 0x3f3504f3) >> 23;
  const vf32 rest = (vf32)(bits - (exponent << 23)) - 1.f;
  const vf32 whole = CONVERT(exponent - (subnormal & 23), vf32);
  const vf32 curve =
      POLYNOMIAL(rest, 8.734845403e-2f, -1.430753327e-1f, 1.491797786e-1f, -1.657050697e-1f,
                 1.996207166e-1f, -2.500175529e-1f, 3.333395023e-1f, -4.999999161e-1f);
  const vf32 result = whole * LN2_HIGH + (rest + (curve * (rest * rest) + whole * LN2_LOW));
  const vf32 special = x == 0.f ? (vf32)-INFINITY : x < 0.f ? (vf32)NAN : x;
  return ((x > 0.f) & (x < INFINITY)) ? result : special;
}

/* Past its bound each quotient below grows with x, so that the result is exactly 1 or -1, and Gelu
 * of a large negative value is 0. */

INLINE vf32 erf_f32(vf32 x) {
  const vf32 square = min_f32(x * x, 3.9f * 3.9f);
  const vf32 top = POLYNOMIAL(square, 0.0539970677f, 7.44873015f, 97.6842758f, 1376.22579f,
                              4956.03587f, 29484.6785f);
  const vf32 bottom =
      POLYNOMIAL(square, 1.f, 30.2425866f, 389.71351f, 2974.1108f, 13102.1968f, 26130.1165f);
  return clamp_f32(x * top / bottom, -1.f, 1.f);
}

INLINE vf32 tanh_f32(vf32 x) {
  const vf32 square = min_f32(x * x, 9.f * 9.f);
  const vf32 top =
      POLYNOMIAL(square, 0.0171729794f, 26.5015361f, 4495.02796f, 172068.52f, 1285914.18f);
  const vf32 bottom = POLYNOMIAL(square, 1.f, 422.504698f, 33275.5846f, 600706.351f, 1285914.18f);
  return clamp_f32(x * top / bottom, -1.f, 1.f);
}

/* With h = x / 2, this is h + |h| erf(|x| / sqrt(2)). The polynomial is the fourth root of 1 - erf,
 * fitted for the result's absolute error, and it stays below 0 from its root on. */
INLINE vf32 gelu_f32(vf32 x) {
  const vf32 half = x * 0.5f, size = __builtin_elementwise_abs(half);
  const vf32 root =
      max_f32(POLYNOMIAL(size, -1.01622136e-3f, 8.74421839e-3f, -2.29427349e-2f, -2.04899069e-3f,
                         7.28123486e-2f, 4.39790562e-2f, -2.38731012e-1f, -3.98944259e-1f, 1.f),
              0.f);
  const vf32 square = root * root, erf = 1.f - square * square;
  return size * erf + half;
}

/* Applies a scalar expression of `x`, or of `x` and `y`, to each lane of vectors of type T. */
#define EACH_LANE(T, first, second, expression)                \
  ({                                                           \
    T xs[LANES], ys[LANES];                                    \
    store_##T(xs, LANES, first), store_##T(ys, LANES, second); \
    ROLLED for (int lane = 0; lane < LANES; lane++) {          \
      const T x = xs[lane], y = ys[lane];                      \
      xs[lane] = (expression);                                 \
    }                                                          \
    load_##T(xs, LANES);                                       \
  })

/* Integer division that cannot trap. A zero divisor is either checked for or in an unused lane. */
#define IS_MINUS_ONE(T, b) (((b) == (v##T)(T) - 1) & ((b) < (v##T)0))
#define SAFE_DIVISOR(T, b) (((b) == (v##T)0) | IS_MINUS_ONE(T, b) ? (v##T)1 : (b))
/* No CPU divides vectors of integers, but float64 divides 32-bit ones exactly. The compiler turns a
 * constant divisor into a multiplication. */
#define DIVIDE(T, a, b)                                                      \
  (sizeof(T) <= 4 && !__builtin_constant_p((b)[0])                           \
       ? CONVERT(CONVERT(a, vf64) / CONVERT(SAFE_DIVISOR(T, b), vf64), v##T) \
       : (a) / SAFE_DIVISOR(T, b))
#define QUOTIENT(T, a, b) (IS_MINUS_ONE(T, b) ? -(a) : DIVIDE(T, a, b))
#define REMAINDER(T, a, b) ((a) - DIVIDE(T, a, b) * SAFE_DIVISOR(T, b))

#endif
