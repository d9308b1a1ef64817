/* Loads a region's library from the bytes in its model. None is ever unloaded, so equal ones load
 * once, however many sessions come and go. */

typedef struct loaded_code {
  struct loaded_code *next;
  uint64_t key;
  region_prepare *prepare;
  region_run *run;
} loaded_code;

/* It only grows, and has no lock. Two threads may both load one library, which does no harm. */
static loaded_code *_Atomic all_loaded;

static uint64_t key_of_code(const stored_region *stored) {
  uint64_t words[3] = {stored->library};
  for (size_t i = 0; i < stored->file_count; i++) {
    words[1] = xxh3_of(bytes_of(stored->files[i].name), NULL, NULL);
    words[2] = xxh3_of(stored->files[i].bytes, NULL, NULL);
    words[0] = xxh3_of((byte_range){(uint8_t *)words, sizeof words}, NULL, NULL);
  }
  return words[0];
}

static void *load_files(const stored_region *stored, char *error, size_t room) {
#ifdef __linux__
  /* Only onnx-mlir makes companions, and only for the Linux that it runs on. */
  if (stored->file_count > 1) {
    library_file *files = calloc(stored->file_count, sizeof(library_file));
    for (size_t i = 0; files && i < stored->file_count; i++) {
      const stored_file *file = &stored->files[i];
      files[i] = (library_file){file->name, (const char *)file->bytes.data, file->bytes.size};
    }
    void *library =
        files ? system_load_with_companions(files, stored->file_count, stored->library, error, room)
              : NULL;
    free(files);
    return library;
  }
#endif
  byte_range bytes = stored->files[stored->library].bytes;
  return system_load_library(bytes.data, bytes.size, error, room);
}

static bool find_functions(const stored_region *stored, loaded_code *code, refusal *why) {
  char cause[512] = "out of memory";
  text name = stored->files[stored->library].name;
  void *library = load_files(stored, cause, sizeof cause);
  if (!library) return refuse(why, "cannot load %s: %s", name, cause);
  int (*abi)(void) = (int (*)(void))system_find_symbol(library, "omep_region_abi");
  code->prepare = (region_prepare *)system_find_symbol(library, "omep_region_prepare");
  code->run = (region_run *)system_find_symbol(library, "omep_region_run");
  if (abi && !is_callable_abi(abi(), why)) return false;
  return (abi && code->prepare && code->run) || DAMAGED(why, "%s is no region's library", name);
}

static const loaded_code *load_code(const stored_region *stored, refusal *why) {
  const uint64_t key = key_of_code(stored);
  for (const loaded_code *code = all_loaded; code; code = code->next)
    if (code->key == key) return code;
  loaded_code *code = calloc(1, sizeof(loaded_code));
  if (!(code ? find_functions(stored, code, why) : out_of_memory(why))) {
    free(code);
    return NULL;
  }
  code->key = key;
  while (!atomic_compare_exchange_weak(&all_loaded, &code->next, code)) continue;
  return code;
}
