/* Measures the left side of a bounded product. */
#ifndef OMEP_ROW_LENGTHS_H
#define OMEP_ROW_LENGTHS_H

#include "qgemm/bounded_gemm.h"

typedef struct {
  /* Dense, with a depth counted in words. */
  const uint8_t *a;
  int64_t rows, depth;
  const int32_t *zero;
  omep_lengths *lengths;
} omep_row_lengths_args;

int omep_row_lengths(omep_runtime *rt, const omep_row_lengths_args *args);

#endif
