/* A GEMM of float32 with a packed B of 16-bit floats, which are widened as they are loaded. It is
 * a template, built with B_TYPE defined as f16 or bf16. */
#include "gemm/gemm.h"

#define LOAD_B LOAD_AS_F32(B_TYPE)
#include "microkernel/tile_loop.h"

int FUNCTION(omep_runtime *rt, const omep_gemm_args *args) {
  return omep_gemm_packed(rt, args, (omep_gemm_format){microkernel, WORD, sizeof(B_TYPE)});
}
