/* The calls that onnx-mlir's code makes to omep's kernels. Each kernel is a small region of its
 * own, which runs on the session's services but writes into a tensor that onnx-mlir has made. */
#ifndef OMEP_ONNX_MLIR_CALLS_H
#define OMEP_ONNX_MLIR_CALLS_H

#include "om_tensor.h"
#include "region_abi.h"

typedef int prepare_function(omep_runtime *, const omep_tensor *weights, void **state);
typedef int run_function(omep_runtime *, const void *state, const omep_tensor *inputs);

typedef struct {
  prepare_function *prepare;
  run_function *run;
  int weight_count;
  const int *weights; /* positions among the region's */
} kernel_call;

/* One run's calls share this. Its address is an input of onnx-mlir's code, which passes it on. */
typedef struct {
  omep_runtime runtime; /* what a kernel sees */
  omep_runtime *session;
  void *const *states; /* by call */
  const OMTensor *result;
  int status; /* onnx-mlir's code cannot be stopped, so after a failure the calls do nothing */
} call_context;

static omep_runtime *session_of(omep_runtime *own) { return ((call_context *)own)->session; }

static void *forward_allocate(omep_runtime *own, size_t bytes) {
  return session_of(own)->allocate(session_of(own), bytes);
}

static void forward_release(omep_runtime *own, void *scratch) {
  session_of(own)->release(session_of(own), scratch);
}

static void forward_parallel_for(omep_runtime *own, void (*task)(void *, size_t), void *argument,
                                 size_t count) {
  session_of(own)->parallel_for(session_of(own), task, argument, count);
}

static int forward_fail(omep_runtime *own, int status, const char *message) {
  return session_of(own)->fail(session_of(own), status, message);
}

static void *result_of_call(omep_runtime *own, int64_t index, const int64_t *shape, int64_t rank) {
  const omep_tensor result = view_of(((call_context *)own)->result);
  if (rank == result.rank && !__builtin_memcmp(shape, result.shape, rank * sizeof *shape))
    return (void *)result.data;
  forward_fail(own, OMEP_FAIL, "a kernel and onnx-mlir's code disagree on the shape of a result");
  return 0;
}

static call_context context_for(omep_runtime *session, void *const *states) {
  const omep_runtime runtime = {
      .output = result_of_call,
      .allocate = forward_allocate,
      .release = forward_release,
      .parallel_for = forward_parallel_for,
      .fail = forward_fail,
      .threads = session->threads,
      .saturates_bytes = session->saturates_bytes,
  };
  return (call_context){runtime, session, states};
}

static void call_kernel(const kernel_call *calls, int index, const OMTensor *address,
                        const OMTensor *result, int count, const OMTensor *const *operands) {
  call_context *context = (call_context *)(uintptr_t)*(int64_t *)omTensorGetDataPtr(address);
  if (context->status != OMEP_OK) return;
  omep_tensor inputs[count + 1];
  for (int input = 0; input < count; input++) inputs[input] = view_of(operands[input]);
  context->result = result;
  context->status = calls[index].run(&context->runtime, context->states[index], inputs);
}

static int prepare_kernel(omep_runtime *runtime, const kernel_call *call,
                          const omep_tensor *weights, void **state) {
  omep_tensor own[call->weight_count + 1];
  for (int weight = 0; weight < call->weight_count; weight++)
    own[weight] = weights[call->weights[weight]];
  return call->prepare(runtime, own, state);
}

#endif
