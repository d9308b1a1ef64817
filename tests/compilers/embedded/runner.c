/* Runs one compiled region with no ONNX Runtime, so that an emulator can run another CPU's code.
 * It reads the outputs' element sizes, the weights, and then one set of inputs after another.
 * Every block ends at a page that cannot be touched. Usage: runner LIBRARY [saturate] */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "region_abi.h"

#define PAGE 65536
#define MOST 4096

static int64_t element_bytes[MOST], output_bytes[MOST];
static omep_tensor outputs[MOST];
static struct {
  void *start;
  size_t bytes;
} mappings[16 * MOST];
static size_t mapped;

static void *guarded(size_t bytes, size_t step) {
  const size_t open = (bytes + PAGE - 1) / PAGE * PAGE, used = (bytes + step - 1) / step * step;
  char *start = mmap(0, open + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + open, PAGE, PROT_NONE)) abort();
  mappings[mapped].start = start, mappings[mapped++].bytes = open + PAGE;
  return memset(start + open - used, 0xFF, used);
}

static void *take(void *to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) exit(0);
  return to;
}

static int64_t take_number(void) { return *(int64_t *)take(&(int64_t){0}, 8); }

static void take_tensors(omep_tensor *tensors) {
  for (int64_t count = take_number(); count--; tensors++) {
    tensors->rank = take_number();
    tensors->shape = take(guarded(8 * tensors->rank, 8), 8 * tensors->rank);
    const int64_t bytes = take_number();
    tensors->data = take(guarded(bytes, 1), bytes);
  }
}

static void *output(omep_runtime *rt, int64_t index, const int64_t *shape, int64_t rank) {
  output_bytes[index] = element_bytes[index];
  for (int64_t axis = 0; axis < rank; axis++) output_bytes[index] *= shape[axis];
  void *data = guarded(output_bytes[index], 1);
  outputs[index] = (omep_tensor){data, memcpy(guarded(8 * rank, 8), shape, 8 * rank), rank};
  return data;
}

static void *output_in_place(omep_runtime *rt, int64_t index, const int64_t *shape, int64_t rank,
                             int64_t input) {
  return output(rt, index, shape, rank);
}

static void *allocate(omep_runtime *rt, size_t bytes) { return guarded(bytes, 64); }
static const void *hold(omep_runtime *rt, const void *weight, size_t bytes) { return weight; }
static void release(omep_runtime *rt, void *scratch) {}
static int fail(omep_runtime *rt, int status, const char *message) {
  return fputs(message, stderr), status;
}

static void in_turn(omep_runtime *rt, void (*task)(void *, size_t), void *argument, size_t count) {
  while (count--) task(argument, count);
}

int main(int count, char **arguments) {
  void *library = dlopen(arguments[1], RTLD_NOW), *state;
  if (!library) return fputs(dlerror(), stderr), 1;
  __typeof__(omep_region_prepare) *prepare = dlsym(library, "omep_region_prepare");
  __typeof__(omep_region_run) *run = dlsym(library, "omep_region_run");
  omep_runtime rt = {output,
                     allocate,
                     release,
                     allocate,
                     in_turn,
                     fail,
                     .threads = 3,
                     .saturates_bytes = count > 2 && !strcmp(arguments[2], "saturate"),
                     .output_in_place = output_in_place,
                     .hold = hold};
  static omep_tensor tensors[MOST];
  const int64_t output_count = take_number();
  take(element_bytes, 8 * output_count);
  take_tensors(tensors);
  if (prepare(&rt, tensors, &state)) return 1;
  for (const size_t kept = mapped;; fflush(stdout)) {
    take_tensors(tensors);
    if (run(&rt, state, tensors)) return 1;
    for (int64_t i = 0; i < output_count; i++) {
      fwrite(&outputs[i].rank, 8, 1, stdout);
      fwrite(outputs[i].shape, 8, outputs[i].rank, stdout);
      fwrite(outputs[i].data, 1, output_bytes[i], stdout);
    }
    while (mapped > kept) mapped--, munmap(mappings[mapped].start, mappings[mapped].bytes);
  }
}
