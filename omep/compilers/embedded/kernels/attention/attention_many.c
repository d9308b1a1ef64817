/* Many queries are worked on transposed, one to a lane. The softmax then needs no sums across
 * lanes, and K and V are used where they lie: only Q and the result are permuted. */
#include "attention/heads.h"

#include "simd/dots.h"
#include "attention/scores.h"
#include "misc/transpose.h"

#define QUERIES_WORTH_PACKING 384
#define KEYS_PACKED_AT_ONCE 16
#define BLOCK_VECTORS (BLOCK_QUERIES / LANES)

typedef struct {
  const omep_attention_args *args;
  const omep_cache_type *type;
  int64_t keys, block_queries, query_blocks;
  /* Null, or for each group its keys and then its values, with no gaps. */
  float *packed;
} many_plan;

INLINE int64_t packed_key_words(const many_plan *plan) {
  return plan->keys * ceil_div(plan->args->head_size, PER_WORD);
}

INLINE int64_t packed_words(const many_plan *plan) {
  return packed_key_words(plan) + ceil_div(plan->keys, PER_WORD) * plan->args->value_size;
}

/* Copies rows of keys or values as float32, with no gaps. */
static void copy_rows(float *to, const many_plan *plan, const omep_matrices *layout,
                      const void *matrix, int64_t first, int64_t rows, int64_t size) {
  const int64_t step = layout->row * plan->type->bytes;
  matrix += first * step;
  if (layout->column != 1 && layout->row == 1) {
    return omep_transpose_block(to, size, matrix, layout->column, size, rows);
  }
  for (; rows > 0; rows--, to += size, matrix += step) {
    if (layout->column == 1) plan->type->widen(to, matrix, size);
    else omep_transpose_block(to, size, matrix, layout->column, size, 1);
  }
}

/* As bf16, with neighbours in a row sharing a word. */
static void halve_rows(float *to, const float *from, int64_t rows, int64_t size) {
  for (int64_t row = 0; row < rows; row++, to += ceil_div(size, 2), from += size) {
    to[(size - 1) / 2] = 0;
    FOR_VECTORS(i, 0, size, {
      store_u16((uint16_t *)to + i, n, CONVERT(round_to_bf16(load_f32(from + i, n)) >> 16, vu16));
    })
  }
}

/* As bf16, with neighbours in a column sharing a word. It may work in place. */
static void pair_rows(float *to, const float *from, int64_t step, int64_t rows, int64_t size) {
  for (int64_t row = 0; row < rows; row += 2, to += step, from += 2 * step) {
    FOR_VECTORS(i, 0, size, {
      const vf32 second = row + 1 < rows ? load_f32(from + step + i, n) : 0.f;
      store_f32(to + i, n, bf16_pairs(load_f32(from + i, n), second));
    })
  }
}

static void pack_group(const void *context, int64_t group) {
  const many_plan *plan = context;
  const omep_attention_args *t = plan->args;
  const omep_head head = omep_head_at(t, plan->type, group * t->group);
  float *k = plan->packed + group * packed_words(plan), *v = k + packed_key_words(plan);
  for (int64_t key = 0; key < head.keys; key += KEYS_PACKED_AT_ONCE) {
    const int64_t rows = min_size(KEYS_PACKED_AT_ONCE, head.keys - key);
    float *k_rows = k + key * ceil_div(t->head_size, PER_WORD);
    float *v_rows = v + key / PER_WORD * t->value_size;
    float wide[KEYS_PACKED_AT_ONCE * OMEP_LARGEST_HEAD] ALIGNED;
    copy_rows(OMEP_BF16_ATTENTION ? wide : k_rows, plan, &t->k, head.k, key, rows, t->head_size);
    if (OMEP_BF16_ATTENTION) halve_rows(k_rows, wide, rows, t->head_size);
    copy_rows(OMEP_BF16_ATTENTION ? wide : v_rows, plan, &t->v, head.v, key, rows, t->value_size);
    if (OMEP_BF16_ATTENTION) pair_rows(v_rows, wide, t->value_size, rows, t->value_size);
  }
}

/* Lays a block with a column for each query out as the B of a GEMM. */
INLINE void into_words(float *block, int64_t rows, int64_t vectors) {
  if (OMEP_BF16_ATTENTION) pair_rows(block, block, BLOCK_QUERIES, rows, vectors * LANES);
}

static bool values_are_finite(const omep_score_block *s) {
  vbool faults = 0;
  for (int64_t row = 0; row < ceil_div(s->keys, PER_WORD); row++) {
    FOR_VECTORS(i, 0, s->value_size, {
      const vu32 words = (vu32)load_f32(s->v + row * s->v_row + i, n);
      faults |= (words & 0x7f800000u) == 0x7f800000u;
      if (OMEP_BF16_ATTENTION) faults |= (words & 0x7f80u) == 0x7f80u;
    })
  }
  return !__builtin_reduce_or(faults);
}

static void pack_queries(float *q, const omep_attention_args *t, const float *from,
                         int64_t queries) {
  const int64_t width = round_up(queries, LANES);
  for (int64_t i = 0; width > queries && i < t->head_size; i++) {
    store_f32(q + i * BLOCK_QUERIES + width - LANES, LANES, 0.f);
  }
  omep_transpose_block(q, BLOCK_QUERIES, from, t->q.row, queries, t->head_size);
  const vf32 scale = t->scale;
  for (float *row = q, *end = q + t->head_size * BLOCK_QUERIES; row < end; row += BLOCK_QUERIES) {
    FOR_WHOLE_VECTORS(i, 0, width, store_f32(row + i, n, load_f32(row + i, n) * scale);)
  }
  into_words(q, t->head_size, width / LANES);
}

/* Hides the keys after each query of one vector, and those before its window. */
static void hide_keys(const omep_attention_args *t, const omep_head *head, float *scores,
                      int64_t query, int64_t first_key, int64_t keys) {
  const int64_t diagonal = head->query_start + query - first_key;
  ROLLED for (int64_t key = max_size(diagonal + 1, 0); key < keys; key++) {
    float *row = scores + key * BLOCK_QUERIES;
    const vbool is_seen = lane_numbers() >= (int)min_size(key - diagonal, LANES);
    store_f32(row, LANES, is_seen ? load_f32(row, LANES) : -INFINITY);
  }
  const int64_t in_all_windows = keys_seen(t, head, query + LANES - 1).first - first_key;
  ROLLED for (int64_t key = 0; key < min_size(in_all_windows, keys); key++) {
    float *row = scores + key * BLOCK_QUERIES;
    const vbool is_seen = lane_numbers() < (int)max_size(key + t->window - diagonal, 0);
    store_f32(row, LANES, is_seen ? load_f32(row, LANES) : -INFINITY);
  }
}

/* Transposed keys lie as values do, with the head's axis in the place of the keys. */
static void score_transposed(const omep_score_block *s, int64_t k_column) {
  const omep_score_block turned = {.vectors = s->vectors,
                                   .keys = s->head_size,
                                   .v = s->k,
                                   .v_row = k_column,
                                   .value_size = s->keys,
                                   .scores = (float *)s->q,
                                   .weighted = s->scores};
  omep_weigh_values(&turned, 0, 0);
}

static void attend_block(const void *context, int64_t unit) {
  const many_plan *plan = context;
  const omep_attention_args *t = plan->args;
  const omep_head head = omep_head_at(t, plan->type, unit / plan->query_blocks);
  const int64_t query = unit % plan->query_blocks * plan->block_queries;
  const int64_t rows = t->query_rows ? head.queries : t->queries;
  const int64_t queries = min_size(plan->block_queries, rows - query);
  if (queries <= 0) return;
  const int64_t first = keys_seen(t, &head, query).first & -PER_WORD;
  const int64_t end = keys_seen(t, &head, query + queries - 1).end;
  float *out = head.out + query * t->out.row;
  if (first >= end || query >= head.queries) {
    for (int64_t i = 0; i < queries; i++) {
      __builtin_memset(out + i * t->out.row, 0, t->value_size * sizeof *out);
    }
    return;
  }

  float q[t->head_size * BLOCK_QUERIES] ALIGNED, weighted[t->value_size * BLOCK_QUERIES] ALIGNED;
  float scores[BLOCK_KEYS * BLOCK_QUERIES] ALIGNED;
  vf32 peak[BLOCK_VECTORS], total[BLOCK_VECTORS], shrink[BLOCK_VECTORS], share[BLOCK_VECTORS];
  omep_score_block s = {ceil_div(queries, LANES),
                        .k_row = t->k.row,
                        .v_row = t->v.row,
                        t->head_size,
                        t->value_size,
                        q,
                        scores,
                        weighted};
  const float *k = head.k, *v = head.v;
  if (plan->packed) {
    k = plan->packed + unit / plan->query_blocks / t->group * packed_words(plan);
    v = k + packed_key_words(plan);
    s.k_row = ceil_div(t->head_size, PER_WORD), s.v_row = t->value_size;
  }
  pack_queries(q, t, head.q + query * t->q.row, queries);
  for (int64_t i = 0; i < s.vectors; i++) peak[i] = LOWEST_FLOAT, total[i] = 0.f;

  /* A generated loop expects part of a vector only at the end of its rows. */
  const int64_t columns = min_size(round_up(queries, LANES), t->queries - query);
  const int64_t block_keys = even_part(end - first, BLOCK_KEYS, TILE_ROWS);
  for (int64_t key = first; key < end; key += block_keys) {
    s.keys = min_size(block_keys, end - key);
    s.k = k + key * s.k_row, s.v = v + key / PER_WORD * s.v_row;
    const bool is_last = key + s.keys == end;
    if (plan->packed || t->k.column == 1) omep_score(&s);
    else score_transposed(&s, t->k.column);
    omep_finish(&t->score_mod_across_queries, scores, BLOCK_QUERIES,
                head.softmax_position * t->keys + key, s.keys, query, columns);
    vbool has_weight = 0;
    for (int64_t i = 0; i < s.vectors; i++) {
      float *column = scores + i * LANES;
      if (t->causal) hide_keys(t, &head, column, query + i * LANES, key, s.keys);
      const vf32 highest = highest_of(column, BLOCK_QUERIES, s.keys, peak[i]);
      const vf32 sum = exponentiate(column, BLOCK_QUERIES, s.keys, highest);
      shrink[i] = exp_nonpositive_f32(peak[i] - highest);
      peak[i] = highest, total[i] = total[i] * shrink[i] + sum;
      if (is_last) share[i] = share_of(t, &head, highest, total[i]);
      has_weight |= (sum != 0.f) & (lane_numbers() < (int)(queries - i * LANES));
    }
    /* Keys that are masked for all these queries add nothing, unless it is 0 times infinity. */
    if (key > first && !__builtin_reduce_or(has_weight) && values_are_finite(&s)) {
      if (!is_last) continue;
      s.keys = 0;
    }
    into_words(scores, s.keys, s.vectors);
    omep_weigh_values(&s, key > first ? shrink : 0, is_last ? share : 0);
  }

  omep_transpose_block(out, t->out.row, weighted, BLOCK_QUERIES, t->value_size, queries);
  for (int64_t i = 0; i < s.vectors; i++) {
    const int64_t count = min_size(queries - i * LANES, LANES);
    zero_empty_rows(t, &head, query + i * LANES, count, peak[i], total[i]);
  }
}

int omep_attend_many(omep_runtime *rt, const omep_attention_args *t, const omep_cache_type *type,
                     int64_t keys) {
  const int64_t seen = t->window ? min_size(keys, t->window) : keys;
  /* Half of a block on the diagonal is wasted, so short causal sequences get narrow ones. */
  const int64_t most = t->causal ? min_size(seen / 8, BLOCK_QUERIES) : BLOCK_QUERIES;
  many_plan plan = {t, type, keys, even_part(t->queries, most, PANEL)};
  plan.query_blocks = ceil_div(t->queries, plan.block_queries);
  const int64_t vectors = ceil_div(min_size(plan.block_queries, t->queries), LANES);
  const int64_t cycles = vectors * (seen + 8) * (t->head_size + t->value_size + 16) / 2;
  /* Rows that lie far apart compete for a few sets of the cache. */
  const bool is_scattered = t->v.row > t->value_size || t->k.column != 1;
  const bool is_readable =
      type->bytes == sizeof(float) && t->v.column == 1 && (t->k.column == 1 || t->k.row == 1);
  if (OMEP_BF16_ATTENTION || !is_readable ||
      (is_scattered && t->queries >= QUERIES_WORTH_PACKING)) {
    const int64_t sizes[] = {t->heads / t->group, packed_words(&plan)};
    if (!(plan.packed = omep_scratch(rt, sizeof(float), 2, sizes))) return OMEP_NO_MEMORY;
    omep_parallel(rt, pack_group, &plan, sizes[0], sizes[1] / 4);
  }
  omep_parallel(rt, attend_block, &plan, t->heads * plan.query_blocks, cycles);
  if (plan.packed) rt->release(rt, plan.packed);
  return OMEP_OK;
}
