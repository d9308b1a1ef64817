/* Block-quantized weights as the microkernels read them. A step is one block along K.
 *
 * For each panel and block there are rows of PANEL elements: first the values, which are unsigned
 * and fill each word from its lowest bits up, then a row of scales, and then a row of zero points,
 * both of the type SCALE: f32, f16 or bf16.
 * Without HAS_ZERO that row is left out, and the zero point is the middle of the range.
 *
 * With SIGNED_B, which is for floats that omep itself has quantized, the sides change roles: B is
 * signed and has the sums of its values in place of zero points, and A is unsigned (except on Arm)
 * and has its zero point in place of the sum.
 *
 * This folder's files are templates, built with BITS, BLOCK, HAS_ZERO and SCALE defined. */
#ifndef OMEP_NBITS_LAYOUT_H
#define OMEP_NBITS_LAYOUT_H

#include "gemm/gemm.h"

#ifndef SIGNED_B
#define SIGNED_B 0
#endif

/* Below this the inverse of a scale would overflow, and a block is as good as zeros. */
#define SMALLEST_EXTENT 0x1p-118f

#define VALUES_PER_WORD (32 / BITS)
#define VALUE_WORDS (BLOCK / VALUES_PER_WORD)
#define LOAD_SCALES(from) LOAD_AS_F32(SCALE)(from, LANES)
#define MIDDLE (1 << (BITS - 1))

typedef struct {
  int32_t values[VALUE_WORDS][PANEL];
  SCALE scales[PANEL];
  SCALE zeros[HAS_ZERO][PANEL];
} weight_block;

#define B_STEP ((int64_t)sizeof(weight_block) / PANEL)

/* A block of a row of A, in 8 bits. */
typedef struct {
  /* In the order in which the weights come out of their words: for 4 bits, of each eight the even
   * ones and then the odd ones. */
  int8_t values[BLOCK];
  float scale;
  /* Of the values; without HAS_ZERO, already times the zero point. */
  float sum;
} activation_block;

/* A few rows of A read each weight once, straight from memory, and fetch this many bytes on. */
#define STREAM_DISTANCE 512

INLINE void prefetch_stream(const weight_block *block) {
  UNROLL for (unsigned line = 0; line < sizeof *block; line += 64) {
    __builtin_prefetch((const void *)block + STREAM_DISTANCE + line);
  }
}

#endif
