/* Transposition of elements of 1, 2, 4 or 8 bytes. */
#ifndef OMEP_TRANSPOSE_H
#define OMEP_TRANSPOSE_H

#include "runtime/common.h"

/* to[column * to_row + row] = from[row * from_row + column] */
void omep_transpose_block(float *to, int64_t to_row, const float *from, int64_t from_row,
                          int64_t rows, int64_t columns);

/* A copy between two views of one shape. It is fast where each has a contiguous axis. */
typedef struct {
  int64_t rank, element_bytes;
  const int64_t *sizes, *from_strides, *to_strides;
  const void *from;
  void *to;
} omep_transpose_args;

int omep_transpose(omep_runtime *rt, const omep_transpose_args *args);

#endif
