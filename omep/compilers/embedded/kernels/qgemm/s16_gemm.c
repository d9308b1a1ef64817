/* A packed GEMM of words of two int16, summed in int32. */
#include "gemm/gemm.h"
#include "simd/dots.h"

#define MULTIPLY_ADD(sum, a, b) (vf32) dot_shorts((vi32)(sum), (vi32)(a), (vi32)(b))
#define ADD(a, b) (vf32)((vi32)(a) + (vi32)(b))
#define TAKES_WINDOWS 1
#include "microkernel/tile_loop.h"

int omep_s16_gemm(omep_runtime *rt, const omep_gemm_args *args) {
  return omep_gemm_packed(rt, args, WORD_FORMAT(microkernel));
}
