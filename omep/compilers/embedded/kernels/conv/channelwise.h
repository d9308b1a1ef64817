/* Windows whose vectors run along the input's channels: depthwise convolution, pooling, and
 * convolution with too few filters to fill a vector. */
#ifndef OMEP_CHANNELWISE_H
#define OMEP_CHANNELWISE_H

#include "conv/window.h"

typedef struct {
  omep_windows in;
  int64_t kind, channels;
  /* The channels of the result. Only for DOT_PRODUCT may they differ from the input's. */
  int64_t columns;
  /* [tap][channel], or [column][tap][channel] for DOT_PRODUCT. The bias may be null. */
  const float *weights, *bias;
  /* A matrix with a row for each pixel. */
  float *out;
  int64_t out_pixel;
  omep_loop epilogue;
  /* Null, or a matrix like the output that the epilogue will read. */
  const float *companion;
} omep_channelwise_args;

int omep_channelwise(omep_runtime *rt, const omep_channelwise_args *args);

#endif
