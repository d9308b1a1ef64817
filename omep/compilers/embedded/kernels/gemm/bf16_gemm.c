/* A packed GEMM of words of two bfloat16, summed in float32. */
#include "gemm/amx.h"
#include "simd/dots.h"

#define MULTIPLY_ADD(sum, a, b) dot_bf16(sum, (vi32)(a), (vi32)(b))
#include "microkernel/tile_loop.h"

int omep_bf16_gemm(omep_runtime *rt, const omep_gemm_args *args) {
  return omep_amx_gemm(rt, args, microkernel, true);
}
