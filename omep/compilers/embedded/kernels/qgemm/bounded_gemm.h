/* A GEMM of bytes for x86 without VNNI, which has no instruction that sums bytes' products in
 * int32. Summing them in int16 takes half the multiplications, and is exact while the sums fit.
 *
 * With the zero point taken off, a sum is at most the length of A's part times the length of B's
 * (Cauchy and Schwarz). Both are measured, and each tile sums for as long as they allow. The
 * results are those of u8s8_gemm.h, less the zero point times each column's sum. */
#ifndef OMEP_BOUNDED_GEMM_H
#define OMEP_BOUNDED_GEMM_H

#include "gemm/gemm.h"

/* A segment of the depth is four groups of words. Its sums run over one, two or all four. */
#define GROUP 8
#define SEGMENT 32

/* Few rows wait for B, and the bounds would only add to that. The short sums saturate as ORT's do,
 * so they serve only where it does. */
INLINE bool is_bounded(const omep_runtime *rt, int64_t rows) {
  return rows >= 12 && rt->saturates_bytes;
}

/* Each word has two sums, and so two lengths. Those of the four groups come first, then those of
 * the two halves, then those of the segment. The last two places have the zero point. */
#define LENGTHS 16
typedef uint16_t omep_lengths __attribute__((ext_vector_type(LENGTHS)));
enum { GROUP_LENGTHS = 0, HALF_LENGTHS = 8, SEGMENT_LENGTHS = 12, ZERO_POINT = 14 };

typedef struct {
  /* One batch, with a packed B. It comes first, so that a microkernel finds the rest from it. */
  omep_gemm_args gemm;
  /* A's zero point, and the sum of each column of B. */
  const int32_t *zero, *sums;
  /* A's lengths, as [row][segment], and the most that B allows, as [panel][segment]. With windows
   * the rows here are the images' pixels, each of which is whole segments. */
  const omep_lengths *lengths, *limits;
  /* [panel][group + 1][column]: for both sums of a word, the weights before the group, added up in
   * int16 with wrapping. */
  const int32_t *totals;
} omep_bounded_gemm_args;

int omep_bounded_gemm(omep_runtime *rt, const omep_bounded_gemm_args *args);

#endif
