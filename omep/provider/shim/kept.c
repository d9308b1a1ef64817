/* Memory that lives as long as a region: its packed weights. */

/* A region's first megabyte comes from malloc. Past that, huge pages spare the TLB. */
#define KEPT_SMALL MIB
#define KEPT_CHUNK (64 * MIB)

typedef struct kept_block {
  struct kept_block *next;
  char *base;
  size_t size, used;
  bool mapped;
} kept_block;

typedef struct {
  kept_block *blocks, *open_chunk;
  size_t total;
} kept_memory;

/* Returns the unused end of the open chunk to the system. */
static void kept_close_chunk(kept_memory *kept) {
  kept_block *chunk = kept->open_chunk;
  if (!chunk) return;
  size_t needed = round_up(chunk->used, system_page_size());
  system_shrink_pages(chunk->base, chunk->size, needed);
  chunk->size = needed;
  kept->open_chunk = NULL;
}

static void *kept_allocate(kept_memory *kept, size_t bytes) {
  if (bytes > LARGEST_REQUEST) return NULL;
  bytes = round_up(larger(bytes, 1), LINE);
  kept_block *block = kept->open_chunk;
  if (!block || block->size - block->used < bytes) {
    kept_close_chunk(kept);
    if (!(block = calloc(1, sizeof(kept_block)))) return NULL;
    block->mapped = kept->total + bytes > KEPT_SMALL;
    block->base = block->mapped ? reserve_huge_pages(bytes, KEPT_CHUNK, &block->size)
                                : system_aligned_alloc(LINE, block->size = bytes);
    if (!block->base) {
      free(block);
      return NULL;
    }
    block->next = kept->blocks;
    kept->blocks = block;
    if (block->mapped) kept->open_chunk = block;
  }
  kept->total += bytes;
  block->used += bytes;
  return block->base + block->used - bytes;
}

static void kept_free(kept_memory *kept) {
  for (kept_block *block = kept->blocks, *next; block; block = next) {
    next = block->next;
    if (block->mapped) system_unmap_pages(block->base, block->size);
    else system_aligned_free(block->base);
    free(block);
  }
}
