#include "qgemm/u8s8_gemm.h"

#include "gemm/amx.h"
#include "simd/dots.h"

#define MULTIPLY_ADD(sum, a, b) (vf32) dot_bytes((vi32)(sum), (vi32)(a), (vi32)(b))
#define ADD(a, b) (vf32)((vi32)(a) + (vi32)(b))
#define TAKES_WINDOWS 1
#include "microkernel/tile_loop.h"

int omep_u8s8_gemm(omep_runtime *rt, const omep_gemm_args *args) {
#ifndef VNNI
  if (rt->saturates_bytes)
    return omep_gemm_packed(rt, args, WORD_FORMAT(omep_saturating_microkernel));
#endif
  return omep_amx_gemm(rt, args, microkernel, false);
}
