/* The kernels of maps that take each column by itself. They add nothing up, and write a column of `out` at a time. */

INLINE void store(const Job *job, int64_t column, int64_t row, int64_t count, vf values) {
    real *out = (real *)job->out + column * job->n + row;
    if (count == W) memcpy(out, &values, sizeof values);
    else memcpy(out, &values, count * sizeof(real));
}

/* Of positive terms. What each addition rounds away is kept, so that the same terms in another order stay tied. */
INLINE vf careful_sum(const vf *terms, int64_t count) {
    vf total = splat(0), lost = total;
    for (int64_t i = 0; i < count; i++) {
        const vf next = total + terms[i];
        lost += smaller(total, terms[i]) - (next - larger(total, terms[i])), total = next;
    }
    return total + lost;
}

/* Each class's log-odds against the rest, as in _kernels/columns.py. The parameter is a scale for the logits. */
static void against_rest(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int64_t k = job->k;
    const real scale = (real)job->parameters[0];
    vf *restrict z = scratch, *restrict terms = z + k + W;
    (void)sums;
    for (int64_t row = first; row < last; row += W) {
        const int64_t count = lesser(last - row, W);
        vf top = splat(-INFINITY), second = top;
        load_stored_rows(job, row, count, LANES < (whole)count, z);
        for (int64_t i = 0; i < k; i++) {
            z[i] = clamped(z[i] * scale);
            second = larger(second, smaller(z[i], top)), top = larger(top, z[i]);
        }
        /* The rivals are all but the first class that has the top logit. A NaN is one, and so spoils its row. */
        vi has_met_top = {0};
        for (int64_t i = 0; i < k; i++) {
            const vi is_top = (z[i] == top) & ~has_met_top;
            has_met_top |= is_top, terms[i] = choose(is_top, splat(-INFINITY), z[i]);
        }
        Ahead ahead = {(uintptr_t)job->scores + (row + W) * job->row_stride * element_bytes(job), W * element_bytes(job)};
        exponentiate(terms, k, second, LOG2_E, ahead, terms);
        const vf rest = careful_sum(terms, k);
        const vf ratio = decay(top - second), odds_of_top = top - second - logarithm(rest);
        for (int64_t i = 0; i < k; i++) {
            const vf odds = z[i] - top - logarithm(1 + (rest - terms[i]) * ratio);
            store(job, i, row, count, choose(z[i] == top, odds_of_top, odds));
        }
    }
}

INLINE vf looked_up(const real *table, vi places) {
    vf values;
    UNROLLED EACH_LANE values[lane] = table[places[lane]];
    return values;
}

INLINE vf log_between(const real *table, vi segment, vf share, real certain) {
    const vf start = looked_up(table, segment), end = looked_up(table + 1, segment);
    const vf value = choose(share == 1, end, start + share * (end - start));
    return choose(value <= 0, splat(-certain), logarithm(larger(splat(TINY), value)));
}

/* The log-odds of a frequency that is linear between knots, as in _calibrators/isotonic.py. In place of true_scores
   there are k x 3 x n_bins knots, frequencies and their complements. The parameter is the log-odds of certainty. */
static void interpolated_odds(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int64_t size = job->n_bins;
    (void)scratch, (void)sums;
    for (int64_t column = 0; column < job->k; column++) {
        const real *knots = (const real *)job->true_scores + 3 * size * column, certain = (real)job->parameters[0];
        for (int64_t row = first; row < last; row += W) {
            const int64_t count = lesser(last - row, W);
            const vf score = load(job, row * job->row_stride + column * job->class_stride, job->row_stride, count);
            vi segment = {0};
            for (int64_t left = size - 1; left > 1; left -= left / 2)
                segment += (looked_up(knots + left / 2, segment) < score) & (whole)(left / 2);
            const vf low = looked_up(knots, segment), width = looked_up(knots + 1, segment) - low;
            const vf share = smaller(splat(1), larger(splat(0), (score - low) / choose(width == 0, splat(1), width)));
            const vf yes = log_between(knots + size, segment, share, certain);
            store(job, column, row, count, yes - log_between(knots + 2 * size, segment, share, certain));
        }
    }
}
