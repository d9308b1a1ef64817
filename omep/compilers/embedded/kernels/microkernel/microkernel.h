/* The innermost part of every GEMM: a few rows of A times panels of packed B, with each tile of C
 * held in registers.
 *
 * Strides are in bytes, and K counts steps. A step is what a microkernel takes at once: one float,
 * four bytes, or a block of 4-bit weights. The elements of C are four bytes wide. */
#ifndef OMEP_MICROKERNEL_H
#define OMEP_MICROKERNEL_H

#include "runtime/common.h"

#define TILE_ROWS OMEP_TILE_ROWS
#define TILE_VECTORS OMEP_TILE_VECTORS
/* The columns of a panel of B. */
#define PANEL (TILE_VECTORS * LANES)
/* The bytes of an element of C, and of a step of most microkernels. */
#define WORD 4
/* The most panels that a few rows of A read at once. */
#define STREAMS 4
/* Up to so many rows leave registers for more than one panel. */
#define STREAMED_TILE_ROWS (TILE_ROWS / 2)
/* A tile makes one prefetch for this many steps. */
#define STEPS_PER_PREFETCH (PANEL > 16 ? 1 : 2)

/* The function that loads a vector of f32, f16 or bf16 as float32. */
#define LOAD_AS_F32(type) LOAD_NAMED(type)
#define LOAD_NAMED(type) load_##type

/* A tile's rows of A as windows of an image: each is so many runs of steps. */
typedef struct {
  /* From A to each row, and from a row to each of its runs. */
  int64_t rows[TILE_ROWS];
  const int64_t *offsets;
  int64_t runs, steps;
} omep_tile_windows;

typedef struct {
  const void *a;
  int64_t lda;
  /* Null, unless the rows are windows. Only the microkernels of narrow words take those. */
  const omep_tile_windows *windows;
  /* The first panel, and the distance to the next. Whole vectors are read. */
  const void *b;
  int64_t b_panel;
  void *c;
  int64_t ldc;
  int64_t k;
  /* Whether to add to C. */
  bool accumulate;
  /* Memory to fetch meanwhile: each panel starts `prefetch_panel` after the one before, and moves
   * on by `prefetch_step` for each prefetch. It is never read. */
  const void *prefetch;
  int64_t prefetch_step, prefetch_panel;
  /* How far on the next rows of A lie, if they are worth fetching too. */
  int64_t a_next;
  /* For a microkernel that needs more than this: the call's arguments, and the place in C. */
  const void *call;
  int64_t row, column;
} omep_operands;

/* `rows` is from 1 to TILE_ROWS. */
typedef void omep_microkernel(const omep_operands *operands, int64_t rows, int64_t columns);

/* Calls function(arguments, rows, vectors), such that the last two are constants. */
#define WITH_TILE(rows, vectors, ...) \
  switch ((rows) * 4 + (vectors)) {   \
    TILE_CASES(1, __VA_ARGS__)        \
    TILE_CASES(2, __VA_ARGS__)        \
    TILE_CASES(3, __VA_ARGS__)        \
    TILE_CASES(4, __VA_ARGS__)        \
    TILE_CASES(5, __VA_ARGS__)        \
    TILE_CASES(6, __VA_ARGS__)        \
    TILE_CASES(7, __VA_ARGS__)        \
    TILE_CASES(8, __VA_ARGS__)        \
  }
#define TILE_CASES(height, ...)     \
  TILE_CASE(height, 1, __VA_ARGS__) \
  TILE_CASE(height, 2, __VA_ARGS__) \
  TILE_CASE(height, 3, __VA_ARGS__)
#define TILE_CASE(height, width, function, ...)                                             \
  case height * 4 + width:                                                                  \
    if (height <= TILE_ROWS && width <= TILE_VECTORS) function(__VA_ARGS__, height, width); \
    break;

/* The height of the next tile, such that none is left with too few rows to hide latency. */
INLINE int64_t next_tile_rows(int64_t left) {
  const int64_t tiles = ceil_div(left, TILE_ROWS);
  if (left >= TILE_ROWS * TILE_ROWS || left > tiles * (TILE_ROWS - 1)) return TILE_ROWS;
  return ceil_div(left, tiles);
}

#endif
