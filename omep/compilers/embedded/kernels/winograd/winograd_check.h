/* Whether Winograd's method may compute a tile.
 *
 * Its rounding errors follow the largest input of the whole tile, where those of a direct sum
 * follow the result's own window. So each window must hold an input that is nearly as large. Inputs
 * are weighed by their channels' scales, so that the units of a channel do not matter. */
#ifndef OMEP_WINOGRAD_CHECK_H
#define OMEP_WINOGRAD_CHECK_H

#include "winograd/weigh_channels.h"

/* How many times larger than a window's largest input the tile's may be. */
#define LARGEST_CONTRAST 32
/* Below it, no transform and no sum overflows. */
#define LARGEST_INPUT 0x1p60f

/* Sets of a tile's inputs and outputs are bits, in the row-major order of its inputs. An output has
 * the bit of its window's first input. */
INLINE uint64_t rectangle(int64_t height, int64_t width, int64_t row_bits) {
  uint64_t bits = 0;
  ROLLED for (int64_t y = 0; y < height; y++) bits |= ((1ull << width) - 1) << y * row_bits;
  return bits;
}

INLINE bool exceeds(const float *pixel, const float *scales, int64_t channels, float least) {
  FOR_VECTORS(i, 0, channels, {
    const vf32 weighed = (vf32)magnitude_bits(load_f32(pixel + i, n)) * load_f32(scales + i, LANES);
    if (__builtin_reduce_or(weighed > least)) return true;
  })
  return false;
}

/* `window` is the first output's, and `largest` the tile's largest weighed input. Most tiles pass
 * after a look at a few vectors, since one large input serves all the windows that hold it. */
INLINE bool is_even_tile(const float *const *pixels, const float *scales, int64_t channels,
                         uint64_t window, uint64_t outputs, float largest) {
  if (!(largest < LARGEST_INPUT)) return false;
  if (largest == 0) return true;
  const uint64_t served = window << __builtin_clzll(window);
  while (outputs) {
    uint64_t inputs = window << __builtin_ctzll(outputs);
    while (!exceeds(pixels[63 - __builtin_clzll(inputs)], scales, channels,
                    largest / LARGEST_CONTRAST)) {
      inputs ^= 1ull << (63 - __builtin_clzll(inputs));
      if (!inputs) return false;
    }
    outputs &= ~(served >> __builtin_clzll(inputs));
  }
  return true;
}

#endif
