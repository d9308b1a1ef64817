/* The standalone library's providers. ONNX Runtime only logs an error in claiming, so each claims
 * all of omep's EPContext nodes, and opens them when it is asked to compile. */

typedef struct {
  provider common;
  session_settings settings;
  ort_object logger;
  weight_file *files;
  bool has_spoken; /* it has claimed a node, or said why not */
} standalone_provider;

static ort_status status_of(const refusal *why) {
  refusal message = {PROVIDER_NAME ": "};
  append_text(&message, why->text);
  return why->text[0] ? ort.CreateStatus(ORT_FAIL, message.text) : NULL;
}

static ort_status get_capability(ort_ep *ep, ort_object graph, ort_object support) {
  standalone_provider *p = (standalone_provider *)ep;
  refusal why = {""};
  opening o = {&why};
  size_t count = 0;
  ort_object *nodes = list_of(&o, graph, ort.Graph_GetNumNodes, ort.Graph_GetNodes, &count);
  for (size_t i = 0; nodes && i < count; i++) {
    if (!is_ours(&o, nodes[i])) continue;
    ort_node_fusion_options options = {ORT_VERSION, .drop_constant_initializers = true};
    succeeded(&o, ort.EpGraphSupportInfo_AddNodesToFuse(support, &nodes[i], 1, &options));
    p->has_spoken = true;
  }
  end_opening(&o);
  /* Bodies come first, so by the model's own graph all has been seen. */
  ort_object parent = NULL;
  if (!p->has_spoken && known(ort.Graph_GetParentNode(graph, &parent)) && !parent) {
    log_message(p->logger, ORT_LOG_WARNING,
                "the model holds no compiled code and this library has no compiler, so it runs on "
                "ONNX Runtime alone. Open the output of `omep compile` instead");
    p->has_spoken = true;
  }
  return status_of(&why);
}

static int64_t position_of(text name, const ort_object *infos, size_t count) {
  for (size_t i = 0; i < count; i++) {
    text other = NULL;
    if (infos[i] && known(ort.GetValueInfoName(infos[i], &other)) && !strcmp(name, other)) return i;
  }
  return -1;
}

/* ONNX Runtime orders the fused node's inputs and outputs its own way. */
static bool connect_ports(opening *o, region *r, const context_node *node, ort_object fused) {
  size_t given = 0, wanted = 0;
  ort_object *inputs = list_of(o, fused, ort.Node_GetNumInputs, ort.Node_GetInputs, &given);
  ort_object *outputs = list_of(o, fused, ort.Node_GetNumOutputs, ort.Node_GetOutputs, &wanted);
  if (!inputs || !outputs) return false;
  for (size_t i = 0; i < r->input_count; i++) {
    const node_value *value = &node->inputs[i];
    r->inputs[i] = (port){position_of(value->name, inputs, given), bytes_of_type(value->type)};
    if (r->inputs[i].position < 0)
      return DAMAGED(o->why, "'%s' was an input when it was compiled", value->name);
  }
  for (size_t i = 0; i < r->output_count; i++) {
    const node_value *value = &node->outputs[i];
    r->outputs[i] = (port){position_of(value->name, outputs, wanted), bytes_of_type(value->type)};
  }
  return true;
}

static bool prepare(opening *o, region *r, const context_node *node, const stored_region *stored) {
  const loaded_code *code = load_code(stored, o->why);
  size_t file_count = 0, at = 0;
  for (weight_file *file = *o->files; file; file = file->next) file_count++;
  omep_tensor *weights = temporary(o, stored->weight_count, sizeof(omep_tensor));
  mapped_file *files = temporary(o, file_count, sizeof(mapped_file));
  if (!code || !weights || !files) return false;
  for (size_t i = 0; i < stored->weight_count; i++) {
    const node_value *value = &node->inputs[stored->weights[i]];
    weights[i] = (omep_tensor){value->bytes.data, value->shape, value->rank};
  }
  for (weight_file *file = *o->files; file; file = file->next)
    files[at++] = (mapped_file){(char *)file->bytes.data, file->bytes.size, file->is_held};
  /* The sizes of the elements are only for guard pages, which this library never uses. */
  ort_status status = omep_prepare_region(r, code->prepare, code->run, weights, NULL,
                                          stored->weight_count, files, file_count);
  at = 0;
  for (weight_file *file = *o->files; file; file = file->next) file->is_held = files[at++].is_held;
  return succeeded(o, status);
}

static void log_region(const standalone_provider *p, const context_node *node,
                       const stored_region *stored) {
  refusal note = {""};
  refuse(&note, "%.*s runs the %s compiler's code for %s, with a pool of %d",
         PRINTED(node->partition), stored->compiler, stored->cpu, (int)p->common.services.threads);
  log_message(p->logger, ORT_LOG_INFO, note.text);
}

/* The provider frees the region, even if it could not be opened. */
static region *open_region(standalone_provider *p, opening *o, model_reader *reader,
                           ort_object graph, ort_object fused) {
  size_t count = 0;
  ort_object *nodes = list_of(o, graph, ort.Graph_GetNumNodes, ort.Graph_GetNodes, &count);
  if (nodes && count != 1) refuse(o->why, "ONNX Runtime fused other nodes than were claimed");
  context_node node;
  if (!nodes || count != 1 || !describe_node(o, nodes[0], p->common.options, &node) ||
      !read_context_node(reader, &node))
    return NULL;
  const stored_region *stored = &reader->region;
  region *r = new_region(&p->common.services, stored->input_count, node.output_count);
  if (!r) return out_of_memory(o->why), NULL;
  r->next = p->common.regions;
  p->common.regions = r;
  if (!connect_ports(o, r, &node, fused) || !prepare(o, r, &node, stored)) return NULL;
  log_region(p, &node, stored);
  return r;
}

static ort_status compile(ort_ep *ep, ort_object *graphs, ort_object *fused_nodes, size_t count,
                          ort_node_compute_info **infos, ort_object *context_nodes) {
  standalone_provider *p = (standalone_provider *)ep;
  if (!count || p->settings.mistake.text[0]) return status_of(&p->settings.mistake);
  const path_char *wide = NULL;
  char *path =
      known(ort.Graph_GetModelPath(graphs[0], &wide)) && wide ? system_path_to_utf8(wide) : NULL;
  model_reader reader = {p->settings.is_trusted, path && *path ? path : p->settings.context_path};
  for (size_t i = 0; i < count && !reader.why.text[0]; i++) {
    opening o = {&reader.why, path ? path : "", &p->files};
    region *r = open_region(p, &o, &reader, graphs[i], fused_nodes[i]);
    if (r) infos[i] = &r->info;
    end_opening(&o);
  }
  unmap_files(&p->files, false);
  close_reader(&reader);
  free(path);
  return status_of(&reader.why);
}

static void release_ep(ort_ep_factory *factory, ort_ep *ep) {
  standalone_provider *p = (standalone_provider *)ep;
  close_provider(&p->common);
  unmap_files(&p->files, true);
  free(p->settings.context_path);
  free(p);
}

static ort_status create_ep(ort_ep_factory *factory, const ort_object *devices,
                            const ort_object *metadata, size_t count, ort_object session_options,
                            ort_object logger, ort_ep **ep) {
  provider *common = NULL;
  ort_status status = new_provider(sizeof(standalone_provider), session_options, &common);
  if (status) return status;
  standalone_provider *p = (standalone_provider *)common;
  p->logger = logger;
  status = read_settings(session_options, logger, &p->settings);
  common->services.threads = pool_size(session_options);
  common->services.saturates_bytes = !p->settings.exact_bytes && mlas_saturates_bytes();
  if (status) release_ep(factory, &common->ep);
  else *ep = &common->ep;
  return status;
}
