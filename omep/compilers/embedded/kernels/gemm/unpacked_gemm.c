/* GEMMs whose B arrives at run time, so that packing it has to pay for itself. */
#include "gemm/f32_gemm.h"
#include "gemm/pack.h"
#include "misc/transpose.h"

/* What a task may put on its stack. */
#define STACK_FLOATS (32 * 1024)
#define STACK_DEPTH 256
#define LINE_FLOATS 16
/* With more rows than this, packing B is cheap beside the multiplications. */
#define MOST_ROWS_TO_SWAP 256
#define SWAPPED_COLUMNS (TILE_ROWS * LANES >= 96 ? 64 : 48)
#define FEW_ROWS 4
#define DOTS_AT_ONCE 4
#define STREAMED_ROWS 8

/* Has the first few tiles fetch the next block of a row-major B, one cache line of each row for
 * each panel. */
static void aim_prefetch(omep_operands *operands, const omep_gemm_args *g, const void *next,
                         int64_t number) {
  const int64_t line = number / STEPS_PER_PREFETCH * LINE_FLOATS;
  const int64_t row = number % STEPS_PER_PREFETCH * (operands->k / STEPS_PER_PREFETCH);
  const bool fetches = g->b_stride_n == WORD && line < PANEL;
  operands->prefetch = fetches ? next + row * g->b_stride_k + line * WORD : operands->b;
  operands->prefetch_step = fetches ? g->b_stride_k : 0;
  operands->prefetch_panel = fetches ? PANEL * WORD : 0;
}

/* Packs each block of B just before it is used. */
static void multiply_packing(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  float packed[STACK_FLOATS] ALIGNED;
  int64_t k = 0;
  do {
    const int64_t steps = min_size(plan->block_k, g->k - k);
    const void *b = block.b + k * g->b_stride_k;
    omep_pack_block(packed, b, g->b_stride_k / WORD, g->b_stride_n / WORD, steps, block.columns);
    omep_operands operands = {
        .a = block.a + k * WORD, .lda = g->lda,
        .b = packed, .b_panel = steps * PANEL * WORD,
        .c = block.c, .ldc = g->ldc,
        .k = steps, .accumulate = k > 0,
    };
    k += steps;
    const void *next =
        k < g->k ? b + steps * g->b_stride_k : block.b + block.columns * g->b_stride_n;
    for (int64_t row = 0, rows, number = 0; row < block.rows; row += rows, number++) {
      rows = next_tile_rows(block.rows - row);
      aim_prefetch(&operands, g, next, number);
      omep_f32_microkernel(&operands, rows, block.columns);
      if (k == g->k) {
        omep_finish(&g->epilogue, operands.c, g->ldc / WORD, block.row + row, rows, block.column,
                    block.columns);
      }
      operands.a += rows * g->lda;
      operands.c += rows * g->ldc;
    }
  } while (k < g->k);
}

INLINE void finish_block(const omep_gemm_args *g, const omep_gemm_block *block) {
  omep_finish(&g->epilogue, block->c, g->ldc / WORD, block->row, block->rows, block->column,
              block->columns);
}

/* B is stored transposed, so it can serve unpacked as the left side of the transposed GEMM. */
static void multiply_swapped(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  const int64_t panels = ceil_div(g->m, PANEL), width = panels * PANEL;
  float transposed[SWAPPED_COLUMNS * (MOST_ROWS_TO_SWAP + PANEL)] ALIGNED;
  const omep_gemm_block turned = {
      .rows = block.columns, .columns = round_up(g->m, LANES), .c = transposed};
  /* Each panel of each pass fetches its share of the next unit's part of B. */
  const int64_t bytes = block.columns * g->k * WORD;
  const int64_t share = ceil_div(bytes, ceil_div(g->k, plan->block_k) * panels);
  const void *prefetch = block.b + block.columns * g->b_stride_n;
  for (int64_t k = 0; k < g->k; k += plan->block_k, prefetch += panels * share) {
    const omep_operands operands = {
        .a = block.b + k * WORD, .lda = g->b_stride_n,
        .b = plan->packed_a + k * PANEL * WORD, .b_panel = g->k * PANEL * WORD,
        .c = transposed, .ldc = width * WORD,
        .k = min_size(plan->block_k, g->k - k), .accumulate = k > 0,
        .prefetch = prefetch, .prefetch_panel = share,
    };
    omep_gemm_rows(WORD_FORMAT(omep_f32_microkernel), operands, &turned, share, 0);
  }
  omep_transpose_block(block.c, g->ldc / WORD, transposed, width, block.columns, g->m);
  finish_block(g, &block);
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
      const float *a = block.a + row * g->lda, *b = block.b + column * g->b_stride_n;
      float *c = block.c + row * g->ldc + column * WORD;
      if (is_wide) dots(c, 1, a, b, g->b_stride_n / WORD, many - first, g->k);
      else dots(c, g->ldc / WORD, b, a, g->lda / WORD, many - first, g->k);
    }
  }
  finish_block(g, &block);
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
    __builtin_memset(block.c + row * g->ldc, 0, block.columns * sizeof(float));
  }
  /* Each stream goes on from one row to the next, which the CPU foresees even if rows are short. An
   * odd distance keeps the streams in different sets of the cache. */
  const int64_t apart = g->k < STREAMED_ROWS ? 0 : (g->k / STREAMED_ROWS - 1) | 1;
  for (int64_t k = 0; k < g->k; k = k + 1 == apart ? apart * STREAMED_ROWS : k + 1) {
    for (int64_t row = 0; row < block.rows; row++) {
      float *c = block.c + row * g->ldc;
      const float *a = block.a + row * g->lda + k * WORD, *b = block.b + k * g->b_stride_k;
      if (k < apart) add_rows(c, a, apart, b, apart * g->b_stride_k / WORD, STREAMED_ROWS, block.columns);
      else add_rows(c, a, 0, b, 0, 1, block.columns);
    }
  }
  finish_block(g, &block);
}

static int run_swapped(omep_runtime *rt, const omep_gemm_args *g) {
  const int64_t width = round_up(g->m, PANEL);
  float *packed = omep_scratch(rt, sizeof(float), 2, (int64_t[]){width, g->k});
  if (!packed) return OMEP_NO_MEMORY;
  omep_pack(rt, &(omep_pack_args){packed, g->a, 1, g->lda / WORD, g->k, g->m});
  const int64_t most = min_size(GEMM_BLOCK_DEPTH, GEMM_BLOCK_BYTES / WORD / width);
  const omep_gemm_plan plan = {
      g, .block_rows = g->m, SWAPPED_COLUMNS, even_part(g->k, most, 16), .packed_a = packed};
  omep_gemm_in_blocks(rt, plan, SWAPPED_COLUMNS, multiply_swapped);
  rt->release(rt, packed);
  return OMEP_OK;
}

int omep_unpacked_gemm(omep_runtime *rt, const omep_gemm_args *g) {
  if (g->batches == 0 || g->m == 0 || g->n == 0) return OMEP_OK;
  ASSERT(g->c && (g->b_stride_k == WORD || g->b_stride_n == WORD));
  const bool is_transposed = g->b_stride_k == WORD && g->k > 0;
  if (is_transposed && min_size(g->m, g->n) <= FEW_ROWS) {
    omep_gemm_in_blocks(rt, (omep_gemm_plan){g, .block_rows = 256, 256}, LANES, multiply_by_dots);
  } else if (is_transposed && g->batches == 1 && g->m <= MOST_ROWS_TO_SWAP && g->m < g->n) {
    return run_swapped(rt, g);
  } else if (g->b_stride_n == WORD && g->m <= FEW_ROWS) {
    /* Short pieces of rows come slowly from memory, so a thread gets one piece. */
    const int64_t piece = min_size(round_up(ceil_div(g->n, rt->threads), 2 * PANEL), 4096);
    const omep_gemm_plan plan = {g, .block_rows = FEW_ROWS, 4096};
    omep_gemm_in_blocks(rt, plan, max_size(piece, 8 * PANEL) / 2, multiply_in_place);
  } else {
    const int64_t steps = even_part(g->k, STACK_DEPTH, 16);
    const omep_gemm_plan plan = {g, .block_rows = 1024, STACK_FLOATS / steps, steps};
    omep_gemm_in_blocks(rt, plan, PANEL, multiply_packing);
  }
  return OMEP_OK;
}
