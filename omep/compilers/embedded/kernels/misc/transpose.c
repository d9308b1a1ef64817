#include "misc/transpose.h"

/* The side of a block: small enough that the lines of both matrices stay in the cache. */
#define BLOCK 64

typedef uint8_t half_row __attribute__((ext_vector_type(16), aligned(1)));
typedef uint8_t tile_row __attribute__((ext_vector_type(32), aligned(1)));
#define SHUFFLE __builtin_shufflevector

/* For a shuffle of two tile rows: where byte i of the result comes from, if it takes elements of
 * `size` bytes from each in turn. As in x86's instructions, none leaves its half of the row. */
#define ZIPPED(i, size, part) \
  ((i) / size % 2 * 32 + (i) / 16 * 16 + part * 8 + (i) % 16 / (2 * size) * size + (i) % size)
#define FOUR(f, i, ...) \
  f(i, __VA_ARGS__), f(i + 1, __VA_ARGS__), f(i + 2, __VA_ARGS__), f(i + 3, __VA_ARGS__)
#define SIXTEEN(f, i, ...)                                                           \
  FOUR(f, i, __VA_ARGS__), FOUR(f, i + 4, __VA_ARGS__), FOUR(f, i + 8, __VA_ARGS__), \
      FOUR(f, i + 12, __VA_ARGS__)
#define EACH_BYTE(f, ...) SIXTEEN(f, 0, __VA_ARGS__), SIXTEEN(f, 16, __VA_ARGS__)
#define IN_PLACE(i, unused) (i)

/* With a constant number of channels, the compiler makes shuffles of these loops. */
#define SHUFFLED _Pragma("clang loop vectorize(assume_safety) interleave(disable) unroll(disable)")
#define FOR_CHANNELS(count, length, statement)                          \
  SHUFFLED for (int64_t i = 0; i < length; i++) {                       \
    UNROLL for (int channel = 0; channel < count; channel++) statement; \
  }
#define IF_THIN(count)                                                                   \
  if (rows == count && to_row == count) {                                                \
    FOR_CHANNELS(count, columns, to[i * count + channel] = from[channel * from_row + i]) \
  } else if (columns == count && from_row == count) {                                    \
    FOR_CHANNELS(count, rows, to[channel * to_row + i] = from[i * count + channel])      \
  } else

#define DEFINE_TRANSPOSE(T)                                                                        \
  /* A tile is 16 bytes wide, and two squares high: each half of a register turns one of them.     \
   * Of a smaller matrix it still reads and writes whole rows, but only so many of each. */        \
  INLINE void tile_##T(T *to, int64_t to_row, const T *from, int64_t from_row, int64_t reads,      \
                       int64_t writes) {                                                           \
    enum { SIDE = 16 / sizeof(T) };                                                                \
    tile_row rows[SIDE], zipped[SIDE];                                                             \
    UNROLL for (int i = 0; i < SIDE; i++) {                                                        \
      rows[i] = SHUFFLE(*(const half_row *)(from + min_size(i, reads - 1) * from_row),             \
                        *(const half_row *)(from + min_size(i + SIDE, reads - 1) * from_row),      \
                        EACH_BYTE(IN_PLACE, 0));                                                   \
    }                                                                                              \
    UNROLL for (int round = 1; round < SIDE; round *= 2) {                                         \
      UNROLL for (int i = 0; i < SIDE / 2; i++) {                                                  \
        zipped[2 * i] = SHUFFLE(rows[i], rows[i + SIDE / 2], EACH_BYTE(ZIPPED, sizeof(T), 0));     \
        zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + SIDE / 2], EACH_BYTE(ZIPPED, sizeof(T), 1)); \
      }                                                                                            \
      UNROLL for (int i = 0; i < SIDE; i++) rows[i] = zipped[i];                                   \
    }                                                                                              \
    UNROLL for (int i = 0; i < SIDE; i++) if (i < writes) * (tile_row *)(to + i * to_row) =        \
        rows[i];                                                                                   \
  }                                                                                                \
                                                                                                   \
  INLINE void elements_##T(T *to, int64_t to_row, const T *from, int64_t from_row, int64_t rows,   \
                           int64_t columns) {                                                      \
    for (; rows >= 4; rows -= 4, to += 4, from += 4 * from_row) {                                  \
      ROLLED for (int64_t column = 0; column < columns; column++) {                                \
        UNROLL for (int i = 0; i < 4; i++) to[column * to_row + i] = from[i * from_row + column];  \
      }                                                                                            \
    }                                                                                              \
    ROLLED for (; rows > 0; rows--, to++, from += from_row) {                                      \
      ROLLED for (int64_t column = 0; column < columns; column++) to[column * to_row] =            \
          from[column];                                                                            \
    }                                                                                              \
  }                                                                                                \
                                                                                                   \
  /* The last tile in each direction overlaps the one before it. */                                \
  static void block_##T(T *to, int64_t to_row, const T *from, int64_t from_row, int64_t rows,      \
                        int64_t columns) {                                                         \
    const int64_t width = 16 / sizeof(T), height = 2 * width;                                      \
    if (rows < height || columns < width) {                                                        \
      return elements_##T(to, to_row, from, from_row, rows, columns);                              \
    }                                                                                              \
    ROLLED for (int64_t top = 0; top < rows; top += height) {                                      \
      const int64_t row = min_size(top, rows - height);                                            \
      ROLLED for (int64_t left = 0; left < columns; left += width) {                               \
        const int64_t column = min_size(left, columns - width);                                    \
        tile_##T(to + column * to_row + row, to_row, from + row * from_row + column, from_row,     \
                 height, width);                                                                   \
      }                                                                                            \
    }                                                                                              \
  }                                                                                                \
                                                                                                   \
  /* If the short rows have no gaps, a tile may run on into the rows that follow. */               \
  INLINE void thin_block_##T(T *to, int64_t to_row, const T *from, int64_t from_row, int64_t rows, \
                             int64_t columns) {                                                    \
    const int64_t width = 16 / sizeof(T), height = 2 * width;                                      \
    if (rows < height && to_row == rows) {                                                         \
      ROLLED for (; (columns - width) * rows >= height; columns -= width) {                        \
        tile_##T(to, to_row, from, from_row, rows, width);                                         \
        to += width * to_row, from += width;                                                       \
      }                                                                                            \
    } else if (columns < width && from_row == columns) {                                           \
      ROLLED for (; (rows - height) * columns >= width; rows -= height) {                          \
        tile_##T(to, to_row, from, from_row, height, columns);                                     \
        to += height, from += height * from_row;                                                   \
      }                                                                                            \
    }                                                                                              \
    block_##T(to, to_row, from, from_row, rows, columns);                                          \
  }                                                                                                \
                                                                                                   \
  static void any_block_##T(void *target, int64_t to_row, const void *source, int64_t from_row,    \
                            int64_t rows, int64_t columns) {                                       \
    T *to = target;                                                                                \
    const T *from = source;                                                                        \
    IF_THIN(2) IF_THIN(3) IF_THIN(4) thin_block_##T(to, to_row, from, from_row, rows, columns);    \
  }

DEFINE_TRANSPOSE(u8)
DEFINE_TRANSPOSE(u16)
DEFINE_TRANSPOSE(u32)
DEFINE_TRANSPOSE(u64)

void omep_transpose_block(float *to, int64_t to_row, const float *from, int64_t from_row,
                          int64_t rows, int64_t columns) {
  block_u32((u32 *)to, to_row, (const u32 *)from, from_row, rows, columns);
}

typedef struct {
  const omep_transpose_args *args;
  __typeof__(any_block_u8) *transpose;
  int64_t block_rows, block_columns, down, across;
} transpose_job;

static void transpose_unit(const void *context, int64_t unit) {
  const transpose_job *job = context;
  const omep_transpose_args *t = job->args;
  int64_t batch = unit, row = 0, column = 0;
  if (job->down * job->across > 1) {
    column = unit % job->across * job->block_columns;
    row = unit / job->across % job->down * job->block_rows;
    batch = unit / job->across / job->down;
  }
  const int64_t to = batch_offset(&t->to_batch, batch) + column * t->to_row + row;
  const int64_t from = batch_offset(&t->from_batch, batch) + row * t->from_row + column;
  job->transpose((char *)t->to + to * t->element_bytes, t->to_row,
                 (const char *)t->from + from * t->element_bytes, t->from_row,
                 min_size(job->block_rows, t->rows - row),
                 min_size(job->block_columns, t->columns - column));
}

int omep_transpose(omep_runtime *rt, const omep_transpose_args *t) {
  if (t->rows == 0 || t->columns == 0) return OMEP_OK;
  __typeof__(any_block_u8) *const by_size[] = {any_block_u8, any_block_u16, any_block_u32,
                                               any_block_u64};
  transpose_job job = {t, by_size[__builtin_ctzll(t->element_bytes)]};
  /* The blocks of a thin matrix are longer, and so hold as many elements. */
  const int64_t side = t->element_bytes == 1 ? 2 * BLOCK : BLOCK;
  job.block_rows = even_part(t->rows, side * side / min_size(t->columns, side), BLOCK / 2);
  job.block_columns = even_part(t->columns, side * side / min_size(t->rows, side), BLOCK / 2);
  job.down = ceil_div(t->rows, job.block_rows);
  job.across = ceil_div(t->columns, job.block_columns);
  const int64_t count = min_size(t->rows, job.block_rows) * min_size(t->columns, job.block_columns);
  omep_parallel(rt, transpose_unit, &job, t->batches * job.down * job.across,
                count * t->element_bytes / 4 + 20);
  return OMEP_OK;
}
