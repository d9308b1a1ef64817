/* region_abi.h over onnx-mlir's C ABI. It is built once for each region, with its region.h. */
#include <unistd.h>

#include "guard.h"
#include "openmp.h"
#include "region.h"
#include "slack.h"

/* Every library that onnx-mlir links holds these. */
OMTensor *omTensorCreate(void *data, const int64_t *shape, int64_t rank, int type);
void omTensorDestroy(OMTensor *);
void *omTensorGetDataPtr(const OMTensor *);
void *omTensorGetAllocatedPtr(const OMTensor *);
const int64_t *omTensorGetShape(const OMTensor *);
int64_t omTensorGetRank(const OMTensor *);
int omTensorGetDataType(const OMTensor *);
int64_t omTensorGetOwning(const OMTensor *);
void omTensorSetOwning(OMTensor *, int64_t owning);
OMTensorList *omTensorListCreate(OMTensor **tensors, int64_t count);
void omTensorListDestroy(OMTensorList *);
int64_t omTensorListGetSize(const OMTensorList *);
OMTensor *omTensorListGetOmtByIndex(const OMTensorList *, int64_t index);

enum { NOTHING_TO_RUN = -1, SMALLEST_PAGE = 4096 };

typedef struct {
  omep_tensor values[SLOT_COUNT + 1];
  int64_t sizes[SIZE_COUNT + 1];
  int64_t shapes[SHAPE_COUNT + 1];
  /* An output may be a view of an earlier one, so all live until the run ends. */
  OMTensorList *results[STAGE_COUNT];
} run_state;

/* Stands for the data of an empty tensor. */
static const int64_t nothing[VECTOR_ELEMENTS];

static double memory_bytes(void) {
  static _Atomic long pages;
  if (!pages) pages = sysconf(_SC_PHYS_PAGES);
  return (double)pages * getpagesize();
}

/* An omep_status, or NOTHING_TO_RUN if every output is empty. om_pyrt's runs call this too. */
int omep_onnx_mlir_check(int index, const omep_tensor *values, int64_t *sizes, verdict *result) {
  const stage *own = &stages[index];
  result->message = 0;
  int status = own->guard(values, sizes, result), has_work = 0;
  if (status != OMEP_OK) return status;
  const int64_t *size = result->shapes;
  for (int output = 0; output < own->output_count; output++) {
    int is_empty = 0, is_open = 0;
    for (int axis = 0; axis < slots[own->outputs[output]].rank; axis++, size++)
      is_empty |= *size == 0, is_open |= *size < 0;
    has_work |= is_open || !is_empty;
  }
  return !has_work ? NOTHING_TO_RUN : result->message ? OMEP_FAIL : OMEP_OK;
}

static OMTensorList *wrap_inputs(const stage *own, const omep_tensor *values) {
  OMTensor *tensors[own->input_count + 1];
  int made = 0;
  for (; made < own->input_count; made++) {
    const omep_tensor *value = &values[own->inputs[made]];
    int type = slots[own->inputs[made]].type;
    tensors[made] = omTensorCreate((void *)value->data, value->shape, value->rank, type);
    if (!tensors[made]) break;
  }
  OMTensorList *list = made == own->input_count ? omTensorListCreate(tensors, made) : 0;
  while (!list && made) omTensorDestroy(tensors[--made]);
  return list;
}

/* Two outputs that view one block may both claim it. */
static void leave_one_owner(OMTensorList *outputs) {
  for (int64_t later = 1; later < omTensorListGetSize(outputs); later++)
    for (int64_t earlier = 0; earlier < later; earlier++) {
      OMTensor *first = omTensorListGetOmtByIndex(outputs, earlier);
      OMTensor *second = omTensorListGetOmtByIndex(outputs, later);
      if (omTensorGetOwning(first) &&
          omTensorGetAllocatedPtr(first) == omTensorGetAllocatedPtr(second))
        omTensorSetOwning(second, 0);
    }
}

/* Whether the outputs are as the guard foresaw them. */
static int unwrap_outputs(const stage *own, OMTensorList *outputs, omep_tensor *values) {
  if (omTensorListGetSize(outputs) != own->output_count) return 0;
  for (int output = 0; output < own->output_count; output++) {
    OMTensor *tensor = omTensorListGetOmtByIndex(outputs, output);
    omep_tensor *value = &values[own->outputs[output]];
    if (omTensorGetRank(tensor) != value->rank) return 0;
    if (omTensorGetDataType(tensor) != slots[own->outputs[output]].type) return 0;
    const int64_t *shape = omTensorGetShape(tensor);
    for (int64_t axis = 0; axis < value->rank; axis++)
      if (shape[axis] < 0 || (value->shape[axis] >= 0 && value->shape[axis] != shape[axis]))
        return 0;
    value->shape = shape;
    if (element_count(value)) value->data = omTensorGetDataPtr(tensor);
  }
  return 1;
}

static int run_stage(omep_runtime *runtime, run_state *state, int index, int64_t **shapes) {
  const stage *own = &stages[index];
  verdict result = {*shapes, 0};
  int status = omep_onnx_mlir_check(index, state->values, state->sizes, &result);
  if (status > OMEP_OK) return runtime->fail(runtime, status, result.message);
  for (int output = 0; output < own->output_count; output++) {
    int rank = slots[own->outputs[output]].rank;
    state->values[own->outputs[output]] = (omep_tensor){nothing, *shapes, rank};
    *shapes += rank;
  }
  if (status == NOTHING_TO_RUN) return OMEP_OK;

  OMTensorList *inputs = wrap_inputs(own, state->values);
  if (!inputs) return runtime->fail(runtime, OMEP_NO_MEMORY, "no memory for onnx-mlir's inputs");
  openmp_runtime = runtime;
  OMTensorList *outputs = state->results[index] = own->run(inputs);
  openmp_runtime = 0;
  omTensorListDestroy(inputs);
  if (!outputs) return runtime->fail(runtime, OMEP_FAIL, "onnx-mlir's code rejected its inputs");
  leave_one_owner(outputs);
  if (unwrap_outputs(own, outputs, state->values)) return OMEP_OK;
  return runtime->fail(runtime, OMEP_FAIL, "onnx-mlir's code made an output of the wrong shape");
}

/* Inputs are used where they lie, unless they are misaligned even for one element, or a vector
 * loop could run off their last page. */
static int take_inputs(omep_runtime *runtime, const omep_tensor *inputs, omep_tensor *values) {
  for (int input = 0; input < INPUT_COUNT; input++) {
    values[input] = inputs[input];
    size_t count = (size_t)element_count(&inputs[input]), item = slots[input].item_bytes;
    size_t bytes = count * item, reach = (count + -count % VECTOR_ELEMENTS) * item;
    uintptr_t start = (uintptr_t)inputs[input].data;
    if (!bytes) {
      values[input].data = nothing;
    } else if (start % item ||
               (start + bytes - 1) / SMALLEST_PAGE != (start + reach - 1) / SMALLEST_PAGE) {
      void *copy = runtime->allocate(runtime, reach);
      if (!copy) return OMEP_NO_MEMORY;
      values[input].data = __builtin_memcpy(copy, inputs[input].data, bytes);
    }
  }
  return OMEP_OK;
}

static int give_outputs(omep_runtime *runtime, const omep_tensor *values) {
  for (int output = 0; output < OUTPUT_COUNT; output++) {
    const omep_tensor *value = &values[region_outputs[output]];
    void *target = runtime->output(runtime, output, value->shape, value->rank);
    if (!target) return OMEP_NO_MEMORY;
    size_t bytes = (size_t)element_count(value) * slots[region_outputs[output]].item_bytes;
    __builtin_memcpy(target, value->data, bytes);
  }
  return OMEP_OK;
}

int omep_region_abi(void) { return OMEP_ABI_VERSION; }

int omep_region_prepare(omep_runtime *runtime, const omep_tensor *weights, void **state) {
  *state = 0;
  return OMEP_OK;
}

int omep_region_run(omep_runtime *runtime, const void *prepared, const omep_tensor *inputs) {
  run_state *state = runtime->allocate(runtime, sizeof *state);
  if (!state) return OMEP_NO_MEMORY;
  __builtin_memset(state->results, 0, sizeof state->results);
  int64_t *shapes = state->shapes;
  int status = take_inputs(runtime, inputs, state->values);
  for (int index = 0; index < STAGE_COUNT && status == OMEP_OK; index++)
    status = run_stage(runtime, state, index, &shapes);
  if (status == OMEP_OK) status = give_outputs(runtime, state->values);
  for (int index = 0; index < STAGE_COUNT; index++)
    if (state->results[index]) omTensorListDestroy(state->results[index]);
  return status;
}
