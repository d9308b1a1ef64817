#include "misc/scatter.h"

#define FOR_RUNS(T, ...)                                         \
  for (int64_t run = 0; run < s->runs; run++) {                  \
    T *to = (T *)s->to + s->offsets[run];                        \
    const T *from = (const T *)s->updates + run * s->run_length; \
    __VA_ARGS__                                                  \
  }

#define REPLACE(T)                                              \
  FOR_RUNS(T, {                                                 \
    if (s->run_length == 1) *to = *from;                        \
    else __builtin_memcpy(to, from, s->run_length * sizeof(T)); \
  })

#define COMBINE(T, function)                                                            \
  FOR_RUNS(T, {                                                                         \
    if (s->run_length == 1) {                                                           \
      *to = function##_##T(*to, *from)[0];                                              \
      continue;                                                                         \
    }                                                                                   \
    FOR_VECTORS(i, 0, s->run_length, {                                                  \
      store_##T(to + i, n, function##_##T(load_##T(to + i, n), load_##T(from + i, n))); \
    })                                                                                  \
  })

#define DEFINE_COMBINE(T)                               \
  static void combine_##T(const omep_scatter_args *s) { \
    if (s->mode == SCATTER_ADD) COMBINE(T, add)         \
    if (s->mode == SCATTER_MUL) COMBINE(T, mul)         \
    if (s->mode == SCATTER_MAX) COMBINE(T, max)         \
    if (s->mode == SCATTER_MIN) COMBINE(T, min)         \
  }

DEFINE_COMBINE(f32)
DEFINE_COMBINE(f64)
DEFINE_COMBINE(i32)
DEFINE_COMBINE(i64)

int omep_scatter(omep_runtime *rt, const omep_scatter_args *s) {
  if (s->run_length == 0) return OMEP_OK;
  if (s->mode == SCATTER_REPLACE) {
    if (s->element_bytes == 1) REPLACE(u8)
    if (s->element_bytes == 2) REPLACE(u16)
    if (s->element_bytes == 4) REPLACE(u32)
    if (s->element_bytes == 8) REPLACE(u64)
  } else if (s->element_bytes == 4) {
    (s->is_float ? combine_f32 : combine_i32)(s);
  } else {
    (s->is_float ? combine_f64 : combine_i64)(s);
  }
  return OMEP_OK;
}
