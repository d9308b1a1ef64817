/* Products whose B arrives at run time, so that packing it has to pay for itself. */
#include "gemm/gemm.h"
#include "gemm/pack.h"
#include "misc/transpose.h"

/* What a task may put on its stack. */
#define STACK_FLOATS (32 * 1024)
#define STACK_DEPTH 256
#define LINE_FLOATS 16
/* With more rows than this, packing B is cheap beside the product. */
#define MOST_ROWS_TO_SWAP 256
#define SWAPPED_COLUMNS (TILE_ROWS * LANES >= 96 ? 64 : 48)
#define FEW_ROWS 4
#define DOTS_AT_ONCE 4
#define STREAMED_ROWS 8

/* Has the first few strips fetch the next block of a row-major B, one cache line of each row
 * for each panel. */
static void aim_ahead(omep_strip *strip, const omep_gemm_args *g, const float *next, int64_t number) {
  const int64_t line = number / STEPS_PER_PREFETCH * LINE_FLOATS;
  const int64_t row = number % STEPS_PER_PREFETCH * (strip->depth / STEPS_PER_PREFETCH);
  const bool fetches = g->b_column == 1 && line < PANEL;
  strip->ahead = (const char *)(fetches ? next + row * g->b_row + line : strip->b);
  strip->ahead_step = fetches ? g->b_row * sizeof(float) : 0;
  strip->ahead_panel = fetches ? PANEL * sizeof(float) : 0;
}

/* Packs each block of B just before it is used. */
static void multiply_packing(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  float packed[STACK_FLOATS] ALIGNED;
  int64_t k = 0;
  do {
    const int64_t depth = min_size(plan->block_depth, g->depth - k);
    const float *b = block.b + k * g->b_row;
    omep_pack_block(packed, b, g->b_row, g->b_column, depth, block.columns);
    omep_strip strip = {
        .a = block.a + k, .a_row = g->a_row,
        .b = packed, .b_panel = depth * PANEL,
        .c = block.c, .c_row = g->c_row,
        .depth = depth, .accumulate = k > 0,
    };
    k += depth;
    const float *next = k < g->depth ? b + depth * g->b_row : block.b + block.columns * g->b_column;
    for (int64_t row = 0, rows, number = 0; row < block.rows; row += rows, number++) {
      rows = strip_rows(block.rows - row);
      aim_ahead(&strip, g, next, number);
      omep_strip_packed(&strip, rows, block.columns);
      if (k == g->depth) {
        omep_finish(&g->epilogue, strip.c, g->c_row, block.row + row, rows, block.column,
                    block.columns);
      }
      strip.a += rows * g->a_row;
      strip.c += rows * g->c_row;
    }
  } while (k < g->depth);
}

/* B is stored transposed, so it can serve unpacked as the left side of the transposed product. */
static void multiply_swapped(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  const int64_t panels = ceil_div(g->rows, PANEL), width = panels * PANEL;
  float transposed[SWAPPED_COLUMNS * (MOST_ROWS_TO_SWAP + PANEL)] ALIGNED;
  const omep_gemm_block turned = {
      .rows = block.columns, .columns = round_up(g->rows, LANES), .c = transposed};
  /* Each panel of each pass fetches its share of the next unit's part of B. */
  const int64_t bytes = block.columns * g->depth * sizeof(float);
  const int64_t share = ceil_div(bytes, ceil_div(g->depth, plan->block_depth) * panels);
  const char *ahead = (const char *)(block.b + block.columns * g->b_column);
  for (int64_t k = 0; k < g->depth; k += plan->block_depth, ahead += panels * share) {
    const omep_strip strip = {
        .a = block.b + k, .a_row = g->b_column,
        .b = plan->packed_a + k * PANEL, .b_panel = g->depth * PANEL,
        .c = transposed, .c_row = width,
        .depth = min_size(plan->block_depth, g->depth - k), .accumulate = k > 0,
        .ahead = ahead, .ahead_panel = share,
    };
    omep_gemm_strips(omep_strip_packed, strip, &turned, share, 0);
  }
  omep_transpose_block(block.c, g->c_row, transposed, width, block.columns, g->rows);
  omep_finish(&g->epilogue, block.c, g->c_row, block.row, g->rows, block.column, block.columns);
}

/* Dot products of one vector with `count` others, which are `step` apart. */
static void dots(float *to, int64_t to_step, const float *one, const float *others, int64_t step,
                 int64_t count, int64_t depth) {
  const float *other[DOTS_AT_ONCE];
  vf32 sums[DOTS_AT_ONCE] = {0};
  UNROLL for (int i = 0; i < DOTS_AT_ONCE; i++) other[i] = others + min_size(i, count - 1) * step;
  FOR_VECTORS(k, 0, depth, {
    const vf32 shared = load_f32(one + k, n);
    UNROLL for (int i = 0; i < DOTS_AT_ONCE; i++) {
      /* Rows are too short for the hardware to get ahead of. */
      __builtin_prefetch(other[i] + DOTS_AT_ONCE * step + k, 0, 2);
      sums[i] += shared * load_f32(other[i] + k, n);
    }
  })
  UNROLL for (int i = 0; i < DOTS_AT_ONCE; i++) {
    if (i < count) to[i * to_step] = ACROSS_LANES(add_f32, sums[i])[0];
  }
}

/* Both sides run along the depth, and one of them is very narrow. */
static void multiply_by_dots(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  const bool is_wide = block.columns >= block.rows;
  const int64_t many = is_wide ? block.columns : block.rows;
  for (int64_t first = 0; first < many; first += DOTS_AT_ONCE) {
    for (int64_t i = 0; i < (is_wide ? block.rows : block.columns); i++) {
      const int64_t row = is_wide ? i : first, column = is_wide ? first : i;
      const float *a = block.a + row * g->a_row, *b = block.b + column * g->b_column;
      float *c = block.c + row * g->c_row + column;
      if (is_wide) dots(c, 1, a, b, g->b_column, many - first, g->depth);
      else dots(c, g->c_row, b, a, g->a_row, many - first, g->depth);
    }
  }
  omep_finish(&g->epilogue, block.c, g->c_row, block.row, block.rows, block.column, block.columns);
}

/* Adds `count` rows of B, each scaled by an element of A, to a row of C. */
INLINE void add_rows(float *c, const float *a, int64_t a_step, const float *b, int64_t b_row,
                     int count, int64_t columns) {
  vf32 scales[STREAMED_ROWS];
  UNROLL for (int k = 0; k < count; k++) scales[k] = a[k * a_step];
  FOR_VECTORS(i, 0, columns, {
    vf32 sum = load_f32(c + i, n);
    UNROLL for (int k = 0; k < count; k++) sum += scales[k] * load_f32(b + k * b_row + i, n);
    store_f32(c + i, n, sum);
  })
}

/* A few rows use each element of B too seldom to pack it, so they read it in place. */
static void multiply_in_place(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  for (int64_t row = 0; row < block.rows; row++) {
    __builtin_memset(block.c + row * g->c_row, 0, block.columns * sizeof(float));
  }
  /* Each stream goes on from one row to the next, which the CPU foresees even if rows are short. An
   * odd distance keeps the streams in different sets of the cache. */
  const int64_t apart = g->depth < STREAMED_ROWS ? 0 : (g->depth / STREAMED_ROWS - 1) | 1;
  for (int64_t k = 0; k < g->depth; k = k + 1 == apart ? apart * STREAMED_ROWS : k + 1) {
    for (int64_t row = 0; row < block.rows; row++) {
      float *c = block.c + row * g->c_row;
      const float *a = block.a + row * g->a_row + k, *b = block.b + k * g->b_row;
      if (k < apart) add_rows(c, a, apart, b, apart * g->b_row, STREAMED_ROWS, block.columns);
      else add_rows(c, a, 0, b, 0, 1, block.columns);
    }
  }
  omep_finish(&g->epilogue, block.c, g->c_row, block.row, block.rows, block.column, block.columns);
}

static int run_swapped(omep_runtime *rt, const omep_gemm_args *g) {
  const int64_t width = round_up(g->rows, PANEL);
  float *packed = omep_scratch(rt, sizeof(float), 2, (int64_t[]){width, g->depth});
  if (!packed) return OMEP_NO_MEMORY;
  omep_pack(rt, &(omep_pack_args){packed, g->a, 1, g->a_row, g->depth, g->rows});
  const omep_gemm_plan plan = {
      g, g->rows, SWAPPED_COLUMNS,
      even_part(g->depth, min_size(GEMM_BLOCK_DEPTH, GEMM_BLOCK_FLOATS / width), 16),
      .packed_a = packed,
  };
  omep_gemm_in_blocks(rt, plan, SWAPPED_COLUMNS, multiply_swapped);
  rt->release(rt, packed);
  return OMEP_OK;
}

int omep_gemm_unpacked(omep_runtime *rt, const omep_gemm_args *g) {
  const bool is_transposed = g->b_row == 1 && g->depth > 0;
  if (is_transposed && min_size(g->rows, g->columns) <= FEW_ROWS) {
    omep_gemm_in_blocks(rt, (omep_gemm_plan){g, 256, 256}, LANES, multiply_by_dots);
  } else if (is_transposed && g->batches == 1 && g->rows <= MOST_ROWS_TO_SWAP &&
             g->rows < g->columns) {
    return run_swapped(rt, g);
  } else if (g->b_column == 1 && g->rows <= FEW_ROWS) {
    /* Short pieces of rows come slowly from memory, so a thread gets one piece. */
    const int64_t piece = min_size(round_up(ceil_div(g->columns, rt->threads), 2 * PANEL), 4096);
    omep_gemm_in_blocks(rt, (omep_gemm_plan){g, FEW_ROWS, 4096}, max_size(piece, 8 * PANEL) / 2,
                        multiply_in_place);
  } else {
    const int64_t depth = even_part(g->depth, STACK_DEPTH, 16);
    omep_gemm_in_blocks(rt, (omep_gemm_plan){g, 1024, STACK_FLOATS / depth, depth}, PANEL,
                        multiply_packing);
  }
  return OMEP_OK;
}
