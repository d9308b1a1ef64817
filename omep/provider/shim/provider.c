/* The plugin's factory and its providers. Python decides everything while a session is made.
 * Running and releasing are C alone: sessions are released after the interpreter is gone. */

typedef struct {
  ort_ep ep;
  session_services services;
  region *regions;     /* those that ONNX Runtime has accepted */
  ort_object options;  /* a copy of the session's */
  _Atomic bool closed; /* ONNX Runtime has released it, so Python may forget it */
} provider;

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
static char version[64];
/* That of the ONNX Runtime which this library serves. */
static void *const *first_table;

static ort_status answer(ort_status status) {
  if (status != UNANSWERED) return status;
  python.interrupt();
  return ort.CreateStatus(ORT_FAIL, "Interrupted");
}

static text get_name(const void *self) { return "OnnxMlirProvider"; }
static text get_vendor(const void *self) { return "omep"; }
static text get_version(const void *self) { return version; }
static uint32_t get_vendor_id(const void *self) { return 0; }
static bool is_stream_aware(const void *self) { return false; }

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

/* Regions go with their provider. */
static void release_compute_infos(ort_ep *ep, ort_node_compute_info **infos, size_t count) {}

static ort_status on_run_start(ort_ep *ep, ort_object run_options) {
  atomic_fetch_add_explicit(&((provider *)ep)->services.arenas.runs, 1, memory_order_relaxed);
  watch_run_options(run_options);
  return NULL;
}

static ort_status on_run_end(ort_ep *ep, ort_object run_options, bool sync_stream) {
  watch_run_options(NULL);
  return NULL;
}

static void release_ep(ort_ep_factory *factory, ort_ep *ep) {
  provider *p = (provider *)ep;
  for (region *r = p->regions, *next; r; r = next) {
    next = r->next;
    omep_free_region(r);
  }
  pool_drop_unused(&p->services.arenas, UINT64_MAX);
  if (p->options) ort.ReleaseSessionOptions(p->options);
  p->closed = true;
}

static ort_status create_ep(ort_ep_factory *factory, const ort_object *devices,
                            const ort_object *metadata, size_t count, ort_object session_options,
                            ort_object logger, ort_ep **ep) {
  provider *p = calloc(1, sizeof(provider));
  if (!p) return ort.CreateStatus(ORT_FAIL, "Failed to allocate memory for the provider");
  p->ep = (ort_ep){ORT_VERSION,           get_name,
                   get_capability,        compile,
                   release_compute_infos, .OnRunStart = on_run_start,
                   .OnRunEnd = on_run_end};
  ort_status status = ort.CloneSessionOptions(session_options, &p->options);
  if (status) {
    free(p);
    return status;
  }
  status = UNANSWERED;
  python.open(&status, p, session_options);
  if (status) release_ep(factory, &p->ep);
  else *ep = &p->ep;
  return answer(status);
}

static ort_status get_supported_devices(ort_ep_factory *factory, const ort_object *devices,
                                        size_t count, ort_object *supported, size_t room,
                                        size_t *supported_count) {
  *supported_count = 0;
  for (size_t i = 0; i < count && room > 0; i++) {
    if (ort.HardwareDevice_Type(devices[i]) != ORT_DEVICE_CPU) continue;
    ort_object options = NULL;
    ort.CreateKeyValuePairs(&options);
    ort.AddKeyValuePair(options, "_asked", "1"); /* See ASKED_KEY in creation.py. */
    ort_status status = ort.CreateEpDevice(factory, devices[i], NULL, options, supported);
    ort.ReleaseKeyValuePairs(options);
    *supported_count = !status;
    return status;
  }
  return NULL;
}

static ort_status create_no_allocator(ort_ep_factory *factory, ort_object memory,
                                      ort_object options, ort_object *allocator) {
  *allocator = NULL;
  return NULL;
}

static void release_no_allocator(ort_ep_factory *factory, ort_object allocator) {}

static ort_status create_no_transfer(ort_ep_factory *factory, ort_object *transfer) {
  *transfer = NULL;
  return NULL;
}

static ort_ep_factory the_factory = {
    .ort_version_supported = ORT_VERSION,
    .GetName = get_name,
    .GetVendor = get_vendor,
    .GetSupportedDevices = get_supported_devices,
    .CreateEp = create_ep,
    .ReleaseEp = release_ep,
    .GetVendorId = get_vendor_id,
    .GetVersion = get_version,
    .CreateAllocator = create_no_allocator,
    .ReleaseAllocator = release_no_allocator,
    .CreateDataTransfer = create_no_transfer,
    .IsStreamAware = is_stream_aware,
};

EXPORT ort_status CreateEpFactories(text name, const ort_api_base *base, ort_object logger,
                                    ort_ep_factory **factories, size_t room, size_t *count) {
  *count = 0;
  void *const *table = base->GetApi(ORT_VERSION);
  if (!table || !python.open || room == 0) return NULL;
  /* Objects of one copy of ONNX Runtime must never reach the functions of another. */
  if (first_table && first_table != table) {
    ort_status (*create_status)(int, text) = table[0];
    return create_status(ORT_FAIL, "This copy of omep's library serves another ONNX Runtime");
  }
  first_table = table;
#define LOOK_UP(position, result, name, parameters) \
  ort.name = (result(*) parameters)table[position];
  ORT_FUNCTIONS(LOOK_UP)
  table = ort.GetEpApi();
  ORT_EP_FUNCTIONS(LOOK_UP)
  table = ort.GetModelEditorApi();
  ORT_EDITOR_FUNCTIONS(LOOK_UP)
  locate_terminate_flag();
  factories[(*count)++] = &the_factory;
  return NULL;
}

EXPORT ort_status ReleaseEpFactory(ort_ep_factory *factory) { return NULL; }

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

/* Whether SessionOptions.add_initializer has replaced a constant, which the graph does not show.
 * Nothing reads that list, but a name cannot be added to it twice. So ask once for each name. */
EXPORT bool omep_is_replaced(provider *p, text name) {
  static float data;
  ort_object memory = NULL, value = NULL;
  bool added = known(ort.CreateCpuMemoryInfo(0, 0, &memory)) &&
               known(ort.CreateTensorWithDataAsOrtValue(memory, &data, 4, NULL, 0, 1, &value)) &&
               known(ort.AddInitializer(p->options, name, value));
  if (value) ort.ReleaseValue(value);
  if (memory) ort.ReleaseMemoryInfo(memory);
  return !added;
}

EXPORT bool omep_is_closed(provider *p) { return p->closed; }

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
