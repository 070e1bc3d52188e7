/* The kernel of yes-or-no outputs. _kernels/sigmoid.py has the formulas, and the order of parameters and sums.

   Scores, targets (in true_scores) and weights are k contiguous columns of n. Problem p reads column p % k.
   Slopes are stored only where k is 1. */
#define N_SIGMOID_PARAMETERS 8
#define N_SIGMOID_SUMS 11
#define SIGMOID_RUN 16 /* vectors that are summed as reals */

/* To FARTHEST, of _core/log_odds.py. NaN stays. */
INLINE vf clamped(vf x) { return smaller(splat((real)1e30), larger(splat((real)-1e30), x)); }

/* e^-x, for x >= 0. */
INLINE vf decay(vf x) {
    x *= -LOG2_E, powers_of_two(&x, 1);
    return x;
}

/* ln(1 + t) for t in [0, 1]. It is 2 atanh(t / (2 + t)), which keeps the digits of a tiny t; or ln 2 + ln((1 + t) / 2). */
INLINE vf log_one_plus(vf t) {
    const vf halved = choose(t > ROOT_2 - 1, splat(1), splat(0));
    return twice_atanh((t - halved) / (t + 2 + halved)) + halved * LN_2;
}

INLINE void sigmoid_terms(vf score, vf y, const real *p, int beta, vf terms[N_SIGMOID_SUMS]) {
    const real gain = p[0], level = p[1], *slopes = p + 2, *centres = p + 4, no = p[6], miss = p[7];
    const vf zero = splat(0), s = clamped(score * gain), soft = beta ? log_one_plus(decay(larger(s, -s))) : zero;
    vf x = (beta ? -larger(zero, -s) - soft : s) - centres[0], other = larger(zero, s) + soft - centres[1];
    vf odds = beta ? level + slopes[0] * x + slopes[1] * other : level + slopes[0] * x, size = larger(odds, -odds);
    vi says_yes = odds > 0;
    vf wrong = choose(says_yes, y * miss + (1 - y) * (1 - no), y * (1 - miss) + (1 - y) * no), side = choose(says_yes, splat(1), splat(-1));
    vf tail = decay(size), likely = 1 / (1 + tail), unlikely = tail * likely;
    vf r = side * (wrong - unlikely), h = likely * unlikely, hx = h * x, hxx = hx * x, shortfall = wrong * size;
    terms[0] = log_one_plus(tail) + shortfall, terms[1] = r * x, terms[2] = r, terms[3] = hxx, terms[4] = hx, terms[5] = h;
    terms[6] = choose(says_yes ^ (s > 0), splat(1), zero);
    if (beta) terms[7] = r * other, terms[8] = h * other * other, terms[9] = hx * other, terms[10] = h * other;
    else terms[7] = hxx * x * side * (unlikely - likely), terms[8] = hxx * x * x * (1 - 6 * h), terms[9] = likely, terms[10] = shortfall;
}

INLINE void sum_problem(const Job *job, int64_t problem, int64_t first, int64_t last, const real *p, int beta, double *sums) {
    const real *targets = job->true_scores;
    double totals[N_SIGMOID_SUMS][W] = {{0}};
    vf terms[N_SIGMOID_SUMS], squares[2] = {0};
    while (!job->weights && first + W <= last) {
        vf run[N_SIGMOID_SUMS] = {0};
        for (int64_t end = lesser(first + SIGMOID_RUN * W, last); first + W <= end; first += W) {
            sigmoid_terms(load(job, first, 1, W), reals_at(targets + first), p, beta, terms);
            if (!beta) keep_slopes(job, problem, first, W, LANES < W, terms[1], terms[3], squares);
            UNROLLED for (int i = 0; i < N_SIGMOID_SUMS; i++) run[i] += terms[i];
        }
        UNROLLED for (int i = 0; i < N_SIGMOID_SUMS; i++) EACH_LANE totals[i][lane] += run[i][lane];
    }
    for (; first < last; first += W) {
        Rows rows = {.count = lesser(last - first, W)};
        vf y = splat(0);
        rows.counted = load_weights(job, first, rows.count, rows.weights);
        if (rows.count == W) y = reals_at(targets + first);
        else memcpy(&y, targets + first, rows.count * sizeof(real));
        sigmoid_terms(load(job, first, 1, rows.count), y, p, beta, terms);
        if (!beta) keep_slopes(job, problem, first, rows.count, rows.counted, terms[1], terms[3], squares);
        UNROLLED for (int i = 0; i < N_SIGMOID_SUMS; i++)
            if (i != 6) add_weighted(totals[i], terms[i], &rows);
        EACH_LANE totals[6][lane] += rows.counted[lane] ? terms[6][lane] : 0;
    }
    for (int i = 0; i < N_SIGMOID_SUMS; i++) EACH_LANE sums[problem * N_SIGMOID_SUMS + i] += totals[i][lane];
    for (int i = 0; job->squares && i < 2; i++) sums[job->n_derived * N_SIGMOID_SUMS + 2 * problem + i] += sum_of_lanes(squares[i])[0];
}

static void sigmoid_sums(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    (void)scratch;
    for (int64_t problem = 0; problem < job->n_derived; problem++) {
        int64_t start = problem % job->k * job->n;
        real p[N_SIGMOID_PARAMETERS];
        for (int i = 0; i < N_SIGMOID_PARAMETERS; i++) p[i] = (real)job->parameters[problem * N_SIGMOID_PARAMETERS + i];
        if (job->center) sum_problem(job, problem, start + first, start + last, p, 1, sums);
        else sum_problem(job, problem, start + first, start + last, p, 0, sums);
    }
}

/* k x n_bins x N_BIN_SUMS of stated probabilities, whose outcomes are the targets. The parameters are the edges. */
static void forecast_sums(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const real *stated = (const real *)job->scores, *outcomes = job->true_scores;
    (void)scratch;
    for (int64_t column = 0; column < job->k; column++)
        for (int64_t start = column * job->n + first, end = start + last - first; start < end; start += MOST_LANES) {
            /* Several searches go in step, so that none waits for its own last comparison. */
            const int64_t count = lesser(end - start, MOST_LANES);
            int64_t bins[MOST_LANES] = {0};
            for (int64_t left = job->n_bins; left > 1; left -= left / 2)
                for (int64_t i = 0; i < count; i++) bins[i] += left / 2 & -(int64_t)(job->parameters[bins[i] + left / 2] < stated[start + i]);
            for (int64_t i = 0; i < count; i++) {
                const double w = weight_of(job, start + i), p = stated[start + i], y = outcomes[start + i];
                const double terms[N_BIN_SUMS] = {1, p, y, p * p, y * y, (p - y) * (p - y)};
                UNROLLED for (int j = 0; j < N_BIN_SUMS; j++) sums[(column * job->n_bins + bins[i]) * N_BIN_SUMS + j] += w * terms[j];
            }
        }
}
