/* A packed GEMM of float64. To the driver each element of B and of C is two columns, so N is twice
 * the true count, and there is no epilogue. */
#include "gemm/gemm.h"

typedef double vdoubles __attribute__((ext_vector_type(LANES / 2)));

#define A_TYPE double
#define SPLAT_A(a) (vf32)(vdoubles)(a)
#define MULTIPLY_ADD(sum, a, b) (vf32)((vdoubles)(sum) + (vdoubles)(a) * (vdoubles)(b))
#define ADD(a, b) (vf32)((vdoubles)(a) + (vdoubles)(b))
#include "microkernel/tile_loop.h"

int omep_f64_gemm(omep_runtime *rt, const omep_gemm_args *args) {
  ASSERT(args->n % 2 == 0 && !args->epilogue.run);
  return omep_gemm_packed(rt, args, (omep_gemm_format){microkernel, sizeof(double), WORD});
}
