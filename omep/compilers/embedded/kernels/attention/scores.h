/* Attention's two products for one block of queries and keys. Queries run through the lanes, so
 * every matrix here but K and V has a column for each query. */
#ifndef OMEP_SCORES_H
#define OMEP_SCORES_H

#include "microkernel/microkernel.h"

/* A block of scores stays in the L1 cache. BLOCK_QUERIES is also the step from row to row. */
#define BLOCK_QUERIES (PANEL >= 32 ? 2 * PANEL : 4 * PANEL)
#define BLOCK_KEYS (PANEL >= 32 ? 72 : 66)

/* With bf16, neighbours along the depth of each product share a word: along the head in K and q,
 * and along the keys in V and the weights. Rows and depths then count words. */
#define PER_WORD (OMEP_BF16_ATTENTION ? 2 : 1)

/* `vectors` is the width of the block, and `keys` its height. */
typedef struct {
  int64_t vectors, keys;
  const float *k, *v;
  int64_t k_row, v_row, head_size, value_size;
  const float *q;
  float *scores, *weighted;
} omep_score_block;

/* scores = K q. */
void omep_score(const omep_score_block *block);

/* weighted = (weighted * before + Vᵀ scores) * after, with a factor for each query. A null
 * `before` counts as zeros, and a null `after` as ones. */
void omep_weigh_values(const omep_score_block *block, const vf32 *before, const vf32 *after);

#endif
