/* Filters as Winograd's method takes them: their values at each point of a tile. */
#ifndef OMEP_TRANSFORM_FILTERS_H
#define OMEP_TRANSFORM_FILTERS_H

#include "conv/pack_filters.h"

typedef struct {
  int64_t points_y, points_x, taps_y, taps_x;
  /* Filters of one group, as omep_pack_filters leaves them. */
  omep_filter_layout layout;
  const float *from;
  /* The same kind of layout, with a group of one tap for each point. */
  omep_filter_layout transformed_layout;
  float *to;
} omep_transform_filters_args;

int omep_transform_filters(omep_runtime *rt, const omep_transform_filters_args *args);

#endif
