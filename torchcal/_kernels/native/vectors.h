/* Arithmetic on vectors of W floats, in the vector extensions of GCC and Clang. W is 4, 8 (AVX2) or 16 (AVX-512). */
#include "job.h"
#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_LANE for (int lane = 0; lane < W; lane++)
#define EACH_STEP UNROLLED for (int step = 1; step < W; step *= 2)

typedef float vf __attribute__((vector_size(4 * W)));
typedef int32_t vi __attribute__((vector_size(4 * W)));
typedef uint32_t vu __attribute__((vector_size(4 * W)));
typedef uint16_t vh __attribute__((vector_size(2 * W)));

/* EVEN and ODD take every other lane of two vectors. In AVX2 they stay within halves, which LOW and HIGH then join. */
#if W == 16
#define LANES ((vi){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif W == 8
#define LANES ((vi){0, 1, 2, 3, 4, 5, 6, 7})
#define EVEN 0, 2, 8, 10, 4, 6, 12, 14
#define ODD 1, 3, 9, 11, 5, 7, 13, 15
#define LOW 0, 1, 2, 3, 8, 9, 10, 11
#define HIGH 4, 5, 6, 7, 12, 13, 14, 15
#else
#define LANES ((vi){0, 1, 2, 3})
#define EVEN 0, 2, 4, 6
#define ODD 1, 3, 5, 7
#endif
#if W != 8
#define LOW EVEN
#define HIGH ODD
#endif

#ifdef __clang__
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define SHUFFLE(a, b, order) __builtin_shuffle(a, b, (vi){order})
#endif

#define TOGETHER 4
#define LN_2 0.693147180559945309f
#define LOG2_E 1.44269504088896341f
#define LOWEST_EXPONENT -127.0f /* whose power comes out as exactly 0 */

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

/* b where either is NaN. */
INLINE vf larger(vf a, vf b) {
#if W == 16
    return _mm512_max_ps(a, b);
#elif W == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vf smaller(vf a, vf b) {
#if W == 16
    return _mm512_min_ps(a, b);
#elif W == 8
    return _mm256_min_ps(a, b);
#else
    return choose(a < b, a, b);
#endif
}

/* A bit for each lane that is set. */
INLINE unsigned lanes_of(vi mask) {
#if W == 16
    return _mm512_movepi32_mask((__m512i)mask);
#elif W == 8
    return _mm256_movemask_ps((__m256)mask);
#else
    return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

/* The two halves into which one of the log2(W) steps of a transposition deals the lanes of a and b. */
INLINE vf firsts(vf a, vf b, int step) { return step == W / 2 ? SHUFFLE(a, b, LOW) : SHUFFLE(a, b, EVEN); }
INLINE vf seconds(vf a, vf b, int step) { return step == W / 2 ? SHUFFLE(a, b, HIGH) : SHUFFLE(a, b, ODD); }

/* The maximum, or the sum, of a vector's lanes, in every lane. */
INLINE vf max_of_lanes(vf v) {
    EACH_STEP v = larger(firsts(v, v, step), seconds(v, v, step));
    return v;
}

INLINE vf sum_of_lanes(vf v) {
    EACH_STEP v = firsts(v, v, step) + seconds(v, v, step);
    return v;
}

/* Lane i is the sum of the lanes of v[i * stride]. */
INLINE vf sums_of_vectors(const vf *v, int stride) {
    vf folded[W];
    UNROLLED EACH_LANE folded[lane] = v[lane * stride];
    EACH_STEP UNROLLED for (int i = 0; i < W / 2 / step; i++)
        folded[i] = firsts(folded[2 * i], folded[2 * i + 1], step) + seconds(folded[2 * i], folded[2 * i + 1], step);
    return folded[0];
}

INLINE void transpose(vf v[W]) {
    EACH_STEP {
        vf next[W];
        UNROLLED for (int i = 0; i < W / 2; i++) {
            next[i] = firsts(v[2 * i], v[2 * i + 1], step);
            next[i + W / 2] = seconds(v[2 * i], v[2 * i + 1], step);
        }
        UNROLLED EACH_LANE v[lane] = next[lane];
    }
}

/* Replaces `count` values of y < 127 by 2^y = 2^n p(y - n), where n is the nearest integer. NaN stays.
   p is a minimax fit with p(0) = 1, good to 9e-8. The values take each step together, so that none waits for itself. */
INLINE void powers_of_two(vf *y, int count) {
    const float shift = 0x1.8p23f + 127; /* leaves n + 127 in the low bits */
    const float coefficients[] = {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
    vf n[TOGETHER], p[TOGETHER];
    UNROLLED for (int i = 0; i < count; i++) n[i] = (y[i] = larger(splat(LOWEST_EXPONENT), y[i])) + shift;
    UNROLLED for (int i = 0; i < count; i++) y[i] -= n[i] - shift, p[i] = splat(0.00132647296f);
    UNROLLED for (int c = 0; c < 5; c++) UNROLLED for (int i = 0; i < count; i++) p[i] = p[i] * y[i] + coefficients[c];
    UNROLLED for (int i = 0; i < count; i++) y[i] = p[i] * (vf)((vu)n[i] << 23);
}

/* ln x for normal x > 0. With x = 2^e m and m near 1, ln m = 2 atanh((m - 1) / (m + 1)). NaN stays. */
INLINE vf logarithm(vf x) {
    vi e = (vi)((vu)x - 0x3f3504f3u) >> 23;
    vf m = (vf)((vu)x - ((vu)e << 23)), s = (m - 1) / (m + 1), q = s * s;
    vf series = 2 * s * (1 + q * (1 / 3.f + q * (1 / 5.f + q * (1 / 7.f + q * (1 / 9.f)))));
    return __builtin_convertvector(e, vf) * LN_2 + series + (x - x);
}

/* W stored values as floats. float16's mask, its minimum, is an ordinary float32, so it becomes -inf here. */
INLINE vf widen(const char *stored, int dtype) {
    vf value;
    vh halves;
    if (dtype == FLOAT32) {
        memcpy(&value, stored, sizeof value);
        return value;
    }
    memcpy(&halves, stored, sizeof halves);
#if W == 16
    vu bits = (vu)_mm512_cvtepu16_epi32((__m256i)halves);
    value = _mm512_cvtph_ps((__m256i)halves);
#elif W == 8
    vu bits = (vu)_mm256_cvtepu16_epi32((__m128i)halves);
    value = _mm256_cvtph_ps((__m128i)halves);
#else
    vu bits = __builtin_convertvector(halves, vu);
    vu size = (bits & 0x7fff) << 13, special = (vu)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
    value = (vf)((vu)((vf)size * 0x1p112f) | special | (bits & 0x8000) << 16);
#endif
    return dtype == BFLOAT16 ? (vf)(bits << 16) : choose(value == -65504.0f, splat(-INFINITY), value);
}
