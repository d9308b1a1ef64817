/* What the kernels for many queries and for a few share: where a head lies, which keys a query
 * sees, and the softmax. */
#ifndef OMEP_HEADS_H
#define OMEP_HEADS_H

#include "attention/attention.h"

#define EXP_WAYS 2
#define LOWEST_FLOAT (-__FLT_MAX__)

/* C = A B or C += A B, for a few rows of A and a B of keys or values. Strides count elements.
 * The rows of A and C are padded to whole vectors, those of A with zeros. */
typedef struct {
  int64_t m, n, k;
  const float *a;
  const void *b;
  float *c;
  int64_t lda, ldb, ldc;
  bool accumulate;
} omep_thin_gemm;

/* All that depends on the type of the keys and values. */
typedef struct {
  int64_t bytes;
  /* For a B that lies as (K, N), and for one that lies as (N, K). */
  void (*multiply)(const omep_thin_gemm *), (*multiply_transposed)(const omep_thin_gemm *);
  void (*widen)(float *to, const void *from, int64_t count);
} omep_cache_type;

int omep_attend(omep_runtime *rt, const omep_attention_args *t, const omep_cache_type *type);
/* No sequence has more than `keys`. */
int omep_attend_many(omep_runtime *rt, const omep_attention_args *t, const omep_cache_type *type,
                     int64_t keys);
int omep_attend_few(omep_runtime *rt, const omep_attention_args *t, const omep_cache_type *type,
                    int64_t keys);

/* Whether the keys and values are contiguous rows of float32. */
INLINE bool is_plain(const omep_attention_args *t, const omep_cache_type *type) {
  return type->bytes == sizeof(float) && t->k.column == 1 && t->v.column == 1;
}

typedef struct {
  const float *q;
  const void *k, *v;
  float *out;
  int64_t softmax_position, query_start, queries, keys;
  float sink;
} omep_head;

omep_head omep_head_at(const omep_attention_args *t, const omep_cache_type *type, int64_t head);

typedef struct {
  int64_t first, end;
} key_range;

INLINE key_range keys_seen(const omep_attention_args *t, const omep_head *head, int64_t query) {
  const int64_t after = head->query_start + query + 1;
  const int64_t end = t->causal ? min_size(after, head->keys) : head->keys;
  const int64_t first = (t->clamps_window ? end : after) - t->window;
  return (key_range){t->window ? max_size(first, 0) : 0, end};
}

/* NaN may be lost here: the exponential finds it again. */
INLINE vf32 larger(vf32 a, vf32 b) { return a > b ? a : b; }

INLINE vf32 highest_of(const float *scores, int64_t row, int64_t keys, vf32 peak) {
  vf32 peaks[4] = {peak, peak, peak, peak};
  int64_t key = 0;
  ROLLED for (; key + 4 <= keys; key += 4) {
    UNROLL for (int i = 0; i < 4; i++) {
      peaks[i] = larger(load_f32(scores + (key + i) * row, LANES), peaks[i]);
    }
  }
  ROLLED for (; key < keys; key++) peaks[0] = larger(load_f32(scores + key * row, LANES), peaks[0]);
  return larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
}

/* Turns a column of scores into weights, and returns their sum. */
INLINE vf32 exponentiate(float *scores, int64_t row, int64_t keys, vf32 highest) {
  vf32 sum = 0.f;
  int64_t key = 0;
  ROLLED for (; key + EXP_WAYS <= keys; key += EXP_WAYS, scores += EXP_WAYS * row) {
    vf32 x[EXP_WAYS];
    UNROLL for (int i = 0; i < EXP_WAYS; i++) x[i] = load_f32(scores + i * row, LANES) - highest;
    exp_nonpositive_each(x, EXP_WAYS);
    UNROLL for (int i = 0; i < EXP_WAYS; i++) store_f32(scores + i * row, LANES, x[i]);
    UNROLL for (int i = 1; i < EXP_WAYS; i++) x[0] += x[i];
    sum += x[0];
  }
  ROLLED for (; key < keys; key++, scores += row) {
    const vf32 weight = exp_nonpositive_f32(load_f32(scores, LANES) - highest);
    store_f32(scores, LANES, weight);
    sum += weight;
  }
  return sum;
}

/* The factor that normalizes weights which sum to `total`. */
INLINE vf32 share_of(const omep_attention_args *t, const omep_head *head, vf32 peak, vf32 total) {
  if (t->sinks) total += exp_nonpositive_f32(min_f32(head->sink - peak, 89.f));
  return 1.f / total;
}

/* Overwrites the results that are defined as zeros, of `count` queries with a lane each. */
INLINE void zero_empty_rows(const omep_attention_args *t, const omep_head *head, int64_t query,
                            int64_t count, vf32 peak, vf32 total) {
  vbool is_empty = lane_numbers() >= (int)max_size(min_size(head->queries - query, LANES), 0);
  if (t->nan_is_zero) is_empty |= ~(total > 0.f);
  if (t->masked_is_zero) is_empty |= (peak == LOWEST_FLOAT) & (total == total);
  if (!__builtin_reduce_or(is_empty)) return;
  ROLLED for (int lane = 0; lane < count; lane++) {
    float *row = head->out + (query + lane) * t->out.row;
    if (is_empty[lane]) __builtin_memset(row, 0, t->value_size * sizeof *row);
  }
}

#endif
