#include "winograd/winograd_cells.h"

#include "winograd/winograd_check.h"

static float padding[MOST_WINOGRAD_CHANNELS];

void omep_lay_out_tile(winograd_plan *plan) {
  const omep_axis *down = &plan->conv.in.y, *across = &plan->conv.in.x;
  const int64_t points = plan->args->points_x;
  plan->window = rectangle(down->taps, across->taps, points);
  plan->outputs = rectangle(plan->height, plan->width, points);
  ROLLED for (int64_t i = 0, *in = plan->input_offsets, *out = plan->output_offsets;
              i < plan->args->points_y; i++) {
    ROLLED for (int64_t j = 0; j < points; j++) {
      const int64_t y = i * down->dilation, x = j * across->dilation;
      *in++ = (y * down->step + x * across->step) * sizeof(float);
      if (j < plan->width)
        *out++ = (y * across->outputs + x) * plan->conv.out_pixel * sizeof(float);
    }
  }
}

/* Whole vectors of pointers, so it may set more than `count`. */
INLINE void point_at(void *pixels, const float *first, const int64_t *offsets, int64_t count) {
  ROLLED for (int64_t i = 0; i < count; i += LANES) {
    store_i64((int64_t *)pixels + i, LANES, load_i64(offsets + i, LANES) + (int64_t)first);
  }
}

INLINE bool has_all_outputs(const winograd_plan *plan, place at) {
  const omep_axis *down = &plan->conv.in.y, *across = &plan->conv.in.x;
  return at.y + (plan->height - 1) * down->dilation < down->outputs &&
         at.x + plan->width * across->dilation <= across->outputs;
}

/* For a tile at an edge. Returns those of its outputs that lie within the result. */
static uint64_t point_at_edge_inputs(const winograd_plan *plan, const float **pixels, place at) {
  const omep_windows *in = &plan->conv.in;
  const omep_axis down = in->y, across = in->x;
  const float *image = in->data + at.image * in->image_step;
  uint64_t outputs = 0, bit = 1;
  ROLLED for (int64_t i = 0, y = at.y; i < plan->args->points_y; i++, y += down.dilation) {
    const uint64_t size = is_inside(&down, y - down.pad) ? across.size : 0;
    const float *row = image + (y - down.pad) * down.step;
    ROLLED for (int64_t j = 0, x = at.x; j < plan->args->points_x; j++, x += across.dilation) {
      *pixels++ =
          (uint64_t)(x - across.pad) < size ? row + (x - across.pad) * across.step : padding;
      outputs |= y < down.outputs && x < across.outputs ? bit : 0;
      bit <<= 1;
    }
  }
  return outputs & plan->outputs;
}

/* Returns whether the cell is even. */
INLINE bool transform_inputs_of(const winograd_plan *plan, float *slots, place at) {
  const omep_winograd_args *w = plan->args;
  const omep_windows *in = &plan->conv.in;
  const int64_t y = at.y - in->y.pad, x = at.x - in->x.pad, channels = plan->conv.layout.channels;
  const bool is_inner = y >= 0 && y + (w->points_y - 1) * in->y.dilation < in->y.size && x >= 0 &&
                        x + w->points_x * in->x.dilation <= in->x.size && has_all_outputs(plan, at);
  const float *corner = in->data + at.image * in->image_step + y * in->y.step + x * in->x.step;
  const float *pixels[MOST_TILE_POINTS];
  for (int64_t phase = 0; phase < in->x.dilation; phase++, at.x++, slots += plan->tile_step) {
    uint64_t outputs = plan->outputs;
    if (is_inner) point_at(pixels, corner + phase * in->x.step, plan->input_offsets, plan->points);
    else outputs = point_at_edge_inputs(plan, pixels, at);
    const float largest =
        plan->transforms.input(slots, plan->point_step, pixels, w->scales, channels);
    if (!is_even_tile(pixels, w->scales, channels, plan->window, outputs, largest)) return false;
  }
  return true;
}

static void point_at_edge_outputs(const winograd_plan *plan, float **pixels, float *corner,
                                  float *spare, place at) {
  const omep_axis *down = &plan->conv.in.y, *across = &plan->conv.in.x;
  point_at(pixels, corner, plan->output_offsets, plan->height * plan->width);
  ROLLED for (int64_t i = 0, y = at.y; i < plan->height; i++, y += down->dilation) {
    ROLLED for (int64_t j = 0, x = at.x; j < plan->width; j++, x += across->dilation, pixels++) {
      if (y >= down->outputs || x >= across->outputs) *pixels = spare;
    }
  }
}

INLINE void transform_outputs_of(const winograd_plan *plan, const float *slots, place at) {
  const omep_direct_conv_args *c = &plan->conv;
  const int64_t height = plan->height, width = plan->width;
  const bool is_inner = has_all_outputs(plan, at);
  float *pixels[MOST_TILE_POINTS], spare[MOST_WINOGRAD_CHANNELS];
  float *corner =
      c->out + ((at.image * c->in.y.outputs + at.y) * c->in.x.outputs + at.x) * c->out_pixel;
  for (int64_t phase = 0; phase < c->in.x.dilation; phase++, at.x++, corner += c->out_pixel) {
    if (is_inner) point_at(pixels, corner, plan->output_offsets, height * width);
    else point_at_edge_outputs(plan, pixels, corner, spare, at);
    plan->transforms.output(pixels, height, width, slots, plan->point_step, c->bias,
                            c->layout.columns);
    slots += plan->tile_step;
  }
}

/* Runs the epilogue on some cells of a band, and first convolves them if they are uneven. */
static void finish_cells(const winograd_plan *plan, place at, int64_t cells, bool are_uneven) {
  const omep_direct_conv_args *c = &plan->conv;
  const omep_axis *down = &c->in.y, *across = &c->in.x;
  const int64_t pixels = min_size(cells * plan->width * across->dilation, across->outputs - at.x);
  for (int64_t i = 0, y = at.y; i < plan->height && y < down->outputs; i++, y += down->dilation) {
    const int64_t row = (at.image * down->outputs + y) * across->outputs + at.x;
    if (are_uneven) omep_convolve_pixels(c, row, pixels);
    else
      omep_finish(&c->epilogue, c->out + row * c->out_pixel, c->out_pixel, row, pixels, 0,
                  c->layout.columns);
  }
}

int64_t omep_start_cells(const winograd_plan *plan, float *slots, bool *is_uneven, int64_t first,
                         int64_t cells) {
  const omep_axis *across = &plan->conv.in.x;
  int64_t even = 0;
  place at = place_of(plan, first);
  slots += plan->shift * plan->point_step;
  for (int64_t i = 0; i < cells; i++, at.x += plan->width * across->dilation) {
    if (at.x >= across->outputs) at = place_of(plan, first + i);
    is_uneven[i] =
        !transform_inputs_of(plan, slots + even * across->dilation * plan->tile_step, at);
    even += !is_uneven[i];
  }
  return even;
}

/* In runs of cells of one kind and one band. A run of even ones is about an epilogue's worth. */
void omep_end_cells(const winograd_plan *plan, const float *slots, const bool *is_uneven,
                    int64_t first, int64_t cells) {
  const omep_axis *across = &plan->conv.in.x;
  const int64_t span = plan->width * across->dilation;
  const int64_t longest =
      ceil_div(2 * EPILOGUE_FLOATS, span * plan->height * plan->conv.layout.columns);
  place at = place_of(plan, first);
  for (int64_t i = 0; i < cells;) {
    if (at.x >= across->outputs) at = place_of(plan, first + i);
    const place start = at;
    const bool are_uneven = is_uneven[i];
    const int64_t run = i, end = are_uneven ? cells : min_size(i + longest, cells);
    for (; i < end && is_uneven[i] == are_uneven && at.x < across->outputs; i++, at.x += span) {
      if (are_uneven) continue;
      transform_outputs_of(plan, slots, at);
      slots += across->dilation * plan->tile_step;
    }
    finish_cells(plan, start, i - run, are_uneven);
  }
}
