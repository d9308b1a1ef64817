/* The body of each omep_strip_function. Define STRIP_NAME and STRIP_IS_PACKED. Where the 32-bit
 * words are not floats, also define what it means to multiply and to add them. */
#include "strip.h"

#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(sum, a, b) ((sum) + (a) * (b))
#endif
#ifndef ADD
#define ADD(a, b) ((a) + (b))
#endif

#define STEPS_PER_ROUND 4
#define STEPS_AHEAD 8

typedef vf32 tile_sums[TILE_ROWS][TILE_VECTORS];

INLINE void multiply_step(tile_sums sums, const float *const *a, int64_t k, const float *b,
                          int rows, int vectors) {
  vf32 row_of_b[TILE_VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) row_of_b[v] = load_f32(b + v * LANES, LANES);
  UNROLL for (int row = 0; row < rows; row++) {
    const vf32 scale = a[row][k];
    UNROLL for (int v = 0; v < vectors; v++) {
      vf32 sum = MULTIPLY_ADD(sums[row][v], scale, row_of_b[v]);
      PIN(sum);
      sums[row][v] = sum;
    }
  }
}

/* `rows` and `vectors` are constants in each copy. */
INLINE void multiply_tiles(const omep_strip *strip, int64_t panels, int rows, int vectors) {
  const int64_t a_step = STRIP_IS_PACKED ? 1 : strip->a_step;
  const int64_t b_step = STRIP_IS_PACKED ? PANEL : strip->b_step;
  const int64_t ahead_step = strip->ahead_step;
  const float *a[TILE_ROWS];
  UNROLL for (int row = 0; row < rows; row++) {
    a[row] = strip->a + row * strip->a_row;
    KEEP_IN_REGISTER(a[row]);
  }

  ROLLED for (int64_t panel = 0; panel < panels; panel++) {
    const float *b = strip->b + panel * strip->b_panel;
    const char *ahead = strip->ahead + panel * strip->ahead_panel;
    /* Each of the first panels fetches one row of the strip below. */
    const float *below = strip->a + strip->a_below + min_size(panel, rows - 1) * strip->a_row;
    KEEP_IN_REGISTER(below);
    tile_sums sums;
    UNROLL for (int row = 0; row < rows; row++) {
      UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = 0.f;
    }
    int64_t k = 0, left = strip->depth;
    if (STRIP_IS_PACKED) {
      /* Fetching C now spares the stores below a wait. */
      UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int column = 0; column < vectors * LANES; column += 16) {
          __builtin_prefetch(strip->c + panel * PANEL + row * strip->c_row + column);
        }
      }
    }
    ROLLED for (; left >= STEPS_PER_ROUND; left -= STEPS_PER_ROUND) {
      if (STRIP_IS_PACKED) __builtin_prefetch(below + k, 0, 2);
      UNROLL for (int step = 0; step < STEPS_PER_ROUND; step++, k += a_step, b += b_step) {
        if (STRIP_IS_PACKED && step % STEPS_PER_PREFETCH == 0) {
          __builtin_prefetch(ahead, 0, 2);
          ahead += ahead_step;
        }
        /* Wide panels leave the L2 cache too fast for the hardware alone to keep up. */
        UNROLL for (int v = 0; STRIP_IS_PACKED && LANES == 16 && v < vectors; v++) {
          __builtin_prefetch(b + STEPS_AHEAD * PANEL + v * LANES);
        }
        if (!STRIP_IS_PACKED) {
          KEEP_IN_REGISTER(k);
          KEEP_IN_REGISTER(b);
        }
        multiply_step(sums, a, k, b, rows, vectors);
      }
    }
    ROLLED for (; left > 0; left--, k += a_step, b += b_step) {
      multiply_step(sums, a, k, b, rows, vectors);
    }

    float *c = strip->c + panel * PANEL;
    const int64_t c_row = strip->c_row;
    if (strip->accumulate) {
      UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < vectors; v++) {
          sums[row][v] = ADD(sums[row][v], load_f32(c + row * c_row + v * LANES, LANES));
        }
      }
    }
    UNROLL for (int row = 0; row < rows; row++) {
      UNROLL for (int v = 0; v < vectors; v++) {
        store_f32(c + row * c_row + v * LANES, LANES, sums[row][v]);
      }
    }
  }
}

#include "strip_cases.h"
