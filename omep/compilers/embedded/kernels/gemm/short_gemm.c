#include "gemm/short_gemm.h"

#include "simd/dots.h"

#define STRIP_NAME omep_short_strip
#define MULTIPLY_ADD(sum, a, b) (vf32) dot_shorts((vi32)(sum), (vi32)(a), (vi32)(b))
#define ADD(a, b) (vf32)((vi32)(a) + (vi32)(b))
#include "gemm/strip_template.h"

int omep_short_gemm(omep_runtime *rt, const omep_short_gemm_args *args) {
  return omep_gemm_packed(rt, args, STRIP_NAME, false);
}
