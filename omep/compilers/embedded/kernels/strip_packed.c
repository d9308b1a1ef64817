#define STRIP_NAME omep_strip_packed
#include "strip_template.h"
