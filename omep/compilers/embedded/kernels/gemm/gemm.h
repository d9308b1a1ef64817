/* The driver of every GEMM: C = A B for each of a batch of matrices. It cuts C into blocks for the
 * caches and the threads, and knows of the elements only how many bytes they take.
 *
 * Strides are in bytes, and K counts the steps of the microkernel. */
#ifndef OMEP_GEMM_H
#define OMEP_GEMM_H

#include "microkernel/microkernel.h"

/* The most bytes in a window that is gathered. */
#define MOST_GATHERED 1024

/* The rows of A as windows of padded images, so that a convolution needs no im2col. */
typedef struct {
  /* From a row's number to its window. The last axis is along a row of pixels. */
  omep_batch pixels;
  /* A window is so many runs of bytes. With none, A is a matrix. */
  int64_t runs, run_bytes;
  const int64_t *offsets;
  /* Whether steps straddle the runs, as with a pixel's three colours. A tile's windows are then
   * copied side by side first. */
  bool is_gathered;
} omep_gemm_windows;

typedef struct {
  int64_t batches, m, n, k;
  /* The rows of A and of C are contiguous. */
  const void *a;
  omep_batch a_batch;
  int64_t lda;
  /* For one batch, and a packed B. */
  omep_gemm_windows windows;
  /* A packed B is [panel][k][PANEL]. Only unpacked_gemm.c reads the strides. */
  const void *b;
  omep_batch b_batch;
  int64_t b_stride_k, b_stride_n;
  /* Whether a packed B is likely to be in some cache still, from its last use. */
  bool is_cached;
  /* With a packed B, C may be null if the epilogue stores the results. */
  void *c;
  omep_batch c_batch;
  int64_t ldc;
  /* Its rows count through the whole batch. */
  omep_loop epilogue;
} omep_gemm_args;

/* A microkernel, and what the driver must know of its operands. */
typedef struct {
  omep_microkernel *microkernel;
  /* The bytes of one step: in a row of A, and in a column of B. */
  int64_t a_step, b_step;
  /* Whether each call must take the whole of K. */
  bool needs_whole_k;
  /* Set by the driver, if the rows of A are windows. */
  const omep_gemm_windows *windows;
  /* For widening_gemm.h: writes so many steps of one panel of B as float32. */
  void (*widen)(float *restrict to, const void *restrict panel, int64_t steps);
} omep_gemm_format;

#define WORD_FORMAT(microkernel) ((omep_gemm_format){microkernel, WORD, WORD})

/* For a packed B. */
int omep_gemm_packed(omep_runtime *rt, const omep_gemm_args *args, omep_gemm_format format);

/* How a GEMM is cut into units of work. */
typedef struct {
  const omep_gemm_args *gemm;
  omep_gemm_format format;
  int64_t block_rows, block_columns, block_k;
  int64_t row_blocks, column_blocks;
  /* A packed once for all units, where a method needs that. */
  const void *packed_a;
} omep_gemm_plan;

/* One unit: a block of C, with the matrices moved to its corner. */
typedef struct {
  int64_t row, column, rows, columns;
  const void *a, *b;
  void *c;
} omep_gemm_block;

/* How many units there are, and roughly the cycles of each. */
typedef struct {
  int64_t units, cycles;
} omep_work;

/* Settles on blocks of at most the plan's sizes, or on smaller ones to occupy all threads. C is
 * not empty. */
omep_work omep_gemm_divide(const omep_runtime *rt, omep_gemm_plan *plan, int64_t row_unit,
                           int64_t column_unit);
/* Divides C, and runs the method on each block. */
void omep_gemm_in_blocks(omep_runtime *rt, omep_gemm_plan plan, int64_t column_unit,
                         void (*method)(const void *plan, int64_t unit));
omep_gemm_block omep_gemm_block_at(const omep_gemm_plan *plan, int64_t unit);

/* Multiplies all rows of a block by one block of packed B. Meanwhile it fetches `prefetch_bytes`
 * for each panel from `operands.prefetch`, and it runs the epilogue if that is not null. */
void omep_gemm_rows(omep_gemm_format format, omep_operands operands, const omep_gemm_block *block,
                    int64_t prefetch_bytes, const omep_loop *epilogue);

/* A block of B takes this many bytes, well within the L2 cache. */
#define GEMM_BLOCK_BYTES OMEP_BLOCK_BYTES
/* A tile's rows of A, this many words long, stay in the L1 cache while the panels stream past. */
#define GEMM_BLOCK_DEPTH OMEP_BLOCK_DEPTH

#endif
