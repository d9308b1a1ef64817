/* Implements system.h for the system that is compiled for. */
#if defined(__linux__) && !defined(_GNU_SOURCE)
#define _GNU_SOURCE
#endif
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "platform/freestanding.c"
#include "platform/system.h"

#ifdef __x86_64__
#include "platform/x86.c"
#endif

#if defined(_WIN32)
#include "platform/windows/windows.c"
#elif defined(__APPLE__)
#include "platform/posix/macos.c"
#else
#include "platform/posix/linux.c"
#endif
