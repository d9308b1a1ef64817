/* Vectors of OMEP_LANES elements of each type, and ways to move them. `n` is how many lanes are
 * in use: the others load as 0, are not stored, and cannot fault. */
#ifndef OMEP_VECTOR_H
#define OMEP_VECTOR_H

#include <stdbool.h>
#include <stdint.h>

#define LANES OMEP_LANES
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable) vectorize(disable)")
#define CONVERT __builtin_convertvector

typedef bool vmask __attribute__((ext_vector_type(LANES)));
/* A truth value in registers: every bit of a lane, or none. In memory it is one byte. */
typedef int32_t vbool __attribute__((ext_vector_type(LANES)));

INLINE vbool lane_numbers(void) {
  vbool numbers;
  UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

INLINE vmask first_lanes(int n) { return CONVERT(lane_numbers() < n, vmask); }

/* The compiler may not move arithmetic on the vector, or loads, past this point. Left to itself
 * it interleaves the steps of an unrolled product until the sums no longer fit the registers. */
#if defined(__AVX512F__) || (defined(__AVX__) && LANES <= 8) || (defined(__SSE2__) && LANES == 4)
#define PIN(vector) __asm__ volatile("" : "+v"(vector) : : "memory")
#elif defined(__aarch64__) && LANES == 4
#define PIN(vector) __asm__ volatile("" : "+w"(vector) : : "memory")
#else
#define PIN(vector) (void)(vector)
#endif
/* Or the compiler derives each row's address from the one before, in the innermost loop. */
#define KEEP_IN_REGISTER(value) __asm__("" : "+r"(value))

#define TRUTH(comparison) CONVERT(comparison, vbool)
#define SELECT(condition, a, b) (CONVERT(condition, vmask) ? (a) : (b))

typedef int64_t voffsets __attribute__((ext_vector_type(LANES)));

#if defined(__AVX512F__) || LANES != 8
#define STORE_FIRST_LANES(to, n, value) __builtin_masked_store(first_lanes(n), value, to)
#else
/* AVX2's masked store takes AMD's cores dozens of cycles. */
#define STORE_FIRST_LANES(to, n, value)                                                    \
  do {                                                                                     \
    if (n & 4) __builtin_memcpy(to, &value, 4 * sizeof *to), to += 4, value.lo = value.hi; \
    if (n & 2) __builtin_memcpy(to, &value, 2 * sizeof *to), to += 2, value.s0 = value.s2; \
    if (n & 1) *to = value.s0;                                                             \
  } while (0)
#endif

#if defined(__AVX512F__) || LANES != 8
#define LOAD_FIRST_LANES(value, from, n) value = __builtin_masked_load(first_lanes(n), from, value)
#else
/* AVX2 has no masked load of bytes or of 16-bit elements, and that of wider ones can be slow. So a
 * whole vector is read, which cannot fault while it stays in the page of its first element. At the
 * end of a page, the vector that ends with the last element is read instead. */
#define LOAD_FIRST_LANES(value, from, n)                                             \
  if (__builtin_constant_p(n)) {                                                     \
    __builtin_memcpy(&value, from, (n > 0 ? n : 0) * sizeof *from);                  \
  } else if (n > 0) {                                                                \
    KEEP_IN_REGISTER(from);                                                          \
    if (__builtin_expect((uintptr_t)from % 4096 <= 4096 - sizeof value, 1)) {        \
      __builtin_memcpy(&value, from, sizeof value);                                  \
    } else {                                                                         \
      __typeof__(value) pair[2] = {0};                                               \
      __builtin_memcpy(pair, from + n - LANES, sizeof value);                        \
      __builtin_memcpy(&value, (char *)(pair + 1) - n * sizeof *from, sizeof value); \
    }                                                                                \
    value = first_lanes(n) ? value : 0;                                              \
  }
#endif

/* A lane with every bit set is a NaN. */
#define OR_NAN(value, other) \
  (__typeof__(other))((__typeof__(other != other))(value) | (other != other))

#define DEFINE_VECTOR(T, element)                                                                  \
  typedef element T;                                                                               \
  typedef T v##T __attribute__((ext_vector_type(LANES)));                                          \
  INLINE v##T load_##T(const T *from, int n) {                                                     \
    v##T value = 0;                                                                                \
    if (n >= LANES) __builtin_memcpy(&value, from, sizeof value);                                  \
    else LOAD_FIRST_LANES(value, from, n);                                                         \
    return value;                                                                                  \
  }                                                                                                \
  INLINE void store_##T(T *to, int n, v##T value) {                                                \
    if (n < LANES) STORE_FIRST_LANES(to, n, value);                                                \
    else __builtin_memcpy(to, &value, sizeof value);                                               \
  }                                                                                                \
  /* For a stride that is 1, or 0 where the axis turns out to be broadcast. */                     \
  INLINE v##T load_or_splat_##T(const T *from, int64_t stride, int n) {                            \
    return __builtin_expect(stride, 1) ? load_##T(from, n) : (v##T) * from;                        \
  }                                                                                                \
  INLINE v##T load_strided_##T(const T *from, int64_t stride, int n) {                             \
    if (stride == 1) return load_##T(from, n);                                                     \
    v##T value;                                                                                    \
    if (__builtin_constant_p(stride) && n == LANES && stride >= -1 && stride <= 4 && stride) {     \
      /* A few whole vectors hold all the lanes, so the compiler can shuffle them into place. */   \
      const int last = (LANES - 1) * (stride - 1);                                                 \
      UNROLL for (int lane = 0; lane < LANES; lane++) {                                            \
        const int at = lane * stride, whole = at / LANES * LANES;                                  \
        const int start = stride < 0 ? 1 - LANES : whole < last ? whole : last;                    \
        value[lane] = load_##T(from + start, LANES)[at - start];                                   \
      }                                                                                            \
      return value;                                                                                \
    }                                                                                              \
    UNROLL for (int lane = 0; lane < LANES; lane++) value[lane] =                                  \
        from[lane < n ? lane * stride : 0];                                                        \
    return value;                                                                                  \
  }                                                                                                \
  INLINE v##T gather_##T(const T *from, voffsets offsets, int n) {                                 \
    v##T value = 0;                                                                                \
    UNROLL for (int lane = 0; lane < LANES; lane++) if (lane < n) value[lane] =                    \
        from[offsets[lane]];                                                                       \
    return value;                                                                                  \
  }                                                                                                \
  INLINE void store_strided_##T(T *to, int64_t stride, int n, v##T value) {                        \
    if (stride == 1) return store_##T(to, n, value);                                               \
    UNROLL for (int lane = 0; lane < LANES; lane++) if (lane < n) to[lane * stride] = value[lane]; \
  }                                                                                                \
  /* NaN wins from either side. With a constant `b`, each is one instruction. */                   \
  INLINE v##T max_##T(v##T a, v##T b) { return OR_NAN(b > a ? b : a, b); }                         \
  INLINE v##T min_##T(v##T a, v##T b) { return OR_NAN(b < a ? b : a, b); }                         \
  /* These pass over a NaN in `b`, and are always one instruction. */                              \
  INLINE v##T max_number_##T(v##T a, v##T b) { return b > a ? b : a; }                             \
  INLINE v##T min_number_##T(v##T a, v##T b) { return b < a ? b : a; }                             \
  INLINE v##T add_##T(v##T a, v##T b) { return a + b; }                                            \
  INLINE v##T mul_##T(v##T a, v##T b) { return a * b; }

DEFINE_VECTOR(f32, float)
DEFINE_VECTOR(f64, double)
DEFINE_VECTOR(i8, int8_t)
DEFINE_VECTOR(u8, uint8_t)
DEFINE_VECTOR(i16, int16_t)
DEFINE_VECTOR(u16, uint16_t)
DEFINE_VECTOR(i32, int32_t)
DEFINE_VECTOR(u32, uint32_t)
DEFINE_VECTOR(i64, int64_t)
DEFINE_VECTOR(u64, uint64_t)

/* Combines all lanes with a function of two vectors, and gives the result in every lane. */
#define ACROSS_LANES(combine, vector)                                                        \
  ({                                                                                         \
    __typeof__(vector) whole = (vector), turned;                                             \
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) {                         \
      UNROLL for (int lane = 0; lane < LANES; lane++) turned[lane] = whole[lane ^ distance]; \
      whole = combine(whole, turned);                                                        \
    }                                                                                        \
    (__typeof__(whole))whole[0];                                                             \
  })

/* Runs the body for each vector of a range whose length is a multiple of LANES. */
#define FOR_WHOLE_VECTORS(i, first, end, ...)                 \
  for (int64_t i = (first); i + LANES <= (end); i += LANES) { \
    const int n = LANES;                                      \
    __VA_ARGS__                                               \
  }

/* The same for any length: a second copy of the body takes the last few elements. */
#define FOR_VECTORS(i, first, end, ...)            \
  FOR_WHOLE_VECTORS(i, first, end, __VA_ARGS__)    \
  if (((end) - (first)) % LANES > 0) {             \
    const int n = ((end) - (first)) & (LANES - 1); \
    const int64_t i = (end) - n;                   \
    __VA_ARGS__                                    \
  }

/* Heads a loop over the blocks [start, stop) of a range. An empty range has one empty block. */
#define FOR_BLOCKS(start, stop, first, end, size)                                       \
  for (int64_t start = (first), stop, more = 1;                                         \
       more && (stop = (more = (end) - start > (size)) ? start + (size) : (end), true); \
       start = stop)

/* Takes as many whole groups of `ways` vectors from a range as it has, and moves `first` past them.
 * The body combines one vector into `partial`, of which each way has its own. */
#define COMBINE_IN_WAYS(ways, combine, total, identity, i, first, end, ...)             \
  if ((end) - first >= ways * LANES) {                                                  \
    __typeof__(total) partials[ways];                                                   \
    UNROLL for (int way = 0; way < ways; way++) partials[way] = way ? identity : total; \
    ROLLED for (; (end) - first >= ways * LANES; first += ways * LANES) {               \
      UNROLL for (int way = 0; way < ways; way++) {                                     \
        const int n = LANES;                                                            \
        const int64_t i = first + way * LANES;                                          \
        __typeof__(total) partial = partials[way];                                      \
        __VA_ARGS__                                                                     \
        partials[way] = partial;                                                        \
      }                                                                                 \
    }                                                                                   \
    UNROLL for (int half = ways / 2; half; half /= 2) {                                 \
      UNROLL for (int way = 0; way < half; way++) {                                     \
        partials[way] = combine(partials[way], partials[way + half]);                   \
      }                                                                                 \
    }                                                                                   \
    total = partials[0];                                                                \
  }

/* Moves a block's sum into a float64 carry. After the last block, the whole carry comes back. */
#define CARRY(carry, sum, is_last) \
  (carry += CONVERT(sum, vf64), sum = (is_last) ? CONVERT(carry, __typeof__(sum)) : 0)

#endif
