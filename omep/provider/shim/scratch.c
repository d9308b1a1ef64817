/* Scratch memory. A call borrows an arena from its session's pool. An arena gives out the lowest
 * gap that fits, so that a run reuses what it has just freed and the next run faults no page. */

#define FIRST_SEGMENT MIB /* of small pages, so that a small model stays small */
#define LATER_SEGMENT (64 * MIB)
#define MOST_SEGMENTS 40
#define MOST_IDLE_ARENAS 256
/* Memory that this many runs in a row did not need goes back to the system. */
#define REVIEW_RUNS 64
#define TOLERATED_EXCESS (8 * MIB)

typedef struct {
  size_t start, end;
} span;

typedef struct {
  char *base;
  size_t size;
  size_t touched, recent_peak; /* the highest end ever, and since the last review */
  size_t reached;              /* how far there are pages for prefetches */
  span *live;                  /* sorted */
  size_t live_count, live_room;
} segment;

typedef struct {
  size_t segment_count;
  uint64_t last_run, last_review;
  segment segments[MOST_SEGMENTS];
} arena;

/* It has no lock, so a fork in the middle of another thread's run leaves none held. */
typedef struct {
  _Atomic uint64_t runs;
  arena *_Atomic idle[MOST_IDLE_ARENAS];
} arena_pool;

static void *segment_allocate(segment *s, size_t bytes) {
  if (bytes > s->size) return NULL;
  size_t at = 0, start = 0;
  for (; at < s->live_count && s->live[at].start - start < bytes; at++) start = s->live[at].end;
  if (s->size - start < bytes) return NULL;
  if (s->live_count == s->live_room) {
    span *grown = realloc(s->live, (2 * s->live_room + 32) * sizeof(span));
    if (!grown) return NULL;
    s->live = grown;
    s->live_room = 2 * s->live_room + 32;
  }
  for (size_t i = s->live_count++; i > at; i--) s->live[i] = s->live[i - 1];
  s->live[at] = (span){start, start + bytes};
  s->recent_peak = larger(s->recent_peak, start + bytes);
  const size_t reach = smaller(start + bytes + reach_after(bytes), s->size);
  if (reach > s->reached) {
    page_in(s->base, larger(s->reached, start + bytes), reach);
    s->reached = reach;
  }
  return s->base + start;
}

static void *arena_allocate(arena *a, size_t bytes) {
  if (bytes > LARGEST_REQUEST) return NULL;
  bytes = round_up(larger(bytes, 1), LINE);
  size_t total = 0;
  for (size_t i = 0; i < a->segment_count; i++) {
    void *memory = segment_allocate(&a->segments[i], bytes);
    if (memory) return memory;
    total += a->segments[i].size;
  }
  if (a->segment_count == MOST_SEGMENTS) return NULL;
  segment s = {0};
  if (total == 0 && bytes <= FIRST_SEGMENT) s.base = system_map_pages(s.size = FIRST_SEGMENT);
  else /* room to spare, for inputs that grow a little with each run */
    s.base = reserve_huge_pages(bytes, larger(larger(2 * bytes, total), LATER_SEGMENT), &s.size);
  if (!s.base) return NULL;
  a->segments[a->segment_count] = s;
  return segment_allocate(&a->segments[a->segment_count++], bytes);
}

static void arena_release(arena *a, void *memory) {
  for (segment *s = a->segments; s < a->segments + a->segment_count; s++) {
    size_t start = (size_t)memory - (size_t)s->base;
    if (start >= s->size) continue;
    size_t at = s->live_count;
    while (at > 0 && s->live[at - 1].start != start) at--;
    if (at == 0) return;
    for (; at < s->live_count; at++) s->live[at - 1] = s->live[at];
    s->live_count--;
    return;
  }
}

static void arena_destroy(arena *a) {
  for (segment *s = a->segments; s < a->segments + a->segment_count; s++) {
    system_unmap_pages(s->base, s->size);
    free(s->live);
  }
  free(a);
}

static void arena_shrink(arena *a) {
  for (segment *s = a->segments; s < a->segments + a->segment_count; s++) {
    size_t needed = round_up(s->recent_peak, HUGE_PAGE);
    s->touched = larger(s->touched, needed);
    if (s->touched > 2 * needed + TOLERATED_EXCESS) {
      system_discard_pages(s->base + needed, s->touched - needed);
      s->touched = s->reached = needed;
    }
    s->recent_peak = 0;
  }
}

static arena *take_idle(arena *_Atomic *slot) {
  return atomic_load_explicit(slot, memory_order_relaxed) ? atomic_exchange(slot, NULL) : NULL;
}

static void put_idle(arena_pool *pool, arena *a) {
  for (size_t i = 0; i < MOST_IDLE_ARENAS; i++) {
    arena *empty = NULL;
    if (atomic_compare_exchange_strong(&pool->idle[i], &empty, a)) return;
  }
  arena_destroy(a);
}

/* Frees the idle arenas that no run since `run` has used. */
static void pool_drop_unused(arena_pool *pool, uint64_t run) {
  for (size_t i = 0; i < MOST_IDLE_ARENAS; i++) {
    arena *a = take_idle(&pool->idle[i]);
    if (a && a->last_run < run) arena_destroy(a);
    else if (a) put_idle(pool, a);
  }
}

static arena *pool_borrow(arena_pool *pool) {
  for (size_t i = 0; i < MOST_IDLE_ARENAS; i++) {
    arena *a = take_idle(&pool->idle[i]);
    if (a) return a;
  }
  arena *a = calloc(1, sizeof(arena));
  if (a) a->last_review = pool->runs;
  return a;
}

static void pool_return(arena_pool *pool, arena *a) {
  for (size_t i = 0; i < a->segment_count; i++) a->segments[i].live_count = 0;
  a->last_run = atomic_load_explicit(&pool->runs, memory_order_relaxed);
  if (a->last_run - a->last_review >= REVIEW_RUNS) {
    arena_shrink(a);
    pool_drop_unused(pool, a->last_review);
    a->last_review = a->last_run;
  }
  put_idle(pool, a);
}
