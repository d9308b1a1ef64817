/* Convolution of stride 1 and one group with fewer multiplications: tiles of the input are
 * transformed, multiplied point by point with transformed filters, and transformed back. */
#ifndef OMEP_WINOGRAD_H
#define OMEP_WINOGRAD_H

#include "conv/direct_conv.h"

#define MOST_WINOGRAD_CHANNELS 4096

typedef struct {
  /* Runs instead if the input is too small to gain, and wherever winograd_check.h says so. */
  omep_direct_conv_args direct;
  bool is_worthwhile;
  /* Along y there is one point, or as many as along x. */
  int64_t points_y, points_x;
  /* As omep_transform_filters leaves them. */
  omep_filter_layout transformed_layout;
  const float *transformed;
  /* As omep_weigh_channels leaves them. */
  const float *scales;
  const int32_t *are_mixed;
  /* These stand for the direct one's. */
  omep_loop epilogue;
  const float *companion;
} omep_winograd_args;

int omep_winograd(omep_runtime *rt, const omep_winograd_args *args);

/* A tile's inputs and outputs, in row-major order. Those outside the image point at spare memory.
 */
#define MOST_TILE_POINTS 64

/* Each channel goes to to[point * point_step + channel]. Returns the largest magnitude of an input
 * times its channel's scale. */
typedef float omep_input_transform(float *to, int64_t point_step, const float *const *pixels,
                                   const float *scales, int64_t channels);
typedef void omep_output_transform(float *const *pixels, int64_t height, int64_t width,
                                   const float *from, int64_t point_step, const float *bias,
                                   int64_t columns);

typedef struct {
  omep_input_transform *input;
  omep_output_transform *output;
} omep_transforms;

omep_transforms omep_winograd_transforms(int64_t points_y, int64_t points_x);

#endif
