/* Writes runs of elements to places that the caller has checked, one run after the other. */
#ifndef OMEP_SCATTER_H
#define OMEP_SCATTER_H

#include "runtime/common.h"

enum { SCATTER_REPLACE, SCATTER_ADD, SCATTER_MUL, SCATTER_MAX, SCATTER_MIN };

typedef struct {
  void *to;
  /* Where each run starts in `to`, in elements. */
  const int64_t *offsets;
  /* The runs, with no gaps. */
  const void *updates;
  int64_t runs, run_length;
  /* Any element can be replaced. The other modes are for float, double, int32 and int64. */
  int64_t mode, element_bytes;
  bool is_float;
} omep_scatter_args;

int omep_scatter(omep_runtime *rt, const omep_scatter_args *args);

#endif
