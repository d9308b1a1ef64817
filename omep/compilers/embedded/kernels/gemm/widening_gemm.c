#include "gemm/widening_gemm.h"

#include "gemm/f32_gemm.h"

#define COPY_FLOATS (32 * 1024)
#define ROWS_PER_COPY 1024

static void multiply_by_copy(const void *context, int64_t unit) {
  const omep_gemm_plan *plan = context;
  const omep_gemm_args *g = plan->gemm;
  const omep_gemm_block block = omep_gemm_block_at(plan, unit);
  const int64_t panels = ceil_div(block.columns, PANEL), step_floats = plan->format.a_step / WORD;
  const int64_t panel_step = PANEL * plan->format.b_step, b_panel = g->k * panel_step;
  float copy[COPY_FLOATS] ALIGNED;
  ASSERT(panels * PANEL * plan->block_k * step_floats <= COPY_FLOATS);
  FOR_BLOCKS(k, end, 0, g->k, plan->block_k) {
    const int64_t depth = (end - k) * step_floats;
    const bool is_last = end == g->k;
    for (int64_t panel = 0; panel < panels; panel++) {
      plan->format.widen(copy + panel * depth * PANEL, block.b + panel * b_panel + k * panel_step,
                         end - k);
    }
    const omep_operands operands = {
        .a = block.a + k * plan->format.a_step,
        .lda = g->lda,
        .b = copy,
        .b_panel = depth * PANEL * WORD,
        .c = block.c,
        .ldc = g->ldc,
        .k = depth,
        .accumulate = k > 0,
        .prefetch = block.b + (is_last ? panels * b_panel : end * panel_step),
        .prefetch_panel = b_panel,
    };
    omep_gemm_rows(WORD_FORMAT(omep_f32_microkernel), operands, &block, (end - k) * panel_step,
                   is_last ? &g->epilogue : 0);
  }
}

int omep_widening_gemm(omep_runtime *rt, const omep_gemm_args *g, omep_gemm_format format) {
  const int64_t step_floats = format.a_step / WORD;
  ASSERT(g->c && step_floats <= COPY_DEPTH);
  const int64_t steps = even_part(g->k, COPY_DEPTH / step_floats, 1);
  const int64_t columns = COPY_FLOATS / (steps * step_floats) / PANEL * PANEL;
  omep_gemm_in_blocks(rt, (omep_gemm_plan){g, format, ROWS_PER_COPY, columns, steps}, PANEL,
                      multiply_by_copy);
  return OMEP_OK;
}
