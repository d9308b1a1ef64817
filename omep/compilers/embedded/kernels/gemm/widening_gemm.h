/* A GEMM of float32 with a packed B in a narrower format. Each block of B is widened once, into a
 * copy that all the rows share. */
#ifndef OMEP_WIDENING_GEMM_H
#define OMEP_WIDENING_GEMM_H

#include "gemm/gemm.h"

/* The most floats of a row of A that one copy meets. */
#define COPY_DEPTH 256

/* C is not null, and the format has `widen`. */
int omep_widening_gemm(omep_runtime *rt, const omep_gemm_args *args, omep_gemm_format format);

#endif
