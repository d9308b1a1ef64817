/* A block of the input is copied to planes in which the convolution has a stride of 1 and no
 * padding: one for each channel and each phase of the strides. A plane's rows follow each other
 * without a gap, so each tap is one offset, and a vector may run from one row into the next. The
 * results that fall between two rows are dropped. */
#include "conv/planar_conv.h"

#include "runtime/workers.h"

/* Of a block's planes and results together. */
#define BLOCK_FLOATS 12288
#define UNITS_PER_THREAD 4

/* Along one axis. Tap t reads phase t % phases, at t * dilation / stride positions on. */
typedef struct {
  int64_t phases, reach;
} spread;

typedef struct {
  const omep_planar_conv_args *conv;
  spread y, x;
  /* A plane's row, how far a window reaches in it, and a register tile's width. */
  int64_t pitch, halo, shortest;
  int64_t pixels, block_pixels, blocks;
  /* The scratch has the planes, and then a row of results for each column. */
  int64_t planes, plane_step, result_step;
  /* If the input is such planes already: how long they are, else 0. */
  int64_t input_length;
  int64_t offsets[MOST_PLANAR_DEPTH], input_offsets[MOST_PLANAR_DEPTH];
} planar_plan;

static spread spread_of(const omep_axis *axis) {
  int64_t phases = 1;
  while (phases < axis->taps && phases * axis->dilation % axis->stride) phases++;
  return (spread){phases, (axis->taps - 1) * axis->dilation / axis->stride};
}

/* Where the result for a pixel lies in a plane. */
INLINE int64_t position_of(const planar_plan *plan, int64_t pixel) {
  return pixel + pixel / plan->conv->in.x.outputs * plan->x.reach;
}

/* It may write up to a vector too much. */
INLINE void fill(float *to, int64_t count, float value) {
  ROLLED for (int64_t i = 0; i < count; i += LANES) store_f32(to + i, LANES, value);
}

INLINE vf32 load_alternate(const float *from) {
  /* The second half starts one early, so that nothing is read past the last element. */
  const vf32 low = load_f32(from, LANES), high = load_f32(from + LANES - 1, LANES);
  vf32 result;
  result.lo = low.even, result.hi = high.odd;
  return result;
}

INLINE void copy(float *to, const float *from, int64_t step, int64_t count) {
  if (count < LANES || step < 1 || step > 2) {
    ROLLED for (int64_t i = 0; i < count; i++, from += step) to[i] = *from;
    return;
  }
  const int64_t last = count - LANES;
  if (step == 1) {
    ROLLED for (int64_t i = 0; i < last; i += LANES)
        store_f32(to + i, LANES, load_f32(from + i, LANES));
    return store_f32(to + last, LANES, load_f32(from + last, LANES));
  }
  ROLLED for (int64_t i = 0; i < last; i += LANES)
      store_f32(to + i, LANES, load_alternate(from + 2 * i));
  store_f32(to + last, LANES, load_alternate(from + 2 * last));
}

/* Rows narrower than a vector, from row `y` on, over `length` floats of padding. Each is one store,
 * so this too may write up to a vector too much. */
INLINE void copy_short_rows(float *to, int64_t pitch, int64_t length, const float *from,
                            omep_axis down, int64_t y, int width, float padding) {
  ROLLED for (int64_t at = 0; at < length;
              at += pitch, y += down.stride, from += down.stride * down.step) {
    if (!is_inside(&down, y)) continue;
    store_f32(to + at, LANES, first_lanes(width) ? load_f32(from, width) : (vf32)padding);
  }
}

/* Positions `first` to `first + length` of one phase's planes. */
static void fill_planes(const planar_plan *plan, float *planes, const float *image, int64_t phase_y,
                        int64_t phase_x, int64_t first, int64_t length) {
  const omep_planar_conv_args *c = plan->conv;
  const omep_axis down = c->in.y, across = c->in.x;
  const float padding = c->kind == MAXIMUM ? -__FLT_MAX__ : 0.f;
  const int64_t pitch = plan->pitch, step = across.stride * across.step;
  const int64_t top = window_start(&down, first / pitch) + phase_y * down.dilation % down.stride;
  const int64_t left = phase_x * across.dilation % across.stride - across.pad,
                start = first % pitch;
  /* The part of a row that is not padding. */
  const int64_t inner = ceil_div(max_size(-left, 0), across.stride);
  const int64_t inner_end = ceil_div(max_size(across.size - left, 0), across.stride);
  const int64_t width = min_size(inner_end, pitch) - inner;
  const bool is_short = step == 1 && 0 < width && width < LANES;
  for (int64_t channel = 0; channel < c->channels; channel++, planes += plan->plane_step) {
    const float *from = image + channel * c->channel_step + top * down.step + left * across.step;
    /* Of the row's position 0. */
    float *row = planes - start;
    ROLLED for (int64_t y = top, x = start, rest = start + length; rest > 0; rest -= pitch, x = 0) {
      if (is_short && x == 0) {
        fill(row, rest, padding);
        copy_short_rows(row + inner, pitch, rest - inner, from + inner, down, y, width, padding);
        break;
      }
      const int64_t end = min_size(pitch, rest), copy_end = min_size(inner_end, end);
      if (is_inside(&down, y) && max_size(x, inner) < copy_end) {
        fill(row + x, inner - x, padding);
        x = max_size(x, inner);
        copy(row + x, from + x * step, step, copy_end - x);
        x = copy_end;
      }
      fill(row + x, end - x, padding);
      y += down.stride, from += down.stride * down.step, row += pitch;
    }
  }
}

/* Leaves out what lies between the rows. */
static void store_results(const planar_plan *plan, float *out, const float *results, int64_t pixel,
                          int64_t pixels) {
  const omep_planar_conv_args *c = plan->conv;
  const int64_t width = c->in.x.outputs, reach = plan->x.reach;
  const int64_t first_row = reach ? width - pixel % width : pixels;
  for (int64_t column = 0; column < c->columns; column++, out += c->out_row) {
    const float *from = results + column * plan->result_step;
    int64_t done = 0, row = first_row;
    /* A short row is stored as a whole vector, whose rest the next rows replace. */
    ROLLED for (; reach && width < LANES && done + LANES <= pixels;
                done += row, row = width, from += reach) {
      store_f32(out + done, LANES, load_f32(from + done, LANES));
    }
    ROLLED for (; done < pixels; done += row, row = width, from += reach) {
      copy(out + done, from + done, 1, min_size(row, pixels - done));
    }
  }
}

static void convolve_block(const void *context, int64_t unit, float *scratch) {
  const planar_plan *plan = context;
  const omep_planar_conv_args *c = plan->conv;
  const omep_windows *in = &c->in;
  const int64_t pixel = unit % plan->blocks * plan->block_pixels, source = unit / plan->blocks;
  const int64_t pixels = min_size(plan->block_pixels, plan->pixels - pixel),
                group = source % c->groups;
  const int64_t first = position_of(plan, pixel), depth = c->channels * in->y.taps * in->x.taps;
  const int64_t length =
      max_size(position_of(plan, pixel + pixels - 1) + 1 - first, plan->shortest);
  const float *image =
      in->data + source / c->groups * in->image_step + group * c->channels * c->channel_step;
  float *out = c->out + source * c->columns * c->out_row + pixel;
  omep_planar_operands operands = {
      .kind = c->kind,
      .depth = depth,
      .columns = c->columns,
      .from = scratch,
      .offsets = plan->offsets,
      .weights = c->weights + group * depth * c->columns,
      .bias = c->bias ? c->bias + group * c->columns : 0,
      .to = out,
      .to_row = c->out_row,
  };
  const int64_t in_input = first - in->y.pad * plan->pitch - in->x.pad;
  if (in_input >= 0 && in_input + length + plan->halo <= plan->input_length) {
    operands.from = image + in_input, operands.offsets = plan->input_offsets;
  } else {
    float *planes = scratch;
    for (int64_t y = 0; y < plan->y.phases; y++) {
      for (int64_t x = 0; x < plan->x.phases; x++, planes += c->channels * plan->plane_step) {
        fill_planes(plan, planes, image, y, x, first, length + plan->halo);
      }
    }
  }
  if (length > pixels) {
    operands.to = scratch + plan->planes * plan->plane_step, operands.to_row = plan->result_step;
  }
  omep_planar_microkernel(&operands, length);
  if (length > pixels) store_results(plan, out, operands.to, pixel, pixels);
  omep_finish(&c->epilogue, out, c->out_row, source * c->columns, c->columns, pixel, pixels);
}

static void find_taps(planar_plan *plan) {
  const omep_planar_conv_args *c = plan->conv;
  const omep_axis *y = &c->in.y, *x = &c->in.x;
  const int64_t taps = y->taps * x->taps;
  ROLLED for (int64_t i = 0, tap = 0; i < y->taps; i++) {
    const int64_t row = i * y->dilation / y->stride * plan->pitch,
                  phase = i % plan->y.phases * plan->x.phases;
    ROLLED for (int64_t j = 0; j < x->taps; j++, tap++) {
      const int64_t shift = row + j * x->dilation / x->stride;
      const int64_t plane = (phase + j % plan->x.phases) * c->channels;
      ROLLED for (int64_t k = 0; k < c->channels; k++) {
        plan->offsets[k * taps + tap] = (plane + k) * plan->plane_step + shift;
        plan->input_offsets[k * taps + tap] = k * c->channel_step + shift;
      }
    }
  }
}

static int64_t input_length(const planar_plan *plan) {
  const omep_planar_conv_args *c = plan->conv;
  const omep_axis *y = &c->in.y, *x = &c->in.x;
  /* Many channels may share a few sets of the cache, so they are not read twice where they lie. */
  if (x->step != 1 || x->stride != 1 || (c->channels > 8 && c->columns > PLANAR_FILTERS)) return 0;
  if (y->size == 1 && y->outputs == 1 && y->taps == 1 && y->pad == 0) return x->size;
  const bool rows_adjoin =
      y->stride == 1 && x->pad == 0 && x->size == plan->pitch && y->step == x->size;
  return rows_adjoin ? y->size * x->size : 0;
}

int omep_planar_conv(omep_runtime *rt, const omep_planar_conv_args *c) {
  const omep_windows *in = &c->in;
  const int64_t sources = in->images * c->groups, depth = c->channels * in->y.taps * in->x.taps;
  ASSERT(c->kind != DOT_PRODUCT && depth <= MOST_PLANAR_DEPTH);
  planar_plan plan;
  plan.conv = c, plan.pixels = in->y.outputs * in->x.outputs;
  if (sources == 0 || plan.pixels == 0) return OMEP_OK;
  plan.y = spread_of(&in->y), plan.x = spread_of(&in->x);
  plan.pitch = in->x.outputs + plan.x.reach, plan.halo = plan.y.reach * plan.pitch + plan.x.reach;
  plan.shortest = planar_vectors(even_part(c->columns, PLANAR_FILTERS, 1)) * LANES;
  plan.planes = c->channels * plan.y.phases * plan.x.phases;
  plan.input_length = input_length(&plan);

  const double cycles = (double)sources * (plan.pixels + plan.shortest) / LANES *
                        (depth * (c->columns + 1) / 2 + 2 * (plan.planes + c->columns));
  const int64_t threads = omep_useful_threads(rt, cycles);
  int64_t most = max_size(BLOCK_FLOATS / (plan.planes + c->columns), 2 * plan.halo);
  if (threads > 1)
    most = min_size(most, plan.pixels / ceil_div(threads * UNITS_PER_THREAD, sources));
  plan.block_pixels = even_part(plan.pixels, max_size(most, 8 * plan.shortest), plan.shortest);
  plan.blocks = ceil_div(plan.pixels, plan.block_pixels);

  const int64_t gaps = min_size(plan.block_pixels / in->x.outputs + 1, in->y.outputs - 1);
  const int64_t longest = plan.block_pixels + gaps * plan.x.reach;
  plan.plane_step = odd_lines(longest + plan.halo + LANES), plan.result_step = odd_lines(longest);
  find_taps(&plan);
  const int64_t units = sources * plan.blocks;
  return omep_parallel_with_scratch(rt, convolve_block, &plan, units, (int64_t)(cycles / units) + 1,
                                    plan.planes * plan.plane_step + c->columns * plan.result_step);
}
