/* region_abi.h over onnx-mlir's C ABI. It is built once for each region, with its region.h. */
#include <unistd.h>

#include "calls.h"
#include "guard.h"
#include "openmp.h"
#include "region.h"
#include "slack.h"

enum { NOTHING_TO_RUN = -1, NO_RESULT = -1, SMALLEST_PAGE = 4096 };

typedef struct {
  omep_tensor values[SLOT_COUNT + 1];
  int64_t sizes[SIZE_COUNT + 1];
  int64_t shapes[SHAPE_COUNT + 1];
  /* An output may be a view of an earlier one, so all live until the run ends. */
  OMTensorList *results[STAGE_COUNT];
  call_context context;
  int64_t context_address;
} run_state;

/* Stands for the data of an empty tensor. */
static const int64_t nothing[VECTOR_ELEMENTS];

static double memory_bytes(void) {
  static _Atomic long pages;
  if (!pages) pages = sysconf(_SC_PHYS_PAGES);
  return (double)pages * getpagesize();
}

/* An omep_status, or NOTHING_TO_RUN if every output is empty. */
static int check_stage(const stage *own, const omep_tensor *values, int64_t *sizes,
                       verdict *result) {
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

/* It leaves a result as it is if it has none to give, and so does Python. */
static void run_natively(const stage *own, run_state *state, int index, omep_tensor *results) {
  OMTensorList *inputs = wrap_inputs(own, state->values);
  if (!inputs) return;
  OMTensorList *outputs = state->results[index] = own->run(inputs);
  omTensorListDestroy(inputs);
  if (!outputs) return;
  leave_one_owner(outputs);
  if (omTensorListGetSize(outputs) != own->output_count) return;
  for (int output = 0; output < own->output_count; output++) {
    const OMTensor *tensor = omTensorListGetOmtByIndex(outputs, output);
    if (omTensorGetDataType(tensor) == slots[own->outputs[output]].type)
      results[output] = view_of(tensor);
  }
}

/* With om_pyrt, Python runs the stages of this thread's runs. */
typedef void stage_runner(int index, const omep_tensor *values, omep_tensor *results);
static _Thread_local stage_runner *python_runner;
void omep_onnx_mlir_set_runner(stage_runner *runner) { python_runner = runner; }

/* Whether the result is as the guard foresaw it. */
static int take_result(const omep_tensor *result, omep_tensor *value) {
  if (result->rank != value->rank) return 0;
  for (int64_t axis = 0; axis < value->rank; axis++) {
    const int64_t size = result->shape[axis];
    if (size < 0 || (value->shape[axis] >= 0 && value->shape[axis] != size)) return 0;
  }
  value->shape = result->shape;
  if (element_count(value)) value->data = result->data;
  return 1;
}

static void take_shapes(int count, const int *places, omep_tensor *values, int64_t **shapes) {
  for (int i = 0; i < count; i++) {
    values[places[i]] = (omep_tensor){nothing, *shapes, slots[places[i]].rank};
    *shapes += slots[places[i]].rank;
  }
}

static int run_stage(omep_runtime *runtime, run_state *state, int index, int64_t **shapes) {
  const stage *own = &stages[index];
  verdict result = {*shapes, 0};
  int status = check_stage(own, state->values, state->sizes, &result);
  if (status > OMEP_OK) return runtime->fail(runtime, status, result.message);
  take_shapes(own->output_count, own->outputs, state->values, shapes);
  take_shapes(own->blank_count, own->blanks, state->values, shapes);
  if (status == NOTHING_TO_RUN) return OMEP_OK;

  omep_tensor results[own->output_count];
  for (int output = 0; output < own->output_count; output++) results[output].rank = NO_RESULT;
  openmp_runtime = runtime;
  if (python_runner) python_runner(index, state->values, results);
  else run_natively(own, state, index, results);
  openmp_runtime = 0;
  if (state->context.status != OMEP_OK) return state->context.status;
  for (int output = 0; output < own->output_count; output++) {
    if (results[output].rank == NO_RESULT)
      return runtime->fail(runtime, OMEP_FAIL, "onnx-mlir's code rejected its inputs");
    if (!take_result(&results[output], &state->values[own->outputs[output]]))
      return runtime->fail(runtime, OMEP_FAIL,
                           "onnx-mlir's code made an output of the wrong shape");
  }
  return OMEP_OK;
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
  void **states = *state = runtime->keep(runtime, CALL_COUNT * sizeof *states);
  int status = states ? OMEP_OK : OMEP_NO_MEMORY;
  for (int index = 0; index < CALL_COUNT && status == OMEP_OK; index++)
    status = prepare_kernel(runtime, &calls[index], weights, &states[index]);
  return status;
}

int omep_region_run(omep_runtime *runtime, const void *prepared, const omep_tensor *inputs) {
  run_state *state = runtime->allocate(runtime, sizeof *state);
  if (!state) return OMEP_NO_MEMORY;
  __builtin_memset(state->results, 0, sizeof state->results);
  state->context = context_for(runtime, prepared);
  state->context_address = (int64_t)(uintptr_t)&state->context;
  state->values[CONTEXT_SLOT] = (omep_tensor){&state->context_address, (const int64_t[]){1}, 1};
  int64_t *shapes = state->shapes;
  int status = take_inputs(runtime, inputs, state->values);
  for (int index = 0; index < STAGE_COUNT && status == OMEP_OK; index++)
    status = run_stage(runtime, state, index, &shapes);
  if (status == OMEP_OK) status = give_outputs(runtime, state->values);
  for (int index = 0; index < STAGE_COUNT; index++)
    if (state->results[index]) omTensorListDestroy(state->results[index]);
  return status;
}
