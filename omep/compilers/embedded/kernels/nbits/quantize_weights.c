#include "nbits/quantize_weights.h"

#include "nbits/layout.h"
#include "simd/dots.h"

/* The largest magnitude that must fit 127. */
INLINE vf32 extent_of(const float *from) {
  vf32 extent = 0.f;
  for (int k = 0; k < BLOCK; k += 2) {
    const vf32 x = load_f32(from + k * PANEL, LANES), y = load_f32(from + (k + 1) * PANEL, LANES);
    extent = max_f32(extent, max_f32(__builtin_elementwise_abs(x), __builtin_elementwise_abs(y)));
#if !defined(VNNI) && !defined(ARM_DOTS)
    /* Then no pair of products saturates, whatever the activations are. */
    extent = max_f32(extent, __builtin_elementwise_abs(x + y));
#endif
  }
  return extent;
}

static void quantize_block(const void *context, int64_t block) {
  const omep_quantize_weights_args *q = context;
  weight_block *to = (weight_block *)q->to + block;
  for (int column = 0; column < PANEL; column += LANES) {
    const float *from = q->from + block * BLOCK * PANEL + column;
    const vf32 extent = extent_of(from);
    const vf32 inverse = extent > SMALLEST_EXTENT ? 127.f / extent : 0.f;
    vi32 sum = 0;
    for (int word = 0; word < VALUE_WORDS; word++) {
      vi32 four = 0;
      UNROLL for (int i = 0; i < 4; i++, from += PANEL) {
        const vf32 scaled = load_f32(from, LANES) * inverse;
        const vi32 whole = (vi32)(scaled + ROUNDER) - (vi32)(vf32)ROUNDER;
        four |= (whole & 0xff) << 8 * i, sum += whole;
      }
      store_i32(to->values[word] + column, LANES, four);
    }
    store_f32(to->scales + column, LANES, extent / 127.f);
    store_f32(to->zeros[0] + column, LANES, CONVERT(sum, vf32));
  }
}

int FUNCTION(omep_runtime *rt, const omep_quantize_weights_args *q) {
  _Static_assert(SIGNED_B && BITS == 8 && HAS_ZERO, "the layout has room for the sums");
  omep_parallel(rt, quantize_block, q, q->blocks, BLOCK * PANEL);
  return OMEP_OK;
}
