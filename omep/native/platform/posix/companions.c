/* On Linux, loads a library that needs others, which it finds by their names in $ORIGIN. Include
 * it after system.c. */
#include <elf.h>

typedef struct {
  const char *name, *bytes;
  size_t size;
  int descriptor; /* this file's own to use */
} library_file;

static bool copy_from(const library_file *file, uint64_t offset, void *to, size_t size) {
  return offset <= file->size && size <= file->size - offset &&
         memcpy(to, file->bytes + offset, size);
}

static bool is_elf(const library_file *file) {
  return file->size >= SELFMAG && !memcmp(file->bytes, ELFMAG, SELFMAG);
}

/* If the name at that offset is a companion's, the copy in memory gets that one's descriptor. */
static bool rename_one(const library_file *file, uint64_t offset, const library_file *files,
                       size_t count) {
  for (const library_file *other = files; other < files + count; other++) {
    char name[256], number[16];
    const size_t size = strlen(other->name) + 1;
    if (other->descriptor < 0 || size > sizeof name || !copy_from(file, offset, name, size) ||
        memcmp(name, other->name, size))
      continue;
    const ssize_t length = snprintf(number, sizeof number, "%d", other->descriptor) + 1;
    return (size_t)length <= size && pwrite(file->descriptor, number, length, offset) == length;
  }
  return true;
}

static bool rename_needed(const library_file *file, const library_file *files, size_t count) {
  Elf64_Ehdr header;
  Elf64_Shdr section, names;
  Elf64_Dyn entry;
  if (!copy_from(file, 0, &header, sizeof header)) return false;
  for (size_t i = 0; i < header.e_shnum; i++) {
    if (!copy_from(file, header.e_shoff + i * sizeof section, &section, sizeof section)) break;
    if (section.sh_type != SHT_DYNAMIC) continue;
    bool good =
        copy_from(file, header.e_shoff + section.sh_link * sizeof names, &names, sizeof names);
    for (uint64_t at = 0; good && at < section.sh_size; at += sizeof entry)
      good = copy_from(file, section.sh_offset + at, &entry, sizeof entry) &&
             (entry.d_tag != DT_NEEDED ||
              rename_one(file, names.sh_offset + entry.d_un.d_val, files, count));
    return good;
  }
  return false;
}

/* $ORIGIN is then /proc/self/fd, where a file's name is its descriptor. The system knows a library
 * by that name for good, so the descriptors stay open and are never used again. */
static void *load_all_from_memory(library_file *files, size_t count, size_t first, char *error,
                                  size_t room) {
  bool good = true;
  for (library_file *file = files; file < files + count; file++) {
    file->descriptor = -1;
    if (good && is_elf(file))
      good = (file->descriptor = memfd_create("omep", MFD_CLOEXEC)) >= 0 &&
             write_all(file->descriptor, file->bytes, file->size, error, room);
  }
  for (library_file *file = files; good && file < files + count; file++)
    good = file->descriptor < 0 || rename_needed(file, files, count);
  void *library = good ? load_descriptor(files[first].descriptor, error, room) : NULL;
  for (size_t i = 0; i < count; i++)
    if (files[i].descriptor >= 0 && (!library || i == first)) close(files[i].descriptor);
  return library;
}

static void *load_all_from_temporary_folder(library_file *files, size_t count, size_t first,
                                            char *error, size_t room) {
  char path[4096];
  name_temporary(path, sizeof path - 256);
  if (!mkdtemp(path)) {
    snprintf(error, room, "cannot write %s: %s", path, strerror(errno));
    return NULL;
  }
  const int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  bool good = true;
  for (size_t i = 0; good && i < count; i++) {
    int file = openat(folder, files[i].name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0700);
    if (file < 0) system_failure(strerror(errno), error, room);
    good = file >= 0 && write_all(file, files[i].bytes, files[i].size, error, room);
    if (file >= 0) close(file);
  }
  char *end = path + strlen(path);
  snprintf(end, path + sizeof path - end, "/%s", files[first].name);
  void *library = good ? load_path(path, error, room) : NULL;
  for (size_t i = 0; i < count; i++) unlinkat(folder, files[i].name, 0);
  if (folder >= 0) close(folder);
  *end = 0;
  rmdir(path);
  return library;
}

/* As system_load_library, for files[first]. No name has a slash. */
static void *system_load_with_companions(library_file *files, size_t count, size_t first,
                                         char *error, size_t room) {
  expose_runtime_libraries();
  *error = 0;
  void *library = load_all_from_memory(files, count, first, error, room);
  if (!library) after_first_cause(&error, &room);
  return library ? library : load_all_from_temporary_folder(files, count, first, error, room);
}
