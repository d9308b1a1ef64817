/* A packed product of words of two bfloat16, summed in float32. */
#ifndef OMEP_BF16_GEMM_H
#define OMEP_BF16_GEMM_H

#include "gemm/gemm.h"

typedef omep_gemm_args omep_bf16_gemm_args;

int omep_bf16_gemm(omep_runtime *rt, const omep_bf16_gemm_args *args);

#endif
