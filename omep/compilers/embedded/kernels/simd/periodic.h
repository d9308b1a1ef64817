/* Trigonometric functions, their inverses and the remainder of a division, on vectors. Each passes
 * NaN on. libm takes the rare arguments that hold too many periods to be reduced here. */
#ifndef OMEP_PERIODIC_H
#define OMEP_PERIODIC_H

#include "simd/doubles.h"

/* The largest angle whose multiple of pi is exact with the parts of pi below. */
#define LARGEST_ANGLE 0x1p23f

/* Defines name_by_libm(x, y, is_hard, result), which gives libm's answer in the hard lanes. */
#define DEFINE_LIBM_FALLBACK(name, T, expression)                                                 \
  static __attribute__((noinline, cold, unused)) v##T name##_each_lane(v##T first, v##T second) { \
    return EACH_LANE(T, first, second, expression);                                               \
  }                                                                                               \
  INLINE v##T name##_by_libm(v##T x, v##T y, vmask is_hard, v##T result) {                        \
    if (__builtin_expect(!__builtin_reduce_or(is_hard), 1)) return result;                        \
    return is_hard ? name##_each_lane(x, y) : result;                                             \
  }

/* sin(x + quarters * pi / 2), where `quarters` is 0 or 1. */
INLINE vf64 shifted_sine(vf64 x, int quarters, result_precision precision) {
  static const double taylor[] = {-1. / 6,
                                  1. / 120,
                                  -1. / 5040,
                                  1. / 362880,
                                  -1. / 39916800,
                                  1. / 6227020800,
                                  -1. / 1307674368000,
                                  1. / 355687428096000,
                                  -1. / 121645100408832000.,
                                  1. / 51090942171709440000.};
  const vf64 rounded = quarters ? (x * 0.3183098861837907 + 0.5) + ROUNDER_F64
                                : x * 0.3183098861837907 + ROUNDER_F64;
  const vf64 half_turns = quarters ? rounded - ROUNDER_F64 - 0.5 : rounded - ROUNDER_F64;
  vf64 rest = x - half_turns * 0x1.921fb54p+1;
  rest = rest - half_turns * (precision == FOR_F64 ? 0x1.10b46118p-29 : 0x1.10b4611a62633p-29);
  if (precision == FOR_F64) rest = rest - half_turns * 0x1.313198a2e037p-60;
  const vf64 square = rest * rest;
  const vf64 sine =
      rest * (power_series(square, taylor, precision == FOR_F64 ? 10 : 6) * square + 1.);
  return (vf64)((vu64)sine ^ (vu64)rounded << 63);
}

INLINE vf64 within_one(vf64 x) { return min_f64(max_f64(x, -1.), 1.); }

#define DEFINE_PERIODIC(name, T, libm, expression)                                         \
  DEFINE_LIBM_FALLBACK(name##_##T, T, libm(x))                                             \
  INLINE v##T name##_##T(v##T x) {                                                         \
    const vmask is_hard = CONVERT(__builtin_elementwise_abs(x) > (T)LARGEST_ANGLE, vmask); \
    return name##_##T##_by_libm(x, x, is_hard, expression);                                \
  }

DEFINE_PERIODIC(sin, f32, __builtin_sinf, to_f32(shifted_sine(to_f64(x), 0, FOR_F32)))
DEFINE_PERIODIC(cos, f32, __builtin_cosf, to_f32(shifted_sine(to_f64(x), 1, FOR_F32)))
DEFINE_PERIODIC(tan, f32, __builtin_tanf,
                to_f32(shifted_sine(to_f64(x), 0, FOR_F32) / shifted_sine(to_f64(x), 1, FOR_F32)))
DEFINE_PERIODIC(sin, f64, __builtin_sin, within_one(shifted_sine(x, 0, FOR_F64)))
DEFINE_PERIODIC(cos, f64, __builtin_cos, within_one(shifted_sine(x, 1, FOR_F64)))

DEFINE_LIBM_FALLBACK(fmod_f32, f32, __builtin_fmodf(x, y))

/* With a quotient below 2^24, each step is exact in float64. */
INLINE vf32 fmod_f32(vf32 x, vf32 y) {
  const vf64 quotient = to_f64(x) / to_f64(y);
  const vf32 rest = to_f32(to_f64(x) - __builtin_elementwise_trunc(quotient) * to_f64(y));
  const vbool is_hard = (__builtin_elementwise_abs(to_f32(quotient)) >= 0x1p24f) |
                        (__builtin_elementwise_abs(y) == INFINITY);
  return fmod_f32_by_libm(x, y, CONVERT(is_hard, vmask), __builtin_elementwise_copysign(rest, x));
}

DEFINE_LIBM_FALLBACK(fmod_f64, f64, __builtin_fmod(x, y))

/* The rounded quotient may be one too large. Either way the fused step is exact. */
INLINE vf64 fmod_f64(vf64 x, vf64 y) {
  const vf64 size = __builtin_elementwise_abs(x), period = __builtin_elementwise_abs(y);
  const vf64 quotient = __builtin_elementwise_trunc(size / period);
  const vf64 rest = __builtin_elementwise_fma(-quotient, period, size);
  const vf64 result = __builtin_elementwise_copysign(rest < 0. ? rest + period : rest, x);
  const vi64 is_hard = (quotient >= 0x1p52) | (period == (double)INFINITY);
  return fmod_f64_by_libm(x, y, CONVERT(is_hard, vmask), result);
}

/* pi / 2 in two parts. */
#define RIGHT_ANGLE 1.57079637f
#define RIGHT_ANGLE_LOW -4.37113883e-8f

/* asin(size) for a size up to 1/2, and beyond that half of acos(size). */
INLINE vf32 short_arc(vf32 size) {
  const vf32 square = size > 0.5f ? 0.5f - size * 0.5f : size * size;
  const vf32 sine = size > 0.5f ? __builtin_elementwise_sqrt(square) : size;
  const vf32 curve = POLYNOMIAL(square, 4.216646146e-2f, 2.417943044e-2f, 4.547039178e-2f,
                                7.495297527e-2f, 1.666675248e-1f);
  return curve * square * sine + sine;
}

INLINE vf32 asin_f32(vf32 x) {
  const vf32 size = __builtin_elementwise_abs(x), arc = short_arc(size);
  const vf32 steep = (RIGHT_ANGLE_LOW - arc * 2.f) + RIGHT_ANGLE;
  return __builtin_elementwise_copysign(size > 0.5f ? steep : arc, x);
}

INLINE vf32 acos_f32(vf32 x) {
  const vf32 size = __builtin_elementwise_abs(x);
  const vf32 arc =
      __builtin_elementwise_sqrt(1.f - size) *
      POLYNOMIAL(size, -1.478970671e-3f, 7.458068640e-3f, -1.822554961e-2f, 3.171699501e-2f,
                 -5.048785548e-2f, 8.903765939e-2f, -2.146031944e-1f, RIGHT_ANGLE);
  return x < 0.f ? 2.f * RIGHT_ANGLE - arc : arc;
}

INLINE vf32 atan_f32(vf32 x) {
  const vf32 size = __builtin_elementwise_abs(x), slope = size > 1.f ? 1.f / size : size;
  const vf32 square = slope * slope;
  const vf32 curve =
      POLYNOMIAL(square, 2.920665967e-3f, -1.636782962e-2f, 4.321171199e-2f, -7.552202653e-2f,
                 1.066599966e-1f, -1.421105417e-1f, 1.999377271e-1f, -3.333315273e-1f);
  const vf32 arc = curve * square * slope + slope;
  return __builtin_elementwise_copysign(size > 1.f ? (RIGHT_ANGLE_LOW - arc) + RIGHT_ANGLE : arc,
                                        x);
}

#endif
