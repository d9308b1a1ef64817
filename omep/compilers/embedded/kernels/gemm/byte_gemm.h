/* A packed product of words of four bytes, unsigned in A and signed in B, summed in int32. */
#ifndef OMEP_BYTE_GEMM_H
#define OMEP_BYTE_GEMM_H

#include "gemm/gemm.h"

typedef omep_gemm_args omep_byte_gemm_args;

int omep_byte_gemm(omep_runtime *rt, const omep_byte_gemm_args *args);

#endif
