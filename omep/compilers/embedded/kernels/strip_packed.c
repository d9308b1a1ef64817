#define STRIP_NAME omep_strip_packed
#define STRIP_IS_PACKED true
#include "strip_template.h"
