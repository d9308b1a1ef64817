#include "gemm/narrow_gemm.h"

#define MOST_ROWS 8
#define BLOCK_ROWS (16 * NARROW_ROWS)

/* `height` and `vectors` are constants in each copy. Past the last of `rows`, a tile computes that
 * row again. */
INLINE void multiply_tile(const omep_operands *in, int64_t rows, int64_t columns, int height,
                          int vectors) {
  const float *a[MOST_ROWS];
  UNROLL for (int row = 0; row < height; row++) {
    a[row] = in->a + (rows >= height ? row : min_size(row, rows - 1)) * in->lda;
    KEEP_IN_REGISTER(a[row]);
  }
  vf32 sums[MOST_ROWS][NARROW_VECTORS] = {0};
  const void *b = in->b;
#pragma clang loop unroll_count(2)
  for (int64_t k = 0; k < in->k; k++, b += in->b_panel) {
    vf32 right[NARROW_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) right[v] = load_f32(b + v * LANES * WORD, LANES);
    UNROLL for (int row = 0; row < height; row++) {
      const vf32 left = a[row][k];
      UNROLL for (int v = 0; v < vectors; v++) {
        sums[row][v] += left * right[v];
        PIN(sums[row][v]);
      }
    }
  }
  const int last = columns - (vectors - 1) * LANES;
  if (in->accumulate) {
    UNROLL for (int row = 0; row < height; row++) {
      const float *c = in->c + min_size(row, rows - 1) * in->ldc;
      UNROLL for (int v = 0; v < vectors; v++) sums[row][v] +=
          load_f32(c + v * LANES, v < vectors - 1 ? LANES : last);
    }
  }
  /* Where C has no gaps, the next row overwrites what a whole vector leaves past this one's end. */
  const bool may_overrun = last == LANES || (!in->accumulate && in->ldc == columns * WORD &&
                                             (rows - height) * columns >= LANES);
  UNROLL for (int row = 0; row < height; row++) {
    float *c = in->c + row * in->ldc;
    if (row >= rows) continue;
    UNROLL for (int v = 0; v < vectors; v++) {
      if (v < vectors - 1 || may_overrun) store_f32(c + v * LANES, LANES, sums[row][v]);
      else store_f32(c + v * LANES, last, sums[row][v]);
    }
  }
}

INLINE void multiply_tiles(omep_operands in, int64_t rows, int64_t columns, int vectors) {
  /* As many as the registers for sums and for pointers allow. */
  const int height = min_size(TILE_ROWS * TILE_VECTORS / vectors, MOST_ROWS);
  ROLLED for (; rows >= height; rows -= height, in.a += height * in.lda, in.c += height * in.ldc) {
    multiply_tile(&in, rows, columns, height, vectors);
  }
  /* A lower tile repeats fewer rows. */
  if (rows > height / 2) multiply_tile(&in, rows, columns, height, vectors);
  else if (rows > 0) multiply_tile(&in, rows, columns, height / 2, vectors);
}

void omep_narrow_microkernel(const omep_operands *in, int64_t rows, int64_t columns) {
  ASSERT(0 < columns && columns <= NARROW_VECTORS * LANES);
  if (columns <= LANES) multiply_tiles(*in, rows, columns, 1);
  else if (columns <= 2 * LANES) multiply_tiles(*in, rows, columns, 2);
  else multiply_tiles(*in, rows, columns, 3);
}

typedef double vtwos __attribute__((ext_vector_type(LANES / 2)));

/* For at most half a vector of columns, a step takes two terms of each, in neighbouring lanes. */
INLINE void multiply_pairs(const omep_operands *in, int64_t rows, int64_t columns) {
  const float *a[MOST_ROWS], *b = in->b;
  UNROLL for (int row = 0; row < MOST_ROWS; row++) {
    a[row] = in->a + (rows >= MOST_ROWS ? row : min_size(row, rows - 1)) * in->lda;
    KEEP_IN_REGISTER(a[row]);
  }
  vf32 sums[MOST_ROWS] = {0};
  int64_t k = 0;
  ROLLED for (; k + 2 <= in->k; k += 2, b += LANES) {
    UNROLL for (int row = 0; row < MOST_ROWS; row++) {
      double two;
      __builtin_memcpy(&two, a[row] + k, sizeof two);
      sums[row] += (vf32)(vtwos)two * load_f32(b, LANES);
    }
  }
  if (k < in->k) {
    UNROLL for (int row = 0; row < MOST_ROWS; row++) {
      sums[row] += (lane_numbers() % 2 ? 0.f : (vf32)a[row][k]) * load_f32(b, LANES);
    }
  }
  const bool may_overrun = in->ldc == columns * WORD && (rows - MOST_ROWS) * columns >= LANES / 2;
  UNROLL for (int row = 0; row < MOST_ROWS; row += 2) {
    vf32 even, odd;
    even.lo = sums[row].even, even.hi = sums[row + 1].even;
    odd.lo = sums[row].odd, odd.hi = sums[row + 1].odd;
    PIN(even);
    vf32 totals = even + odd;
    UNROLL for (int i = row; i < row + 2; i++, totals.lo = totals.hi) {
      if (may_overrun) __builtin_memcpy(in->c + i * in->ldc, &totals, sizeof totals / 2);
      else if (i < rows) store_f32(in->c + i * in->ldc, columns, totals);
    }
  }
}

static void multiply_in_pairs(omep_operands in, int64_t rows, int64_t columns) {
  ROLLED for (; rows >= MOST_ROWS; rows -= MOST_ROWS) {
    multiply_pairs(&in, rows, columns);
    in.a += MOST_ROWS * in.lda, in.c += MOST_ROWS * in.ldc;
  }
  if (rows) multiply_pairs(&in, rows, columns);
}

static void multiply_block(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  omep_operands in = {.lda = g->lda, .b = g->b, round_up(g->n, LANES) * WORD, .ldc = g->ldc, g->k};
  for (int64_t row = 0; row < block.rows; row += 2 * NARROW_ROWS) {
    const int64_t rows = min_size(2 * NARROW_ROWS, block.rows - row);
    in.a = block.a + row * g->lda, in.c = block.c + row * g->ldc;
    if (2 * g->n <= LANES) multiply_in_pairs(in, rows, g->n);
    else omep_narrow_microkernel(&in, rows, g->n);
    omep_finish(&g->epilogue, in.c, g->ldc / WORD, block.row + row, rows, 0, g->n);
  }
}

int omep_narrow_gemm(omep_runtime *rt, const omep_gemm_args *g) {
  const omep_gemm_plan plan = {g, .block_rows = BLOCK_ROWS, g->n};
  omep_gemm_in_blocks(rt, plan, NARROW_VECTORS * LANES, multiply_block);
  return OMEP_OK;
}
