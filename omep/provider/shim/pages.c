/* Memory straight from the system. */

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define LINE ((size_t)64)
/* No request above this can succeed, and no sum of a few below it overflows. */
#define LARGEST_REQUEST ((size_t)1 << 56)

static size_t round_up(size_t size, size_t step) { return (size + step - 1) & ~(step - 1); }
static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

/* Maps the wished size, or failing that the needed one, and says which. */
static char *reserve_huge_pages(size_t needed, size_t wished, size_t *size) {
  char *pages = system_map_huge_pages(*size = round_up(larger(needed, wished), HUGE_PAGE));
  return pages ? pages : system_map_huge_pages(*size = round_up(needed, HUGE_PAGE));
}
