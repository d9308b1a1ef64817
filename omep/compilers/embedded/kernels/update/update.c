#include "update/update.h"

#define PIECE_BYTES (128 * 1024)
#define BYTES_PER_CYCLE 8

INLINE int64_t evicted_of(const omep_update_args *u, int64_t head) {
  return u->evicted ? u->evicted[head / u->heads] : 0;
}

/* Where the first new row goes. It is negative if some new rows are evicted at once. */
INLINE int64_t start_of(const omep_update_args *u, int64_t head) {
  return (u->starts ? u->starts[head / u->heads] : 0) - evicted_of(u, head);
}

INLINE int64_t pieces_of(const omep_update_args *u) {
  return ceil_div(u->rows * u->row_bytes, PIECE_BYTES);
}

static void copy_piece(const void *context, int64_t unit) {
  const omep_update_args *u = context;
  const int64_t head = unit / pieces_of(u), first = unit % pieces_of(u) * PIECE_BYTES;
  const int64_t bytes = min_size(PIECE_BYTES, u->rows * u->row_bytes - first);
  const int64_t kept_rows = u->truncates ? start_of(u, head) : u->rows;
  ASSERT(kept_rows + evicted_of(u, head) <= u->base_rows);
  const int64_t kept = max_size(min_size(kept_rows * u->row_bytes - first, bytes), 0);
  const void *from = u->base + (head * u->base_rows + evicted_of(u, head)) * u->row_bytes + first;
  void *to = u->to + head * u->rows * u->row_bytes + first;
  if (kept) __builtin_memcpy(to, from, kept);
  __builtin_memset(to + kept, 0, bytes - kept);
}

static void write_rows(const void *context, int64_t head) {
  const omep_update_args *u = context;
  const int64_t start = start_of(u, head), evicted = evicted_of(u, head);
  void *to = u->to + head * u->rows * u->row_bytes;
  if (u->to == u->base && evicted && start > 0) {
    __builtin_memmove(to, to + evicted * u->row_bytes, start * u->row_bytes);
  }
  const int64_t skipped = max_size(-start, 0);
  const void *from = u->value + head / u->heads * u->sequence_stride +
                     head % u->heads * u->head_stride + skipped * u->row_stride;
  ASSERT(skipped <= u->new_rows && u->new_rows - skipped <= u->rows);
  /* Rows that have no gaps between them go in one run, or two if they wrap around. */
  const int64_t longest = u->row_stride == u->row_bytes ? u->new_rows : 1;
  for (int64_t left = u->new_rows - skipped, row = (start + skipped) % u->rows; left > 0;) {
    const int64_t run = min_size(min_size(longest, left), u->rows - row);
    __builtin_memcpy(to + row * u->row_bytes, from, run * u->row_bytes);
    from += run * u->row_stride, left -= run, row = row + run == u->rows ? 0 : row + run;
  }
}

int omep_update(omep_runtime *rt, const omep_update_args *u) {
  const int64_t heads = u->sequences * u->heads, head_bytes = u->rows * u->row_bytes;
  if (heads == 0 || head_bytes == 0) return OMEP_OK;
  if (u->to != u->base) {
    const int64_t cycles = min_size(head_bytes, PIECE_BYTES) / BYTES_PER_CYCLE;
    omep_parallel(rt, copy_piece, u, heads * pieces_of(u), cycles + 20);
  }
  if (u->new_rows) {
    omep_parallel(rt, write_rows, u, heads, u->new_rows * u->row_bytes / BYTES_PER_CYCLE + 20);
  }
  return OMEP_OK;
}
