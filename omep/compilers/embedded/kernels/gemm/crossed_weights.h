/* Packs and scales the weights of a crossed product, and judges whether they suit it. */
#ifndef OMEP_CROSSED_WEIGHTS_H
#define OMEP_CROSSED_WEIGHTS_H

#include "gemm/crossed.h"
#include "gemm/pack.h"

typedef struct {
  omep_pack_args matrix;
  float *notes;
  /* Else the identity is used only where it pays: a model that is compiled ahead may move. */
  bool on_any_cpu;
} omep_crossed_weights_args;

int omep_crossed_weights(omep_runtime *rt, const omep_crossed_weights_args *args);

#endif
