/* GEMMs of float32 whose tiles have little work, as B is only a few vectors wide or K is short.
 * The usual microkernel's calls and prefetches would cost more, so one loop runs down the rows. */
#ifndef OMEP_NARROW_GEMM_H
#define OMEP_NARROW_GEMM_H

#include "gemm/gemm.h"

#define NARROW_VECTORS 3
/* So many rows at a time keep their results in the L1 cache for the epilogue. */
#define NARROW_ROWS 48

/* B is packed as one panel of as many whole vectors as N needs, and at most NARROW_VECTORS. If N
 * is at most half a vector, each vector holds two rows instead, with their elements alternating. */
int omep_narrow_gemm(omep_runtime *rt, const omep_gemm_args *args);

/* Multiplies so many rows of A by one panel, whose rows are `in->b_panel` bytes apart. */
void omep_narrow_microkernel(const omep_operands *in, int64_t rows, int64_t columns);

#endif
