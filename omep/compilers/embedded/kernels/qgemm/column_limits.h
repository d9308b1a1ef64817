/* Measures the packed right side of a bounded product. */
#ifndef OMEP_COLUMN_LIMITS_H
#define OMEP_COLUMN_LIMITS_H

#include "qgemm/bounded_gemm.h"

typedef struct {
  const int32_t *b;
  int64_t panels, depth;
  /* With a zero point of 0, weights of the one sign can only lessen the sum of the others. */
  bool zero_is_0;
  omep_lengths *limits;
  int32_t *totals;
} omep_column_limits_args;

int omep_column_limits(omep_runtime *rt, const omep_column_limits_args *args);

#endif
