/* All the kernels, compiled for each instruction set and precision. */
#include "rows.h"

#ifndef DOUBLE
#include "maps.h"
#endif
#include "sums.h"

#include "classes.h"
#include "sigmoid.h"
#include "spline.h"

#include "columns.h"

static size_t scratch_bytes(const Job *job, int kernel) {
    if (kernel == SIGMOID_SUMS || kernel == INTERPOLATED_ODDS || kernel == FORECAST_SUMS) return 0;
    if (kernel == AGAINST_REST) return (2 * job->k + W) * sizeof(vf);
    if (kernel >= SPLINE_SUMS) return SPLINE_BUFFERS * (job->k / W + 1) * sizeof(vf);
    size_t buffers = (kernel == VECTOR_SUMS ? 6 : kernel == VECTOR_MAP ? 2 : 1) * buffer_length(job) + W;
    return (buffers + (size_t)(W + 1) * job->n_scales * N_MOMENTS) * sizeof(vf);
}

const Kernels KERNELS = {
    {softmax_sums, vector_sums, BY_PRECISION(divide, NULL), BY_PRECISION(vector_map, NULL), probability_doubts, spline_sums,
     sigmoid_sums, residual_sums, classwise_sums, knot_sums, against_rest, interpolated_odds, forecast_sums},
    scratch_bytes};
