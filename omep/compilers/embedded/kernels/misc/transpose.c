#include "misc/transpose.h"

/* The lines that a strip reads of so many rows stay in the cache for the next strip. */
#define BLOCK_ROWS 256
#define BLOCK_BYTES 65536
/* Blocks are whole tiles of any element. */
#define WIDEST_TILE 32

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

/* With a constant number of channels, the compiler makes shuffles of these loops. */
#define SHUFFLED _Pragma("clang loop vectorize(assume_safety) interleave(disable) unroll(disable)")
#define FOR_CHANNELS(count, length, statement)                          \
  SHUFFLED for (int64_t i = 0; i < length; i++) {                       \
    UNROLL for (int channel = 0; channel < count; channel++) statement; \
  }
#define IF_THIN(count)                                                                   \
  if (count * sizeof *to < 16 && rows == count && to_row == count) {                     \
    FOR_CHANNELS(count, columns, to[i * count + channel] = from[channel * from_row + i]) \
  } else if (count * sizeof *to < 16 && columns == count && from_row == count) {         \
    FOR_CHANNELS(count, rows, to[channel * to_row + i] = from[i * count + channel])      \
  } else

#define DEFINE_TRANSPOSE(T)                                                                        \
  /* A tile is one or two squares of 16 bytes wide: each half of a register turns one of them.     \
   * Of a smaller matrix it still reads and writes whole rows, but only so many of each. */        \
  INLINE void tile_##T(T *to, int64_t to_row, const T *from, int64_t from_row, int squares,        \
                       int64_t reads, int64_t writes) {                                            \
    enum { SIDE = 16 / sizeof(T) };                                                                \
    tile_row rows[SIDE] = {0}, zipped[SIDE];                                                       \
    UNROLL for (int i = 0; i < SIDE; i++) {                                                        \
      __builtin_memcpy(&rows[i], from, 16 * squares);                                              \
      from += i + 1 < reads ? from_row : 0;                                                        \
      if (SIDE > 4) KEEP_IN_REGISTER(from);                                                        \
    }                                                                                              \
    UNROLL for (int round = 1; round < SIDE; round *= 2) {                                         \
      UNROLL for (int i = 0; i < SIDE / 2; i++) {                                                  \
        zipped[2 * i] = SHUFFLE(rows[i], rows[i + SIDE / 2], EACH_BYTE(ZIPPED, sizeof(T), 0));     \
        zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + SIDE / 2], EACH_BYTE(ZIPPED, sizeof(T), 1)); \
      }                                                                                            \
      UNROLL for (int i = 0; i < SIDE; i++) rows[i] = zipped[i];                                   \
    }                                                                                              \
    /* Stores of 16 bytes seldom straddle two cache lines. */                                      \
    UNROLL for (int i = 0; i < SIDE * squares; i++, to += to_row) {                                \
      if (i % 4 == 0) KEEP_IN_REGISTER(to);                                                        \
      if (i < writes) *(half_row *)to = i < SIDE ? rows[i].lo : rows[i - SIDE].hi;                 \
    }                                                                                              \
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
  /* Down the source, so that the copy is written in a few long runs. The last tile overlaps. */   \
  INLINE void strip_##T(T *to, int64_t to_row, const T *from, int64_t from_row, int64_t rows,      \
                        int squares) {                                                             \
    const int64_t side = 16 / sizeof(T);                                                           \
    ROLLED for (; rows >= side; rows -= side, to += side, from += side * from_row) {               \
      KEEP_IN_REGISTER(from);                                                                      \
      tile_##T(to, to_row, from, from_row, squares, side, side * squares);                         \
    }                                                                                              \
    if (rows)                                                                                      \
      tile_##T(to + rows - side, to_row, from + (rows - side) * from_row, from_row, squares, side, \
               side * squares);                                                                    \
  }                                                                                                \
                                                                                                   \
  static void block_##T(T *to, int64_t to_row, const T *from, int64_t from_row, int64_t rows,      \
                        int64_t columns) {                                                         \
    const int64_t side = 16 / sizeof(T);                                                           \
    if (rows < side || columns < side)                                                             \
      return elements_##T(to, to_row, from, from_row, rows, columns);                              \
    ROLLED for (; columns >= 2 * side;                                                             \
                columns -= 2 * side, to += 2 * side * to_row, from += 2 * side) {                  \
      strip_##T(to, to_row, from, from_row, rows, 2);                                              \
    }                                                                                              \
    ROLLED for (int64_t left = 0; left < columns; left += side) {                                  \
      const int64_t column = min_size(left, columns - side);                                       \
      strip_##T(to + column * to_row, to_row, from + column, from_row, rows, 1);                   \
    }                                                                                              \
  }                                                                                                \
                                                                                                   \
  /* If the short rows have no gaps, a tile may run on into the rows that follow. */               \
  INLINE void thin_block_##T(T *to, int64_t to_row, const T *from, int64_t from_row, int64_t rows, \
                             int64_t columns) {                                                    \
    const int64_t side = 16 / sizeof(T);                                                           \
    if (1 < rows && rows < side && to_row == rows) {                                               \
      ROLLED for (; (columns - 2 * side) * rows >= side; columns -= 2 * side) {                    \
        tile_##T(to, to_row, from, from_row, 2, rows, 2 * side);                                   \
        to += 2 * side * to_row, from += 2 * side;                                                 \
      }                                                                                            \
    } else if (1 < columns && columns < side && from_row == columns) {                             \
      ROLLED for (; (rows - side) * columns >= side; rows -= side) {                               \
        tile_##T(to, to_row, from, from_row, 1, side, columns);                                    \
        to += side, from += side * from_row;                                                       \
      }                                                                                            \
    }                                                                                              \
    block_##T(to, to_row, from, from_row, rows, columns);                                          \
  }                                                                                                \
                                                                                                   \
  static void any_block_##T(void *target, int64_t to_row, const void *source, int64_t from_row,    \
                            int64_t rows, int64_t columns) {                                       \
    T *to = target;                                                                                \
    const T *from = source;                                                                        \
    IF_THIN(2)                                                                                     \
    IF_THIN(3) IF_THIN(4) IF_THIN(8) thin_block_##T(to, to_row, from, from_row, rows, columns);    \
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
  int64_t size, from, to;
} axis;

typedef struct {
  const omep_transpose_args *args;
  __typeof__(any_block_u8) *transpose;
  /* The axes that are contiguous in the copy and in the source, and the innermost of the others. */
  axis rows, columns, stack;
  omep_batch from_batch, to_batch;
  int64_t block_rows, block_columns, block_stack, down, across, deep;
} transpose_job;

static void transpose_unit(const void *context, int64_t unit) {
  const transpose_job *job = context;
  const omep_transpose_args *t = job->args;
  const int64_t column = unit % job->across * job->block_columns;
  const int64_t row = (unit /= job->across) % job->down * job->block_rows;
  const int64_t first = (unit /= job->down) % job->deep * job->block_stack,
                batch = unit / job->deep;
  const int64_t rows = min_size(job->block_rows, job->rows.size - row);
  const int64_t columns = min_size(job->block_columns, job->columns.size - column);
  const int64_t to_start = batch_offset(&job->to_batch, batch) + column * job->columns.to + row;
  const int64_t from_start = batch_offset(&job->from_batch, batch) + row * job->rows.from + column;
  for (int64_t i = first; i < min_size(first + job->block_stack, job->stack.size); i++) {
    void *to = t->to + (to_start + i * job->stack.to) * t->element_bytes;
    const void *from = t->from + (from_start + i * job->stack.from) * t->element_bytes;
    if (job->rows.from == 1 && columns == 1) __builtin_memmove(to, from, rows * t->element_bytes);
    else job->transpose(to, job->columns.to, from, job->rows.from, rows, columns);
  }
}

/* Takes the last axis for which the condition on it holds out of a list. */
#define TAKE_AXIS(axes, count, condition)                                  \
  ({                                                                       \
    int64_t i = count - 1;                                                 \
    while (i >= 0 && !(condition)) i--;                                    \
    const axis taken = i < 0 ? (axis){1} : axes[i];                        \
    for (count -= i >= 0; i >= 0 && i < count; i++) axes[i] = axes[i + 1]; \
    taken;                                                                 \
  })

int omep_transpose(omep_runtime *rt, const omep_transpose_args *t) {
  /* Which axes are contiguous shows only now, for any of them may turn out to have size 1. */
  axis axes[t->rank];
  int64_t count = 0;
  for (int64_t i = 0; i < t->rank; i++) {
    axis next = {t->sizes[i], t->from_strides[i], t->to_strides[i]};
    if (next.size == 0) return OMEP_OK;
    if (next.size == 1) continue;
    const axis last = count ? axes[count - 1] : (axis){0};
    if (count && last.from == next.from * next.size && last.to == next.to * next.size)
      next.size *= axes[--count].size;
    axes[count++] = next;
  }
  __typeof__(any_block_u8) *const by_size[] = {any_block_u8, any_block_u16, any_block_u32,
                                               any_block_u64};
  transpose_job job = {t, by_size[__builtin_ctzll(t->element_bytes)]};
  job.rows = TAKE_AXIS(axes, count, axes[i].to == 1);
  job.columns = TAKE_AXIS(axes, count, axes[i].from == 1);
  job.stack = TAKE_AXIS(axes, count, true);
  int64_t sizes[t->rank], from_strides[t->rank], to_strides[t->rank], batches = 1;
  for (int64_t i = 0; i < count; i++) {
    batches *= sizes[i] = axes[i].size, from_strides[i] = axes[i].from, to_strides[i] = axes[i].to;
  }
  job.from_batch = (omep_batch){count, sizes, from_strides};
  job.to_batch = (omep_batch){count, sizes, to_strides};

  /* The blocks of a thin matrix are longer, and small matrices go together, to hold as much. */
  const int64_t most = BLOCK_BYTES / t->element_bytes, rows = job.rows.size,
                columns = job.columns.size;
  job.block_rows = even_part(rows, columns < 16 ? most / columns : BLOCK_ROWS, WIDEST_TILE);
  job.block_columns = even_part(columns, most / min_size(rows, BLOCK_ROWS), WIDEST_TILE);
  const int64_t each = min_size(rows, job.block_rows) * min_size(columns, job.block_columns);
  job.block_stack = even_part(job.stack.size, most / each, 1);
  job.down = ceil_div(rows, job.block_rows), job.across = ceil_div(columns, job.block_columns);
  job.deep = ceil_div(job.stack.size, job.block_stack);
  omep_parallel(rt, transpose_unit, &job, batches * job.deep * job.down * job.across,
                job.block_stack * (each * t->element_bytes / 4 + 20));
  return OMEP_OK;
}
