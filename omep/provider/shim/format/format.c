/* The one reader of compiled models, whose format docs/deployment.md describes. The shim and the
 * standalone library both include it. It knows nothing of ONNX Runtime, and takes any bytes. */
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "region_abi.h"

/* Users keep these files: every later release must read what any earlier one wrote. */
#define NEWEST_FORMAT 2

typedef struct {
  const uint8_t *data;
  size_t size;
} byte_range;

/* Why a model cannot be opened. The first cause stays. */
typedef struct {
  char text[1024];
} refusal;

static void append(refusal *why, const char *text, size_t size) {
  size_t used = strlen(why->text), room = sizeof why->text - 1 - used;
  if (size > room) size = room;
  memcpy(why->text + used, text, size);
  why->text[used + size] = 0;
}

static void append_text(refusal *why, const char *text) { append(why, text, strlen(text)); }

/* Returns false, for its caller to return. */
__attribute__((format(printf, 2, 3))) static bool refuse(refusal *why, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (!why->text[0]) vsnprintf(why->text, sizeof why->text, format, arguments);
  va_end(arguments);
  return false;
}

#define DAMAGED(why, format, ...) \
  refuse(why, "the compiled model is damaged (" format ")", ##__VA_ARGS__)

static bool out_of_memory(refusal *why) {
  return refuse(why, "failed to allocate memory to open the compiled model");
}

static uint32_t le16(const uint8_t *p) { return p[0] | (uint32_t)p[1] << 8; }
static uint32_t le32(const uint8_t *p) { return le16(p) | le16(p + 2) << 16; }

static uint64_t le64(const uint8_t *p) {
  uint64_t word;
  memcpy(&word, p, sizeof word);
  return __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? __builtin_bswap64(word) : word;
}

/* Each part uses only those above it. */
#include "checksums.c"
/* A first use waits for the shim's build, and optimising these would nearly double that. */
#ifdef __clang__
#pragma clang attribute push(__attribute__((optnone)), apply_to = function)
#endif
#include "zip.c"
#include "json.c"
#include "targets.c"
#include "reader.c"
#ifdef __clang__
#pragma clang attribute pop
#endif
