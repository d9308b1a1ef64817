#include "winograd/winograd.h"

#include "conv/conv_microkernel.h"
#include "winograd/winograd_cells.h"
#include "runtime/workers.h"

/* Fewer tiles than this to a block would wait for the filters. */
#define FEWEST_TILES 24
#define MOST_TILES 48
#define BLOCKS_PER_THREAD 3

static void multiply_slots(omep_conv_operands *job, const float *inputs, int64_t tiles) {
  const int64_t tallest = tile_pixels(job->vectors), step = job->out_pixel;
  const float *table[MOST_PIXELS];
  job->pixels = table;
  while (tiles > 0) {
    const int64_t height = next_tile_pixels(tiles, tallest);
    const int64_t even = tiles % height ? tiles / height - 3 : tiles / height;
    job->tiles = max_size(even, 1), job->tile_step = height * step;
    UNROLL for (int p = 0; p < MOST_PIXELS; p++) table[p] = inputs + p * step;
    omep_conv_microkernel(job, height);
    tiles -= job->tiles * height;
    inputs += job->tiles * height * step, job->out += job->tiles * height * step;
  }
}

typedef struct {
  const float *from;
  int64_t floats;
} stretch;

static void multiply_point(const winograd_plan *plan, float *slots, int64_t tiles, int64_t point,
                           stretch wanted) {
  const omep_filter_layout *layout = &plan->args->transformed_layout;
  const int64_t width = layout->vectors * LANES, columns = round_up(layout->columns, LANES);
  const int64_t fitting = OMEP_BLOCK_BYTES / 4 / sizeof(float) / layout->chunk, no_offset = 0;
  const int64_t block = fitting >= columns ? columns : even_part(columns, fitting, width);
  float *products = slots + point * plan->point_step;
  const omep_conv_operands whole = {
      .taps = 1, .channels = layout->channels, .vectors = layout->vectors, .columns = columns};
  const int64_t rounds = rounds_for(&whole, tiles);
  omep_stream pixel_stream = stream_of(wanted.from, wanted.floats, rounds);
  for (int64_t channel = 0; channel < layout->channels; channel += layout->chunk) {
    for (int64_t column = 0; column < columns; column += block) {
      omep_conv_operands job = {
          .offsets = &no_offset,
          .taps = 1,
          .channels = chunk_channels(layout, channel),
          .filters = plan->args->transformed + panel_offset(layout, point, channel, column),
          .vectors = layout->vectors,
          .columns = min_size(block, columns - column),
          .accumulate = channel > 0,
          .out = products + column,
          .out_pixel = plan->tile_step,
      };
      const int64_t floats = job.channels * job.columns;
      const int64_t prefetches = rounds_for(&job, tiles) * filter_prefetches(job.vectors);
      job.filter_stream = stream_of(job.filters + floats, floats, prefetches);
      job.pixel_stream = pixel_stream;
      multiply_slots(&job, products + plan->shift * plan->point_step + channel, tiles);
      pixel_stream = job.pixel_stream;
    }
  }
}

/* While a block is multiplied, it prefetches what its end and the next block's start will touch.
 * Each point takes a share of one row of the block's outputs, companions or following inputs. */
static stretch to_prefetch(const winograd_plan *plan, place at, int64_t cells, int64_t point) {
  const omep_direct_conv_args *c = &plan->conv;
  const omep_windows *in = &c->in;
  const int64_t kinds = c->companion ? 3 : 2, turns = plan->points / kinds;
  const int64_t kind = point / turns, turn = point % turns, shares = turns / plan->height;
  if (kind == kinds || shares == 0 || turn >= shares * plan->height) return (stretch){c->out};
  const int64_t span = min_size(cells * plan->width * in->x.dilation, in->x.outputs);
  const int64_t pixels = ceil_div(span, shares), y = at.y + turn / shares * in->y.dilation;
  const int64_t x = at.x + turn % shares * pixels;
  if (kind > 0) {
    const int64_t pixel = (at.image * in->y.outputs + y) * in->x.outputs + x;
    return (stretch){(kind == 1 ? c->out : c->companion) + pixel * c->out_pixel,
                     pixels * c->out_pixel};
  }
  const bool wraps = at.x + span >= in->x.outputs;
  const int64_t row = y + (in->y.taps - 1 + wraps * plan->height) * in->y.dilation - in->y.pad;
  const int64_t column =
      x + span - wraps * in->x.outputs + (in->x.taps - 1) * in->x.dilation - in->x.pad;
  return (stretch){in->data + at.image * in->image_step + row * in->y.step + column * in->x.step,
                   pixels * in->x.step};
}

INLINE bool *flags_in(const winograd_plan *plan, float *scratch) {
  return (bool *)(scratch + plan->slot_floats);
}

static void convolve_block(const void *context, int64_t block, float *slots) {
  const winograd_plan *plan = context;
  const int64_t first = block * plan->block_cells;
  const int64_t cells = min_size(plan->block_cells, plan->cells - first);
  const place at = place_of(plan, first);
  const int64_t even = omep_start_cells(plan, slots, flags_in(plan, slots), first, cells);
  for (int64_t point = 0; even > 0 && point < plan->points; point++) {
    multiply_point(plan, slots, even * plan->conv.in.x.dilation, point,
                   to_prefetch(plan, at, cells, point));
  }
  omep_end_cells(plan, slots, flags_in(plan, slots), first, cells);
}

/* With too few blocks to go round, the threads share each stage of a single one. */
static void share_inputs(const void *context, int64_t cell) {
  const winograd_plan *plan = context;
  float *slots = plan->scratch + cell * plan->conv.in.x.dilation * plan->tile_step;
  omep_start_cells(plan, slots, flags_in(plan, plan->scratch) + cell, cell, 1);
}

static void share_points(const void *context, int64_t point) {
  const winograd_plan *plan = context;
  multiply_point(plan, plan->scratch, plan->cells * plan->conv.in.x.dilation, point,
                 (stretch){plan->scratch});
}

static void share_outputs(const void *context, int64_t cell) {
  const winograd_plan *plan = context;
  const float *slots = plan->scratch + cell * plan->conv.in.x.dilation * plan->tile_step;
  omep_end_cells(plan, slots, flags_in(plan, plan->scratch) + cell, cell, 1);
}

/* Here an uneven cell keeps its slots, so with many of them the direct kernel is faster. */
static int share_block(omep_runtime *rt, const winograd_plan *plan, int64_t cell_cycles,
                       int64_t transform_cycles) {
  omep_parallel(rt, share_inputs, plan, plan->cells, transform_cycles);
  int64_t uneven = 0;
  ROLLED for (int64_t i = 0; i < plan->cells; i++) uneven += flags_in(plan, plan->scratch)[i];
  if (3 * uneven > plan->cells) return omep_direct_conv(rt, &plan->conv);
  omep_parallel(rt, share_points, plan, plan->points, plan->cells * cell_cycles / plan->points);
  omep_parallel(rt, share_outputs, plan, plan->cells,
                transform_cycles + uneven * cell_cycles / plan->cells);
  return OMEP_OK;
}

static int convolve(omep_runtime *rt, winograd_plan *plan) {
  const omep_filter_layout *layout = &plan->conv.layout;
  const int64_t cell_tiles = plan->conv.in.x.dilation, tallest = tile_pixels(layout->vectors);
  const int64_t slot = round_up(max_size(layout->channels, layout->columns), LANES);
  const int64_t transform_cycles = cell_tiles * plan->points * slot / LANES * 4;
  const int64_t cell_cycles =
      cell_tiles * plan->points * layout->channels * ceil_div(layout->columns, LANES) / 2 +
      2 * transform_cycles;
  const int64_t threads = omep_useful_threads(rt, (double)plan->cells * cell_cycles);

  int64_t tiles = OMEP_BLOCK_BYTES / sizeof(float) / (plan->points * slot);
  tiles = min_size(max_size(tiles, FEWEST_TILES), MOST_TILES);
  /* Filters that come from far away are worth more tiles than stay in the L2 cache. */
  if (plan->points * layout->channels * layout->columns > 2 * OMEP_BLOCK_BYTES)
    tiles = 3 * FEWEST_TILES;
  int64_t unit = 1;
  while (unit * cell_tiles % tallest && (unit + 1) * cell_tiles <= tiles) unit++;
  plan->block_cells = min_size(even_part(plan->cells, tiles / cell_tiles, unit), plan->cells);
  const int64_t blocks = ceil_div(plan->cells, plan->block_cells);
  const bool shares = threads > 1 && blocks < threads * BLOCKS_PER_THREAD;
  if (shares) plan->block_cells = plan->cells;

  plan->shift = shares ? plan->points : 1;
  plan->tile_step = slot % 256 ? slot : slot + 16;
  plan->point_step = odd_lines(plan->block_cells * cell_tiles * plan->tile_step);
  plan->slot_floats = (plan->points + plan->shift) * plan->point_step;
  const int64_t floats = plan->slot_floats + ceil_div(plan->block_cells, sizeof(float));
  if (!shares) {
    return omep_parallel_with_scratch(rt, convolve_block, plan, blocks,
                                      plan->block_cells * cell_cycles, floats);
  }
  plan->scratch = omep_scratch(rt, sizeof(float), 1, &floats);
  if (!plan->scratch) return OMEP_NO_MEMORY;
  const int status = share_block(rt, plan, cell_cycles, transform_cycles);
  rt->release(rt, plan->scratch);
  return status;
}

int omep_winograd(omep_runtime *rt, const omep_winograd_args *w) {
  const omep_windows *in = &w->direct.in;
  winograd_plan plan = {w, w->direct, omep_winograd_transforms(w->points_y, w->points_x)};
  plan.conv.epilogue = w->epilogue, plan.conv.companion = w->companion;
  if (!w->is_worthwhile || !*w->are_mixed || output_pixels(in) == 0) {
    return omep_direct_conv(rt, &plan.conv);
  }
  plan.height = w->points_y - in->y.taps + 1, plan.width = w->points_x - in->x.taps + 1;
  plan.points = w->points_y * w->points_x;
  plan.band_cells = ceil_div(in->x.outputs, plan.width * in->x.dilation);
  plan.image_bands = ceil_div(in->y.outputs, plan.height * in->y.dilation) * in->y.dilation;
  plan.cells = in->images * plan.image_bands * plan.band_cells;
  omep_lay_out_tile(&plan);
  return convolve(rt, &plan);
}
