/* GEMMs whose B arrives at run time, so that packing it has to pay for itself. It is a template,
 * built with B_TYPE defined as f32, f16 or bf16. */
#include "gemm/f32_gemm.h"
#include "gemm/narrow_gemm.h"
#include "gemm/pack.h"
#include "misc/transpose.h"
#include "simd/lane_sums.h"

#define LOAD_B LOAD_AS_F32(B_TYPE)
#define B_SIZE ((int64_t)sizeof(B_TYPE))
/* What a task may put on its stack. */
#define STACK_FLOATS (32 * 1024)
#define STACK_DEPTH 256
#define COPIED_FLOATS (STACK_DEPTH * NARROW_VECTORS * LANES)
#define LINE_FLOATS 16
/* With more rows than this, packing B is cheap beside the multiplications. */
#define MOST_ROWS_TO_SWAP 256
#define SWAPPED_COLUMNS (TILE_ROWS * LANES >= 96 ? 64 : 48)
#define FEW_ROWS 4
/* Beyond so many rows, a tile with one to a lane beats their dot products. */
#define MOST_DOTTED_ROWS (LANES < 16 ? 4 : 8)
/* Up to this K, a tile is over before the usual microkernel has got going. */
#define SHORT_K 32
#define DOTS_PREFETCH 512
#define STREAMED_ROWS 8

/* Has the first few tiles fetch the next block of a row-major B, one cache line of each row for
 * each panel. */
static void aim_prefetch(omep_operands *operands, const omep_gemm_args *g, const void *next,
                         int64_t number) {
  const int64_t line = number / STEPS_PER_PREFETCH * LINE_FLOATS;
  const int64_t row = number % STEPS_PER_PREFETCH * (operands->k / STEPS_PER_PREFETCH);
  const bool fetches = g->b_stride_n == B_SIZE && line < PANEL;
  operands->prefetch = fetches ? next + row * g->b_stride_k + line * B_SIZE : operands->b;
  operands->prefetch_step = fetches ? g->b_stride_k : 0;
  operands->prefetch_panel = fetches ? PANEL * B_SIZE : 0;
}

/* Makes a dense matrix of float32 from rows that are `stride` bytes apart. */
static void widen(float *to, const void *from, int64_t stride, int64_t rows, int64_t columns) {
  for (; rows > 0; rows--, from += stride, to += columns) {
    FOR_VECTORS(i, 0, columns, { store_f32(to + i, n, LOAD_B((const B_TYPE *)from + i, n)); })
  }
}

INLINE void pack_block(float *to, const omep_gemm_args *g, const void *b, int64_t steps,
                       int64_t columns) {
  if (B_SIZE == WORD)
    return omep_pack_block(to, b, g->b_stride_k / WORD, g->b_stride_n / WORD, steps, columns);
  float wide[STACK_DEPTH * PANEL] ALIGNED;
  for (int64_t left = 0; left < columns; left += PANEL) {
    const int64_t width = min_size(PANEL, columns - left);
    const bool has_rows = g->b_stride_n == B_SIZE;
    if (has_rows) widen(wide, b + left * B_SIZE, g->b_stride_k, steps, width);
    else widen(wide, b + left * g->b_stride_n, g->b_stride_n, width, steps);
    omep_pack_block(to + left * steps, wide, has_rows ? width : 1, has_rows ? 1 : steps, steps,
                    width);
  }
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
    pack_block(packed, g, b, steps, block.columns);
    omep_operands operands = {
        .a = block.a + k * WORD,
        .lda = g->lda,
        .b = packed,
        .b_panel = steps * PANEL * WORD,
        .c = block.c,
        .ldc = g->ldc,
        .k = steps,
        .accumulate = k > 0,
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

/* Copies a block of B to rows of `width` floats, which is whole vectors, with zeros at their ends.
 */
static void copy_block(float *to, int64_t width, const omep_gemm_args *g, const void *b,
                       int64_t steps, int64_t columns) {
  if (g->b_stride_n == B_SIZE) {
    for (; steps > 0; steps--, b += g->b_stride_k, to += width) {
      FOR_VECTORS(i, 0, columns, { store_f32(to + i, LANES, LOAD_B((const B_TYPE *)b + i, n)); })
    }
    return;
  }
  for (int64_t k = 0; k < steps && columns < width; k++)
    store_f32(to + (k + 1) * width - LANES, LANES, 0);
  if (B_SIZE == WORD)
    return omep_transpose_block(to, width, b, g->b_stride_n / WORD, columns, steps);
  float wide[COPIED_FLOATS] ALIGNED;
  widen(wide, b, g->b_stride_n, columns, steps);
  omep_transpose_block(to, width, wide, steps, columns, steps);
}

/* For tiles with little work: B is a few vectors wide, or has few rows. */
static void multiply_narrow(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  const int64_t width = round_up(block.columns, LANES);
  const int64_t strip = width <= NARROW_VECTORS * LANES ? width : PANEL;
  /* Rows that adjoin are read in place, but for the last ones, whose vectors would pass B's end. */
  const bool adjoin =
      B_SIZE == WORD && g->b_stride_n == WORD && g->b_stride_k == block.columns * WORD;
  const int64_t in_place =
      adjoin && g->k > SHORT_K ? g->k - ceil_div(width - block.columns, block.columns) : 0;
  float copy[COPIED_FLOATS] ALIGNED;
  omep_operands operands = {.lda = g->lda, .ldc = g->ldc};
  int64_t k = 0;
  do {
    const void *b = block.b + k * g->b_stride_k;
    operands.k = min_size(plan->block_k, (k < in_place ? in_place : g->k) - k);
    operands.b_panel = g->b_stride_k, operands.accumulate = k > 0;
    if (k >= in_place) {
      ASSERT(operands.k * width <= COPIED_FLOATS);
      copy_block(copy, width, g, b, operands.k, block.columns);
      b = copy, operands.b_panel = width * WORD;
    }
    for (int64_t row = 0; row < block.rows; row += NARROW_ROWS) {
      const int64_t rows = min_size(NARROW_ROWS, block.rows - row);
      void *c = block.c + row * g->ldc;
      operands.a = block.a + row * g->lda + k * WORD;
      for (int64_t left = 0; left < block.columns; left += strip) {
        operands.b = b + left * WORD, operands.c = c + left * WORD;
        omep_narrow_microkernel(&operands, rows, min_size(strip, block.columns - left));
      }
      if (k + operands.k < g->k) continue;
      omep_finish(&g->epilogue, c, g->ldc / WORD, block.row + row, rows, block.column,
                  block.columns);
    }
  } while ((k += operands.k) < g->k);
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
  /* Each panel of each pass fetches its share of the next unit's part of B. After the last unit's
   * there may be no pages, and those are slow to prefetch. */
  const int64_t bytes = block.columns * g->k * B_SIZE;
  const int64_t share = ceil_div(bytes, ceil_div(g->k, plan->block_k) * panels);
  const bool is_last = unit + 1 == g->batches * plan->row_blocks * plan->column_blocks;
  const void *prefetch = is_last ? block.b : block.b + block.columns * g->b_stride_n;
  for (int64_t k = 0; k < g->k; k += plan->block_k, prefetch += panels * share) {
    const int64_t steps = min_size(plan->block_k, g->k - k);
    float wide[B_SIZE == WORD ? 1 : STACK_FLOATS] ALIGNED;
    if (B_SIZE != WORD) widen(wide, block.b + k * B_SIZE, g->b_stride_n, block.columns, steps);
    const omep_operands operands = {
        .a = B_SIZE == WORD ? block.b + k * WORD : wide,
        .lda = B_SIZE == WORD ? g->b_stride_n : steps * WORD,
        .b = plan->packed_a + k * PANEL * WORD,
        .b_panel = g->k * PANEL * WORD,
        .c = transposed,
        .ldc = width * WORD,
        .k = steps,
        .accumulate = k > 0,
        .prefetch = prefetch,
        .prefetch_panel = share,
    };
    omep_gemm_rows(WORD_FORMAT(omep_f32_microkernel), operands, &turned, share, 0);
  }
  omep_transpose_block(block.c, g->ldc / WORD, transposed, width, block.columns, g->m);
  finish_block(g, &block);
}

/* Dot products of one vector with others, of which one side is from B. The others lie in streams,
 * which memory delivers faster than one: this call takes the first of each, and of streams past
 * `count` none. `stride` and `to_stride` are the bytes from one stream to the next. */
INLINE void dots(void *to, int64_t to_stride, const void *one, const void *others, int64_t stride,
                 int64_t count, int64_t length, bool others_are_b) {
  const void *other[DOTS_AT_ONCE];
  vf32 sums[DOTS_AT_ONCE][2] = {0};
  UNROLL for (int i = 0; i < DOTS_AT_ONCE; i++) other[i] = others + min_size(i, count - 1) * stride;
#define ADD_PRODUCTS(way, k, n)                                \
  UNROLL for (int i = 0; i < DOTS_AT_ONCE; i++) {              \
    const float *a = others_are_b ? one : other[i];            \
    const B_TYPE *b = others_are_b ? other[i] : one;           \
    sums[i][way] += load_f32(a + (k), n) * LOAD_B(b + (k), n); \
  }
  int64_t k = 0;
  ROLLED for (; k + 2 * LANES <= length; k += 2 * LANES) {
    UNROLL for (int i = 0; i < DOTS_AT_ONCE; i++) {
      __builtin_prefetch(other[i] + k * (others_are_b ? B_SIZE : WORD) + DOTS_PREFETCH);
    }
    ADD_PRODUCTS(0, k, LANES)
    ADD_PRODUCTS(1, k + LANES, LANES)
  }
  FOR_VECTORS(rest, k, length, {ADD_PRODUCTS(0, rest, n)})
  vf32 both_ways[DOTS_AT_ONCE];
  UNROLL for (int i = 0; i < DOTS_AT_ONCE; i++) both_ways[i] = sums[i][0] + sums[i][1];
  const vf32 totals = add_lanes(both_ways);
  UNROLL for (int i = 0; i < DOTS_AT_ONCE; i++) {
    if (i < count) *(float *)(to + i * to_stride) = totals[i];
  }
}

/* Both sides run along K, and one of them is very narrow. */
static void multiply_by_dots(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  const bool is_wide = block.columns >= block.rows;
  const int64_t many = is_wide ? block.columns : block.rows, apart = ceil_div(many, DOTS_AT_ONCE);
  for (int64_t first = 0; first < apart; first++) {
    const int64_t count =
        first + (DOTS_AT_ONCE - 1) * apart < many ? DOTS_AT_ONCE : ceil_div(many - first, apart);
    for (int64_t i = 0; i < (is_wide ? block.rows : block.columns); i++) {
      const int64_t row = is_wide ? i : first, column = is_wide ? first : i;
      const void *a = block.a + row * g->lda, *b = block.b + column * g->b_stride_n;
      void *c = block.c + row * g->ldc + column * WORD;
      if (is_wide) dots(c, apart * WORD, a, b, apart * g->b_stride_n, count, g->k, true);
      else dots(c, apart * g->ldc, b, a, apart * g->lda, count, g->k, false);
    }
  }
  finish_block(g, &block);
}

/* A row of C gets the sum of `count` rows of B, each scaled by an element of A. */
INLINE void sum_rows(float *c, const float *a, int64_t a_step, const B_TYPE *b, int64_t b_row,
                     int64_t columns, bool accumulate, int count) {
  vf32 scales[STREAMED_ROWS];
  UNROLL for (int k = 0; k < count; k++) scales[k] = a[k * a_step];
  FOR_VECTORS(i, 0, columns, {
    vf32 sum = accumulate ? load_f32(c + i, n) : 0;
    UNROLL for (int k = 0; k < count; k++) sum += scales[k] * LOAD_B(b + k * b_row + i, n);
    store_f32(c + i, n, sum);
  })
}

static __attribute__((noinline)) void sum_any_rows(float *c, const float *a, int64_t a_step,
                                                   const B_TYPE *b, int64_t b_row, int64_t columns,
                                                   bool accumulate, int64_t count) {
#define WITH_COUNT(constant) \
  if (count == constant) return sum_rows(c, a, a_step, b, b_row, columns, accumulate, constant);
  WITH_COUNT(8)
  WITH_COUNT(7)
  WITH_COUNT(6)
  WITH_COUNT(5)
  WITH_COUNT(4)
  WITH_COUNT(3)
  WITH_COUNT(2) WITH_COUNT(1) sum_rows(c, a, a_step, b, b_row, columns, accumulate, 0);
}

/* A few rows use each element of B too seldom to pack it, so they read it in place. */
static void multiply_in_place(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  /* Each stream goes on from one row to the next, which the CPU foresees even if rows are short. An
   * odd distance keeps the streams in different sets of the cache. */
  const int64_t apart = g->k < STREAMED_ROWS ? 0 : (g->k / STREAMED_ROWS - 1) | 1;
  int64_t k = 0;
  do {
    const int64_t step = k < apart ? apart : 1,
                  count = k < apart ? STREAMED_ROWS : min_size(STREAMED_ROWS, g->k - k);
    for (int64_t row = 0; row < block.rows; row++) {
      sum_any_rows(block.c + row * g->ldc, block.a + row * g->lda + k * WORD, step,
                   block.b + k * g->b_stride_k, step * g->b_stride_k / B_SIZE, block.columns, k > 0,
                   count);
    }
    k = k >= apart ? k + count : k + 1 < apart ? k + 1 : apart * STREAMED_ROWS;
  } while (k < g->k);
  finish_block(g, &block);
}

/* With so short a K, writing C is most of the work, and that goes fastest row by row. */
static void multiply_shallow(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  const int64_t width = round_up(block.columns, LANES);
  float copy[COPIED_FLOATS] ALIGNED;
  ASSERT(B_SIZE == WORD && g->k * width <= COPIED_FLOATS);
  copy_block(copy, width, g, block.b, g->k, block.columns);
  for (int64_t row = 0; row < block.rows; row++) {
    float *c = block.c + row * g->ldc;
    /* Where C has no gaps, the next row overwrites what a whole vector leaves past this one's end.
     */
    const bool may_overrun = g->ldc == block.columns * WORD && row + 1 < block.rows;
    sum_any_rows(c, block.a + row * g->lda, 1, (const B_TYPE *)copy, width,
                 may_overrun ? width : block.columns, false, g->k);
    omep_finish(&g->epilogue, c, g->ldc / WORD, block.row + row, 1, block.column, block.columns);
  }
}

static int run_swapped(omep_runtime *rt, const omep_gemm_args *g) {
  const int64_t width = round_up(g->m, PANEL);
  float *packed = omep_scratch(rt, sizeof(float), 2, (int64_t[]){width, g->k});
  if (!packed) return OMEP_NO_MEMORY;
  omep_pack(rt, &(omep_pack_args){packed, g->a, 1, g->lda / WORD, g->k, g->m});
  int64_t most = min_size(GEMM_BLOCK_DEPTH, GEMM_BLOCK_BYTES / WORD / width);
  if (B_SIZE != WORD) most = min_size(most, STACK_FLOATS / SWAPPED_COLUMNS);
  const omep_gemm_plan plan = {g, .block_rows = g->m, SWAPPED_COLUMNS, even_part(g->k, most, 16),
                               .packed_a = packed};
  omep_gemm_in_blocks(rt, plan, SWAPPED_COLUMNS, multiply_swapped);
  rt->release(rt, packed);
  return OMEP_OK;
}

/* Whether each matrix of a batch lies so many bytes after the one before. */
INLINE bool has_stride(const omep_batch *batch, int64_t stride) {
  for (int64_t axis = batch->rank - 1; axis >= 0; stride *= batch->sizes[axis--]) {
    if (batch->sizes[axis] > 1 && batch->strides[axis] != stride) return false;
  }
  return true;
}

int FUNCTION(omep_runtime *rt, const omep_gemm_args *args) {
  omep_gemm_args folded = *args, *g = &folded;
  if (g->batches == 0 || g->m == 0 || g->n == 0) return OMEP_OK;
  /* Where one B turns out to serve the whole batch, the batch is just more rows. */
  if (g->m == 1 && g->batches > 1)
    g->lda = batch_offset(&g->a_batch, 1), g->ldc = batch_offset(&g->c_batch, 1);
  if (has_stride(&g->b_batch, 0) && has_stride(&g->a_batch, g->m * g->lda) &&
      has_stride(&g->c_batch, g->m * g->ldc)) {
    g->m *= g->batches, g->batches = 1;
  }
  ASSERT(g->c && (g->b_stride_k == B_SIZE || g->b_stride_n == B_SIZE));
  const bool is_transposed = g->b_stride_k == B_SIZE && g->k > 1;
  const int64_t few = min_size(g->m, g->n);
  const bool is_narrow = g->n <= NARROW_VECTORS * LANES;
  if (is_transposed && few <= MOST_DOTTED_ROWS && g->k >= few * LANES + LANES) {
    omep_gemm_in_blocks(rt, (omep_gemm_plan){g, .block_rows = 256, 256}, LANES, multiply_by_dots);
  } else if (is_transposed && g->k > max_size(g->m, SHORT_K) && g->batches == 1 &&
             g->m <= MOST_ROWS_TO_SWAP && g->m < g->n) {
    return run_swapped(rt, g);
  } else if (g->b_stride_n == B_SIZE && g->m <= FEW_ROWS && !is_narrow) {
    /* Short pieces of rows come slowly from memory, so a thread gets one piece. */
    const int64_t piece = min_size(round_up(ceil_div(g->n, rt->threads), 2 * PANEL), 4096);
    const omep_gemm_plan plan = {g, .block_rows = FEW_ROWS, 4096};
    omep_gemm_in_blocks(rt, plan, max_size(piece, 8 * PANEL) / 2, multiply_in_place);
  } else if (is_narrow || (g->k <= SHORT_K && g->n <= 4 * PANEL)) {
    const omep_gemm_plan plan = {g, .block_rows = 1024, g->n, even_part(g->k, STACK_DEPTH, 1)};
    omep_gemm_in_blocks(rt, plan, 2 * PANEL, multiply_narrow);
  } else if (B_SIZE == WORD && g->k <= STREAMED_ROWS) {
    const omep_gemm_plan plan = {g, .block_rows = 1024, COPIED_FLOATS / max_size(g->k, 1)};
    omep_gemm_in_blocks(rt, plan, 4 * PANEL, multiply_shallow);
  } else {
    const int64_t steps = even_part(g->k, STACK_DEPTH, 16);
    const omep_gemm_plan plan = {g, .block_rows = 1024, STACK_FLOATS / steps, steps};
    omep_gemm_in_blocks(rt, plan, PANEL, multiply_packing);
  }
  return OMEP_OK;
}
