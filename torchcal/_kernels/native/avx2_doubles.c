/* The same kernels, for float64. */
#define DOUBLE
#include "avx2.c"
