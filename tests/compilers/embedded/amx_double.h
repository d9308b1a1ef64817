/* A test double of simd/amx_instructions.h, for bf16 on one thread, so that any CPU can test the
 * code around the matrix unit. */
#include "simd/dots.h"

static vi32 registers[8][SIDE];
#define ask_for_amx() true
#define SAVE_LAYOUT(layout) (void)(layout)
#define SET_LAYOUT(layout) (void)(layout)
#define EACH_ROW for (int i = 0; i < SIDE; i++)
#define CLEAR_TILE(t) EACH_ROW registers[t][i] = 0
#define LOAD_TILE(t, from, row) EACH_ROW registers[t][i] = (vi32)load_f32(from + i * (row), LANES)
#define STORE_TILE(t, to, row) EACH_ROW store_f32(to + i * (row), LANES, (vf32)registers[t][i])
#define MULTIPLY_TILES(is_bf16, c, a, b)                           \
  EACH_ROW ROLLED for (int j = 0; j < SIDE; j++) registers[c][i] = \
      (vi32)dot_bf16((vf32)registers[c][i], registers[a][i][j], registers[b][j])
