/* The instructions of Intel's matrix unit, for gemm/amx.c. */
#ifndef OMEP_AMX_INSTRUCTIONS_H
#define OMEP_AMX_INSTRUCTIONS_H

#include "platform/freestanding.h"

INLINE bool ask_for_amx(void) { return system_permits_amx(); }

#define SAVE_LAYOUT(layout) __asm__ volatile("sttilecfg %0" : "=m"(layout))
#define SET_LAYOUT(layout) __asm__ volatile("ldtilecfg %0" : : "m"(layout))
#define CLEAR_TILE(t) __asm__ volatile("tilezero %%tmm" #t : :)
#define MOVE_TILE(text, at, row) \
  __asm__ volatile(text : : "r"(at), "r"((int64_t)(row) * 4) : "memory")
#define LOAD_TILE(t, from, row) MOVE_TILE("tileloadd (%0,%1,1), %%tmm" #t, from, row)
#define STORE_TILE(t, to, row) MOVE_TILE("tilestored %%tmm" #t ", (%0,%1,1)", to, row)
#define MULTIPLY_TILES(is_bf16, c, a, b)                                               \
  do {                                                                                 \
    if (is_bf16) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :); \
    else __asm__ volatile("tdpbusd %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :);           \
  } while (0)

#endif
