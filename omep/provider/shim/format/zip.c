/* ZIP archives as omep writes them: no file is compressed, and there is no comment. */

enum {
  ZIP_END_BYTES = 22,
  ZIP64_LOCATOR_BYTES = 20,
  ZIP64_END_BYTES = 56,
  ZIP_ENTRY_BYTES = 46,
  ZIP_HEADER_BYTES = 30,
};

typedef struct {
  byte_range bytes, directory;
} zip_archive;

/* The one check of bounds. The data is null if the part does not lie within the whole. */
static byte_range part_of(byte_range whole, uint64_t offset, uint64_t size) {
  bool inside = whole.data && offset <= whole.size && size <= whole.size - offset;
  return inside ? (byte_range){whole.data + offset, size} : (byte_range){0};
}

/* Null unless a record of that size and signature is there. */
static const uint8_t *zip_record(byte_range whole, uint64_t offset, size_t size, const char *mark) {
  const uint8_t *record = part_of(whole, offset, size).data;
  return record && !memcmp(record, mark, 4) ? record : NULL;
}

static bool zip_open(zip_archive *zip, byte_range bytes, refusal *why) {
  const uint64_t at = bytes.size - ZIP_END_BYTES;
  const uint8_t *end = zip_record(bytes, at, ZIP_END_BYTES, "PK\5\6");
  if (!end) return DAMAGED(why, "its code is cut short, or is not a ZIP archive");
  const uint8_t *locator =
      zip_record(bytes, at - ZIP64_LOCATOR_BYTES, ZIP64_LOCATOR_BYTES, "PK\6\7");
  const uint8_t *wide =
      locator ? zip_record(bytes, le64(locator + 8), ZIP64_END_BYTES, "PK\6\6") : NULL;
  zip->bytes = bytes;
  zip->directory = wide ? part_of(bytes, le64(wide + 48), le64(wide + 40))
                        : part_of(bytes, le32(end + 16), le32(end + 12));
  return zip->directory.data || DAMAGED(why, "its archive has no directory");
}

/* Each of an entry's three numbers that is all ones has its true value in ZIP64's extra field. */
static void zip_widen(uint64_t numbers[3], byte_range extra) {
  const uint8_t *head;
  for (size_t at = 0; (head = part_of(extra, at, 4).data); at += 4 + le16(head + 2)) {
    if (le16(head) != 1) continue;
    byte_range field = part_of(extra, at + 4, le16(head + 2));
    for (size_t i = 0, used = 0; i < 3; i++)
      if (numbers[i] == UINT32_MAX && part_of(field, used, 8).data)
        numbers[i] = le64(field.data + used), used += 8;
    return;
  }
}

/* Only the file that is asked for is read and checked, so code for other CPUs costs nothing. */
static bool zip_read(const zip_archive *zip, const char *name, byte_range *file, refusal *why) {
  const size_t length = strlen(name);
  const uint8_t *entry;
  for (size_t at = 0; (entry = zip_record(zip->directory, at, ZIP_ENTRY_BYTES, "PK\1\2"));) {
    byte_range its_name = part_of(zip->directory, at + ZIP_ENTRY_BYTES, le16(entry + 28));
    at += ZIP_ENTRY_BYTES + le16(entry + 28);
    byte_range extra = part_of(zip->directory, at, le16(entry + 30));
    at += le16(entry + 30) + le16(entry + 32);
    if (!its_name.data || its_name.size != length || memcmp(its_name.data, name, length)) continue;

    if (le16(entry + 10)) return DAMAGED(why, "%s is compressed", name);
    enum { SIZE, STORED_SIZE, OFFSET };
    uint64_t numbers[] = {le32(entry + 24), le32(entry + 20), le32(entry + 42)};
    zip_widen(numbers, extra);
    const uint8_t *header = zip_record(zip->bytes, numbers[OFFSET], ZIP_HEADER_BYTES, "PK\3\4");
    if (!header) return DAMAGED(why, "%s has no header", name);
    uint64_t start = numbers[OFFSET] + ZIP_HEADER_BYTES + le16(header + 26) + le16(header + 28);
    *file = part_of(zip->bytes, start, numbers[SIZE]);
    if (!file->data) return DAMAGED(why, "%s is cut short", name);
    return crc32_of(*file) == le32(entry + 16) || DAMAGED(why, "%s has a bad CRC-32", name);
  }
  return DAMAGED(why, "its archive has no file %s", name);
}
