/* Each of the unit's eight registers is used as SIDE rows of SIDE words. */
#ifndef OMEP_AMX_INSTRUCTIONS_H
#define OMEP_AMX_INSTRUCTIONS_H

#include "simd/dots.h"

#define SIDE 16

typedef struct {
  uint8_t palette, reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} amx_layout;

#if OMEP_AMX == 1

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
#define MOVE_TILE(text, at, row) __asm__ volatile(text : : "r"(at), "r"((int64_t)(row) * 4) : "memory")
#define LOAD_TILE(t, from, row) MOVE_TILE("tileloadd (%0,%1,1), %%tmm" #t, from, row)
#define STORE_TILE(t, to, row) MOVE_TILE("tilestored %%tmm" #t ", (%0,%1,1)", to, row)
#define MULTIPLY_TILES(is_bf16, c, a, b)                                                          \
  do {                                                                                            \
    if (is_bf16) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :);            \
    else __asm__ volatile("tdpbusd %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :);                      \
  } while (0)

#else

/* A test double, for bf16 on one thread, so that any CPU can test the code around the unit. */
static vi32 registers[8][SIDE];
#define ask_for_amx() true
#define SAVE_LAYOUT(layout) (void)(layout)
#define SET_LAYOUT(layout) (void)(layout)
#define EACH_ROW for (int i = 0; i < SIDE; i++)
#define CLEAR_TILE(t) EACH_ROW registers[t][i] = 0
#define LOAD_TILE(t, from, row) EACH_ROW registers[t][i] = (vi32)load_f32(from + i * (row), LANES)
#define STORE_TILE(t, to, row) EACH_ROW store_f32(to + i * (row), LANES, (vf32)registers[t][i])
#define MULTIPLY_TILES(is_bf16, c, a, b)                                                          \
  EACH_ROW ROLLED for (int j = 0; j < SIDE; j++)                                                  \
    registers[c][i] = (vi32)dot_bf16((vf32)registers[c][i], registers[a][i][j], registers[b][j])

#endif
#endif
