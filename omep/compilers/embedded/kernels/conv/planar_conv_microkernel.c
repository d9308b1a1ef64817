#include "conv/planar_conv.h"

/* `kind` and `filters` are constants in each copy. */
INLINE void combine_tile(const omep_planar_operands *in, int64_t first, int64_t column, int kind,
                         int filters) {
  const int vectors = planar_vectors(filters);
  vf32 sums[PLANAR_FILTERS][8];
  UNROLL for (int f = 0; f < filters; f++) {
    const float start = kind == MAXIMUM ? -__FLT_MAX__ : in->bias ? in->bias[column + f] : 0.f;
    UNROLL for (int v = 0; v < vectors; v++) sums[f][v] = start;
  }
  const float *weights = in->weights + column, *corner = in->from + first;
  const int64_t *offset = in->offsets, *end = offset + in->depth, columns = in->columns;
  ROLLED do {
    const float *from = corner + *offset;
    KEEP_IN_REGISTER(from);
    vf32 values[8];
    UNROLL for (int v = 0; v < vectors; v++) values[v] = load_f32(from + v * LANES, LANES);
    UNROLL for (int f = 0; f < filters; f++) {
      const vf32 weight = kind == WEIGHTED_SUM ? weights[f] : 1.f;
      UNROLL for (int v = 0; v < vectors; v++) {
        vf32 sum = sums[f][v];
        if (kind == MAXIMUM) sum = values[v] > sum ? values[v] : sum;
        else sum += values[v] * weight;
        if (filters > 2) PIN(sum);
        sums[f][v] = sum;
      }
    }
  }
  while (weights += columns, ++offset != end);
  const int64_t to_row = in->to_row;
  float *to = in->to + column * to_row + first;
  UNROLL for (int f = 0; f < filters; f++, to += to_row) {
    UNROLL for (int v = 0; v < vectors; v++) store_f32(to + v * LANES, LANES, sums[f][v]);
  }
}

/* The last tile of a row overlaps the one before, and so does the last of the filters. */
INLINE void combine_tiles(const omep_planar_operands *in, int64_t length, int kind, int filters) {
  const int64_t width = planar_vectors(filters) * LANES;
  ASSERT(length >= width && in->columns >= filters && in->depth > 0);
  ROLLED for (int64_t first = 0; first < length; first += width) {
    ROLLED for (int64_t column = 0; column < in->columns; column += filters) {
      combine_tile(in, min_size(first, length - width), min_size(column, in->columns - filters),
                   kind, filters);
    }
  }
}

void omep_planar_microkernel(const omep_planar_operands *in, int64_t length) {
  if (in->kind == MAXIMUM) return combine_tiles(in, length, MAXIMUM, 1);
  if (in->kind == SUM) return combine_tiles(in, length, SUM, 1);
  switch (even_part(in->columns, PLANAR_FILTERS, 1)) {
    case 1:
      return combine_tiles(in, length, WEIGHTED_SUM, 1);
    case 2:
      return combine_tiles(in, length, WEIGHTED_SUM, 2);
    case 3:
      return combine_tiles(in, length, WEIGHTED_SUM, 3);
    default:
      return combine_tiles(in, length, WEIGHTED_SUM, 4);
  }
}
