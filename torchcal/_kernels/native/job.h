/* What one call hands to a kernel. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT64 };
enum {
    SOFTMAX_SUMS, VECTOR_SUMS, DIVIDE, VECTOR_MAP, PROBABILITY_DOUBTS,
    SPLINE_SUMS, SIGMOID_SUMS, RESIDUAL_SUMS, CLASSWISE_SUMS, KNOT_SUMS, AGAINST_REST, INTERPOLATED_ODDS, FORECAST_SUMS,
    N_KERNELS
};
enum { MOST_SCALES = 32, N_MOMENTS = 5, N_SUMS = 7, N_BIN_SUMS = 6, LONGEST_CHAIN = 6, MOST_LANES = 16 };

/* Scales b, 2b, 4b, ... share one exponential, since exp(2y) = exp(y)^2. */
typedef struct {
    int length, derivatives, members[LONGEST_CHAIN];
    double scale; /* b log2(e) */
} Chain;

typedef struct {
    const char *scores;
    int dtype, probs; /* with probs, the logits are the logarithms of the scores */
    int64_t n, k, row_stride, class_stride; /* strides count elements */
    int64_t extent;                         /* one past the last element that may be read */
    const int64_t *labels;                  /* NULL for soft labels, which bring true_scores */
    const void *true_scores;                /* these and `out` are float64 if the scores are, and otherwise float32 */
    const double *weights; /* NULL means all 1 */

    /* SOFTMAX_SUMS */
    int n_scales, n_derived, n_chains, n_bins; /* the first n_derived scales, which rise, get derivatives; SIGMOID_SUMS has so many problems */
    Chain chains[MOST_SCALES];
    int squares; /* after all other sums come those of slope^2 and slope x curvature, unweighted, for each derived scale */

    /* NULL; or a map's n x k results; or n_derived x 2 x n slopes and curvatures; or, with nothing derived, 3 x n
       confidence, correctness and NLL at the first scale */
    void *out;
    const double *parameters; /* the divisor, or k weights and for VECTOR_SUMS k biases; see also spline.h */
    const double *bias;       /* VECTOR_MAP has these apart, and the depth of a mask */
    double depth;
    int center; /* for SIGMOID_SUMS, whether the features are beta's; for DIVIDE, whether a row has a winner */
} Job;

/* Adds the sums of rows first..last-1 to `sums`. Scratch is zeroed before a thread's first call, and kept after it. */
typedef void Kernel(const Job *job, int64_t first, int64_t last, void *scratch, double *sums);

typedef struct {
    Kernel *kernels[N_KERNELS];
    size_t (*scratch_bytes)(const Job *job, int kernel);
} Kernels;

extern const Kernels portable_floats, portable_doubles, avx2_floats, avx2_doubles, avx512_floats, avx512_doubles;
