#define CACHE_TYPE bf16
#define ENTRY omep_bf16_attention
#include "attention/thin_gemm.h"
