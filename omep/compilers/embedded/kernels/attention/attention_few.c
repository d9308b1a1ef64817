/* A few queries, as when a token is generated. Memory is the limit, so the queries of all the heads
 * of a group are the rows of one matrix, and each key and value passes by once. A long cache is
 * cut into spans, whose softmaxes are merged afterwards. */
#include "attention/heads.h"

#define MOST_ROWS 24
/* A block takes as many keys as give this many scores, which stay in the L1 cache. */
#define BLOCK_SCORES 6144
/* The fewest keys in a span. Transposed ones lie in runs of this length, which must be longer. */
#define PLAIN_SPAN 64
#define TRANSPOSED_SPAN 2048
/* Spans are cut until there are this many units. The number of threads has no say, so that it
 * does not change the answers. */
#define ENOUGH_UNITS 16
#define BYTES_PER_CYCLE 4

typedef struct {
  const omep_attention_args *args;
  const omep_cache_type *type;
  /* A group's rows are cut into chunks, and the keys of each into spans. */
  int64_t chunk_rows, chunks, spans;
  /* A row's state is its weighted values, padded, and then a vector that starts with its highest
   * score and its total weight. */
  int64_t state_floats;
  /* For each unit, the states of its rows. Null if there is one span. */
  float *states;
} few_plan;

typedef struct {
  omep_head head;
  int64_t query;
  key_range seen;
} query_row;

/* Returns how many there are. */
static int64_t rows_of_chunk(const few_plan *plan, int64_t chunk, query_row *rows) {
  const omep_attention_args *t = plan->args;
  const int64_t first = chunk % plan->chunks * plan->chunk_rows;
  const int64_t count = min_size(plan->chunk_rows, t->group * t->queries - first);
  int64_t head = chunk / plan->chunks * t->group + first / t->queries, query = first % t->queries;
  for (int64_t r = 0; r < count; r++) {
    rows[r].head = r && query ? rows[r - 1].head : omep_head_at(t, plan->type, head++);
    rows[r].query = query, rows[r].seen = keys_seen(t, &rows[r].head, query);
    if (++query == t->queries) query = 0;
  }
  return count;
}

/* Its part of the keys that any row sees. It starts at a whole vector, as score_mod needs. */
static key_range span_of(const few_plan *plan, const query_row *rows, int64_t count, int64_t span) {
  key_range all = rows[0].seen;
  for (int64_t r = 1; r < count; r++) {
    all = (key_range){min_size(all.first, rows[r].seen.first), max_size(all.end, rows[r].seen.end)};
  }
  all.first &= -LANES;
  const int64_t length = round_up(ceil_div(max_size(all.end - all.first, 0), plan->spans), LANES);
  const int64_t first = all.first + span * length;
  return (key_range){first, min_size(first + length, all.end)};
}

/* Turns a block of one row's scores into weights, and brings its state up to date. */
static void update_softmax(const few_plan *plan, const query_row *row, float *scores, int64_t first,
                           int64_t keys, float *state) {
  const omep_attention_args *t = plan->args;
  const int64_t padded = round_up(keys, LANES), width = plan->state_floats - LANES;
  omep_finish(&t->score_mod_across_keys, scores, 0,
              row->head.softmax_position * t->queries + row->query, 1, first,
              min_size(padded, t->keys - first));
  const int from = max_size(min_size(row->seen.first - first, keys), 0);
  const int to = max_size(min_size(row->seen.end - first, keys), 0);
  for (int i = from ? 0 : to & -LANES; i < padded; i += LANES) {
    const vbool is_seen = (lane_numbers() + i >= from) & (lane_numbers() + i < to);
    store_f32(scores + i, LANES, is_seen ? load_f32(scores + i, LANES) : -INFINITY);
  }

  float *peak = state + width, *total = peak + 1;
  const vf32 highest = ACROSS_LANES(larger, highest_of(scores, LANES, padded / LANES, *peak));
  if (highest[0] > *peak) {
    const vf32 shrink = exp_nonpositive_f32(*peak - highest);
    FOR_WHOLE_VECTORS(i, 0, width, store_f32(state + i, n, load_f32(state + i, n) * shrink);)
    *peak = highest[0], *total *= shrink[0];
  }
  *total += ACROSS_LANES(add_f32, exponentiate(scores, LANES, padded / LANES, highest))[0];
}

/* Merges the states of a row's spans into its result. */
static void write_row(const few_plan *plan, const query_row *row, const float *states) {
  const omep_attention_args *t = plan->args;
  const int64_t width = plan->state_floats - LANES, step = plan->chunk_rows * plan->state_floats;
  vf32 peak = LOWEST_FLOAT, total = 0.f;
  float factors[ENOUGH_UNITS];
  for (int64_t s = 0; s < plan->spans; s++) peak = larger(states[s * step + width], peak);
  for (int64_t s = 0; s < plan->spans; s++) {
    factors[s] = exp_nonpositive_f32(states[s * step + width] - peak)[0];
    total += factors[s] * states[s * step + width + 1];
  }
  const vf32 share = share_of(t, &row->head, peak, total);
  float *out = row->head.out + row->query * t->out.row;
  FOR_VECTORS(i, 0, t->value_size, {
    vf32 sum = 0.f;
    ROLLED for (int64_t s = 0; s < plan->spans; s++) {
      sum += factors[s] * load_f32(states + s * step + i, LANES);
    }
    store_f32(out + i, n, sum * share);
  })
  zero_empty_rows(t, &row->head, row->query, 1, peak, total);
}

static void attend_span(const void *context, int64_t unit) {
  const few_plan *plan = context;
  const omep_attention_args *t = plan->args;
  const omep_cache_type *type = plan->type;
  query_row rows[MOST_ROWS];
  const int64_t count = rows_of_chunk(plan, unit / plan->spans, rows);
  const key_range span = span_of(plan, rows, count, unit % plan->spans);
  const bool k_is_plain = t->k.column == 1, v_is_plain = t->v.column == 1;
  const int64_t block = even_part(span.end - span.first, BLOCK_SCORES / count, LANES);
  const int64_t q_row = round_up(t->head_size, LANES), state_row = plan->state_floats;
  float q[count * q_row] ALIGNED, scores[count * block] ALIGNED, own[count * state_row] ALIGNED;
  float *states = plan->states ? plan->states + unit * plan->chunk_rows * state_row : own;
  __builtin_memset(states, 0, count * state_row * sizeof *states);
  for (int64_t r = 0; r < count; r++) {
    const float *from = rows[r].head.q + rows[r].query * t->q.row;
    FOR_VECTORS(i, 0, t->head_size,
                { store_f32(q + r * q_row + i, LANES, load_f32(from + i, n) * t->scale); })
    states[(r + 1) * state_row - LANES] = LOWEST_FLOAT;
  }

  omep_thin_gemm score = {count,        .k = t->head_size,
                          .a = q,       .c = scores,
                          .lda = q_row, .ldb = k_is_plain ? t->k.row : t->k.column,
                          .ldc = block};
  omep_thin_gemm weigh = {count,
                          .n = t->value_size,
                          .a = scores,
                          .c = states,
                          .lda = block,
                          .ldb = v_is_plain ? t->v.row : t->v.column,
                          .ldc = state_row,
                          true};
  const int64_t k_step = t->k.row * type->bytes, v_step = t->v.row * type->bytes;
  for (int64_t first = span.first; first < span.end; first += block) {
    const int64_t keys = score.n = weigh.k = min_size(block, span.end - first);
    score.b = rows[0].head.k + first * k_step, weigh.b = rows[0].head.v + first * v_step;
    (k_is_plain ? type->multiply_transposed : type->multiply)(&score);
    for (int64_t r = 0; r < count; r++) {
      update_softmax(plan, rows + r, scores + r * block, first, keys, states + r * state_row);
    }
    (v_is_plain ? type->multiply : type->multiply_transposed)(&weigh);
  }
  for (int64_t r = 0; !plan->states && r < count; r++)
    write_row(plan, rows + r, own + r * state_row);
}

static void merge_spans(const void *context, int64_t chunk) {
  const few_plan *plan = context;
  query_row rows[MOST_ROWS];
  const float *states = plan->states + chunk * plan->spans * plan->chunk_rows * plan->state_floats;
  const int64_t count = rows_of_chunk(plan, chunk, rows);
  for (int64_t r = 0; r < count; r++) write_row(plan, rows + r, states + r * plan->state_floats);
}

int omep_attend_few(omep_runtime *rt, const omep_attention_args *t, const omep_cache_type *type,
                    int64_t keys) {
  few_plan plan = {t, type, even_part(t->group * t->queries, MOST_ROWS, 1),
                   .state_floats = round_up(t->value_size, LANES) + LANES};
  plan.chunks = ceil_div(t->group * t->queries, plan.chunk_rows);
  const int64_t chunks = t->heads / t->group * plan.chunks, sizes = t->head_size + t->value_size;
  if (t->window) keys = min_size(keys, t->window + t->queries);
  const int64_t shortest = t->k.column == 1 && t->v.column == 1 ? PLAIN_SPAN : TRANSPOSED_SPAN;
  plan.spans = max_size(min_size(keys / shortest, ceil_div(ENOUGH_UNITS, chunks)), 1);
  const int64_t key_cycles =
      max_size(sizes * type->bytes / BYTES_PER_CYCLE, plan.chunk_rows * (sizes + 32) / LANES);
  const int64_t unit_floats = plan.chunk_rows * plan.state_floats;
  if (plan.spans > 1) {
    plan.states = omep_scratch(rt, sizeof(float), 2, (int64_t[]){chunks * plan.spans, unit_floats});
    if (!plan.states) return OMEP_NO_MEMORY;
  }
  omep_parallel(rt, attend_span, &plan, chunks * plan.spans, keys / plan.spans * key_cycles + 200);
  if (plan.states) {
    omep_parallel(rt, merge_spans, &plan, chunks, plan.spans * unit_floats / LANES);
    rt->release(rt, plan.states);
  }
  return OMEP_OK;
}
