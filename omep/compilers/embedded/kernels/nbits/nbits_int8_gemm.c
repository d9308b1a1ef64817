/* Rows of activation_block times packed block-quantized weights. Each block is summed in integers,
 * and then scaled and added in float32.
 *
 * Without VNNI or Arm's dot product the sums are int16. A run of eight steps of 4-bit values always
 * fits that, so 8-bit values are taken in two passes, one for each half. A SIGNED_B has no pair
 * that saturates, and is summed in int32 straight away. */
#include "nbits/layout.h"
#include "simd/dots.h"

#define ADD(a, b) ((a) + (b))
/* A step here is four values of each column. */
#define RUN_STEPS (BLOCK < 32 ? BLOCK / 4 : 8)
#define RUNS (BLOCK / 4 / RUN_STEPS)

#if defined(ARM_DOTS)
#define SUMS_IN_INT32 1
#define DOT dot_with_word
/* Unsigned bytes become signed as they are loaded. */
#define IS_CENTRED (BITS == 8 && !SIGNED_B)
#else
#ifdef VNNI
#define SUMS_IN_INT32 1
#define UNSIGNED_DOT dot_bytes
#else
#define SUMS_IN_INT32 SIGNED_B
#define UNSIGNED_DOT dot_bytes_saturating
#endif
#define DOT(sum, b, a) (SIGNED_B ? UNSIGNED_DOT(sum, a, b) : UNSIGNED_DOT(sum, b, a))
#define IS_CENTRED 0
#endif
#define PASSES (SUMS_IN_INT32 ? 1 : BITS / 4)

/* A tile of one row spans STREAMS panels. */
typedef vi32 tile_sums[TILE_ROWS * TILE_VECTORS];
typedef vf32 tile_totals[TILE_ROWS * TILE_VECTORS];

/* One block of each of a tile's rows and panels. `rows` and `vectors` are constants in each copy.
 */
typedef struct {
  const void *a[TILE_ROWS];
  int64_t a_offset;
  const void *b;
  /* The bytes from one of its panels to the next. */
  int64_t apart;
  int rows, vectors;
} tile;

INLINE const weight_block *block_of(const tile *t, int v) {
  return t->b + v / TILE_VECTORS * t->apart;
}

INLINE vi32 weights_at(const tile *t, int v, int run, int step, int pass) {
  const int32_t *from = block_of(t, v)->values[run * VALUE_WORDS / RUNS + step * BITS / 8];
  vi32 word = load_i32(from + v % TILE_VECTORS * LANES, LANES);
  if (BITS == 8 && SUMS_IN_INT32) return IS_CENTRED ? word ^ (int32_t)0x80808080 : word;
#ifdef ARM_DOTS
  typedef uint8_t bytes __attribute__((ext_vector_type(WORD * LANES)));
  if (step % 2) return (vi32)((bytes)word >> 4);
#endif
  if (BITS == 4 ? step % 2 : pass) word >>= 4;
#if defined(IS_NATIVE_X86) && LANES == 8
  /* A tall tile has no register left for the mask. */
  static const vi32 mask = 0x0f0f0f0f;
  if (t->rows > 4) __asm__("vpand %1, %0, %0" : "+x"(word) : "m"(mask));
  if (t->rows > 4) return word;
#endif
  return word & 0x0f0f0f0f;
}

/* Spreads the prefetches of each stream over its steps. A burst of them would stall the loads. */
INLINE void prefetch_share(const tile *t, int v, int run, int step) {
  const int lines = ceil_div(sizeof(weight_block), RUNS * 64), slots = RUN_STEPS * TILE_VECTORS;
  const int slot = step * TILE_VECTORS + v % TILE_VECTORS;
  const int line = slot * lines / slots;
  if (slot == 0 || line != (slot - 1) * lines / slots) {
    const void *block = block_of(t, v);
    __builtin_prefetch(block + STREAM_DISTANCE + (run * lines + line) * 64);
  }
}

INLINE void multiply_run(tile_sums sums, const tile *t, int run, int pass) {
  UNROLL for (int step = 0; step < RUN_STEPS; step++) {
    vi32 weights[STREAMS * TILE_VECTORS];
    UNROLL for (int row = 0; row < t->rows; row++) {
      const vi32 four = ((const int32_t *)(t->a[row] + t->a_offset))[run * RUN_STEPS + step];
      UNROLL for (int v = 0; v < t->vectors; v++) {
        if (row == 0) weights[v] = weights_at(t, v, run, step, pass);
        if (t->vectors > TILE_VECTORS && pass == 0) prefetch_share(t, v, run, step);
        vi32 sum = sums[row * t->vectors + v];
        if (SUMS_IN_INT32) sum = DOT(sum, weights[v], four);
        else if (step == 0) sum = pairs_of_bytes(weights[v], four);
        else sum = (vi32)((vpairs)sum + (vpairs)pairs_of_bytes(weights[v], four));
        PIN(sum);
        sums[row * t->vectors + v] = sum;
      }
    }
  }
}

INLINE void add_to_totals(tile_totals totals, tile_sums sums, const tile *t, int pass,
                          bool takes_zero) {
  UNROLL for (int v = 0; v < t->vectors; v++) {
    const weight_block *b = block_of(t, v);
    const int column = v % TILE_VECTORS * LANES;
    const vf32 scales = LOAD_SCALES(b->scales + column);
    const vf32 zeros = HAS_ZERO && takes_zero ? LOAD_SCALES(b->zeros[0] + column) : 1.f;
    UNROLL for (int row = 0, i = v; row < t->rows; row++, i += t->vectors) {
      const activation_block *a = t->a[row] + t->a_offset;
      vf32 dot =
          CONVERT(SUMS_IN_INT32 ? sums[i] : pairs_of_shorts(sums[i], 0x10001 << 4 * pass), vf32);
      if (takes_zero && HAS_ZERO) dot -= a->sum * (IS_CENTRED ? zeros - MIDDLE : zeros);
      else if (takes_zero && !IS_CENTRED) dot -= a->sum;
      vf32 total = totals[i] + dot * (a->scale * scales);
      PIN(total);
      totals[i] = total;
    }
  }
}

#ifdef ARM_MATRICES
/* Two steps and two rows at a time, which share their sums as in microkernel/tile.h. */
INLINE void multiply_matrices(tile_sums sums, const tile *t) {
  ROLLED for (int run = 0; run < RUNS; run++) {
    UNROLL for (int step = 0; step < RUN_STEPS; step += 2) {
      const int64_t offset = t->a_offset + (run * RUN_STEPS + step) * WORD;
      vi32 pairs[TILE_ROWS / 2];
      UNROLL for (int row = 0; row < t->rows; row += 2) {
        pairs[row / 2] =
            pair_of_rows(t->a[row] + offset, t->a[min_size(row + 1, t->rows - 1)] + offset);
      }
      UNROLL for (int v = 0; v < t->vectors; v++) {
        const vi32 first = weights_at(t, v, run, step, 0),
                   second = weights_at(t, v, run, step + 1, 0);
        UNROLL for (int half = 0; half < 2; half++) {
          const vi32 columns = half ? __builtin_shufflevector(first, second, 2, 6, 3, 7)
                                    : __builtin_shufflevector(first, second, 0, 4, 1, 5);
          UNROLL for (int row = 0; row < t->rows; row += 2) {
            vi32 *sum = sums + (row + half) * t->vectors + v;
            *sum = multiply_byte_matrices(*sum, pairs[row / 2], columns);
            PIN(*sum);
          }
        }
      }
    }
  }
  UNROLL for (int row = 0; row < t->rows; row += 2) {
    UNROLL for (int v = 0; v < t->vectors; v++) {
      sort_pair(sums + row * t->vectors + v, sums + (row + 1) * t->vectors + v);
    }
  }
}
#endif

INLINE void multiply_block(tile_totals totals, const tile *t) {
  tile_sums sums = {0};
#ifdef ARM_MATRICES
  if (t->rows > 2) return multiply_matrices(sums, t), add_to_totals(totals, sums, t, 0, true);
#endif
  ROLLED for (int run = 0; run < RUNS; run++) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      multiply_run(sums, t, run, pass);
      if (SUMS_IN_INT32) continue;
      if (run == 0 && pass == 0) add_to_totals(totals, sums, t, pass, true);
      else add_to_totals(totals, sums, t, pass, false);
    }
  }
  if (SUMS_IN_INT32) add_to_totals(totals, sums, t, 0, true);
}

/* Each tile fetches its share of the B that comes next. With few tiles the shares would be large
 * and late, so they fetch the B that is in use instead. */
INLINE void prefetch_ahead(const weight_block *b, const void *share, int64_t bytes, int rows) {
  const int64_t most = max_size(sizeof *b / 4 / 64, 1) * 64;
  if (rows == 1 || bytes > most) return prefetch_stream(b);
  __builtin_prefetch(share, 0, 2);
  ROLLED for (int64_t i = 64; i < bytes; i += 64) __builtin_prefetch(share + i, 0, 2);
}

INLINE void multiply_tiles(const omep_operands *in, int64_t panels, int rows, int vectors) {
  const int64_t end = in->k * sizeof(activation_block);
  /* One share takes the place of all the prefetches that the driver expects for a block. */
  const int64_t prefetch_step =
      in->prefetch_step * (sizeof(activation_block) / WORD / STEPS_PER_PREFETCH);
  tile t = {.rows = rows, .vectors = vectors};
  UNROLL for (int row = 0; row < rows; row++) {
    t.a[row] = in->a + row * in->lda;
    KEEP_IN_REGISTER(t.a[row]);
  }
  ROLLED for (int64_t panel = 0; panel < panels; panel++) {
    const void *prefetch = in->prefetch + panel * in->prefetch_panel;
    void *c = in->c + panel * PANEL * WORD;
    /* The integer sums fill the registers, so these stay in memory. */
    tile_totals storage;
    vf32 *totals = storage;
    if (rows > 2) KEEP_IN_REGISTER(totals);
    UNROLL for (int i = 0; i < rows * vectors; i++) {
      const float *before = c + i / vectors * in->ldc + i % vectors * LANES * WORD;
      __builtin_prefetch(before);
      totals[i] = in->accumulate ? load_f32(before, LANES) : 0.f;
    }
    t.b = in->b + panel * in->b_panel;
    ROLLED for (t.a_offset = 0; t.a_offset != end; t.a_offset += sizeof(activation_block)) {
      KEEP_IN_REGISTER(t.a_offset);
      prefetch_ahead(t.b, prefetch, prefetch_step, rows);
      multiply_block(totals, &t);
      prefetch += prefetch_step, t.b += sizeof(weight_block);
    }
    UNROLL for (int i = 0; i < rows * vectors; i++) {
      store_f32(c + i / vectors * in->ldc + i % vectors * LANES * WORD, LANES, totals[i]);
    }
  }
}

#include "microkernel/tile_cases.h"

/* One row is bound by memory, which delivers most to several streams at once. Each stream has a
 * range of so many neighbouring panels. */
static __attribute__((noinline)) void multiply_streams(const omep_operands *in, int64_t panels) {
  const int64_t end = in->k * sizeof(activation_block);
  tile t = {{in->a}, .apart = panels * in->b_panel, 1, STREAMS * TILE_VECTORS};
  ROLLED for (int64_t panel = 0; panel < panels; panel++) {
    t.b = in->b + panel * in->b_panel;
    tile_totals storage = {0};
    vf32 *totals = storage;
    KEEP_IN_REGISTER(totals);
    ROLLED for (t.a_offset = 0; t.a_offset != end; t.a_offset += sizeof(activation_block)) {
      multiply_block(totals, &t);
      t.b += sizeof(weight_block);
    }
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
      __builtin_memcpy(in->c + (stream * panels + panel) * PANEL * WORD,
                       totals + stream * TILE_VECTORS, PANEL * WORD);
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
