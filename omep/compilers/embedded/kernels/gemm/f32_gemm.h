/* A packed GEMM of float32. Kernels that pack B themselves call its microkernel. */
#ifndef OMEP_F32_GEMM_H
#define OMEP_F32_GEMM_H

#include "gemm/gemm.h"

omep_microkernel omep_f32_microkernel;

int omep_f32_gemm(omep_runtime *rt, const omep_gemm_args *args);

#endif
