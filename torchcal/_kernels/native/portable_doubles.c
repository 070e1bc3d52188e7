/* The same kernels, for float64. */
#define DOUBLE
#include "portable.c"
