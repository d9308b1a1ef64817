/* Direct convolution of channels-last images. */
#ifndef OMEP_DIRECT_CONV_H
#define OMEP_DIRECT_CONV_H

#include "conv/pack_filters.h"
#include "conv/window.h"

/* These bound the tables on the stack. */
#define MOST_TAPS 256
#define MOST_CHUNK 1024
#define MOST_OFFSETS 3072

typedef struct {
  omep_windows in;
  /* If it is not 1, there is one chunk, no padding, and at most MOST_OFFSETS taps times channels.
   */
  int64_t channel_step;
  omep_filter_layout layout;
  /* One is null: the filters as omep_pack_filters leaves them, or the weights as it takes them.
   * Weights are packed block by block, just before they are used. */
  const float *filters, *weights;
  /* Narrow groups are taken so many at once. If that is not 1, there are filters of one chunk,
   * and those groups have at most MOST_CHUNK channels. */
  int64_t block_groups;
  /* Null, or each group's padded to whole vectors. */
  const float *bias;
  /* A matrix with a row for each pixel. */
  float *out;
  int64_t out_pixel;
  omep_loop epilogue;
  /* Null, or a matrix like the output that the epilogue will read. */
  const float *companion;
} omep_direct_conv_args;

int omep_direct_conv(omep_runtime *rt, const omep_direct_conv_args *args);

/* Only these rows of the output, with their epilogue, on this thread. For one group of filters. */
void omep_convolve_pixels(const omep_direct_conv_args *args, int64_t first, int64_t count);

#endif
