/* The microkernel of convolutions: a few pixels times panels of filters, summed over taps and
 * channels in registers. Each pixel has its own pointer, so no im2col copy is made. */
#ifndef OMEP_CONV_MICROKERNEL_H
#define OMEP_CONV_MICROKERNEL_H

#include "runtime/common.h"

#define MOST_PIXELS 8
#define MOST_VECTORS 3
#define CHANNELS_PER_ROUND 4

/* Memory to prefetch while multiplying, and the bytes from one prefetch to the next. It is never
 * read. */
typedef struct {
  const char *next;
  int64_t step;
} omep_stream;

typedef struct {
  /* Channel k of a tap of a pixel is pixels[tap * tap_pixels + pixel][offsets[tap] + k].
   * A tap whose first pointer is null is skipped. */
  const float *const *pixels;
  const int64_t *offsets;
  int64_t tap_pixels, taps, channels;
  /* The same is done for this many tiles of pixels, which lie this many elements apart. */
  int64_t tiles, tile_step;
  /* Added to every pixel's pointer. */
  int64_t shift;
  /* [panel][tap][channel][vectors * LANES], where only the last panel may be narrower. */
  const float *filters;
  int64_t vectors, columns;
  /* The sums start from the output if `accumulate` is set, else from the bias unless it is null.
   * The bias is padded to whole vectors. */
  const float *bias;
  bool accumulate;
  float *out;
  int64_t out_pixel;
  /* Null, or a matrix like the output whose elements are prefetched with the output's. */
  const float *companion;
  /* A round prefetches filter_prefetches() times from the first, and once from the second. */
  omep_stream filter_stream, pixel_stream;
} omep_conv_operands;

/* The tallest tile whose sums fit the registers. */
INLINE int64_t tile_pixels(int64_t vectors) {
  return min_size(OMEP_TILE_ROWS * OMEP_TILE_VECTORS / vectors, MOST_PIXELS);
}

/* The height of the next tile, such that none is left too short to hide latency. */
INLINE int64_t next_tile_pixels(int64_t left, int64_t tallest) {
  return left >= 4 * tallest ? tallest : ceil_div(left, ceil_div(left, tallest));
}

/* Enough to prefetch one block of filters while two or three tiles use another. */
INLINE int filter_prefetches(int vectors) { return (vectors * LANES + 7) / 8; }

/* The rounds of the inner loop that this many pixels take. */
INLINE int64_t rounds_for(const omep_conv_operands *job, int64_t pixels) {
  return ceil_div(pixels, tile_pixels(job->vectors)) * job->taps *
         (job->channels / CHANNELS_PER_ROUND) * ceil_div(job->columns, job->vectors * LANES);
}

/* Spreads some floats over this many prefetches. */
INLINE omep_stream stream_of(const float *from, int64_t floats, int64_t prefetches) {
  const int64_t step = ceil_div(floats * sizeof(float), max_size(prefetches, 1));
  return (omep_stream){(const char *)from, min_size(step, 64)};
}

/* For when nothing is worth fetching. `at` must be in use: each prefetch of an address that has no
 * page walks the page tables, which takes longer than a whole round. */
INLINE omep_stream idle_stream(const float *at) { return (omep_stream){(const char *)at}; }

/* `height` is the pixels in a tile. It moves the streams on. */
void omep_conv_microkernel(omep_conv_operands *job, int64_t height);

#endif
