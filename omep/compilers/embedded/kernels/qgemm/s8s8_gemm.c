/* A packed GEMM of signed bytes, summed in int32, for Arm. With i8mm a step is two words. */
#include "gemm/gemm.h"
#include "simd/dots.h"

#ifdef ARM_MATRICES
#define MULTIPLY_MATRICES(sum, a, b) (vf32) multiply_byte_matrices((vi32)(sum), a, b)
#else
#define MULTIPLY_ADD(sum, a, b) (vf32) dot_with_word((vi32)(sum), (vi32)(b), (vi32)(a))
#define TAKES_WINDOWS 1
#endif
#define ADD(a, b) (vf32)((vi32)(a) + (vi32)(b))
#include "microkernel/tile_loop.h"

int omep_s8s8_gemm(omep_runtime *rt, const omep_gemm_args *args) {
  return omep_gemm_packed(rt, args,
                          (omep_gemm_format){microkernel, sizeof(B_TYPE), sizeof(B_TYPE)});
}
