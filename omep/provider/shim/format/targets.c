/* Which code this machine can run. A CPU is written as its architecture and its features, with a
 * plus sign before each feature. */

static byte_range bytes_of(const char *text) {
  return (byte_range){(const uint8_t *)text, strlen(text)};
}

static bool same_bytes(byte_range a, byte_range b) {
  return a.size == b.size && (!a.size || !memcmp(a.data, b.data, a.size));
}

static bool is_word(byte_range word, const char *text) { return same_bytes(word, bytes_of(text)); }

/* Takes the first word from a list, whose data is null once it has given its last. */
static byte_range take_word(byte_range *list, char separator) {
  const uint8_t *end = list->size ? memchr(list->data, separator, list->size) : NULL;
  byte_range word = {list->data, end ? (size_t)(end - list->data) : list->size};
  *list = part_of(*list, word.size + 1, list->size - word.size - 1);
  return word;
}

static bool lists_feature(byte_range cpu, byte_range feature) {
  for (take_word(&cpu, '+'); cpu.data;)
    if (same_bytes(take_word(&cpu, '+'), feature)) return true;
  return false;
}

/* The host is a CPU as above, or null for the one that the system reports. */
static bool host_has(const char *host, byte_range feature) {
  if (host) return lists_feature(bytes_of(host), feature);
  char name[32] = "";
  if (feature.size >= sizeof name) return false;
  memcpy(name, feature.data, feature.size);
  return system_cpu_has(name);
}

/* The count of the code's features, by which the best is chosen. If the host cannot run it, the
 * result is negative and what is missing is appended. */
static int64_t rank_code(const char *host, byte_range system, byte_range cpu, refusal *missing) {
  byte_range arch = take_word(&cpu, '+'), own = bytes_of(host ? host : SYSTEM_ARCH);
  const bool other_system = !is_word(system, SYSTEM_NAME);
  if (other_system || !same_bytes(arch, take_word(&own, '+'))) {
    if (other_system) append(missing, (const char *)system.data, system.size);
    if (other_system) append_text(missing, "-");
    append(missing, (const char *)arch.data, arch.size);
    return -1;
  }
  int64_t count = 0, lacking = 0;
  for (; cpu.data; count++) {
    byte_range feature = take_word(&cpu, '+');
    if (host_has(host, feature)) continue;
    if (lacking++) append_text(missing, "+");
    append(missing, (const char *)feature.data, feature.size);
  }
  return lacking ? -1 : count;
}

typedef struct {
  int64_t best_rank; /* starts negative */
  byte_range best_cpu;
  refusal missing;
} code_choice;

/* Whether this code is the best so far. */
static bool consider_code(code_choice *choice, const char *host, byte_range system,
                          byte_range cpu) {
  if (choice->missing.text[0]) append_text(&choice->missing, " or ");
  int64_t rank = rank_code(host, system, cpu, &choice->missing);
  if (rank <= choice->best_rank) return false;
  choice->best_rank = rank;
  choice->best_cpu = cpu;
  return true;
}

static bool has_chosen(const code_choice *choice, refusal *why) {
  return choice->best_rank >= 0 ||
         refuse(why,
                "the compiled model has no code for this CPU: it needs %.800s. Compile it on this "
                "machine, or add this CPU with `omep compile --cpu` and `--target`",
                choice->missing.text);
}

static bool is_readable_format(int64_t format, refusal *why) {
  if (format < 1) return DAMAGED(why, "it does not say which format it has");
  return format <= NEWEST_FORMAT ||
         refuse(why,
                "the compiled model has format %lld, and this omep reads formats up to %d: "
                "upgrade omep",
                (long long)format, NEWEST_FORMAT);
}

static bool is_callable_abi(int64_t abi, refusal *why) {
  return abi <= OMEP_ABI_VERSION ||
         refuse(why, "a region's library needs a newer omep (its ABI is %lld)", (long long)abi);
}

/* Whether this machine has a feature that would make any model's code faster. */
static bool could_be_faster(byte_range cpu) {
  static const char *const features[] = {"avx2", "avx512bw", "avx512vnni", "dotprod", "i8mm"};
  for (size_t i = 0; i < sizeof features / sizeof *features; i++)
    if (system_cpu_has(features[i]) && !lists_feature(cpu, bytes_of(features[i]))) return true;
  return system_cpu_has("avxvnni") && !lists_feature(cpu, bytes_of("avxvnni")) &&
         !lists_feature(cpu, bytes_of("avx512vnni"));
}

/* In the order of ONNX Runtime's OrtCompiledModelCompatibility. */
typedef enum { NOT_APPLICABLE, OPTIMAL, PREFER_RECOMPILATION, UNSUPPORTED } compatibility;

/* Judges "format=N;abi=N;code=SYSTEM-CPU,SYSTEM-CPU". A later release may add fields. */
static compatibility judge_compatibility(const char *info, refusal *why) {
  if (!*info) return NOT_APPLICABLE;
  int64_t format = -1, abi = -1;
  byte_range codes = {0};
  for (byte_range fields = bytes_of(info); fields.data;) {
    byte_range value = take_word(&fields, ';'), key = take_word(&value, '=');
    if (is_word(key, "format")) format = whole_number(value);
    if (is_word(key, "abi")) abi = whole_number(value);
    if (is_word(key, "code")) codes = value;
  }
  code_choice choice = {-1};
  while (codes.data) {
    byte_range cpu = take_word(&codes, ','), system = take_word(&cpu, '-');
    if (cpu.data) consider_code(&choice, NULL, system, cpu);
  }
  if (!is_readable_format(format, why) || !is_callable_abi(abi, why) || !has_chosen(&choice, why))
    return UNSUPPORTED;
  return could_be_faster(choice.best_cpu) ? PREFER_RECOMPILATION : OPTIMAL;
}
