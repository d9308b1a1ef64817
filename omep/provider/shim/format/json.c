/* JSON, as Python's json module writes it. The values lie in one array, in the text's order, and
 * an object's items are its keys and values in turn. A null pointer is a value that is missing,
 * and every accessor takes one. */

#define JSON_DEEPEST 32
#define JSON_LONGEST_NUMBER 32

typedef enum { JSON_OBJECT, JSON_ARRAY, JSON_STRING, JSON_OTHER } json_kind;

typedef struct {
  json_kind kind;
  byte_range source;
  const char *string; /* with its escapes undone */
  size_t count;       /* of its own items */
  size_t span;        /* of values, at any depth, itself included */
} json;

typedef struct {
  byte_range text;
  size_t at;
  json *values;
  size_t count, room;
  char *strings; /* as long as the text: each string lies where its source does */
} json_document;

/* Zero at the end, and zero is valid nowhere. */
static uint8_t json_peek(const json_document *d) {
  return d->at < d->text.size ? d->text.data[d->at] : 0;
}

static bool json_take(json_document *d, const char *word) {
  byte_range next = part_of(d->text, d->at, strlen(word));
  if (!next.data || memcmp(next.data, word, next.size)) return false;
  d->at += next.size;
  return true;
}

static void json_skip_space(json_document *d) {
  for (uint8_t c; (c = json_peek(d)) == ' ' || c == '\n' || c == '\r' || c == '\t';) d->at++;
}

static bool json_digits(json_document *d) {
  size_t start = d->at;
  while (json_peek(d) >= '0' && json_peek(d) <= '9') d->at++;
  return d->at > start;
}

static bool json_scalar(json_document *d) {
  static const char *const words[] = {"true", "false", "null", "NaN", "Infinity", "-Infinity"};
  for (size_t i = 0; i < sizeof words / sizeof *words; i++)
    if (json_take(d, words[i])) return true;
  size_t start = d->at;
  json_take(d, "-");
  if (!json_take(d, "0") && !json_digits(d)) return false;
  if (json_take(d, ".") && !json_digits(d)) return false;
  if (json_take(d, "e") || json_take(d, "E")) {
    if (!json_take(d, "+")) json_take(d, "-");
    if (!json_digits(d)) return false;
  }
  return d->at - start <= JSON_LONGEST_NUMBER;
}

static bool json_hex(json_document *d, uint32_t *code) {
  *code = 0;
  for (int i = 0; i < 4; i++, d->at++) {
    uint8_t c = json_peek(d), letter = c | 32;
    if (c >= '0' && c <= '9') *code = *code * 16 + (c - '0');
    else if (letter >= 'a' && letter <= 'f') *code = *code * 16 + (letter - 'a' + 10);
    else return false;
  }
  return true;
}

/* What follows a backslash and a u. A pair of surrogates is one character. */
static bool json_character(json_document *d, uint32_t *code) {
  if (!json_hex(d, code)) return false;
  size_t after = d->at;
  uint32_t low;
  if (*code >> 10 == 0x36 && json_take(d, "\\u") && json_hex(d, &low) && low >> 10 == 0x37)
    *code = 0x10000 + ((*code & 1023) << 10 | (low & 1023));
  else d->at = after;
  return true;
}

static char *put_utf8(char *out, uint32_t code) {
  static const uint8_t leads[] = {0, 0xC0, 0xE0, 0xF0};
  int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  *out++ = (char)(leads[more] | code >> 6 * more);
  while (more--) *out++ = (char)(0x80 | (code >> 6 * more & 63));
  return out;
}

/* After the opening quote. No escape is shorter than what it stands for. */
static bool json_string(json_document *d, char *out) {
  static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  for (uint8_t c; (c = json_peek(d)) >= ' ';) {
    d->at++;
    if (c == '"') {
      *out = 0;
      return true;
    }
    uint32_t code;
    const char *escape;
    if (c != '\\') *out++ = (char)c;
    else if ((escape = memchr(escapes, json_peek(d), sizeof escapes - 1)))
      *out++ = meanings[escape - escapes], d->at++;
    else if (json_take(d, "u") && json_character(d, &code)) out = put_utf8(out, code);
    else return false;
  }
  return false;
}

static bool json_value(json_document *d, int depth);

static bool json_items(json_document *d, json *owner, int depth) {
  const bool keyed = owner->kind == JSON_OBJECT;
  const char *closing = keyed ? "}" : "]";
  json_skip_space(d);
  if (json_take(d, closing)) return true;
  do {
    json_skip_space(d);
    if (keyed && !(json_peek(d) == '"' && json_value(d, depth) && json_take(d, ":"))) return false;
    if (!json_value(d, depth)) return false;
    owner->count += 1 + keyed;
  } while (json_take(d, ","));
  return json_take(d, closing);
}

static bool json_value(json_document *d, int depth) {
  if (depth > JSON_DEEPEST || d->count == d->room) return false;
  json_skip_space(d);
  const size_t start = d->at;
  json *value = &d->values[d->count++];
  value->kind = json_take(d, "{")    ? JSON_OBJECT
                : json_take(d, "[")  ? JSON_ARRAY
                : json_take(d, "\"") ? JSON_STRING
                                     : JSON_OTHER;
  if (value->kind == JSON_STRING) value->string = d->strings + start;
  bool good = value->kind == JSON_STRING  ? json_string(d, d->strings + start)
              : value->kind == JSON_OTHER ? json_scalar(d)
                                          : json_items(d, value, depth + 1);
  value->source = part_of(d->text, start, d->at - start);
  value->span = d->values + d->count - value;
  json_skip_space(d);
  return good;
}

static void json_free(json_document *d) {
  free(d->values);
  free(d->strings);
}

/* The first value is the whole. Free the document whatever the result. */
static bool json_parse(json_document *d, byte_range text, refusal *why) {
  /* Every value but the first follows one of these. */
  size_t most = 1;
  for (const uint8_t *c = text.data; c < text.data + text.size; c++)
    most += *c == '[' || *c == '{' || *c == ',' || *c == ':';
  *d = (json_document){text, 0, calloc(most, sizeof(json)), 0, most, malloc(text.size + 1)};
  if (!d->values || !d->strings) return out_of_memory(why);
  return (json_value(d, 0) && d->at == text.size) || DAMAGED(why, "its index is not JSON");
}

static bool json_is(const json *value, json_kind kind) { return value && value->kind == kind; }
static const json *json_next(const json *item) { return item + item->span; }
static const char *json_text(const json *value) { return value ? value->string : NULL; }

/* The items of a value that is there. */
#define FOR_ITEMS(item, owner) \
  for (const json *item = (owner) + 1; item < json_next(owner); item = json_next(item))

static const json *json_member(const json *object, const char *name) {
  if (!json_is(object, JSON_OBJECT)) return NULL;
  for (const json *key = object + 1; key < json_next(object); key = json_next(key + 1))
    if (!strcmp(key->string, name)) return key + 1;
  return NULL;
}

/* Negative for anything but digits that fit. */
static int64_t whole_number(byte_range digits) {
  int64_t number = digits.size && digits.size <= 18 ? 0 : -1;
  for (size_t i = 0; i < digits.size && number >= 0; i++)
    number = digits.data[i] - (unsigned)'0' <= 9 ? number * 10 + (digits.data[i] - '0') : -1;
  return number;
}

static int64_t json_number(const json *value) { return value ? whole_number(value->source) : -1; }
