/* Takes the cells of an image to Winograd's points, and back. */
#ifndef OMEP_WINOGRAD_CELLS_H
#define OMEP_WINOGRAD_CELLS_H

#include "winograd/winograd.h"

/* A tile's pixels lie a dilation apart, so that many tiles interleave to fill a cell: a stretch of
 * each of the tile's rows. Cells side by side make a band. Blocks are made of whole cells.
 * A cell with a tile that fails its check is uneven, and is computed directly. */
typedef struct {
  const omep_winograd_args *args;
  omep_direct_conv_args conv;
  omep_transforms transforms;
  /* A tile's outputs. */
  int64_t height, width;
  int64_t points, band_cells, image_bands, cells, block_cells;
  /* A block's scratch has a slot for each tile and point. Products go `shift` points before their
   * inputs, over inputs that are used up. */
  int64_t tile_step, point_step, shift;
  /* The slots are followed by a flag for each cell: whether it is uneven. */
  int64_t slot_floats;
  /* If the threads share one block. */
  float *scratch;
  /* Of a tile that lies within the image: its first window and its outputs, as winograd_check.h
   * takes them, and the bytes from its first pixel to each of the others. */
  uint64_t window, outputs;
  int64_t input_offsets[MOST_TILE_POINTS], output_offsets[MOST_TILE_POINTS];
} winograd_plan;

/* The first output of a cell. */
typedef struct {
  int64_t image, y, x;
} place;

INLINE place place_of(const winograd_plan *plan, int64_t cell) {
  const omep_windows *in = &plan->conv.in;
  const int64_t band = cell / plan->band_cells % plan->image_bands, phase = band % in->y.dilation;
  return (place){cell / plan->band_cells / plan->image_bands, (band - phase) * plan->height + phase,
                 cell % plan->band_cells * plan->width * in->x.dilation};
}

/* Fills in what the plan says of a tile that lies within the image. */
void omep_lay_out_tile(winograd_plan *plan);
/* Transforms and checks the inputs. Only even cells take slots: it returns how many there are. */
int64_t omep_start_cells(const winograd_plan *plan, float *slots, bool *is_uneven, int64_t first,
                         int64_t cells);
/* Writes the results, from the products or directly, and runs the epilogue. */
void omep_end_cells(const winograd_plan *plan, const float *slots, const bool *is_uneven,
                    int64_t first, int64_t cells);

#endif
