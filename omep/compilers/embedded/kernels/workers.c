#include "workers.h"

typedef struct {
  omep_unit_with_scratch *work;
  const void *context;
  int64_t units, floats;
  float *scratch;
  int64_t *next_unit;
} crew;

/* A worker takes units until none is left, and so never waits for another. */
static void run_worker(const void *context, int64_t worker) {
  const crew *job = context;
  for (int64_t unit; (unit = __atomic_fetch_add(job->next_unit, 1, __ATOMIC_RELAXED)) < job->units;) {
    job->work(job->context, unit, job->scratch + worker * job->floats);
  }
}

int omep_parallel_with_scratch(omep_runtime *rt, omep_unit_with_scratch *work, const void *context,
                               int64_t units, int64_t cycles, int64_t floats) {
  const int64_t workers = min_size(omep_useful_threads(rt, (double)units * cycles), units);
  int64_t next_unit = 0;
  crew job = {work, context, units, round_up(floats, 16), .next_unit = &next_unit};
  job.scratch = omep_scratch(rt, sizeof(float), 2, (int64_t[]){workers, job.floats});
  if (!job.scratch) return OMEP_NO_MEMORY;
  omep_parallel(rt, run_worker, &job, workers, units * cycles / max_size(workers, 1));
  rt->release(rt, job.scratch);
  return OMEP_OK;
}
