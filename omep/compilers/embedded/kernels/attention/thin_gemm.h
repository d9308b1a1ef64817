/* Defines the attention kernel ENTRY, for keys and values of CACHE_TYPE. */
#include "attention/heads.h"
#include "simd/halves.h"

#define JOIN(a, b) a##b
#define LOAD_OF(type) JOIN(load_, type)
#define LOAD LOAD_OF(CACHE_TYPE)

/* A tile has this many vectors of sums for each row of A, and as many rows as the registers hold.
 */
#define WIDTH 4
#define THIN_ROWS (OMEP_TILE_ROWS > 6 ? 6 : 3)
#define TILE_BYTES (WIDTH * LANES * (int)sizeof(CACHE_TYPE))
#define LINE 64

/* Runs the statement for tiles of even height, with `row` as the first and `rows` as a constant. */
#define FOR_ROW_TILES(g, ...)                                                    \
  for (int64_t row = 0, tiles = ceil_div(g->m, THIN_ROWS); tiles > 0; tiles--) { \
    const int height = (int)ceil_div(g->m - row, tiles);                         \
    UNROLL for (int rows = 1; rows <= THIN_ROWS; rows++) {                       \
      if (rows == height) __VA_ARGS__;                                           \
    }                                                                            \
    row += height;                                                               \
  }

/* Prefetches come at an even pace, from the innermost loops. A burst would stall the arithmetic,
 * and one stream alone gets less of the memory's bandwidth than two. */
typedef struct {
  const void *first, *second;
  int64_t step;
} streams;

INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }

INLINE void advance(streams *s) {
  UNROLL for (int i = 0; i < TILE_BYTES / 2; i += LINE) prefetch(s->first + i),
      prefetch(s->second + i);
  s->first += s->step, s->second += s->step;
}

/* Each tile of rows passes over B, and fetches its share. */
INLINE streams streams_of(const omep_thin_gemm *g) {
  if (!g->prefetch[0]) return (streams){g->a, g->a, 0};
  return (streams){g->prefetch[0], g->prefetch[1],
                   ceil_div(TILE_BYTES / 2, ceil_div(g->m, THIN_ROWS))};
}

/* Sums rows of B, with `n` lanes in each vector. */
INLINE void sum_tile(const omep_thin_gemm *g, streams *coming, int64_t row, int64_t column,
                     int rows, int vectors, int n) {
  float *c = g->c + row * g->ldc + column;
  vf32 sums[THIN_ROWS][WIDTH];
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < vectors; v++) {
      sums[r][v] = g->accumulate ? load_f32(c + r * g->ldc + v * LANES, LANES) : 0.f;
    }
  }
  const float *a = g->a + row * g->lda;
  const CACHE_TYPE *b = (const CACHE_TYPE *)g->b + column;
  const int64_t lda = g->lda, ldb = g->ldb;
  streams s = {coming->first, coming->second, coming->step * vectors / WIDTH};
  if (!g->prefetch[0]) {
    s.first = (const void *)b + g->prefetch_distance;
    s.second = s.first + TILE_BYTES / 2, s.step = ldb * sizeof *b;
  }
  ROLLED for (const float *end = a + g->k; a != end; a++, b += ldb) {
    advance(&s);
    vf32 weights[THIN_ROWS];
    UNROLL for (int r = 0; r < rows; r++) weights[r] = a[r * lda];
    UNROLL for (int v = 0; v < vectors; v++) {
      const vf32 x = LOAD(b + v * LANES, n);
      UNROLL for (int r = 0; r < rows; r++) {
        sums[r][v] += weights[r] * x;
        PIN(sums[r][v]);
      }
    }
  }
  coming->first = s.first, coming->second = s.second;
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < vectors; v++)
        store_f32(c + r * g->ldc + v * LANES, LANES, sums[r][v]);
  }
}

INLINE void sum_rows(const omep_thin_gemm *g, streams *coming, int64_t row, int rows) {
  int64_t column = 0;
  ROLLED for (; column + WIDTH * LANES <= g->n; column += WIDTH * LANES) {
    sum_tile(g, coming, row, column, rows, WIDTH, LANES);
  }
  if (column + 2 * LANES <= g->n)
    sum_tile(g, coming, row, column, rows, 2, LANES), column += 2 * LANES;
  ROLLED for (; column < g->n; column += LANES) {
    sum_tile(g, coming, row, column, rows, 1, min_size(g->n - column, LANES));
  }
}

static void multiply(const omep_thin_gemm *g) {
  streams coming = streams_of(g);
  FOR_ROW_TILES(g, sum_rows(g, &coming, row, rows))
}

/* Adds lanes that are `distance` apart: a's in the lower of each two, and b's in the upper. */
INLINE vf32 add_pairs(vf32 a, vf32 b, int distance) {
  const vbool is_upper = (lane_numbers() & distance) != 0;
  const vf32 others = is_upper ? a : b;
  vf32 turned;
  UNROLL for (int lane = 0; lane < LANES; lane++) turned[lane] = others[lane ^ distance];
  return (is_upper ? b : a) + turned;
}

/* The first WIDTH lanes hold the sum of one vector each. */
INLINE vf32 add_lanes(const vf32 *x) {
  vf32 sums = add_pairs(add_pairs(x[0], x[1], 1), add_pairs(x[2], x[3], 1), 2);
  UNROLL for (int distance = WIDTH; distance < LANES; distance *= 2) {
    sums = add_pairs(sums, sums, distance);
  }
  return sums;
}

/* Dot products with each row of B. The last row stands in for those beyond the end. */
INLINE void dot_rows(const omep_thin_gemm *arguments, streams *coming, int64_t row, int rows) {
  const omep_thin_gemm g = *arguments;
  const float *a = g.a + row * g.lda;
  ROLLED for (int64_t column = 0; column < g.n; column += WIDTH) {
    const CACHE_TYPE *b[WIDTH];
    UNROLL for (int j = 0; j < WIDTH; j++) {
      b[j] = (const CACHE_TYPE *)g.b + min_size(column + j, g.n - 1) * g.ldb;
    }
    ROLLED for (int64_t i = 0; !g.prefetch[0] && row == 0 && i < g.k; i += LINE / sizeof *b[0]) {
      UNROLL for (int j = 0; j < WIDTH; j++)
          prefetch((const void *)(b[j] + i) + g.prefetch_distance);
    }
    vf32 sums[THIN_ROWS][WIDTH] = {0};
    ROLLED FOR_VECTORS(i, 0, g.k, {
      advance(coming);
      vf32 left[THIN_ROWS];
      UNROLL for (int r = 0; r < rows; r++) left[r] = load_f32(a + r * g.lda + i, LANES);
      UNROLL for (int j = 0; j < WIDTH; j++) {
        const vf32 x = LOAD(b[j] + i, n);
        UNROLL for (int r = 0; r < rows; r++) {
          sums[r][j] += left[r] * x;
          PIN(sums[r][j]);
        }
      }
    }) UNROLL for (int r = 0; r < rows; r++) {
      float *c = g.c + (row + r) * g.ldc + column;
      vf32 total = add_lanes(sums[r]);
      if (g.accumulate) total += load_f32(c, WIDTH);
      __builtin_memcpy(c, &total, WIDTH * sizeof *c);
    }
  }
}

static void multiply_transposed(const omep_thin_gemm *g) {
  streams coming = streams_of(g);
  FOR_ROW_TILES(g, dot_rows(g, &coming, row, rows))
}

static void widen(float *to, const void *from, int64_t count) {
  FOR_VECTORS(i, 0, count, store_f32(to + i, n, LOAD((const CACHE_TYPE *)from + i, n));)
}

int ENTRY(omep_runtime *rt, const omep_attention_args *args) {
  const omep_cache_type type = {sizeof(CACHE_TYPE), multiply, multiply_transposed, widen};
  return omep_attend(rt, args, &type);
}
