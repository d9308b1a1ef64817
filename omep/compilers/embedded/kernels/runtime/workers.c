#include "runtime/workers.h"

#define LINE_FLOATS 16

typedef struct {
  omep_unit_with_scratch *work;
  const void *context;
  int64_t units, workers;
  /* Each worker has a line that counts through its share of the units, and then its scratch. */
  float *memory;
  int64_t floats;
} crew;

INLINE int64_t *next_unit(const crew *job, int64_t worker) {
  return (int64_t *)(job->memory + worker * job->floats);
}

INLINE int64_t first_unit(const crew *job, int64_t worker) {
  return job->units * worker / job->workers;
}

/* A worker does its own share and then helps with the others', and so never waits for another. */
static void run_worker(const void *context, int64_t worker) {
  const crew *job = context;
  float *scratch = job->memory + worker * job->floats + LINE_FLOATS;
  for (int64_t i = 0; i < job->workers; i++) {
    const int64_t owner = (worker + i) % job->workers, end = first_unit(job, owner + 1);
    for (int64_t unit;
         (unit = __atomic_fetch_add(next_unit(job, owner), 1, __ATOMIC_RELAXED)) < end;) {
      job->work(job->context, unit, scratch);
    }
  }
}

int omep_parallel_with_scratch(omep_runtime *rt, omep_unit_with_scratch *work, const void *context,
                               int64_t units, int64_t cycles, int64_t floats) {
  const int64_t workers = min_size(omep_useful_threads(rt, (double)units * cycles), units);
  crew job = {work, context, units, workers,
              .floats = round_up(floats + 1, LINE_FLOATS) + LINE_FLOATS};
  job.memory = omep_scratch(rt, sizeof(float), 2, (int64_t[]){workers, job.floats});
  if (!job.memory) return OMEP_NO_MEMORY;
  for (int64_t worker = 0; worker < workers; worker++) {
    __builtin_memset(next_unit(&job, worker), 0, 2 * LINE_FLOATS * sizeof(float));
    *next_unit(&job, worker) = first_unit(&job, worker);
  }
  omep_parallel(rt, run_worker, &job, workers, units * cycles / max_size(workers, 1));
  rt->release(rt, job.memory);
  return OMEP_OK;
}
