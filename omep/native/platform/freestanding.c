/* Functions that compiled code calls, and that the system's C library does not export. Each
 * library includes this once. */
#include "platform/freestanding.h"

#ifdef _WIN32
#include <stdarg.h>
#include <stddef.h>

#if !__STDC_HOSTED__
int __stdio_common_vsprintf(uint64_t options, char *to, size_t room, const char *format,
                            void *locale, va_list values);
#endif

int vsnprintf(char *to, size_t room, const char *format, va_list values) {
  enum { AS_ISO_C = 2 };
  return __stdio_common_vsprintf(AS_ISO_C, to, room, format, NULL, values);
}

int snprintf(char *to, size_t room, const char *format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(to, room, format, values);
  va_end(values);
  return length;
}

/* The compiler joins a sine and a cosine of one value into these. Volatile keeps it from doing
 * so here. */
void sincos(volatile double x, double *sine, double *cosine) {
  *sine = __builtin_sin(x);
  *cosine = __builtin_cos(x);
}

void sincosf(volatile float x, float *sine, float *cosine) {
  *sine = __builtin_sinf(x);
  *cosine = __builtin_cosf(x);
}
#endif
