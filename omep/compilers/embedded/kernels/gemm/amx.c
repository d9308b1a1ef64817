#include "gemm/amx.h"

#if OMEP_AMX

/* Each of the unit's eight registers is used as SIDE rows of SIDE words. */
#define SIDE 16

typedef struct {
  uint8_t palette, reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} amx_layout;

/* A build may name another header with the same macros, as the tests do. */
#ifndef OMEP_AMX_INSTRUCTIONS
#define OMEP_AMX_INSTRUCTIONS "simd/amx_instructions.h"
#endif
#include OMEP_AMX_INSTRUCTIONS

_Static_assert(LANES == SIDE, "a tile is one vector wide");

#define BLOCK_ROWS 256
/* The results that wait for one epilogue: whole panels, and whole pairs of tiles. */
#define CHUNK_ROWS (2 * SIDE)
#define CHUNK_COLUMNS (2 * PANEL)

typedef struct {
  omep_gemm_plan blocks;
  bool is_bf16;
} amx_plan;

/* Of B's packed words: where a column starts. */
INLINE const float *column_at(const omep_operands *s, int64_t column) {
  return s->b + column / PANEL * s->b_panel + column % PANEL * WORD;
}

/* Up to two by two tiles of C, in registers 0 to 3. The bools are constants in each copy. */
INLINE void multiply_square(const omep_operands *s, int64_t column, bool is_tall, bool is_wide,
                            bool is_bf16) {
  const int64_t a_row = s->lda / WORD, c_row = s->ldc / WORD, depth = s->k & -SIDE;
  const float *upper = s->a, *lower = upper + SIDE * a_row;
  const float *left = column_at(s, column), *right = column_at(s, column + SIDE);
  CLEAR_TILE(0);
  CLEAR_TILE(1);
  CLEAR_TILE(2);
  CLEAR_TILE(3);
  ROLLED for (int64_t k = 0; k < depth; k += SIDE) {
    LOAD_TILE(4, upper + k, a_row);
    LOAD_TILE(6, left + k * PANEL, PANEL);
    MULTIPLY_TILES(is_bf16, 0, 4, 6);
    if (is_wide) {
      LOAD_TILE(7, right + k * PANEL, PANEL);
      MULTIPLY_TILES(is_bf16, 1, 4, 7);
    }
    if (!is_tall) continue;
    LOAD_TILE(5, lower + k, a_row);
    MULTIPLY_TILES(is_bf16, 2, 5, 6);
    if (is_wide) MULTIPLY_TILES(is_bf16, 3, 5, 7);
  }
  float *c = s->c + column * WORD;
  STORE_TILE(0, c, c_row);
  if (is_wide) STORE_TILE(1, c + SIDE, c_row);
  if (is_tall) STORE_TILE(2, c + SIDE * c_row, c_row);
  if (is_tall && is_wide) STORE_TILE(3, c + SIDE * c_row + SIDE, c_row);
}

/* With vectors: the rectangle of C from this corner on, over the steps from `k` on. */
static void multiply_rest(const amx_plan *plan, omep_operands s, int64_t row, int64_t rows,
                          int64_t column, int64_t columns, int64_t k) {
  if (row == rows || column == columns || k == s.k) return;
  s.a += row * s.lda + k * WORD, s.b = column_at(&s, column) + k * PANEL;
  s.c += row * s.ldc + column * WORD;
  s.k -= k, s.accumulate = k > 0, s.prefetch = s.b;
  const omep_gemm_block part = {.rows = rows - row, .columns = columns - column, .c = s.c};
  omep_gemm_rows(plan->blocks.format, s, &part, 0, 0);
}

static void multiply_chunk(const amx_plan *plan, const omep_operands *s, int64_t rows,
                           int64_t columns) {
  const int64_t tile_rows = rows & -SIDE, tile_columns = columns & -SIDE;
  for (int64_t column = 0; tile_rows && column < tile_columns; column += 2 * SIDE) {
    const bool is_tall = tile_rows > SIDE, is_wide = column + SIDE < tile_columns;
    if (is_tall && is_wide && plan->is_bf16) multiply_square(s, column, true, true, true);
    else if (is_tall && is_wide) multiply_square(s, column, true, true, false);
    else multiply_square(s, column, is_tall, is_wide, plan->is_bf16);
  }
  multiply_rest(plan, *s, 0, tile_rows, 0, tile_columns, s->k & -SIDE);
  multiply_rest(plan, *s, 0, tile_rows, tile_columns, columns, 0);
  multiply_rest(plan, *s, tile_rows, rows, 0, columns, 0);
}

static void multiply_block(const void *context, int64_t unit) {
  const amx_plan *plan = context;
  const omep_gemm_args *g = plan->blocks.gemm;
  const omep_gemm_block block = omep_gemm_block_at(&plan->blocks, unit);
  static const amx_layout squares = {1, .row_bytes = {[0 ... 7] = 4 * SIDE}, {[0 ... 7] = SIDE}};
  /* ORT uses the unit on the same threads, and may count on the layout that it left. */
  amx_layout before;
  SAVE_LAYOUT(before);
  SET_LAYOUT(squares);
  float results[CHUNK_ROWS * CHUNK_COLUMNS] ALIGNED;
  for (int64_t row = 0; row < block.rows; row += CHUNK_ROWS) {
    for (int64_t column = 0; column < block.columns; column += CHUNK_COLUMNS) {
      const int64_t rows = min_size(CHUNK_ROWS, block.rows - row);
      const int64_t columns = min_size(CHUNK_COLUMNS, block.columns - column);
      const omep_operands chunk = {
          .a = block.a + row * g->lda,
          .lda = g->lda,
          .k = g->k,
          .b = block.b + column * g->k * WORD,
          .b_panel = g->k * PANEL * WORD,
          .c = block.c ? block.c + row * g->ldc + column * WORD : results,
          .ldc = block.c ? g->ldc : CHUNK_COLUMNS * WORD,
      };
      multiply_chunk(plan, &chunk, rows, columns);
      omep_finish(&g->epilogue, chunk.c, chunk.ldc / WORD, block.row + row, rows,
                  block.column + column, columns);
    }
  }
  SET_LAYOUT(before);
}

static bool may_use_amx(void) {
  enum { UNKNOWN, ALLOWED, REFUSED };
  static int known;
  int answer = __atomic_load_n(&known, __ATOMIC_ACQUIRE);
  if (answer == UNKNOWN) {
    answer = ask_for_amx() ? ALLOWED : REFUSED;
    __atomic_store_n(&known, answer, __ATOMIC_RELEASE);
  }
  return answer == ALLOWED;
}

#endif

int omep_amx_gemm(omep_runtime *rt, const omep_gemm_args *g, omep_microkernel *microkernel,
                  bool is_bf16) {
#if OMEP_AMX
  if (g->batches > 0 && min_size(min_size(g->m, g->n), g->k) >= SIDE && may_use_amx()) {
    amx_plan plan = {{g, WORD_FORMAT(microkernel), BLOCK_ROWS, GEMM_BLOCK_BYTES / WORD / g->k},
                     is_bf16};
    const omep_work work = omep_gemm_divide(rt, &plan.blocks, CHUNK_ROWS, CHUNK_COLUMNS);
    omep_parallel(rt, multiply_block, &plan, work.units, work.cycles / 4 + 1);
    return OMEP_OK;
  }
#endif
  return omep_gemm_packed(rt, g, WORD_FORMAT(microkernel));
}
