/* What the generated region.h is written in: a table of stages, and a guard for each. */
#ifndef OMEP_ONNX_MLIR_GUARD_H
#define OMEP_ONNX_MLIR_GUARD_H

#include "om_tensor.h"
#include "region_abi.h"

/* ONNX's numbers, which are onnx-mlir's too. */
enum { TYPE_INT32 = 6, TYPE_INT64 = 7 };

/* A place in a run's table of values. The region's inputs come first. */
typedef struct {
  int type, item_bytes, rank;
} slot;

typedef struct {
  /* The sizes of the stage's outputs, and then of its blanks; -1 where the data decides. */
  int64_t *shapes;
  /* Why the guard failed. If it passed: why onnx-mlir's code must not run, if so. */
  const char *message;
} verdict;

typedef struct {
  int (*guard)(const omep_tensor *values, int64_t *s, verdict *result);
  OMTensorList *(*run)(OMTensorList *);
  int input_count;
  const int *inputs;
  int output_count;
  const int *outputs;
  int blank_count;
  const int *blanks; /* inputs that only tell a shape, and whose elements nothing reads */
} stage;

static double memory_bytes(void);

#define FAIL_UNLESS(condition, status, text) \
  if (!(condition)) return result->message = (text), (status)
#define REQUIRE(condition, text) FAIL_UNLESS(condition, OMEP_FAIL, text)
#define REQUIRE_ARGUMENT(condition, text) FAIL_UNLESS(condition, OMEP_INVALID_ARGUMENT, text)
#define REQUIRE_ROOM(bytes, text) REQUIRE((bytes) <= memory_bytes(), text)
#define REQUIRE_WITHIN(tensor, type, count, ranges, text) \
  REQUIRE_ARGUMENT(is_within(tensor, type, count, ranges), text)
#define LIMIT(condition, text) \
  if (!(condition) && !result->message) result->message = (text)

static inline int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t maximum(int64_t a, int64_t b) { return a < b ? b : a; }

/* Neither division traps, for a size may be computed before its divisor is checked. */
static inline int64_t truncdiv(int64_t a, int64_t b) { return b == -1 ? -a : b ? a / b : 0; }
static inline int64_t floordiv(int64_t a, int64_t b) {
  int64_t quotient = truncdiv(a, b);
  return quotient - (b && quotient * b != a && (a < 0) != (b < 0));
}

static inline int64_t element_count(const omep_tensor *tensor) {
  int64_t count = 1;
  for (int64_t axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
  return count;
}

/* The tensor holds int64, int32 or bool. */
static inline int64_t integer_at(const omep_tensor *tensor, int type, int64_t index) {
  typedef int64_t __attribute__((aligned(1))) any_int64;
  typedef int32_t __attribute__((aligned(1))) any_int32;
  if (type == TYPE_INT64) return ((const any_int64 *)tensor->data)[index];
  if (type == TYPE_INT32) return ((const any_int32 *)tensor->data)[index];
  return ((const uint8_t *)tensor->data)[index] != 0;
}

/* Whether the elements lie in the half-open ranges, which are used in turn. */
static inline int is_within(const omep_tensor *tensor, int type, int count, const int64_t *ranges) {
  int64_t size = element_count(tensor);
  for (int64_t first = 0; first < size; first += count)
    for (int range = 0; range < count; range++) {
      int64_t index = integer_at(tensor, type, first + range);
      if (index < ranges[2 * range] || index >= ranges[2 * range + 1]) return 0;
    }
  return 1;
}

static inline int has_zero(const omep_tensor *tensor, int type) {
  for (int64_t index = element_count(tensor); index--;)
    if (!integer_at(tensor, type, index)) return 1;
  return 0;
}

#endif
