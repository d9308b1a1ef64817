/* Many queries are worked on transposed, one to a lane. The softmax then needs no sums across
 * lanes, and K and V are used where they lie: only Q and the result are rearranged. */
#include "attention/attention.h"

#include "simd/dots.h"
#include "attention/scores.h"
#include "misc/transpose.h"

/* Fewer queries would leave most lanes idle, so each is worked on alone, with keys in the lanes. */
#define FEW_QUERIES (LANES / 4)
#define QUERIES_WORTH_GATHERING 384
#define KEYS_FOR_ONE_QUERY 512
#define BLOCK_VECTORS (BLOCK_QUERIES / LANES)
#define EXP_WAYS 2
#define LOWEST_FLOAT (-__FLT_MAX__)

typedef struct {
  const omep_attention_args *args;
  int64_t block_queries, query_blocks;
  /* Null, or for each head its keys and then its values, with no gaps. */
  float *gathered;
} attention_plan;

/* A block of queries of one head. */
typedef struct {
  int64_t softmax_position, query, queries;
  const float *q, *k, *v;
  int64_t k_row, v_row;
  float *out;
} attention_block;

INLINE int64_t gathered_words(const omep_attention_args *t) {
  return t->keys * ceil_div(t->head_size, PER_WORD) + ceil_div(t->keys, PER_WORD) * t->value_size;
}

static attention_block block_in_place(const attention_plan *plan, int64_t unit) {
  const omep_attention_args *t = plan->args;
  const int64_t batch = unit / plan->query_blocks;
  const int64_t query = unit % plan->query_blocks * plan->block_queries;
  const int64_t softmax_position = batch_offset(&t->softmax_batch, batch);
  const int64_t product_position = batch_offset(&t->product_batch, softmax_position);
  return (attention_block){
      softmax_position, query, min_size(plan->block_queries, t->queries - query),
      .q = t->q + batch_offset(&t->q_batch, product_position) + query * t->q_row,
      .k = t->k + batch_offset(&t->k_batch, product_position),
      .v = t->v + batch_offset(&t->v_batch, batch),
      .k_row = t->k_row, .v_row = t->v_row,
      .out = t->out + batch_offset(&t->out_batch, batch) + query * t->out_row,
  };
}

static attention_block block_at(const attention_plan *plan, int64_t unit) {
  const omep_attention_args *t = plan->args;
  attention_block block = block_in_place(plan, unit);
  if (plan->gathered) {
    block.k_row = ceil_div(t->head_size, PER_WORD), block.v_row = t->value_size;
    block.k = plan->gathered + unit / plan->query_blocks * gathered_words(t);
    block.v = block.k + t->keys * block.k_row;
  }
  return block;
}

static void copy_rows(float *to, const float *from, int64_t from_row, int64_t rows, int64_t size) {
  for (int64_t row = 0; row < rows; row++, to += size, from += from_row) {
    FOR_VECTORS(i, 0, size, store_f32(to + i, n, load_f32(from + i, n));)
  }
}

/* As bf16, with neighbours in a row sharing a word. */
static void halve_rows(float *to, const float *from, int64_t from_row, int64_t rows, int64_t size) {
  for (int64_t row = 0; row < rows; row++, to += ceil_div(size, 2), from += from_row) {
    to[(size - 1) / 2] = 0;
    FOR_VECTORS(i, 0, size, {
      store_u16((uint16_t *)to + i, n, CONVERT(round_to_bf16(load_f32(from + i, n)) >> 16, vu16));
    })
  }
}

/* As bf16, with neighbours in a column sharing a word. It may work in place. */
static void pair_rows(float *to, int64_t to_row, const float *from, int64_t from_row, int64_t rows,
                      int64_t size) {
  for (int64_t row = 0; row < rows; row += 2, to += to_row, from += 2 * from_row) {
    FOR_VECTORS(i, 0, size, {
      const vf32 second = row + 1 < rows ? load_f32(from + from_row + i, n) : 0.f;
      store_f32(to + i, n, bf16_pairs(load_f32(from + i, n), second));
    })
  }
}

/* Rows that lie between other heads' rows compete for a few sets of the cache. */
static void gather_head(const void *context, int64_t batch) {
  const attention_plan *plan = context;
  const omep_attention_args *t = plan->args;
  const int64_t unit = batch * plan->query_blocks;
  const attention_block from = block_in_place(plan, unit), to = block_at(plan, unit);
  if (OMEP_BF16_ATTENTION) {
    halve_rows((float *)to.k, from.k, from.k_row, t->keys, t->head_size);
    pair_rows((float *)to.v, to.v_row, from.v, from.v_row, t->keys, t->value_size);
  } else {
    copy_rows((float *)to.k, from.k, from.k_row, t->keys, t->head_size);
    copy_rows((float *)to.v, from.v, from.v_row, t->keys, t->value_size);
  }
}

/* Lays a block with a column for each query out as the right side of a product. */
INLINE void into_words(float *block, int64_t rows, int64_t vectors) {
  if (OMEP_BF16_ATTENTION) pair_rows(block, BLOCK_QUERIES, block, BLOCK_QUERIES, rows, vectors * LANES);
}

/* NaN may be lost here: the exponential finds it again. */
INLINE vf32 larger(vf32 a, vf32 b) { return a > b ? a : b; }

INLINE vf32 normalised(const omep_attention_args *t, vf32 weighted, vf32 total) {
  const vf32 result = weighted * (1.f / total);
  return t->nan_is_zero ? (total > 0.f ? result : 0.f) : result;
}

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
INLINE vf32 weigh(float *scores, int64_t row, int64_t keys, vf32 highest) {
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

static bool are_finite(const float *from, int64_t row, int64_t rows, int64_t size) {
  vbool faults = 0;
  for (; rows > 0; rows--, from += row) {
    FOR_VECTORS(i, 0, size, faults |= ~(__builtin_elementwise_abs(load_f32(from + i, n)) < INFINITY);)
  }
  return !__builtin_reduce_or(faults);
}

static void lay_out_queries(float *q, const omep_attention_args *t, const attention_block *block) {
  const int64_t width = round_up(block->queries, LANES);
  for (int64_t i = 0; width > block->queries && i < t->head_size; i++) {
    store_f32(q + i * BLOCK_QUERIES + width - LANES, LANES, 0.f);
  }
  omep_transpose_block(q, BLOCK_QUERIES, block->q, t->q_row, block->queries, t->head_size);
  const vf32 scale = t->scale;
  for (float *row = q, *end = q + t->head_size * BLOCK_QUERIES; row < end; row += BLOCK_QUERIES) {
    FOR_WHOLE_VECTORS(i, 0, width, store_f32(row + i, n, load_f32(row + i, n) * scale);)
  }
  into_words(q, t->head_size, width / LANES);
}

static void attend_many(const void *context, int64_t unit) {
  const attention_plan *plan = context;
  const omep_attention_args *t = plan->args;
  const attention_block block = block_at(plan, unit);
  float q[t->head_size * BLOCK_QUERIES] ALIGNED, weighted[t->value_size * BLOCK_QUERIES] ALIGNED;
  float scores[BLOCK_KEYS * BLOCK_QUERIES] ALIGNED;
  vf32 peak[BLOCK_VECTORS], total[BLOCK_VECTORS], shrink[BLOCK_VECTORS], share[BLOCK_VECTORS];
  omep_score_block s = {ceil_div(block.queries, LANES), .k_row = block.k_row, .v_row = block.v_row,
                        t->head_size, t->value_size, q, scores, weighted};
  lay_out_queries(q, t, &block);
  for (int64_t v = 0; v < s.vectors; v++) peak[v] = LOWEST_FLOAT, total[v] = 0.f;

  const int64_t block_keys = even_part(t->keys, BLOCK_KEYS, TILE_ROWS);
  for (int64_t key = 0; key < t->keys; key += block_keys) {
    s.keys = min_size(block_keys, t->keys - key);
    s.k = block.k + key * block.k_row, s.v = block.v + key / PER_WORD * block.v_row;
    const bool is_last = key + s.keys == t->keys;
    omep_score(&s);
    omep_finish(&t->adjust_across_queries, scores, BLOCK_QUERIES,
                block.softmax_position * t->keys + key, s.keys, block.query, block.queries);
    vbool has_weight = 0;
    for (int64_t v = 0; v < s.vectors; v++) {
      const int64_t query = v * LANES;
      const vf32 highest = highest_of(scores + query, BLOCK_QUERIES, s.keys, peak[v]);
      const vf32 sum = weigh(scores + query, BLOCK_QUERIES, s.keys, highest);
      shrink[v] = exp_nonpositive_f32(peak[v] - highest);
      peak[v] = highest, total[v] = total[v] * shrink[v] + sum;
      share[v] = 1.f / total[v];
      has_weight |= (sum != 0.f) & (lane_numbers() < (int)(block.queries - query));
    }
    /* Keys that are masked for all these queries add nothing, unless it is 0 times infinity. */
    if (key > 0 && !__builtin_reduce_or(has_weight) &&
        are_finite(block_in_place(plan, unit).v + key * t->v_row, t->v_row, s.keys, t->value_size)) {
      if (!is_last) continue;
      s.keys = 0;
    }
    into_words(scores, s.keys, s.vectors);
    omep_weigh_values(&s, key > 0 ? shrink : 0, is_last ? share : 0);
  }

  for (int64_t v = 0; t->nan_is_zero && v < s.vectors; v++) {
    if (__builtin_reduce_and(total[v] > 0.f)) continue;
    ROLLED for (int64_t i = 0; i < t->value_size; i++) {
      float *sums = weighted + i * BLOCK_QUERIES + v * LANES;
      store_f32(sums, LANES, total[v] > 0.f ? load_f32(sums, LANES) : 0.f);
    }
  }
  omep_transpose_block(block.out, t->out_row, weighted, BLOCK_QUERIES, t->value_size, block.queries);
}

static void attend_one(const void *context, int64_t unit) {
  const omep_attention_args *t = ((const attention_plan *)context)->args;
  const attention_block block = block_at(context, unit);
  float scores[KEYS_FOR_ONE_QUERY] ALIGNED, weighted[OMEP_LARGEST_HEAD] ALIGNED;
  FOR_VECTORS(i, 0, t->value_size, store_f32(weighted + i, LANES, 0.f);)
  vf32 peak = LOWEST_FLOAT, total = 0.f;

  for (int64_t first = 0; first < t->keys; first += KEYS_FOR_ONE_QUERY) {
    const int64_t keys = min_size(KEYS_FOR_ONE_QUERY, t->keys - first);
    for (int64_t key = 0; key < keys; key++) {
      const float *k = block.k + (first + key) * t->k_row;
      vf32 sum = 0.f;
      FOR_VECTORS(i, 0, t->head_size, sum += load_f32(block.q + i, n) * load_f32(k + i, n);)
      scores[key] = ACROSS_LANES(add_f32, sum)[0] * t->scale;
    }
    omep_finish(&t->adjust_across_keys, scores, 0,
                block.softmax_position * t->queries + block.query, 1, first, keys);

    /* Pad to whole vectors, and let `weigh` take each lane for a query of its own. */
    const int64_t vectors = ceil_div(keys, LANES);
    for (int64_t key = keys; key < vectors * LANES; key++) scores[key] = -INFINITY;
    const vf32 highest = ACROSS_LANES(larger, highest_of(scores, LANES, vectors, peak));
    const vf32 shrink = exp_nonpositive_f32(peak - highest);
    peak = highest, total = total * shrink + weigh(scores, LANES, vectors, highest);

    FOR_VECTORS(i, 0, t->value_size, {
      store_f32(weighted + i, LANES, load_f32(weighted + i, LANES) * shrink);
    })
    for (int64_t key = 0; key < keys; key++) {
      const float *v = block.v + (first + key) * t->v_row;
      const vf32 weight = scores[key];
      FOR_VECTORS(i, 0, t->value_size, {
        store_f32(weighted + i, LANES, load_f32(weighted + i, LANES) + weight * load_f32(v + i, n));
      })
    }
  }
  total = ACROSS_LANES(add_f32, total);
  FOR_VECTORS(i, 0, t->value_size, {
    store_f32(block.out + i, n, normalised(t, load_f32(weighted + i, LANES), total));
  })
}

static void write_zeros(const omep_attention_args *t) {
  for (int64_t batch = 0; batch < t->batches; batch++) {
    float *out = t->out + batch_offset(&t->out_batch, batch);
    for (int64_t query = 0; query < t->queries; query++) {
      __builtin_memset(out + query * t->out_row, 0, t->value_size * sizeof *out);
    }
  }
}

int omep_attention(omep_runtime *rt, const omep_attention_args *t) {
  if (t->batches == 0 || t->queries == 0) return OMEP_OK;
  if (t->keys == 0) return write_zeros(t), OMEP_OK;
  const bool is_few = t->queries <= FEW_QUERIES;
  attention_plan plan = {t, is_few ? 1 : even_part(t->queries, BLOCK_QUERIES, PANEL)};
  plan.query_blocks = ceil_div(t->queries, plan.block_queries);
  const int64_t vectors = ceil_div(min_size(plan.block_queries, t->queries), LANES);
  const int64_t cycles = vectors * (t->keys + 8) * (t->head_size + t->value_size + 16) / 2;
  const bool is_scattered = t->queries >= QUERIES_WORTH_GATHERING && t->v_row > t->value_size;
  if (is_scattered || (OMEP_BF16_ATTENTION && !is_few)) {
    const int64_t sizes[] = {t->batches, gathered_words(t)};
    if (!(plan.gathered = omep_scratch(rt, sizeof(float), 2, sizes))) return OMEP_NO_MEMORY;
    omep_parallel(rt, gather_head, &plan, t->batches, sizes[1] / 4);
  }
  omep_parallel(rt, is_few ? attend_one : attend_many, &plan, t->batches * plan.query_blocks, cycles);
  if (plan.gathered) rt->release(rt, plan.gathered);
  return OMEP_OK;
}
