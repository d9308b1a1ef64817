/* Filters as Winograd's method takes them: their values at each point of a tile. */
#ifndef OMEP_SPECTRA_H
#define OMEP_SPECTRA_H

#include "conv/filters.h"

typedef struct {
  int64_t points_y, points_x, taps_y, taps_x;
  /* Filters of one group, as omep_filters leaves them. */
  omep_layout layout;
  const float *from;
  /* The same kind of layout, with a group of one tap for each point. */
  omep_layout spectral;
  float *to;
} omep_spectra_args;

int omep_spectra(omep_runtime *rt, const omep_spectra_args *args);

#endif
