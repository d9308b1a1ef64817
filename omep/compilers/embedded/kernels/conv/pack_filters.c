#include "conv/pack_filters.h"

#include "conv/conv_microkernel.h"
#include "misc/transpose.h"

/* Rows of a panel to transpose at once. */
#define ROWS 64

static void pack_panel(float *to, const float *from, int64_t filter, int64_t taps, int64_t channels,
                       int64_t columns) {
  const int64_t width = round_up(columns, LANES);
  if (taps == 1 && columns == width) {
    return omep_transpose_block(to, width, from, filter, columns, channels);
  }
  float rows[ROWS * MOST_VECTORS * LANES] ALIGNED;
  if (columns < width) __builtin_memset(rows, 0, sizeof rows);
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

void omep_pack_chunk(float *to, const omep_filter_layout *layout, const float *first_filter,
                     int64_t channel, int64_t columns) {
  const int64_t width = layout->vectors * LANES, taps = layout->taps;
  const int64_t filter = layout->channels * taps, channels = chunk_channels(layout, channel);
  for (int64_t column = 0; column < columns; column += width) {
    pack_panel(to + column * taps * channels, first_filter + column * filter + channel * taps,
               filter, taps, channels, min_size(width, columns - column));
  }
}

static void pack_columns(const void *context, int64_t unit) {
  const omep_pack_filters_args *f = context;
  const omep_filter_layout *layout = &f->layout;
  const int64_t width = layout->vectors * LANES, panels = ceil_div(layout->columns, width);
  const int64_t group = unit / panels, column = unit % panels * width;
  const float *from =
      f->from + (group * layout->columns + column) * layout->channels * layout->taps;
  for (int64_t channel = 0; channel < layout->channels; channel += layout->chunk) {
    omep_pack_chunk(f->to + panel_offset(layout, group, channel, column), layout, from, channel,
                    min_size(width, layout->columns - column));
  }
}

int omep_pack_filters(omep_runtime *rt, const omep_pack_filters_args *f) {
  const omep_filter_layout *layout = &f->layout;
  const int64_t width = layout->vectors * LANES;
  omep_parallel(rt, pack_columns, f, layout->groups * ceil_div(layout->columns, width),
                layout->channels * layout->taps * width);
  return OMEP_OK;
}
