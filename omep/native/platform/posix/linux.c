/* system.h on Linux. */
#include <malloc.h>
#include <sys/auxv.h>

#include "platform/posix/posix.c"

/* The system knows a library by its name, and descriptors' numbers come round again. Each load
 * spells its path anew, with a number in binary: "./" for 1 and "/" for 0. */
static void *load_descriptor(int file, char *error, size_t room) {
  static _Atomic uint32_t loads;
  char path[128] = "/proc/self/fd/", *end = path + strlen(path);
  for (uint32_t number = ++loads; number; number >>= 1) end = stpcpy(end, number & 1 ? "./" : "/");
  snprintf(end, path + sizeof path - end, "%d", file);
  void *known = dlopen(path, RTLD_LAZY | RTLD_NOLOAD); /* another copy of this code spelled it so */
  if (!known) return load_path(path, error, room);
  dlclose(known);
  return load_descriptor(file, error, room);
}

/* Needs no folder that can be written and run from, which a container may lack. */
static void *load_from_memory(const void *bytes, size_t size, char *error, size_t room) {
  int file = memfd_create("omep", MFD_CLOEXEC);
  if (file < 0) return NULL;
  void *library =
      write_all(file, bytes, size, error, room) ? load_descriptor(file, error, room) : NULL;
  close(file);
  return library;
}

/* Either way of loading may be the one that names the true cause, so both are told. */
static void after_first_cause(char **error, size_t *room) {
  size_t used = strlen(*error);
  if (!used || *room - used < 64) return;
  used += snprintf(*error + used, *room - used, "; and from a temporary file: ");
  *error += used, *room -= used;
}

/* A region links nothing, and finds these in the process. */
static void expose_runtime_libraries(void) {
  dlopen("libm.so.6", RTLD_LAZY | RTLD_GLOBAL);
  dlopen("libgcc_s.so.1", RTLD_LAZY | RTLD_GLOBAL);
}

void *system_load_library(const void *bytes, size_t size, char *error, size_t room) {
  expose_runtime_libraries();
  *error = 0;
  void *library = load_from_memory(bytes, size, error, room);
  if (!library) after_first_cause(&error, &room);
  return library ? library : load_from_temporary_file(bytes, size, error, room);
}

#if defined(__aarch64__)
bool system_cpu_has(const char *feature) {
  if (!strcmp(feature, "dotprod")) return getauxval(AT_HWCAP) >> 20 & 1;
  if (!strcmp(feature, "i8mm")) return getauxval(AT_HWCAP2) >> 13 & 1;
  if (!strcmp(feature, "bf16")) return getauxval(AT_HWCAP2) >> 14 & 1;
  return !strcmp(feature, "neon");
}
#elif !defined(__x86_64__)
bool system_cpu_has(const char *feature) { return false; }
#endif

/* Counts the CPUs that are the first of their core. */
int system_physical_cores(void) {
  int cores = 0, cpus = sysconf(_SC_NPROCESSORS_CONF);
  for (int cpu = 0; cpu < cpus; cpu++) {
    char path[96], siblings[16] = "";
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) continue;
    cores += read(file, siblings, sizeof siblings - 1) > 0 && atoi(siblings) == cpu;
    close(file);
  }
  return cores ? cores : cpus > 0 ? cpus : 1;
}

char *system_map_huge_pages(size_t bytes) {
  char *mapping = system_map_pages(bytes + HUGE_PAGE);
  if (!mapping) return NULL;
  size_t before = -(size_t)mapping % HUGE_PAGE;
  if (before) munmap(mapping, before);
  munmap(mapping + before + bytes, HUGE_PAGE - before);
  madvise(mapping + before, bytes, MADV_HUGEPAGE);
  return mapping + before;
}

void system_discard_pages(char *start, size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }
size_t system_block_size(void *memory) { return malloc_usable_size(memory); }
