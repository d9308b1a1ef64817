/* The shim's providers. Python decides everything while a session is made. Running and releasing
 * are C alone: sessions are released after the interpreter is gone. */

typedef struct {
  provider common;
  char *compatibility; /* of the model that ONNX Runtime is to save, if any */
  _Atomic bool closed; /* ONNX Runtime has released it, so Python may forget it */
} python_provider;

/* ctypes swallows exceptions, so each of these gets a place for its status, which stays
 * UNANSWERED if Ctrl-C strikes before Python can catch it. */
typedef struct {
  void (*open)(ort_status *, provider *, ort_object session_options);
  void (*claim)(ort_status *, provider *, ort_object graph, ort_object support);
  void (*accept)(ort_status *, provider *, ort_object graph, ort_object fused_node, region **,
                 ort_object *context_node);
  void (*interrupt)(void);
} python_callbacks;

#define UNANSWERED ((ort_status)1)

static python_callbacks python;

static ort_status answer(ort_status status) {
  if (status != UNANSWERED) return status;
  python.interrupt();
  return ort.CreateStatus(ORT_FAIL, "Interrupted");
}

static ort_status get_capability(ort_ep *ep, ort_object graph, ort_object support) {
  ort_status status = UNANSWERED;
  python.claim(&status, (provider *)ep, graph, support);
  return answer(status);
}

static ort_status compile(ort_ep *ep, ort_object *graphs, ort_object *fused_nodes, size_t count,
                          ort_node_compute_info **infos, ort_object *context_nodes) {
  provider *p = (provider *)ep;
  for (size_t i = 0; i < count; i++) {
    ort_status status = UNANSWERED;
    region *r = NULL;
    python.accept(&status, p, graphs[i], fused_nodes[i], &r, &context_nodes[i]);
    if (r) {
      r->next = p->regions;
      p->regions = r;
      infos[i] = &r->info;
    }
    if (status) return answer(status);
  }
  return NULL;
}

static text get_compatibility(ort_ep *ep, ort_object graph) {
  text info = ((python_provider *)ep)->compatibility;
  return info ? info : "";
}

static void release_ep(ort_ep_factory *factory, ort_ep *ep) {
  python_provider *p = (python_provider *)ep;
  close_provider(&p->common);
  free(p->compatibility);
  p->closed = true;
}

static ort_status create_ep(ort_ep_factory *factory, const ort_object *devices,
                            const ort_object *metadata, size_t count, ort_object session_options,
                            ort_object logger, ort_ep **ep) {
  provider *p = NULL;
  ort_status status = new_provider(sizeof(python_provider), session_options, &p);
  if (status) return status;
  p->ep.GetCompiledModelCompatibilityInfo = get_compatibility;
  status = UNANSWERED;
  python.open(&status, p, session_options);
  if (status) release_ep(factory, &p->ep);
  else *ep = &p->ep;
  return answer(status);
}

/* The rest is for Python. */

EXPORT void omep_install(const python_callbacks *callbacks, text omep_version) {
  if (first_table) return;
  python = *callbacks;
  interrupt_python = callbacks->interrupt;
  snprintf(version, sizeof version, "%s", omep_version);
}

EXPORT void omep_configure(provider *p, int64_t threads, int guard, const openmp *borrowed,
                           bool exact_bytes) {
  p->services.threads = threads;
  p->services.saturates_bytes = !exact_bytes && mlas_saturates_bytes();
  if (borrowed) p->services.openmp = *borrowed;
  p->services.guard = guard;
}

EXPORT bool omep_is_replaced(provider *p, text name) { return is_replaced(p->options, name); }

EXPORT bool omep_set_compatibility(python_provider *p, text info) {
  free(p->compatibility);
  p->compatibility = malloc(strlen(info) + 1);
  return p->compatibility && memcpy(p->compatibility, info, strlen(info) + 1);
}

/* Null if there is no memory. The texts must outlive it. */
EXPORT model_reader *omep_new_reader(bool is_trusted, text model_path, text host) {
  model_reader *reader = malloc(sizeof(model_reader));
  if (reader) *reader = (model_reader){is_trusted, model_path, host};
  return reader;
}

/* Null if the node is refused, and then `why` is set. */
EXPORT const stored_region *omep_read_node(model_reader *reader, const context_node *node,
                                           text *why) {
  *why = reader->why.text;
  return read_context_node(reader, node) ? &reader->region : NULL;
}

EXPORT void omep_free_reader(model_reader *reader) {
  close_reader(reader);
  free(reader);
}

EXPORT bool omep_is_closed(python_provider *p) { return p->closed; }

EXPORT void omep_free_provider(provider *p) { free(p); }

EXPORT region *omep_new_region(provider *p, size_t input_count, size_t output_count) {
  return new_region(&p->services, input_count, output_count);
}

EXPORT ort_status omep_claim(ort_object support, const ort_object *nodes, size_t count,
                             bool drop_weights) {
  ort_node_fusion_options options = {ORT_VERSION, drop_weights};
  return ort.EpGraphSupportInfo_AddNodesToFuse(support, nodes, count, &options);
}

/* A string of `size` bytes, or one integer if `size` is negative. */
EXPORT ort_status omep_new_attribute(text name, const void *data, int size, ort_object *attribute) {
  return ort.CreateOpAttr(name, data, size < 0 ? 1 : size, size < 0 ? ORT_INT : ORT_STRING,
                          attribute);
}

/* Takes over the attributes. */
EXPORT ort_status omep_new_context_node(text name, const text *inputs, size_t input_count,
                                        const text *outputs, size_t output_count,
                                        ort_object *attributes, size_t count, ort_object *node) {
  ort_status status = ort.CreateNode("EPContext", "com.microsoft", name, inputs, input_count,
                                     outputs, output_count, attributes, count, node);
  for (size_t i = 0; i < count; i++)
    if (attributes[i]) ort.ReleaseOpAttr(attributes[i]);
  return status;
}

EXPORT ort_status omep_new_error(text message) { return ort.CreateStatus(ORT_FAIL, message); }

/* Copies the message and frees the status. */
EXPORT void omep_take_error(ort_status status, char *message, size_t room) {
  snprintf(message, room, "%s", ort.GetErrorMessage(status));
  ort.ReleaseStatus(status);
}
