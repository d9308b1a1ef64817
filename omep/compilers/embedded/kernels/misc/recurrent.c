#include "misc/recurrent.h"

#include "gemm/f32_gemm.h"

/* Rough cycles for all the gates of one vector. */
#define GATE_CYCLES 60
/* Bytes that each thread can read again in each step, mostly from its own cache. */
#define SMALL_WEIGHTS (1 << 20)

typedef struct {
  const omep_recurrent_args *args;
  int64_t step;
  /* The sequences of the batch that take this step together. */
  int64_t first, rows;
  /* [batch][4 * hidden]: the state's part of each gate. A GRU keeps its reset state in the last. */
  float *gates;
} recurrent_step;

INLINE vf32 logistic(vf32 x) { return tanh_f32(x * 0.5f) * 0.5f + 0.5f; }

/* A gate's input and state parts, summed. */
#define GATE(number) \
  (load_f32(inputs + number * hidden + i, n) + load_f32(gates + number * hidden + i, n))

/* Null once the row's sequence has ended, and its output is zeros. */
static float *output_of(const recurrent_step *s, int64_t row) {
  const omep_recurrent_args *r = s->args;
  float *out = r->out + s->step * r->out_step + row * r->hidden;
  if (!r->lengths || s->step < r->lengths[row]) return out;
  __builtin_memset(out, 0, r->hidden * sizeof *out);
  return 0;
}

static void update_lstm(const void *context, int64_t unit) {
  const recurrent_step *s = context;
  const int64_t row = s->first + unit;
  const omep_recurrent_args *r = s->args;
  const int64_t hidden = r->hidden;
  const float *inputs = r->inputs + (s->step * r->batch + row) * 4 * hidden;
  const float *gates = s->gates + row * 4 * hidden, *peepholes = r->peepholes;
  float *state = r->state + row * hidden, *cells = r->cell + row * hidden, *out = output_of(s, row);
  if (!out) return;
  FOR_VECTORS(i, 0, hidden, {
    vf32 cell = load_f32(cells + i, n), input = GATE(0), output = GATE(1), forget = GATE(2);
    if (peepholes) {
      input += load_f32(peepholes + i, n) * cell;
      forget += load_f32(peepholes + 2 * hidden + i, n) * cell;
    }
    cell = logistic(forget) * cell + logistic(input) * tanh_f32(GATE(3));
    if (peepholes) output += load_f32(peepholes + hidden + i, n) * cell;
    const vf32 result = logistic(output) * tanh_f32(cell);
    store_f32(cells + i, n, cell);
    store_f32(state + i, n, result);
    store_f32(out + i, n, result);
  })
}

static void reset_gru(const void *context, int64_t unit) {
  const recurrent_step *s = context;
  const int64_t row = s->first + unit;
  const int64_t hidden = s->args->hidden;
  const float *inputs = s->args->inputs + (s->step * s->args->batch + row) * 3 * hidden;
  const float *state = s->args->state + row * hidden;
  float *gates = s->gates + row * 4 * hidden;
  FOR_VECTORS(i, 0, hidden,
              { store_f32(gates + 3 * hidden + i, n, logistic(GATE(1)) * load_f32(state + i, n)); })
}

static void update_gru(const void *context, int64_t unit) {
  const recurrent_step *s = context;
  const int64_t row = s->first + unit;
  const omep_recurrent_args *r = s->args;
  const int64_t hidden = r->hidden;
  const float *inputs = r->inputs + (s->step * r->batch + row) * 3 * hidden;
  const float *gates = s->gates + row * 4 * hidden, *bias = r->bias_before_reset;
  float *state = r->state + row * hidden, *out = output_of(s, row);
  if (!out) return;
  FOR_VECTORS(i, 0, hidden, {
    vf32 recalled = load_f32(gates + 2 * hidden + i, n);
    if (bias) recalled = (recalled + load_f32(bias + i, n)) * logistic(GATE(1));
    const vf32 candidate = tanh_f32(load_f32(inputs + 2 * hidden + i, n) + recalled);
    const vf32 update = logistic(GATE(0));
    const vf32 result = (1.f - update) * candidate + update * load_f32(state + i, n);
    store_f32(state + i, n, result);
    store_f32(out + i, n, result);
  })
}

static void multiply(omep_runtime *rt, const recurrent_step *s, const float *state,
                     int64_t state_row, const float *weights, int64_t gate, int64_t count) {
  const int64_t hidden = s->args->hidden;
  omep_f32_gemm(rt, &(omep_gemm_args){.batches = 1,
                                      .m = s->rows,
                                      .n = count * hidden,
                                      .k = hidden,
                                      .a = state + s->first * state_row,
                                      .lda = state_row * WORD,
                                      .b = weights,
                                      .is_cached = true,
                                      .c = s->gates + (4 * s->first + gate) * hidden,
                                      .ldc = 4 * hidden * WORD});
}

static void run_steps(omep_runtime *rt, recurrent_step s) {
  const omep_recurrent_args *r = s.args;
  const int64_t hidden = r->hidden, cycles = ceil_div(hidden, LANES) * GATE_CYCLES;
  for (int64_t done = 0; done < r->longest; done++) {
    s.step = r->is_reversed ? r->longest - 1 - done : done;
    multiply(rt, &s, r->state, hidden, r->weights, 0, r->cell ? 4 : 2);
    if (!r->cell && r->bias_before_reset) {
      multiply(rt, &s, r->state, hidden, r->candidate_weights, 2, 1);
    } else if (!r->cell) {
      omep_parallel(rt, reset_gru, &s, s.rows, cycles / 4);
      multiply(rt, &s, s.gates + 3 * hidden, 4 * hidden, r->candidate_weights, 2, 1);
    }
    omep_parallel(rt, r->cell ? update_lstm : update_gru, &s, s.rows, cycles);
  }
}

static void run_in_turn(omep_runtime *rt, void (*task)(void *, size_t), void *argument,
                        size_t count) {
  for (size_t i = 0; i < count; i++) task(argument, i);
}

typedef struct {
  recurrent_step whole;
  int64_t parts;
} divided_batch;

/* One thread takes its sequences through all their steps, and so never waits for another. */
static void run_part(const void *context, int64_t part) {
  const divided_batch *batch = context;
  recurrent_step s = batch->whole;
  s.first = s.rows * part / batch->parts;
  s.rows = s.rows * (part + 1) / batch->parts - s.first;
  run_steps(&(omep_runtime){.parallel_for = run_in_turn, .threads = 1}, s);
}

static void start(const omep_recurrent_args *r, float *state, const float *first) {
  for (int64_t row = 0; row < r->batch; row++, state += r->hidden, first += r->hidden) {
    /* ORT ends a sequence of no steps in zeros. */
    if (r->lengths && r->lengths[row] == 0) __builtin_memset(state, 0, r->hidden * sizeof *state);
    else __builtin_memcpy(state, first, r->hidden * sizeof *state);
  }
}

int omep_recurrent(omep_runtime *rt, const omep_recurrent_args *r) {
  const int64_t hidden = r->hidden;
  float *gates = omep_scratch(rt, sizeof(float), 3, (int64_t[]){r->batch, 4, hidden});
  if (!gates) return OMEP_NO_MEMORY;
  start(r, r->state, r->first_state);
  if (r->cell) start(r, r->cell, r->first_cell);

  for (int64_t step = r->longest; step < r->steps; step++) {
    __builtin_memset(r->out + step * r->out_step, 0, r->batch * hidden * sizeof *r->out);
  }
  const recurrent_step whole = {r, .rows = r->batch, gates};
  const double step_cycles = (double)r->batch * hidden * (2 * hidden + GATE_CYCLES) / LANES;
  const int64_t parts = min_size(omep_useful_threads(rt, step_cycles * r->longest), r->batch);
  /* With large weights and few rows, it is better that each thread reads only a share of them. */
  const bool is_small = (r->cell ? 4 : 3) * hidden * hidden * WORD <= SMALL_WEIGHTS;
  if (parts > 1 && (is_small || r->batch >= parts * TILE_ROWS)) {
    omep_parallel(rt, run_part, &(divided_batch){whole, parts}, parts,
                  step_cycles * r->longest / parts);
  } else {
    run_steps(rt, whole);
  }
  rt->release(rt, gates);
  return OMEP_OK;
}
