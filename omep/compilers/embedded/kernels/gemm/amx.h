/* Packed GEMMs of bytes or of bf16 on Intel's matrix unit. It reads the layout that the vector
 * kernels read, and leaves them whatever does not fill its tiles. */
#ifndef OMEP_AMX_H
#define OMEP_AMX_H

#include "gemm/gemm.h"

/* As omep_gemm_packed, which it calls if the unit is absent or the GEMM is too small for it. */
int omep_amx_gemm(omep_runtime *rt, const omep_gemm_args *args, omep_microkernel *microkernel,
                  bool is_bf16);

#endif
