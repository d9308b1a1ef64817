#define CACHE_TYPE f32
#define ENTRY omep_attention
#include "attention/thin_gemm.h"
#include "microkernel/microkernel.h"

/* Fitted to timings of the kernel for a few queries. Its sums across the lanes take as long as so
 * many vectors of a key and a value, and starting a query as long as so many keys. */
#define LANE_SUM_VECTORS 5.5f
#define STARTING_KEYS 4.f
/* Without those, it would serve this many queries while the other kernel serves one vector. */
#define QUERIES_PER_VECTOR (1.6f * LANES)
#define MOST_FEW_QUERIES (3 * LANES)

INLINE int64_t mapped(const omep_batch *batch, int64_t position) {
  return batch->sizes ? batch_offset(batch, position) : position;
}

INLINE void *matrix_at(const omep_matrices *matrices, int64_t position, int64_t row,
                       int64_t bytes) {
  return matrices->data + (batch_offset(&matrices->batch, position) + row * matrices->row) * bytes;
}

omep_head omep_head_at(const omep_attention_args *t, const omep_cache_type *type, int64_t head) {
  const int64_t softmax_position = mapped(&t->softmax_batch, head);
  const int64_t scores_position = mapped(&t->scores_batch, softmax_position);
  const int64_t heads = t->heads / t->sequences, sequence = head / heads;
  const int64_t key_row = t->key_rows ? t->key_rows[sequence] : 0;
  const int64_t query_row = t->query_rows ? t->query_rows[sequence] : 0;
  return (omep_head){
      .q = matrix_at(&t->q, scores_position, query_row, sizeof(float)),
      .k = matrix_at(&t->k, scores_position, key_row, type->bytes),
      .v = matrix_at(&t->v, head, key_row, type->bytes),
      .out = matrix_at(&t->out, head, query_row, sizeof(float)),
      .softmax_position = softmax_position,
      .query_start = t->query_starts ? t->query_starts[sequence] : 0,
      .queries = t->query_lengths ? t->query_lengths[sequence] : t->queries,
      .keys = t->key_lengths ? t->key_lengths[sequence] : t->keys,
      .sink = t->sinks ? t->sinks[head % heads] : 0,
  };
}

INLINE bool is_streamable(const omep_matrices *x) { return x->column == 1 || x->row == 1; }

/* Whether the kernel for a few queries is the faster one. */
static bool is_few(const omep_attention_args *t, const omep_cache_type *type, int64_t keys) {
  if (keys == 0 || t->query_rows || !is_streamable(&t->k) || !is_streamable(&t->v)) return false;
  if (t->queries > MOST_FEW_QUERIES) return false;
  /* In the other kernel, a tile's loads of the keys take as long as two of its vectors. */
  const int64_t vectors = ceil_div(t->queries, LANES), tiles = ceil_div(t->queries, PANEL);
  const float many = QUERIES_PER_VECTOR * (vectors + 2 * tiles) / 3;
  /* It gains about a query's time, unless it has to copy the keys, or to read them again for each
   * head of a group. */
  const bool reads_once = t->group == 1 && is_plain(t, type);
  const float overhead = 1 + LANE_SUM_VECTORS * LANES / (t->head_size + t->value_size);
  const float few = (t->queries + reads_once) * overhead * (1 + STARTING_KEYS / keys);
  return t->queries == 1 || few < many;
}

int omep_attend(omep_runtime *rt, const omep_attention_args *t, const omep_cache_type *type) {
  ASSERT(t->head_size <= OMEP_LARGEST_HEAD && t->value_size <= OMEP_LARGEST_HEAD);
  if (t->heads == 0 || t->queries == 0) return OMEP_OK;
  int64_t keys = t->key_lengths ? 0 : t->keys;
  for (int64_t i = 0; t->key_lengths && i < t->sequences; i++) {
    ASSERT(0 <= t->key_lengths[i] && t->key_lengths[i] <= t->keys);
    keys = max_size(keys, t->key_lengths[i]);
  }
  return (is_few(t, type, keys) ? omep_attend_few : omep_attend_many)(rt, t, type, keys);
}
