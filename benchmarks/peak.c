/* Independent multiply-adds, enough of them to keep every unit busy. Returns how many it did. */
typedef float vector __attribute__((vector_size(VECTOR_BYTES)));
enum { CHAINS = 12 };

double multiply_adds(long steps, float scale, float *sink) {
  vector sums[CHAINS], factor = (vector){0} + scale, term = (vector){0} + *sink;
  for (int i = 0; i < CHAINS; i++) sums[i] = term + (float)i;
  for (long step = 0; step < steps; step++)
#pragma unroll
    for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + term;
  for (int i = 0; i < CHAINS; i++)
    for (unsigned lane = 0; lane < VECTOR_BYTES / 4; lane++) *sink += sums[i][lane];
  return (double)steps * CHAINS * (VECTOR_BYTES / 4);
}
