/* The kernels for AVX2. */
#include "job.h"
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define VECTOR_BYTES 32
#define KERNELS BY_PRECISION(avx2_floats, avx2_doubles)
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
