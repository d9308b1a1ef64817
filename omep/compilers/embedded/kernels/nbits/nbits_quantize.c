#include "nbits/nbits_quantize.h"

#include "nbits/layout.h"
#include "simd/dots.h"

#define ROWS_PER_UNIT 4

/* The smallest block, whatever the width of the CPU's vectors. */
#define PART 16
typedef float floats __attribute__((ext_vector_type(PART), aligned(4)));
typedef int32_t ints __attribute__((ext_vector_type(PART)));
typedef uint32_t naturals __attribute__((ext_vector_type(PART)));
typedef int8_t bytes __attribute__((ext_vector_type(PART), aligned(1)));

INLINE void quantize_signed(activation_block *to, const floats *from) {
  /* The bits of magnitudes are in their order, with NaN highest. */
  ints magnitudes = 0, sums = 0;
  for (int i = 0; i < BLOCK / PART; i++) {
    magnitudes = __builtin_elementwise_max(magnitudes, (ints)from[i] & INT32_MAX);
  }
  const float largest = __builtin_bit_cast(float, __builtin_reduce_max(magnitudes));
  const float inverse = largest > SMALLEST_EXTENT ? 127.f / largest : 0.f;
  for (int i = 0; i < BLOCK / PART; i++) {
    const floats scaled = from[i] * inverse;
    const ints whole = (ints)(scaled + ROUNDER) - (ints)(floats)ROUNDER;
    const bytes narrow = CONVERT(whole, bytes);
    sums += whole;
    ((bytes *)to->values)[i] = BITS == 4 ? narrow.s024613578ace9bdf : narrow;
  }
  to->scale = largest / 127.f;
  to->sum = __builtin_reduce_add(sums) * (HAS_ZERO ? 1 : MIDDLE);
}

#ifdef ARM_DOTS
#define LOWEST_BYTE INT8_MIN
#else
#define LOWEST_BYTE 0
#endif

/* Over the block's own range, which is widened to hold 0 exactly. */
INLINE void quantize_with_zero(activation_block *to, const floats *from) {
  /* As integers, the highest float has the highest signed bits, and the lowest the highest unsigned
   * ones. Either way a NaN wins. */
  ints above = 0;
  naturals below = 0x80000000u;
  for (int i = 0; i < BLOCK / PART; i++) {
    above = __builtin_elementwise_max(above, (ints)from[i]);
    below = __builtin_elementwise_max(below, (naturals)from[i]);
  }
  const float high = __builtin_bit_cast(float, __builtin_reduce_max(above));
  const float low = __builtin_bit_cast(float, __builtin_reduce_max(below));
  /* One step is spare, since the zero point and the values may both round up. */
  const float scale = high * (1 / 254.f) - low * (1 / 254.f);
  const float inverse = scale > SMALLEST_EXTENT / 127 ? 1 / scale : 0.f;
  const float shifted_zero = ROUNDER + LOWEST_BYTE - low * inverse;
  for (int i = 0; i < BLOCK / PART; i++) {
    ((bytes *)to->values)[i] = CONVERT((ints)(from[i] * inverse + shifted_zero), bytes);
  }
  to->scale = scale, to->sum = shifted_zero - ROUNDER;
}

static void quantize_rows(const void *context, int64_t unit) {
  const omep_nbits_quantize_args *q = context;
  const int64_t first = unit * ROWS_PER_UNIT, end = min_size(first + ROWS_PER_UNIT, q->m);
  activation_block *to = (activation_block *)q->to + first * ceil_div(q->k, BLOCK);
  for (int64_t row = first; row < end; row++) {
    const float *from = q->a + row * q->lda;
    ROLLED for (int64_t left = q->k; left > 0; left -= BLOCK, from += BLOCK) {
      float last[BLOCK];
      if (__builtin_expect(left < BLOCK, 0)) {
        __builtin_memset(last, 0, sizeof last);
        from = __builtin_memcpy(last, from, left * sizeof *from);
      }
      if (SIGNED_B) quantize_with_zero(to++, (const floats *)from);
      else quantize_signed(to++, (const floats *)from);
    }
  }
}

int FUNCTION(omep_runtime *rt, const omep_nbits_quantize_args *q) {
  omep_parallel(rt, quantize_rows, q, ceil_div(q->m, ROWS_PER_UNIT), ROWS_PER_UNIT * q->k / 2);
  return OMEP_OK;
}
