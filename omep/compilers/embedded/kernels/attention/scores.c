#include "attention/scores.h"

#if OMEP_BF16_ATTENTION
#include "simd/dots.h"
#define MULTIPLY_ADD(sum, a, b) dot_bf16(sum, (vi32)(a), (vi32)(b))
#endif
#include "microkernel/tile.h"

#define STEPS_PER_ROUND 4

/* `rows` and `vectors` are constants in each copy of the tiles. */
INLINE void score_tile(const omep_score_block *s, int64_t key, int64_t column, int rows,
                       int vectors) {
  const float *k[TILE_ROWS], *q = s->q + column;
  tile_sums sums = {0};
  UNROLL for (int row = 0; row < rows; row++) {
    k[row] = s->k + (key + row) * s->k_row;
    KEEP_IN_REGISTER(k[row]);
  }
  const int64_t depth = ceil_div(s->head_size, PER_WORD), rounds_end = depth & -STEPS_PER_ROUND;
  int64_t i = 0;
  ROLLED for (; i != rounds_end; i += STEPS_PER_ROUND, q += STEPS_PER_ROUND * BLOCK_QUERIES) {
    KEEP_IN_REGISTER(i);
    KEEP_IN_REGISTER(q);
    UNROLL for (int step = 0; step < STEPS_PER_ROUND; step++) {
      multiply_step(sums, k, i + step, q + step * BLOCK_QUERIES, rows, vectors);
    }
  }
  ROLLED for (; i != depth; i++, q += BLOCK_QUERIES) multiply_step(sums, k, i, q, rows, vectors);
  float *to = s->scores + key * BLOCK_QUERIES + column;
  UNROLL for (int row = 0; row < rows; row++) {
    UNROLL for (int v = 0; v < vectors; v++) {
      store_f32(to + row * BLOCK_QUERIES + v * LANES, LANES, sums[row][v]);
    }
  }
}

INLINE void value_tile(const omep_score_block *s, int64_t first, int64_t column, const vf32 *before,
                       const vf32 *after, int rows, int vectors) {
  float *to = s->weighted + first * BLOCK_QUERIES + column;
  tile_sums sums = {0};
  UNROLL for (int v = 0; v < vectors; v++) {
    UNROLL for (int row = 0; row < rows; row++) {
      if (!before) continue;
      sums[row][v] =
          load_f32(to + row * BLOCK_QUERIES + v * LANES, LANES) * before[column / LANES + v];
    }
  }
  const float *values = s->v + first, *scores = s->scores + column, *a[TILE_ROWS];
  const int64_t v_row = s->v_row;
  int64_t left = ceil_div(s->keys, PER_WORD);
#define TAKE_KEY(step)                                                     \
  UNROLL for (int row = 0; row < rows; row++) a[row] = values + row;       \
  multiply_step(sums, a, 0, scores + step * BLOCK_QUERIES, rows, vectors); \
  values += v_row;                                                         \
  KEEP_IN_REGISTER(values);
  ROLLED for (; left >= STEPS_PER_ROUND; left -= STEPS_PER_ROUND) {
    UNROLL for (int step = 0; step < STEPS_PER_ROUND; step++){TAKE_KEY(step)} scores +=
        STEPS_PER_ROUND * BLOCK_QUERIES;
  }
  ROLLED for (; left > 0; left--, scores += BLOCK_QUERIES) { TAKE_KEY(0) }
  if (after) {
    UNROLL for (int v = 0; v < vectors; v++) {
      UNROLL for (int row = 0; row < rows; row++) sums[row][v] *= after[column / LANES + v];
    }
  }
  UNROLL for (int row = 0; row < rows; row++) {
    UNROLL for (int v = 0; v < vectors; v++) {
      store_f32(to + row * BLOCK_QUERIES + v * LANES, LANES, sums[row][v]);
    }
  }
}

void omep_score(const omep_score_block *s) {
  for (int64_t key = 0, rows; key < s->keys; key += rows) {
    rows = next_tile_rows(s->keys - key);
    ROLLED for (int64_t v = 0; v < s->vectors; v += TILE_VECTORS) {
      WITH_TILE(rows, min_size(s->vectors - v, TILE_VECTORS), score_tile, s, key, v * LANES)
    }
  }
}

void omep_weigh_values(const omep_score_block *s, const vf32 *before, const vf32 *after) {
  for (int64_t first = 0, rows; first < s->value_size; first += rows) {
    rows = next_tile_rows(s->value_size - first);
    ROLLED for (int64_t v = 0; v < s->vectors; v += TILE_VECTORS) {
      const int64_t vectors = min_size(s->vectors - v, TILE_VECTORS);
      WITH_TILE(rows, vectors, value_tile, s, first, v * LANES, before, after)
    }
  }
}
