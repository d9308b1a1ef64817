/* What Winograd's method must know of its filters to keep its errors in bounds. */
#ifndef OMEP_WEIGH_CHANNELS_H
#define OMEP_WEIGH_CHANNELS_H

#include "conv/pack_filters.h"

typedef struct {
  /* Filters of one group, as omep_pack_filters leaves them. */
  omep_filter_layout layout;
  const float *filters;
  /* The magnitude of each channel's largest weight, never 0, padded to whole vectors. */
  float *scales;
  /* Whether every filter that is not all zeros is finite, has both signs, and at each tap has more
   * weights than zeros. Any other may sum to exactly 0, or need to keep its sign, in a window full
   * of large inputs, and no look at the inputs would tell. */
  int32_t *are_mixed;
} omep_weigh_channels_args;

int omep_weigh_channels(omep_runtime *rt, const omep_weigh_channels_args *args);

/* As integers, magnitudes keep their order, and NaN is the largest. */
INLINE vi32 magnitude_bits(vf32 x) { return (vi32)x & INT32_MAX; }
INLINE float largest_magnitude(vi32 bits) { return ((vf32)ACROSS_LANES(max_i32, bits))[0]; }

#endif
