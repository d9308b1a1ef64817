/* The part of kernel32 that is used. <windows.h> would triple the time of a first compile, and
 * its macros take common words. The tests check these against it. */

#define IMPORT __declspec(dllimport)
typedef unsigned long dword;
typedef void *handle;
#define NO_HANDLE ((handle) - 1)

enum {
  WIN_CP_UTF8 = 65001,
  WIN_CREATE_NEW = 1,
  WIN_ERROR_ACCESS_DENIED = 5,
  WIN_ERROR_SHARING_VIOLATION = 32,
  WIN_ERROR_FILE_NOT_FOUND = 2,
  WIN_ERROR_FILE_INVALID = 1006,
  WIN_ERROR_NOT_ENOUGH_MEMORY = 8,
  WIN_FILE_MAP_READ = 4,
  WIN_FILE_READ_DATA = 1,
  WIN_FILE_SHARE_READ = 1,
  WIN_FILE_SHARE_WRITE = 2,
  WIN_FILE_SHARE_DELETE = 4,
  WIN_FILE_TYPE_DISK = 1,
  WIN_FILE_WRITE_DATA = 2,
  WIN_FORMAT_MESSAGE_FROM_SYSTEM = 0x1000,
  WIN_FORMAT_MESSAGE_IGNORE_INSERTS = 0x200,
  WIN_LOAD_LIBRARY_SEARCH_SYSTEM32 = 0x800,
  WIN_MAX_PATH = 260,
  WIN_MEM_COMMIT = 0x1000,
  WIN_MEM_DECOMMIT = 0x4000,
  WIN_MEM_RELEASE = 0x8000,
  WIN_MEM_RESERVE = 0x2000,
  WIN_MEM_RESET = 0x80000,
  WIN_OPEN_EXISTING = 3,
  WIN_PAGE_NOACCESS = 1,
  WIN_PAGE_READONLY = 2,
  WIN_PAGE_READWRITE = 4,
  WIN_RelationProcessorCore = 0,
};

typedef struct {
  dword facts[11];
  path_char name[WIN_MAX_PATH], short_name[14];
} found_file;

typedef struct {
  dword relationship, size;
} processor_record;

IMPORT int CloseHandle(handle);
IMPORT handle CreateFileMappingW(handle, void *security, dword protection, dword, dword, void *);
IMPORT handle CreateFileW(const path_char *, dword access, dword sharing, void *security,
                          dword disposition, dword flags, handle);
IMPORT int DeleteFileW(const path_char *);
IMPORT int FindClose(handle);
IMPORT handle FindFirstFileW(const path_char *pattern, found_file *);
IMPORT int FindNextFileW(handle, found_file *);
IMPORT dword FormatMessageW(dword flags, void *, dword code, dword, path_char *, dword, void *);
IMPORT dword GetCurrentProcessId(void);
IMPORT int GetFileSizeEx(handle, int64_t *);
IMPORT dword GetFileType(handle);
IMPORT dword GetLastError(void);
IMPORT int GetLogicalProcessorInformationEx(int relationship, void *records, dword *bytes);
IMPORT void *GetProcAddress(handle, const char *);
IMPORT handle GetProcessHeap(void);
IMPORT dword GetTempPathW(dword room, path_char *);
IMPORT size_t HeapSize(handle, dword, const void *);
IMPORT int HeapValidate(handle, dword, const void *);
IMPORT handle LoadLibraryExW(const path_char *, handle, dword flags);
IMPORT void *MapViewOfFile(handle, dword access, dword, dword, size_t);
IMPORT int MultiByteToWideChar(unsigned page, dword, const char *, int, path_char *, int room);
IMPORT int QueryPerformanceCounter(int64_t *);
IMPORT void SetLastError(dword);
IMPORT dword TlsAlloc(void);
IMPORT int TlsFree(dword);
IMPORT void *TlsGetValue(dword);
IMPORT int TlsSetValue(dword, void *);
IMPORT int UnmapViewOfFile(const void *);
IMPORT void *VirtualAlloc(void *, size_t, dword kind, dword protection);
IMPORT int VirtualFree(void *, size_t, dword kind);
IMPORT int VirtualProtect(void *, size_t, dword protection, dword *previous);
IMPORT int VirtualUnlock(void *, size_t);
IMPORT int WideCharToMultiByte(unsigned page, dword, const path_char *, int, char *, int room,
                               const char *, int *);
IMPORT int WriteFile(handle, const void *, dword bytes, dword *written, void *);
