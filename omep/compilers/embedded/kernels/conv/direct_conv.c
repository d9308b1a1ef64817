#include "conv/direct_conv.h"

#include "conv/conv_microkernel.h"
#include "runtime/workers.h"

#define BLOCK_PIXELS 256
#define UNITS_PER_THREAD 6

static float padding[MOST_CHUNK];

typedef struct {
  const omep_direct_conv_args *conv;
  int64_t pixels, block_pixels, block_columns, pixel_blocks, group_blocks, column_blocks;
  omep_range inner_y, inner_x;
  int64_t offsets[MOST_OFFSETS];
} conv_plan;

typedef struct {
  int64_t image, y, x;
} place;

/* A unit of work. With several groups, it has all their columns. */
typedef struct {
  int64_t pixel, pixels, group, groups, column, columns;
} block;

INLINE void move_on(place *at, const omep_windows *in, int64_t pixels) {
  if ((at->x += pixels) < in->x.outputs) return;
  at->x = 0;
  if (++at->y == in->y.outputs) at->y = 0, at->image++;
}

/* How many pixels from here on lie in one row and touch no padding. */
INLINE int64_t inner_run(const conv_plan *plan, place at) {
  const bool is_inner =
      at.y >= plan->inner_y.first && at.y < plan->inner_y.end && at.x >= plan->inner_x.first;
  return is_inner ? plan->inner_x.end - at.x : 0;
}

INLINE const float *window_corner(const omep_windows *in, const float *data, place at) {
  return data + at.image * in->image_step + window_start(&in->y, at.y) * in->y.step +
         window_start(&in->x, at.x) * in->x.step;
}

/* Points at the next pixels' windows and moves past them, unless one touches padding. */
static bool point_at_corners(const conv_plan *plan, const float **table, const float *data,
                             place *at, int64_t height) {
  const omep_windows *in = &plan->conv->in;
  place next = *at;
  ROLLED for (int64_t p = 0; p < height; p++, move_on(&next, in, 1)) {
    if (inner_run(plan, next) <= 0) return false;
    table[p] = window_corner(in, data, next);
  }
  *at = next;
  return true;
}

/* Gives each tap of each pixel a pointer of its own, to the image or to zeros. A tap that is
 * padding for all of them is marked, to be skipped. */
static void point_at_taps(const conv_plan *plan, const float **table, const float *data, place *at,
                          int64_t height) {
  const omep_windows *in = &plan->conv->in;
  const omep_axis down = in->y, across = in->x;
  const int64_t taps = down.taps * across.taps;
  bool is_used[MOST_TAPS];
  __builtin_memset(is_used, 0, taps);
  for (int64_t p = 0; p < height; p++, move_on(at, in, 1)) {
    const float *corner = window_corner(in, data, *at);
    int64_t tap = 0, y = window_start(&down, at->y);
    ROLLED for (int64_t i = 0; i < down.taps; i++, y += down.dilation) {
      const uint64_t width = is_inside(&down, y) ? across.size : 0;
      uint64_t x = window_start(&across, at->x);
      ROLLED for (int64_t j = 0; j < across.taps; j++, tap++, x += across.dilation) {
        table[tap * MOST_PIXELS + p] = x < width ? corner : padding - plan->offsets[tap];
        is_used[tap] |= x < width;
      }
    }
  }
  ROLLED for (int64_t tap = 0; tap < taps; tap++) {
    if (!is_used[tap]) table[tap * MOST_PIXELS] = 0;
  }
}

/* The groups share the pixels' pointers. */
static void multiply_groups(const omep_filter_layout *layout, omep_conv_operands job,
                            int64_t groups, int64_t height) {
  for (int64_t group = 0; group < groups; group++) {
    omep_conv_microkernel(&job, height);
    job.shift += layout->channels, job.filters += panel_offset(layout, 1, 0, 0);
    job.out += layout->columns;
    if (job.bias) job.bias += round_up(layout->columns, LANES);
    if (job.companion) job.companion += layout->columns;
  }
}

/* One chunk of channels for a block of the output. */
static void convolve_chunk(const conv_plan *plan, omep_conv_operands *job, const float *data,
                           const block *b, bool is_last) {
  const omep_direct_conv_args *c = plan->conv;
  const int64_t first = b->pixel, end = first + b->pixels, columns = b->groups * b->columns;
  const int64_t column = b->group * c->layout.columns + b->column;
  const omep_windows *in = &c->in;
  const int64_t tallest = tile_pixels(job->vectors);
  const int64_t batch = ceil_div(EPILOGUE_FLOATS, columns * tallest) * tallest;
  const int64_t row = first / in->x.outputs, pixel_step = in->x.stride * in->x.step;
  place at = {row / in->y.outputs, row % in->y.outputs, first % in->x.outputs};
  const float *table[MOST_TAPS * MOST_PIXELS];
  job->pixels = table;
  /* The tiles to come will need the end of the windows' last row first. */
  const int64_t lead = plan->offsets[job->taps - 1] + 2 * tallest * pixel_step;
  job->pixel_stream = stream_of(0, tallest * pixel_step, rounds_for(job, tallest));

  for (int64_t pixel = first, finished = first; pixel < end;) {
    const int64_t height = next_tile_pixels(end - pixel, tallest), run = inner_run(plan, at);
    const float *corner = window_corner(in, data, at);
    job->tiles = 1, job->tap_pixels = 0, job->pixel_stream.next = (const char *)(corner + lead);
    if (pixel + 2 * tallest >= output_pixels(in)) job->pixel_stream = idle_stream(data);
    if (run >= height) {
      const int64_t most = min_size(min_size(run, batch), end - pixel - 3 * tallest);
      if (most >= 2 * tallest) job->tiles = most / tallest;
      UNROLL for (int p = 0; p < MOST_PIXELS; p++) table[p] = corner + p * pixel_step;
      job->tile_step = height * pixel_step;
      move_on(&at, in, job->tiles * height);
    } else if (!point_at_corners(plan, table, data, &at, height)) {
      point_at_taps(plan, table, data, &at, height);
      job->tap_pixels = MOST_PIXELS;
    }
    job->out = c->out + pixel * c->out_pixel + column;
    if (is_last && c->companion) job->companion = c->companion + (job->out - c->out);
    if (b->groups == 1) omep_conv_microkernel(job, height);
    else multiply_groups(&c->layout, *job, b->groups, height);
    pixel += job->tiles * height;
    if (is_last && (pixel - finished >= batch || pixel == end)) {
      omep_finish(&c->epilogue, c->out + finished * c->out_pixel + column, c->out_pixel, finished,
                  pixel - finished, column, columns);
      finished = pixel;
    }
  }
}

static block block_at(const conv_plan *plan, int64_t unit) {
  const omep_direct_conv_args *c = plan->conv;
  block b = {.column = unit % plan->column_blocks * plan->block_columns,
             .group = unit / plan->column_blocks % plan->group_blocks * c->block_groups,
             .pixel = unit / plan->column_blocks / plan->group_blocks * plan->block_pixels};
  b.columns = min_size(plan->block_columns, c->layout.columns - b.column);
  b.groups = min_size(c->block_groups, c->layout.groups - b.group);
  b.pixels = min_size(plan->block_pixels, plan->pixels - b.pixel);
  return b;
}

static const float *weights_of(const omep_direct_conv_args *c, const block *b) {
  const omep_filter_layout *layout = &c->layout;
  return c->weights + (b->group * layout->columns + b->column) * layout->channels * layout->taps;
}

/* What the chunk after this one will read, or a share of the next unit's weights. */
static const float *next_filters(const conv_plan *plan, const block *b, const block *next,
                                 int64_t channel) {
  const omep_direct_conv_args *c = plan->conv;
  const omep_filter_layout *layout = &c->layout;
  if (c->weights) return weights_of(c, next) + channel * layout->taps * plan->block_columns;
  channel += layout->chunk;
  if (channel < layout->channels)
    return c->filters + panel_offset(layout, b->group, channel, b->column);
  /* After the last unit, the memory that follows most likely holds the next layer's filters. */
  const int64_t group = next->pixels > 0 ? next->group : layout->groups;
  return c->filters + panel_offset(layout, group, 0, next->column);
}

static void convolve_block(const conv_plan *plan, block b, block next, float *scratch) {
  const omep_direct_conv_args *c = plan->conv;
  const omep_filter_layout *layout = &c->layout;
  for (int64_t channel = 0; channel < layout->channels; channel += layout->chunk) {
    if (c->weights) omep_pack_chunk(scratch, layout, weights_of(c, &b), channel, b.columns);
    const int64_t bias = b.group * round_up(layout->columns, LANES) + b.column;
    omep_conv_operands job = {
        .offsets = plan->offsets,
        .taps = layout->taps,
        .channels = chunk_channels(layout, channel),
        .filters =
            c->weights ? scratch : c->filters + panel_offset(layout, b.group, channel, b.column),
        .vectors = layout->vectors,
        .columns = b.columns,
        .bias = c->bias && channel == 0 ? c->bias + bias : 0,
        .accumulate = channel > 0,
        .out_pixel = c->out_pixel,
    };
    job.filter_stream = stream_of(next_filters(plan, &b, &next, channel),
                                  layout->taps * layout->chunk * plan->block_columns,
                                  rounds_for(&job, b.pixels) * filter_prefetches(job.vectors));
    /* One tile reads each filter once, so it has no time to spare for memory that is a guess. */
    if (b.pixels <= tile_pixels(job.vectors)) job.filter_stream = idle_stream(job.filters);
    if (c->channel_step != 1) job.taps *= job.channels, job.channels = 1;
    const float *data = c->in.data + (b.group * layout->channels + channel) * c->channel_step;
    convolve_chunk(plan, &job, data, &b, channel + layout->chunk >= layout->channels);
  }
}

static void convolve_unit(const void *plan, int64_t unit, float *scratch) {
  convolve_block(plan, block_at(plan, unit), block_at(plan, unit + 1), scratch);
}

static void convolve_packed_unit(const void *plan, int64_t unit) { convolve_unit(plan, unit, 0); }

/* Blocks whose filters fit the L2 cache, or smaller ones to occupy all threads. */
static void choose_blocks(conv_plan *plan, int64_t threads) {
  const omep_filter_layout *layout = &plan->conv->layout;
  const int64_t width = layout->vectors * LANES, tallest = tile_pixels(layout->vectors);
  const int64_t wanted = threads > 1 ? ceil_div(threads * UNITS_PER_THREAD, plan->group_blocks) : 1;
  const int64_t fitting = OMEP_BLOCK_BYTES / sizeof(float) / (layout->taps * layout->chunk);

  plan->block_pixels = even_part(plan->pixels, BLOCK_PIXELS, tallest);
  plan->pixel_blocks = ceil_div(plan->pixels, plan->block_pixels);
  const int64_t share = max_size(layout->columns / ceil_div(wanted, plan->pixel_blocks), 2 * width);
  plan->block_columns = even_part(layout->columns, min_size(min_size(fitting, share), 512), width);
  if (plan->conv->block_groups > 1) plan->block_columns = layout->columns;
  plan->column_blocks = ceil_div(layout->columns, plan->block_columns);
  if (plan->pixel_blocks * plan->column_blocks < wanted) {
    const int64_t most = plan->pixels / ceil_div(wanted, plan->column_blocks);
    plan->block_pixels = even_part(plan->pixels, max_size(most, 8 * tallest), tallest);
    plan->pixel_blocks = ceil_div(plan->pixels, plan->block_pixels);
  }
}

static void find_taps(conv_plan *plan) {
  const omep_direct_conv_args *c = plan->conv;
  const omep_windows *in = &c->in;
  plan->inner_y = inner_outputs(&in->y), plan->inner_x = inner_outputs(&in->x);
  /* Channels that do not adjoin are taken one by one, as taps are. */
  const int64_t planes = c->channel_step == 1 ? 1 : c->layout.channels;
  ROLLED for (int64_t i = 0, tap = 0; i < in->y.taps; i++) {
    ROLLED for (int64_t j = 0; j < in->x.taps; j++) {
      const int64_t offset = i * in->y.dilation * in->y.step + j * in->x.dilation * in->x.step;
      ROLLED for (int64_t k = 0; k < planes; k++) plan->offsets[tap++] =
          offset + k * c->channel_step;
    }
  }
}

void omep_convolve_pixels(const omep_direct_conv_args *c, int64_t first, int64_t count) {
  ASSERT(c->filters && c->layout.groups == 1 && count > 0);
  conv_plan plan;
  plan.conv = c, plan.block_columns = c->layout.columns;
  find_taps(&plan);
  const block whole = {first, count, 0, 1, 0, c->layout.columns};
  convolve_block(&plan, whole, whole, 0);
}

int omep_direct_conv(omep_runtime *rt, const omep_direct_conv_args *c) {
  const omep_windows *in = &c->in;
  const omep_filter_layout *layout = &c->layout;
  conv_plan plan;
  plan.conv = c, plan.pixels = output_pixels(in);
  if (plan.pixels == 0) return OMEP_OK;
  find_taps(&plan);
  /* Few pixels still have to wait for all the filters. */
  const double cycles = (double)max_size(plan.pixels, MOST_PIXELS) * layout->groups *
                        ceil_div(layout->columns, LANES) * (layout->taps * layout->channels + 8) /
                        2;
  plan.group_blocks = ceil_div(layout->groups, c->block_groups);
  choose_blocks(&plan, omep_useful_threads(rt, cycles));
  const int64_t units = plan.pixel_blocks * plan.group_blocks * plan.column_blocks;
  const int64_t unit_cycles = (int64_t)(cycles / units) + 1;
  if (c->weights) {
    const int64_t floats = layout->taps * layout->chunk * plan.block_columns;
    return omep_parallel_with_scratch(rt, convolve_unit, &plan, units, unit_cycles, floats);
  }
  omep_parallel(rt, convolve_packed_unit, &plan, units, unit_cycles);
  return OMEP_OK;
}
