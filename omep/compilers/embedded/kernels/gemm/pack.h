/* Lays the right side of a GEMM out in panels: [panel][depth][PANEL], padded with zeros. */
#ifndef OMEP_PACK_H
#define OMEP_PACK_H

#include "microkernel/microkernel.h"

/* One of `row` and `column`, the strides of the matrix, is 1. */
void omep_pack_block(float *to, const float *from, int64_t row, int64_t column, int64_t depth,
                     int64_t columns);

typedef struct {
  float *to;
  const float *from;
  int64_t row, column, depth, columns;
} omep_pack_args;

int omep_pack(omep_runtime *rt, const omep_pack_args *args);

#endif
