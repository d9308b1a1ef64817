/* The instructions of Intel's matrix unit, for gemm/amx.c. */
#ifndef OMEP_AMX_INSTRUCTIONS_H
#define OMEP_AMX_INSTRUCTIONS_H

/* Linux refuses if the CPU has no such unit, or if a signal stack is too small for its state. */
INLINE bool ask_for_amx(void) {
  enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  long result = ARCH_PRCTL;
  __asm__ volatile("syscall"
                   : "+a"(result)
                   : "D"((long)REQUEST_PERMISSION), "S"((long)TILE_DATA)
                   : "rcx", "r11", "memory");
  return result == 0;
}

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
