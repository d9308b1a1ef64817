#include "nbits/nbits_pack.h"

#include "nbits/layout.h"

/* The values from `k` on of one column, with zeros past the end. */
INLINE uint32_t word_at(const omep_nbits_pack_args *p, int64_t k, int64_t column) {
  int64_t at = k * p->stride_k + column * p->stride_n;
  uint32_t word = 0;
  if (p->stride_k == 1 && k + VALUES_PER_WORD <= p->k && at * BITS % 8 == 0) {
    __builtin_memcpy(&word, p->values + at * BITS / 8, sizeof word);
    return word;
  }
  ROLLED for (int i = 0; i < VALUES_PER_WORD && k + i < p->k; i++, at += p->stride_k) {
    const uint32_t value = p->values[at * BITS / 8] >> at * BITS % 8 & (2 * MIDDLE - 1);
    word |= value << i * BITS;
  }
  return word;
}

static void pack_panel(const void *context, int64_t panel) {
  const omep_nbits_pack_args *p = context;
  const int64_t blocks = ceil_div(p->k, BLOCK), columns = min_size(PANEL, p->n - panel * PANEL);
  weight_block *to = (weight_block *)p->to + panel * blocks;
  /* Flipping the sign bit adds MIDDLE to a signed value. */
  const uint32_t flip = p->is_signed ? UINT32_MAX / (2 * MIDDLE - 1) * MIDDLE : 0;
  if (columns < PANEL) __builtin_memset(to, 0, blocks * sizeof *to);
  for (int64_t block = 0; block < blocks; block++, to++) {
    for (int64_t i = 0, column = panel * PANEL; i < columns; i++, column++) {
      for (int word = 0; word < VALUE_WORDS; word++) {
        to->values[word][i] = word_at(p, block * BLOCK + word * VALUES_PER_WORD, column) ^ flip;
      }
      to->scales[i] = ((const SCALE *)p->scales)[column * blocks + block];
#if HAS_ZERO
      to->zeros[0][i] = ((const SCALE *)p->zeros)[column * blocks + block];
#endif
    }
  }
}

int FUNCTION(omep_runtime *rt, const omep_nbits_pack_args *p) {
  omep_parallel(rt, pack_panel, p, ceil_div(p->n, PANEL), p->k * PANEL / 2);
  return OMEP_OK;
}
