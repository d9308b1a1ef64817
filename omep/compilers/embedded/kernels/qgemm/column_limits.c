#include "qgemm/column_limits.h"

INLINE vi32 byte_of(vi32 words, int position) { return words << (24 - 8 * position) >> 24; }

/* Lowers a limit, so that no product with the root of any of the squares leaves int16. */
INLINE void limit_by(omep_lengths *limits, int place, vi32 squares) {
  const double length = __builtin_sqrt(max_size(__builtin_reduce_max(squares), 1));
  (*limits)[place] = min_size((*limits)[place], INT16_MAX / length);
}

static void limit_side(omep_lengths *limits, int side, const vi32 squares[4]) {
  for (int group = 0; group < 4; group++) {
    limit_by(limits, GROUP_LENGTHS + 2 * group + side, squares[group]);
  }
  limit_by(limits, HALF_LENGTHS + side, squares[0] + squares[1]);
  limit_by(limits, HALF_LENGTHS + 2 + side, squares[2] + squares[3]);
  limit_by(limits, SEGMENT_LENGTHS + side, squares[0] + squares[1] + squares[2] + squares[3]);
}

/* One of the two sums of a vector of words, for one segment. */
static void measure_side(omep_lengths *limits, int32_t *totals, const int32_t *b, int64_t steps,
                         int side, bool zero_is_0) {
  vi32 total = load_i32(totals, LANES) >> 16 * side, widest_pair = 0;
  vi32 squares[4] = {0}, negative_squares[4] = {0};
  for (int group = 0; group < 4 && group * GROUP < steps; group++) {
    for (int64_t k = group * GROUP; k < min_size((group + 1) * GROUP, steps); k++) {
      const vi32 words = load_i32(b + k * PANEL, LANES);
      const vi32 x = byte_of(words, 2 * side), y = byte_of(words, 2 * side + 1);
      total += x + y, squares[group] += x * x + y * y;
      negative_squares[group] += (x * x & (x < 0)) + (y * y & (y < 0));
      widest_pair = max_i32(widest_pair, __builtin_elementwise_abs(x + y));
    }
    int32_t *to = totals + (group + 1) * PANEL;
    store_i32(to, LANES, side ? load_i32(to, LANES) | total << 16 : total & 0xffff);
    if (zero_is_0) squares[group] -= negative_squares[group];
  }
  limit_side(limits, side, squares);
  if (zero_is_0) limit_side(limits, side, negative_squares);
  /* While the zero point's own pair does not saturate, saturation only shrinks a centred one. */
  limit_by(limits, ZERO_POINT + side, widest_pair * widest_pair);
}

static void measure_panel(const void *context, int64_t panel) {
  const omep_column_limits_args *m = context;
  omep_lengths *limits = m->limits + panel * ceil_div(m->depth, SEGMENT);
  int32_t *totals = m->totals + panel * (ceil_div(m->depth, GROUP) + 1) * PANEL;
  const int32_t *b = m->b + panel * m->depth * PANEL;
  __builtin_memset(totals, 0, PANEL * sizeof *totals);
  for (int64_t k = 0; k < m->depth; k += SEGMENT, limits++) {
    *limits = INT16_MAX;
    for (int i = 0; i < PANEL; i += LANES) {
      for (int side = 0; side < 2; side++) {
        measure_side(limits, totals + k / GROUP * PANEL + i, b + k * PANEL + i, m->depth - k, side,
                     m->zero_is_0);
      }
    }
  }
}

int omep_column_limits(omep_runtime *rt, const omep_column_limits_args *m) {
  omep_parallel(rt, measure_panel, m, m->panels, m->depth * PANEL * 2);
  return OMEP_OK;
}
