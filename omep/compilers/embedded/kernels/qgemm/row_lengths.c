#include "qgemm/row_lengths.h"

#define SEGMENT_BYTES (4 * SEGMENT)
#define ROWS_PER_UNIT 32

/* These have one size on every CPU, as a group has. */
typedef uint8_t bytes16 __attribute__((ext_vector_type(16), aligned(1)));
typedef int16_t shorts16 __attribute__((ext_vector_type(16)));
typedef int32_t ints8 __attribute__((ext_vector_type(8)));
typedef int32_t ints16 __attribute__((ext_vector_type(16)));
typedef float floats16 __attribute__((ext_vector_type(16)));

/* The even lanes belong to a word's first sum, and the odd lanes to its second. */
INLINE ints8 squares_of(const uint8_t *from, int16_t zero) {
  const shorts16 centred = CONVERT(*(const bytes16 *)from, shorts16) - zero;
  ints8 squares;
  __asm__("vpmaddwd %1, %1, %0" : "=x"(squares) : "x"(centred));
  return squares;
}

INLINE omep_lengths measure(const uint8_t *from, int16_t zero) {
  ints8 g[4];
  UNROLL for (int i = 0; i < 4; i++) {
    g[i] = squares_of(from + i * 4 * GROUP, zero) + squares_of(from + i * 4 * GROUP + 16, zero);
  }
#define FOLD_PAIRS(x, y)                                    \
  __builtin_shufflevector(x, y, 0, 1, 8, 9, 4, 5, 12, 13) + \
      __builtin_shufflevector(x, y, 2, 3, 10, 11, 6, 7, 14, 15)
  const ints8 first = FOLD_PAIRS(g[0], g[1]), second = FOLD_PAIRS(g[2], g[3]);
  ints16 squares;
  squares.lo.lo = first.lo + first.hi, squares.lo.hi = second.lo + second.hi;
  squares.hi.lo = squares.s0145 + squares.s2367;
  squares.hi.hi = squares.s8989 + squares.sabab;
  const floats16 roots = __builtin_elementwise_sqrt(CONVERT(squares, floats16));
  omep_lengths lengths = CONVERT(CONVERT(roots, ints16) + 1, omep_lengths);
  lengths.sef = zero;
  return lengths;
}

static void measure_rows(const void *context, int64_t unit) {
  const omep_row_lengths_args *m = context;
  const int64_t first = unit * ROWS_PER_UNIT, end = min_size(first + ROWS_PER_UNIT, m->rows);
  const int64_t whole = m->depth / SEGMENT, rest = m->depth % SEGMENT * 4;
  const uint8_t *from = m->a + first * m->depth * 4, *all_end = m->a + m->rows * m->depth * 4;
  const int16_t zero = *m->zero;
  omep_lengths *to = m->lengths + first * ceil_div(m->depth, SEGMENT);
  typedef uint8_t segment_bytes __attribute__((ext_vector_type(SEGMENT_BYTES)));
  segment_bytes is_used, last = 0;
  for (int i = 0; i < SEGMENT_BYTES; i++) ((uint8_t *)&is_used)[i] = i < rest ? 255 : 0;
  for (int64_t row = first; row < end; row++, from += rest) {
    ROLLED for (int64_t i = 0; i < whole; i++, from += SEGMENT_BYTES) *to++ = measure(from, zero);
    if (!rest) continue;
    /* A copy of constant size is much the faster, where it stays within A. */
    if (all_end - from >= SEGMENT_BYTES) __builtin_memcpy(&last, from, SEGMENT_BYTES);
    else __builtin_memcpy(&last, from, rest);
    last = (last & is_used) | ((segment_bytes)(uint8_t)zero & ~is_used);
    *to++ = measure((const uint8_t *)&last, zero);
  }
}

int omep_row_lengths(omep_runtime *rt, const omep_row_lengths_args *m) {
  if (!is_bounded(rt, m->rows)) return OMEP_OK;
  const int64_t cycles = ROWS_PER_UNIT * ceil_div(m->depth, SEGMENT) * 20;
  omep_parallel(rt, measure_rows, m, ceil_div(m->rows, ROWS_PER_UNIT), cycles);
  return OMEP_OK;
}
