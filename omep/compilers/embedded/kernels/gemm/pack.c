#include "gemm/pack.h"

#include "misc/transpose.h"

/* Rows to copy before moving to the next panel: reads and writes both stay in few streams. */
#define ROWS_AT_ONCE 8
#define PANELS_PER_UNIT 4

static void copy_rows(float *to, const float *from, int64_t row, int64_t depth, int64_t columns) {
  const int64_t whole = columns / PANEL * PANEL;
  for (int64_t first = 0; first < depth; first += ROWS_AT_ONCE) {
    const int64_t end = min_size(first + ROWS_AT_ONCE, depth);
    ROLLED for (int64_t left = 0; left < whole; left += PANEL) {
      ROLLED for (int64_t k = first; k < end; k++) {
        __builtin_memcpy(to + left * depth + k * PANEL, from + k * row + left, PANEL * sizeof *to);
      }
    }
  }
  ROLLED for (int64_t k = 0; k < depth && whole < columns; k++) {
    FOR_VECTORS(i, whole, columns, {
      store_f32(to + whole * depth + k * PANEL + i - whole, LANES, load_f32(from + k * row + i, n));
    })
  }
}

void omep_pack_block(float *to, const float *from, int64_t row, int64_t column, int64_t depth,
                     int64_t columns) {
  if (columns % PANEL) {
    __builtin_memset(to + columns / PANEL * PANEL * depth, 0, depth * PANEL * sizeof *to);
  }
  if (column == 1) return copy_rows(to, from, row, depth, columns);
  for (int64_t left = 0; left < columns; left += PANEL) {
    omep_transpose_block(to + left * depth, PANEL, from + left * column, column,
                         min_size(PANEL, columns - left), depth);
  }
}

static void pack_unit(const void *context, int64_t unit) {
  const omep_pack_args *p = context;
  const int64_t left = unit * PANELS_PER_UNIT * PANEL;
  omep_pack_block(p->to + left * p->depth, p->from + left * p->column, p->row, p->column, p->depth,
                  min_size(PANELS_PER_UNIT * PANEL, p->columns - left));
}

int omep_pack(omep_runtime *rt, const omep_pack_args *p) {
  const int64_t width = PANELS_PER_UNIT * PANEL;
  omep_parallel(rt, pack_unit, p, ceil_div(p->columns, width), p->depth * width / 2);
  return OMEP_OK;
}
