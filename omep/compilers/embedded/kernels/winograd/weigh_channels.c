#include "winograd/weigh_channels.h"

/* With it, a finite weighted input also bounds the input itself. */
#define LEAST_SCALE 0x1p-40f

/* Of the filters in one vector of a panel. It also raises each channel's largest magnitudes. */
static bool are_mixed(const omep_weigh_channels_args *w, int64_t column, vi32 *largest) {
  const omep_filter_layout *layout = &w->layout;
  const int64_t panel = column - column % (layout->vectors * LANES);
  const int64_t width = min_size(layout->vectors * LANES, round_up(layout->columns - panel, LANES));
  vbool has_positive = 0, has_negative = 0, is_sparse = 0, is_infinite = 0;
  for (int64_t tap = 0; tap < layout->taps; tap++) {
    vi32 zeros = 0;
    for (int64_t first = 0; first < layout->channels; first += layout->chunk) {
      const int64_t count = chunk_channels(layout, first);
      const float *from = w->filters + panel_offset(layout, 0, first, panel) + tap * count * width;
      ROLLED for (int64_t k = 0; k < count; k++, from += width) {
        const vf32 weight = load_f32(from + column - panel, LANES);
        has_positive |= weight > 0.f, has_negative |= weight < 0.f, zeros -= weight == 0.f;
        is_infinite |= weight * 0.f != 0.f;
        largest[first + k] = max_i32(largest[first + k], magnitude_bits(weight));
      }
    }
    is_sparse |= 2 * zeros >= (int32_t)layout->channels;
  }
  return !__builtin_reduce_or((has_positive ^ has_negative) | (has_positive & is_sparse) |
                              is_infinite);
}

int omep_weigh_channels(omep_runtime *rt, const omep_weigh_channels_args *w) {
  const int64_t channels = round_up(w->layout.channels, LANES);
  vi32 *largest = omep_scratch(rt, sizeof(vi32), 1, &channels);
  if (!largest) return OMEP_NO_MEMORY;
  ROLLED for (int64_t k = 0; k < channels; k++) largest[k] = magnitude_bits(LEAST_SCALE);
  *w->are_mixed = true;
  for (int64_t column = 0; column < w->layout.columns; column += LANES) {
    *w->are_mixed &= are_mixed(w, column, largest);
  }
  ROLLED for (int64_t k = 0; k < channels; k++) w->scales[k] = largest_magnitude(largest[k]);
  rt->release(rt, largest);
  return OMEP_OK;
}
