/* A double of a region, whose output is the size of the pool, then what NUMBER is. */
#include "region_abi.h"

int companion(void);

int omep_region_abi(void) { return ABI; }
int omep_region_prepare(omep_runtime *runtime, const omep_tensor *weights, void **state) {
  return 0;
}

int omep_region_run(omep_runtime *runtime, const void *state, const omep_tensor *inputs) {
  float *output = runtime->output(runtime, 0, (int64_t[]){2}, 1);
  if (!output) return OMEP_NO_MEMORY;
  output[0] = runtime->threads;
  output[1] = NUMBER;
  return OMEP_OK;
}
