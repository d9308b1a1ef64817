#include "runtime/common.h"

#include "platform/freestanding.c"

int snprintf(char *to, size_t size, const char *format, ...);

/* Waking another thread, and moving data to its cache, costs about this much. */
#define HAND_OFF_CYCLES 20000
/* Enough tasks that a thread which falls behind does not hold the others up. */
#define TASKS_PER_THREAD 32
#define LOOP_BLOCK_CYCLES 8000
#define WIDE_BLOCK 1024

typedef struct {
  void (*work)(const void *context, int64_t unit);
  const void *context;
  int64_t units, tasks;
} parallel_job;

static void run_task(void *argument, size_t task) {
  const parallel_job *job = argument;
  const int64_t end = job->units * (int64_t)(task + 1) / job->tasks;
  for (int64_t unit = job->units * (int64_t)task / job->tasks; unit < end; unit++) {
    job->work(job->context, unit);
  }
}

int64_t omep_useful_threads(const omep_runtime *rt, double cycles) {
  const double threads = cycles / HAND_OFF_CYCLES;
  return threads >= rt->threads ? rt->threads : max_size((int64_t)threads, 1);
}

void omep_parallel(omep_runtime *rt, void (*work)(const void *context, int64_t unit),
                   const void *context, int64_t units, int64_t cycles) {
  const double worthwhile = (double)units * cycles / (HAND_OFF_CYCLES / 2);
  parallel_job job = {work, context, units, min_size(units, TASKS_PER_THREAD * rt->threads)};
  if (worthwhile < job.tasks) job.tasks = (int64_t)worthwhile;
  if (units > 1 && worthwhile >= 4) {
    rt->parallel_for(rt, run_task, &job, job.tasks);
  } else {
    for (int64_t unit = 0; unit < units; unit++) work(context, unit);
  }
}

typedef struct {
  omep_loop loop;
  int64_t rows, columns, block_rows, block_columns, column_blocks;
} loop_job;

static void run_loop_block(const void *context, int64_t unit) {
  const loop_job *job = context;
  const int64_t row = unit / job->column_blocks * job->block_rows;
  const int64_t column = unit % job->column_blocks * job->block_columns;
  job->loop.run(job->loop.args, 0, 0, row, min_size(row + job->block_rows, job->rows), column,
                min_size(column + job->block_columns, job->columns));
}

void omep_run_loop(omep_runtime *rt, omep_loop loop, int64_t rows, int64_t columns, int64_t cycles,
                   bool may_cut_rows) {
  if (rows <= 0 || columns <= 0) return;
  const int64_t row_cycles = ceil_div(columns, LANES) * cycles + 4;
  if ((double)rows * row_cycles < 2 * HAND_OFF_CYCLES) {
    return loop.run(loop.args, 0, 0, 0, rows, 0, columns);
  }
  loop_job job = {loop, rows, columns, ceil_div(LOOP_BLOCK_CYCLES, row_cycles), columns, 1};
  if (may_cut_rows) {
    /* A reduction down narrow blocks would use little of each stretch of memory that it fetches. */
    const int64_t share = ceil_div(columns, ceil_div(rt->threads, rows));
    const int64_t least = round_up(min_size(share, WIDE_BLOCK), LANES);
    job.block_columns =
        even_part(columns, max_size(LOOP_BLOCK_CYCLES / cycles * LANES, least), LANES);
    job.column_blocks = ceil_div(columns, job.block_columns);
  }
  omep_parallel(rt, run_loop_block, &job, ceil_div(rows, job.block_rows) * job.column_blocks,
                job.block_rows * row_cycles / job.column_blocks);
}

static void *reserve(omep_runtime *rt, void *(*allocate)(omep_runtime *, size_t), int64_t bytes,
                     int64_t rank, const int64_t *sizes) {
  if (!omep_fits(rank, sizes)) {
    rt->fail(rt, OMEP_NO_MEMORY, "a tensor is too large to allocate");
    return 0;
  }
  ROLLED for (int64_t axis = 0; axis < rank; axis++) bytes *= sizes[axis];
  return allocate(rt, bytes);
}

void *omep_scratch(omep_runtime *rt, int64_t element_bytes, int64_t rank, const int64_t *sizes) {
  return reserve(rt, rt->allocate, element_bytes, rank, sizes);
}

void *omep_kept(omep_runtime *rt, int64_t element_bytes, int64_t rank, const int64_t *sizes) {
  return reserve(rt, rt->keep, element_bytes, rank, sizes);
}

int omep_fail(omep_runtime *rt, int status, const char *format, const int64_t *values) {
  char message[256];
  snprintf(message, sizeof message, format, (long long)values[0], (long long)values[1],
           (long long)values[2], (long long)values[3]);
  return rt->fail(rt, status, message);
}

int64_t omep_truncdiv(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }

int64_t omep_floordiv(int64_t a, int64_t b) {
  const int64_t quotient = omep_truncdiv(a, b);
  return quotient - (b && quotient * b != a && (a < 0) != (b < 0));
}

int64_t omep_broadcast(int64_t count, const int64_t *sizes) {
  for (int64_t i = 0; i < count; i++) {
    if (sizes[i] != 1) return sizes[i];
  }
  return 1;
}

int64_t omep_fits(int64_t count, const int64_t *sizes) {
  int64_t elements = 1;
  for (int64_t i = 0; i < count; i++) {
    if (__builtin_mul_overflow(elements, max_size(sizes[i], 1), &elements)) return 0;
  }
  return elements < (int64_t)1 << 60;
}
