/* Fuzzes the reader of compiled models. An input's first byte says what the rest is.
 *
 * By itself it mutates seeds: `fuzz_reader ROUNDS SEED_FILE...` prints each outcome. With
 * -DLIBFUZZER -fsanitize=fuzzer, libFuzzer drives it. */
#include "platform/system.c"

#include "format/format.c"

enum { ARCHIVE, INDEX, COMPATIBILITY, FILE_NAME, KINDS };

/* The node of test_fuzzing.py. */
static const uint8_t zeros[300];
static const int64_t matrix[] = {25, 3}, row[] = {5};
static const node_value inputs[] = {
    {"ids", 7},
    {"w", 1, true, matrix, 2, {zeros, 300}},
    {"bytes", 2, true, row, 1, {zeros, 5}},
};
static const node_value outputs[] = {{"y", 1}};

static refusal outcome;

static void put32(uint8_t *at, uint32_t number) {
  for (int i = 0; i < 4; i++) at[i] = number >> 8 * i;
}

/* An archive whose checksums are right, so that a damaged index reaches the parser. */
static byte_range archive_around(byte_range index) {
  const char *names[] = {"index.json", "code"};
  const byte_range files[] = {index, bytes_of("ELF")};
  size_t body = 0, size = ZIP_END_BYTES;
  for (int i = 0; i < 2; i++) {
    body += ZIP_HEADER_BYTES + files[i].size;
    size += ZIP_ENTRY_BYTES + strlen(names[i]);
  }
  uint8_t *data = calloc(1, size += body), *header = data, *entry = data + body;
  for (int i = 0; i < 2; i++) {
    memcpy(header, "PK\3\4", 4);
    memcpy(header + ZIP_HEADER_BYTES, files[i].data, files[i].size);
    memcpy(entry, "PK\1\2", 4);
    put32(entry + 16, crc32_of(files[i]));
    put32(entry + 24, files[i].size);
    put32(entry + 28, strlen(names[i]));
    put32(entry + 42, header - data);
    memcpy(entry + ZIP_ENTRY_BYTES, names[i], strlen(names[i]));
    header += ZIP_HEADER_BYTES + files[i].size;
    entry += ZIP_ENTRY_BYTES + strlen(names[i]);
  }
  memcpy(entry, "PK\5\6", 4);
  put32(entry + 12, entry - data - body);
  put32(entry + 16, body);
  return (byte_range){data, size};
}

/* Reads all that a caller would. */
static uint64_t digest_of(const stored_region *region) {
  uint64_t sum = strlen(region->cpu) + strlen(region->compiler) + crc32_of(region->nodes) +
                 crc32_of(region->details) + strlen(region->files[region->library].name);
  if (region->library >= region->file_count || region->input_count > 3) abort();
  for (size_t i = 0; i < region->weight_count; i++)
    if (!inputs[region->weights[i]].is_constant) abort();
  for (size_t i = 0; i < region->file_count; i++) sum += xxh3_of(region->files[i].bytes, 0, 0);
  return sum;
}

static void read_node(bool is_embedded, byte_range context) {
  model_reader reader = {true, "no such folder/model.onnx", "x86_64+avx+avx2"};
  context_node node = {is_embedded, context, bytes_of("region0"), inputs, outputs, 3, 1};
  bool opened = read_context_node(&reader, &node);
  if (opened == (reader.why.text[0] != 0)) abort();
  outcome = reader.why;
  if (opened) refuse(&outcome, "opened %016llx", (unsigned long long)digest_of(&reader.region));
  close_reader(&reader);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (!size) return 0;
  const int kind = data[0] % KINDS;
  const byte_range rest = {data + 1, size - 1};
  outcome.text[0] = 0;
  if (kind == ARCHIVE || kind == FILE_NAME) read_node(kind == ARCHIVE, rest);
  if (kind == INDEX) {
    /* Inside an archive, a read past the text's end would go unseen. */
    json_document alone;
    json_parse(&alone, rest, &outcome);
    json_free(&alone);
    byte_range archive = archive_around(rest);
    read_node(true, archive);
    free((void *)archive.data);
  }
  if (kind == COMPATIBILITY) {
    char *info = memcpy(calloc(1, size), rest.data, rest.size);
    refuse(&outcome, "judged %d", judge_compatibility(info, &outcome));
    free(info);
  }
  return 0;
}

#ifndef LIBFUZZER
static size_t below(size_t limit) {
  static uint64_t state = 1;
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 33) % limit;
}

/* Leaves the first byte, and adds at most 32. */
static size_t mutate(uint8_t *data, size_t size) {
  static const char *const words[] = {"[",
                                      "]",
                                      "{",
                                      "}",
                                      "\"",
                                      ",",
                                      ":",
                                      "-",
                                      "0",
                                      "9",
                                      "+",
                                      "/",
                                      "\\u",
                                      "\\ud83d",
                                      "1e",
                                      "[]",
                                      "{}",
                                      "\"\"",
                                      "null",
                                      "\xff\xff\xff\xff",
                                      "99999999999999999999"};
  const char *word = words[below(sizeof words / sizeof *words)];
  const size_t at = 1 + below(size), left = size - at, length = strlen(word);
  const size_t cut = below((left < 16 ? left : 16) + 1), choice = below(16);
  if (choice == 0) return at;
  if (choice < 6 && left) data[at] ^= 1 << below(8);
  else if (choice < 10 && length <= left) memcpy(data + at, word, length);
  else if (choice < 13) memmove(data + at, data + at + cut, left - cut), size -= cut;
  else {
    memmove(data + at + length, data + at + cut, left - cut);
    memcpy(data + at, word, length);
    size += length - cut;
  }
  return size;
}

int main(int argc, char **argv) {
  for (int i = 2; i < argc; i++) {
    char error[64];
    size_t whole;
    uint8_t *seed = system_read_file(argv[i], &whole, error, sizeof error);
    for (int round = 0; round < atoi(argv[1]); round++) {
      size_t size = whole;
      uint8_t *data = memcpy(malloc(whole + 4 * 32), seed, whole);
      for (size_t count = round ? 1 + below(4) / 2 * below(3) : 0; count; count--)
        size = mutate(data, size);
      data = realloc(data, size);
      LLVMFuzzerTestOneInput(data, size);
      printf("%d %s%c", seed[0], outcome.text, 0);
      free(data);
    }
    free(seed);
  }
  return 0;
}
#endif
