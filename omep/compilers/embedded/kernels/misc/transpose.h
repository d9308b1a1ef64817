/* Transposition of elements of 1, 2, 4 or 8 bytes. */
#ifndef OMEP_TRANSPOSE_H
#define OMEP_TRANSPOSE_H

#include "runtime/common.h"

/* to[column * to_row + row] = from[row * from_row + column] */
void omep_transpose_block(float *to, int64_t to_row, const float *from, int64_t from_row,
                          int64_t rows, int64_t columns);

typedef struct {
  int64_t batches, rows, columns, element_bytes;
  const void *from;
  omep_batch from_batch;
  int64_t from_row;
  void *to;
  omep_batch to_batch;
  int64_t to_row;
} omep_transpose_args;

int omep_transpose(omep_runtime *rt, const omep_transpose_args *args);

#endif
