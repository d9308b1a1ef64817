#include "qconv/integer_depthwise.h"

#include "simd/dots.h"

#define CHUNK DEPTHWISE_CHUNK
#define ROWS_PER_WORD (32 / BITS)
#define WORDS ((TAPS_Y + ROWS_PER_WORD - 1) / ROWS_PER_WORD)
#define IN_EACH_ROW(byte) (int32_t)((uint8_t)(byte) * (BITS == 8 ? 0x01010101u : 0x10001u))
/* A block has so many channels at most, and its words stay in the L1 cache. */
#define BLOCK 64
#define BLOCK_COLUMNS (MOST_DEPTHWISE_SPAN / WORDS)

/* One column of pixels under a row of windows. */
typedef int32_t column_words[WORDS][BLOCK];

typedef struct {
  const omep_integer_depthwise_args *args;
  int64_t block_pixels, block_channels, parts;
  const uint8_t *end;
} depthwise_plan;

#ifdef __aarch64__

typedef uint8_t bytes __attribute__((ext_vector_type(CHUNK), aligned(1)));
typedef uint16_t shorts __attribute__((ext_vector_type(CHUNK)));
typedef uint16_t chunk_words __attribute__((ext_vector_type(2 * CHUNK)));
#define ZIP(a, b)                                                                                 \
  __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, \
                          25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)

/* A chunk of channels from so many rows. The word's spare rows will meet weights of 0. */
INLINE void interleave(int32_t *to, const uint8_t *const *from, int count, uint8_t flip) {
  bytes rows[4] = {0};
  UNROLL for (int i = 0; i < count; i++) rows[i] = *(const bytes *)from[i] ^ flip;
  *(chunk_words *)to = BITS == 8 ? ZIP((shorts)ZIP(rows[0], rows[1]), (shorts)ZIP(rows[2], rows[3]))
                                 : CONVERT(ZIP(rows[0], rows[1]), chunk_words);
}

#else

/* x86 widens as it loads, which costs less than shuffles across a vector. */
INLINE void interleave(int32_t *to, const uint8_t *const *from, int count, uint8_t flip) {
  UNROLL for (int at = 0; at < CHUNK; at += LANES) {
    vi32 words = 0;
    UNROLL for (int i = 0; i < count; i++) {
      vi32 row = CONVERT(load_u8(from[i] + at, LANES), vi32);
      PIN(row);
      words |= row << i * BITS;
    }
    store_i32(to + at, LANES, words ^ IN_EACH_ROW(flip));
  }
}

#endif

/* So many columns, from one pixel of each row on. A row of padding has a step of 0. If `end` is not
 * null, a whole chunk might reach past it. */
INLINE void interleave_columns(column_words *to, int64_t count, const uint8_t **rows,
                               const int64_t *steps, int64_t channels, uint8_t flip,
                               const uint8_t *end) {
  ROLLED for (int64_t x = 0; x < count; x++) {
    ROLLED for (int64_t channel = 0; channel < channels; channel += CHUNK) {
      const uint8_t *from[TAPS_Y];
      uint8_t last[TAPS_Y][CHUNK];
      UNROLL for (int i = 0; i < TAPS_Y; i++) {
        from[i] = rows[i] + channel;
        if (end && steps[i] && end - from[i] < CHUNK)
          from[i] = __builtin_memcpy(last[i], from[i], end - from[i]);
      }
      UNROLL for (int i = 0; i < TAPS_Y; i += ROWS_PER_WORD) {
        interleave(to[x][i / ROWS_PER_WORD] + channel, from + i,
                   min_size(TAPS_Y - i, ROWS_PER_WORD), flip);
      }
    }
    UNROLL for (int i = 0; i < TAPS_Y; i++) rows[i] += steps[i];
  }
}

/* The columns from `x` on that a row of windows covers, for a block of channels. */
static void fill_columns(const depthwise_plan *plan, column_words *to, int64_t row, int64_t x,
                         int64_t count, int64_t channel, int64_t channels) {
  const omep_integer_depthwise_args *c = plan->args;
  const omep_windows *in = &c->in;
  const int64_t before = min_size(max_size(-x, 0), count);
  const int64_t inside = max_size(min_size(in->x.size - x, count) - before, 0);
  uint8_t padding[BLOCK];
  __builtin_memset(padding, *c->zero, BLOCK);
  const uint8_t *corner = (const uint8_t *)in->data + row / in->y.outputs * in->image_step +
                          (x + before) * c->channels + channel;
  const uint8_t *rows[TAPS_Y];
  int64_t steps[TAPS_Y], y = window_start(&in->y, row % in->y.outputs);
  bool is_at_end = false;
  UNROLL for (int i = 0; i < TAPS_Y; i++, y += in->y.dilation) {
    steps[i] = is_inside(&in->y, y) ? c->channels : 0;
    rows[i] = steps[i] ? corner + y * in->y.step : padding;
    is_at_end |= channels % CHUNK && steps[i] && plan->end - rows[i] < inside * steps[i] + BLOCK;
  }
  if (is_at_end) interleave_columns(to + before, inside, rows, steps, channels, c->flip, plan->end);
  else if (c->flip) interleave_columns(to + before, inside, rows, steps, channels, 128, 0);
  else interleave_columns(to + before, inside, rows, steps, channels, 0, 0);

  const vi32 zeros = IN_EACH_ROW(*c->zero ^ c->flip);
  ROLLED for (int64_t i = before ? 0 : inside; i < count; i += i + 1 == before ? inside + 1 : 1) {
    FOR_WHOLE_VECTORS(at, 0, WORDS * BLOCK, { store_i32(to[i][0] + at, n, zeros); })
  }
}

static void sum_windows(const omep_integer_depthwise_args *c, int32_t (*sums)[BLOCK],
                        const column_words *columns, int64_t pixels, int64_t channel,
                        int64_t channels) {
  const int64_t padded = round_up(c->channels, CHUNK);
  const int64_t stride = c->in.x.stride * WORDS * BLOCK,
                dilation = c->in.x.dilation * WORDS * BLOCK;
  ROLLED for (int64_t i = 0; i < channels; i += LANES) {
    const vi32 start = load_i32(c->start + channel + i, LANES);
    vi32 weights[TAPS_X * WORDS];
    UNROLL for (int tap = 0; tap < TAPS_X * WORDS; tap++) {
      weights[tap] = load_i32(c->weights + tap * padded + channel + i, LANES);
    }
    const int32_t *from = columns[0][0] + i;
    _Pragma("clang loop unroll_count(2)") for (int64_t p = 0; p < pixels; p++, from += stride) {
      vi32 sum = start;
      UNROLL for (int tap = 0; tap < TAPS_X * WORDS; tap++) {
        const vi32 words = load_i32(from + tap / WORDS * dilation + tap % WORDS * BLOCK, LANES);
        sum = (BITS == 8 ? dot_bytes : dot_shorts)(sum, words, weights[tap]);
      }
      store_i32(sums[p] + i, LANES, sum);
    }
  }
}

static void part_of_row(const void *context, int64_t unit) {
  const depthwise_plan *plan = context;
  const omep_integer_depthwise_args *c = plan->args;
  const omep_axis *across = &c->in.x;
  const int64_t row = unit / plan->parts, x = unit % plan->parts * plan->block_pixels;
  const int64_t pixels = min_size(plan->block_pixels, across->outputs - x);
  const int64_t count = (pixels - 1) * across->stride + (TAPS_X - 1) * across->dilation + 1;
  const int64_t first = row * across->outputs + x;
  column_words columns[BLOCK_COLUMNS] ALIGNED;
  int32_t sums[BLOCK_COLUMNS][BLOCK] ALIGNED;
  ASSERT(count <= BLOCK_COLUMNS);
  for (int64_t channel = 0; channel < c->channels; channel += plan->block_channels) {
    const int64_t channels = min_size(plan->block_channels, c->channels - channel);
    fill_columns(plan, columns, row, window_start(across, x), count, channel, channels);
    sum_windows(c, sums, columns, pixels, channel, channels);
    if (!c->out) {
      omep_finish(&c->epilogue, sums, BLOCK, first, pixels, channel, channels);
      continue;
    }
    int32_t *out = c->out + first * c->channels + channel;
    for (int64_t p = 0; p < pixels; p++)
      __builtin_memcpy(out + p * c->channels, sums[p], channels * sizeof *out);
  }
}

int FUNCTION(omep_runtime *rt, const omep_integer_depthwise_args *c) {
  const omep_windows *in = &c->in;
  if (output_pixels(in) == 0) return OMEP_OK;
  const int64_t most = (BLOCK_COLUMNS - (TAPS_X - 1) * in->x.dilation - 1) / in->x.stride + 1;
  depthwise_plan plan = {c, even_part(in->x.outputs, most, 1),
                         even_part(c->channels, BLOCK, CHUNK)};
  plan.parts = ceil_div(in->x.outputs, plan.block_pixels);
  plan.end = (const uint8_t *)in->data + in->images * in->y.size * in->x.size * c->channels;
  const int64_t cycles = plan.block_pixels * ceil_div(c->channels, LANES) * (TAPS_X * WORDS + 5);
  omep_parallel(rt, part_of_row, &plan, in->images * in->y.outputs * plan.parts, cycles);
  return OMEP_OK;
}
