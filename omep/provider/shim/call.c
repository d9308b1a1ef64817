/* The services of region_abi.h, for one call of one region. */

typedef int region_prepare(omep_runtime *, const omep_tensor *weights, void **state);
typedef int region_run(omep_runtime *, const void *state, const omep_tensor *inputs);
/* Python's. ctypes swallows exceptions, so the status is a place that it may leave unwritten. */
typedef void host_run(omep_runtime *, const omep_tensor *inputs, int *status);

/* PyTorch's OpenMP runtime, whose idle threads would fight ONNX Runtime's for the cores. */
typedef struct {
  void (*parallel)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
  int (*max_threads)(void);
} openmp;

/* What the regions of one session share. */
typedef struct {
  int64_t threads;
  bool saturates_bytes;
  openmp openmp; /* null for the session's own pool */
  guard_side guard;
  arena_pool arenas;
} session_services;

/* One input or output of a region. */
typedef struct {
  int64_t position; /* at the fused node; negative for an output that nothing reads */
  int64_t element_bytes;
} port;

typedef struct region {
  ort_node_compute_info info;
  session_services *session;
  struct region *next;
  region_run *run;
  void *state;
  host_run *_Atomic host; /* runs in place of `run` while it is set */
  kept_memory kept;
  guarded_block *guarded_kept;
  size_t input_count, output_count;
  port *inputs, *outputs;
} region;

/* Where the caller has an input. Under guard pages, the region sees a copy. */
typedef struct {
  const char *start;
  size_t bytes;
} input_buffer;

typedef struct {
  bool made;
  void *staged, *target; /* if the region writes to scratch, which is copied when it returns */
  size_t bytes;
} output_state;

typedef struct {
  omep_runtime runtime;
  region *region;
  ort_object context; /* null while preparing */
  const volatile char *terminate;
  arena *arena;
  guarded_block *guarded;
  mapped_weights weights; /* none unless preparing */
  const omep_tensor *inputs;
  input_buffer *buffers;
  output_state *outputs;
  omep_tensor *captured; /* if set, outputs go here and not to ONNX Runtime */
  ort_status error;      /* the first cause */
} call;

static int record_failure(omep_runtime *runtime, int status, text message) {
  call *c = (call *)runtime;
  int code = status == OMEP_INVALID_ARGUMENT ? ORT_INVALID_ARGUMENT : ORT_FAIL;
  if (!c->error) c->error = ort.CreateStatus(code, message);
  return status;
}

static bool failed(call *c, ort_status status) {
  if (!status) return false;
  if (c->error) ort.ReleaseStatus(status);
  else c->error = status;
  return true;
}

static bool terminated(call *c) {
  if (!c->terminate || !*c->terminate) return false;
  record_failure(&c->runtime, OMEP_TERMINATED, "Exiting due to terminate flag being set to true.");
  return true;
}

static void *checked_memory(call *c, void *memory, size_t bytes) {
  if (memory) return memory;
  char message[96];
  snprintf(message, sizeof message, "Failed to allocate memory for a buffer of %zu bytes", bytes);
  record_failure(&c->runtime, OMEP_NO_MEMORY, message);
  return NULL;
}

static void *allocate_aligned(call *c, size_t bytes, size_t alignment) {
  session_services *session = c->region->session;
  if (session->guard)
    return checked_memory(c, guarded_allocate(&c->guarded, session->guard, bytes, alignment),
                          bytes);
  if (!c->arena) c->arena = pool_borrow(&session->arenas);
  return checked_memory(c, c->arena ? arena_allocate(c->arena, bytes) : NULL, bytes);
}

static void *allocate_scratch(omep_runtime *runtime, size_t bytes) {
  call *c = (call *)runtime;
  if (c->weights.count) before_taking(&c->weights, bytes);
  return terminated(c) ? NULL : allocate_aligned(c, bytes, LINE);
}

static void report_overrun(call *c) {
  record_failure(&c->runtime, OMEP_FAIL, "A region wrote outside a buffer, or freed one twice");
}

static void release_scratch(omep_runtime *runtime, void *scratch) {
  call *c = (call *)runtime;
  if (c->arena) arena_release(c->arena, scratch);
  else if (scratch && !guarded_release(&c->guarded, scratch)) report_overrun(c);
}

static void *keep_memory(omep_runtime *runtime, size_t bytes) {
  call *c = (call *)runtime;
  region *r = c->region;
  guard_side guard = r->session->guard;
  if (c->context) {
    record_failure(runtime, OMEP_FAIL, "A region may keep memory only while it prepares");
    return NULL;
  }
  before_taking(&c->weights, bytes);
  void *memory = guard ? guarded_allocate(&r->guarded_kept, guard, bytes, LINE)
                       : kept_allocate(&r->kept, bytes);
  return checked_memory(c, memory, bytes);
}

static const void *hold_weight(omep_runtime *runtime, const void *weight, size_t bytes) {
  if (hold_in_place(&((call *)runtime)->weights, weight, bytes)) return weight;
  void *copy = keep_memory(runtime, bytes);
  return copy && bytes ? memcpy(copy, weight, bytes) : copy;
}

/* SIZE_MAX, which no allocation grants, for a shape that is negative or overflows. */
static size_t tensor_bytes(const int64_t *shape, int64_t rank, size_t element_bytes) {
  size_t bytes = element_bytes;
  bool empty = false, overflow = false;
  for (int64_t axis = 0; axis < rank; axis++) {
    if (shape[axis] < 0) return SIZE_MAX;
    empty |= shape[axis] == 0;
    overflow |= __builtin_mul_overflow(bytes, (size_t)shape[axis], &bytes);
  }
  return empty ? 0 : overflow ? SIZE_MAX : bytes;
}

#define NO_INPUT (-1)

/* IO binding lets the caller give one buffer as an input and as an output. */
static bool overlaps_an_input(const call *c, const void *data, size_t bytes, int64_t except) {
  for (size_t i = 0; i < c->region->input_count; i++) {
    size_t start = (size_t)c->buffers[i].start, end = start + c->buffers[i].bytes;
    if ((int64_t)i != except && (size_t)data < end && start < (size_t)data + bytes) return true;
  }
  return false;
}

/* Whether an output is that input exactly, so that a write to it changes no other input. */
static bool is_input(const call *c, int64_t input, const omep_tensor *output, size_t bytes) {
  if ((size_t)input >= c->region->input_count) return false;
  const omep_tensor *given = &c->inputs[input];
  if (c->buffers[input].start != output->data || c->buffers[input].bytes != bytes ||
      given->rank != output->rank)
    return false;
  for (int64_t axis = 0; axis < given->rank; axis++)
    if (given->shape[axis] != output->shape[axis]) return false;
  return !overlaps_an_input(c, output->data, bytes, input);
}

static void *capture_output(call *c, int64_t index, const int64_t *shape, int64_t rank,
                            size_t bytes) {
  int64_t *sizes = allocate_aligned(c, rank * sizeof(int64_t), LINE);
  void *data = sizes ? allocate_aligned(c, bytes, LINE) : NULL;
  if (data && rank) memcpy(sizes, shape, rank * sizeof(int64_t));
  if (data) c->captured[index] = (omep_tensor){data, sizes, rank};
  return data;
}

static void *make_output_in_place(omep_runtime *runtime, int64_t index, const int64_t *shape,
                                  int64_t rank, int64_t input) {
  call *c = (call *)runtime;
  if (!c->context || (size_t)index >= c->region->output_count || c->outputs[index].made) {
    record_failure(runtime, OMEP_FAIL, "A region made an output twice, or one that it lacks");
    return NULL;
  }
  port out = c->region->outputs[index];
  size_t bytes = tensor_bytes(shape, rank, out.element_bytes);
  if (bytes > LARGEST_REQUEST) return checked_memory(c, NULL, bytes);
  if (c->captured) return capture_output(c, index, shape, rank, bytes);
  c->outputs[index].made = true;
  if (out.position < 0) return allocate_aligned(c, bytes, out.element_bytes);

  ort_object value = NULL;
  void *data = NULL;
  if (failed(c, ort.KernelContext_GetOutput(c->context, out.position, shape, rank, &value)) ||
      !checked_memory(c, value, bytes) || failed(c, ort.GetTensorMutableData(value, &data)))
    return NULL;
  bool in_place = bytes && is_input(c, input, &(omep_tensor){data, shape, rank}, bytes);
  bool direct = in_place || (bytes && !overlaps_an_input(c, data, bytes, NO_INPUT));
  if (direct && !c->region->session->guard) return data;
  void *staged =
      in_place ? (void *)c->inputs[input].data : allocate_aligned(c, bytes, out.element_bytes);
  c->outputs[index] = (output_state){true, staged, data, bytes};
  return staged;
}

static void *make_output(omep_runtime *runtime, int64_t index, const int64_t *shape, int64_t rank) {
  return make_output_in_place(runtime, index, shape, rank, NO_INPUT);
}

typedef struct {
  void (*task)(void *, size_t);
  void *argument;
  size_t count;
  _Atomic size_t next;
} task_queue;

static void drain_tasks(void *argument) {
  task_queue *queue = argument;
  for (size_t i; (i = queue->next++) < queue->count;) queue->task(queue->argument, i);
}

static void parallel_for(omep_runtime *runtime, void (*task)(void *, size_t), void *argument,
                         size_t count) {
  call *c = (call *)runtime;
  openmp borrowed = c->region->session->openmp;
  if (count <= 1 || !c->context)
    for (size_t i = 0; i < count; i++) task(argument, i);
  else if (borrowed.parallel)
    borrowed.parallel(drain_tasks, &(task_queue){task, argument, count}, 0, 0);
  else failed(c, ort.KernelContext_ParallelFor(c->context, task, count, 0, argument));
}

static call begin_call(region *r, ort_object context) {
  const session_services *session = r->session;
  int64_t threads = session->openmp.parallel ? session->openmp.max_threads() : session->threads;
  omep_runtime runtime = {
      .output = make_output,
      .allocate = allocate_scratch,
      .release = release_scratch,
      .keep = keep_memory,
      .parallel_for = parallel_for,
      .fail = record_failure,
      .threads = threads,
      .saturates_bytes = session->saturates_bytes,
      .output_in_place = make_output_in_place,
      .hold = hold_weight,
  };
  return (call){runtime, r, context, context ? system_thread_value() : NULL};
}

static ort_status end_call(call *c, int status) {
  if (status != OMEP_OK) record_failure(&c->runtime, status, "A region failed and gave no cause");
  if (c->arena) pool_return(&c->region->session->arenas, c->arena);
  if (!guarded_release_all(&c->guarded)) report_overrun(c);
  return c->error;
}

/* Under guard pages, a region reads copies of its inputs and weights. */
static bool guard_tensor(call *c, omep_tensor *tensor, size_t element_bytes) {
  size_t bytes = tensor_bytes(tensor->shape, tensor->rank, element_bytes);
  void *copy = allocate_aligned(c, bytes, element_bytes);
  if (copy && bytes) tensor->data = memcpy(copy, tensor->data, bytes);
  return copy;
}
