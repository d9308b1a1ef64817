/* Reads an EPContext node: finds its region, picks the code for this machine, and checks that the
 * node's types and weights are those that it was compiled with. epcontext/reader.py declares the
 * same structs. */

/* The element types that an EPContext node can have, by ONNX's numbers. */
static const struct {
  const char *name;
  size_t bytes;
} ELEMENT_TYPES[] = {
    [1] = {"float32", 4},   [2] = {"uint8", 1},    [3] = {"int8", 1},    [4] = {"uint16", 2},
    [5] = {"int16", 2},     [6] = {"int32", 4},    [7] = {"int64", 8},   [9] = {"bool", 1},
    [10] = {"float16", 2},  [11] = {"float64", 8}, [12] = {"uint32", 4}, [13] = {"uint64", 8},
    [16] = {"bfloat16", 2},
};

/* Zero for any other type. */
static size_t bytes_of_type(int64_t type) {
  const size_t count = sizeof ELEMENT_TYPES / sizeof *ELEMENT_TYPES;
  return (uint64_t)type < count ? ELEMENT_TYPES[type].bytes : 0;
}

/* An input or an output of the node. */
typedef struct {
  const char *name;
  int64_t type;
  /* The rest is for a constant. */
  bool is_constant;
  const int64_t *shape;
  size_t rank;
  byte_range bytes;
  byte_range file; /* the mapping that holds it, if any, whose pages may be let go */
} node_value;

typedef struct {
  bool is_embedded;
  byte_range context; /* the archive, or the name of its file */
  byte_range partition;
  const node_value *inputs, *outputs;
  size_t input_count, output_count;
} context_node;

typedef struct {
  const char *name;
  byte_range bytes;
} stored_file;

/* What it points to lives until the reader reads another node, or is closed. */
typedef struct {
  size_t input_count; /* the node's other inputs are weights */
  size_t *weights;    /* those that the library takes, as positions among the node's inputs */
  size_t weight_count;
  stored_file *files;
  size_t file_count, library; /* which of the files exports region_abi.h */
  const char *cpu, *compiler;
  byte_range nodes, details; /* JSON, for the report */
} stored_region;

typedef struct {
  /* The caller's. The rest starts as zeros. */
  bool is_trusted;
  const char *model_path; /* empty for a model that came as bytes */
  const char *host;       /* as in targets.c */
  stored_region region;
  refusal why;
  /* Nodes share a file of code, so the latest stays open. */
  char *file_path;
  void *file;
  zip_archive zip;
  json_document index;
} model_reader;

static void forget_archive(model_reader *r) {
  json_free(&r->index);
  free(r->file);
  free(r->file_path);
  r->index = (json_document){0};
  r->file = r->file_path = NULL;
}

static void forget_region(model_reader *r) {
  free(r->region.weights);
  free(r->region.files);
  r->region = (stored_region){0};
}

static void close_reader(model_reader *r) {
  forget_region(r);
  forget_archive(r);
}

static bool open_archive(model_reader *r, byte_range bytes) {
  byte_range index;
  return zip_open(&r->zip, bytes, &r->why) && zip_read(&r->zip, "index.json", &index, &r->why) &&
         json_parse(&r->index, index, &r->why) &&
         is_readable_format(json_number(json_member(r->index.values, "format")), &r->why);
}

static bool is_separator(char c) {
  return c == '/' || (!strcmp(SYSTEM_NAME, "windows") && (c == '\\' || c == ':'));
}

static int printed_size(byte_range text) { return text.size < 255 ? (int)text.size : 255; }
#define PRINTED(text) printed_size(text), (text).size ? (const char *)(text).data : ""

static bool is_file_name(byte_range name, refusal *why) {
  bool good = name.size && !is_word(name, ".") && !is_word(name, "..");
  for (size_t i = 0; i < name.size; i++) good &= name.data[i] && !is_separator(name.data[i]);
  return good || DAMAGED(why, "'%.*s' is not the name of a file", PRINTED(name));
}

/* From malloc. */
static char *path_beside(const char *path, byte_range name) {
  size_t folder = strlen(path);
  while (folder && !is_separator(path[folder - 1])) folder--;
  char *result = calloc(folder + name.size + 1, 1);
  if (result) memcpy((char *)memcpy(result, path, folder) + folder, name.data, name.size);
  return result;
}

static bool open_file_of_code(model_reader *r, byte_range name) {
  if (!is_file_name(name, &r->why)) return false;
  if (!*r->model_path)
    return refuse(&r->why,
                  "the compiled model keeps its code in %.*s: open it by its path, or set the "
                  "session setting ep.context_file_path to that path",
                  PRINTED(name));
  char *path = path_beside(r->model_path, name), cause[256] = "";
  if (!path) return out_of_memory(&r->why);
  if (r->file_path && !strcmp(path, r->file_path)) {
    free(path);
    return true;
  }
  forget_archive(r);
  size_t size = 0;
  r->file = system_read_file(path, &size, cause, sizeof cause);
  if (!r->file) refuse(&r->why, "cannot read %s, which holds the model's code: %s", path, cause);
  if (r->file && open_archive(r, (byte_range){r->file, size})) r->file_path = path;
  else free(path);
  return r->file_path;
}

static const json *field(const json *owner, const char *name, json_kind kind, refusal *why) {
  const json *value = json_member(owner, name);
  if (json_is(value, kind)) return value;
  DAMAGED(why, "its index has no valid '%s'", name);
  return NULL;
}

static const json *best_variant(model_reader *r, const json *entry) {
  const json *variants = field(entry, "variants", JSON_ARRAY, &r->why), *best = NULL;
  if (!variants) return NULL;
  code_choice choice = {-1};
  FOR_ITEMS(variant, variants) {
    const char *cpu = json_text(field(variant, "cpu", JSON_STRING, &r->why)), *system = "linux";
    if (json_member(variant, "system"))
      system = json_text(field(variant, "system", JSON_STRING, &r->why));
    if (!cpu || !system) return NULL;
    if (consider_code(&choice, r->host, bytes_of(system), bytes_of(cpu)))
      best = variant, r->region.cpu = cpu;
  }
  return has_chosen(&choice, &r->why) ? best : NULL;
}

static bool is_element_type(int64_t type, refusal *why) {
  return bytes_of_type(type) || DAMAGED(why, "its index has an unknown element type");
}

/* The library trusts its types, so an edited model must not change them. */
static bool check_types(const json *types, const node_value *value, refusal *why) {
  FOR_ITEMS(item, types) {
    int64_t type = json_number(item);
    if (!is_element_type(type, why)) return false;
    if (value->type != type)
      return DAMAGED(why, "'%s' was %s when it was compiled", value->name,
                     ELEMENT_TYPES[type].name);
    value++;
  }
  return true;
}

static bool check_weight_type(const json *pair, const node_value *weight, refusal *why) {
  if (!json_is(pair, JSON_ARRAY) || pair->count != 2 || !json_is(json_next(pair + 1), JSON_ARRAY))
    return DAMAGED(why, "its index has no valid 'weights'");
  const int64_t type = json_number(pair + 1);
  const json *shape = json_next(pair + 1);
  if (!is_element_type(type, why)) return false;
  bool same = weight->is_constant && weight->type == type && weight->rank == shape->count;
  refusal sizes = {""};
  size_t axis = 0;
  FOR_ITEMS(size, shape) {
    same = same && weight->shape[axis] == json_number(size);
    if (axis++) append_text(&sizes, ", ");
    append(&sizes, (const char *)size->source.data, size->source.size);
  }
  return same || DAMAGED(why, "'%s' was a constant %s[%.200s]", weight->name,
                         ELEMENT_TYPES[type].name, sizes.text);
}

static void let_go_of_file(const void *argument) {
  const node_value *weight = argument;
  if (weight->file.size) system_release_file_pages((char *)weight->file.data, weight->file.size);
}

static bool check_checksum(const json *checksum, const node_value *weight, refusal *why) {
  char found[17];
  snprintf(found, sizeof found, "%016llx",
           (unsigned long long)xxh3_of(weight->bytes, let_go_of_file, weight));
  let_go_of_file(weight);
  return (json_text(checksum) && !strcmp(checksum->string, found)) ||
         DAMAGED(why, "the weight '%s' is not the one that it was compiled with", weight->name);
}

static bool check_node(model_reader *r, const json *entry, const context_node *node) {
  refusal *why = &r->why;
  const json *inputs = field(entry, "inputs", JSON_ARRAY, why);
  const json *outputs = field(entry, "outputs", JSON_ARRAY, why);
  const json *weights = field(entry, "weights", JSON_ARRAY, why);
  if (!inputs || !outputs || !weights) return false;
  if (node->input_count != inputs->count + weights->count || node->output_count != outputs->count)
    return DAMAGED(why, "a node had %zu inputs and %zu outputs when it was compiled",
                   inputs->count + weights->count, outputs->count);
  if (!check_types(inputs, node->inputs, why) || !check_types(outputs, node->outputs, why))
    return false;
  size_t at = r->region.input_count = inputs->count;
  FOR_ITEMS(pair, weights) {
    if (!check_weight_type(pair, &node->inputs[at++], why)) return false;
  }
  const json *checksums = json_member(entry, "checksums");
  if (!checksums) return true; /* Release 0.1 wrote none. */
  if (checksums->kind != JSON_ARRAY || checksums->count != weights->count)
    return DAMAGED(why, "its index has no valid 'checksums'");
  at = inputs->count;
  FOR_ITEMS(checksum, checksums) {
    if (!check_checksum(checksum, &node->inputs[at++], why)) return false;
  }
  return true;
}

static bool read_report(model_reader *r, const json *entry, const json *manifest) {
  const json *nodes = field(entry, "nodes", JSON_ARRAY, &r->why);
  const json *details = field(manifest, "details", JSON_OBJECT, &r->why);
  r->region.compiler = json_text(field(manifest, "compiler", JSON_STRING, &r->why));
  if (!nodes || !details || !r->region.compiler) return false;
  FOR_ITEMS(pair, nodes) {
    if (pair->kind != JSON_ARRAY || pair->count != 2 || !pair[1].string || !pair[2].string)
      return DAMAGED(&r->why, "its index has no valid 'nodes'");
  }
  r->region.nodes = nodes->source;
  r->region.details = details->source;
  return true;
}

static bool read_weight_order(model_reader *r, const json *manifest, const context_node *node) {
  stored_region *region = &r->region;
  const json *order = field(manifest, "weights", JSON_ARRAY, &r->why);
  if (!order) return false;
  if (!(region->weights = calloc(order->count + 1, sizeof(size_t)))) return out_of_memory(&r->why);
  FOR_ITEMS(item, order) {
    uint64_t position = json_number(item);
    if (position >= node->input_count - region->input_count)
      return DAMAGED(&r->why, "a library takes a weight that its node lacks");
    region->weights[region->weight_count++] = region->input_count + position;
  }
  return true;
}

static bool read_files(model_reader *r, const json *variant, const json *manifest) {
  stored_region *region = &r->region;
  const json *files = field(variant, "files", JSON_OBJECT, &r->why);
  const char *library = json_text(field(manifest, "library", JSON_STRING, &r->why));
  if (!files || !library) return false;
  if (!(region->files = calloc(files->count / 2 + 1, sizeof(stored_file))))
    return out_of_memory(&r->why);
  for (const json *key = files + 1; key < json_next(files); key = json_next(key + 1)) {
    if (!strcmp(key->string, library)) region->library = region->file_count;
    stored_file *file = &region->files[region->file_count++];
    file->name = key->string;
    if (!key[1].string) return DAMAGED(&r->why, "its index has no valid 'files'");
    if (!is_file_name(bytes_of(file->name), &r->why) ||
        !zip_read(&r->zip, key[1].string, &file->bytes, &r->why))
      return false;
  }
  return json_member(files, library) || DAMAGED(&r->why, "its library %s is missing", library);
}

static const json *find_region(model_reader *r, byte_range name) {
  const json *regions = field(r->index.values, "regions", JSON_OBJECT, &r->why);
  if (!regions) return NULL;
  for (const json *key = regions + 1; key < json_next(regions); key = json_next(key + 1))
    if (is_word(name, key->string)) return key + 1;
  DAMAGED(&r->why, "it has no code for the region '%.*s'", PRINTED(name));
  return NULL;
}

/* Fills in the reader's `region`, or its `why`. The node's bytes must outlive that region. */
static bool read_context_node(model_reader *r, const context_node *node) {
  forget_region(r);
  r->why.text[0] = 0;
  if (!r->is_trusted)
    return refuse(&r->why,
                  "this model holds native code, which would run with all of your rights. If you "
                  "trust where it came from, set the provider option trust_compiled_model=1");
  if (node->is_embedded) forget_archive(r);
  if (!(node->is_embedded ? open_archive : open_file_of_code)(r, node->context)) return false;
  const json *entry = find_region(r, node->partition);
  const json *variant = entry ? best_variant(r, entry) : NULL;
  const json *manifest = variant ? field(variant, "manifest", JSON_OBJECT, &r->why) : NULL;
  return manifest && check_node(r, entry, node) && read_report(r, entry, manifest) &&
         read_weight_order(r, manifest, node) && read_files(r, variant, manifest);
}
