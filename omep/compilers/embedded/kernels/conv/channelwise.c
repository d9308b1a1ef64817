#include "conv/channelwise.h"

/* Neighbouring outputs of a row that are computed together. */
#define RUN 8
#define UNIT_PIXELS (32 * RUN)
#define WIDEST 7
/* An input this large is not in the L2 cache. */
#define FAR_FLOATS OMEP_BLOCK_BYTES
#define PREFETCH_RUNS 2

typedef struct {
  /* The first tap of the run's first pixel, in the first row that is not padding. */
  const float *corner, *weights;
  /* Where that tap lies in its row. */
  int64_t x;
  /* A bit for each position from there on that is not padding. */
  uint32_t inside;
  int64_t rows, pixels;
  float *out;
} run;

/* A run is at the edge if it is short or touches padding. Each copy of these functions has
 * constants for their int and bool arguments. */
INLINE void gather_taps(vf32 *sums, const omep_channelwise_args *c, const run *r,
                        const float *weights, int64_t channel, int n, int kind, bool is_edge) {
  const omep_axis *across = &c->in.x;
  const int64_t pixel_step = across->stride * across->step;
  const float *row = r->corner + channel;
  ROLLED for (int64_t i = 0; i < r->rows; i++, row += c->in.y.dilation * c->in.y.step) {
    ROLLED for (int64_t j = 0; j < across->taps; j++, weights += c->channels) {
      const vf32 weight = kind == WEIGHTED_SUM ? load_f32(weights + channel, n) : 0.f;
      const float *from = row + j * across->dilation * across->step;
      int64_t x = r->x + j * across->dilation;
      UNROLL for (int p = 0; p < RUN; p++, from += pixel_step, x += across->stride) {
        KEEP_IN_REGISTER(from);
        if (is_edge && !is_inside(across, x)) continue;
        const vf32 value = load_f32(from, n);
        if (kind == MAXIMUM) sums[p] = value > sums[p] ? value : sums[p];
        else if (kind == SUM) sums[p] += value;
        else sums[p] += value * weight;
      }
    }
  }
}

/* With the taps and the stride known, one load serves every window that holds it. */
INLINE void slide_taps(vf32 *sums, const omep_channelwise_args *c, const run *r, int64_t channel,
                       int taps, int stride, bool is_edge) {
  const float *row = r->corner + channel, *weights = r->weights + channel;
  const int64_t step = c->in.x.step, channels = c->channels;
  uint32_t inside = r->inside;
  ROLLED for (int64_t i = 0; i < r->rows; i++, row += c->in.y.dilation * c->in.y.step) {
    vf32 weight[WIDEST];
    UNROLL for (int j = 0; j < taps; j++, weights += channels) {
      KEEP_IN_REGISTER(weights);
      weight[j] = load_f32(weights, LANES);
    }
    const float *from = row;
    KEEP_IN_REGISTER(inside);
    UNROLL for (int x = 0; x < (RUN - 1) * stride + taps; x++, from += step) {
      KEEP_IN_REGISTER(from);
      if (is_edge && !(inside >> x & 1)) continue;
      const vf32 value = load_f32(from, LANES);
      UNROLL for (int p = 0; p < RUN; p++) {
        const int j = x - p * stride;
        if (j >= 0 && j < taps) sums[p] += value * weight[j];
      }
    }
  }
}

INLINE void one_vector(const omep_channelwise_args *c, const run *r, int64_t channel, int n,
                       int kind, int taps, int stride, bool is_edge) {
  vf32 sums[RUN], start = kind == MAXIMUM ? -__FLT_MAX__ : 0.f;
  if (kind == WEIGHTED_SUM && c->bias) start = load_f32(c->bias + channel, n);
  UNROLL for (int p = 0; p < RUN; p++) sums[p] = start;
  if (taps) slide_taps(sums, c, r, channel, taps, stride, is_edge);
  else gather_taps(sums, c, r, r->weights, channel, n, kind, is_edge);
  float *out = r->out + channel;
  const int64_t out_pixel = c->out_pixel, pixels = r->pixels;
  UNROLL for (int p = 0; p < RUN; p++, out += out_pixel) {
    KEEP_IN_REGISTER(out);
    if (!is_edge || p < pixels) store_f32(out, n, sums[p]);
  }
}

INLINE void each_channel(const omep_channelwise_args *c, const run *r, int kind, int taps,
                         int stride, bool is_edge) {
  if (!taps && c->channels < LANES) return one_vector(c, r, 0, c->channels, kind, 0, 0, is_edge);
  /* The last vector overlaps the one before. */
  ROLLED for (int64_t channel = 0; channel < c->channels; channel += LANES) {
    one_vector(c, r, min_size(channel, c->channels - LANES), LANES, kind, taps, stride, is_edge);
  }
}

INLINE void each_filter(const omep_channelwise_args *c, const run *r, bool is_edge) {
  ROLLED for (int64_t column = 0; column < c->columns; column++) {
    const float *weights = r->weights + column * c->in.y.taps * c->in.x.taps * c->channels;
    vf32 sums[RUN] = {0};
    FOR_VECTORS(channel, 0, c->channels,
                { gather_taps(sums, c, r, weights, channel, n, WEIGHTED_SUM, is_edge); })
    const float bias = c->bias ? c->bias[column] : 0;
    UNROLL for (int p = 0; p < RUN; p++) {
      if (is_edge && p >= r->pixels) continue;
      r->out[p * c->out_pixel + column] = ACROSS_LANES(add_f32, sums[p])[0] + bias;
    }
  }
}

typedef void run_function(const omep_channelwise_args *c, const run *r, bool is_edge);

#define VARIANT(name, function, ...)                                             \
  static void name(const omep_channelwise_args *c, const run *r, bool is_edge) { \
    if (is_edge) function(c, r, ##__VA_ARGS__, true);                            \
    else function(c, r, ##__VA_ARGS__, false);                                   \
  }
VARIANT(weighted_sum, each_channel, WEIGHTED_SUM, 0, 0)
VARIANT(maximum, each_channel, MAXIMUM, 0, 0)
VARIANT(sum, each_channel, SUM, 0, 0)
VARIANT(dot_product, each_filter)
VARIANT(three_taps, each_channel, WEIGHTED_SUM, 3, 1)
VARIANT(five_taps, each_channel, WEIGHTED_SUM, 5, 1)
VARIANT(seven_taps, each_channel, WEIGHTED_SUM, 7, 1)
VARIANT(three_taps_strided, each_channel, WEIGHTED_SUM, 3, 2)
VARIANT(five_taps_strided, each_channel, WEIGHTED_SUM, 5, 2)

static run_function *choose_variant(const omep_channelwise_args *c) {
  const omep_axis *x = &c->in.x;
  if (c->kind != WEIGHTED_SUM)
    return c->kind == MAXIMUM ? maximum : c->kind == SUM ? sum : dot_product;
  if (x->dilation != 1 || x->stride > 2 || c->channels < LANES) return weighted_sum;
  if (x->taps == 3) return x->stride == 1 ? three_taps : three_taps_strided;
  if (x->taps == 5) return x->stride == 1 ? five_taps : five_taps_strided;
  return x->taps == 7 && x->stride == 1 ? seven_taps : weighted_sum;
}

typedef struct {
  const omep_channelwise_args *args;
  run_function *variant;
  omep_range inner;
  int64_t parts;
  bool prefetches;
} channelwise_plan;

INLINE uint32_t first_bits(int64_t count) { return (1u << min_size(max_size(count, 0), 31)) - 1; }

INLINE void prefetch(const float *from, int64_t floats) {
  ROLLED for (int64_t i = 0; i < floats; i += 16) __builtin_prefetch(from + i, 0, 2);
}

/* What a later run will be the first to touch. The CPU cannot foresee the order of a run's loads.
 */
static void prefetch_run(const omep_channelwise_args *c, const run *r) {
  const omep_axis *y = &c->in.y, *x = &c->in.x;
  const int64_t floats = RUN * x->stride * x->step, results = RUN * c->out_pixel;
  const float *window_end = r->corner + (x->taps - 1) * x->dilation * x->step;
  for (int64_t i = max_size(r->rows - y->stride, 0); i < r->rows; i++) {
    prefetch(window_end + i * y->dilation * y->step + PREFETCH_RUNS * floats, floats);
  }
  if (c->out_pixel <= 2 * c->columns) prefetch(r->out + PREFETCH_RUNS * results, results);
  if (c->companion && c->out_pixel == c->columns)
    prefetch(c->companion + (r->out - c->out), results);
}

static void part_of_row(const void *context, int64_t unit) {
  const channelwise_plan *plan = context;
  const omep_channelwise_args *c = plan->args;
  const omep_windows *in = &c->in;
  const int64_t row = unit / plan->parts, first = unit % plan->parts * UNIT_PIXELS;
  const int64_t end = min_size(first + UNIT_PIXELS, in->x.outputs), y = row % in->y.outputs;
  const omep_range taps = inner_taps(&in->y, y);
  const float *from = in->data + row / in->y.outputs * in->image_step +
                      (window_start(&in->y, y) + taps.first * in->y.dilation) * in->y.step;
  float *out = c->out + row * in->x.outputs * c->out_pixel;
  run r = {.weights = c->weights + taps.first * in->x.taps * c->channels,
           .rows = taps.end - taps.first};

  for (int64_t x = first, finished = first; x < end;) {
    r.x = window_start(&in->x, x), r.pixels = min_size(RUN, end - x);
    r.corner = from + r.x * in->x.step, r.out = out + x * c->out_pixel;
    r.inside = first_bits(in->x.size - r.x) & ~first_bits(-r.x);
    if (plan->prefetches) prefetch_run(c, &r);
    plan->variant(c, &r, x < plan->inner.first || x + RUN > plan->inner.end);
    x += r.pixels;
    if ((x - finished) * c->columns >= EPILOGUE_FLOATS || x == end) {
      omep_finish(&c->epilogue, out + finished * c->out_pixel, c->out_pixel,
                  row * in->x.outputs + finished, x - finished, 0, c->columns);
      finished = x;
    }
  }
}

int omep_channelwise(omep_runtime *rt, const omep_channelwise_args *c) {
  const omep_windows *in = &c->in;
  if (output_pixels(in) == 0 || c->columns == 0) return OMEP_OK;
  const bool is_large = in->images * in->y.size * in->x.size * c->channels > FAR_FLOATS;
  const channelwise_plan plan = {c, choose_variant(c), inner_outputs(&in->x),
                                 ceil_div(in->x.outputs, UNIT_PIXELS),
                                 is_large && in->x.step <= 2 * c->channels};
  const int64_t cycles = min_size(in->x.outputs, UNIT_PIXELS) * ceil_div(c->channels, LANES) *
                         (in->y.taps * in->x.taps / 2 + 4);
  omep_parallel(rt, part_of_row, &plan, in->images * in->y.outputs * plan.parts, cycles);
  return OMEP_OK;
}
