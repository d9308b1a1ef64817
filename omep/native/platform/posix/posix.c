/* The part of system.h that Linux and macOS share. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static void *system_failure(const char *words, char *error, size_t room) {
  snprintf(error, room, "%s", words);
  return NULL;
}

char *system_path_to_utf8(const path_char *path) { return strdup(path); }

/* Negative for a folder or a pipe. glibc exports fstat only since 2.33. */
static off_t size_of_file(int file) {
  char byte;
  return pread(file, &byte, 1, 0) < 0 ? -1 : lseek(file, 0, SEEK_END);
}

static void *read_open_file(int file, size_t *size, char *error, size_t room) {
  const off_t total = size_of_file(file);
  if (total < 0) return system_failure(strerror(errno), error, room);
  char *data = malloc(total + 1);
  if (!data) return system_failure(strerror(ENOMEM), error, room);
  for (*size = 0; *size < (size_t)total;) {
    /* macOS refuses a request for more than 2 GiB. */
    size_t left = total - *size, most = (size_t)1 << 30;
    ssize_t got = pread(file, data + *size, left < most ? left : most, *size);
    if (got == 0) break;
    if (got > 0) *size += got;
    else if (errno != EINTR) {
      system_failure(strerror(errno), error, room);
      free(data);
      return NULL;
    }
  }
  return data;
}

void *system_read_file(const char *path, size_t *size, char *error, size_t room) {
  /* Opening a pipe would wait for a writer. */
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return system_failure(strerror(errno), error, room);
  void *data = read_open_file(file, size, error, room);
  close(file);
  return data;
}

const void *system_map_file(const char *path, size_t *size, char *error, size_t room) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return system_failure(strerror(errno), error, room);
  const off_t total = size_of_file(file);
  void *data = total < 0 ? MAP_FAILED : mmap(NULL, *size = total, PROT_READ, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) data = system_failure(strerror(errno), error, room);
  close(file);
  return data;
}

void system_unmap_file(const void *data, size_t size) { munmap((void *)data, size); }

static bool write_all(int file, const char *bytes, size_t size, char *error, size_t room) {
  while (size) {
    ssize_t written = write(file, bytes, size);
    if (written < 0 && errno != EINTR) return system_failure(strerror(errno), error, room);
    if (written > 0) bytes += written, size -= written;
  }
  return true;
}

static void *load_path(const char *path, char *error, size_t room) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  return library ? library : system_failure(dlerror(), error, room);
}

/* A template for mkstemp or mkdtemp. The system knows a library by its name, so no name may ever
 * be used again. */
static void name_temporary(char *path, size_t room) {
  static _Atomic unsigned loads;
  const char *folder = getenv("TMPDIR");
  snprintf(path, room, "%s/omep-%u-XXXXXX", folder && *folder ? folder : "/tmp", loads++);
}

static void *load_from_temporary_file(const void *bytes, size_t size, char *error, size_t room) {
  char path[4096];
  name_temporary(path, sizeof path);
  int file = mkstemp(path);
  if (file < 0) {
    snprintf(error, room, "cannot write %s: %s", path, strerror(errno));
    return NULL;
  }
  void *library = write_all(file, bytes, size, error, room) ? load_path(path, error, room) : NULL;
  unlink(path);
  close(file);
  return library;
}

void *system_find_symbol(void *library, const char *name) { return dlsym(library, name); }

static _Thread_local const volatile void *thread_value;
const volatile void *system_thread_value(void) { return thread_value; }
void system_set_thread_value(const volatile void *value) { thread_value = value; }

size_t system_page_size(void) { return (size_t)getpagesize(); }

char *system_map_pages(size_t bytes) {
  void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

void system_shrink_pages(char *mapping, size_t bytes, size_t kept) {
  if (kept < bytes) munmap(mapping + kept, bytes - kept);
}

void system_unmap_pages(char *mapping, size_t bytes) { munmap(mapping, bytes); }
bool system_forbid_pages(char *start, size_t bytes) { return !mprotect(start, bytes, PROT_NONE); }
void system_release_file_pages(char *start, size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }
