#include "conv/winograd.h"

#include "conv/cook_toom.h"
#include "conv/conv_microkernel.h"
#include "runtime/workers.h"

/* Fewer tiles than this to a block would wait for the filters. */
#define FEWEST_TILES 24
#define MOST_TILES 48
#define BLOCKS_PER_THREAD 3

static float padding[MOST_WINOGRAD_CHANNELS];

/* A tile's pixels lie a dilation apart, so that many tiles interleave to fill a cell: a stretch of
 * each of the tile's rows. Cells side by side make a band. Blocks are made of whole cells. */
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
  /* If the threads share one block. */
  float *scratch;
  /* Any thread may set it. */
  bool is_spoilt;
} winograd_plan;

/* The first output of a cell. */
typedef struct {
  int64_t image, y, x;
} place;

static place place_of(const winograd_plan *plan, int64_t cell) {
  const omep_windows *in = &plan->conv.in;
  const int64_t band = cell / plan->band_cells % plan->image_bands, phase = band % in->y.dilation;
  return (place){cell / plan->band_cells / plan->image_bands, (band - phase) * plan->height + phase,
                 cell % plan->band_cells * plan->width * in->x.dilation};
}

/* Of cells in one band. */
static void transform_inputs_of(const winograd_plan *plan, float *slots, place at, int64_t cells) {
  const omep_windows *in = &plan->conv.in;
  const omep_axis down = in->y, across = in->x;
  const int64_t rows = plan->args->points_y, points = plan->args->points_x;
  const float *pixels[MOST_TILE_POINTS], *image = in->data + at.image * in->image_step;
  for (; cells > 0; cells--, at.x += plan->width * across.dilation) {
    for (int64_t phase = 0; phase < across.dilation; phase++, slots += plan->tile_step) {
      const float **pixel = pixels;
      ROLLED for (int64_t i = 0, y = at.y - down.pad; i < rows; i++, y += down.dilation) {
        const uint64_t size = is_inside(&down, y) ? across.size : 0;
        uint64_t x = at.x + phase - across.pad;
        ROLLED for (int64_t j = 0; j < points; j++, x += across.dilation) {
          *pixel++ = x < size ? image + y * down.step + (int64_t)x * across.step : padding;
        }
      }
      plan->transforms.input(slots, plan->point_step, pixels, plan->conv.layout.channels);
    }
  }
}

static void transform_outputs_of(winograd_plan *plan, float *slots, place at, int64_t cells) {
  const omep_direct_conv_args *c = &plan->conv;
  const omep_axis down = c->in.y, across = c->in.x;
  const int64_t height = plan->height, width = plan->width, span = width * across.dilation;
  float *pixels[MOST_TILE_POINTS], spare[MOST_WINOGRAD_CHANNELS];
  float *image = c->out + at.image * down.outputs * across.outputs * c->out_pixel;
  bool is_finite = true;
  for (int64_t finished = at.x; cells > 0; cells--) {
    for (int64_t phase = 0; phase < across.dilation; phase++, slots += plan->tile_step) {
      float **pixel = pixels;
      ROLLED for (int64_t i = 0, y = at.y; i < height; i++, y += down.dilation) {
        const int64_t size = y < down.outputs ? across.outputs : 0;
        ROLLED for (int64_t j = 0, x = at.x + phase; j < width; j++, x += across.dilation) {
          *pixel++ = x < size ? image + (y * across.outputs + x) * c->out_pixel : spare;
        }
      }
      is_finite &= plan->transforms.output(pixels, height, width, slots, plan->point_step, c->bias,
                                           c->layout.columns);
    }
    at.x = min_size(at.x + span, across.outputs);
    if (cells > 1 && (at.x - finished) * height * c->layout.columns < 2 * EPILOGUE_FLOATS) continue;
    for (int64_t i = 0, y = at.y; i < height && y < down.outputs; i++, y += down.dilation) {
      const int64_t row = (at.image * down.outputs + y) * across.outputs + finished;
      omep_finish(&c->epilogue, c->out + row * c->out_pixel, c->out_pixel, row, at.x - finished, 0,
                  c->layout.columns);
    }
    finished = at.x;
  }
  if (!is_finite) __atomic_store_n(&plan->is_spoilt, true, __ATOMIC_RELAXED);
}

static void transform_cells(winograd_plan *plan, float *slots, int64_t cell, int64_t end,
                            bool are_outputs) {
  for (int64_t cells; cell < end; cell += cells) {
    cells = min_size(end - cell, plan->band_cells - cell % plan->band_cells);
    if (are_outputs) transform_outputs_of(plan, slots, place_of(plan, cell), cells);
    else transform_inputs_of(plan, slots + plan->shift * plan->point_step, place_of(plan, cell), cells);
    slots += cells * plan->conv.in.x.dilation * plan->tile_step;
  }
}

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
  const omep_conv_operands whole = {.taps = 1, .channels = layout->channels, .vectors = layout->vectors,
                           .columns = columns};
  const int64_t rounds = rounds_for(&whole, tiles);
  omep_stream pixel_stream = stream_of(wanted.from, wanted.floats, rounds);
  for (int64_t channel = 0; channel < layout->channels; channel += layout->chunk) {
    for (int64_t column = 0; column < columns; column += block) {
      omep_conv_operands job = {
          .offsets = &no_offset, .taps = 1, .channels = chunk_channels(layout, channel),
          .filters = plan->args->transformed + panel_offset(layout, point, channel, column),
          .vectors = layout->vectors, .columns = min_size(block, columns - column),
          .accumulate = channel > 0, .out = products + column, .out_pixel = plan->tile_step,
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
    return (stretch){(kind == 1 ? c->out : c->companion) + pixel * c->out_pixel, pixels * c->out_pixel};
  }
  const bool wraps = at.x + span >= in->x.outputs;
  const int64_t row = y + (in->y.taps - 1 + wraps * plan->height) * in->y.dilation - in->y.pad;
  const int64_t column = x + span - wraps * in->x.outputs + (in->x.taps - 1) * in->x.dilation - in->x.pad;
  return (stretch){in->data + at.image * in->image_step + row * in->y.step + column * in->x.step,
                   pixels * in->x.step};
}

static void convolve_block(const void *context, int64_t block, float *slots) {
  winograd_plan *plan = (winograd_plan *)context;
  const int64_t first = block * plan->block_cells;
  const int64_t cells = min_size(plan->block_cells, plan->cells - first);
  const place at = place_of(plan, first);
  transform_cells(plan, slots, first, first + cells, false);
  for (int64_t point = 0; point < plan->points; point++) {
    multiply_point(plan, slots, cells * plan->conv.in.x.dilation, point, to_prefetch(plan, at, cells, point));
  }
  transform_cells(plan, slots, first, first + cells, true);
}

/* With too few blocks to go round, the threads share each stage of a single one. */
static void share_inputs(const void *context, int64_t cell) {
  winograd_plan *plan = (winograd_plan *)context;
  float *slots = plan->scratch + cell * plan->conv.in.x.dilation * plan->tile_step;
  transform_cells(plan, slots, cell, cell + 1, false);
}

static void share_points(const void *context, int64_t point) {
  const winograd_plan *plan = context;
  multiply_point(plan, plan->scratch, plan->cells * plan->conv.in.x.dilation, point,
                 (stretch){plan->scratch});
}

static void share_outputs(const void *context, int64_t cell) {
  winograd_plan *plan = (winograd_plan *)context;
  float *slots = plan->scratch + cell * plan->conv.in.x.dilation * plan->tile_step;
  transform_cells(plan, slots, cell, cell + 1, true);
}

/* An odd number of cache lines, so that equal steps fall in different sets. */
INLINE int64_t odd_lines(int64_t floats) { return round_up(floats, 16) | 16; }

static int convolve(omep_runtime *rt, winograd_plan *plan) {
  const omep_filter_layout *layout = &plan->conv.layout;
  const int64_t cell_tiles = plan->conv.in.x.dilation, tallest = tile_pixels(layout->vectors);
  const int64_t slot = round_up(max_size(layout->channels, layout->columns), LANES);
  const int64_t transform_cycles = cell_tiles * plan->points * slot / LANES * 4;
  const int64_t cell_cycles = cell_tiles * plan->points * layout->channels *
                              ceil_div(layout->columns, LANES) / 2 + 2 * transform_cycles;
  const int64_t threads = omep_useful_threads(rt, (double)plan->cells * cell_cycles);

  int64_t tiles = OMEP_BLOCK_BYTES / sizeof(float) / (plan->points * slot);
  tiles = min_size(max_size(tiles, FEWEST_TILES), MOST_TILES);
  /* Filters that come from far away are worth more tiles than stay in the L2 cache. */
  if (plan->points * layout->channels * layout->columns > 2 * OMEP_BLOCK_BYTES) tiles = 3 * FEWEST_TILES;
  int64_t unit = 1;
  while (unit * cell_tiles % tallest && (unit + 1) * cell_tiles <= tiles) unit++;
  plan->block_cells = min_size(even_part(plan->cells, tiles / cell_tiles, unit), plan->cells);
  const int64_t blocks = ceil_div(plan->cells, plan->block_cells);
  const bool shares = threads > 1 && blocks < threads * BLOCKS_PER_THREAD;
  if (shares) plan->block_cells = plan->cells;

  plan->shift = shares ? plan->points : 1;
  plan->tile_step = slot % 256 ? slot : slot + 16;
  plan->point_step = odd_lines(plan->block_cells * cell_tiles * plan->tile_step);
  const int64_t floats = (plan->points + plan->shift) * plan->point_step;
  if (!shares) {
    return omep_parallel_with_scratch(rt, convolve_block, plan, blocks, plan->block_cells * cell_cycles, floats);
  }
  plan->scratch = omep_scratch(rt, sizeof(float), 1, &floats);
  if (!plan->scratch) return OMEP_NO_MEMORY;
  omep_parallel(rt, share_inputs, plan, plan->cells, transform_cycles);
  omep_parallel(rt, share_points, plan, plan->points, plan->cells * cell_cycles / plan->points);
  omep_parallel(rt, share_outputs, plan, plan->cells, transform_cycles);
  rt->release(rt, plan->scratch);
  return OMEP_OK;
}

int omep_winograd(omep_runtime *rt, const omep_winograd_args *w) {
  const omep_windows *in = &w->direct.in;
  winograd_plan plan = {w, w->direct, omep_winograd_transforms(w->points_y, w->points_x)};
  plan.conv.epilogue = w->epilogue, plan.conv.companion = w->companion;
  if (!w->is_worthwhile || output_pixels(in) == 0) return omep_direct_conv(rt, &plan.conv);
  plan.height = w->points_y - in->y.taps + 1, plan.width = w->points_x - in->x.taps + 1;
  plan.points = w->points_y * w->points_x;
  plan.band_cells = ceil_div(in->x.outputs, plan.width * in->x.dilation);
  plan.image_bands = ceil_div(in->y.outputs, plan.height * in->y.dilation) * in->y.dilation;
  plan.cells = in->images * plan.image_bands * plan.band_cells;
  const int status = convolve(rt, &plan);
  return !status && plan.is_spoilt ? omep_direct_conv(rt, &plan.conv) : status;
}
