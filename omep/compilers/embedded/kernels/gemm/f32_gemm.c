#include "gemm/f32_gemm.h"

#include "microkernel/tile_loop.h"

void omep_f32_microkernel(const omep_operands *operands, int64_t rows, int64_t columns) {
  microkernel(operands, rows, columns);
}

int omep_f32_gemm(omep_runtime *rt, const omep_gemm_args *args) {
  return omep_gemm_packed(rt, args, WORD_FORMAT(omep_f32_microkernel));
}
