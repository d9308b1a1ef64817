#include "taps.h"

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

INLINE void start_sums(tile_sums sums, const omep_taps *job, const float *out, int64_t column,
                       int height, int vectors) {
  if (job->accumulate) {
    UNROLL for (int p = 0; p < height; p++, out += job->out_pixel) {
      UNROLL for (int v = 0; v < vectors; v++) sums[p][v] = load_f32(out + v * LANES, LANES);
    }
    return;
  }
  UNROLL for (int v = 0; v < vectors; v++) {
    const vf32 bias = job->bias ? load_f32(job->bias + column + v * LANES, LANES) : 0.f;
    UNROLL for (int p = 0; p < height; p++) sums[p][v] = bias;
  }
}

INLINE void multiply_single_channels(tile_sums sums, const omep_taps *job, int64_t strip,
                                     const float *filters, int height, int vectors) {
  const float *pixels[MOST_PIXELS];
  UNROLL for (int p = 0; p < height; p++) pixels[p] = job->pixels[p] + strip * job->strip_step;
  const int64_t *offset = job->offsets, *end = offset + job->taps;
  ROLLED for (; offset != end; offset++, filters += vectors * LANES) {
    multiply_channel(sums, pixels, *offset, filters, height, vectors);
  }
}

INLINE void multiply_channels(tile_sums sums, omep_taps *job, int64_t strip, const float *filters,
                              int height, int vectors) {
  const char *ahead = job->ahead;
  const int64_t ahead_step = job->ahead_step;
  int64_t tap = 0;
  ROLLED do {
    const float *pixels[MOST_PIXELS];
    UNROLL for (int p = 0; p < height; p++) pixels[p] = job->pixels[tap * job->tap_pixels + p];
    int64_t k = job->offsets[tap] + strip * job->strip_step;
    const int64_t rounds_end = k + (job->channels & -CHANNELS_PER_ROUND);
    ROLLED for (; k != rounds_end; k += CHANNELS_PER_ROUND) {
      UNROLL for (int i = 0; i < fetches_per_round(vectors); i++, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
      }
      UNROLL for (int i = 0; i < CHANNELS_PER_ROUND; i++, filters += vectors * LANES) {
        multiply_channel(sums, pixels, k + i, filters, height, vectors);
      }
    }
    const int64_t end = k + (job->channels & (CHANNELS_PER_ROUND - 1));
    ROLLED for (; k != end; k++, filters += vectors * LANES) {
      multiply_channel(sums, pixels, k, filters, height, vectors);
    }
  } while (++tap < job->taps);
  job->ahead = ahead;
}

INLINE void multiply_tile(omep_taps *job, int64_t strip, int64_t column, int height, int vectors) {
  const float *filters = job->filters + column * job->taps * job->channels;
  float *out = job->out + strip * height * job->out_pixel + column;
  tile_sums sums;
  start_sums(sums, job, out, column, height, vectors);
  if (job->channels == 1 && job->tap_pixels == 0) {
    multiply_single_channels(sums, job, strip, filters, height, vectors);
  } else {
    multiply_channels(sums, job, strip, filters, height, vectors);
  }
  const int64_t out_pixel = job->out_pixel;
  UNROLL for (int p = 0; p < height; p++, out += out_pixel) {
    UNROLL for (int v = 0; v < vectors; v++) store_f32(out + v * LANES, LANES, sums[p][v]);
  }
}

typedef void tile_function(omep_taps *job, int64_t strip, int64_t column);

#define TILE(height, vectors)                                                                     \
  static void tile_##height##_##vectors(omep_taps *job, int64_t strip, int64_t column) {          \
    if (height <= strip_pixels(vectors)) multiply_tile(job, strip, column, height, vectors);      \
  }
#define TILES(height) TILE(height, 1) TILE(height, 2) TILE(height, 3)
TILES(1) TILES(2) TILES(3) TILES(4) TILES(5) TILES(6) TILES(7) TILES(8)

#define NAMES(height) {tile_##height##_1, tile_##height##_2, tile_##height##_3}
static tile_function *const tiles[MOST_PIXELS][MOST_VECTORS] = {
    NAMES(1), NAMES(2), NAMES(3), NAMES(4), NAMES(5), NAMES(6), NAMES(7), NAMES(8)};

/* A panel that ends within a vector goes through a buffer. */
static void multiply_ragged(omep_taps *job, int64_t strip, int64_t column, int64_t height) {
  float whole[MOST_PIXELS][MOST_VECTORS * LANES] ALIGNED;
  const int64_t columns = job->columns - column, out_pixel = job->out_pixel;
  float *const origin = job->out, *out = origin + strip * height * out_pixel + column;
  const bool accumulate = job->accumulate;
  job->out_pixel = MOST_VECTORS * LANES, job->accumulate = false;
  job->out = whole[0] - strip * height * job->out_pixel - column;
  tiles[height - 1][(columns - 1) / LANES](job, strip, column);
  job->out = origin, job->out_pixel = out_pixel, job->accumulate = accumulate;

  ROLLED for (int64_t p = 0; p < height; p++, out += out_pixel) {
    FOR_VECTORS(i, 0, columns, {
      const vf32 sum = load_f32(whole[p] + i, LANES);
      store_f32(out + i, n, accumulate ? sum + load_f32(out + i, n) : sum);
    })
  }
}

void omep_multiply_taps(omep_taps *job, int64_t height) {
  const int64_t width = job->vectors * LANES, columns = job->columns;
  tile_function *const *const row = tiles[height - 1], *const whole = row[job->vectors - 1];
  for (int64_t strip = 0; strip < job->strips; strip++) {
    int64_t column = 0;
    for (; column + width <= columns; column += width) whole(job, strip, column);
    if (columns % LANES) multiply_ragged(job, strip, column, height);
    else if (column < columns) row[(columns - column) / LANES - 1](job, strip, column);
  }
}
