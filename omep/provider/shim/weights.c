/* Weights that are mapped from files. Their pages count as the process's memory once they are
 * read, so they are let go as packing moves on. A page that is read again simply comes back. */

/* Smaller weights are copied, to be aligned and to lie beside the packed ones. */
#define LEAST_HELD_IN_PLACE MIB
#define RELEASE_INTERVAL (4 * MIB)

typedef struct {
  char *start;
  size_t bytes;
  bool is_held; /* the region reads it when it runs, so Python must keep it mapped */
} mapped_file;

typedef struct {
  mapped_file *files;
  size_t count;
  size_t taken; /* memory asked for since the pages were last let go */
} mapped_weights;

static void release_weight_pages(mapped_weights *weights) {
  for (size_t i = 0; i < weights->count; i++)
    system_release_file_pages(weights->files[i].start, weights->files[i].bytes);
  weights->taken = 0;
}

/* Packing a weight begins with a request for memory, so the weights before it are done with. */
static void before_taking(mapped_weights *weights, size_t bytes) {
  if ((weights->taken += bytes) >= RELEASE_INTERVAL) {
    release_weight_pages(weights);
    weights->taken = bytes;
  }
}

static bool hold_in_place(mapped_weights *weights, const void *data, size_t bytes) {
  for (size_t i = 0; i < weights->count && bytes >= LEAST_HELD_IN_PLACE; i++)
    if ((size_t)data - (size_t)weights->files[i].start < weights->files[i].bytes)
      return weights->files[i].is_held = true;
  return false;
}
