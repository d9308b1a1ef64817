/* One direction of an LSTM or a GRU. What depends on the input alone is computed beforehand. */
#ifndef OMEP_RECURRENT_H
#define OMEP_RECURRENT_H

#include "runtime/common.h"

typedef struct {
  /* No sequence has more steps than the longest, and the states of later ones are zeros. */
  int64_t steps, longest, batch, hidden;
  bool is_reversed;
  /* [longest][batch][gates * hidden]: the input's part of each gate, biases included. */
  const float *inputs;
  /* Packed. A GRU has its update and reset gates in the first, and its candidate in the second. */
  const float *weights, *candidate_weights;
  /* [batch], or null. */
  const int32_t *lengths;
  /* States are [batch][hidden]. A GRU has no cell. */
  const float *first_state, *first_cell;
  float *state, *cell;
  /* The state of each step. */
  float *out;
  int64_t out_step;
  /* For an LSTM: null, or [3][hidden]. */
  const float *peepholes;
  /* For a GRU: null, or the bias of the candidate's product, which the reset gate then scales. */
  const float *bias_before_reset;
} omep_recurrent_args;

int omep_recurrent(omep_runtime *rt, const omep_recurrent_args *args);

#endif
