#include "gemm/bf16_gemm.h"

#include "gemm/amx.h"
#include "simd/dots.h"

#define STRIP_NAME omep_bf16_strip
#define MULTIPLY_ADD(sum, a, b) dot_bf16(sum, (vi32)(a), (vi32)(b))
#include "gemm/strip_template.h"

int omep_bf16_gemm(omep_runtime *rt, const omep_bf16_gemm_args *args) {
  return omep_amx_gemm(rt, args, STRIP_NAME, true);
}
