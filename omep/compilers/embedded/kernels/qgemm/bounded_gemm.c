#include "qgemm/bounded_gemm.h"

#include "qgemm/u8s8_gemm.h"
#include "simd/dots.h"

#define ADD(a, b) (vf32)((vi32)(a) + (vi32)(b))
#define STEPS_PER_ROUND 4
/* So many steps share a length of run. The total of their weights still fits int16. */
#define STRETCH (4 * SEGMENT)

typedef bool length_flags __attribute__((ext_vector_type(16)));
typedef vi32 tile_sums[TILE_ROWS][TILE_VECTORS];

/* Where a tile has got to. */
typedef struct {
  const int32_t *a[TILE_ROWS], *b;
  int64_t k;
  const char *prefetch;
} cursor;

/* The int and bool arguments of these functions are constants in each copy. */
INLINE void multiply_step(tile_sums sums, cursor *at, int step, int rows, int vectors,
                          bool is_wide) {
  vi32 row_of_b[TILE_VECTORS], pairs[TILE_VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) {
    row_of_b[v] = load_i32(at->b + step * PANEL + v * LANES, LANES);
  }
  UNROLL for (int row = 0; row < rows; row++) {
    const vi32 word = at->a[row][at->k + step];
    UNROLL for (int v = 0; !is_wide && v < vectors; v++) pairs[v] =
        pairs_of_bytes(word, row_of_b[v]);
    UNROLL for (int v = 0; v < vectors; v++) {
      vi32 sum = sums[row][v];
      if (is_wide) sum = dot_bytes_saturating(sum, word, row_of_b[v]);
      else __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pairs[v]));
      PIN(sum);
      sums[row][v] = sum;
    }
  }
}

INLINE void add_to_c(tile_sums sums, int32_t *c, int64_t c_row, int rows, int vectors, bool is_wide,
                     bool has_sums) {
  UNROLL for (int row = 0; row < rows; row++, c += c_row) {
    KEEP_IN_REGISTER(c);
    UNROLL for (int v = 0; v < vectors; v++) {
      const vi32 sum = is_wide ? sums[row][v] : pairs_of_shorts(sums[row][v], 0x10001);
      store_i32(c + v * LANES, LANES, has_sums ? sum + load_i32(c + v * LANES, LANES) : sum);
    }
  }
}

/* Adds the steps up to `end` to C, in runs of `run` steps. */
INLINE void multiply_runs(const omep_operands *in, cursor *at, int32_t *c, const int32_t *totals,
                          vpairs minus_zero, int64_t run, int64_t end, int rows, int vectors,
                          bool is_wide) {
  const int64_t c_row = in->ldc / WORD, prefetch_step = min_size(2 * in->prefetch_step, 64);
  ROLLED do {
    const int64_t first = at->k, run_end = min_size(first + run, end);
    const int32_t *before = totals + (uint64_t)first / GROUP * PANEL;
    const int32_t *after = totals + (uint64_t)(run_end + GROUP - 1) / GROUP * PANEL;
    tile_sums sums;
    UNROLL for (int v = 0; v < vectors; v++) {
      const vpairs total =
          (vpairs)load_i32(after + v * LANES, LANES) - (vpairs)load_i32(before + v * LANES, LANES);
      const vi32 start =
          is_wide ? pairs_of_shorts((vi32)total, (vi32)minus_zero) : (vi32)(total * minus_zero);
      UNROLL for (int row = 0; row < rows; row++) sums[row][v] = start;
    }
    const int64_t rounds_end = run_end & -STEPS_PER_ROUND;
    ROLLED for (; at->k != rounds_end; at->k += STEPS_PER_ROUND, at->b += STEPS_PER_ROUND * PANEL) {
      KEEP_IN_REGISTER(at->k);
      KEEP_IN_REGISTER(at->b);
      UNROLL for (int step = 0; step < STEPS_PER_ROUND; step++) {
        if (step % (2 * STEPS_PER_PREFETCH) == 0) {
          __builtin_prefetch(at->prefetch, 0, 2);
          at->prefetch += prefetch_step;
        }
        multiply_step(sums, at, step, rows, vectors, is_wide);
      }
    }
    ROLLED for (; __builtin_expect(at->k != run_end, 0); at->k++, at->b += PANEL) {
      multiply_step(sums, at, 0, rows, vectors, is_wide);
    }
    if (first) add_to_c(sums, c, c_row, rows, vectors, is_wide, true);
    else add_to_c(sums, c, c_row, rows, vectors, is_wide, false);
  }
  while (at->k != end);
}

/* The most steps that a stretch may sum in int16, or 0. */
INLINE int64_t longest_run(const omep_lengths *lengths, const omep_lengths *limits,
                           int64_t segments) {
  omep_lengths excess = 0;
  ROLLED for (int64_t i = 0; i < segments; i++) {
    excess |= __builtin_elementwise_sub_sat(lengths[i], limits[i]);
  }
  const unsigned past = __builtin_bit_cast(uint16_t, CONVERT(excess != 0, length_flags));
  if (past >> ZERO_POINT || past % (1 << HALF_LENGTHS)) return 0;
  return past % (1 << SEGMENT_LENGTHS) ? GROUP : past ? SEGMENT / 2 : SEGMENT;
}

INLINE void multiply_tiles(const omep_operands *in, int64_t panels, int rows, int vectors) {
  const omep_bounded_gemm_args *args = in->call;
  const int64_t depth = in->k, segments = ceil_div(depth, SEGMENT);
  const vpairs minus_zero = (int16_t)-*args->zero;
  const omep_tile_windows *windows = in->windows;
  cursor at;
  ROLLED for (int64_t first = 0, end; first < depth; first = end) {
    /* A stretch lies within one run of a window. */
    const int64_t part = windows ? first / windows->steps : 0,
                  steps = windows ? windows->steps : depth;
    end = min_size(first + STRETCH, (part + 1) * steps);
    const omep_lengths *lengths[TILE_ROWS];
    UNROLL for (int row = 0; row < rows; row++) {
      const int64_t offset = windows
                                 ? windows->rows[row] + windows->offsets[part] - part * steps * WORD
                                 : row * in->lda;
      at.a[row] = in->a + offset;
      KEEP_IN_REGISTER(at.a[row]);
      lengths[row] = args->lengths + first / SEGMENT +
                     (windows ? offset / (SEGMENT * WORD) : (in->row + row) * segments);
    }
    const int64_t count = ceil_div(end - first, SEGMENT);
    omep_lengths longest[STRETCH / SEGMENT];
    ROLLED for (int64_t i = 0; i < count; i++) {
      longest[i] = lengths[0][i];
      UNROLL for (int row = 1; row < rows; row++) {
        longest[i] = __builtin_elementwise_max(longest[i], lengths[row][i]);
      }
    }
    const omep_lengths *limits = args->limits + in->column / PANEL * segments + first / SEGMENT;
    const int32_t *totals = args->totals + in->column * (ceil_div(depth, GROUP) + 1);
    int64_t next_run = longest_run(longest, limits, count);
    ROLLED for (int64_t panel = 0; panel < panels; panel++) {
      const int64_t run = next_run;
      /* Deciding a tile ahead keeps the wait for it out of the way. */
      if (panel + 1 < panels) next_run = longest_run(longest, limits += segments, count);
      int32_t *c = (int32_t *)in->c + panel * PANEL;
      at.b = in->b + panel * in->b_panel + first * PANEL * WORD, at.k = first;
      at.prefetch = in->prefetch + panel * in->prefetch_panel;
      at.prefetch += first / STEPS_PER_PREFETCH * in->prefetch_step;
      if (run) multiply_runs(in, &at, c, totals, minus_zero, run, end, rows, vectors, false);
      else multiply_runs(in, &at, c, totals, minus_zero, STRETCH, end, rows, vectors, true);
      totals += (ceil_div(depth, GROUP) + 1) * PANEL;
    }
  }
}

#include "microkernel/tile_cases.h"

static void centre_and_finish(const omep_arg *own, void *tile, int64_t tile_row, int64_t row,
                              int64_t row_end, int64_t first, int64_t end) {
  const omep_bounded_gemm_args *args = own->pointer;
  for (int32_t *c = tile, rows = row_end - row; rows > 0; rows--, c += tile_row) {
    FOR_VECTORS(i, 0, end - first, {
      store_i32(c + i, n, load_i32(c + i, n) - *args->zero * load_i32(args->sums + first + i, n));
    })
  }
  omep_finish(&args->gemm.epilogue, tile, tile_row, row, row_end - row, first, end - first);
}

int omep_bounded_gemm(omep_runtime *rt, const omep_bounded_gemm_args *args) {
  if (!is_bounded(rt, args->gemm.m)) {
    omep_gemm_args plain = args->gemm;
    plain.epilogue = (omep_loop){centre_and_finish, &(omep_arg){(void *)args}};
    return omep_u8s8_gemm(rt, &plain);
  }
  const omep_gemm_format format = {multiply_rows, WORD, WORD, .needs_whole_k = true};
  return omep_gemm_packed(rt, &args->gemm, format);
}
