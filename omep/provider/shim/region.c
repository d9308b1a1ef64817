/* A region's life: made and prepared by Python, then run by ONNX Runtime. */

/* What a host call leaves in its status when Ctrl-C stops it. */
#define HOST_INTERRUPTED (-1)
/* Makes Python raise KeyboardInterrupt once ONNX Runtime has returned to it. */
static void (*interrupt_python)(void);

static bool read_inputs(call *c, omep_tensor *inputs) {
  const region *r = c->region;
  for (size_t i = 0; i < r->input_count; i++) {
    omep_tensor *input = &inputs[i];
    ort_object value = NULL;
    int type;
    size_t rank;
    if (failed(c, ort.KernelContext_GetInput(c->context, r->inputs[i].position, &value)))
      return false;
    if (!value) return !record_failure(&c->runtime, OMEP_FAIL, "An input of a region is missing");
    if (failed(c,
               ort.GetTensorElementTypeAndShapeDataReference(value, &type, &input->shape, &rank)) ||
        failed(c, ort.GetTensorData(value, &input->data)))
      return false;
    input->rank = rank;
    size_t bytes = tensor_bytes(input->shape, rank, r->inputs[i].element_bytes);
    c->buffers[i] = (input_buffer){input->data, bytes};
    if (r->session->guard && !guard_tensor(c, input, r->inputs[i].element_bytes)) return false;
  }
  return true;
}

static void deliver_outputs(call *c) {
  for (output_state *out = c->outputs; out < c->outputs + c->region->output_count; out++) {
    if (!out->made) record_failure(&c->runtime, OMEP_FAIL, "A region left an output unmade");
    else if (out->bytes) memcpy(out->target, out->staged, out->bytes);
  }
}

static int run_region(call *c) {
  const region *r = c->region;
  host_run *host = atomic_load_explicit(&r->host, memory_order_acquire);
  if (!host) return r->run(&c->runtime, r->state, c->inputs);
  int status = HOST_INTERRUPTED;
  host(&c->runtime, c->inputs, &status);
  if (status != HOST_INTERRUPTED) return status;
  interrupt_python();
  return record_failure(&c->runtime, OMEP_TERMINATED, "Interrupted");
}

static ort_status compute(ort_node_compute_info *info, void *unused, ort_object context) {
  region *r = (region *)info;
  call c = begin_call(r, context);
  _Alignas(16) char nearby[2 * KIB];
  size_t bytes = r->input_count * (sizeof(omep_tensor) + sizeof(input_buffer)) +
                 r->output_count * sizeof(output_state);
  omep_tensor *inputs = bytes <= sizeof nearby ? nearby : allocate_aligned(&c, bytes, LINE);
  if (!inputs) return end_call(&c, OMEP_NO_MEMORY);
  c.inputs = inputs;
  c.buffers = (input_buffer *)(inputs + r->input_count);
  c.outputs = (output_state *)(c.buffers + r->input_count);
  memset(c.outputs, 0, r->output_count * sizeof(output_state));

  int status = read_inputs(&c, inputs) ? run_region(&c) : OMEP_FAIL;
  if (status == OMEP_OK && !c.error && !terminated(&c)) deliver_outputs(&c);
  return end_call(&c, status);
}

/* For a host call that checks the compiled code: runs it with its outputs in scratch memory. */
FOR_PYTHON int omep_run_captured(omep_runtime *runtime, omep_tensor *outputs) {
  call *c = (call *)runtime;
  c->captured = outputs;
  int status = c->region->run(runtime, c->region->state, c->inputs);
  c->captured = NULL;
  return status;
}

/* Lets a host call answer in place of compiled code that has failed. */
FOR_PYTHON ort_status omep_take_failure(omep_runtime *runtime) {
  call *c = (call *)runtime;
  ort_status error = c->error;
  c->error = NULL;
  return error;
}

static ort_status create_state(ort_node_compute_info *info, ort_object context, void **state) {
  *state = info;
  return NULL;
}

static void release_state(ort_node_compute_info *info, void *state) {}

static region *new_region(session_services *session, size_t input_count, size_t output_count) {
  region *r = calloc(1, sizeof(region) + (input_count + output_count) * sizeof(port));
  if (!r) return NULL;
  r->info = (ort_node_compute_info){ORT_VERSION, create_state, compute, release_state};
  r->session = session;
  r->input_count = input_count;
  r->output_count = output_count;
  r->inputs = (port *)(r + 1);
  r->outputs = r->inputs + input_count;
  return r;
}

FOR_PYTHON ort_status omep_prepare_region(region *r, region_prepare *prepare, region_run *run,
                                          omep_tensor *weights, const size_t *element_bytes,
                                          size_t count, mapped_file *files, size_t file_count) {
  call c = begin_call(r, NULL);
  c.weights = (mapped_weights){files, file_count};
  for (size_t i = 0; i < count && r->session->guard; i++)
    guard_tensor(&c, &weights[i], element_bytes[i]);
  int status = c.error ? OMEP_NO_MEMORY : prepare(&c.runtime, weights, &r->state);
  r->run = run;
  kept_close_chunk(&r->kept);
  release_weight_pages(&c.weights);
  ort_status error = end_call(&c, status);
  pool_drop_unused(&r->session->arenas, UINT64_MAX);
  return error;
}

/* The ports are the inputs, then the outputs. */
FOR_PYTHON void omep_connect_region(region *r, const port *ports) {
  memcpy(r->inputs, ports, (r->input_count + r->output_count) * sizeof(port));
}

FOR_PYTHON void omep_set_host_call(region *r, host_run *host) { r->host = host; }

FOR_PYTHON void omep_free_region(region *r) {
  kept_free(&r->kept);
  guarded_release_all(&r->guarded_kept);
  free(r);
}
