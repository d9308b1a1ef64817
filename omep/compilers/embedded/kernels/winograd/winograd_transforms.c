#include "winograd/cook_toom.h"
#include "winograd/weigh_channels.h"
#include "winograd/winograd.h"

/* `rows` and `points`, the tile's points along y and x, are constants in each copy. Returns the
 * largest magnitudes of the inputs. */
INLINE vf32 input_vector(float *to, int64_t point_step, const float *const *pixels, int64_t channel,
                         int n, int rows, int points) {
  vf32 halfway[MOST_POINTS][MOST_POINTS], line[MOST_POINTS], result[MOST_POINTS];
  vi32 largest = 0;
  if (rows == 1) {
    UNROLL for (int x = 0; x < points; x++) line[x] = load_f32(pixels[x] + channel, n);
    UNROLL for (int x = 0; x < points; x++) largest = max_i32(largest, magnitude_bits(line[x]));
  } else {
    ROLLED for (int x = 0; x < points; x++) {
      UNROLL for (int y = 0; y < rows; y++) line[y] = load_f32(pixels[y * points + x] + channel, n);
      UNROLL for (int y = 0; y < rows; y++) largest = max_i32(largest, magnitude_bits(line[y]));
      transform_inputs(result, line, rows);
      UNROLL for (int y = 0; y < rows; y++) halfway[y][x] = result[y];
    }
  }
  to += channel;
  ROLLED for (int y = 0; y < rows; y++) {
    transform_inputs(result, rows == 1 ? line : halfway[y], points);
    UNROLL for (int x = 0; x < points; x++, to += point_step) store_f32(to, LANES, result[x]);
  }
  return (vf32)largest;
}

INLINE void output_vector(float *const *pixels, int64_t height, int64_t width, const float *from,
                          int64_t point_step, vf32 bias, int64_t column, int n, int rows,
                          int points) {
  vf32 halfway[MOST_POINTS][MOST_POINTS], line[MOST_POINTS];
  from += column;
  if (rows == 1) {
    UNROLL for (int x = 0; x < points; x++) line[x] = load_f32(from + x * point_step, LANES);
  } else {
    ROLLED for (int x = 0; x < points; x++, from += point_step) {
      UNROLL for (int y = 0; y < rows; y++) line[y] =
          load_f32(from + y * points * point_step, LANES);
      UNROLL for (int y = 0; y < rows - 1; y++) {
        if (y >= height) continue;
        const vf32 sum = transform_output(line, rows, y);
        if (y == height - 1) halfway[y][x] = sum + line[rows - 1];
        else halfway[y][x] = sum;
      }
    }
  }
  ROLLED for (int y = 0; y < (rows == 1 ? 1 : height); y++, pixels += width) {
    if (rows > 1) {
      UNROLL for (int x = 0; x < points; x++) line[x] = halfway[y][x];
    }
    UNROLL for (int x = 0; x < points - 1; x++) {
      if (x >= width) continue;
      vf32 sum = transform_output(line, points, x) + bias;
      if (x == width - 1) sum += line[points - 1];
      store_f32(pixels[x] + column, n, sum);
    }
  }
}

#define TRANSFORMS(rows, points)                                                                  \
  static float input_##rows##_##points(float *to, int64_t point_step, const float *const *pixels, \
                                       const float *scales, int64_t channels) {                   \
    vi32 largest = 0;                                                                             \
    FOR_VECTORS(i, 0, channels, {                                                                 \
      const vf32 own = input_vector(to, point_step, pixels, i, n, rows, points);                  \
      largest = max_i32(largest, magnitude_bits(own * load_f32(scales + i, LANES)));              \
    })                                                                                            \
    return largest_magnitude(largest);                                                            \
  }                                                                                               \
  static void output_##rows##_##points(float *const *pixels, int64_t height, int64_t width,       \
                                       const float *from, int64_t point_step, const float *bias,  \
                                       int64_t columns) {                                         \
    FOR_VECTORS(i, 0, columns, {                                                                  \
      const vf32 shift = bias ? load_f32(bias + i, LANES) : 0.f;                                  \
      output_vector(pixels, height, width, from, point_step, shift, i, n, rows, points);          \
    })                                                                                            \
  }
TRANSFORMS(1, 6)
TRANSFORMS(1, 8)
TRANSFORMS(1, 10)
TRANSFORMS(4, 4)
TRANSFORMS(6, 6)
TRANSFORMS(8, 8)
#define BOTH(rows, points) \
  (omep_transforms) { input_##rows##_##points, output_##rows##_##points }

omep_transforms omep_winograd_transforms(int64_t rows, int64_t points) {
  if (rows == 1) return points == 6 ? BOTH(1, 6) : points == 8 ? BOTH(1, 8) : BOTH(1, 10);
  return points == 4 ? BOTH(4, 4) : points == 6 ? BOTH(6, 6) : BOTH(8, 8);
}
