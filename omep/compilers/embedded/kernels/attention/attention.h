/* softmax(adjust(scale Q Kᵀ)) V, a block of keys at a time, so that no score matrix is stored. */
#ifndef OMEP_ATTENTION_H
#define OMEP_ATTENTION_H

#include "runtime/common.h"

#define OMEP_LARGEST_HEAD 256

typedef struct {
  int64_t batches, queries, keys, head_size, value_size;
  /* The two products and the softmax may each broadcast the batch of the one before. These give
   * the position in the softmax's batch, and from that the position in the first product's. */
  omep_batch softmax_batch, product_batch;
  /* Each row is one query, key, value or result, and is contiguous. */
  const float *q, *k, *v;
  float *out;
  omep_batch q_batch, k_batch, v_batch, out_batch;
  int64_t q_row, k_row, v_row, out_row;
  float scale;
  /* Masks and the like: the same function with queries as columns, and with keys as columns. */
  omep_loop adjust_across_queries, adjust_across_keys;
  /* Whether a softmax that is NaN, as for a wholly masked row, counts as zeros. */
  bool nan_is_zero;
} omep_attention_args;

int omep_attention(omep_runtime *rt, const omep_attention_args *args);

#endif
