/* Running sums and products along the middle axis of a dense [outer][length][inner] tensor. */
#ifndef OMEP_SCAN_H
#define OMEP_SCAN_H

#include "runtime/common.h"

typedef struct {
  void *to;
  const void *from;
  int64_t outer, length, inner;
  /* Elements are float, double, int32 or int64. */
  int64_t element_bytes;
  bool is_float;
  bool multiplies, is_reversed;
  /* Whether a result leaves out the element at its own place. */
  bool is_exclusive;
} omep_scan_args;

int omep_scan(omep_runtime *rt, const omep_scan_args *args);

#endif
