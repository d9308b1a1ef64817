/* Makes the omep_strip_function multiply_strip from multiply_tiles(strip, panels, rows, vectors),
 * with a copy for each size of tile. ADD adds two vectors of results. */

static __attribute__((noinline)) void multiply(const omep_strip *strip, int64_t panels,
                                               int64_t rows, int64_t vectors) {
  WITH_TILE(rows, vectors, multiply_tiles, strip, panels)
}

static __attribute__((noinline)) void multiply_last_panel(omep_strip last, int64_t panel,
                                                          int64_t rows, int64_t columns) {
  last.b += panel * last.b_panel;
  last.c += panel * PANEL, last.column += panel * PANEL;
  last.ahead += panel * last.ahead_panel;
  if (columns % LANES == 0) return multiply(&last, 1, rows, columns / LANES);

  float whole[TILE_ROWS][PANEL] ALIGNED;
  omep_strip padded = last;
  padded.c = whole[0], padded.c_row = PANEL, padded.accumulate = false;
  multiply(&padded, 1, rows, ceil_div(columns, LANES));
  ROLLED for (int64_t row = 0; row < rows; row++) {
    float *c = last.c + row * last.c_row;
    FOR_VECTORS(i, 0, columns, {
      const vf32 sum = load_f32(whole[row] + i, LANES);
      store_f32(c + i, n, last.accumulate ? ADD(sum, load_f32(c + i, n)) : sum);
    })
  }
}

INLINE void multiply_strip(const omep_strip *strip, int64_t rows, int64_t columns) {
  if (columns >= PANEL) multiply(strip, columns / PANEL, rows, TILE_VECTORS);
  if (columns % PANEL) multiply_last_panel(*strip, columns / PANEL, rows, columns % PANEL);
}
