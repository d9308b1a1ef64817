/* Whether ONNX Runtime's integer GEMM saturates on this CPU. Its library, MLAS, multiplies uint8
 * by int8 with vpmaddubsw, which clamps the sum of each pair to int16, in the AVX2 and AVX-512
 * kernels that lack VNNI. Its other kernels are exact. */

static bool mlas_saturates_bytes(void) {
  if (!system_cpu_has("avx2") || !system_cpu_has("fma")) return false;
  const bool has_avx512 = system_cpu_has("avx512f") && system_cpu_has("avx512dq") &&
                          system_cpu_has("avx512bw") && system_cpu_has("avx512vl");
  return !system_cpu_has(has_avx512 ? "avx512vnni" : "avxvnni");
}
