/* Lays block-quantized weights out as nbits/layout.h describes. */
#ifndef OMEP_NBITS_PACK_H
#define OMEP_NBITS_PACK_H

#include "runtime/common.h"

typedef struct {
  void *to;
  int64_t k, n;
  /* Strides count values. Two of 4 bits share a byte, low half first. */
  const uint8_t *values;
  int64_t stride_k, stride_n;
  bool is_signed;
  /* Of the type SCALE, and dense as [n][block]. The zero points are those of unsigned values. */
  const void *scales, *zeros;
} omep_nbits_pack_args;

#endif
