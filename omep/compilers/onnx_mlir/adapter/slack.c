/* Linked into each of onnx-mlir's libraries, whose vector loops read past the ends of blocks. */
#include <stddef.h>

#include "slack.h"

void *realloc(void *, size_t);

__attribute__((visibility("hidden"))) void *malloc(size_t bytes) {
  size_t padded = bytes + VECTOR_ELEMENTS * sizeof(double);
  return padded < bytes ? 0 : realloc(0, padded);
}
