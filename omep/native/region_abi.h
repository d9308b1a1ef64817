/* The contract between a compiled region and whoever runs it. Compiled models that users keep
 * depend on it: only append to the structs, and raise the version when you do. */
#ifndef OMEP_REGION_ABI_H
#define OMEP_REGION_ABI_H

#include <stddef.h>
#include <stdint.h>

#define OMEP_ABI_VERSION 2

enum omep_status {
  OMEP_OK = 0,
  OMEP_INVALID_ARGUMENT = 1, /* ORT's INVALID_ARGUMENT, as for an index out of range */
  OMEP_FAIL = 2,             /* ORT's FAIL, as for shapes that do not fit */
  OMEP_NO_MEMORY = 3,
  OMEP_TERMINATED = 4,
};

/* Dense and row-major. The data may have any alignment, and is null only if empty. */
typedef struct {
  const void *data;
  const int64_t *shape;
  int64_t rank;
} omep_tensor;

/* One call's services. Only the calling thread may use them, never a task. */
typedef struct omep_runtime omep_runtime;
struct omep_runtime {
  /* Those that return memory return null only on failure, even for zero bytes. They have
   * then recorded the cause, and the region returns OMEP_NO_MEMORY. */

  /* Makes an output, once each. It overlaps no input. */
  void *(*output)(omep_runtime *, int64_t index, const int64_t *shape, int64_t rank);
  /* Uninitialised scratch, 64-byte aligned. Released in any order, or when the call returns. */
  void *(*allocate)(omep_runtime *, size_t bytes);
  void (*release)(omep_runtime *, void *scratch);
  /* Uninitialised, 64-byte aligned, and alive as long as the region. Only while preparing. */
  void *(*keep)(omep_runtime *, size_t bytes);
  /* Calls task(argument, i) for each i below count, on any threads, and waits for them all. */
  void (*parallel_for)(omep_runtime *, void (*task)(void *, size_t), void *argument, size_t count);
  /* Records a copy of the message, and returns the status. */
  int (*fail)(omep_runtime *, int status, const char *message);
  /* How many threads parallel_for is likely to use. A hint, at least 1. */
  int64_t threads;

  /* Since version 2. */

  /* 1 if the ONNX Runtime in this process saturates the sum of each pair of uint8 x int8 products
   * to int16 in its integer GEMM, and 0 if its sums are exact. The same in prepare and in run. */
  int64_t saturates_bytes;
  /* Like `output`, but returns inputs[input].data itself, contents and all, if the caller bound
   * that one buffer to both, their shapes are equal, and no other input overlaps it. Any other
   * result is uninitialised, so compare the pointers. A write in place is not undone if the run
   * fails: check the inputs first. */
  void *(*output_in_place)(omep_runtime *, int64_t index, const int64_t *shape, int64_t rank,
                           int64_t input);
  /* A weight's bytes as they are, for as long as the region lives. A large weight in a file stays
   * mapped from it, and so may have any alignment. Others are copied. Only while preparing. */
  const void *(*hold)(omep_runtime *, const void *weight, size_t bytes);
};

/* A region's library exports these three. The first returns its OMEP_ABI_VERSION. */
int omep_region_abi(void);
/* Packs the weights, which die afterwards. Sessions share a library, so it keeps no globals. */
int omep_region_prepare(omep_runtime *, const omep_tensor *weights, void **state);
/* May be called from many threads at once. Types are right; ranks and sizes are unchecked. */
int omep_region_run(omep_runtime *, const void *state, const omep_tensor *inputs);

#endif
