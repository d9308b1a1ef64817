/* For memory-safety tests: each block lies between two pages that cannot be touched, flush
 * against one of them, and starts out as NaNs. A freed block cannot be touched either. */

typedef enum { GUARD_OFF, GUARD_END, GUARD_START } guard_side;

#define POISON 0xFF

typedef struct guarded_block {
  struct guarded_block *next;
  char *mapping, *data;
  size_t mapped, bytes;
} guarded_block;

static void *guarded_allocate(guarded_block **list, guard_side side, size_t bytes, size_t step) {
  if (bytes > LARGEST_REQUEST) return NULL;
  size_t page = system_page_size(), open = round_up(bytes, page);
  guarded_block *block = malloc(sizeof(guarded_block));
  char *mapping = block ? system_map_pages(open + 2 * page) : NULL;
  if (!mapping || !system_forbid_pages(mapping, page) ||
      !system_forbid_pages(mapping + page + open, page)) {
    if (mapping) system_unmap_pages(mapping, open + 2 * page);
    free(block);
    return NULL;
  }
  memset(mapping + page, POISON, open);
  char *data = mapping + page + (side == GUARD_END ? open - round_up(bytes, step) : 0);
  *block = (guarded_block){*list, mapping, data, open + 2 * page, bytes};
  *list = block;
  return data;
}

static bool is_poison(const char *from, const char *to) {
  while (from < to && (unsigned char)*from == POISON) from++;
  return from == to;
}

/* Alignment leaves a gap before the guard page. False if something was written around the block,
 * or if the list has no such block. */
static bool guarded_release(guarded_block **list, void *data) {
  while (*list && (*list)->data != data) list = &(*list)->next;
  guarded_block *block = *list;
  if (!block) return false;
  size_t page = system_page_size();
  bool intact = is_poison(block->mapping + page, block->data) &&
                is_poison(block->data + block->bytes, block->mapping + block->mapped - page);
  system_unmap_pages(block->mapping, block->mapped);
  *list = block->next;
  free(block);
  return intact;
}

static bool guarded_release_all(guarded_block **list) {
  bool intact = true;
  while (*list) intact &= guarded_release(list, (*list)->data);
  return intact;
}
