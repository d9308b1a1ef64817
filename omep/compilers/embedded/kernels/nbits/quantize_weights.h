/* Quantizes float32 weights to signed bytes, each block of each column by its own scale, and lays
 * them out as nbits/layout.h describes for SIGNED_B. */
#ifndef OMEP_QUANTIZE_WEIGHTS_H
#define OMEP_QUANTIZE_WEIGHTS_H

#include "runtime/common.h"

typedef struct {
  void *to;
  /* Packed in panels, with a K of whole blocks. The count runs through all panels. */
  const float *from;
  int64_t blocks;
} omep_quantize_weights_args;

#endif
