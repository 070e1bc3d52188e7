/* The same kernels, for float64. */
#define DOUBLE
#include "avx512.c"
