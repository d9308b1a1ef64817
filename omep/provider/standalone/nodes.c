/* Describes an EPContext node of ONNX Runtime's for the reader of the format. */

/* A file of external data. ONNX Runtime's own view of a weight dies with the session's creation,
 * and its pages cannot be let go. */
typedef struct weight_file {
  struct weight_file *next;
  char *path;
  byte_range bytes;
  bool is_held; /* a region reads it when it runs */
} weight_file;

typedef struct allocation {
  struct allocation *next;
  _Alignas(16) char data[];
} allocation;

/* The opening of one node. */
typedef struct {
  refusal *why;
  text model_path;
  weight_file **files;
  allocation *allocations;
} opening;

static bool succeeded(opening *o, ort_status status) {
  if (status) refuse(o->why, "%s", ort.GetErrorMessage(status));
  return known(status);
}

/* Zeros, which live until `end_opening`. */
static void *temporary(opening *o, size_t count, size_t size) {
  allocation *block = calloc(1, sizeof(allocation) + count * size);
  if (!block) return out_of_memory(o->why), NULL;
  block->next = o->allocations;
  o->allocations = block;
  return block->data;
}

static void end_opening(opening *o) {
  for (allocation *next; o->allocations; o->allocations = next) {
    next = o->allocations->next;
    free(o->allocations);
  }
}

/* Null on failure. */
static ort_object *list_of(opening *o, ort_object owner, ort_status (*size)(ort_object, size_t *),
                           ort_status (*fill)(ort_object, ort_object *, size_t), size_t *count) {
  if (!succeeded(o, size(owner, count))) return NULL;
  ort_object *items = temporary(o, *count, sizeof(ort_object));
  return items && (!*count || succeeded(o, fill(owner, items, *count))) ? items : NULL;
}

/* Null if the node has none of that name and kind. */
static ort_object attribute_of(ort_object node, text name, int kind) {
  ort_object attribute = NULL;
  int found = 0;
  known(ort.Node_GetAttributeByName(node, name, &attribute));
  return attribute && known(ort.OpAttr_GetType(attribute, &found)) && found == kind ? attribute
                                                                                    : NULL;
}

/* Empty if it is missing. */
static byte_range string_attribute(opening *o, ort_object node, text name) {
  ort_object attribute = attribute_of(node, name, ORT_STRING);
  size_t size = 0;
  if (attribute) known(ort.ReadOpAttr(attribute, ORT_STRING, NULL, 0, &size));
  uint8_t *data = size ? temporary(o, size, 1) : NULL;
  bool read = data && succeeded(o, ort.ReadOpAttr(attribute, ORT_STRING, data, size, &size));
  return read ? (byte_range){data, size} : bytes_of("");
}

/* Whether it is an EPContext node of omep's that no other provider has. */
static bool is_ours(opening *o, ort_object node) {
  text op_type = NULL, owner = NULL;
  return known(ort.Node_GetOperatorType(node, &op_type)) && !strcmp(op_type, "EPContext") &&
         known(ort.Node_GetEpName(node, &owner)) && !(owner && *owner) &&
         is_word(string_attribute(o, node, "source"), PROVIDER_NAME);
}

static bool stays_in_folder(text location) {
  for (text c = location; *c; c++) {
    bool starts_part = c == location || is_separator(c[-1]);
    if (starts_part && (is_separator(*c) || (!strncmp(c, "..", 2) && is_separator(c[2]))))
      return false;
  }
  return true;
}

static void unmap_files(weight_file **files, bool even_held) {
  while (*files) {
    weight_file *file = *files;
    if (file->is_held && !even_held) {
      files = &file->next;
      continue;
    }
    *files = file->next;
    system_unmap_file(file->bytes.data, file->bytes.size);
    free(file->path);
    free(file);
  }
}

/* Takes over the path. The data is null if the file cannot be mapped. */
static byte_range map_once(weight_file **files, char *path) {
  weight_file *file = *files;
  while (file && strcmp(file->path, path)) file = file->next;
  if (!file && (file = calloc(1, sizeof(weight_file)))) {
    char cause[64];
    if ((file->bytes.data = system_map_file(path, &file->bytes.size, cause, sizeof cause))) {
      file->path = path;
      file->next = *files;
      return (*files = file)->bytes;
    }
    free(file);
    file = NULL;
  }
  free(path);
  return file ? file->bytes : (byte_range){0};
}

/* On any doubt it does nothing, and ONNX Runtime's view serves. */
static void map_weight(opening *o, ort_object info, node_value *value) {
  ort_object place = NULL;
  if (!*o->model_path || !known(ort.ValueInfo_GetExternalInitializerInfo(info, &place)) || !place)
    return;
  char *location = system_path_to_utf8(ort.ExternalInitializerInfo_GetFilePath(place));
  char *path =
      location && stays_in_folder(location) ? path_beside(o->model_path, bytes_of(location)) : NULL;
  byte_range file = path ? map_once(o->files, path) : (byte_range){0};
  byte_range bytes =
      part_of(file, ort.ExternalInitializerInfo_GetFileOffset(place), value->bytes.size);
  if (bytes.data) value->bytes = bytes, value->file = file, value->is_constant = true;
  free(location);
  ort.ReleaseExternalInitializerInfo(place);
}

static void describe_weight(opening *o, ort_object info, ort_object declared, node_value *value) {
  ort_object tensor = NULL;
  int type = 0;
  if (known(ort.ValueInfo_GetInitializerValue(info, &tensor)) && tensor) {
    value->is_constant = known(ort.GetTensorElementTypeAndShapeDataReference(
                             tensor, &type, &value->shape, &value->rank)) &&
                         known(ort.GetTensorSizeInBytes(tensor, &value->bytes.size)) &&
                         known(ort.GetTensorData(tensor, (const void **)&value->bytes.data));
    value->type = type;
    if (value->is_constant) map_weight(o, info, value);
    return;
  }
  /* ONNX Runtime fails to load an enclosing graph's external data for a body. */
  if (!ort.TensorTypeAndShape_HasShape(declared) ||
      !known(ort.GetDimensionsCount(declared, &value->rank)))
    return;
  int64_t *shape = temporary(o, value->rank, sizeof(int64_t));
  if (!shape || !known(ort.GetDimensions(declared, shape, value->rank))) return;
  value->shape = shape;
  value->bytes.size = tensor_bytes(shape, value->rank, bytes_of_type(value->type));
  map_weight(o, info, value);
}

/* What cannot be learnt is left as zeros, which the reader refuses. */
static node_value describe_value(opening *o, ort_object info, ort_object options) {
  node_value value = {""};
  ort_object type = NULL, tensor = NULL;
  int kind = 0, element = 0;
  bool constant = false;
  if (info && known(ort.GetValueInfoName(info, &value.name)) &&
      known(ort.GetValueInfoTypeInfo(info, &type)) && type &&
      known(ort.GetOnnxTypeFromTypeInfo(type, &kind)) && kind == ORT_TYPE_TENSOR &&
      known(ort.CastTypeInfoToTensorInfo(type, &tensor)) && tensor &&
      known(ort.GetTensorElementType(tensor, &element))) {
    value.type = element;
    known(ort.ValueInfo_IsConstantInitializer(info, &constant));
  }
  if (constant && !is_replaced(options, value.name)) describe_weight(o, info, tensor, &value);
  return value;
}

static const node_value *describe_values(opening *o, const ort_object *infos, size_t count,
                                         ort_object options) {
  node_value *values = infos ? temporary(o, count, sizeof(node_value)) : NULL;
  for (size_t i = 0; values && i < count; i++) values[i] = describe_value(o, infos[i], options);
  return values;
}

static bool describe_node(opening *o, ort_object node, ort_object options, context_node *result) {
  ort_object mode = attribute_of(node, "embed_mode", ORT_INT), copy = NULL;
  int64_t embedded = 1;
  size_t size = 0;
  if (mode) known(ort.ReadOpAttr(mode, ORT_INT, &embedded, sizeof embedded, &size));
  *result = (context_node){embedded, string_attribute(o, node, "ep_cache_context"),
                           string_attribute(o, node, "partition_name")};
  if (!succeeded(o, ort.CloneSessionOptions(options, &copy))) return false;
  ort_object *infos =
      list_of(o, node, ort.Node_GetNumInputs, ort.Node_GetInputs, &result->input_count);
  result->inputs = describe_values(o, infos, result->input_count, copy);
  infos = list_of(o, node, ort.Node_GetNumOutputs, ort.Node_GetOutputs, &result->output_count);
  result->outputs = describe_values(o, infos, result->output_count, copy);
  ort.ReleaseSessionOptions(copy);
  return !o->why->text[0];
}
