/* One step of a GEMM's register tile. Define MULTIPLY_ADD first if the 32-bit words are not
 * floats, B_TYPE and LOAD_B if B is stored in fewer bits, and A_TYPE and SPLAT_A if A is in more.
 */
#ifndef OMEP_TILE_H
#define OMEP_TILE_H

#include "microkernel/microkernel.h"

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

typedef vf32 tile_sums[TILE_ROWS][TILE_VECTORS];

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

#endif
