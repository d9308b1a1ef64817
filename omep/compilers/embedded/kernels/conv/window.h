/* Windows that slide over channels-last images. A sequence is an image of one row. */
#ifndef OMEP_WINDOW_H
#define OMEP_WINDOW_H

#include "runtime/common.h"

/* An epilogue runs once this many results are waiting: few calls, on data in the L1 cache. */
#define EPILOGUE_FLOATS 1024

/* What a window gives. */
enum { WEIGHTED_SUM, MAXIMUM, SUM, DOT_PRODUCT };

/* Tap t of output o reads position o * stride + t * dilation - pad, if that is below `size`. */
typedef struct {
  int64_t size, outputs, taps, stride, dilation, pad;
  /* Elements from one position to the next. */
  int64_t step;
} omep_axis;

typedef struct {
  const float *data;
  int64_t images, image_step;
  omep_axis y, x;
} omep_windows;

typedef struct {
  int64_t first, end;
} omep_range;

INLINE bool is_inside(const omep_axis *axis, int64_t position) {
  return (uint64_t)position < (uint64_t)axis->size;
}

INLINE int64_t window_start(const omep_axis *axis, int64_t output) {
  return output * axis->stride - axis->pad;
}

/* The outputs whose windows touch no padding. */
INLINE omep_range inner_outputs(const omep_axis *axis) {
  const int64_t room = axis->size + axis->pad - (axis->taps - 1) * axis->dilation;
  const int64_t end = room > 0 ? min_size(ceil_div(room, axis->stride), axis->outputs) : 0;
  return (omep_range){min_size(ceil_div(max_size(axis->pad, 0), axis->stride), end), end};
}

/* The taps of an output that are not padding. */
INLINE omep_range inner_taps(const omep_axis *axis, int64_t output) {
  const int64_t start = window_start(axis, output), room = axis->size - start;
  omep_range taps = {0, axis->taps};
  if (start < 0) taps.first = ceil_div(-start, axis->dilation);
  if (room <= (axis->taps - 1) * axis->dilation) taps.end = ceil_div(room, axis->dilation);
  return taps;
}

INLINE int64_t output_pixels(const omep_windows *in) {
  return in->images * in->y.outputs * in->x.outputs;
}

/* An odd number of cache lines, so that equal steps fall in different sets. */
INLINE int64_t odd_lines(int64_t floats) { return round_up(floats, 16) | 16; }

#endif
