/* A packed GEMM of words of four bytes, unsigned in A and signed in B, summed in int32. Pairs of
 * products saturate at int16 if they do in the ORT that runs the region, whatever the CPU that the
 * region was built for. */
#ifndef OMEP_U8S8_GEMM_H
#define OMEP_U8S8_GEMM_H

#include "gemm/gemm.h"

int omep_u8s8_gemm(omep_runtime *rt, const omep_gemm_args *args);

/* Absent where there is VNNI, with which ORT never saturates. */
omep_microkernel omep_saturating_microkernel;

#endif
