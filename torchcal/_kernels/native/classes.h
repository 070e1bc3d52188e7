/* Sums for each class of softmax(scale z), a row at a time. These kernels take class indices as labels. */
#define CLASS_ROWS 32 /* that are summed as reals */
#define N_RESIDUAL_SUMS 5

/* Leaves a row's logits in z and its probabilities in p. Returns its top logit. */
INLINE vf row_softmax(const Job *job, int64_t row, real scale, vf *restrict z, vf *restrict p, vf *share) {
    const int64_t length = (job->k + W - 1) / W;
    vf top = load_row(job, row, z), total = splat(0);
    Ahead ahead = ahead_of(job, row);
    for (int64_t i = 0; i < length; i += SEGMENT, ahead.at += SEGMENT * ahead.step)
        total += exponentiate(z + i, lesser(length - i, SEGMENT), top, scale * LOG2_E, ahead, p + i);
    *share = 1 / sum_of_lanes(total);
    return top;
}

/* N_RESIDUAL_SUMS x (k + 1): the first fields of `Residuals`, in _fitting/score_tests.py. The parameter is the scale. */
static void residual_sums(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int64_t k = job->k, length = (k + W - 1) / W;
    const real scale = (real)job->parameters[0];
    vf *restrict u = scratch, *restrict p = u + length, *restrict parts = p + length;
    for (int64_t start = first; start < last; start += CLASS_ROWS) {
        memset(parts, 0, N_RESIDUAL_SUMS * length * sizeof(vf));
        for (int64_t row = start; row < lesser(start + CLASS_ROWS, last); row++) {
            const double weight = weight_of(job, row);
            if (!(weight > 0)) continue;
            const int64_t label = label_of(job, row);
            const real w = (real)weight;
            vf share, top = row_softmax(job, row, scale, u, p, &share), mean = splat(0), square = splat(0);
            /* One running sum over a whole vocabulary would round its small terms away. */
            for (int64_t segment = 0; segment < length; segment += SEGMENT) {
                vf segment_mean = splat(0), segment_square = splat(0);
                for (int64_t i = segment; i < lesser(segment + SEGMENT, length); i++) {
                    u[i] = larger(splat(BY_PRECISION(-40, -700)), (u[i] - top) * scale);
                    vf term = (p[i] *= share) * u[i];
                    segment_mean += term, segment_square += term * u[i];
                }
                mean += segment_mean, square += segment_square;
            }
            mean = sum_of_lanes(mean), square = sum_of_lanes(square);
            for (int64_t i = 0; i < length; i++) {
                vf residual = choose(LANES == (whole)(label - i * W), splat(1), splat(0)) - p[i];
                vf weighted = w * residual, stated = w * p[i], *part = parts + N_RESIDUAL_SUMS * i;
                part[0] += weighted, part[1] += stated - stated * p[i], part[2] += weighted * residual;
                part[3] += stated * (u[i] - mean), part[4] += weighted * weighted;
            }
            double slope = ((const real *)u)[label] - mean[0], variance = fmax(square[0] - mean[0] * mean[0], 0);
            double terms[N_RESIDUAL_SUMS] = {slope, variance, slope * slope, variance, weight * slope * slope};
            for (int j = 0; j < N_RESIDUAL_SUMS; j++) sums[j * (k + 1) + k] += weight * terms[j];
        }
        for (int j = 0; j < N_RESIDUAL_SUMS; j++)
            for (int64_t i = 0; i < length; i++) {
                double *out = sums + j * (k + 1) + i * W;
                if ((i + 1) * W <= k) EACH_LANE out[lane] += parts[N_RESIDUAL_SUMS * i + j][lane];
                else for (int lane = 0; lane < k - i * W; lane++) out[lane] += parts[N_RESIDUAL_SUMS * i + j][lane];
            }
    }
}

/* k x n_bins x N_BIN_SUMS. All but a few of a row's probabilities lie in the first bin, with an outcome of 0. */
static void classwise_sums(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int64_t k = job->k, length = (k + W - 1) / W, n_bins = job->n_bins;
    vf *restrict z = scratch, *restrict p = z + length, *restrict parts = p + length;
    for (int64_t start = first; start < last; start += CLASS_ROWS) {
        memset(parts, 0, 3 * length * sizeof(vf));
        for (int64_t row = start; row < lesser(start + CLASS_ROWS, last); row++) {
            const double w = weight_of(job, row);
            if (!(w > 0)) continue;
            const int64_t label = label_of(job, row);
            vf share;
            row_softmax(job, row, 1, z, p, &share);
            for (int64_t i = 0; i < length; i++) {
                vf stated = p[i] * share;
                vi apart = (stated > 1 / (real)n_bins) | (LANES == (whole)(label - i * W));
                vf counted = choose(apart, splat(0), splat((real)w)), weighted = counted * stated;
                parts[3 * i] += counted, parts[3 * i + 1] += weighted, parts[3 * i + 2] += weighted * stated;
                for (unsigned lanes = lanes_of(apart); lanes; lanes &= lanes - 1) {
                    int64_t c = i * W + __builtin_ctz(lanes);
                    real own = fmin(((const real *)p)[c] * share[0], 1);
                    int64_t bin = (int64_t)(own * (real)n_bins + 0.5f);
                    bin -= bin && own <= (real)bin / (real)n_bins;
                    double q = own, y = c == label, terms[N_BIN_SUMS] = {1, q, y, q * q, y, (q - y) * (q - y)};
                    for (int j = 0; j < N_BIN_SUMS; j++) sums[(c * n_bins + bin) * N_BIN_SUMS + j] += w * terms[j];
                }
            }
        }
        for (int64_t c = 0; c < k; c++) {
            const real *part = (const real *)(parts + c / W * 3) + c % W;
            double *out = sums + c * n_bins * N_BIN_SUMS;
            out[0] += part[0], out[1] += part[W], out[3] += part[2 * W], out[5] += part[2 * W];
        }
    }
}

/* For an isotonic fit of each class, in two passes that find the same probabilities.

   With `out`, it gets each row's probability of its label, and the sum is that of all squared probabilities.
   Without, the parameters are where each class's knots start (k + 1), and then the knots, which rise within a class.
   Each knot's sum is the weight of the probabilities from it up to the next. */
static void knot_sums(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int64_t k = job->k, length = (k + W - 1) / W;
    const double *starts = job->parameters, *knots = job->out ? NULL : starts + k + 1;
    vf *restrict z = scratch, *restrict p = z + length, *restrict lowest = p + length;
    for (int64_t c = 0; knots && c < length * W; c++)
        ((real *)lowest)[c] = c < k && starts[c] < starts[c + 1] ? (real)knots[(int64_t)starts[c]] : INFINITY;
    for (int64_t row = first; row < last; row++) {
        const double w = weight_of(job, row);
        if (!(w > 0)) continue;
        vf share, squares = splat(0);
        row_softmax(job, row, 1, z, p, &share);
        for (int64_t i = 0; i < length; i++) p[i] *= share, squares += p[i] * p[i];
        if (!knots) {
            ((real *)job->out)[row] = ((const real *)p)[label_of(job, row)];
            sums[0] += w * sum_of_lanes(squares)[0];
            continue;
        }
        for (int64_t i = 0; i < length; i++)
            for (unsigned lanes = lanes_of(p[i] >= lowest[i]); lanes; lanes &= lanes - 1) {
                int64_t c = i * W + __builtin_ctz(lanes), at = (int64_t)starts[c];
                for (int64_t left = (int64_t)starts[c + 1] - at; left > 1; left -= left / 2)
                    at += left / 2 * (knots[at + left / 2] <= ((const real *)p)[c]);
                sums[at] += w;
            }
    }
}
