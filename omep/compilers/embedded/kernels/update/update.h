/* Writes new rows into a cache of shape (sequences, heads, rows, a row's bytes). The old rows are
 * copied first, unless `to` is `base` itself. ir/update.py says what the fields mean. */
#ifndef OMEP_UPDATE_H
#define OMEP_UPDATE_H

#include "runtime/common.h"

typedef struct {
  void *to;
  const void *base, *value;
  int64_t sequences, heads, rows, row_bytes, base_rows, new_rows;
  /* The value's strides in bytes. */
  int64_t sequence_stride, head_stride, row_stride;
  /* Null for zeros. */
  const int64_t *starts, *evicted;
  bool truncates;
  /* The input that `to` may be. The kernel itself only compares the pointers. */
  int64_t overwrites;
} omep_update_args;

int omep_update(omep_runtime *rt, const omep_update_args *args);

#endif
