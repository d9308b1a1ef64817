/* The OpenMP entry points that `onnx-mlir --parallel` calls, on the session's own threads.
 *
 * onnx-mlir links a copy of libomp into every library, and a second copy aborts the process; it
 * would also ignore the session's thread count and spin against ORT's pool. The adapter is
 * searched before those libraries, so its definitions win. */
#ifndef OMEP_ONNX_MLIR_OPENMP_H
#define OMEP_ONNX_MLIR_OPENMP_H

#include <stdarg.h>

#include "region_abi.h"

typedef struct {
  void (*body)(int32_t *thread, int32_t *bound_thread, void *captures);
  void *captures;
  uint64_t size;
} team;

/* Set in the calling thread while a stage runs, except inside a parallel region. */
static _Thread_local omep_runtime *openmp_runtime;
static _Thread_local uint64_t member, team_size = 1;

static void run_member(void *argument, size_t index) {
  const team *own = argument;
  uint64_t outer_member = member, outer_size = team_size;
  int32_t thread = (int32_t)index;
  member = index, team_size = own->size;
  own->body(&thread, &thread, own->captures);
  member = outer_member, team_size = outer_size;
}

/* LLVM passes all that a region captures as one structure. */
void __kmpc_fork_call(void *location, int32_t count, void (*body)(int32_t *, int32_t *, void *),
                      ...) {
  omep_runtime *runtime = openmp_runtime;
  team own = {body, 0, runtime ? (uint64_t)runtime->threads : 1};
  va_list arguments;
  va_start(arguments, body);
  if (count > 1) __builtin_trap();
  if (count) own.captures = va_arg(arguments, void *);
  va_end(arguments);
  openmp_runtime = 0;
  if (own.size > 1) runtime->parallel_for(runtime, run_member, &own, own.size);
  else run_member(&own, 0);
  openmp_runtime = runtime;
}

/* Narrows the inclusive bounds to this member's share. LLVM's loops count from 0 by 1. */
void __kmpc_for_static_init_8u(void *location, int32_t thread, int32_t schedule, int32_t *is_last,
                               uint64_t *lower, uint64_t *upper, int64_t *stride, int64_t step,
                               int64_t chunk) {
  uint64_t count = *upper - *lower + 1, share = count / team_size, rest = count % team_size;
  *lower += member * share + (member < rest ? member : rest);
  *upper = *lower + share + (member < rest) - 1;
  *stride = (int64_t)count;
  *is_last = member + 1 == (share ? team_size : rest);
}

/* Each region is one loop, so its only barrier is its end, where parallel_for waits anyway. */
void __kmpc_barrier(void *location, int32_t thread) {}
void __kmpc_for_static_fini(void *location, int32_t thread) {}
void __kmpc_push_num_threads(void *location, int32_t thread, int32_t count) {}
void __kmpc_push_proc_bind(void *location, int32_t thread, int policy) {}
int32_t __kmpc_global_thread_num(void *location) { return (int32_t)member; }

#endif
