/* Quantizes the rows of A to 8 bits, each block by its own range: without SIGNED_B, exactly as ORT
 * does for MatMulNBits. nbits/layout.h describes the result. */
#ifndef OMEP_NBITS_QUANTIZE_H
#define OMEP_NBITS_QUANTIZE_H

#include "runtime/common.h"

typedef struct {
  void *to;
  int64_t m, k;
  /* Its rows are contiguous, and `lda` floats apart. */
  const float *a;
  int64_t lda;
} omep_nbits_quantize_args;

#endif
