/* A packed product of words of two int16, summed in int32. */
#ifndef OMEP_SHORT_GEMM_H
#define OMEP_SHORT_GEMM_H

#include "gemm/gemm.h"

typedef omep_gemm_args omep_short_gemm_args;

int omep_short_gemm(omep_runtime *rt, const omep_short_gemm_args *args);

#endif
