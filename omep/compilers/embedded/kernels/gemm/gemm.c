#include "gemm/gemm.h"

#define BLOCK_ROWS 256
#define WIDEST_BLOCK 512
#define UNITS_PER_THREAD 6
#define STREAMED_BYTES (1 << 20)
/* The results of narrow tiles wait for their epilogue until there are so many. */
#define EPILOGUE_ELEMENTS 512
/* Below this many rows the weights' way from memory is the cost, and it is best kept short. */
#define FEW_ROWS (4 * TILE_ROWS)

omep_gemm_block omep_gemm_block_at(const omep_gemm_plan *plan, int64_t unit) {
  const omep_gemm_args *g = plan->gemm;
  const int64_t column = unit % plan->column_blocks * plan->block_columns;
  const int64_t row = unit / plan->column_blocks % plan->row_blocks * plan->block_rows;
  const int64_t batch = unit / plan->column_blocks / plan->row_blocks;
  const int64_t b_column = plan->format.b_step ? g->k * plan->format.b_step : g->b_stride_n;
  return (omep_gemm_block){
      .row = batch * g->m + row,
      .column = column,
      .rows = min_size(plan->block_rows, g->m - row),
      .columns = min_size(plan->block_columns, g->n - column),
      .a = g->a + batch_offset(&g->a_batch, batch) + row * g->lda,
      .b = g->b + batch_offset(&g->b_batch, batch) + column * b_column,
      .c = g->c ? g->c + batch_offset(&g->c_batch, batch) + row * g->ldc + column * WORD : 0,
  };
}

omep_work omep_gemm_divide(const omep_runtime *rt, omep_gemm_plan *plan, int64_t row_unit,
                           int64_t column_unit) {
  const omep_gemm_args *g = plan->gemm;
  ASSERT(g->batches > 0 && g->m > 0 && g->n > 0 && g->k >= 0);
  /* Few rows still have to wait for all of B. */
  const int64_t words = g->k * max_size(plan->format.a_step / WORD, 1);
  const double cycles = (double)g->batches * max_size(g->m, TILE_ROWS) * round_up(g->n, LANES) *
                        (words + 8) / (2 * LANES);
  const int64_t threads = omep_useful_threads(rt, cycles);
  /* A few rows wait for memory, which is slow to start each new stream, so their units are few. */
  const int64_t long_units = g->n * g->k * plan->format.b_step / (threads * STREAMED_BYTES);
  const bool is_streamed = g->m <= STREAMED_TILE_ROWS && plan->format.b_step;
  const int64_t each = is_streamed ? min_size(long_units + 1, UNITS_PER_THREAD) : UNITS_PER_THREAD;
  const int64_t wanted = threads > 1 ? ceil_div(threads * each, g->batches) : 1;

  plan->block_rows = plan->block_rows >= g->m ? g->m : even_part(g->m, plan->block_rows, row_unit);
  plan->row_blocks = ceil_div(g->m, plan->block_rows);
  const int64_t parts = ceil_div(wanted, plan->row_blocks);
  const int64_t even = is_streamed ? round_up(ceil_div(g->n, parts), column_unit) : g->n / parts;
  const int64_t share = max_size(even, 2 * column_unit);
  plan->block_columns = even_part(g->n, min_size(plan->block_columns, share), column_unit);
  plan->column_blocks = ceil_div(g->n, plan->block_columns);
  if (plan->row_blocks * plan->column_blocks < wanted && g->m > FEW_ROWS && !plan->packed_a) {
    const int64_t rows = max_size(g->m / ceil_div(wanted, plan->column_blocks), FEW_ROWS);
    plan->block_rows = even_part(g->m, min_size(rows, plan->block_rows), row_unit);
    plan->row_blocks = ceil_div(g->m, plan->block_rows);
  }
  const int64_t units = g->batches * plan->row_blocks * plan->column_blocks;
  return (omep_work){units, (int64_t)(cycles / units) + 1};
}

void omep_gemm_in_blocks(omep_runtime *rt, omep_gemm_plan plan, int64_t column_unit,
                         void (*method)(const void *plan, int64_t unit)) {
  if (plan.gemm->batches == 0 || plan.gemm->m == 0 || plan.gemm->n == 0) return;
  const omep_work work = omep_gemm_divide(rt, &plan, TILE_ROWS, column_unit);
  omep_parallel(rt, method, &plan, work.units, work.cycles);
}

/* In moves of a constant size, the last of which overlaps the one before. */
INLINE void copy_run(void *to, const void *from, int64_t bytes, int move) {
  ROLLED for (int64_t i = 0; i < bytes - move; i += move) __builtin_memcpy(to + i, from + i, move);
  __builtin_memcpy(to + bytes - move, from + bytes - move, move);
}

INLINE void gather_windows(void *to, int64_t lda, const void *images, const omep_tile_windows *tile,
                           int64_t rows, int64_t bytes, int move) {
  ROLLED for (int64_t row = 0; row < rows; row++, to += lda) {
    ROLLED for (int64_t run = 0; run < tile->runs; run++) {
      copy_run(to + run * bytes, images + tile->rows[row] + tile->offsets[run], bytes, move);
    }
  }
}

/* As omep_gemm_rows' call of the microkernel. `operands->a` is the images. */
static __attribute__((noinline)) void multiply_windows(const omep_gemm_format *format,
                                                       omep_operands operands, int64_t rows,
                                                       int64_t columns) {
  const omep_gemm_windows *w = format->windows;
  const int64_t last = w->pixels.rank - 1, width = w->pixels.sizes[last], bytes = w->run_bytes;
  const int64_t step = w->pixels.strides[last];
  omep_tile_windows tile = {.offsets = w->offsets, w->runs, bytes / format->a_step};
  ROLLED for (int64_t i = 0, x = operands.row % width; i < rows; i++, x++) {
    if (x == width) x = 0;
    tile.rows[i] = i && x ? tile.rows[i - 1] + step : batch_offset(&w->pixels, operands.row + i);
  }
  if (!w->is_gathered) {
    operands.windows = &tile, operands.lda = step, operands.a_next = tile.rows[rows - 1] + step;
    return format->microkernel(&operands, rows, columns);
  }
  uint8_t copy[TILE_ROWS * MOST_GATHERED] ALIGNED;
  const int64_t lda = operands.k * format->a_step;
  ASSERT(lda <= MOST_GATHERED);
  /* Whatever fills up the last step meets weights of 0. */
  if (bytes >= 16) gather_windows(copy, lda, operands.a, &tile, rows, bytes, 16);
  else if (bytes >= 8) gather_windows(copy, lda, operands.a, &tile, rows, bytes, 8);
  else gather_windows(copy, lda, operands.a, &tile, rows, bytes, 1);
  operands.a = copy, operands.lda = lda, operands.a_next = 0;
  format->microkernel(&operands, rows, columns);
}

void omep_gemm_rows(omep_gemm_format format, omep_operands operands, const omep_gemm_block *block,
                    int64_t prefetch_bytes, const omep_loop *epilogue) {
  const int64_t prefetches = max_size(operands.k * format.a_step / WORD / STEPS_PER_PREFETCH, 1);
  const int64_t tiles = ceil_div(block->rows, TILE_ROWS);
  operands.prefetch_step = min_size(ceil_div(prefetch_bytes, tiles * prefetches), 64);
  const int64_t most_waiting = EPILOGUE_ELEMENTS / round_up(block->columns, block->c ? 1 : LANES);
  for (int64_t row = 0, rows, waiting = 0; row < block->rows; row += rows) {
    rows = next_tile_rows(block->rows - row);
    /* A block of A that is small beside the block of B is still in the cache. */
    operands.a_next = block->rows > BLOCK_ROWS / 2 ? rows * operands.lda : 0;
    operands.row = block->row + row;
    if (format.windows) multiply_windows(&format, operands, rows, block->columns);
    else format.microkernel(&operands, rows, block->columns);
    if (epilogue && (waiting + rows >= most_waiting || row + rows == block->rows)) {
      omep_finish(epilogue, operands.c - waiting * operands.ldc, operands.ldc / WORD,
                  operands.row - waiting, waiting + rows, block->column, block->columns);
      /* Without C, the next results take the place of these. */
      if (!block->c) operands.c -= (waiting + rows) * operands.ldc;
      waiting = 0;
    } else {
      waiting += rows;
    }
    operands.a += rows * operands.lda;
    operands.c += rows * operands.ldc;
    operands.prefetch += prefetches * operands.prefetch_step;
  }
}

/* The next unit is to the right, or starts the next rows. After the last rows, the memory that
 * follows most likely holds the next layer's weights. */
INLINE const void *weights_after(const omep_gemm_plan *plan, const omep_gemm_block *block) {
  const omep_gemm_args *g = plan->gemm;
  const bool wraps =
      block->column + block->columns == g->n && block->row + block->rows < g->batches * g->m;
  return wraps ? g->b : block->b + round_up(block->columns, PANEL) * g->k * plan->format.b_step;
}

static void multiply_packed(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  const int64_t panel_step = PANEL * plan->format.b_step;
  /* One tile reads B as fast as a cache delivers it, so fetching ahead only gets in its way. */
  const bool fetches = g->m > TILE_ROWS || !g->is_cached;
  float results[TILE_ROWS * WIDEST_BLOCK] ALIGNED;
  ASSERT(block.column % PANEL == 0);
  ASSERT(block.c || (block.columns <= WIDEST_BLOCK && plan->block_k >= g->k));
  int64_t k = 0;
  do {
    const int64_t steps = min_size(plan->block_k, g->k - k);
    const bool is_last = k + steps == g->k;
    const void *next = is_last ? weights_after(plan, &block) : block.b + (k + steps) * panel_step;
    const omep_operands operands = {
        .a = block.a + k * plan->format.a_step,
        .lda = g->lda,
        .b = block.b + k * panel_step,
        .b_panel = g->k * panel_step,
        .c = block.c ? block.c : results,
        .ldc = block.c ? g->ldc : round_up(block.columns, LANES) * WORD,
        .k = steps,
        .accumulate = k > 0,
        .prefetch = fetches ? next : block.b,
        .prefetch_panel = fetches ? g->k * panel_step : 0,
        .call = g,
        .column = block.column,
    };
    omep_gemm_rows(plan->format, operands, &block, fetches ? plan->block_k * panel_step : 0,
                   is_last ? &g->epilogue : 0);
    k += steps;
  } while (k < g->k);
}

int omep_gemm_packed(omep_runtime *rt, const omep_gemm_args *g, omep_gemm_format format) {
  ASSERT(format.a_step > 0 && format.b_step > 0 && g->ldc % WORD == 0);
  ASSERT(g->c || g->epilogue.run);
  if (g->windows.runs) format.windows = &g->windows, format.needs_whole_k = true;
  ASSERT(!format.windows || (g->batches == 1 && g->lda == 0));
  omep_gemm_plan plan = {g, format, .block_rows = BLOCK_ROWS};
  if (0 < g->m && g->m <= STREAMED_TILE_ROWS) {
    plan.block_k = g->k, plan.block_columns = g->c ? g->n : WIDEST_BLOCK;
    omep_gemm_in_blocks(rt, plan, min_size(STREAMS, TILE_ROWS / g->m) * PANEL, multiply_packed);
    return OMEP_OK;
  }
  const int64_t most = format.needs_whole_k || !g->c ? INT32_MAX : GEMM_BLOCK_DEPTH * WORD;
  plan.block_k = even_part(g->k, most / format.a_step, ceil_div(64, format.a_step));
  plan.block_columns = GEMM_BLOCK_BYTES / format.b_step / plan.block_k / (g->m <= FEW_ROWS ? 2 : 1);
  plan.block_columns = min_size(plan.block_columns, WIDEST_BLOCK);
  omep_gemm_in_blocks(rt, plan, PANEL, multiply_packed);
  return OMEP_OK;
}
