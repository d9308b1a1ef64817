#define CACHE_TYPE f16
#define ENTRY omep_f16_attention
#include "attention/thin_gemm.h"
