/* The kernels for any processor: SSE2 on x86-64, NEON on Arm. */
#define VECTOR_BYTES 16
#define KERNELS BY_PRECISION(portable_floats, portable_doubles)
#include "kernels.h"
