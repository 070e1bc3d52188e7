/* The kernels for any processor: SSE2 on x86-64, NEON on Arm. */
#define W 4
#define KERNELS portable_kernels
#include "kernels.h"
