#include "misc/transpose.h"

/* Small enough that the lines of both sides stay in the cache. */
#define BLOCK 64

typedef float four __attribute__((ext_vector_type(4), aligned(1)));
typedef float eight __attribute__((ext_vector_type(8), aligned(1)));
#define SHUFFLE __builtin_shufflevector

/* Eight rows of four: no shuffle crosses the halves of a register. */
INLINE void transpose_tile(float *to, int64_t to_row, const float *from, int64_t from_row) {
  eight rows[4];
  UNROLL for (int i = 0; i < 4; i++) {
    const four upper = *(const four *)(from + i * from_row);
    const four lower = *(const four *)(from + (i + 4) * from_row);
    rows[i] = SHUFFLE(upper, lower, 0, 1, 2, 3, 4, 5, 6, 7);
  }
  const eight left[] = {SHUFFLE(rows[0], rows[1], 0, 8, 1, 9, 4, 12, 5, 13),
                        SHUFFLE(rows[0], rows[1], 2, 10, 3, 11, 6, 14, 7, 15)};
  const eight right[] = {SHUFFLE(rows[2], rows[3], 0, 8, 1, 9, 4, 12, 5, 13),
                         SHUFFLE(rows[2], rows[3], 2, 10, 3, 11, 6, 14, 7, 15)};
  UNROLL for (int i = 0; i < 2; i++) {
    *(eight *)(to + 2 * i * to_row) = SHUFFLE(left[i], right[i], 0, 1, 8, 9, 4, 5, 12, 13);
    *(eight *)(to + (2 * i + 1) * to_row) = SHUFFLE(left[i], right[i], 2, 3, 10, 11, 6, 7, 14, 15);
  }
}

void omep_transpose_block(float *to, int64_t to_row, const float *from, int64_t from_row,
                          int64_t rows, int64_t columns) {
  int64_t row = 0;
  for (; row + 8 <= rows; row += 8, to += 8, from += 8 * from_row) {
    int64_t column = 0;
    ROLLED for (; column + 4 <= columns; column += 4) {
      transpose_tile(to + column * to_row, to_row, from + column, from_row);
    }
    ROLLED for (; column < columns; column++) {
      UNROLL for (int i = 0; i < 8; i++) to[column * to_row + i] = from[i * from_row + column];
    }
  }
  ROLLED for (; row < rows; row++, to++, from += from_row) {
    ROLLED for (int64_t column = 0; column < columns; column++) to[column * to_row] = from[column];
  }
}

static void transpose_unit(const void *context, int64_t unit) {
  const omep_transpose_args *t = context;
  const int64_t across = ceil_div(t->columns, BLOCK), down = ceil_div(t->rows, BLOCK);
  const int64_t column = unit % across * BLOCK, row = unit / across % down * BLOCK;
  const int64_t batch = unit / across / down;
  float *to = (float *)t->to + batch_offset(&t->to_batch, batch);
  const float *from = (const float *)t->from + batch_offset(&t->from_batch, batch);
  omep_transpose_block(to + column * t->to_row + row, t->to_row, from + row * t->from_row + column,
                       t->from_row, min_size(BLOCK, t->rows - row),
                       min_size(BLOCK, t->columns - column));
}

int omep_transpose(omep_runtime *rt, const omep_transpose_args *t) {
  const int64_t units = t->batches * ceil_div(t->rows, BLOCK) * ceil_div(t->columns, BLOCK);
  omep_parallel(rt, transpose_unit, t, units, min_size(t->rows, BLOCK) * min_size(t->columns, BLOCK));
  return OMEP_OK;
}
