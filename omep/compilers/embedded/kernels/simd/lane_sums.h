/* Ends four dot products at once, with fewer shuffles than each would take by itself. */
#ifndef OMEP_LANE_SUMS_H
#define OMEP_LANE_SUMS_H

#include "simd/vector.h"

#define DOTS_AT_ONCE 4

/* Adds lanes that are `distance` apart: a's in the lower of each two, and b's in the upper. */
INLINE vf32 add_pairs(vf32 a, vf32 b, int distance) {
  const vbool is_upper = (lane_numbers() & distance) != 0;
  const vf32 others = is_upper ? a : b;
  vf32 turned;
  UNROLL for (int lane = 0; lane < LANES; lane++) turned[lane] = others[lane ^ distance];
  return (is_upper ? b : a) + turned;
}

/* The first DOTS_AT_ONCE lanes hold the sum of one vector each. */
INLINE vf32 add_lanes(const vf32 *x) {
  vf32 sums = add_pairs(add_pairs(x[0], x[1], 1), add_pairs(x[2], x[3], 1), 2);
  UNROLL for (int distance = DOTS_AT_ONCE; distance < LANES; distance *= 2) {
    sums = add_pairs(sums, sums, distance);
  }
  return sums;
}

#endif
