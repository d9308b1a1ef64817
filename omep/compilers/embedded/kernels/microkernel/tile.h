/* One step of a GEMM's register tile. Define MULTIPLY_ADD first if the 32-bit words are not
 * floats, B_TYPE and LOAD_B if B is stored in fewer bits, and A_TYPE and SPLAT_A if A is in more.
 * Or define MULTIPLY_MATRICES, for one of Arm's matrix instructions. */
#ifndef OMEP_TILE_H
#define OMEP_TILE_H

#include "microkernel/microkernel.h"

typedef vf32 tile_sums[TILE_ROWS][TILE_VECTORS];

#ifdef MULTIPLY_MATRICES

/* A step is two words, in a row of A and in a column of B. The tile's rows come interleaved. */
#define B_TYPE uint64_t
typedef struct {
  B_TYPE rows[TILE_ROWS];
} interleaved_step;
#define A_TYPE interleaved_step

/* An instruction takes two rows and two columns. So until the end, two rows share their vectors:
 * the first has the left half of both, and the second the right half. */
INLINE void multiply_step(tile_sums sums, const A_TYPE *const *a, int64_t k, const B_TYPE *b,
                          int rows, int vectors) {
  vi32 pairs[TILE_ROWS / 2];
  UNROLL for (int row = 0; row < rows; row += 2) {
    pairs[row / 2] = load_i32((const int32_t *)(a[0][k].rows + row), LANES);
  }
  UNROLL for (int half = 0; half < 2 * vectors; half++) {
    const vi32 columns = load_i32((const int32_t *)b + half * LANES, LANES);
    UNROLL for (int row = 0; row < rows; row += 2) {
      vf32 sum = MULTIPLY_MATRICES(sums[row + half % 2][half / 2], pairs[row / 2], columns);
      PIN(sum);
      sums[row + half % 2][half / 2] = sum;
    }
  }
}

INLINE void sort_into_rows(tile_sums sums, int rows, int vectors) {
  UNROLL for (int row = 0; row < rows; row += 2) {
    UNROLL for (int v = 0; v < vectors; v++) {
      sort_pair((vi32 *)&sums[row][v], (vi32 *)&sums[row + 1][v]);
    }
  }
}

#else

#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(sum, a, b) ((sum) + (a) * (b))
#endif
#ifndef A_TYPE
#define A_TYPE float
#define SPLAT_A(a) (a)
#endif
#ifndef B_TYPE
#define B_TYPE float
#define LOAD_B load_f32
#endif

INLINE void multiply_step(tile_sums sums, const A_TYPE *const *a, int64_t k, const B_TYPE *b,
                          int rows, int vectors) {
  vf32 row_of_b[TILE_VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) row_of_b[v] = LOAD_B(b + v * LANES, LANES);
  UNROLL for (int row = 0; row < rows; row++) {
    const vf32 scale = SPLAT_A(a[row][k]);
    UNROLL for (int v = 0; v < vectors; v++) {
      vf32 sum = MULTIPLY_ADD(sums[row][v], scale, row_of_b[v]);
      PIN(sum);
      sums[row][v] = sum;
    }
  }
}

INLINE void sort_into_rows(tile_sums sums, int rows, int vectors) {}

#endif
#endif
