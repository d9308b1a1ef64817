/* All that the shim and the standalone library share. */
#include "platform/system.c"

#include "ort_api.h"
#include "region_abi.h"

static ort_functions ort;

/* For a fact that can be done without. */
static bool known(ort_status status) {
  if (status) ort.ReleaseStatus(status);
  return !status;
}

/* Each part uses only those above it. */
#include "format/format.c"
#include "saturation.c"
#include "pages.c"
#include "scratch.c"
#include "kept.c"
#include "weights.c"
#include "guarded.c"
#include "terminate.c"
#include "call.c"
#include "region.c"
#include "factory.c"
