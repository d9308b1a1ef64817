/* Rows of float32 times packed block-quantized weights. K is a whole number of blocks. One or two
 * rows dequantize the weights in registers, and more rows share a dequantized copy of each block of
 * B. */
#include "gemm/widening_gemm.h"
#include "nbits/layout.h"

#define ADD(a, b) ((a) + (b))
/* From this many rows on, the copy pays. */
#define MANY_ROWS 3

/* The value at a constant place in each word, dequantized. */
INLINE vf32 weight_at(const weight_block *b, int word, int place, int v) {
  const vu32 bits = (vu32)load_i32(b->values[word] + v * LANES, LANES) >> place * BITS;
  const vf32 value = CONVERT((vi32)(bits & (2 * MIDDLE - 1)), vf32);
  const vf32 zero = HAS_ZERO ? LOAD_SCALES(b->zeros[0] + v * LANES) : MIDDLE;
  return (value - zero) * LOAD_SCALES(b->scales + v * LANES);
}

/* `rows` and `vectors` are constants in each copy. */
INLINE void multiply_tiles(const omep_operands *in, int64_t panels, int rows, int vectors) {
  if (rows >= MANY_ROWS) __builtin_unreachable();
  /* So few rows have too few sums to hide the latency of their additions. */
  const int ways = 4 / rows;
  ROLLED for (int64_t panel = 0; panel < panels; panel++) {
    const weight_block *b = in->b + panel * in->b_panel;
    const void *a = in->a;
    vf32 sums[TILE_ROWS][TILE_VECTORS] = {0};
    ROLLED for (int64_t block = 0; block < in->k; block++, b++) {
      prefetch_stream(b);
      ROLLED for (int word = 0; word < VALUE_WORDS; word++, a += VALUES_PER_WORD * WORD) {
        UNROLL for (int place = 0; place < VALUES_PER_WORD; place++) {
          UNROLL for (int v = 0; v < vectors; v++) {
            const vf32 weight = weight_at(b, word, place, v);
            UNROLL for (int row = 0; row < rows; row++) {
              sums[row * ways + place % ways][v] +=
                  ((const float *)(a + row * in->lda))[place] * weight;
            }
          }
        }
      }
    }
    UNROLL for (int row = 0; row < rows; row++) {
      UNROLL for (int v = 0; v < vectors; v++) {
        float *c = in->c + row * in->ldc + (panel * PANEL + v * LANES) * WORD;
        vf32 sum = in->accumulate ? load_f32(c, LANES) : 0.f;
        UNROLL for (int way = 0; way < ways; way++) sum += sums[row * ways + way][v];
        store_f32(c, LANES, sum);
      }
    }
  }
}

#include "microkernel/tile_cases.h"

static void dequantize_panel(float *restrict to, const void *restrict panel, int64_t blocks) {
  ROLLED for (const weight_block *b = panel; blocks > 0; blocks--, b++) {
    ROLLED for (int word = 0; word < VALUE_WORDS; word++) {
      UNROLL for (int place = 0; place < VALUES_PER_WORD; place++) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++, to += LANES) {
          store_f32(to, LANES, weight_at(b, word, place, v));
        }
      }
    }
  }
}

int FUNCTION(omep_runtime *rt, const omep_gemm_args *g) {
  _Static_assert(BLOCK <= COPY_DEPTH, "a copy holds whole blocks");
  const omep_gemm_format format = {multiply_rows, BLOCK * WORD, B_STEP, .widen = dequantize_panel};
  return (g->m < MANY_ROWS ? omep_gemm_packed : omep_widening_gemm)(rt, g, format);
}
