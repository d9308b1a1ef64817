/* The provider as a library that needs no Python: it runs models that were compiled ahead, and
 * compiles nothing. It is one translation unit, which exports only what ONNX Runtime looks for. */
#define FOR_PYTHON __attribute__((unused)) static

#include "../shim/core.c"
#ifdef __linux__
#include "platform/posix/companions.c"
#endif

/* Each part uses only those above it. */
#include "settings.c"
#include "loading.c"
#include "nodes.c"
#include "provider.c"
