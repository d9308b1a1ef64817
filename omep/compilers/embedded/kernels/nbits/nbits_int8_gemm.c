/* Rows of activation_block times packed block-quantized weights. Each block is summed in integers,
 * and then scaled and added in float32.
 *
 * Without VNNI the sums are int16. A run of eight steps of 4-bit values always fits that, so 8-bit
 * values are taken in two passes, one for each half. */
#include "nbits/layout.h"
#include "simd/dots.h"

#define ADD(a, b) ((a) + (b))
/* A step here is four values of each column. */
#define RUN_STEPS (BLOCK < 32 ? BLOCK / 4 : 8)
#define RUNS (BLOCK / 4 / RUN_STEPS)

#ifdef VNNI
enum { HAS_VNNI = 1, PASSES = 1 };
#else
enum { HAS_VNNI = 0, PASSES = BITS / 4 };
#endif

typedef vi32 tile_sums[TILE_ROWS][TILE_VECTORS];
typedef vf32 tile_totals[TILE_ROWS][TILE_VECTORS];

/* The int and bool arguments of these functions are constants in each copy. */
INLINE vi32 weights_at(const int32_t *run, int step, int pass, bool is_full) {
  const vi32 word = load_i32(run + step * BITS / 8 * PANEL, LANES);
  if (BITS == 8 && HAS_VNNI) return word;
  vi32 halves = (BITS == 4 ? step % 2 : pass) ? word >> 4 : word;
#if defined(IS_NATIVE_X86) && LANES == 8
  /* A full tile has no register left for the mask. */
  static const vi32 mask = 0x0f0f0f0f;
  if (is_full) __asm__("vpand %1, %0, %0" : "+x"(halves) : "m"(mask));
  if (is_full) return halves;
#endif
  return halves & 0x0f0f0f0f;
}

INLINE void multiply_run(tile_sums sums, const void *const *a, int64_t offset, const int32_t *b,
                         int pass, int rows, int vectors) {
  UNROLL for (int step = 0; step < RUN_STEPS; step++) {
    vi32 weights[TILE_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) weights[v] = weights_at(b + v * LANES, step, pass, rows > 4);
    UNROLL for (int row = 0; row < rows; row++) {
      const vi32 four = ((const int32_t *)(a[row] + offset))[step];
      UNROLL for (int v = 0; v < vectors; v++) {
        vi32 sum = sums[row][v];
        if (HAS_VNNI) sum = dot_bytes(sum, weights[v], four);
        else if (step == 0) sum = pairs_of_bytes(weights[v], four);
        else sum = (vi32)((vpairs)sum + (vpairs)pairs_of_bytes(weights[v], four));
        if (rows > 1) PIN(sum);
        sums[row][v] = sum;
      }
    }
  }
}

INLINE void add_to_totals(tile_totals totals, tile_sums sums, const void *const *a, int64_t offset,
                          const weight_block *b, int pass, bool takes_zero, int rows, int vectors) {
  UNROLL for (int row = 0; row < rows; row++) {
    const activation_block *block = a[row] + offset;
    const vf32 scale = block->scale, sum = block->sum;
    UNROLL for (int v = 0; v < vectors; v++) {
      const vi32 whole = HAS_VNNI ? sums[row][v] : pairs_of_shorts(sums[row][v], 0x10001 << 4 * pass);
      vf32 dot = CONVERT(whole, vf32);
      if (takes_zero) dot = HAS_ZERO ? dot - sum * load_f32(b->zeros[0] + v * LANES, LANES) : dot - sum;
      vf32 total = totals[row][v] + dot * (scale * load_f32(b->scales + v * LANES, LANES));
      if (rows > 1) PIN(total);
      totals[row][v] = total;
    }
  }
}

INLINE void multiply_block(tile_totals totals, const void *const *a, int64_t offset,
                           const weight_block *b, int rows, int vectors) {
  tile_sums sums = {0};
  ROLLED for (int run = 0; run < RUNS; run++) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int32_t *values = b->values[run * VALUE_WORDS / RUNS];
      multiply_run(sums, a, offset + run * RUN_STEPS * 4, values, pass, rows, vectors);
      if (HAS_VNNI) continue;
      if (run == 0 && pass == 0) add_to_totals(totals, sums, a, offset, b, pass, true, rows, vectors);
      else add_to_totals(totals, sums, a, offset, b, pass, false, rows, vectors);
    }
  }
  if (HAS_VNNI) add_to_totals(totals, sums, a, offset, b, 0, true, rows, vectors);
}

INLINE void multiply_tiles(const omep_operands *in, int64_t panels, int rows, int vectors) {
  const int64_t end = in->k * sizeof(activation_block), prefetch_step = in->prefetch_step * (sizeof(activation_block) / WORD / STEPS_PER_PREFETCH);
  const void *a[TILE_ROWS];
  UNROLL for (int row = 0; row < rows; row++) {
    a[row] = in->a + row * in->lda;
    KEEP_IN_REGISTER(a[row]);
  }
  ROLLED for (int64_t panel = 0; panel < panels; panel++) {
    const weight_block *b = in->b + panel * in->b_panel;
    const void *prefetch = in->prefetch + panel * in->prefetch_panel;
    void *c = in->c + panel * PANEL * WORD;
    /* The integer sums fill the registers, so these stay in memory. */
    tile_totals storage;
    vf32(*totals)[TILE_VECTORS] = storage;
    if (rows > 2) KEEP_IN_REGISTER(totals);
    UNROLL for (int row = 0; row < rows; row++) {
      UNROLL for (int v = 0; v < vectors; v++) {
        const float *before = c + row * in->ldc + v * LANES * WORD;
        __builtin_prefetch(before);
        totals[row][v] = in->accumulate ? load_f32(before, LANES) : 0.f;
      }
    }
    ROLLED for (int64_t offset = 0; offset != end; offset += sizeof(activation_block), b++) {
      KEEP_IN_REGISTER(offset);
      if (rows == 1) prefetch_stream(b);
      else __builtin_prefetch(prefetch, 0, 2);
      prefetch += prefetch_step;
      multiply_block(totals, a, offset, b, rows, vectors);
    }
    UNROLL for (int row = 0; row < rows; row++) {
      UNROLL for (int v = 0; v < vectors; v++) {
        store_f32(c + row * in->ldc + v * LANES * WORD, LANES, totals[row][v]);
      }
    }
  }
}

#include "gemm/tile_cases.h"

/* One row is bound by memory, which delivers most to several streams at once. Each stream has a
 * range of so many neighbouring panels. */
static __attribute__((noinline)) void multiply_streams(const omep_operands *in, int64_t panels) {
  const int64_t end = in->k * sizeof(activation_block), apart = panels * in->b_panel;
  const void *a = in->a;
  ROLLED for (int64_t panel = 0; panel < panels; panel++) {
    const void *b = in->b + panel * in->b_panel;
    vf32 totals[STREAMS][TILE_VECTORS] = {0};
    ROLLED for (int64_t offset = 0; offset != end; offset += sizeof(activation_block)) {
      UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        prefetch_stream(b + stream * apart);
        multiply_block(totals + stream, &a, offset, b + stream * apart, 1, TILE_VECTORS);
      }
      b += sizeof(weight_block);
    }
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
      __builtin_memcpy(in->c + (stream * panels + panel) * PANEL * WORD, totals[stream], sizeof totals[0]);
    }
  }
}

static void microkernel(const omep_operands *in, int64_t rows, int64_t columns) {
  const int64_t panels = columns / (STREAMS * PANEL), streamed = panels * STREAMS;
  if (rows > 1 || in->accumulate || !panels) return multiply_rows(in, rows, columns);
  multiply_streams(in, panels);
  omep_operands rest = *in;
  rest.b += streamed * rest.b_panel, rest.c += streamed * PANEL * WORD;
  multiply_rows(&rest, 1, columns - streamed * PANEL);
}

int FUNCTION(omep_runtime *rt, const omep_gemm_args *args) {
  const omep_gemm_format format = {microkernel, sizeof(activation_block), B_STEP};
  return omep_gemm_packed(rt, args, format);
}
