#define STRIP_NAME omep_strip_strided
#define STRIP_IS_PACKED false
#include "strip_template.h"
