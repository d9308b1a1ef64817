/* system.h on Windows. */
#include <malloc.h>

#include "platform/windows/kernel32.h"

char *system_path_to_utf8(const path_char *path) {
  int size = WideCharToMultiByte(WIN_CP_UTF8, 0, path, -1, NULL, 0, NULL, NULL);
  char *utf8 = size ? malloc(size) : NULL;
  if (utf8) WideCharToMultiByte(WIN_CP_UTF8, 0, path, -1, utf8, size, NULL, NULL);
  return utf8;
}

static path_char *widen_path(const char *utf8) {
  int size = MultiByteToWideChar(WIN_CP_UTF8, 0, utf8, -1, NULL, 0);
  path_char *path = size ? malloc(size * sizeof(path_char)) : NULL;
  if (path) MultiByteToWideChar(WIN_CP_UTF8, 0, utf8, -1, path, size);
  return path;
}

static void *system_failure(dword code, char *error, size_t room) {
  path_char wide[256];
  dword length = FormatMessageW(WIN_FORMAT_MESSAGE_FROM_SYSTEM | WIN_FORMAT_MESSAGE_IGNORE_INSERTS,
                                NULL, code, 0, wide, sizeof wide / sizeof *wide, NULL);
  while (length && (wide[length - 1] <= ' ' || wide[length - 1] == '.')) length--;
  wide[length] = 0;
  char *words = system_path_to_utf8(wide);
  snprintf(error, room, "%s (error %lu)", words ? words : "", code);
  free(words);
  return NULL;
}

/* Null if it cannot be mapped, with the cause as the last error. */
static const void *map_open_file(handle file, size_t *size) {
  int64_t bytes;
  if (GetFileType(file) != WIN_FILE_TYPE_DISK || !GetFileSizeEx(file, &bytes)) {
    SetLastError(WIN_ERROR_FILE_INVALID);
    return NULL;
  }
  if (!(*size = bytes)) return "";
  handle section = CreateFileMappingW(file, NULL, WIN_PAGE_READONLY, 0, 0, NULL);
  const void *data = section ? MapViewOfFile(section, WIN_FILE_MAP_READ, 0, 0, 0) : NULL;
  dword code = GetLastError();
  if (section) CloseHandle(section);
  SetLastError(code);
  return data;
}

const void *system_map_file(const char *path, size_t *size, char *error, size_t room) {
  enum { ANY_SHARING = WIN_FILE_SHARE_READ | WIN_FILE_SHARE_WRITE | WIN_FILE_SHARE_DELETE };
  path_char *wide = widen_path(path);
  if (!wide) return system_failure(WIN_ERROR_NOT_ENOUGH_MEMORY, error, room);
  handle file =
      CreateFileW(wide, WIN_FILE_READ_DATA, ANY_SHARING, NULL, WIN_OPEN_EXISTING, 0, NULL);
  const void *data = file == NO_HANDLE ? NULL : map_open_file(file, size);
  if (!data) system_failure(GetLastError(), error, room);
  if (file != NO_HANDLE) CloseHandle(file);
  free(wide);
  return data;
}

void system_unmap_file(const void *data, size_t size) {
  if (size) UnmapViewOfFile(data);
}

void *system_read_file(const char *path, size_t *size, char *error, size_t room) {
  const void *mapped = system_map_file(path, size, error, room);
  if (!mapped) return NULL;
  void *data = malloc(*size + 1);
  if (data) memcpy(data, mapped, *size);
  system_unmap_file(mapped, *size);
  return data ? data : system_failure(WIN_ERROR_NOT_ENOUGH_MEMORY, error, room);
}

/* A library loads only from a file, which cannot be deleted until its process has ended. So the
 * files go in the temporary folder, and a first load deletes those that are no longer in use. */

#define LIBRARY_PREFIX "omep-region-"

typedef struct {
  path_char path[2 * WIN_MAX_PATH + 2], *name;
} temporary_file;

static void name_file(temporary_file *file, const char *name) {
  MultiByteToWideChar(WIN_CP_UTF8, 0, name, -1, file->name, WIN_MAX_PATH);
}

static void delete_unused_libraries(temporary_file *file) {
  found_file found;
  name_file(file, LIBRARY_PREFIX "*.dll");
  handle search = FindFirstFileW(file->path, &found);
  if (search == NO_HANDLE) return;
  do {
    memcpy(file->name, found.name, sizeof found.name);
    DeleteFileW(file->path);
  } while (FindNextFileW(search, &found));
  FindClose(search);
}

/* These return 0, or the code of an error. */

static dword write_new_file(const path_char *path, const char *bytes, size_t size) {
  handle file = CreateFileW(path, WIN_FILE_WRITE_DATA, 0, NULL, WIN_CREATE_NEW, 0, NULL);
  if (file == NO_HANDLE) return GetLastError();
  dword written;
  while (size && WriteFile(file, bytes, size >> 30 ? 1 << 30 : size, &written, NULL))
    bytes += written, size -= written;
  dword code = size ? GetLastError() : 0;
  CloseHandle(file);
  return code;
}

/* The folder may be shared. Nobody can change or delete the file while it is open like this, so
 * what is loaded is what was compared. */
static dword load_if_equal(const path_char *path, const void *bytes, size_t size, void **library) {
  handle file =
      CreateFileW(path, WIN_FILE_READ_DATA, WIN_FILE_SHARE_READ, NULL, WIN_OPEN_EXISTING, 0, NULL);
  if (file == NO_HANDLE) return GetLastError();
  size_t found_size;
  const void *found = map_open_file(file, &found_size);
  if (found && (found_size != size || memcmp(found, bytes, size)))
    SetLastError(WIN_ERROR_FILE_INVALID);
  else if (found) *library = LoadLibraryExW(path, NULL, WIN_LOAD_LIBRARY_SEARCH_SYSTEM32);
  dword code = *library ? 0 : GetLastError();
  if (found) system_unmap_file(found, found_size);
  CloseHandle(file);
  return code;
}

void *system_load_library(const void *bytes, size_t size, char *error, size_t room) {
  static _Atomic unsigned loads;
  temporary_file file;
  dword code, length = GetTempPathW(WIN_MAX_PATH + 1, file.path);
  if (length == 0 || length > WIN_MAX_PATH) return system_failure(GetLastError(), error, room);
  file.name = file.path + length;
  if (loads == 0) delete_unused_libraries(&file);
  /* Another process may delete the file before it is loaded, or a virus scanner hold it. */
  for (int attempt = 0; attempt < 16; attempt++) {
    char name[96];
    int64_t now;
    QueryPerformanceCounter(&now);
    snprintf(name, sizeof name, LIBRARY_PREFIX "%lx-%llx-%x.dll", GetCurrentProcessId(),
             (long long)now, loads++);
    name_file(&file, name);
    void *library = NULL;
    if ((code = write_new_file(file.path, bytes, size))) break;
    code = load_if_equal(file.path, bytes, size, &library);
    if (library) return library;
    DeleteFileW(file.path);
    if (code != WIN_ERROR_FILE_NOT_FOUND && code != WIN_ERROR_SHARING_VIOLATION &&
        code != WIN_ERROR_ACCESS_DENIED)
      break;
  }
  char cause[256], *path = system_path_to_utf8(file.path);
  system_failure(code, cause, sizeof cause);
  snprintf(error, room, "%s: %s", path ? path : "", cause);
  free(path);
  return NULL;
}

void *system_find_symbol(void *library, const char *name) { return GetProcAddress(library, name); }

int system_physical_cores(void) {
  dword bytes = 0;
  GetLogicalProcessorInformationEx(WIN_RelationProcessorCore, NULL, &bytes);
  char *records = malloc(bytes);
  int cores = 0;
  if (records && GetLogicalProcessorInformationEx(WIN_RelationProcessorCore, records, &bytes))
    for (dword at = 0; at < bytes; at += ((processor_record *)(records + at))->size) cores++;
  free(records);
  return cores ? cores : 1;
}

/* _Thread_local would need the C runtime's start-up code. */
static dword thread_slot(void) {
  static _Atomic dword slot = -1;
  dword none = -1, made;
  if (slot == none && !atomic_compare_exchange_strong(&slot, &none, made = TlsAlloc()))
    TlsFree(made);
  return slot;
}

const volatile void *system_thread_value(void) { return TlsGetValue(thread_slot()); }
void system_set_thread_value(const volatile void *value) {
  TlsSetValue(thread_slot(), (void *)value);
}

size_t system_page_size(void) { return 4096; }

char *system_map_pages(size_t bytes) {
  return VirtualAlloc(NULL, bytes, WIN_MEM_RESERVE | WIN_MEM_COMMIT, WIN_PAGE_READWRITE);
}

/* Large pages need a privilege that users do not have. */
char *system_map_huge_pages(size_t bytes) { return system_map_pages(bytes); }

void system_shrink_pages(char *mapping, size_t bytes, size_t kept) {
  if (kept < bytes) VirtualFree(mapping + kept, bytes - kept, WIN_MEM_DECOMMIT);
}

void system_unmap_pages(char *mapping, size_t bytes) { VirtualFree(mapping, 0, WIN_MEM_RELEASE); }

bool system_forbid_pages(char *start, size_t bytes) {
  dword previous;
  return VirtualProtect(start, bytes, WIN_PAGE_NOACCESS, &previous);
}

/* Unlocking pages that are not locked takes them out of the working set. */
void system_release_file_pages(char *start, size_t bytes) { VirtualUnlock(start, bytes); }

void system_discard_pages(char *start, size_t bytes) {
  VirtualAlloc(start, bytes, WIN_MEM_RESET, WIN_PAGE_READWRITE);
  VirtualUnlock(start, bytes);
}

/* The C runtime allocates from the process's heap, but a library may have its own allocator. */
size_t system_block_size(void *memory) {
  size_t size =
      HeapValidate(GetProcessHeap(), 0, memory) ? HeapSize(GetProcessHeap(), 0, memory) : 0;
  return size == SIZE_MAX ? 0 : size;
}
