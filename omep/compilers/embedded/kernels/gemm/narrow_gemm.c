/* A GEMM of float32 whose B is only a few vectors wide. A tile then has so little work that the
 * usual driver's calls and prefetches would cost more, so one loop runs down all the rows.
 *
 * It is a template, built with VECTORS defined. B is packed as one panel of that width. */
#include "gemm/gemm.h"

/* As many as the registers for sums and for pointers allow. */
#define ROWS (TILE_ROWS * TILE_VECTORS / VECTORS < 8 ? TILE_ROWS * TILE_VECTORS / VECTORS : 8)
/* The rows that share one call of the epilogue. */
#define CHUNK_ROWS (96 / VECTORS)
#define BLOCK_ROWS (8 * CHUNK_ROWS)

/* Past the last of `rows`, a tile computes that row again. */
INLINE void multiply_tile(const omep_gemm_args *g, const void *first_a, void *c, int64_t rows) {
  const float *a[ROWS], *b = g->b;
  UNROLL for (int row = 0; row < ROWS; row++) {
    a[row] = first_a + min_size(row, rows - 1) * g->lda;
    KEEP_IN_REGISTER(a[row]);
  }
  vf32 sums[ROWS][VECTORS] = {0};
  _Pragma("clang loop unroll_count(2)") for (int64_t k = 0, end = g->k; k < end; k++) {
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int v = 0; v < VECTORS; v++) {
        sums[row][v] += a[row][k] * load_f32(b + (k * VECTORS + v) * LANES, LANES);
      }
    }
  }
  const int last = g->n - (VECTORS - 1) * LANES;
  const int64_t ldc = g->ldc;
  /* Where C has no gaps, the next row overwrites what a whole vector leaves past this one's end. */
  const bool may_overrun = last == LANES || (ldc == g->n * WORD && (rows - ROWS) * g->n >= LANES);
  UNROLL for (int row = 0; row < ROWS; row++, c += ldc) {
    if (row >= rows) break;
    UNROLL for (int v = 0; v < VECTORS; v++) {
      if (v < VECTORS - 1 || may_overrun) store_f32(c + v * LANES * WORD, LANES, sums[row][v]);
      else store_f32(c + v * LANES * WORD, last, sums[row][v]);
    }
  }
}

static void multiply_block(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args g = *plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  for (int64_t first = 0; first < block.rows; first += CHUNK_ROWS) {
    const int64_t end = min_size(first + CHUNK_ROWS, block.rows);
    int64_t row = first;
    ROLLED for (; row + ROWS <= end; row += ROWS) {
      __builtin_assume(end - row >= ROWS);
      multiply_tile(&g, block.a + row * g.lda, block.c + row * g.ldc, end - row);
    }
    if (row < end) multiply_tile(&g, block.a + row * g.lda, block.c + row * g.ldc, end - row);
    omep_finish(&g.epilogue, block.c + first * g.ldc, g.ldc / WORD, block.row + first, end - first, 0, g.n);
  }
}

int FUNCTION(omep_runtime *rt, const omep_gemm_args *g) {
  ASSERT(g->c && (VECTORS - 1) * LANES < g->n && g->n <= VECTORS * LANES);
  const omep_gemm_plan plan = {g, .block_rows = BLOCK_ROWS, g->n};
  omep_gemm_in_blocks(rt, plan, VECTORS * LANES, multiply_block);
  return OMEP_OK;
}
