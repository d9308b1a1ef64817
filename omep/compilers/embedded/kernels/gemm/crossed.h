/* A product with constant weights that puts idle adders to work, by Winograd's identity of 1968:
 *
 *   a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
 *
 * The last two terms belong to a row of A and to a column of B alone. So two additions replace one
 * multiplication, which pays on a CPU that adds and multiplies in different units.
 *
 * The identity rounds well only if both sides are of one size. Powers of two therefore bring each
 * column of B, and each row of A, to the same length. Where that is not enough, as for sparse
 * weights or for a row that is not finite, the product is the plain one. */
#ifndef OMEP_CROSSED_H
#define OMEP_CROSSED_H

#include "gemm/gemm.h"

_Static_assert(LANES == 8 && TILE_VECTORS == 2, "the tile is laid out for 16 registers of 8 lanes");

/* A round is four pairs of steps. Each is crossed for one of a panel's two vectors, in turn. The
 * last two subtract instead of adding, so that inputs of one sign do not swell the sums. */
#define ROUND 8
/* The mean square of a scaled column or row. It is so small that no sum overflows too soon. */
#define SCALED_SQUARE 0x1p-24f

/* What `notes` holds, for a depth and for columns padded to whole panels. */
typedef struct {
  /* Not zero if the weights and the CPU suit the identity. */
  float *may_cross;
  /* For each step: the mean square of the scaled weights, over SCALED_SQUARE. */
  float *strengths;
  /* For each column: what undoes its scaling, and the sum of its terms b0 b1. */
  float *factors, *own_terms;
} crossed_notes;

INLINE crossed_notes notes_at(const float *notes, int64_t depth, int64_t columns) {
  float *strengths = (float *)notes + PANEL, *factors = strengths + depth;
  return (crossed_notes){(float *)notes, strengths, factors, factors + round_up(columns, PANEL)};
}

typedef struct {
  /* One batch, whose depth is a multiple of ROUND. Its B is as omep_crossed_weights leaves it, and
   * it has no epilogue of its own. */
  omep_gemm_args product;
  const float *notes;
  omep_loop epilogue;
  /* Null, or a matrix like C that the epilogue will read. */
  const float *companion;
} omep_crossed_args;

int omep_crossed(omep_runtime *rt, const omep_crossed_args *args);

#endif
