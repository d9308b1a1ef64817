/* GEMMs whose B arrives at run time, so that packing it has to pay for itself. It is a template,
 * built with B_TYPE defined as f32, f16 or bf16. */
#include "gemm/f32_gemm.h"
#include "gemm/narrow_gemm.h"
#include "gemm/pack.h"
#include "misc/transpose.h"

#define LOAD_B LOAD_AS_F32(B_TYPE)
#define B_SIZE ((int64_t)sizeof(B_TYPE))
/* What a task may put on its stack. */
#define STACK_FLOATS (32 * 1024)
#define STACK_DEPTH 256
#define LINE_FLOATS 16
/* With more rows than this, packing B is cheap beside the multiplications. */
#define MOST_ROWS_TO_SWAP 256
#define SWAPPED_COLUMNS (TILE_ROWS * LANES >= 96 ? 64 : 48)
#define FEW_ROWS 4
/* Up to this K, a tile is over before the usual microkernel has got going. */
#define SHORT_K 32
#define DOTS_AT_ONCE 4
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

/* The same for tiles with little work, where a block has the whole of K. */
static void multiply_narrow(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  float packed[STACK_DEPTH * PANEL] ALIGNED;
  ASSERT(ceil_div(block.columns, PANEL) * g->k <= STACK_DEPTH);
  pack_block(packed, g, block.b, g->k, block.columns);
  omep_operands operands = {.lda = g->lda, .b_panel = PANEL * WORD, .ldc = g->ldc, .k = g->k};
  for (int64_t row = 0; row < block.rows; row += NARROW_ROWS) {
    const int64_t rows = min_size(NARROW_ROWS, block.rows - row);
    void *c = block.c + row * g->ldc;
    operands.a = block.a + row * g->lda;
    for (int64_t left = 0; left < block.columns; left += PANEL) {
      operands.b = packed + left * g->k, operands.c = c + left * WORD;
      omep_narrow_microkernel(&operands, rows, min_size(PANEL, block.columns - left));
    }
    omep_finish(&g->epilogue, c, g->ldc / WORD, block.row + row, rows, block.column, block.columns);
  }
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
  UNROLL for (int i = 0; i < DOTS_AT_ONCE; i++) {
    if (i < count)
      *(float *)(to + i * to_stride) = ACROSS_LANES(add_f32, sums[i][0] + sums[i][1])[0];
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

/* Adds `count` rows of B, each scaled by an element of A, to a row of C. */
INLINE void add_rows(float *c, const float *a, int64_t a_step, const B_TYPE *b, int64_t b_row,
                     int count, int64_t columns) {
  vf32 scales[STREAMED_ROWS];
  UNROLL for (int k = 0; k < count; k++) scales[k] = a[k * a_step];
  FOR_VECTORS(i, 0, columns, {
    vf32 sum = load_f32(c + i, n);
    UNROLL for (int k = 0; k < count; k++) sum += scales[k] * LOAD_B(b + k * b_row + i, n);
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
      const float *a = block.a + row * g->lda + k * WORD;
      const B_TYPE *b = block.b + k * g->b_stride_k;
      if (k < apart)
        add_rows(c, a, apart, b, apart * g->b_stride_k / B_SIZE, STREAMED_ROWS, block.columns);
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
  if (g->m > 1 && has_stride(&g->b_batch, 0) && has_stride(&g->a_batch, g->m * g->lda) &&
      has_stride(&g->c_batch, g->m * g->ldc)) {
    g->m *= g->batches, g->batches = 1;
  }
  ASSERT(g->c && (g->b_stride_k == B_SIZE || g->b_stride_n == B_SIZE));
  const bool is_transposed = g->b_stride_k == B_SIZE && g->k > 1;
  const bool has_long_dots = is_transposed && g->k >= 2 * LANES;
  if (has_long_dots && min_size(g->m, g->n) <= FEW_ROWS) {
    omep_gemm_in_blocks(rt, (omep_gemm_plan){g, .block_rows = 256, 256}, LANES, multiply_by_dots);
  } else if (is_transposed && g->k > SHORT_K && g->batches == 1 && g->m <= MOST_ROWS_TO_SWAP &&
             g->m < g->n) {
    return run_swapped(rt, g);
  } else if (g->b_stride_n == B_SIZE && g->m <= FEW_ROWS) {
    /* Short pieces of rows come slowly from memory, so a thread gets one piece. */
    const int64_t piece = min_size(round_up(ceil_div(g->n, rt->threads), 2 * PANEL), 4096);
    const omep_gemm_plan plan = {g, .block_rows = FEW_ROWS, 4096};
    omep_gemm_in_blocks(rt, plan, max_size(piece, 8 * PANEL) / 2, multiply_in_place);
  } else if (g->k <= STACK_DEPTH && (g->n <= PANEL || (g->k <= SHORT_K && g->n <= 4 * PANEL))) {
    omep_gemm_in_blocks(rt, (omep_gemm_plan){g, .block_rows = 1024, g->n}, 2 * PANEL,
                        multiply_narrow);
  } else {
    const int64_t steps = even_part(g->k, STACK_DEPTH, 16);
    const omep_gemm_plan plan = {g, .block_rows = 1024, STACK_FLOATS / steps, steps};
    omep_gemm_in_blocks(rt, plan, PANEL, multiply_packing);
  }
  return OMEP_OK;
}
