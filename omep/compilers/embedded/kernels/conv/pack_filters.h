/* Lays a convolution's weights out in the order in which they are read:
 * [group][chunk of channels][panel of columns][tap][channel][column], padded to whole vectors. */
#ifndef OMEP_PACK_FILTERS_H
#define OMEP_PACK_FILTERS_H

#include "runtime/common.h"

typedef struct {
  /* Input channels and output columns are those of one group. */
  int64_t groups, taps, channels, columns;
  /* The channels of a whole chunk, and the vectors of a whole panel. */
  int64_t chunk, vectors;
} omep_filter_layout;

INLINE int64_t chunk_channels(const omep_filter_layout *layout, int64_t channel) {
  return min_size(layout->chunk, layout->channels - channel);
}

/* Of the chunk and the panel that start at this channel and column. */
INLINE int64_t panel_offset(const omep_filter_layout *layout, int64_t group, int64_t channel,
                            int64_t column) {
  const int64_t chunk = (group * layout->channels + channel) * round_up(layout->columns, LANES);
  return (chunk + column * chunk_channels(layout, channel)) * layout->taps;
}

typedef struct {
  omep_filter_layout layout;
  /* Dense: [group][column][channel][tap]. */
  const float *from;
  float *to;
} omep_pack_filters_args;

int omep_pack_filters(omep_runtime *rt, const omep_pack_filters_args *args);

/* The panels of one chunk, for so many filters of the dense weights. */
void omep_pack_chunk(float *to, const omep_filter_layout *layout, const float *first_filter,
                     int64_t channel, int64_t columns);

#endif
