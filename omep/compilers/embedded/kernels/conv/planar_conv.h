/* Convolutions and pools whose vectors run along the pixels of one channel, as ONNX lays images
 * out. They are full however few channels and filters there are. */
#ifndef OMEP_PLANAR_CONV_H
#define OMEP_PLANAR_CONV_H

#include "conv/window.h"

/* Taps times channels. It bounds the tables on the stack. */
#define MOST_PLANAR_DEPTH 2048
/* The filters of a register tile. */
#define PLANAR_FILTERS 4

typedef struct {
  /* With any steps. */
  omep_windows in;
  int64_t channel_step;
  /* Not DOT_PRODUCT. A pool has a group of one channel and one column for each channel. */
  int64_t kind, groups, channels, columns;
  /* [group][channel][tap][column]. The bias may be null. */
  const float *weights, *bias;
  /* A matrix with a row for each channel of each image. */
  float *out;
  int64_t out_row;
  omep_loop epilogue;
} omep_planar_conv_args;

int omep_planar_conv(omep_runtime *rt, const omep_planar_conv_args *args);

/* Result i of a column combines from[offsets[k] + i] over all k, and goes to to[column * to_row +
 * i]. */
typedef struct {
  int64_t kind, depth, columns;
  const float *from;
  const int64_t *offsets;
  const float *weights, *bias;
  float *to;
  int64_t to_row;
} omep_planar_operands;

/* The vectors of a register tile with so many filters. */
INLINE int planar_vectors(int64_t filters) { return filters == 1 ? 8 : filters == 2 ? 4 : 3; }

/* `length` is at least a register tile's. */
void omep_planar_microkernel(const omep_planar_operands *operands, int64_t length);

#endif
