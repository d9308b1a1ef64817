/* Parallel work that needs more scratch than a stack may hold. */
#ifndef OMEP_WORKERS_H
#define OMEP_WORKERS_H

#include "runtime/common.h"

typedef void omep_unit_with_scratch(const void *context, int64_t unit, float *scratch);

/* As omep_parallel, and each unit has this many floats to itself while it runs. A unit finds
 * there what an earlier one left, or else zeros in the first cache line. */
int omep_parallel_with_scratch(omep_runtime *rt, omep_unit_with_scratch *work, const void *context,
                               int64_t units, int64_t cycles, int64_t floats);

#endif
