/* A GEMM of float32 with a packed B of 16-bit floats. Few rows widen them as they are loaded, and
 * many share a widened copy. It is a template, built with B_TYPE defined as f16 or bf16. */
#include "gemm/widening_gemm.h"

#define LOAD_B LOAD_AS_F32(B_TYPE)
#include "microkernel/tile_loop.h"

/* From this many rows on, the copy costs little. Widening in each tile takes the multipliers' time
 * on many CPUs. */
#define MANY_ROWS 32

static void widen_panel(float *restrict to, const void *restrict panel, int64_t steps) {
  const B_TYPE *from = panel;
  FOR_WHOLE_VECTORS(i, 0, steps * PANEL, { store_f32(to + i, n, LOAD_B(from + i, n)); })
}

int FUNCTION(omep_runtime *rt, const omep_gemm_args *g) {
  const omep_gemm_format format = {microkernel, WORD, sizeof(B_TYPE), .widen = widen_panel};
  return (g->m < MANY_ROWS ? omep_gemm_packed : omep_widening_gemm)(rt, g, format);
}
