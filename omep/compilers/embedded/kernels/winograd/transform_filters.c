#include "winograd/transform_filters.h"

#include "winograd/cook_toom.h"

/* Vectors that share each pass over the coefficients. */
#define RUN 8

typedef struct {
  const omep_transform_filters_args *args;
  /* [point][tap] */
  float down[MOST_POINTS][MOST_POINTS], across[MOST_POINTS][MOST_POINTS];
} transform_plan;

INLINE void combine(float *to, const float *from, int64_t step, const float *coefficients,
                    int64_t count, int vectors) {
  vf32 sums[RUN] = {0};
  ROLLED for (int64_t k = 0; k < count; k++, from += step) {
    if (coefficients[k] == 0) continue;
    UNROLL for (int v = 0; v < vectors; v++) sums[v] +=
        coefficients[k] * load_f32(from + v * LANES, LANES);
  }
  UNROLL for (int v = 0; v < vectors; v++) store_f32(to + v * LANES, LANES, sums[v]);
}

INLINE void transform_run(const transform_plan *plan, float *to, const float *from,
                          int64_t tap_step, int vectors) {
  const omep_transform_filters_args *s = plan->args;
  const int64_t point_step = panel_offset(&s->transformed_layout, 1, 0, 0);
  float halfway[MOST_POINTS][RUN * LANES] ALIGNED;
  ROLLED for (int64_t i = 0; i < s->points_y; i++) {
    ROLLED for (int64_t x = 0; x < s->taps_x; x++) {
      combine(halfway[x], from + x * tap_step, s->taps_x * tap_step, plan->down[i], s->taps_y,
              vectors);
    }
    ROLLED for (int64_t j = 0; j < s->points_x; j++, to += point_step) {
      combine(to, halfway[0], RUN * LANES, plan->across[j], s->taps_x, vectors);
    }
  }
}

/* Where a channel's first tap lies in a panel of this width. */
static int64_t channel_offset(const omep_filter_layout *layout, int64_t channel, int64_t column,
                              int64_t width) {
  const int64_t within = channel % layout->chunk;
  return panel_offset(layout, 0, channel - within, column) + within * width;
}

static void transform_panel(const void *context, int64_t panel) {
  const transform_plan *plan = context;
  const omep_transform_filters_args *s = plan->args;
  const omep_filter_layout *layout = &s->layout;
  const int64_t column = panel * layout->vectors * LANES;
  const int64_t width =
      min_size(layout->vectors * LANES, round_up(layout->columns - column, LANES));
  /* Channels lie side by side until a chunk of either layout ends. */
  for (int64_t channel = 0, count; channel < layout->channels; channel += count) {
    const int64_t within = channel % layout->chunk,
                  chunk = chunk_channels(layout, channel - within);
    count = min_size(chunk - within,
                     s->transformed_layout.chunk - channel % s->transformed_layout.chunk);
    const float *from = s->from + channel_offset(layout, channel, column, width);
    float *to = s->to + channel_offset(&s->transformed_layout, channel, column, width);
    int64_t i = 0;
    for (; i + RUN * LANES <= count * width; i += RUN * LANES) {
      transform_run(plan, to + i, from + i, chunk * width, RUN);
    }
    for (; i < count * width; i += LANES) transform_run(plan, to + i, from + i, chunk * width, 1);
  }
}

static void tabulate(float (*table)[MOST_POINTS], int points, int taps) {
  ROLLED for (int i = 0; i < points * taps; i++) {
    table[i / taps][i % taps] = filter_coefficient(points, i / taps, taps, i % taps);
  }
}

int omep_transform_filters(omep_runtime *rt, const omep_transform_filters_args *s) {
  transform_plan plan = {s};
  tabulate(plan.down, s->points_y, s->taps_y);
  tabulate(plan.across, s->points_x, s->taps_x);
  const int64_t width = s->layout.vectors * LANES;
  omep_parallel(rt, transform_panel, &plan, ceil_div(s->layout.columns, width),
                s->layout.channels * s->transformed_layout.groups * width);
  return OMEP_OK;
}
