/* The kernels for AVX-512. */
#include "job.h"
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c")
#endif

#define VECTOR_BYTES 64
#define KERNELS BY_PRECISION(avx512_floats, avx512_doubles)
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
