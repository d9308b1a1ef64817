/* C = A B for each of a batch of matrices. */
#ifndef OMEP_GEMM_H
#define OMEP_GEMM_H

#include "gemm/strip.h"

typedef struct {
  int64_t batches, rows, columns, depth;
  /* The rows of A and of C are contiguous. */
  const float *a;
  omep_batch a_batch;
  int64_t a_row;
  /* Either as omep_pack leaves it, or with a stride of 1 along its rows or its columns. */
  const float *b;
  omep_batch b_batch;
  bool b_is_packed;
  int64_t b_row, b_column;
  float *c;
  omep_batch c_batch;
  int64_t c_row;
  /* Its rows count through the whole batch. */
  omep_loop epilogue;
} omep_gemm_args;

int omep_gemm(omep_runtime *rt, const omep_gemm_args *args);

/* How a product is cut into units of work. */
typedef struct {
  const omep_gemm_args *gemm;
  int64_t block_rows, block_columns, block_depth;
  int64_t row_blocks, column_blocks;
  /* A packed once for all units, where a method needs that. */
  const float *packed_a;
  omep_strip_function *multiply;
} omep_gemm_plan;

/* One unit: a block of C, with the matrices moved to its corner. */
typedef struct {
  int64_t row, column, rows, columns;
  const float *a, *b;
  float *c;
} omep_gemm_block;

/* How many units there are, and roughly the cycles of each. */
typedef struct {
  int64_t units, cycles;
} omep_work;

/* Settles on blocks of at most the plan's sizes, or on smaller ones to occupy all threads. The
 * product is not empty. */
omep_work omep_gemm_divide(const omep_runtime *rt, omep_gemm_plan *plan, int64_t row_unit,
                           int64_t column_unit);
/* Divides the product, and runs the method on each block. */
void omep_gemm_in_blocks(omep_runtime *rt, omep_gemm_plan plan, int64_t column_unit,
                         void (*method)(const void *plan, int64_t unit));
omep_gemm_block omep_gemm_block_at(const omep_gemm_plan *plan, int64_t unit);

/* Of a packed B. The next unit is to the right, or starts the next rows. After the last rows, the
 * memory that follows most likely holds the next product's weights. */
INLINE const float *omep_gemm_weights_after(const omep_gemm_args *g, const omep_gemm_block *block) {
  const bool wraps = block->column + block->columns == g->columns &&
                     block->row + block->rows < g->batches * g->rows;
  return wraps ? g->b : block->b + round_up(block->columns, PANEL) * g->depth;
}

/* For a packed B, whose words and A's are whatever `multiply` takes them for. C may be null, if
 * the epilogue stores the results. With `in_one_pass`, each strip has the whole depth. */
int omep_gemm_packed(omep_runtime *rt, const omep_gemm_args *args, omep_strip_function *multiply,
                     bool in_one_pass);

/* The methods for a B that arrives at run time. */
int omep_gemm_unpacked(omep_runtime *rt, const omep_gemm_args *args);

/* Multiplies every strip of A by one block of packed B. While it does so it fetches `ahead_bytes`
 * for each panel from `strip.ahead`, and it runs the epilogue if that is not null. */
void omep_gemm_strips(omep_strip_function *multiply, omep_strip strip, const omep_gemm_block *block,
                      int64_t ahead_bytes, const omep_loop *epilogue);

/* A block of B takes this many floats, well within the L2 cache. */
#define GEMM_BLOCK_FLOATS (OMEP_BLOCK_BYTES / 4)
/* A strip of A this deep stays in the L1 cache while the panels stream past. */
#define GEMM_BLOCK_DEPTH OMEP_BLOCK_DEPTH

#endif
