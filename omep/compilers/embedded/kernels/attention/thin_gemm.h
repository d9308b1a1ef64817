/* Defines the attention kernel ENTRY, for keys and values of CACHE_TYPE. */
#include "attention/heads.h"
#include "simd/halves.h"
#include "simd/lane_sums.h"

#define JOIN(a, b) a##b
#define LOAD_OF(type) JOIN(load_, type)
#define LOAD LOAD_OF(CACHE_TYPE)

/* B is read in this many streams of rows, which lie far apart. Memory delivers several streams
 * faster than one, and the CPU prefetches them better than instructions can. */
#define STREAMS DOTS_AT_ONCE
/* A tile has as many rows of A as the registers hold. */
#define THIN_ROWS (OMEP_TILE_ROWS > 6 ? 6 : 3)

/* Runs the statement for each tile, with `row` as its first row and `rows` as a constant. */
#define FOR_ROW_TILES(g, last_rows, ...)                                                     \
  {                                                                                          \
    int64_t row = 0;                                                                         \
    ROLLED for (const int rows = THIN_ROWS; row + last_rows < g.m; row += rows) __VA_ARGS__; \
    const int rows = last_rows;                                                              \
    __VA_ARGS__;                                                                             \
  }

/* Calls the function with the height of the last tile as a constant. */
#define WITH_LAST_ROWS(function, g)                             \
  UNROLL for (int rows = 1; rows <= THIN_ROWS; rows++) {        \
    if (rows == (g->m - 1) % THIN_ROWS + 1) function(*g, rows); \
  }

/* Adds to a tile of C one row of B from each stream. */
INLINE void sum_tile(const omep_thin_gemm *g, int64_t row, int rows, int64_t first, int64_t apart,
                     int streams) {
  const float *a = g->a + row * g->lda + first;
  const CACHE_TYPE *b = (const CACHE_TYPE *)g->b + first * g->ldb;
  float *c = g->c + row * g->ldc;
  vf32 weights[THIN_ROWS][STREAMS];
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int j = 0; j < streams; j++) weights[r][j] = a[r * g->lda + j * apart];
  }
  ROLLED FOR_VECTORS(i, 0, g->n, {
    vf32 sums[THIN_ROWS];
    /* A single row reads C last, so that its products need not wait for the store before. */
    UNROLL for (int r = 0; r < rows; r++) {
      sums[r] = rows == 1 ? -0.f : load_f32(c + r * g->ldc + i, LANES);
    }
    UNROLL for (int j = 0; j < streams; j++) {
      const vf32 x = LOAD(b + j * apart * g->ldb + i, n);
      UNROLL for (int r = 0; r < rows; r++) {
        sums[r] += weights[r][j] * x;
        PIN(sums[r]);
      }
    }
    if (rows == 1) sums[0] += load_f32(c + i, LANES);
    UNROLL for (int r = 0; r < rows; r++) store_f32(c + r * g->ldc + i, LANES, sums[r]);
  })
}

INLINE void sum_rows(const omep_thin_gemm g, int last_rows) {
  const int64_t apart = g.k / STREAMS;
  ROLLED for (int64_t first = 0; first < apart; first++) {
    FOR_ROW_TILES(g, last_rows, sum_tile(&g, row, rows, first, apart, STREAMS))
  }
}

static void multiply(const omep_thin_gemm *g) {
  for (int64_t row = 0; row < g->m; row++) {
    if (!g->accumulate)
      __builtin_memset(g->c + row * g->ldc, 0, round_up(g->n, LANES) * sizeof *g->c);
    ROLLED for (int64_t k = g->k - g->k % STREAMS; k < g->k; k++) sum_tile(g, row, 1, k, 0, 1);
  }
  WITH_LAST_ROWS(sum_rows, g)
}

/* Dot products of a tile of A with one row of B from each stream. */
INLINE void dot_tile(const omep_thin_gemm *g, int64_t row, int rows, int64_t first, int64_t apart,
                     int streams) {
  const float *a = g->a + row * g->lda;
  const CACHE_TYPE *b = (const CACHE_TYPE *)g->b + first * g->ldb;
  vf32 sums[THIN_ROWS][STREAMS] = {0};
  ROLLED FOR_VECTORS(i, 0, g->k, {
    vf32 left[THIN_ROWS];
    UNROLL for (int r = 0; r < rows; r++) left[r] = load_f32(a + r * g->lda + i, LANES);
    UNROLL for (int j = 0; j < streams; j++) {
      const vf32 x = LOAD(b + j * apart * g->ldb + i, n);
      UNROLL for (int r = 0; r < rows; r++) {
        sums[r][j] += left[r] * x;
        PIN(sums[r][j]);
      }
    }
  });
  UNROLL for (int r = 0; r < rows; r++) {
    float *c = g->c + (row + r) * g->ldc + first;
    const vf32 totals = add_lanes(sums[r]);
    UNROLL for (int j = 0; j < streams; j++) {
      c[j * apart] = g->accumulate ? c[j * apart] + totals[j] : totals[j];
    }
  }
}

INLINE void dot_rows(const omep_thin_gemm g, int last_rows) {
  const int64_t apart = g.n / STREAMS;
  ROLLED for (int64_t first = 0; first < apart; first++) {
    FOR_ROW_TILES(g, last_rows, dot_tile(&g, row, rows, first, apart, STREAMS))
  }
}

static void multiply_transposed(const omep_thin_gemm *g) {
  WITH_LAST_ROWS(dot_rows, g)
  for (int64_t row = 0; row < g->m; row++) {
    ROLLED for (int64_t j = g->n - g->n % STREAMS; j < g->n; j++) dot_tile(g, row, 1, j, 0, 1);
  }
}

static void widen(float *to, const void *from, int64_t count) {
  FOR_VECTORS(i, 0, count, store_f32(to + i, n, LOAD((const CACHE_TYPE *)from + i, n));)
}

int ENTRY(omep_runtime *rt, const omep_attention_args *args) {
  const omep_cache_type type = {sizeof(CACHE_TYPE), multiply, multiply_transposed, widen};
  return omep_attend(rt, args, &type);
}
