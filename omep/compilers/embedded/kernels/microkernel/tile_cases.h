/* Makes the omep_microkernel multiply_rows from multiply_tiles(operands, panels, rows, vectors),
 * with a copy for each size of tile. ADD adds two vectors of results. */

static __attribute__((noinline)) void multiply(const omep_operands *operands, int64_t panels,
                                               int64_t rows, int64_t vectors) {
  WITH_TILE(rows, vectors, multiply_tiles, operands, panels)
}

static __attribute__((noinline)) void multiply_last_panel(omep_operands last, int64_t panel,
                                                          int64_t rows, int64_t columns) {
  last.b += panel * last.b_panel;
  last.c += panel * PANEL * WORD, last.column += panel * PANEL;
  last.prefetch += panel * last.prefetch_panel;
  if (columns % LANES == 0) return multiply(&last, 1, rows, columns / LANES);

  float whole[TILE_ROWS][PANEL] ALIGNED;
  omep_operands padded = last;
  padded.c = whole, padded.ldc = sizeof whole[0], padded.accumulate = false;
  multiply(&padded, 1, rows, ceil_div(columns, LANES));
  ROLLED for (int64_t row = 0; row < rows; row++) {
    float *c = last.c + row * last.ldc;
    FOR_VECTORS(i, 0, columns, {
      const vf32 sum = load_f32(whole[row] + i, LANES);
      store_f32(c + i, n, last.accumulate ? ADD(sum, load_f32(c + i, n)) : sum);
    })
  }
}

INLINE void multiply_rows(const omep_operands *operands, int64_t rows, int64_t columns) {
  ASSERT(1 <= rows && rows <= TILE_ROWS);
  if (columns >= PANEL) multiply(operands, columns / PANEL, rows, TILE_VECTORS);
  if (columns % PANEL) multiply_last_panel(*operands, columns / PANEL, rows, columns % PANEL);
}
