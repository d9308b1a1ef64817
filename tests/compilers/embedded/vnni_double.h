/* A test double of VNNI: kernels take their branch for it, with the exact dot product of dots.h in
 * place of the instruction. */
#include "simd/dots.h"

#ifndef VNNI
#define VNNI ""
#endif
