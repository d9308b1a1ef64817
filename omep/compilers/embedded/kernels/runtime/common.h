/* What tuned kernels and generated code share. */
#ifndef OMEP_COMMON_H
#define OMEP_COMMON_H

#include "simd/functions.h"
#include "region_abi.h"

INLINE int64_t min_size(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max_size(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/* The size of the fewest, most even parts that are multiples of `unit` and about `most` at most. */
INLINE int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = max_size(ceil_div(total, unit), 1);
  return ceil_div(units, ceil_div(units, max_size(most / unit, 1))) * unit;
}

/* A precondition. The tests build kernels that check them. */
#ifdef OMEP_ASSERTS
#define ASSERT(condition) ((condition) ? (void)0 : __builtin_trap())
#else
#define ASSERT(condition) (void)0
#endif

#define ALIGNED __attribute__((aligned(64)))

typedef union {
  void *pointer;
  int64_t size;
} omep_arg;

/* A generated loop over a block of rows and columns; `first` is a multiple of LANES. As an
 * epilogue it reads the block from `tile`, with `tile_row` elements between rows, and either
 * updates it there or stores its results elsewhere. */
typedef struct {
  void (*run)(const omep_arg *args, void *tile, int64_t tile_row, int64_t row, int64_t row_end,
              int64_t first, int64_t end);
  const omep_arg *args;
} omep_loop;

INLINE void omep_finish(const omep_loop *epilogue, void *tile, int64_t tile_row, int64_t row,
                        int64_t rows, int64_t column, int64_t columns) {
  if (!epilogue->run) return;
  epilogue->run(epilogue->args, tile, tile_row, row, row + rows, column, column + columns);
}

/* Turns a row-major position among some sizes into an offset. */
typedef struct {
  int64_t rank;
  const int64_t *sizes, *strides;
} omep_batch;

INLINE int64_t batch_offset(const omep_batch *batch, int64_t position) {
  int64_t offset = 0;
  ROLLED for (int64_t axis = batch->rank - 1; axis > 0; axis--) {
    offset += position % batch->sizes[axis] * batch->strides[axis];
    position /= batch->sizes[axis];
  }
  return batch->rank ? offset + position * batch->strides[0] : 0;
}

/* Calls work(context, unit) for each unit, on several threads if that pays. `cycles` is roughly
 * what one unit takes. */
void omep_parallel(omep_runtime *rt, void (*work)(const void *context, int64_t unit),
                   const void *context, int64_t units, int64_t cycles);

/* How many threads work of this many cycles can keep busy. */
int64_t omep_useful_threads(const omep_runtime *rt, double cycles);

/* `cycles` is for one vector. A row may be cut unless the loop reduces along it. */
void omep_run_loop(omep_runtime *rt, omep_loop loop, int64_t rows, int64_t columns, int64_t cycles,
                   bool may_cut_rows);

/* Scratch for a tensor, or null with the failure recorded. */
void *omep_scratch(omep_runtime *rt, int64_t element_bytes, int64_t rank, const int64_t *sizes);
/* The same for memory that lasts as long as the region. */
void *omep_kept(omep_runtime *rt, int64_t element_bytes, int64_t rank, const int64_t *sizes);

/* Records a message whose %lld's are the values, of which there are OMEP_MESSAGE_VALUES. */
#define OMEP_MESSAGE_VALUES 4
int omep_fail(omep_runtime *rt, int status, const char *format, const int64_t *values);

/* Symbolic sizes at run time. */
int64_t omep_floordiv(int64_t a, int64_t b);
int64_t omep_truncdiv(int64_t a, int64_t b);
int64_t omep_broadcast(int64_t count, const int64_t *sizes);
int64_t omep_fits(int64_t count, const int64_t *sizes);

#endif
