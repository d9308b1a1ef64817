#include "gemm/byte_gemm.h"

#include "gemm/amx.h"
#include "simd/dots.h"

#define STRIP_NAME omep_byte_strip
#define MULTIPLY_ADD(sum, a, b) (vf32) dot_bytes((vi32)(sum), (vi32)(a), (vi32)(b))
#define ADD(a, b) (vf32)((vi32)(a) + (vi32)(b))
#include "gemm/strip_template.h"

int omep_byte_gemm(omep_runtime *rt, const omep_byte_gemm_args *args) {
  return omep_amx_gemm(rt, args, STRIP_NAME, false);
}
