/* Memory that lives as long as a region: its packed weights. */

/* A region's first megabyte has ordinary pages. Past that, huge pages spare the TLB. */
#define KEPT_SMALL MIB
#define KEPT_CHUNK (64 * MIB)

typedef struct kept_chunk {
  struct kept_chunk *next;
  char *base;
  size_t size, used;
} kept_chunk;

typedef struct {
  kept_chunk *chunks, *open_chunk;
  size_t total;
} kept_memory;

/* Returns the unused end of the open chunk to the system, but for what prefetches reach. */
static void kept_close_chunk(kept_memory *kept) {
  kept_chunk *chunk = kept->open_chunk;
  if (!chunk) return;
  const size_t page = system_page_size(), end = round_up(chunk->used, page);
  const size_t needed = round_up(chunk->used + reach_after(chunk->used), page);
  system_shrink_pages(chunk->base, chunk->size, needed);
  system_discard_pages(chunk->base + end, needed - end);
  page_in(chunk->base, end, needed);
  chunk->size = needed;
  kept->open_chunk = NULL;
}

static void *kept_allocate(kept_memory *kept, size_t bytes) {
  if (bytes > LARGEST_REQUEST) return NULL;
  bytes = round_up(larger(bytes, 1), LINE);
  kept_chunk *chunk = kept->open_chunk;
  if (!chunk || chunk->size - chunk->used < bytes + PREFETCH_REACH) {
    kept_close_chunk(kept);
    if (!(chunk = calloc(1, sizeof(kept_chunk)))) return NULL;
    chunk->base = kept->total + bytes > KEPT_SMALL
                      ? reserve_huge_pages(bytes + PREFETCH_REACH, KEPT_CHUNK, &chunk->size)
                      : system_map_pages(chunk->size = KEPT_SMALL + PREFETCH_REACH);
    if (!chunk->base) {
      free(chunk);
      return NULL;
    }
    chunk->next = kept->chunks;
    kept->chunks = kept->open_chunk = chunk;
  }
  kept->total += bytes;
  chunk->used += bytes;
  return chunk->base + chunk->used - bytes;
}

static void kept_free(kept_memory *kept) {
  for (kept_chunk *chunk = kept->chunks, *next; chunk; chunk = next) {
    next = chunk->next;
    system_unmap_pages(chunk->base, chunk->size);
    free(chunk);
  }
}
