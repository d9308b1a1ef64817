/* system.h on macOS, on Apple silicon. */
#include <malloc/malloc.h>
#include <sys/sysctl.h>

#include "platform/posix/posix.c"

void *system_load_library(const void *bytes, size_t size, char *error, size_t room) {
  return load_from_temporary_file(bytes, size, error, room);
}

static int system_number(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

bool system_cpu_has(const char *feature) {
  if (!strcmp(feature, "dotprod")) return system_number("hw.optional.arm.FEAT_DotProd");
  if (!strcmp(feature, "i8mm")) return system_number("hw.optional.arm.FEAT_I8MM");
  if (!strcmp(feature, "bf16")) return system_number("hw.optional.arm.FEAT_BF16");
  return !strcmp(feature, "neon");
}

int system_physical_cores(void) {
  int cores = system_number("hw.physicalcpu");
  return cores > 0 ? cores : 1;
}

char *system_map_huge_pages(size_t bytes) { return system_map_pages(bytes); }
void system_discard_pages(char *start, size_t bytes) { madvise(start, bytes, MADV_FREE); }
size_t system_block_size(void *memory) { return malloc_size(memory); }
