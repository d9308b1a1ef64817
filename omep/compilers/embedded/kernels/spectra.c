#include "spectra.h"

#include "cook_toom.h"

typedef struct {
  const omep_spectra_args *args;
  /* [point][tap] */
  float down[MOST_POINTS][MOST_POINTS], across[MOST_POINTS][MOST_POINTS];
} spectra_plan;

/* Where a channel's first tap lies in a panel of this width. */
static int64_t channel_offset(const omep_layout *layout, int64_t channel, int64_t column,
                              int64_t width) {
  const int64_t within = channel % layout->chunk;
  return panel_offset(layout, 0, channel - within, column) + within * width;
}

static void transform_filter(const spectra_plan *plan, float *to, int64_t point_step,
                             const float *from, int64_t tap_step) {
  const omep_spectra_args *s = plan->args;
  ROLLED for (int64_t i = 0; i < s->points_y; i++) {
    vf32 row[MOST_POINTS];
    ROLLED for (int64_t x = 0; x < s->taps_x; x++) {
      vf32 sum = 0.f;
      ROLLED for (int64_t y = 0; y < s->taps_y; y++) {
        sum += plan->down[i][y] * load_f32(from + (y * s->taps_x + x) * tap_step, LANES);
      }
      row[x] = sum;
    }
    ROLLED for (int64_t j = 0; j < s->points_x; j++, to += point_step) {
      vf32 sum = 0.f;
      ROLLED for (int64_t x = 0; x < s->taps_x; x++) sum += plan->across[j][x] * row[x];
      store_f32(to, LANES, sum);
    }
  }
}

static void transform_panel(const void *context, int64_t panel) {
  const spectra_plan *plan = context;
  const omep_spectra_args *s = plan->args;
  const omep_layout *layout = &s->layout;
  const int64_t column = panel * layout->vectors * LANES;
  const int64_t width = min_size(layout->vectors * LANES, round_up(layout->columns - column, LANES));
  for (int64_t channel = 0; channel < layout->channels; channel++) {
    const float *from = s->from + channel_offset(layout, channel, column, width);
    float *to = s->to + channel_offset(&s->spectral, channel, column, width);
    const int64_t tap_step = chunk_channels(layout, channel - channel % layout->chunk) * width;
    ROLLED for (int64_t i = 0; i < width; i += LANES) {
      transform_filter(plan, to + i, panel_offset(&s->spectral, 1, 0, 0), from + i, tap_step);
    }
  }
}

static void tabulate(float (*table)[MOST_POINTS], int points, int taps) {
  ROLLED for (int i = 0; i < points * taps; i++) {
    table[i / taps][i % taps] = filter_coefficient(points, i / taps, taps, i % taps);
  }
}

int omep_spectra(omep_runtime *rt, const omep_spectra_args *s) {
  spectra_plan plan = {s};
  tabulate(plan.down, s->points_y, s->taps_y);
  tabulate(plan.across, s->points_x, s->taps_x);
  const int64_t width = s->layout.vectors * LANES;
  omep_parallel(rt, transform_panel, &plan, ceil_div(s->layout.columns, width),
                s->layout.channels * s->spectral.groups * width);
  return OMEP_OK;
}
