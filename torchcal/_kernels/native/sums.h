/* The kernels that fits and metrics add up. */

/* e = 2^(scale (z - top)). Returns its sum. */
INLINE vf exponentiate(const vf *z, int64_t count, vf top, real scale, Ahead ahead, vf *e) {
    vf total = splat(0);
    int64_t i = 0;
    for (; i + TOGETHER <= count; i += TOGETHER) {
        vf y[TOGETHER];
        UNROLLED for (int j = 0; j < TOGETHER; j++) prefetch(ahead, i + j), y[j] = (z[i + j] - top) * scale;
        powers_of_two(y, TOGETHER);
        UNROLLED for (int j = 0; j < TOGETHER; j++) e[i + j] = y[j];
        total += (y[0] + y[1]) + (y[2] + y[3]);
    }
    for (; i < count; i++) {
        vf y = (z[i] - top) * scale;
        prefetch(ahead, i), powers_of_two(&y, 1);
        total += e[i] = y;
    }
    return total;
}

/* sum(e y^m) for m = 0..4, and then the same of e^2. Leaves e^4, for the next two scales of a chain. */
INLINE void sum_pair(vf *restrict e, const vf (*powers)[4], int64_t count, vf sums[2][N_MOMENTS]) {
    for (int64_t i = 0; i < count; i++) {
        vf once = e[i], twice = once * once;
        e[i] = twice * twice, sums[0][0] += once, sums[1][0] += twice;
        UNROLLED for (int m = 0; m < 4; m++) sums[0][m + 1] += once * powers[i][m], sums[1][m + 1] += twice * powers[i][m];
    }
}

/* sum(e y^m) for m = 0..4 at each scale, where e is that scale's exponential and y is the first scale's exponent. */
INLINE void sum_moments(const Job *job, const vf *z, int64_t length, vf top, Ahead ahead, vf *moments) {
    const int single = job->n_derived <= 1;
    vf e[SEGMENT], powers[SEGMENT][4];
    for (int64_t first = 0; first < length; first += SEGMENT, z += SEGMENT, ahead.at += SEGMENT * ahead.step) {
        int64_t count = lesser(length - first, SEGMENT);
        real first_scale = job->chains[0].scale;
        for (int64_t i = 0; !single && i < count; i++) {
            vf y = larger(splat(LOWEST_EXPONENT), (z[i] - top) * first_scale), y2 = y * y;
            powers[i][0] = y, powers[i][1] = y2, powers[i][2] = y2 * y, powers[i][3] = y2 * y2;
        }
        for (const Chain *chain = job->chains; chain < job->chains + job->n_chains; chain++) {
            vf total = exponentiate(z, count, top, chain->scale, ahead, e);
            for (int j = 0; j < chain->length; j += 2) {
                vf sums[2][N_MOMENTS] = {0};
                if (!single && chain->derivatives) sum_pair(e, powers, count, sums);
                else sums[0][0] = total;
                for (int64_t i = 0; single && chain->derivatives && i < count; i++) {
                    vf y = larger(splat(LOWEST_EXPONENT), (z[i] - top) * first_scale), y2 = y * y, ey2 = e[i] * y2;
                    sums[0][1] += e[i] * y, sums[0][2] += ey2, sums[0][3] += ey2 * y, sums[0][4] += ey2 * y2;
                }
                UNROLLED for (int member = 0; member < 2; member++) {
                    if (j + member == chain->length) break;
                    vf *totals = moments + chain->members[j + member] * N_MOMENTS;
                    UNROLLED for (int m = 0; m < N_MOMENTS; m++) totals[m] = first ? totals[m] + sums[member][m] : sums[member][m];
                }
            }
        }
    }
}

/* In each lane, minus the first index at which z is the top. */
INLINE vf first_top(const vf *z, int64_t count, vf top) {
    vf first = splat(-INFINITY), index = splat(0);
    for (int64_t i = 0; i < count; i++, index -= 1) first = larger(first, choose(z[i] == top, index, first));
    return first;
}

/* What is known of up to W rows, a lane each. */
typedef struct {
    int64_t row, count;
    double weights[W];
    vi counted;
    vf gap; /* top - true score; infinite if the true class is masked */
    vf correct;
} Rows;

/* Fills in `rows`, and leaves their moments at each scale in `moments`. */
INLINE void read_rows(const Job *job, Rows *rows, vf *z, vf *moments) {
    int64_t row = rows->row, length = buffer_length(job);
    int predicts = job->n_bins || (job->out && !job->n_derived), size = job->n_scales * N_MOMENTS;
    real tops[W] = {0}, truths[W] = {0}, correct[W] = {0};
    if (lanes_are_rows(job)) {
        vf top = load_rows(job, row, rows->count, rows->counted, z);
        sum_moments(job, z, length, top, ahead_of(job, row), moments);
        memcpy(tops, &top, sizeof top);
        for (int lane = 0; job->labels && lane < rows->count; lane++) truths[lane] = z[label_of(job, row + lane)][lane];
        vf first = predicts ? first_top(z, length, top) : top;
        for (int lane = 0; predicts && lane < rows->count; lane++) correct[lane] = -first[lane] == job->labels[row + lane];
    } else {
        vf *by_row = moments + size;
        for (int lane = 0; lane < rows->count; lane++) {
            if (!rows->counted[lane]) continue;
            vf top = load_row(job, row + lane, z);
            sum_moments(job, z, length, top, ahead_of(job, row + lane), by_row + lane * size);
            tops[lane] = top[0];
            if (!job->labels) continue;
            int64_t label = label_of(job, row + lane);
            truths[lane] = z[label / W][label % W];
            if (predicts && truths[lane] == top[0]) {
                vi earlier = (z[label / W] == top) & (LANES < (whole)(label % W));
                for (int64_t i = 0; i < label / W; i++) earlier |= z[i] == top;
                correct[lane] = max_of_lanes(__builtin_convertvector(-earlier, vf))[0] == 0;
            }
        }
        for (int i = 0; i < size; i++)
            if (i < job->n_derived * N_MOMENTS || i % N_MOMENTS == 0) moments[i] = sums_of_vectors(by_row + i, size);
    }
    if (!job->labels) memcpy(truths, (const real *)job->true_scores + row, rows->count * sizeof(real));
    vf top, truth;
    memcpy(&top, tops, sizeof top), memcpy(&truth, truths, sizeof truth), memcpy(&rows->correct, correct, sizeof correct);
    rows->gap = choose(truth <= mask_value(job), splat(INFINITY), larger(splat(0), top - truth));
}

/* A bin is (lo, hi], with its edges rounded to reals. */
INLINE void add_to_bins(const Rows *rows, vf confidence, int n_bins, double *sums) {
    vf stated = choose(confidence <= 1, confidence, splat(1)); /* a NaN shows in the NLL */
    vi bins = __builtin_convertvector(stated * (real)n_bins + 0.5f, vi);
    bins += stated <= __builtin_convertvector(bins, vf) / (real)n_bins;
    for (int lane = 0; lane < rows->count; lane++) {
        if (!rows->counted[lane]) continue;
        double w = rows->weights[lane], p = stated[lane], y = rows->correct[lane];
        double terms[N_BIN_SUMS] = {w, w * p, w * y, w * p * p, w * y, w * (p - y) * (p - y)};
        for (int i = 0; i < N_BIN_SUMS; i++) sums[(size_t)i * n_bins + bins[lane]] += terms[i];
    }
}

INLINE void add_weighted(double *restrict totals, vf values, const Rows *restrict rows) {
    real counted[W];
    values = choose(rows->counted, values, splat(0));
    memcpy(counted, &values, sizeof values);
    EACH_LANE totals[lane] += counted[lane] * rows->weights[lane];
}

/* A standard error needs few digits, so reals will do for its squares. */
INLINE void keep_slopes(const Job *job, int64_t which, int64_t row, int64_t count, vi counted, vf slope, vf curvature, vf squares[2]) {
    vf values[] = {choose(counted, slope, splat(0)), choose(counted, curvature, splat(0))};
    UNROLLED for (int i = 0; i < 2; i++) {
        squares[i] += values[0] * values[i];
        if (!job->out) continue;
        real *out = (real *)job->out + (2 * which + i) * job->n + row;
        if (count == W) memcpy(out, values + i, sizeof(vf));
        else memcpy(out, values + i, count * sizeof(real));
    }
}

/* For each scale, the N_SUMS of `TemperatureSums`, then N_BIN_SUMS x n_bins of the top class's confidence. */
static void softmax_sums(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    vf *z = scratch, *moments = z + buffer_length(job) + W;
    size_t size = N_SUMS + (size_t)N_BIN_SUMS * job->n_bins;
    double totals[MOST_SCALES][N_SUMS][W];
    vf squares[MOST_SCALES][2];
    memset(totals, 0, job->n_scales * sizeof totals[0]), memset(squares, 0, job->n_scales * sizeof squares[0]);
    for (int64_t row = first; row < last; row += W) {
        Rows rows;
        rows.row = row, rows.count = lesser(last - row, W);
        rows.counted = load_weights(job, row, rows.count, rows.weights);
        read_rows(job, &rows, z, moments);
        for (const Chain *chain = job->chains; chain < job->chains + job->n_chains; chain++)
            for (int j = 0; j < chain->length; j++) {
                int s = chain->members[j];
                const vf *raw = moments + s * N_MOMENTS;
                real scale = (real)chain->scale * (real)(1 << j) * LN_2, unit = scale / (real)job->chains[0].scale; /* of y, in nats */
                vf confidence = 1 / raw[0], shortfall = rows.gap * scale, nll = logarithm(raw[0]) + shortfall;
                add_weighted(totals[s][0], nll, &rows);
                if (job->n_bins) add_to_bins(&rows, confidence, job->n_bins, sums + s * size + N_SUMS);
                for (int lane = 0; job->out && !job->n_derived && lane < rows.count; lane++) {
                    real scores[] = {confidence[lane], rows.correct[lane], nll[lane]};
                    for (int i = 0; i < 3; i++) ((real *)job->out)[i * job->n + row + lane] = rows.counted[lane] ? scores[i] : 0;
                }
                if (!chain->derivatives) continue;
                /* Raw moments to cumulants. */
                vf mean = raw[1] * confidence, square = mean * mean, variance = raw[2] * confidence - square;
                vf third = raw[3] * confidence - mean * (3 * variance + square);
                vf fourth = (raw[4] - 4 * mean * raw[3]) * confidence + 3 * square * (2 * variance + square);
                vf slope = mean * unit + shortfall, curvature = variance * (unit * unit);
                keep_slopes(job, s, row, rows.count, rows.counted, slope, curvature, squares[s]);
                add_weighted(totals[s][1], slope, &rows);
                add_weighted(totals[s][2], curvature, &rows);
                add_weighted(totals[s][3], third * (unit * unit * unit), &rows);
                add_weighted(totals[s][4], (fourth - 3 * variance * variance) * (unit * unit * unit * unit), &rows);
                add_weighted(totals[s][5], confidence, &rows);
                add_weighted(totals[s][6], shortfall, &rows);
            }
    }
    for (int s = 0; s < job->n_scales; s++)
        for (int i = 0; i < N_SUMS; i++) EACH_LANE sums[s * size + i] += totals[s][i][lane];
    for (int i = 0; job->squares && i < 2 * job->n_derived; i++) sums[job->n_scales * size + i] += sum_of_lanes(squares[i / 2][i % 2])[0];
}

/* The NLL of v = weight u + bias, then its gradients sum(r u) and sum(r), where r = softmax(v) - onehot(label). */
static void vector_sums(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int64_t k = job->k, length = buffer_length(job);
    const int by_rows = lanes_are_rows(job), step = by_rows ? W : 1;
    const vf mask = splat(mask_value(job));
    vf *restrict u = scratch, *restrict v = u + length + W, *restrict weight = v + length, *restrict bias = weight + length;
    vf *restrict gradients = bias + length;
    for (int64_t i = 0; i < 2 * k; i++) {
        vf *parameter = i < k ? weight : bias;
        int64_t c = i < k ? i : i - k;
        if (by_rows) parameter[c] = splat((real)job->parameters[i]);
        else parameter[c / W][c % W] = (real)job->parameters[i];
    }
    for (int64_t start = first; start < last; start += SEGMENT * step) {
        memset(gradients, 0, 2 * length * sizeof(vf));
        for (int64_t row = start; row < lesser(start + SEGMENT * step, last); row += step) {
            int64_t count = lesser(last - row, step);
            double weights[W];
            vf row_weight = splat((real)weight_of(job, row));
            if (by_rows) {
                load_rows(job, row, count, load_weights(job, row, count, weights), u);
                EACH_LANE row_weight[lane] = (real)weights[lane];
            } else if ((weights[0] = weight_of(job, row)) > 0) load_row(job, row, u);
            else continue;

            vf mean = splat(0), top = splat(-INFINITY), total = splat(0);
            if (job->center) {
                vf other = splat(0); /* a second sum, since each addition waits for the one before */
                vi counts = {0};
                for (int64_t i = 0; i < length; i += 2) {
                    vf next = i + 1 < length ? u[i + 1] : mask;
                    mean += choose(u[i] > mask, u[i], splat(0)), other += choose(next > mask, next, splat(0));
                    counts -= (u[i] > mask) + (next > mask);
                }
                vf possible = __builtin_convertvector(counts, vf);
                mean += other;
                mean = by_rows ? mean / possible : sum_of_lanes(mean) / sum_of_lanes(possible);
            }
#pragma GCC unroll 2
            for (int64_t i = 0; i < length; i++) {
                vi possible = u[i] > mask;
                u[i] = choose(possible, u[i] - mean, splat(0));
                top = larger(top, v[i] = choose(possible, u[i] * weight[i] + bias[i], splat(-INFINITY)));
            }
            top = by_rows ? top : max_of_lanes(top);

            real *truths[W], gaps[W];
            for (int lane = 0; lane < count; lane++) {
                int64_t label = label_of(job, row + lane);
                truths[lane] = (real *)v + (by_rows ? label * W + lane : label);
                gaps[lane] = top[lane] - *truths[lane];
            }
            Ahead ahead = ahead_of(job, row);
            for (int64_t i = 0; i < length; i += SEGMENT, ahead.at += SEGMENT * ahead.step)
                total += exponentiate(v + i, lesser(length - i, SEGMENT), top, LOG2_E, ahead, v + i);
            total = by_rows ? total : sum_of_lanes(total);
            vf log_total = logarithm(total), share = row_weight / total;
            for (int lane = 0; lane < count; lane++) {
                *truths[lane] -= total[lane];
                sums[0] += weights[lane] * (log_total[lane] + gaps[lane]);
            }
#pragma GCC unroll 2
            for (int64_t i = 0; i < length; i++) {
                vf residual = v[i] * share;
                gradients[i] += residual * u[i], gradients[length + i] += residual;
            }
        }
        for (int part = 0; part < 2; part++) {
            const vf *found = gradients + part * length;
            double *out = sums + 1 + part * k;
            if (by_rows) for (int64_t c = 0; c < k; c++) out[c] += sum_of_lanes(found[c])[0];
            else for (int64_t c = 0; c < k; c++) out[c] += ((const real *)found)[c];
        }
    }
}

/* How many rows of probabilities have a value outside [0, 1], or a sum that is farther from 1 than the parameter; and
   how many hold a 0. */
static void probability_doubts(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int by_rows = lanes_are_rows(job), step = by_rows ? W : 1;
    const int64_t length = buffer_length(job);
    const real slack = (real)job->parameters[0];
    vf *p = scratch;
    for (int64_t row = first; row < last; row += step) {
        const vi counted = LANES < (whole)lesser(last - row, step);
        vf top = by_rows ? load_stored_rows(job, row, lesser(last - row, W), counted, p) : load_stored_row(job, row, p);
        if (!by_rows) p[length - 1] = choose(LANES <= (whole)((job->k - 1) % W), p[length - 1], splat(TINY));
        vf least = splat(1), total = splat(0);
        Ahead ahead = ahead_of(job, row);
        for (int64_t i = 0; i < length; i++) prefetch(ahead, i), least = smaller(least, p[i]), total += p[i];
        if (!by_rows) top = max_of_lanes(top), least = -max_of_lanes(-least), total = sum_of_lanes(total);
        const vi is_sound = (least >= 0) & (top <= 1) & (total >= 1 - slack) & (total <= 1 + slack); /* A NaN fails the last two. */
        sums[0] += __builtin_popcount(lanes_of(counted & ~is_sound));
        sums[1] += __builtin_popcount(lanes_of(counted & (least == 0)));
    }
}
