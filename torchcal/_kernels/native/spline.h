/* A spline's NLL and gradient on many classes, a row at a time. _fitting/spline_features.py has the formulas.

   parameters: scale, smoothing, the curve's 1 + N_BUMPS coefficients, and k offsets, k biases and k slopes.
   sums: the NLL, the same after smoothing, the gradient in the curve, and in each class's bias and slope.
   With `out` there are no labels and no sums: it gets the n x k calibrated logits of rows that have no mask. */
#define N_BUMPS 10
#define REACH ((real)3.2)
#define SPACING (2 * REACH / (N_BUMPS - 1))
#define SPLINE_BUFFERS 9
#define SPLINE_ROWS 32 /* that are summed as reals */

INLINE vf square_root(vf x) {
#ifdef INTRINSIC
    return INTRINSIC(sqrt)(x);
#else
    EACH_LANE x[lane] = (real)sqrt(x[lane]);
    return x;
#endif
}

/* The first bump at a log-odds, and the factor that leads from each bump to the next, up to a constant. */
INLINE void first_bump(vf odds, vf *bump, vf *ratio) {
    vf size = -larger(splat(-24.5f), -larger(odds, -odds)), asinh = logarithm((size + square_root(size * size + 4)) / 2);
    vf t = REACH + choose(odds < 0, -asinh, asinh), powers[] = {-LOG2_E * t * t, 2 * SPACING * LOG2_E * t};
    powers_of_two(powers, 2);
    *bump = (real)0.753 * powers[0], *ratio = powers[1];
}

/* Turns a row's logits into the logarithms of their softmax, mixed with the uniform distribution. */
INLINE void store_smoothed(const Job *job, int64_t row, vf *logits, vf top) {
    const int64_t k = job->k, length = (k + W - 1) / W;
    const double smoothing = job->parameters[1];
    const vf total = sum_of_lanes(exponentiate(logits, length, top, LOG2_E, ahead_of(job, row), logits));
    const vf share = (real)(1 - smoothing) / total;
    for (int64_t i = 0; i < length; i++) logits[i] = logarithm(logits[i] * share + (real)(smoothing / k));
    memcpy((real *)job->out + row * k, logits, k * sizeof(real));
}

static void spline_sums(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int64_t k = job->k, length = (k + W - 1) / W;
    const double smoothing = job->parameters[1], *curve = job->parameters + 2;
    const real scale = (real)job->parameters[0], linear = (real)curve[0];
    const vf mask = splat(mask_value(job)), zero = splat(0), masked = splat(-INFINITY);
    vf *restrict l = scratch, *restrict v = l + length, *restrict bump = v + length, *restrict ratio = bump + length;
    vf *restrict offset = ratio + length, *bias = offset + length, *slope = bias + length, *gradients = slope + length;
    for (int64_t i = 0; i < 3 * k; i++) ((real *)(offset + i / k * length))[i % k] = (real)curve[1 + N_BUMPS + i];
    real heights[N_BUMPS], factors[N_BUMPS];
    for (int j = 0; j < N_BUMPS; j++) {
        heights[j] = (real)curve[1 + j] * (real)exp(-j * j * SPACING * SPACING);
        factors[j] = (real)exp(-(2 * j + 1) * SPACING * SPACING);
    }

    for (int64_t start = first; start < last; start += SPLINE_ROWS) {
        memset(gradients, 0, 2 * length * sizeof(vf));
        vf by_curve[1 + N_BUMPS] = {0};
        for (int64_t row = start; row < lesser(start + SPLINE_ROWS, last); row++) {
            const double weight = weight_of(job, row);
            if (!(weight > 0)) continue;
            load_row(job, row, l);
            vf top = masked, count = zero, mean = zero, others = zero;
            for (int64_t i = 0; i < length; i++) top = larger(top, l[i] = choose(l[i] > mask, l[i] * scale + offset[i], masked));
            top = max_of_lanes(top);
            vf total = sum_of_lanes(exponentiate(l, length, top, LOG2_E, ahead_of(job, row), v)), level = logarithm(total);
            for (int64_t i = 0; i < length; i++) {
                l[i] = l[i] - top - level, v[i] /= total;
                count += choose(l[i] > masked, splat(1), zero), mean += choose(l[i] > masked, l[i], zero);
                others += choose(v[i] > 0.75f, zero, v[i]);
            }
            count = sum_of_lanes(count), mean = sum_of_lanes(mean) / count, others = larger(splat((real)1e-12), sum_of_lanes(others));

            top = masked;
            for (int64_t i = 0; i < length; i++) {
                vi possible = l[i] > masked;
                l[i] = choose(possible, l[i], zero);
                first_bump(l[i] - logarithm(choose(v[i] > 0.75f, others, 1 - v[i])), bump + i, ratio + i);
                vf bumps = zero;
                UNROLLED for (int j = N_BUMPS - 1; j >= 0; j--) bumps = bumps * ratio[i] + heights[j];
                vf logit = linear * l[i] + bumps * bump[i] + bias[i] + slope[i] * (l[i] - mean);
                top = larger(top, v[i] = choose(possible, logit, masked));
            }
            top = max_of_lanes(top);
            if (job->out) {
                store_smoothed(job, row, v, top);
                continue;
            }
            real *truth = (real *)v + label_of(job, row), gap = top[0] - *truth;
            total = sum_of_lanes(exponentiate(v, length, top, LOG2_E, ahead_of(job, row), v));
            const double nll = logarithm(total)[0] + gap;
            sums[0] += weight * nll;
            sums[1] += weight * (smoothing > 0 ? -log((1 - smoothing) * exp(-nll) + smoothing / count[0]) : nll);
            *truth -= total[0];

            const vf share = splat((real)weight) / total;
            for (int64_t i = 0; i < length; i++) {
                vf residual = v[i] * share, term = residual * bump[i];
                gradients[i] += residual, gradients[length + i] += residual * (l[i] - mean), by_curve[0] += residual * l[i];
                UNROLLED for (int j = 0; j < N_BUMPS; j++) by_curve[1 + j] += term, term *= ratio[i] * factors[j];
            }
        }
        for (int j = 0; j <= N_BUMPS; j++) sums[2 + j] += sum_of_lanes(by_curve[j])[0];
        for (int64_t i = 0; i < 2 * k; i++) sums[3 + N_BUMPS + i] += ((const real *)(gradients + i % 2 * length))[i / 2];
    }
}
