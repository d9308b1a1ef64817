#include "misc/scan.h"

#define DEFINE_SCAN(T)                                                                            \
  static void scan_##T(const void *context, int64_t unit) {                                       \
    const omep_scan_args s = *(const omep_scan_args *)context;                                    \
    const int64_t step = s.is_reversed ? -s.inner : s.inner;                                      \
    const int64_t first = (unit * s.length + (s.is_reversed ? s.length - 1 : 0)) * s.inner;       \
    T *to = (T *)s.to + first;                                                                    \
    const T *from = (const T *)s.from + first;                                                    \
    for (int64_t i = 0; i < s.inner; i++) to[i] = s.is_exclusive ? s.multiplies : from[i];        \
    if (!s.is_exclusive) from += step;                                                            \
    if (s.inner == 1) {                                                                           \
      T total = *to;                                                                              \
      for (int64_t left = s.length - 1; left > 0; left--, from += step) {                         \
        *(to += step) = total = s.multiplies ? total * *from : total + *from;                     \
      }                                                                                           \
      return;                                                                                     \
    }                                                                                             \
    for (int64_t left = s.length - 1; left > 0; left--, from += step, to += step) {               \
      FOR_VECTORS(i, 0, s.inner, {                                                                \
        const v##T total = load_##T(to + i, n), next = load_##T(from + i, n);                     \
        store_##T(to + step + i, n, s.multiplies ? total * next : total + next);                  \
      })                                                                                          \
    }                                                                                             \
  }

DEFINE_SCAN(f32)
DEFINE_SCAN(f64)
DEFINE_SCAN(i32)
DEFINE_SCAN(i64)

int omep_scan(omep_runtime *rt, const omep_scan_args *s) {
  if (s->length == 0 || s->inner == 0) return OMEP_OK;
  void (*const scans[2][2])(const void *, int64_t) = {{scan_i32, scan_i64}, {scan_f32, scan_f64}};
  omep_parallel(rt, scans[s->is_float][s->element_bytes == 8], s, s->outer,
                4 * s->length * ceil_div(s->inner, LANES));
  return OMEP_OK;
}
