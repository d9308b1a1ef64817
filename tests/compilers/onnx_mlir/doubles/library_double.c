/* A double of a library that onnx-mlir builds. Whatever the model, it negates one float vector. */
#include <stdint.h>
#include <stdlib.h>

typedef struct {
  void *data;
  int64_t shape[8], rank, owning;
  int type;
} OMTensor;
typedef struct {
  OMTensor *tensors[4];
  int64_t count;
} OMTensorList;

/* What tests set and read. */
enum { BEHAVE, RETURN_NULL, WRONG_SHAPE, TWO_OWNERS, AS_CLANG };
int double_mode;
_Atomic int double_live_blocks, double_calls, double_members;
void *double_last_input;

static void *take(size_t bytes) { return double_live_blocks++, calloc(1, bytes + 1); }
static void give_back(void *block) { double_live_blocks--, free(block); }

OMTensor *omTensorCreate(void *data, const int64_t *shape, int64_t rank, int type) {
  OMTensor *tensor = take(sizeof *tensor);
  *tensor = (OMTensor){data, {shape[0]}, rank, 0, type};
  return tensor;
}
void omTensorDestroy(OMTensor *tensor) {
  if (tensor->owning) give_back(tensor->data);
  give_back(tensor);
}
OMTensorList *omTensorListCreate(OMTensor **tensors, int64_t count) {
  OMTensorList *list = take(sizeof *list);
  for (; list->count < count; list->count++) list->tensors[list->count] = tensors[list->count];
  return list;
}
void omTensorListDestroy(OMTensorList *list) {
  while (list->count) omTensorDestroy(list->tensors[--list->count]);
  give_back(list);
}
void *omTensorGetDataPtr(const OMTensor *tensor) { return tensor->data; }
void *omTensorGetAllocatedPtr(const OMTensor *tensor) { return tensor->data; }
const int64_t *omTensorGetShape(const OMTensor *tensor) { return tensor->shape; }
int64_t omTensorGetRank(const OMTensor *tensor) { return tensor->rank; }
int omTensorGetDataType(const OMTensor *tensor) { return tensor->type; }
int64_t omTensorGetOwning(const OMTensor *tensor) { return tensor->owning; }
void omTensorSetOwning(OMTensor *tensor, int64_t owning) { tensor->owning = owning; }
int64_t omTensorListGetSize(const OMTensorList *list) { return list->count; }
OMTensor *omTensorListGetOmtByIndex(const OMTensorList *list, int64_t i) {
  return list->tensors[i];
}

void __kmpc_fork_call(void *, int32_t, void (*)(), ...);
void __kmpc_serialized_parallel(void *, int32_t);
void __kmpc_end_serialized_parallel(void *, int32_t);
void __kmpc_for_static_init_4(void *, int32_t, int32_t, int32_t *, int32_t *, int32_t *, int32_t *,
                              int32_t, int32_t);
void __kmpc_for_static_init_8u(void *, int32_t, int32_t, int32_t *, uint64_t *, uint64_t *,
                               int64_t *, int64_t, int64_t);

/* Subtracts, so that an element which two members visit comes out wrong. */
static void negate_share(int32_t *thread, int32_t *bound, void *captures) {
  OMTensor **pair = captures;
  uint64_t lower = 0, upper = pair[0]->shape[0] - 1;
  int64_t stride;
  int32_t is_last;
  __kmpc_for_static_init_8u(0, *thread, 34, &is_last, &lower, &upper, &stride, 1, 0);
  for (uint64_t i = 0; i < upper - lower + 1; i++)
    ((float *)pair[1]->data)[lower + i] -= ((float *)pair[0]->data)[lower + i];
  double_members++;
}

/* As clang compiles NNPA's runtime: an argument for each capture, counters of 32 bits, and loops
 * within loops, of which the inner one's `if` clause is false. */
static void negate_columns(int32_t *thread, int32_t *bound, float *x, float *y) {
  int32_t lower = 0, upper = 1, stride, is_last;
  __kmpc_for_static_init_4(0, *thread, 34, &is_last, &lower, &upper, &stride, 1, 1);
  for (int32_t i = lower; i <= upper; i++) y[i] -= x[i];
}
static void negate_rows(int32_t *thread, int32_t *bound, float *x, void *a, void *b, void *c,
                        void *d, void *e, void *f, int64_t *count, float *y) {
  int32_t lower = 0, upper = *count / 2 - 1, stride, is_last;
  __kmpc_for_static_init_4(0, *thread, 34, &is_last, &lower, &upper, &stride, 1, 1);
  for (int32_t row = lower; row <= upper; row++) {
    __kmpc_serialized_parallel(0, *thread);
    negate_columns(thread, bound, x + 2 * row, y + 2 * row);
    __kmpc_end_serialized_parallel(0, *thread);
  }
  double_members++;
}

OMTensorList *double_entry(OMTensorList *inputs) {
  OMTensor *x = inputs->tensors[0], *outputs[2];
  double_calls++, double_members = 0, double_last_input = x->data;
  if (double_mode == RETURN_NULL) return 0;
  void *data = take(x->shape[0] * sizeof(float));
  int count = double_mode == TWO_OWNERS ? 2 : 1;
  for (int i = 0; i < count; i++) {
    outputs[i] = omTensorCreate(data, x->shape, 1, x->type);
    outputs[i]->owning = 1;
  }
  if (double_mode == AS_CLANG)
    __kmpc_fork_call(0, 9, negate_rows, x->data, x, x, x, x, x, x, x->shape, data);
  else __kmpc_fork_call(0, 1, negate_share, (OMTensor *[]){x, outputs[0]});
  outputs[0]->shape[0] -= double_mode == WRONG_SHAPE;
  return omTensorListCreate(outputs, count);
}
