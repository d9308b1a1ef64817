/* Memory straight from the system. */

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define LINE ((size_t)64)
#define HUGE_PAGE (2 * MIB)
/* No request above this can succeed, and no sum of a few below it overflows. */
#define LARGEST_REQUEST ((size_t)1 << 56)

static size_t round_up(size_t size, size_t step) { return (size + step - 1) & ~(step - 1); }
static size_t larger(size_t a, size_t b) { return a > b ? a : b; }
static size_t page_size(void) { return (size_t)getpagesize(); }

static char *map_pages(size_t bytes, int protection) {
  void *pages = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

/* Pages of a file are read again on their next use. Others come back as zeros. */
static void release_pages(char *start, size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }

/* The size is a multiple of HUGE_PAGE. Pages that are never touched cost nothing. */
static char *map_huge_pages(size_t bytes) {
  char *mapping = map_pages(bytes + HUGE_PAGE, PROT_READ | PROT_WRITE);
  if (!mapping) return NULL;
  size_t before = round_up((size_t)mapping, HUGE_PAGE) - (size_t)mapping;
  if (before) munmap(mapping, before);
  munmap(mapping + before + bytes, HUGE_PAGE - before);
  madvise(mapping + before, bytes, MADV_HUGEPAGE);
  return mapping + before;
}

/* Maps the wished size, or failing that the needed one, and says which. */
static char *reserve_huge_pages(size_t needed, size_t wished, size_t *size) {
  char *pages = map_huge_pages(*size = round_up(larger(needed, wished), HUGE_PAGE));
  return pages ? pages : map_huge_pages(*size = round_up(needed, HUGE_PAGE));
}
