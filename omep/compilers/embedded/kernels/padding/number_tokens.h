/* Numbers the first tokens of each sequence, one sequence after another. */
#ifndef OMEP_NUMBER_TOKENS_H
#define OMEP_NUMBER_TOKENS_H

#include "runtime/common.h"

typedef struct {
  int64_t sequences;
  /* How many tokens of each sequence count. */
  const int64_t *lengths;
  /* The number of each sequence's first token, and then the total. */
  int64_t *starts;
  /* For each number, the token's sequence and its position there. */
  int64_t *sequence_of, *position_of;
} omep_number_tokens_args;

#endif
