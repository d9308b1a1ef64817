#define STRIP_NAME omep_strip_packed
#include "gemm/strip_template.h"
