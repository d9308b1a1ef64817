#include "gemm/crossed_weights.h"

#include <cpuid.h>

/* A weight whose square is below this counts as none. */
#define NEGLIGIBLE (SCALED_SQUARE * 0x1p-24f)
#define STEPS_PER_UNIT 64

typedef struct {
  const omep_pack_args *matrix;
  crossed_notes notes;
  int64_t used_columns;
} survey;

INLINE void rule_out(const survey *s) {
  __atomic_store(s->notes.may_cross, &(float){0}, __ATOMIC_RELAXED);
}

/* The power of two that undoes the scaling of a column. A column of zeros has 0. */
static float factor_for(double squares, int64_t depth) {
  if (!(squares < INFINITY)) return 1;
  if (squares == 0) return 0;
  const double excess = squares / depth / SCALED_SQUARE;
  int64_t bits;
  __builtin_memcpy(&bits, &excess, sizeof bits);
  const int64_t exponent = min_size(max_size(((bits >> 52) - 1022) >> 1, -126), 126);
  return ((vf32)(vi32)(int32_t)((exponent + 127) << 23))[0];
}

static void scale_panel(const void *context, int64_t panel) {
  const survey *s = context;
  const omep_pack_args *m = s->matrix;
  const int64_t left = panel * PANEL;
  omep_pack_block(m->to + left * m->depth, m->from + left * m->column, m->row, m->column, m->depth,
                  min_size(PANEL, m->columns - left));
  for (int v = 0; v < TILE_VECTORS; v++) {
    float *b = m->to + left * m->depth + v * LANES;
    vf64 squares = 0;
    for (int64_t k = 0; k < m->depth; k++) {
      const vf64 weight = CONVERT(load_f32(b + k * PANEL, LANES), vf64);
      squares += weight * weight;
    }
    float *factors = s->notes.factors + left + v * LANES;
    for (int lane = 0; lane < LANES; lane++) factors[lane] = factor_for(squares[lane], m->depth);
    const vf32 factor = load_f32(factors, LANES), scale = factor > 0.f ? 1.f / factor : 1.f;
    for (int64_t k = 0; k < m->depth; k++) {
      store_f32(b + k * PANEL, LANES, load_f32(b + k * PANEL, LANES) * scale);
    }
    vf32 terms = 0.f;
    for (const float *pair = b + 2 * v * PANEL; pair < b + m->depth * PANEL; pair += ROUND * PANEL) {
      terms += load_f32(pair, LANES) * load_f32(pair + PANEL, LANES);
      terms -= load_f32(pair + 4 * PANEL, LANES) * load_f32(pair + 5 * PANEL, LANES);
    }
    store_f32(s->notes.own_terms + left + v * LANES, LANES, terms);
  }
}

/* A step that most columns ignore has no strength. */
static void measure_steps(const void *context, int64_t unit) {
  const survey *s = context;
  const omep_pack_args *m = s->matrix;
  const int64_t first = unit * STEPS_PER_UNIT, steps = min_size(STEPS_PER_UNIT, m->depth - first);
  vf32 squares[STEPS_PER_UNIT] = {0};
  vi32 users[STEPS_PER_UNIT] = {0};
  for (int64_t left = 0; left < m->columns; left += PANEL) {
    const float *b = m->to + left * m->depth + first * PANEL;
    for (int64_t i = 0; i < steps * TILE_VECTORS; i++) {
      const vf32 weight = load_f32(b + i * LANES, LANES), square = weight * weight;
      squares[i / TILE_VECTORS] += square;
      users[i / TILE_VECTORS] -= square > NEGLIGIBLE;
    }
  }
  for (int64_t k = 0; k < steps; k++) {
    const float sum = ACROSS_LANES(add_f32, squares[k])[0];
    const bool is_used = 2 * (int64_t)ACROSS_LANES(add_i32, users[k])[0] > s->used_columns;
    s->notes.strengths[first + k] = is_used ? sum / s->used_columns / SCALED_SQUARE : 0;
    if (!(sum < INFINITY)) rule_out(s);
  }
}

/* A column that ignores many of the inputs must not get the rounding errors of those. */
static void look_for_gaps(const void *context, int64_t panel) {
  const survey *s = context;
  const omep_pack_args *m = s->matrix;
  for (int64_t column = panel * PANEL; column < (panel + 1) * PANEL; column += LANES) {
    const float *b = m->to + panel * PANEL * m->depth + column % PANEL;
    vi32 gaps = 0;
    int32_t steps = 0;
    for (int64_t k = 0; k < m->depth; k++) {
      if (s->notes.strengths[k] == 0) continue;
      const vf32 weight = load_f32(b + k * PANEL, LANES);
      gaps -= weight * weight <= NEGLIGIBLE;
      steps++;
    }
    const vbool is_sparse = (gaps > steps / 4) & (load_f32(s->notes.factors + column, LANES) > 0.f);
    if (__builtin_reduce_or(is_sparse)) rule_out(s);
  }
}

/* As native/cpu.py judges it: AMD's Zen 3 or later. */
static bool has_spare_adders(void) {
  unsigned version, vendor, b, c, d;
  __cpuid(0, b, vendor, c, d);
  if (vendor != signature_AMD_ebx) return false;
  __cpuid(1, version, b, c, d);
  return (version >> 8 & 0xf) + (version >> 20 & 0xff) >= 0x19;
}

int omep_crossed_weights(omep_runtime *rt, const omep_crossed_weights_args *args) {
  const omep_pack_args *m = &args->matrix;
  survey s = {m, notes_at(args->notes, m->depth, m->columns)};
  const int64_t panels = ceil_div(m->columns, PANEL);
  *s.notes.may_cross = args->on_any_cpu || has_spare_adders();
  omep_parallel(rt, scale_panel, &s, panels, m->depth * PANEL);
  for (int64_t column = 0; column < m->columns; column++) s.used_columns += s.notes.factors[column] > 0;
  omep_parallel(rt, measure_steps, &s, ceil_div(m->depth, STEPS_PER_UNIT), panels * STEPS_PER_UNIT * 4);
  omep_parallel(rt, look_for_gaps, &s, panels, m->depth * 4);
  return OMEP_OK;
}
