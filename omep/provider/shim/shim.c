/* The library that ONNX Runtime loads. It is one translation unit, so that a first use starts
 * one compiler, and only what is marked EXPORT leaves it. */
#define _GNU_SOURCE
#include <malloc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ort_api.h"
#include "region_abi.h"

#define EXPORT __attribute__((visibility("default")))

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
