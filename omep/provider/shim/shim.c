/* The library that ONNX Runtime loads when there is a Python. It is one translation unit, so that a
 * first use starts one compiler, and only what is marked EXPORT leaves it. */
#define FOR_PYTHON EXPORT
#define OMEP_VERSION "" /* Python tells it. */

#include "core.c"
#include "describe.c"
#include "provider.c"
