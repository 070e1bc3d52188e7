/* Arithmetic on vectors of W reals, in the vector extensions of GCC and Clang.

   A vector has VECTOR_BYTES: 16, 32 (AVX2) or 64 (AVX-512). A real is a float, or with DOUBLE a double. */
#include "job.h"
#include <float.h>
#include <math.h>
#include <string.h>

#ifdef DOUBLE
typedef double real;
typedef int64_t whole;
typedef uint64_t real_bits;
#define W (VECTOR_BYTES / 8)
#define BY_PRECISION(single, twice) twice
#else
typedef float real;
typedef int32_t whole;
typedef uint32_t real_bits;
#define W (VECTOR_BYTES / 4)
#define BY_PRECISION(single, twice) single
#endif

#define FRACTION_BITS BY_PRECISION(23, 52)
#define EXPONENT_BIAS BY_PRECISION(127, 1023)
#define TINY BY_PRECISION(FLT_MIN, DBL_MIN)

#if VECTOR_BYTES == 64
#define INTRINSIC(name) BY_PRECISION(_mm512_##name##_ps, _mm512_##name##_pd)
#elif VECTOR_BYTES == 32
#define INTRINSIC(name) BY_PRECISION(_mm256_##name##_ps, _mm256_##name##_pd)
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_LANE for (int lane = 0; lane < W; lane++)
#define EACH_STEP UNROLLED for (int step = 1; step < W; step *= 2)

typedef real vf __attribute__((vector_size(VECTOR_BYTES)));
typedef whole vi __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits vu __attribute__((vector_size(VECTOR_BYTES)));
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
#elif W == 4
#define LANES ((vi){0, 1, 2, 3})
#define EVEN 0, 2, 4, 6
#define ODD 1, 3, 5, 7
#else
#define LANES ((vi){0, 1})
#define EVEN 0, 2
#define ODD 1, 3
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
#define LN_2 ((real)0.693147180559945309)
#define LOG2_E ((real)1.44269504088896341)
#define ROOT_2 ((real)1.41421356237309505)
#define LOWEST_EXPONENT ((real)-EXPONENT_BIAS) /* whose power comes out as exactly 0 */

INLINE vf splat(real x) { return x - (vf){0}; }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

/* b where either is NaN. */
INLINE vf larger(vf a, vf b) {
#ifdef INTRINSIC
    return INTRINSIC(max)(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vf smaller(vf a, vf b) {
#ifdef INTRINSIC
    return INTRINSIC(min)(a, b);
#else
    return choose(a < b, a, b);
#endif
}

/* A bit for each lane that is set. */
INLINE unsigned lanes_of(vi mask) {
#if VECTOR_BYTES == 64
    return BY_PRECISION(_mm512_movepi32_mask, _mm512_movepi64_mask)((__m512i)mask);
#elif VECTOR_BYTES == 32
    return INTRINSIC(movemask)((vf)mask);
#else
    unsigned lanes = 0;
    UNROLLED EACH_LANE lanes |= mask[lane] & 1 << lane;
    return lanes;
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

/* A minimax polynomial for 2^x on [-1/2, 1/2] with p(0) = 1, from its highest power. */
#ifdef DOUBLE /* Good to 6e-16. */
static const real POWER_TERMS[] = {7.070977866508138e-09,  1.0205905413765595e-07, 1.3215451633221434e-06, 1.5252672924850737e-05,
                                   0.00015403530424776529, 0.0013333558200794592,  0.009618129107618665,   0.05550410866465167,
                                   0.24022650695910075,    0.6931471805599462,     1};
#else /* Good to 9e-8. */
static const real POWER_TERMS[] = {0.00132647296f, 0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
#endif

/* Replaces `count` values of y < EXPONENT_BIAS by 2^y = 2^n p(y - n), where n is the nearest integer. NaN stays.
   The values take each step together, so that none waits for itself. */
INLINE void powers_of_two(vf *y, int count) {
    const real shift = 3 * (real)((real_bits)1 << (FRACTION_BITS - 1)) + EXPONENT_BIAS; /* leaves n + bias in the low bits */
    vf n[TOGETHER], p[TOGETHER];
    UNROLLED for (int i = 0; i < count; i++) n[i] = (y[i] = larger(splat(LOWEST_EXPONENT), y[i])) + shift;
    UNROLLED for (int i = 0; i < count; i++) y[i] -= n[i] - shift, p[i] = splat(POWER_TERMS[0]);
    UNROLLED for (size_t c = 1; c < sizeof POWER_TERMS / sizeof(real); c++)
        UNROLLED for (int i = 0; i < count; i++) p[i] = p[i] * y[i] + POWER_TERMS[c];
    UNROLLED for (int i = 0; i < count; i++) y[i] = p[i] * (vf)((vu)n[i] << FRACTION_BITS);
}

/* ln((1 + s) / (1 - s)) = 2 (s + s^3 / 3 + ...), for |s| < 0.172. */
INLINE vf twice_atanh(vf s) {
    const int last = BY_PRECISION(9, 19);
    vf series = splat((real)2 / last), square = s * s;
    UNROLLED for (int power = last - 2; power > 0; power -= 2) series = series * square + (real)2 / power;
    return series * s;
}

/* ln x for normal x > 0. With x = 2^e m and m near 1, ln m = 2 atanh((m - 1) / (m + 1)). NaN stays. */
INLINE vf logarithm(vf x) {
    vi e = (vi)((vu)x - (vu)splat(ROOT_2 / 2)) >> FRACTION_BITS;
    vf m = (vf)((vu)x - ((vu)e << FRACTION_BITS));
    return __builtin_convertvector(e, vf) * LN_2 + twice_atanh((m - 1) / (m + 1)) + (x - x);
}

INLINE vf reals_at(const void *stored) {
    vf values;
    memcpy(&values, stored, sizeof values);
    return values;
}

#ifdef DOUBLE
INLINE int bytes_of(int dtype) { return (void)dtype, 8; }
INLINE vf widen(const char *stored, int dtype) { return (void)dtype, reals_at(stored); }
#else
INLINE int bytes_of(int dtype) { return dtype == FLOAT32 ? 4 : 2; }

/* W stored values as floats. float16's mask, its minimum, is an ordinary float32, so it becomes -inf here. */
INLINE vf widen(const char *stored, int dtype) {
    if (dtype == FLOAT32) return reals_at(stored);
    vf value;
    vh halves;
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
#endif
