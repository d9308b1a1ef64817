/* Writes down a graph for graph_reader.py, which reads it back in the same order. A call through
 * ctypes for each fact would cost a hundred times more. */

typedef struct {
  char *data;
  size_t size, room;
} buffer;

typedef struct {
  buffer numbers; /* of 64 bits */
  buffer names;   /* each ends in a zero byte */
  buffer bytes;   /* the values of attributes */
  ort_status error;
} description;

typedef ort_status list_size(ort_object, size_t *);
typedef ort_status list_items(ort_object, ort_object *, size_t);

static bool good(description *d, ort_status status) {
  if (status && d->error) ort.ReleaseStatus(status);
  else if (status) d->error = status;
  return !d->error;
}

static void *described_memory(description *d, void *memory) {
  if (!memory) good(d, ort.CreateStatus(ORT_FAIL, "Failed to allocate memory to read the graph"));
  return memory;
}

static char *extend(description *d, buffer *b, size_t bytes) {
  if (b->room - b->size <= bytes) {
    size_t room = larger(2 * b->room, b->size + bytes + 4 * KIB);
    char *grown = described_memory(d, realloc(b->data, room));
    if (!grown) return NULL;
    b->data = grown;
    b->room = room;
  }
  b->size += bytes;
  return b->data + b->size - bytes;
}

static void put(description *d, buffer *b, const void *data, size_t bytes) {
  char *end = extend(d, b, bytes);
  if (end && bytes) memcpy(end, data, bytes);
}

static void put_number(description *d, int64_t number) { put(d, &d->numbers, &number, 8); }

static void put_name(description *d, text name) {
  put(d, &d->names, name ? name : "", name ? strlen(name) + 1 : 1);
}

static void put_path(description *d, const path_char *path) {
  char *name = path ? described_memory(d, system_path_to_utf8(path)) : NULL;
  put_name(d, name);
  free(name);
}

static void put_name_of(description *d, ort_object owner, ort_status (*get)(ort_object, text *)) {
  text name = NULL;
  if (good(d, get(owner, &name))) put_name(d, name);
}

static void put_list(description *d, ort_object owner, list_size *size, list_items *fill,
                     void (*put_item)(description *, ort_object)) {
  size_t count = 0;
  if (!good(d, size(owner, &count))) return;
  put_number(d, count);
  ort_object *items = count ? described_memory(d, calloc(count, sizeof(ort_object))) : NULL;
  if (items && good(d, fill(owner, items, count)))
    for (size_t i = 0; i < count && !d->error; i++) put_item(d, items[i]);
  free(items);
}

/* The element type, rank, sizes, address and bytes; or only a zero. */
static void put_tensor(description *d, ort_object tensor, bool copy) {
  int type = 0;
  const int64_t *shape = NULL;
  const void *data = NULL;
  size_t rank = 0, bytes = 0;
  if (!tensor ||
      !known(ort.GetTensorElementTypeAndShapeDataReference(tensor, &type, &shape, &rank)) ||
      !known(ort.GetTensorSizeInBytes(tensor, &bytes)) || !known(ort.GetTensorData(tensor, &data)))
    type = 0;
  put_number(d, type);
  if (!type) return;
  put_number(d, rank);
  put(d, &d->numbers, shape, rank * 8);
  put_number(d, copy ? 0 : (int64_t)data);
  put_number(d, bytes);
  if (copy) put(d, &d->bytes, data, bytes);
}

/* The element type, rank (-1 if unknown), sizes and their names; or only a zero. */
static void put_type(description *d, ort_object value) {
  ort_object type = NULL, tensor = NULL;
  int kind = 0, element = 0;
  size_t rank = 0;
  if (known(ort.GetValueInfoTypeInfo(value, &type)) && type &&
      known(ort.GetOnnxTypeFromTypeInfo(type, &kind)) && kind == ORT_TYPE_TENSOR &&
      known(ort.CastTypeInfoToTensorInfo(type, &tensor)) && tensor)
    known(ort.GetTensorElementType(tensor, &element));
  put_number(d, element);
  if (!element) return;
  bool ranked = ort.TensorTypeAndShape_HasShape(tensor);
  if (ranked && !good(d, ort.GetDimensionsCount(tensor, &rank))) return;
  put_number(d, ranked ? (int64_t)rank : -1);
  if (!rank) return;
  int64_t *sizes = (int64_t *)extend(d, &d->numbers, rank * 8);
  text *names = described_memory(d, calloc(rank, sizeof(text)));
  if (sizes && names && good(d, ort.GetDimensions(tensor, sizes, rank)) &&
      good(d, ort.GetSymbolicDimensions(tensor, names, rank)))
    for (size_t i = 0; i < rank; i++) put_name(d, names[i]);
  free(names);
}

static void put_value_name(description *d, ort_object value) {
  if (value) put_name_of(d, value, ort.GetValueInfoName);
  else put_name(d, "");
}

/* Where a constant lies in a file of external data: the offset (-1 if it does not) and the file. */
static void put_place_on_disk(description *d, ort_object value) {
  ort_object place = NULL;
  known(ort.ValueInfo_GetExternalInitializerInfo(value, &place));
  put_number(d, place ? ort.ExternalInitializerInfo_GetFileOffset(place) : -1);
  put_path(d, place ? ort.ExternalInitializerInfo_GetFilePath(place) : NULL);
  if (place) ort.ReleaseExternalInitializerInfo(place);
}

/* Its name, whether it is there at all, its type, whether it is a constant, and if so its data and
 * its place on disk. */
static void put_value(description *d, ort_object value) {
  put_value_name(d, value);
  put_number(d, value != NULL);
  if (!value) return;
  put_type(d, value);
  bool constant = false;
  good(d, ort.ValueInfo_IsConstantInitializer(value, &constant));
  put_number(d, constant);
  if (!constant) return;
  /* ONNX Runtime fails to load an enclosing graph's external data for a body. */
  ort_object tensor = NULL;
  known(ort.ValueInfo_GetInitializerValue(value, &tensor));
  put_tensor(d, tensor, false);
  put_place_on_disk(d, value);
}

/* Its name and kind, then a tensor, or the size of its bytes (-1 if they cannot be read). */
static void put_attribute(description *d, ort_object attribute) {
  int kind = 0;
  put_name_of(d, attribute, ort.OpAttr_GetName);
  known(ort.OpAttr_GetType(attribute, &kind));
  put_number(d, kind);
  if (kind == ORT_TENSOR) {
    ort_object tensor = NULL;
    known(ort.OpAttr_GetTensorAttributeAsOrtValue(attribute, &tensor));
    put_tensor(d, tensor, true);
    if (tensor) ort.ReleaseValue(tensor);
    return;
  }
  int64_t small[8];
  size_t bytes = 0;
  bool readable = kind >= ORT_INT && kind <= ORT_STRINGS;
  if (readable && known(ort.ReadOpAttr(attribute, kind, small, sizeof small, &bytes))) {
    put(d, &d->bytes, small, bytes);
  } else if (readable && bytes > sizeof small) {
    char *room = extend(d, &d->bytes, bytes);
    if (room) good(d, ort.ReadOpAttr(attribute, kind, room, bytes, &bytes));
  } else {
    readable = false;
  }
  put_number(d, readable ? (int64_t)bytes : -1);
}

static void put_graph(description *d, ort_object graph);

static void put_bodies(description *d, ort_object node) {
  size_t count = 0;
  if (!good(d, ort.Node_GetNumSubgraphs(node, &count))) return;
  put_number(d, count);
  ort_object *bodies = count ? described_memory(d, calloc(2 * count, sizeof(void *))) : NULL;
  text *names = bodies ? (text *)(bodies + count) : NULL;
  if (bodies && good(d, ort.Node_GetSubgraphs(node, bodies, count, names)))
    for (size_t i = 0; i < count; i++) put_name(d, names[i]), put_graph(d, bodies[i]);
  free(bodies);
}

static void put_node_id(description *d, ort_object node) {
  size_t id = 0;
  if (good(d, ort.Node_GetId(node, &id))) put_number(d, id);
}

static void put_node(description *d, ort_object node) {
  put_number(d, (int64_t)node);
  put_node_id(d, node);
  put_name_of(d, node, ort.Node_GetEpName);
  put_name_of(d, node, ort.Node_GetOperatorType);
  put_name_of(d, node, ort.Node_GetDomain);
  put_name_of(d, node, ort.Node_GetName);
  put_list(d, node, ort.Node_GetNumInputs, ort.Node_GetInputs, put_value);
  put_list(d, node, ort.Node_GetNumImplicitInputs, ort.Node_GetImplicitInputs, put_value);
  put_list(d, node, ort.Node_GetNumOutputs, ort.Node_GetOutputs, put_value);
  put_list(d, node, ort.Node_GetNumAttributes, ort.Node_GetAttributes, put_attribute);
  put_bodies(d, node);
}

static void put_opsets(description *d, ort_object graph) {
  size_t count = 0;
  if (!good(d, ort.Graph_GetNumOperatorSets(graph, &count))) return;
  put_number(d, count);
  int64_t *versions = (int64_t *)extend(d, &d->numbers, count * 8);
  text *domains = described_memory(d, calloc(count + 1, sizeof(text)));
  if (versions && domains && good(d, ort.Graph_GetOperatorSets(graph, domains, versions, count)))
    for (size_t i = 0; i < count; i++) put_name(d, domains[i]);
  free(domains);
}

static void put_graph(description *d, ort_object graph) {
  put_opsets(d, graph);
  put_list(d, graph, ort.Graph_GetNumInputs, ort.Graph_GetInputs, put_value);
  put_list(d, graph, ort.Graph_GetNumNodes, ort.Graph_GetNodes, put_node);
  put_list(d, graph, ort.Graph_GetNumOutputs, ort.Graph_GetOutputs, put_value);
}

/* The model's path; the parent node's id, its name, the body's and its type, or -1; the graph. */
EXPORT void omep_describe_graph(description *d, ort_object graph) {
  const path_char *path = NULL;
  if (good(d, ort.Graph_GetModelPath(graph, &path))) put_path(d, path);
  ort_object parent = NULL;
  if (known(ort.Graph_GetParentNode(graph, &parent)) && parent) {
    put_node_id(d, parent);
    put_name_of(d, parent, ort.Node_GetName);
    put_name_of(d, graph, ort.Graph_GetName);
    put_name_of(d, parent, ort.Node_GetOperatorType);
  } else {
    put_number(d, -1);
  }
  put_graph(d, graph);
}

/* The fused node's name, inputs and outputs, then the ids of the nodes that it replaces. */
EXPORT void omep_describe_fusion(description *d, ort_object fused_node, ort_object graph) {
  put_name_of(d, fused_node, ort.Node_GetName);
  put_list(d, fused_node, ort.Node_GetNumInputs, ort.Node_GetInputs, put_value_name);
  put_list(d, fused_node, ort.Node_GetNumOutputs, ort.Node_GetOutputs, put_value_name);
  put_list(d, graph, ort.Graph_GetNumNodes, ort.Graph_GetNodes, put_node_id);
}

/* The count of the session's configuration entries, then each key and value. */
EXPORT void omep_describe_config(description *d, ort_object session_options) {
  ort_object pairs = NULL;
  const text *keys, *values;
  size_t count = 0;
  if (!good(d, ort.GetSessionOptionsConfigEntries(session_options, &pairs))) return;
  ort.GetKeyValuePairs(pairs, &keys, &values, &count);
  put_number(d, count);
  for (size_t i = 0; i < count; i++) put_name(d, keys[i]), put_name(d, values[i]);
  ort.ReleaseKeyValuePairs(pairs);
}

EXPORT void omep_free_description(description *d) {
  free(d->numbers.data);
  free(d->names.data);
  free(d->bytes.data);
}
