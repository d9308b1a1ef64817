/* The body of each omep_strip_function. Define STRIP_NAME. Where the 32-bit words are not floats,
 * also define MULTIPLY_ADD and ADD. */
#include "gemm/tile.h"

#ifndef ADD
#define ADD(a, b) ((a) + (b))
#endif

#define STEPS_PER_ROUND 4
#define STEPS_AHEAD 8

/* `rows` and `vectors` are constants in each copy. */
INLINE void multiply_tiles(const omep_strip *strip, int64_t panels, int rows, int vectors) {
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
    /* Fetching C now spares the stores below a wait. */
    UNROLL for (int row = 0; row < rows; row++) {
      UNROLL for (int column = 0; column < vectors * LANES; column += 16) {
        __builtin_prefetch(strip->c + panel * PANEL + row * strip->c_row + column);
      }
    }
    ROLLED for (; left >= STEPS_PER_ROUND; left -= STEPS_PER_ROUND) {
      __builtin_prefetch(below + k, 0, 2);
      UNROLL for (int step = 0; step < STEPS_PER_ROUND; step++, k++, b += PANEL) {
        if (step % STEPS_PER_PREFETCH == 0) {
          __builtin_prefetch(ahead, 0, 2);
          ahead += ahead_step;
        }
        /* Wide panels leave the L2 cache too fast for the hardware alone to keep up. */
        UNROLL for (int v = 0; LANES == 16 && v < vectors; v++) {
          __builtin_prefetch(b + STEPS_AHEAD * PANEL + v * LANES);
        }
        multiply_step(sums, a, k, b, rows, vectors);
      }
    }
    ROLLED for (; left > 0; left--, k++, b += PANEL) {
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

/* One row is bound by memory, which delivers most to several streams at once. */
static __attribute__((noinline)) void multiply_streams(const omep_strip *strip, int64_t columns) {
  const int64_t depth = strip->depth, b_panel = strip->b_panel;
  ROLLED for (int64_t column = 0; column < columns; column += STREAMS * PANEL) {
    vf32 sums[STREAMS * TILE_VECTORS] = {0};
    const float *b = strip->b + column / PANEL * b_panel;
    ROLLED for (int64_t k = 0; k < depth; k++, b += PANEL) {
      const vf32 scale = strip->a[k];
      UNROLL for (int i = 0; i < STREAMS * TILE_VECTORS; i++) {
        const float *from = b + i / TILE_VECTORS * b_panel + i % TILE_VECTORS * LANES;
        sums[i] = MULTIPLY_ADD(sums[i], scale, load_f32(from, LANES));
      }
    }
    __builtin_memcpy(strip->c + column, sums, sizeof sums);
  }
}

#include "gemm/strip_cases.h"

void STRIP_NAME(const omep_strip *strip, int64_t rows, int64_t columns) {
  const int64_t streamed = columns / (STREAMS * PANEL) * STREAMS * PANEL;
  if (rows > 1 || strip->accumulate || !streamed) return multiply_strip(strip, rows, columns);
  multiply_streams(strip, streamed);
  omep_strip rest = *strip;
  rest.b += streamed / PANEL * rest.b_panel, rest.c += streamed;
  multiply_strip(&rest, 1, columns - streamed);
}
