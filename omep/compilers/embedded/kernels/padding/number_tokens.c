#include "padding/number_tokens.h"

int omep_number_tokens(omep_runtime *rt, const omep_number_tokens_args *t) {
  int64_t number = 0;
  ROLLED for (int64_t sequence = 0; sequence < t->sequences; sequence++) {
    t->starts[sequence] = number;
    ROLLED for (int64_t position = 0; position < t->lengths[sequence]; position++, number++) {
      t->sequence_of[number] = sequence, t->position_of[number] = position;
    }
  }
  t->starts[t->sequences] = number;
  return OMEP_OK;
}
