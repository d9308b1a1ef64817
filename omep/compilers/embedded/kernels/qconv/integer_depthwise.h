/* Depthwise convolution of channels-last bytes, summed exactly in int32.
 *
 * The rows under a window are first interleaved, so that a word holds one channel of one pixel from
 * several rows. One dot product then takes a column of taps.
 *
 * A template. TAPS_Y and TAPS_X are the window's size. BITS is 8 where an instruction sums products
 * of bytes exactly, and else 16. */
#ifndef OMEP_INTEGER_DEPTHWISE_H
#define OMEP_INTEGER_DEPTHWISE_H

#include "conv/window.h"

/* Channels are interleaved so many at a time. */
#define DEPTHWISE_CHUNK 16
/* The most words that one channel of a window may span. */
#define MOST_DEPTHWISE_SPAN 64

typedef struct {
  /* Dense bytes. */
  omep_windows in;
  int64_t channels;
  /* Each byte is taken xor this, 0 or 128: as signed for Arm's dot product, and else as unsigned.
   */
  int64_t flip;
  /* The byte that padding has. */
  const int32_t *zero;
  /* [tap along x][word along y][channel], and what each channel's sum starts from. The channels are
   * padded to whole chunks. */
  const int32_t *weights, *start;
  /* A dense matrix with a row for each pixel, or else an epilogue that stores the results. */
  int32_t *out;
  omep_loop epilogue;
} omep_integer_depthwise_args;

#endif
