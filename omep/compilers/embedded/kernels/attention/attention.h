/* softmax(score_mod(scale Q Kᵀ)) V, a block of keys at a time, so that no score matrix is stored.
 * ir/attention.py says what the fields of the same names mean. */
#ifndef OMEP_ATTENTION_H
#define OMEP_ATTENTION_H

#include "runtime/common.h"

#define OMEP_LARGEST_HEAD 256

/* A matrix for each head, with a row for each token. Strides count elements. */
typedef struct {
  void *data;
  omep_batch batch;
  int64_t row;
  /* Only keys and values of float32 may have another stride than 1 here. */
  int64_t column;
} omep_matrices;

typedef struct {
  /* `heads` counts those of all sequences. Each `group` in a row have the same keys and values. */
  int64_t sequences, heads, group, queries, keys, head_size, value_size;
  /* From a head to its position in the softmax's batch, and from that to its position in the batch
   * of q and k. One that is left out changes nothing. */
  omep_batch softmax_batch, scores_batch;
  omep_matrices q, k, v, out;
  float scale;
  bool causal;
  /* Zero for none. */
  int64_t window;
  bool clamps_window;
  /* Null, or one for each sequence. */
  const int64_t *query_starts, *query_lengths, *key_lengths, *key_rows, *query_rows;
  /* Null, or one for each head of a sequence. */
  const float *sinks;
  /* The same function with queries as columns, and with keys as columns. */
  omep_loop score_mod_across_queries, score_mod_across_keys;
  bool nan_is_zero, masked_is_zero;
} omep_attention_args;

/* For keys and values of float32. Each 16-bit type has a source file of its own. */
int omep_attention(omep_runtime *rt, const omep_attention_args *args);

#endif
