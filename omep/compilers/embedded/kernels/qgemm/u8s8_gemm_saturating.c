#include "qgemm/u8s8_gemm.h"
#include "simd/dots.h"

#ifndef VNNI

#define MULTIPLY_ADD(sum, a, b) (vf32) dot_bytes_saturating((vi32)(sum), (vi32)(a), (vi32)(b))
#define ADD(a, b) (vf32)((vi32)(a) + (vi32)(b))
#define TAKES_WINDOWS 1
#include "microkernel/tile_loop.h"

void omep_saturating_microkernel(const omep_operands *operands, int64_t rows, int64_t columns) {
  microkernel(operands, rows, columns);
}

#endif
