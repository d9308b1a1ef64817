/* What differs between systems for code that has no C library, as a region has none. */
#ifndef OMEP_FREESTANDING_H
#define OMEP_FREESTANDING_H

#include <stdbool.h>
#include <stdint.h>

/* The names are those of targets.py. */
#if defined(_WIN32)
#define SYSTEM_NAME "windows"
#elif defined(__APPLE__)
#define SYSTEM_NAME "macos"
#else
#define SYSTEM_NAME "linux"
#endif

#if defined(__x86_64__)
#define SYSTEM_ARCH "x86_64"
#elif defined(__aarch64__)
#define SYSTEM_ARCH "aarch64"
#elif defined(__s390x__)
#define SYSTEM_ARCH "s390x"
#elif defined(__powerpc64__)
#define SYSTEM_ARCH "ppc64le"
#endif

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#ifdef __x86_64__
/* Whether the process may use AMX's registers. Linux refuses if the CPU has none, or if a signal
 * stack is too small for them. */
static inline bool system_permits_amx(void) {
#ifdef __linux__
  enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  int64_t result = ARCH_PRCTL;
  __asm__ volatile("syscall"
                   : "+a"(result)
                   : "D"((int64_t)REQUEST_PERMISSION), "S"((int64_t)TILE_DATA)
                   : "rcx", "r11", "memory");
  return result == 0;
#else
  /* Windows needs no request: it saves the registers, or it does not. */
  enum { TILE_STATE = 0x60000 };
  uint32_t low, high;
  __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & TILE_STATE) == TILE_STATE;
#endif
}
#endif

#endif
