/* Memory straight from the system. */

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define LINE ((size_t)64)
/* No request above this can succeed, and no sum of a few below it overflows. */
#define LARGEST_REQUEST ((size_t)1 << 56)

static size_t round_up(size_t size, size_t step) { return (size + step - 1) & ~(step - 1); }
static size_t larger(size_t a, size_t b) { return a > b ? a : b; }
static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Kernels prefetch the memory after an operand, which most often holds the next one. They reach a
 * little further than the operand is long, and at most this far. */
#define PREFETCH_REACH (512 * KIB)

static size_t reach_after(size_t bytes) { return smaller(2 * bytes, PREFETCH_REACH); }

/* Reads each page, which gives an unused one the system's shared page of zeros. A prefetch of an
 * address with no page walks the page tables every time, and can make a layer six times slower. */
static void page_in(const char *base, size_t start, size_t end) {
  const size_t page = system_page_size();
  for (size_t at = round_up(start, page); at < end; at += page) (void)*(volatile char *)(base + at);
}

/* Maps the wished size, or failing that the needed one, and says which. */
static char *reserve_huge_pages(size_t needed, size_t wished, size_t *size) {
  char *pages = system_map_huge_pages(*size = round_up(larger(needed, wished), HUGE_PAGE));
  return pages ? pages : system_map_huge_pages(*size = round_up(needed, HUGE_PAGE));
}
