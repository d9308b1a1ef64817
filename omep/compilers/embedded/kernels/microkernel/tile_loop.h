/* Makes `microkernel`, whose step is one element of A, from the macros of tile.h. Define ADD too if
 * the sums are not floats, and TAKES_WINDOWS as 1 if the rows of A may be windows. */
#include "microkernel/tile.h"

#ifndef ADD
#define ADD(a, b) ((a) + (b))
#define MOST_STREAMED_ROWS STREAMED_TILE_ROWS
#else
/* Products of integers may need spare registers. */
#define MOST_STREAMED_ROWS 2
#endif

#ifndef TAKES_WINDOWS
#define TAKES_WINDOWS 0
#endif

#define STEPS_PER_ROUND 4
#define PREFETCH_DISTANCE 8

/* `rows` and `vectors` are constants in each copy. */
INLINE void multiply_tiles(const omep_operands *in, int64_t panels, int rows, int vectors) {
  const int64_t prefetch_step = in->prefetch_step;
  const omep_tile_windows *windows = TAKES_WINDOWS ? in->windows : 0;
  const A_TYPE *a[TILE_ROWS];
  UNROLL for (int row = 0; row < rows; row++) {
    a[row] = in->a + (windows ? windows->rows[row] : row * in->lda);
    KEEP_IN_REGISTER(a[row]);
  }

  ROLLED for (int64_t panel = 0; panel < panels; panel++) {
    const B_TYPE *b = in->b + panel * in->b_panel;
    const void *prefetch = in->prefetch + panel * in->prefetch_panel;
    /* Each of the first panels fetches one of the next rows of A. */
    const A_TYPE *next_a = in->a + in->a_next + min_size(panel, rows - 1) * in->lda;
    KEEP_IN_REGISTER(next_a);
    tile_sums sums = {0};
    /* Fetching C now spares the stores below a wait. */
    UNROLL for (int row = 0; row < rows; row++) {
      UNROLL for (int column = 0; column < vectors * LANES; column += 16) {
        __builtin_prefetch(in->c + row * in->ldc + (panel * PANEL + column) * WORD);
      }
    }
    int64_t run = 0;
    ROLLED do {
      int64_t k = windows ? (uint64_t)windows->offsets[run] / sizeof(A_TYPE) : 0;
      int64_t left = windows ? windows->steps : in->k;
      ROLLED for (; left >= STEPS_PER_ROUND; left -= STEPS_PER_ROUND) {
        __builtin_prefetch(next_a + k, 0, 2);
        UNROLL for (int step = 0; step < STEPS_PER_ROUND; step++, k++, b += PANEL) {
          if (step % STEPS_PER_PREFETCH == 0) {
            __builtin_prefetch(prefetch, 0, 2);
            prefetch += prefetch_step;
          }
          /* Wide panels leave the L2 cache too fast for the hardware alone to keep up. */
          UNROLL for (int v = 0; LANES == 16 && v < vectors; v++) {
            __builtin_prefetch(b + PREFETCH_DISTANCE * PANEL + v * LANES);
          }
          multiply_step(sums, a, k, b, rows, vectors);
        }
      }
      ROLLED for (; left > 0; left--, k++, b += PANEL) multiply_step(sums, a, k, b, rows, vectors);
    }
    while (windows && ++run < windows->runs);
    sort_into_rows(sums, rows, vectors);

    void *c = in->c + panel * PANEL * WORD;
    const int64_t ldc = in->ldc;
    if (in->accumulate) {
      UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < vectors; v++) {
          sums[row][v] = ADD(sums[row][v], load_f32(c + row * ldc + v * LANES * WORD, LANES));
        }
      }
    }
    UNROLL for (int row = 0; row < rows; row++) {
      UNROLL for (int v = 0; v < vectors; v++) {
        store_f32(c + row * ldc + v * LANES * WORD, LANES, sums[row][v]);
      }
    }
  }
}

#include "microkernel/tile_cases.h"

#ifdef MULTIPLY_MATRICES
/* So many steps of a tile stay in the L1 cache. */
#define MOST_INTERLEAVED 256

/* Interleaves the rows once for all panels. Doing so in registers would take a seventh of the time
 * of each. A missing row repeats the last one. */
static void microkernel(const omep_operands *in, int64_t rows, int64_t columns) {
  const omep_tile_windows *windows = in->windows;
  const void *a[TILE_ROWS];
  UNROLL for (int i = 0; i < TILE_ROWS; i++) {
    const int64_t row = min_size(i, rows - 1);
    a[i] = in->a + (windows ? windows->rows[row] : row * in->lda);
  }
  interleaved_step steps[MOST_INTERLEAVED] ALIGNED;
  omep_operands part = *in;
  part.a = steps, part.lda = part.a_next = 0, part.windows = 0;
  const int64_t run_steps = windows ? windows->steps : in->k;
  int64_t run = 0, step = 0;
  FOR_BLOCKS(first, end, 0, in->k, MOST_INTERLEAVED) {
    ROLLED for (interleaved_step *to = steps; to < steps + (end - first); to++) {
      const int64_t offset = (windows ? windows->offsets[run] : 0) + step * sizeof(B_TYPE);
      UNROLL for (int i = 0; i < TILE_ROWS; i++)
          __builtin_memcpy(to->rows + i, a[i] + offset, sizeof(B_TYPE));
      if (++step == run_steps) step = 0, run++;
    }
    part.k = end - first;
    multiply_rows(&part, rows, columns);
    part.b += part.k * PANEL * sizeof(B_TYPE), part.prefetch += part.k * part.prefetch_step;
    part.accumulate = true;
  }
}
#else
/* A few rows are bound by memory, which delivers most to several streams at once. `rows` is a
 * constant in each copy. Returns how many columns it has done. */
INLINE int64_t multiply_streams(const omep_operands *in, int64_t columns, int rows) {
  const int vectors = min_size(STREAMS, TILE_ROWS / rows) * TILE_VECTORS;
  const int64_t steps = in->k, b_panel = in->b_panel;
  const A_TYPE *a[MOST_STREAMED_ROWS];
  UNROLL for (int row = 0; row < rows; row++) a[row] = in->a + row * in->lda;
  int64_t column = 0;
  ROLLED for (; column + vectors * LANES <= columns; column += vectors * LANES) {
    vf32 sums[MOST_STREAMED_ROWS][STREAMS * TILE_VECTORS] = {0};
    const void *b = in->b + column / PANEL * b_panel;
    ROLLED for (int64_t k = 0; k < steps; k++, b += PANEL * sizeof(B_TYPE)) {
      vf32 scales[MOST_STREAMED_ROWS];
      UNROLL for (int row = 0; row < rows; row++) scales[row] = SPLAT_A(a[row][k]);
      UNROLL for (int i = 0; i < vectors; i++) {
        const B_TYPE *from = b + i / TILE_VECTORS * b_panel;
        const vf32 right = LOAD_B(from + i % TILE_VECTORS * LANES, LANES);
        UNROLL for (int row = 0; row < rows; row++) {
          vf32 sum = MULTIPLY_ADD(sums[row][i], scales[row], right);
          /* Or the compiler widens all of B's vectors first, and runs out of registers. */
          if (rows > 1 && sizeof(B_TYPE) < WORD) PIN(sum);
          sums[row][i] = sum;
        }
      }
    }
    UNROLL for (int row = 0; row < rows; row++) {
      UNROLL for (int i = 0; i < vectors; i++) {
        store_f32(in->c + row * in->ldc + (column + i * LANES) * WORD, LANES, sums[row][i]);
      }
    }
  }
  return column;
}

static __attribute__((noinline)) void multiply_few_rows(omep_operands in, int64_t rows,
                                                        int64_t columns) {
  int64_t done = 0;
  UNROLL for (int height = 1; height <= MOST_STREAMED_ROWS; height++) {
    if (rows == height) done = multiply_streams(&in, columns, height);
  }
  in.b += done / PANEL * in.b_panel, in.c += done * WORD;
  multiply_rows(&in, rows, columns - done);
}

INLINE void microkernel(const omep_operands *in, int64_t rows, int64_t columns) {
  if (rows > MOST_STREAMED_ROWS || in->accumulate || in->windows) multiply_rows(in, rows, columns);
  else multiply_few_rows(*in, rows, columns);
}
#endif
