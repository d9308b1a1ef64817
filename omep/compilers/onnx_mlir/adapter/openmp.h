/* The OpenMP entry points that `onnx-mlir --parallel` calls, on the session's own threads.
 *
 * onnx-mlir links a copy of libomp into every library, and a second copy aborts the process; it
 * would also ignore the session's thread count and spin against ORT's pool. The adapter is
 * searched before those libraries, so its definitions win. */
#ifndef OMEP_ONNX_MLIR_OPENMP_H
#define OMEP_ONNX_MLIR_OPENMP_H

#include <stdarg.h>

#include "region_abi.h"

/* onnx-mlir passes what a region captures as one structure, and clang, which builds NNPA's runtime,
 * as one argument each. libomp's portable code takes 15. */
enum { MOST_CAPTURES = 32 };
#define EIGHT(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5], a[i + 6], a[i + 7]

/* It has fewer parameters than it is called with, which every ABI of onnx-mlir's allows. */
typedef void region_body();

typedef struct {
  region_body *body;
  uint64_t size;
  void *captures[MOST_CAPTURES];
} team;

/* Set in the calling thread while a stage runs, except inside a parallel region. */
static _Thread_local omep_runtime *openmp_runtime;
/* Each region is one loop, which reads these first of all. So a nested one may overwrite them. */
static _Thread_local uint64_t member, team_size = 1;

static void run_member(void *argument, size_t index) {
  const team *own = argument;
  void *const *c = own->captures;
  int32_t thread = (int32_t)index;
  member = index, team_size = own->size;
  own->body(&thread, &thread, EIGHT(c, 0), EIGHT(c, 8), EIGHT(c, 16), EIGHT(c, 24));
}

void __kmpc_fork_call(void *location, int32_t count, region_body *body, ...) {
  omep_runtime *runtime = openmp_runtime;
  if (count > MOST_CAPTURES) {
    if (runtime) runtime->fail(runtime, OMEP_FAIL, "a parallel loop has too many captures");
    return;
  }
  team own = {body, runtime ? (uint64_t)runtime->threads : 1};
  va_list arguments;
  va_start(arguments, body);
  for (int32_t i = 0; i < count; i++) own.captures[i] = va_arg(arguments, void *);
  va_end(arguments);
  openmp_runtime = 0;
  if (own.size > 1) runtime->parallel_for(runtime, run_member, &own, own.size);
  else run_member(&own, 0);
  openmp_runtime = runtime;
}

/* A region whose `if` clause is false. Its caller runs the body. */
void __kmpc_serialized_parallel(void *location, int32_t thread) { member = 0, team_size = 1; }
void __kmpc_end_serialized_parallel(void *location, int32_t thread) {}

/* Narrows the inclusive bounds to this member's share. LLVM's loops count from 0 by 1. */
#define STATIC_SCHEDULE(suffix, counter, step_type)                                            \
  void __kmpc_for_static_init_##suffix(void *location, int32_t thread, int32_t schedule,       \
                                       int32_t *is_last, counter *lower, counter *upper,       \
                                       step_type *stride, step_type step, step_type chunk) {   \
    uint64_t count = *upper - *lower + 1, share = count / team_size, rest = count % team_size; \
    *lower += member * share + (member < rest ? member : rest);                                \
    *upper = *lower + share + (member < rest) - 1;                                             \
    *stride = (step_type)count;                                                                \
    *is_last = member + 1 == (share ? team_size : rest);                                       \
  }
STATIC_SCHEDULE(4, int32_t, int32_t)
STATIC_SCHEDULE(4u, uint32_t, int32_t)
STATIC_SCHEDULE(8, int64_t, int64_t)
STATIC_SCHEDULE(8u, uint64_t, int64_t)

/* A region's only barrier is its end, where parallel_for waits anyway. */
void __kmpc_barrier(void *location, int32_t thread) {}
void __kmpc_for_static_fini(void *location, int32_t thread) {}
void __kmpc_push_num_threads(void *location, int32_t thread, int32_t count) {}
void __kmpc_push_proc_bind(void *location, int32_t thread, int policy) {}
int32_t __kmpc_global_thread_num(void *location) { return (int32_t)member; }

#endif
