#include "misc/scan.h"

/* Columns whose running totals stay in the L1 cache. */
#define STRIP 1024
/* Short scans go to a thread many at a time, in units of about this many elements. */
#define UNIT_ELEMENTS 4096

typedef struct {
  omep_scan_args args;
  /* A unit has so many of the outer rows, and one of so many strips of the inner columns. */
  int64_t rows, strips;
} scan_job;

/* Totals are of the type Total, and rounded to T as they are stored. */
#define DEFINE_SCAN(name, T, Total, operator, identity)                                           \
  INLINE void name##_run(T *to, const T *from, int64_t step, int64_t length, bool is_exclusive) { \
    Total total = identity;                                                                       \
    ROLLED for (; length > 0; length--, to += step, from += step) {                               \
      const Total next = total operator(Total) * from;                                            \
      *to = (T)(is_exclusive ? total : next), total = next;                                       \
    }                                                                                             \
  }                                                                                               \
                                                                                                  \
  INLINE void name##_strip(T *to, const T *from, int64_t step, int64_t length, bool is_exclusive, \
                           int64_t width) {                                                       \
    v##Total totals[STRIP / LANES];                                                               \
    for (int64_t done = 0; done < length; done++, to += step, from += step) {                     \
      FOR_VECTORS(i, 0, width, {                                                                  \
        v##Total *place = &totals[(uint64_t)i / LANES], total = done ? *place : identity;         \
        *place = total operator CONVERT(load_##T(from + i, n), v##Total);                         \
        store_##T(to + i, n, CONVERT(is_exclusive ? total : *place, v##T));                       \
      })                                                                                          \
    }                                                                                             \
  }                                                                                               \
                                                                                                  \
  static void name(const void *context, int64_t unit) {                                           \
    const scan_job job = *(const scan_job *)context;                                              \
    const omep_scan_args s = job.args;                                                            \
    const int64_t step = s.is_reversed ? -s.inner : s.inner;                                      \
    const int64_t top = unit / job.strips * job.rows, left = unit % job.strips * STRIP;           \
    for (int64_t row = top; row < min_size(top + job.rows, s.outer); row++) {                     \
      const int64_t first =                                                                       \
          (row * s.length + (s.is_reversed ? s.length - 1 : 0)) * s.inner + left;                 \
      T *to = (T *)s.to + first;                                                                  \
      const T *from = (const T *)s.from + first;                                                  \
      if (s.inner > 1) {                                                                          \
        name##_strip(to, from, step, s.length, s.is_exclusive, min_size(STRIP, s.inner - left));  \
      } else if (s.is_exclusive) {                                                                \
        name##_run(to, from, step, s.length, true);                                               \
      } else {                                                                                    \
        name##_run(to, from, step, s.length, false);                                              \
      }                                                                                           \
    }                                                                                             \
  }

/* A long sum would lose its small terms in float32. */
DEFINE_SCAN(sum_f32, f32, f64, +, 0)
DEFINE_SCAN(sum_f64, f64, f64, +, 0)
DEFINE_SCAN(sum_i32, i32, i32, +, 0)
DEFINE_SCAN(sum_i64, i64, i64, +, 0)
DEFINE_SCAN(product_f32, f32, f32, *, 1)
DEFINE_SCAN(product_f64, f64, f64, *, 1)
DEFINE_SCAN(product_i32, i32, i32, *, 1)
DEFINE_SCAN(product_i64, i64, i64, *, 1)

int omep_scan(omep_runtime *rt, const omep_scan_args *s) {
  if (s->length == 0 || s->inner == 0) return OMEP_OK;
  static void (*const scans[2][2][2])(const void *, int64_t) = {
      {{sum_i32, sum_i64}, {sum_f32, sum_f64}},
      {{product_i32, product_i64}, {product_f32, product_f64}}};
  const int64_t width = min_size(s->inner, STRIP);
  const scan_job job = {*s, ceil_div(UNIT_ELEMENTS, s->length * width), ceil_div(s->inner, STRIP)};
  omep_parallel(rt, scans[s->multiplies][s->is_float][s->element_bytes == 8], &job,
                ceil_div(s->outer, job.rows) * job.strips,
                4 * job.rows * s->length * ceil_div(width, LANES));
  return OMEP_OK;
}
