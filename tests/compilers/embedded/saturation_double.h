/* A test double of an ORT that saturates, as on a CPU without VNNI, whatever the host is. */
#include "region_abi.h"

/* There is always at least one thread. */
#define saturates_bytes threads
