/* The plugin's factory, and what a provider does whether or not there is a Python. */

#define PROVIDER_NAME "OnnxMlirProvider"

typedef struct {
  ort_ep ep;
  session_services services;
  region *regions;    /* those that ONNX Runtime has accepted */
  ort_object options; /* a copy of the session's */
} provider;

/* The shim and the standalone library each define these. */
static ort_status get_capability(ort_ep *, ort_object graph, ort_object support);
static ort_status compile(ort_ep *, ort_object *graphs, ort_object *fused_nodes, size_t count,
                          ort_node_compute_info **, ort_object *context_nodes);
static ort_status create_ep(ort_ep_factory *, const ort_object *devices, const ort_object *metadata,
                            size_t count, ort_object session_options, ort_object logger, ort_ep **);
static void release_ep(ort_ep_factory *, ort_ep *);

/* While it is empty, the library offers no factory. */
static char version[64] = OMEP_VERSION;
/* Those of the ONNX Runtime which this library serves. */
static void *const *first_table;
static ort_object default_logger;

static text get_name(const void *self) { return PROVIDER_NAME; }
static text get_vendor(const void *self) { return "omep"; }
static text get_version(const void *self) { return version; }
static uint32_t get_vendor_id(const void *self) { return 0; }
static bool is_stream_aware(const void *self) { return false; }

static void log_message(ort_object logger, int level, text message) {
  static const path_char file[] = {'o', 'm', 'e', 'p', 0};
  if (logger) known(ort.Logger_LogMessage(logger, level, message, file, 0, PROVIDER_NAME));
}

/* Whether SessionOptions.add_initializer has replaced a constant, which the graph does not show.
 * Nothing reads that list, but a name cannot be added to it twice. So ask once for each name, of a
 * copy of the options. */
static bool is_replaced(ort_object options, text name) {
  static float data;
  ort_object memory = NULL, value = NULL;
  bool added = known(ort.CreateCpuMemoryInfo(0, 0, &memory)) &&
               known(ort.CreateTensorWithDataAsOrtValue(memory, &data, 4, NULL, 0, 1, &value)) &&
               known(ort.AddInitializer(options, name, value));
  if (value) ort.ReleaseValue(value);
  if (memory) ort.ReleaseMemoryInfo(memory);
  return !added;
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

/* A struct of that size, which starts with the provider and is otherwise zeros. */
static ort_status new_provider(size_t size, ort_object session_options, provider **result) {
  provider *p = calloc(1, size);
  if (!p) return ort.CreateStatus(ORT_FAIL, "Failed to allocate memory for the provider");
  p->ep = (ort_ep){ORT_VERSION,           get_name,
                   get_capability,        compile,
                   release_compute_infos, .OnRunStart = on_run_start,
                   .OnRunEnd = on_run_end};
  ort_status status = ort.CloneSessionOptions(session_options, &p->options);
  if (status) free(p);
  else *result = p;
  return status;
}

static void close_provider(provider *p) {
  for (region *r = p->regions, *next; r; r = next) {
    next = r->next;
    omep_free_region(r);
  }
  pool_drop_unused(&p->services.arenas, UINT64_MAX);
  ort.ReleaseSessionOptions(p->options);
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

/* ONNX Runtime's own error for a model that is unsupported names no cause, so that is logged. */
static ort_status validate_compatibility(ort_ep_factory *factory, const ort_object *devices,
                                         size_t count, text info, int *verdict) {
  refusal why = {""};
  *verdict = judge_compatibility(info, &why);
  if (why.text[0]) log_message(default_logger, ORT_LOG_WARNING, why.text);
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
    .ValidateCompiledModelCompatibilityInfo = validate_compatibility,
    .CreateAllocator = create_no_allocator,
    .ReleaseAllocator = release_no_allocator,
    .CreateDataTransfer = create_no_transfer,
    .IsStreamAware = is_stream_aware,
};

EXPORT ort_status CreateEpFactories(text name, const ort_api_base *base, ort_object logger,
                                    ort_ep_factory **factories, size_t room, size_t *count) {
  *count = 0;
  void *const *table = base->GetApi(ORT_VERSION);
  ort_status (*create_status)(int, text) = base->GetApi(1)[0];
  if (!table) return create_status(ORT_FAIL, "omep's library needs ONNX Runtime 1.24 or later");
  if (!version[0] || room == 0) return NULL;
  /* Objects of one copy of ONNX Runtime must never reach the functions of another. */
  if (first_table && first_table != table)
    return create_status(ORT_FAIL,
                         "This copy of omep's library serves another ONNX Runtime in the process: "
                         "register a copy of its file");
  first_table = table;
  default_logger = logger;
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
