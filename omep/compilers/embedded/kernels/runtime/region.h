/* The frame of a generated library. */
#ifndef OMEP_REGION_H
#define OMEP_REGION_H

#include "platform/freestanding.h"
#include "runtime/common.h"
#include "simd/periodic.h"

/* The same pointer. Seeing that a Relu stores what it has loaded, the compiler would make it a
 * masked store, which is slow. */
INLINE void *hidden(void *pointer) {
  KEEP_IN_REGISTER(pointer);
  return pointer;
}

#define LOOP static __attribute__((noinline))

/* A driver only passes arguments on. Unoptimised, it compiles in time linear in its length. */
#define DRIVER_PART(name)                             \
  static __attribute__((optnone, noinline)) int name( \
      omep_runtime *rt, void **kept, const omep_tensor *inputs, int64_t *s, void **b)
#define DRIVER(name) static int name(omep_runtime *rt, void **kept, const omep_tensor *inputs)

#define TRY(call)              \
  do {                         \
    const int status = (call); \
    if (status) return status; \
  } while (0)

#define ALLOCATE(place, call) \
  if (!(place = (call))) return OMEP_NO_MEMORY

#define CHECK(condition, status, message, ...) \
  if (!(condition))                            \
  return omep_fail(rt, status, message, (int64_t[OMEP_MESSAGE_VALUES]){__VA_ARGS__})

/* The state of a region is the table of the buffers that outlast `prepare`. The first of them are
 * the first weights, held as they are; the last arguments are the sizes of those in bytes. */
#define EXPORT_REGION(kept_buffers, held_weights, ...)                                         \
  EXPORT int omep_region_abi(void) { return OMEP_ABI_VERSION; }                                \
  EXPORT int omep_region_prepare(omep_runtime *rt, const omep_tensor *weights, void **state) { \
    ALLOCATE(*state, rt->keep(rt, kept_buffers * sizeof(void *)));                             \
    static const size_t bytes[] = {__VA_ARGS__};                                               \
    const void **kept = *state;                                                                \
    for (int i = 0; i < held_weights; i++)                                                     \
      ALLOCATE(kept[i], rt->hold(rt, weights[i].data, bytes[i]));                              \
    return prepare(rt, *state, weights);                                                       \
  }                                                                                            \
  EXPORT int omep_region_run(omep_runtime *rt, const void *state, const omep_tensor *inputs) { \
    return run(rt, (void **)state, inputs);                                                    \
  }

#endif
