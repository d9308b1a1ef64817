#include "gemm/gemm.h"

#define BLOCK_ROWS 256
#define WIDEST_BLOCK 512
#define UNITS_PER_THREAD 6
/* Below this many rows the weights' way from memory is the cost, and it is best kept short. */
#define FEW_ROWS (4 * TILE_ROWS)

omep_gemm_block omep_gemm_block_at(const omep_gemm_plan *plan, int64_t unit) {
  const omep_gemm_args *g = plan->gemm;
  const int64_t column = unit % plan->column_blocks * plan->block_columns;
  const int64_t row = unit / plan->column_blocks % plan->row_blocks * plan->block_rows;
  const int64_t batch = unit / plan->column_blocks / plan->row_blocks;
  return (omep_gemm_block){
      .row = batch * g->rows + row,
      .column = column,
      .rows = min_size(plan->block_rows, g->rows - row),
      .columns = min_size(plan->block_columns, g->columns - column),
      .a = g->a + batch_offset(&g->a_batch, batch) + row * g->a_row,
      .b = g->b + batch_offset(&g->b_batch, batch) +
           column * (g->b_is_packed ? g->depth : g->b_column),
      .c = g->c ? g->c + batch_offset(&g->c_batch, batch) + row * g->c_row + column : 0,
  };
}

omep_work omep_gemm_divide(const omep_runtime *rt, omep_gemm_plan *plan, int64_t row_unit,
                           int64_t column_unit) {
  const omep_gemm_args *g = plan->gemm;
  /* Few rows still have to wait for all of B. */
  const double cycles = (double)g->batches * max_size(g->rows, TILE_ROWS) *
                        round_up(g->columns, LANES) * (g->depth + 8) / (2 * LANES);
  const int64_t threads = omep_useful_threads(rt, cycles);
  const int64_t wanted = threads > 1 ? ceil_div(threads * UNITS_PER_THREAD, g->batches) : 1;

  plan->block_rows = plan->block_rows >= g->rows ? g->rows
                                                 : even_part(g->rows, plan->block_rows, row_unit);
  plan->row_blocks = ceil_div(g->rows, plan->block_rows);
  const int64_t share = max_size(g->columns / ceil_div(wanted, plan->row_blocks), 2 * column_unit);
  plan->block_columns = even_part(g->columns, min_size(plan->block_columns, share), column_unit);
  plan->column_blocks = ceil_div(g->columns, plan->block_columns);
  if (plan->row_blocks * plan->column_blocks < wanted && g->rows > FEW_ROWS && !plan->packed_a) {
    const int64_t rows = max_size(g->rows / ceil_div(wanted, plan->column_blocks), FEW_ROWS);
    plan->block_rows = even_part(g->rows, min_size(rows, plan->block_rows), row_unit);
    plan->row_blocks = ceil_div(g->rows, plan->block_rows);
  }
  const int64_t units = g->batches * plan->row_blocks * plan->column_blocks;
  return (omep_work){units, (int64_t)(cycles / units) + 1};
}

void omep_gemm_in_blocks(omep_runtime *rt, omep_gemm_plan plan, int64_t column_unit,
                         void (*method)(const void *plan, int64_t unit)) {
  if (plan.gemm->batches == 0 || plan.gemm->rows == 0 || plan.gemm->columns == 0) return;
  const omep_work work = omep_gemm_divide(rt, &plan, TILE_ROWS, column_unit);
  omep_parallel(rt, method, &plan, work.units, work.cycles);
}

void omep_gemm_strips(omep_strip_function *multiply, omep_strip strip, const omep_gemm_block *block,
                      int64_t ahead_bytes, const omep_loop *epilogue) {
  const int64_t prefetches = max_size(strip.depth / STEPS_PER_PREFETCH, 1);
  const int64_t strips = ceil_div(block->rows, TILE_ROWS);
  strip.ahead_step = min_size(ceil_div(ahead_bytes, strips * prefetches), 64);
  for (int64_t row = 0, rows; row < block->rows; row += rows) {
    rows = strip_rows(block->rows - row);
    /* A block of A that is small beside the block of B is still in the cache. */
    strip.a_below = block->rows > BLOCK_ROWS / 2 ? rows * strip.a_row : 0;
    strip.row = block->row + row;
    multiply(&strip, rows, block->columns);
    if (epilogue) {
      omep_finish(epilogue, strip.c, strip.c_row, block->row + row, rows, block->column,
                  block->columns);
    }
    strip.a += rows * strip.a_row;
    if (block->c) strip.c += rows * strip.c_row;
    strip.ahead += prefetches * strip.ahead_step;
  }
}

static void multiply_packed(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  const float *next_unit = omep_gemm_weights_after(g, &block);
  float results[TILE_ROWS * WIDEST_BLOCK] ALIGNED;
  int64_t k = 0;
  do {
    const int64_t depth = min_size(plan->block_depth, g->depth - k);
    const bool is_last = k + depth == g->depth;
    const omep_strip strip = {
        .a = block.a + k, .a_row = g->a_row,
        .b = block.b + k * PANEL, .b_panel = g->depth * PANEL,
        .c = block.c ? block.c : results,
        .c_row = block.c ? g->c_row : round_up(block.columns, LANES),
        .depth = depth, .accumulate = k > 0,
        .ahead = (const char *)(is_last ? next_unit : block.b + (k + depth) * PANEL),
        .ahead_panel = g->depth * PANEL * sizeof(float),
        .product = g, .column = block.column,
    };
    omep_gemm_strips(plan->multiply, strip, &block, plan->block_depth * PANEL * sizeof(float),
                     is_last ? &g->epilogue : 0);
    k += depth;
  } while (k < g->depth);
}

int omep_gemm_packed(omep_runtime *rt, const omep_gemm_args *g, omep_strip_function *multiply,
                     bool in_one_pass) {
  omep_gemm_plan plan = {g, .block_rows = BLOCK_ROWS, .multiply = multiply};
  if (g->rows == 1) {
    plan.block_depth = g->depth, plan.block_columns = g->c ? g->columns : WIDEST_BLOCK;
    omep_gemm_in_blocks(rt, plan, STREAMS * PANEL, multiply_packed);
    return OMEP_OK;
  }
  plan.block_depth = even_part(g->depth, in_one_pass || !g->c ? INT32_MAX : GEMM_BLOCK_DEPTH, 16);
  plan.block_columns = GEMM_BLOCK_FLOATS / plan.block_depth / (g->rows <= FEW_ROWS ? 2 : 1);
  plan.block_columns = min_size(plan.block_columns, WIDEST_BLOCK);
  omep_gemm_in_blocks(rt, plan, PANEL, multiply_packed);
  return OMEP_OK;
}

int omep_gemm(omep_runtime *rt, const omep_gemm_args *g) {
  if (g->batches == 0 || g->rows == 0 || g->columns == 0) return OMEP_OK;
  return g->b_is_packed ? omep_gemm_packed(rt, g, omep_strip_packed, false) : omep_gemm_unpacked(rt, g);
}
