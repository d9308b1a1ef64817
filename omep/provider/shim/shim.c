/* The library that ONNX Runtime loads. It is one translation unit, so that a first use starts
 * one compiler, and only what is marked EXPORT leaves it. */
#include "platform/system.c"

#include "ort_api.h"
#include "region_abi.h"

static ort_functions ort;

/* Each part uses only those above it. */
#include "saturation.c"
#include "pages.c"
#include "scratch.c"
#include "kept.c"
#include "weights.c"
#include "guarded.c"
#include "terminate.c"
#include "call.c"
#include "region.c"
#include "describe.c"
#include "provider.c"
