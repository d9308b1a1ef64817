/* All of the C that differs between operating systems. A library includes system.c once, before
 * anything else, and otherwise keeps to ISO C's strings, malloc, snprintf and atomics. */
#ifndef OMEP_SYSTEM_H
#define OMEP_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "platform/freestanding.h"

/* A character of a path in ONNX Runtime's interface. All other paths are UTF-8. */
#ifdef _WIN32
typedef uint16_t path_char;
#else
typedef char path_char;
#endif

/* Files and libraries. Each returns null on failure, and puts the system's words in `error`. */

/* The caller frees it. */
char *system_path_to_utf8(const path_char *path);
/* The whole of a regular file, which the caller frees. */
void *system_read_file(const char *path, size_t *size, char *error, size_t room);
/* The same, mapped read-only. An empty file is a failure. */
const void *system_map_file(const char *path, size_t *size, char *error, size_t room);
void system_unmap_file(const void *data, size_t size);
/* It is never unloaded, and no other user can change it. */
void *system_load_library(const void *bytes, size_t size, char *error, size_t room);
void *system_find_symbol(void *library, const char *name);

/* The machine. */

/* Whether the CPU has a feature of clang's name, and the system lets it be used. */
bool system_cpu_has(const char *feature);
/* The machine's cores, whatever the process may use. At least 1. */
int system_physical_cores(void);

/* One pointer for each thread, which starts as null. */
const volatile void *system_thread_value(void);
void system_set_thread_value(const volatile void *value);

/* Memory. */

#define HUGE_PAGE ((size_t)2 << 20)

size_t system_page_size(void);
/* Pages that are never touched take no memory. */
char *system_map_pages(size_t bytes);
/* The same, in huge pages where the system has them. The size is a multiple of HUGE_PAGE. */
char *system_map_huge_pages(size_t bytes);
/* Cuts a mapping down to its first `kept` bytes, which are whole pages. */
void system_shrink_pages(char *mapping, size_t bytes, size_t kept);
void system_unmap_pages(char *mapping, size_t bytes);
/* Makes any use of these pages a fault. */
bool system_forbid_pages(char *start, size_t bytes);
/* The pages stay mapped, but take no memory until their next use, and lose their contents. */
void system_discard_pages(char *start, size_t bytes);
/* The same for pages of a file, which are read again on their next use. */
void system_release_file_pages(char *start, size_t bytes);

/* How much may be read of a block that any library got from malloc or new; 0 if unknown. */
size_t system_block_size(void *memory);

#endif
