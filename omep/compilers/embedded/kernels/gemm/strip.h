/* The heart of every matrix product: a strip of a few rows of A times panels of B, with each
 * tile of the result held in registers. */
#ifndef OMEP_STRIP_H
#define OMEP_STRIP_H

#include "runtime/common.h"

#define TILE_ROWS OMEP_TILE_ROWS
#define TILE_VECTORS OMEP_TILE_VECTORS
/* The width of a panel. */
#define PANEL (TILE_VECTORS * LANES)
/* Panels that a strip of one row reads at once. */
#define STREAMS 4
/* A tile makes one prefetch for this many steps of its depth. */
#define STEPS_PER_PREFETCH (PANEL > 16 ? 1 : 2)

typedef struct {
  /* A(row, k) is a[row * a_row + k]. */
  const float *a;
  int64_t a_row;
  /* B(k, column) of a panel is b[panel * b_panel + k * PANEL + column]. Whole vectors are read. */
  const float *b;
  int64_t b_panel;
  float *c;
  int64_t c_row;
  int64_t depth;
  /* Whether to add to C. */
  bool accumulate;
  /* Memory to fetch meanwhile: each panel starts `ahead_panel` bytes after the one before, and
   * moves on by `ahead_step` bytes a prefetch. It is never read. */
  const char *ahead;
  int64_t ahead_step, ahead_panel;
  /* How far on the next strip of A lies, if it is worth fetching too. */
  int64_t a_below;
  /* For a function that needs more than this: the kernel's arguments, and the place in C. */
  const void *product;
  int64_t row, column;
} omep_strip;

/* `rows` is from 1 to TILE_ROWS. */
typedef void omep_strip_function(const omep_strip *strip, int64_t rows, int64_t columns);
omep_strip_function omep_strip_packed;

/* Calls function(arguments, rows, vectors), such that the last two are constants. */
#define WITH_TILE(rows, vectors, ...)                                                             \
  switch ((rows) * 4 + (vectors)) {                                                               \
    TILE_CASES(1, __VA_ARGS__) TILE_CASES(2, __VA_ARGS__) TILE_CASES(3, __VA_ARGS__)              \
    TILE_CASES(4, __VA_ARGS__) TILE_CASES(5, __VA_ARGS__) TILE_CASES(6, __VA_ARGS__)              \
    TILE_CASES(7, __VA_ARGS__) TILE_CASES(8, __VA_ARGS__)                                         \
  }
#define TILE_CASES(height, ...)                                                                   \
  TILE_CASE(height, 1, __VA_ARGS__) TILE_CASE(height, 2, __VA_ARGS__) TILE_CASE(height, 3, __VA_ARGS__)
#define TILE_CASE(height, width, function, ...)                                                   \
  case height * 4 + width:                                                                        \
    if (height <= TILE_ROWS && width <= TILE_VECTORS) function(__VA_ARGS__, height, width);       \
    break;

/* The height of the next strip, such that none is left with too few rows to hide latency. */
INLINE int64_t strip_rows(int64_t left) {
  const int64_t strips = ceil_div(left, TILE_ROWS);
  if (left >= TILE_ROWS * TILE_ROWS || left > strips * (TILE_ROWS - 1)) return TILE_ROWS;
  return ceil_div(left, strips);
}

#endif
