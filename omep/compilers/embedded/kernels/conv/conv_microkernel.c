#include "conv/conv_microkernel.h"

typedef vf32 tile_sums[MOST_PIXELS][MOST_VECTORS];

/* `height` and `vectors` are constants in each copy of these functions. */
INLINE void multiply_channel(tile_sums sums, const float *const *pixels, int64_t k,
                             const float *filters, int height, int vectors) {
  vf32 weights[MOST_VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) weights[v] = load_f32(filters + v * LANES, LANES);
  UNROLL for (int p = 0; p < height; p++) {
    const vf32 value = pixels[p][k];
    UNROLL for (int v = 0; v < vectors; v++) {
      vf32 sum = sums[p][v] + value * weights[v];
      PIN(sum);
      sums[p][v] = sum;
    }
  }
}

/* Where a tile lies: `shift` is added to each pixel's pointer. */
#define TILE_PARAMETERS \
  omep_conv_operands *job, int64_t shift, const float *filters, float *out, int64_t column

INLINE void prefetch_tile(const float *corner, int64_t out_pixel, int height, int vectors) {
  UNROLL for (int p = 0; p < height; p++, corner += out_pixel) {
    UNROLL for (int i = 0; i < vectors * LANES; i += 16) __builtin_prefetch(corner + i);
  }
}

/* For a panel that ends within a vector. */
static __attribute__((noinline)) void store_ragged(float *to, int64_t step, const vf32 *from,
                                                   int height, int n) {
  ROLLED for (int p = 0; p < height; p++) store_f32(to + p * step, n, from[p]);
}

INLINE void start_sums(tile_sums sums, const omep_conv_operands *job, const float *out,
                       int64_t column, int height, int vectors) {
  if (job->companion)
    prefetch_tile(job->companion + (out - job->out), job->out_pixel, height, vectors);
  if (job->accumulate) {
    const int n = min_size(job->columns - column - (vectors - 1) * LANES, LANES);
    UNROLL for (int p = 0; p < height; p++, out += job->out_pixel) {
      UNROLL for (int v = 0; v < vectors - 1; v++) sums[p][v] = load_f32(out + v * LANES, LANES);
      sums[p][vectors - 1] = load_f32(out + (vectors - 1) * LANES, n);
    }
    return;
  }
  prefetch_tile(out, job->out_pixel, height, vectors);
  UNROLL for (int v = 0; v < vectors; v++) {
    const vf32 bias = job->bias ? load_f32(job->bias + column + v * LANES, LANES) : 0.f;
    UNROLL for (int p = 0; p < height; p++) sums[p][v] = bias;
  }
}

INLINE void multiply_single_channels(tile_sums sums, const omep_conv_operands *job, int64_t shift,
                                     const float *filters, int height, int vectors) {
  const float *pixels[MOST_PIXELS];
  UNROLL for (int p = 0; p < height; p++) {
    pixels[p] = job->pixels[p] + shift;
    KEEP_IN_REGISTER(pixels[p]);
  }
  const int64_t *offset = job->offsets, *end = offset + job->taps;
  ROLLED for (; offset != end; offset++, filters += vectors * LANES) {
    multiply_channel(sums, pixels, *offset, filters, height, vectors);
  }
}

/* A stream stays in memory, for the pixels' pointers leave no register to spare. */
INLINE void prefetch_from(omep_stream *stream, int prefetches) {
  const char *next = stream->next;
  UNROLL for (int i = 0; i < prefetches; i++) {
    __builtin_prefetch(next, 0, 2);
    next += stream->step;
    KEEP_IN_REGISTER(next);
  }
  stream->next = next;
}

INLINE void multiply_channels(tile_sums sums, omep_conv_operands *job, int64_t shift,
                              const float *filters, int height, int vectors) {
  const float *const *table = job->pixels;
  int64_t tap = 0;
  ROLLED do {
    if (__builtin_expect(!table[0], 0)) {
      filters += job->channels * vectors * LANES;
      continue;
    }
    const float *pixels[MOST_PIXELS];
    UNROLL for (int p = 0; p < height; p++) pixels[p] = table[p];
    int64_t k = job->offsets[tap] + shift;
    const int64_t rounds_end = k + (job->channels & -CHANNELS_PER_ROUND);
    ROLLED while (k != rounds_end) {
      prefetch_from(&job->pixel_stream, 1);
      prefetch_from(&job->filter_stream, filter_prefetches(vectors));
      UNROLL for (int i = 0; i < CHANNELS_PER_ROUND; i++, filters += vectors * LANES) {
        multiply_channel(sums, pixels, k + i, filters, height, vectors);
      }
      k += CHANNELS_PER_ROUND;
      KEEP_IN_REGISTER(k);
    }
    const int64_t end = k + (job->channels & (CHANNELS_PER_ROUND - 1));
    ROLLED for (; k != end; k++, filters += vectors * LANES) {
      KEEP_IN_REGISTER(k);
      multiply_channel(sums, pixels, k, filters, height, vectors);
    }
  }
  while (table += job->tap_pixels, ++tap < job->taps);
}

INLINE void multiply_tile(TILE_PARAMETERS, int height, int vectors) {
  tile_sums sums;
  start_sums(sums, job, out, column, height, vectors);
  if (job->channels == 1 && job->tap_pixels == 0) {
    multiply_single_channels(sums, job, shift, filters, height, vectors);
  } else {
    multiply_channels(sums, job, shift, filters, height, vectors);
  }
  const int64_t out_pixel = job->out_pixel, left = job->columns - column;
  if (__builtin_expect(left >= vectors * LANES, 1)) {
    UNROLL for (int p = 0; p < height; p++, out += out_pixel) {
      UNROLL for (int v = 0; v < vectors; v++) store_f32(out + v * LANES, LANES, sums[p][v]);
    }
    return;
  }
  vf32 last[MOST_PIXELS];
  UNROLL for (int p = 0; p < height; p++) {
    UNROLL for (int v = 0; v < vectors - 1; v++) {
      store_f32(out + p * out_pixel + v * LANES, LANES, sums[p][v]);
    }
    last[p] = sums[p][vectors - 1];
  }
  store_ragged(out + (vectors - 1) * LANES, out_pixel, last, height, left & (LANES - 1));
}

typedef void tile_function(TILE_PARAMETERS);

#define TILE(height, vectors)                                         \
  static void tile_##height##_##vectors(TILE_PARAMETERS) {            \
    if (height > tile_pixels(vectors)) return;                        \
    multiply_tile(job, shift, filters, out, column, height, vectors); \
  }
#define TILES(height) TILE(height, 1) TILE(height, 2) TILE(height, 3)
TILES(1)
TILES(2)
TILES(3)
TILES(4)
TILES(5)
TILES(6)
TILES(7)
TILES(8)

#define NAMES(height) {tile_##height##_1, tile_##height##_2, tile_##height##_3}
static tile_function *const tile_functions[MOST_PIXELS][MOST_VECTORS] = {
    NAMES(1), NAMES(2), NAMES(3), NAMES(4), NAMES(5), NAMES(6), NAMES(7), NAMES(8)};

void omep_conv_microkernel(omep_conv_operands *job, int64_t height) {
  const int64_t width = job->vectors * LANES, columns = job->columns;
  const int64_t panel = width * job->taps * job->channels;
  tile_function *const *const row = tile_functions[height - 1], *const whole =
                                                                    row[job->vectors - 1];
  float *out = job->out;
  for (int64_t tile = 0, shift = job->shift; tile < job->tiles; tile++, shift += job->tile_step) {
    const float *filters = job->filters;
    int64_t column = 0;
    for (; column + width <= columns; column += width, filters += panel) {
      whole(job, shift, filters, out + column, column);
    }
    if (column < columns)
      row[(columns - column - 1) / LANES](job, shift, filters, out + column, column);
    out += height * job->out_pixel;
  }
}
