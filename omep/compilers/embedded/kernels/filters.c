#include "filters.h"

#include "taps.h"
#include "transpose.h"

/* Rows of a panel to transpose at once. */
#define ROWS 64

static void pack_panel(const void *context, int64_t unit) {
  const omep_filters_args *f = context;
  const omep_layout *layout = &f->layout;
  const int64_t whole = layout->vectors * LANES, panels = ceil_div(layout->columns, whole);
  const int64_t group = unit / panels, column = unit % panels * whole, taps = layout->taps;
  const int64_t columns = min_size(whole, layout->columns - column);
  const int64_t width = round_up(columns, LANES), filter = layout->channels * taps;
  float rows[ROWS * MOST_VECTORS * LANES] ALIGNED;
  if (columns < width) __builtin_memset(rows, 0, sizeof rows);

  for (int64_t first = 0; first < layout->channels; first += layout->chunk) {
    const int64_t channels = chunk_channels(layout, first);
    const float *from = f->from + (group * layout->columns + column) * filter + first * taps;
    float *to = f->to + panel_offset(layout, group, first, column);
    for (int64_t done = 0, channel = 0, tap = 0; done < channels * taps; done += ROWS) {
      const int64_t count = min_size(ROWS, channels * taps - done);
      omep_transpose_block(rows, width, from + done, filter, columns, count);
      ROLLED for (int64_t row = 0; row < count; row++) {
        float *place = to + (tap * channels + channel) * width;
        UNROLL for (int i = 0; i < MOST_VECTORS * LANES; i += LANES) {
          if (i < width) store_f32(place + i, LANES, load_f32(rows + row * width + i, LANES));
        }
        if (++tap == taps) tap = 0, channel++;
      }
    }
  }
}

int omep_filters(omep_runtime *rt, const omep_filters_args *f) {
  const omep_layout *layout = &f->layout;
  const int64_t width = layout->vectors * LANES;
  omep_parallel(rt, pack_panel, f, layout->groups * ceil_div(layout->columns, width),
                layout->channels * layout->taps * width);
  return OMEP_OK;
}
