/* As s16_gemm.c, with a B of signed bytes that are widened as they are loaded. A few rows wait for
 * B to come from memory, and so take half as long. */
#include "gemm/gemm.h"
#include "simd/dots.h"

typedef int8_t vbytes __attribute__((ext_vector_type(2 * LANES), aligned(1)));
typedef int16_t vshorts __attribute__((ext_vector_type(2 * LANES)));

#define B_TYPE uint16_t
#define LOAD_B(from, n) (vf32) CONVERT(*(const vbytes *)(from), vshorts)
#define MULTIPLY_ADD(sum, a, b) (vf32) dot_shorts((vi32)(sum), (vi32)(a), (vi32)(b))
#define ADD(a, b) (vf32)((vi32)(a) + (vi32)(b))
#include "microkernel/tile_loop.h"

int omep_s16s8_gemm(omep_runtime *rt, const omep_gemm_args *args) {
  return omep_gemm_packed(rt, args, (omep_gemm_format){microkernel, WORD, sizeof(B_TYPE)});
}
