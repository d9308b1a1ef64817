#include "gemm/crossed.h"

#include "runtime/workers.h"

#define ROWS 5
#define FEWEST_ROWS 45
#define BLOCK_ROWS 260
/* The scaled rows of a block that one block of B will finish. They stay in the L2 cache. */
#define NEAR_FLOATS 12288
/* A row is crossed if the weights hear this share of its squares. Its errors are then at most
 * eight times the usual ones. */
#define LEAST_HEARD 0x1p-6f

/* Five rows of A. */
typedef struct {
  bool is_crossed;
  float factors[ROWS], own_terms[ROWS][TILE_VECTORS];
  /* [round][row][step] */
  float values[] ALIGNED;
} scaled_strip;

/* What a worker keeps from one unit to the next. */
typedef struct {
  /* Which block it is. */
  int64_t end_row;
  char strips[] ALIGNED;
} scaled_block;

typedef struct {
  omep_gemm_plan blocks;
  const omep_crossed_args *args;
  crossed_notes notes;
  int64_t strip_bytes;
} crossed_plan;

typedef struct {
  const char *next;
  int64_t step;
} stream;

/* One strip, times the whole panels of one block of B. */
typedef struct {
  const scaled_strip *strip;
  const float *a, *b, *factors, *own_terms, *companion;
  float *c;
  int64_t b_panel, c_row, depth, panels;
  bool is_first, is_last;
  /* Each round fetches once from both. The first starts anew for each panel. */
  stream later_b, later_a;
} tile_job;

INLINE float total(vf32 x) { return ACROSS_LANES(add_f32, x)[0]; }

static void scale_strip(scaled_strip *strip, const float *a, int64_t a_row, int64_t depth,
                        const float *strengths) {
  vf32 squares[ROWS] = {0}, heard[ROWS] = {0}, scales[ROWS], terms[ROWS] = {0};
  ROLLED for (int64_t k = 0; k < depth; k += ROUND) {
    const vf32 strength = load_f32(strengths + k, LANES);
    UNROLL for (int row = 0; row < ROWS; row++) {
      const vf32 value = load_f32(a + row * a_row + k, LANES), square = value * value;
      squares[row] += square;
      heard[row] += square * strength;
    }
  }
  vf32 sums = 1.f, heard_sums = 1.f;
  UNROLL for (int row = 0; row < ROWS; row++) {
    sums[row] = total(squares[row]), heard_sums[row] = total(heard[row]);
  }
  const vbool suits = (sums > 0x1p-80f) & (sums < 0x1p80f) & (heard_sums >= sums * LEAST_HEARD);
  if (!(strip->is_crossed = __builtin_reduce_and(suits))) return;

  const vi32 exponents = (((vi32)(sums * (1 / (depth * SCALED_SQUARE))) >> 23) - 126) >> 1;
  store_f32(strip->factors, ROWS, (vf32)((127 + exponents) << 23));
  UNROLL for (int row = 0; row < ROWS; row++) scales[row] = ((vf32)((127 - exponents) << 23))[row];
  ROLLED for (int64_t k = 0; k < depth; k += ROUND) {
    UNROLL for (int row = 0; row < ROWS; row++) {
      const vf32 value = load_f32(a + row * a_row + k, LANES) * scales[row];
      store_f32(strip->values + k * ROWS + row * ROUND, LANES, value);
      terms[row] += value * value.s10325476;
    }
  }
  UNROLL for (int row = 0; row < ROWS; row++) {
    strip->own_terms[row][0] = terms[row].s0 - terms[row].s4;
    strip->own_terms[row][1] = terms[row].s2 - terms[row].s6;
  }
}

typedef vf32 tile_sums[ROWS][TILE_VECTORS];

/* Ten sums and four weights leave two registers. From C, the compiler would spill. */
#define MULTIPLY_ROW(add, multiply_add)                                                           \
  __asm__ volatile("vbroadcastss %[a0], %[x]; vbroadcastss %[a1], %[y];"                          \
                   "vfmadd231ps %[p0], %[x], %[plain]; vfmadd231ps %[p1], %[y], %[plain];"        \
                   add " %[c1], %[x], %[x];" add " %[c0], %[y], %[y];"                            \
                   multiply_add " %[x], %[y], %[crossed]"                                         \
                   : [plain] "+x"(sums[row][1 - crossed]), [crossed] "+x"(sums[row][crossed]),    \
                     [x] "=&x"(x), [y] "=&x"(y)                                                   \
                   : [a0] "m"(a[row * ROUND]), [a1] "m"(a[row * ROUND + 1]), [p0] "x"(p0),        \
                     [p1] "x"(p1), [c0] "x"(c0), [c1] "x"(c1)                                     \
                   : "memory")

INLINE void multiply_pair(tile_sums sums, const float *a, const float *b, int crossed, bool adds) {
  const float *p = b + (1 - crossed) * LANES, *c = b + crossed * LANES;
  const vf32 p0 = load_f32(p, LANES), p1 = load_f32(p + PANEL, LANES);
  const vf32 c0 = load_f32(c, LANES), c1 = load_f32(c + PANEL, LANES);
  vf32 x, y;
  UNROLL for (int row = 0; row < ROWS; row++) {
    if (adds) MULTIPLY_ROW("vaddps", "vfmadd231ps");
    else MULTIPLY_ROW("vsubps", "vfnmadd231ps");
  }
}

INLINE void start_sums(tile_sums sums, const tile_job *job, int64_t column) {
  const float *c = job->c + column;
  if (job->is_first) {
    UNROLL for (int row = 0; row < ROWS; row++) {
      __builtin_prefetch(c + row * job->c_row);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        const vf32 of_columns = load_f32(job->own_terms + column + v * LANES, LANES);
        sums[row][v] = -of_columns - job->strip->own_terms[row][v];
      }
    }
  } else {
    UNROLL for (int row = 0; row < ROWS; row++) {
      __builtin_prefetch(c + (row + ROWS) * job->c_row);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        sums[row][v] = load_f32(c + row * job->c_row + v * LANES, LANES);
      }
    }
  }
  UNROLL for (int row = 0; row < ROWS; row++) {
    if (job->companion) __builtin_prefetch(job->companion + column + row * job->c_row);
  }
}

INLINE void store_sums(tile_sums sums, const tile_job *job, int64_t column) {
  if (job->is_last) {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      const vf32 factors = load_f32(job->factors + column + v * LANES, LANES);
      UNROLL for (int row = 0; row < ROWS; row++) {
        sums[row][v] = sums[row][v] * job->strip->factors[row] * factors;
      }
    }
  }
  float *c = job->c + column;
  const int64_t c_row = job->c_row;
  UNROLL for (int row = 0; row < ROWS; row++, c += c_row) {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) store_f32(c + v * LANES, LANES, sums[row][v]);
  }
}

static __attribute__((noinline)) void multiply_tiles(const tile_job *job) {
  const int64_t b_step = job->later_b.step, a_step = job->later_a.step;
  const char *later_a = job->later_a.next;
  ROLLED for (int64_t panel = 0; panel < job->panels; panel++) {
    tile_sums sums;
    start_sums(sums, job, panel * PANEL);
    const float *a = job->a, *b = job->b + panel * job->b_panel, *end = b + job->depth * PANEL;
    const char *later_b = job->later_b.next + panel * job->b_panel * sizeof *b;
    ROLLED do {
      __builtin_prefetch(later_b, 0, 2), later_b += b_step;
      __builtin_prefetch(later_a, 0, 2), later_a += a_step;
      KEEP_IN_REGISTER(b);
      UNROLL for (int pair = 0; pair < ROUND / 2; pair++) {
        multiply_pair(sums, a + 2 * pair, b + 2 * pair * PANEL, pair % 2, pair < 2);
      }
      a += ROWS * ROUND, b += ROUND * PANEL;
    } while (b != end);
    store_sums(sums, job, panel * PANEL);
  }
}

static void unscale(float *c, int64_t c_row, int64_t rows, const float *factors, int64_t columns) {
  for (int64_t row = 0; row < rows; row++, c += c_row) {
    FOR_VECTORS(i, 0, columns, store_f32(c + i, n, load_f32(c + i, n) * load_f32(factors + i, n));)
  }
}

/* The same job without the identity, for some of its columns. */
static void multiply_plainly(const tile_job *job, const float *a, int64_t a_row, int64_t rows,
                             int64_t column, int64_t columns) {
  const float *b = job->b + column / PANEL * job->b_panel;
  const omep_strip plain = {.a = a, .a_row = a_row, .b = b, .b_panel = job->b_panel,
                            .c = job->c + column, .c_row = job->c_row, .depth = job->depth,
                            .accumulate = !job->is_first, .ahead = (const char *)b};
  omep_strip_packed(&plain, rows, columns);
  if (job->is_last) unscale(plain.c, plain.c_row, rows, job->factors + column, columns);
}

/* The part of the depth that starts at `k`, for one block. */
static void multiply_strips(const crossed_plan *plan, const omep_gemm_block *block, int64_t k,
                            tile_job *job, scaled_block *scaled, bool scales) {
  const omep_crossed_args *args = plan->args;
  const omep_gemm_args *g = &args->product;
  for (int64_t row = 0, rows; row < block->rows; row += rows) {
    /* A last row would be slow alone, so it joins the strip before in a plain product. */
    rows = block->rows - row <= ROWS + 1 ? block->rows - row : ROWS;
    scaled_strip *strip = (scaled_strip *)(scaled->strips + row / ROWS * plan->strip_bytes);
    const float *a = block->a + row * g->a_row;
    if (scales && rows == ROWS) scale_strip(strip, a, g->a_row, g->depth, plan->notes.strengths);
    job->c = block->c + row * g->c_row;
    int64_t done = 0;
    if (rows == ROWS && strip->is_crossed) {
      job->strip = strip, job->a = strip->values + k * ROWS;
      if (job->is_last && args->companion) job->companion = args->companion + (job->c - g->c);
      job->later_a.next = scales ? (const char *)(a + 2 * ROWS * g->a_row)
                                 : (const char *)job->a + plan->strip_bytes;
      multiply_tiles(job);
      job->later_b.next += job->depth / ROUND * job->later_b.step;
      done = job->panels * PANEL;
    }
    if (done < block->columns) {
      multiply_plainly(job, a + k, g->a_row, rows, done, block->columns - done);
    }
    if (job->is_last) {
      omep_finish(&args->epilogue, job->c, g->c_row, block->row + row, rows, block->column,
                  block->columns);
    }
  }
}

/* The bytes from one fetch to the next, if several passes share these floats of each round. */
INLINE int64_t fetch_step(int64_t floats, int64_t passes) {
  return min_size(ceil_div(floats * sizeof(float), max_size(passes, 1)), 64);
}

static void multiply_block(const void *context, int64_t unit, float *scratch) {
  const crossed_plan *plan = context;
  const omep_gemm_args *g = plan->blocks.gemm;
  const omep_gemm_block block = omep_gemm_block_at(&plan->blocks, unit);
  scaled_block *scaled = (scaled_block *)scratch;
  const bool is_new = scaled->end_row != block.row + block.rows;
  scaled->end_row = block.row + block.rows;
  for (int64_t k = 0; k < g->depth; k += plan->blocks.block_depth) {
    tile_job job = {
        .b = block.b + k * PANEL, .b_panel = g->depth * PANEL, .panels = block.columns / PANEL,
        .factors = plan->notes.factors + block.column,
        .own_terms = plan->notes.own_terms + block.column,
        .c_row = g->c_row, .depth = min_size(plan->blocks.block_depth, g->depth - k),
    };
    job.is_first = k == 0, job.is_last = k + job.depth == g->depth;
    const float *later = job.is_last ? omep_gemm_weights_after(g, &block) : job.b + job.depth * PANEL;
    job.later_b = (stream){(const char *)later, fetch_step(ROUND * PANEL, block.rows / ROWS)};
    job.later_a.step = fetch_step(ROUND * ROWS, job.panels);
    multiply_strips(plan, &block, k, &job, scaled, is_new && k == 0);
  }
}

static void unscale_and_finish(const omep_arg *args, void *tile, int64_t tile_row, int64_t row,
                               int64_t row_end, int64_t first, int64_t end) {
  const crossed_plan *plan = args->pointer;
  unscale(tile, tile_row, row_end - row, plan->notes.factors + first, end - first);
  omep_finish(&plan->args->epilogue, tile, tile_row, row, row_end - row, first, end - first);
}

int omep_crossed(omep_runtime *rt, const omep_crossed_args *args) {
  const omep_gemm_args *g = &args->product;
  crossed_plan plan = {{g}, args, notes_at(args->notes, g->depth, g->columns),
                       round_up(sizeof(scaled_strip) + ROWS * g->depth * sizeof(float), 64)};
  if (g->rows < FEWEST_ROWS || !*plan.notes.may_cross) {
    omep_gemm_args plain = *g;
    plain.epilogue = (omep_loop){unscale_and_finish, &(omep_arg){&plan}};
    return omep_gemm(rt, &plain);
  }
  plan.blocks.block_depth = even_part(g->depth, GEMM_BLOCK_DEPTH, 2 * ROUND);
  plan.blocks.block_columns = min_size(GEMM_BLOCK_FLOATS / plan.blocks.block_depth, 512);
  const bool is_one_block = g->columns * g->depth <= GEMM_BLOCK_FLOATS;
  plan.blocks.block_rows = is_one_block ? max_size(NEAR_FLOATS / g->depth, 4 * ROWS) : BLOCK_ROWS;
  const omep_work work = omep_gemm_divide(rt, &plan.blocks, ROWS, PANEL);
  const int64_t bytes = sizeof(scaled_block) + plan.blocks.block_rows / ROWS * plan.strip_bytes;
  return omep_parallel_with_scratch(rt, multiply_block, &plan, work.units, work.cycles,
                                    bytes / sizeof(float));
}
