/* A packed GEMM of words of two bfloat16, summed in float32. On Arm a step is two words. */
#include "gemm/amx.h"
#include "simd/dots.h"

#ifdef ARM_MATRICES
#define MULTIPLY_MATRICES multiply_bf16_matrices
#else
#define MULTIPLY_ADD(sum, a, b) dot_bf16(sum, (vi32)(a), (vi32)(b))
#endif
#define TAKES_WINDOWS 1
#include "microkernel/tile_loop.h"

int omep_bf16_gemm(omep_runtime *rt, const omep_gemm_args *args) {
#ifdef ARM_MATRICES
  return omep_gemm_packed(rt, args,
                          (omep_gemm_format){microkernel, sizeof(B_TYPE), sizeof(B_TYPE)});
#else
  return omep_amx_gemm(rt, args, microkernel, true);
#endif
}
