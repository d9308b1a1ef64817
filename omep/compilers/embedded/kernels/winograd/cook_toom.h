/* Winograd's transforms along one axis. With n points, a tile of n inputs and a filter of r taps
 * give n - r + 1 outputs for n multiplications.
 *
 * The points are 0, then pairs p and -p, then infinity. The coefficients follow from the points,
 * and fold to constants wherever n is one. One point means that the axis is left as it is. */
#ifndef OMEP_COOK_TOOM_H
#define OMEP_COOK_TOOM_H

#include "runtime/common.h"

#define MOST_POINTS 10
#define MOST_PAIRS (MOST_POINTS / 2 - 1)

/* Found by a search for the least growth of rounding errors. */
INLINE float point_of_pair(int points, int pair) {
  const float table[MOST_PAIRS][MOST_PAIRS] = {
      {1}, {0.6875f, 1.5f}, {0.5f, 1, 2}, {0.4375f, 0.8125f, 1.25f, 2.25f}};
  return table[points / 2 - 2][pair];
}

/* The coefficients of the product of (z - p * p) over all pairs but one, lowest first. */
INLINE void vanishing_polynomial(float *coefficients, int points, int skipped_pair) {
  UNROLL for (int k = 0; k <= MOST_PAIRS; k++) coefficients[k] = k == 0;
  UNROLL for (int pair = 0; pair < MOST_PAIRS; pair++) {
    if (pair == skipped_pair || pair >= points / 2 - 1) continue;
    const float square = point_of_pair(points, pair) * point_of_pair(points, pair);
    UNROLL for (int k = MOST_PAIRS; k >= 0; k--) {
      coefficients[k] = (k ? coefficients[k - 1] : 0) - square * coefficients[k];
    }
  }
}

/* Of every second value, with coefficients whose highest is 1. */
INLINE vf32 combine_alternate(const vf32 *values, const float *coefficients, int degree) {
  vf32 sum = values[2 * degree];
  UNROLL for (int k = 0; k < MOST_PAIRS; k++) {
    if (k < degree) sum += coefficients[k] * values[2 * k];
  }
  return sum;
}

INLINE void transform_inputs(vf32 *to, const vf32 *from, int points) {
  const int pairs = points / 2 - 1;
  float coefficients[MOST_PAIRS + 1];
  vanishing_polynomial(coefficients, points, -1);
  to[0] = combine_alternate(from, coefficients, pairs);
  to[points - 1] = combine_alternate(from + 1, coefficients, pairs);
  UNROLL for (int pair = 0; pair < MOST_PAIRS; pair++) {
    if (pair >= pairs) continue;
    vanishing_polynomial(coefficients, points, pair);
    const vf32 even = combine_alternate(from + 2, coefficients, pairs - 1);
    const vf32 odd = combine_alternate(from + 1, coefficients, pairs - 1);
    to[2 * pair + 1] = even + point_of_pair(points, pair) * odd;
    to[2 * pair + 2] = even - point_of_pair(points, pair) * odd;
  }
}

/* Output k of a tile, except that the last output also takes the product at infinity. */
INLINE vf32 transform_output(const vf32 *products, int points, int k) {
  vf32 sum = k == 0 ? products[0] : -0.f;
  UNROLL for (int pair = 0; pair < MOST_PAIRS; pair++) {
    if (pair >= points / 2 - 1) continue;
    float power = 1;
    UNROLL for (int i = 0; i < MOST_POINTS; i++) power *= i < k ? point_of_pair(points, pair) : 1;
    const vf32 plus = products[2 * pair + 1], minus = products[2 * pair + 2];
    sum += power * (k % 2 ? plus - minus : plus + minus);
  }
  return sum;
}

INLINE double finite_point(int points, int index) {
  return index == 0 ? 0 : point_of_pair(points, (index - 1) / 2) * (index % 2 ? 1 : -1);
}

/* What a tap of a filter adds at a point. */
INLINE double filter_coefficient(int points, int index, int taps, int tap) {
  if (index == points - 1) return tap == taps - 1;
  const double point = finite_point(points, index);
  double coefficient = 1;
  ROLLED for (int k = 0; k < tap; k++) coefficient *= point;
  ROLLED for (int other = 0; other < points - 1; other++) {
    if (other != index) coefficient /= point - finite_point(points, other);
  }
  return coefficient;
}

#endif
