/* The kernels of `forward`, for float32 alone. */

/* In each lane: the two highest distinct logits so far, and the lowest. */
typedef struct {
    vf top, second, lowest;
} Leaders;

#define NONE_YET ((Leaders){splat(-INFINITY), splat(-INFINITY), splat(INFINITY)})

INLINE void meet(Leaders *seen, vf z) {
    seen->second = choose(z == seen->top, seen->second, larger(seen->second, smaller(z, seen->top)));
    seen->top = larger(seen->top, z), seen->lowest = smaller(seen->lowest, z);
}

/* How many floats lie before the next whole vector. A store across two cache lines costs twice as much. */
INLINE int64_t before_boundary(const float *out) { return -(uintptr_t)out % sizeof(vf) / sizeof(float); }

INLINE void divide_vector(const float *restrict given, int64_t at, float divisor, float *restrict out, Leaders *seen) {
    vf logits = reals_at(given + at), quotients = logits / divisor;
    meet(seen, logits), memcpy(out + at, &quotients, sizeof quotients);
}

/* Divides a row of at least W logits, and reads it only once. */
INLINE Leaders divide_long_row(const float *restrict given, int64_t k, float divisor, float *restrict out) {
    Leaders seen[2] = {NONE_YET, NONE_YET}; /* Two, so that no comparison waits for the one before. */
    int64_t done = before_boundary(out);
    if (done) divide_vector(given, 0, divisor, out, seen);
    for (; done + 2 * W <= k; done += 2 * W)
        UNROLLED for (int j = 0; j < 2; j++) divide_vector(given, done + j * W, divisor, out, seen + j);
    if (done + W <= k) divide_vector(given, done, divisor, out, seen);
    divide_vector(given, k - W, divisor, out, seen + 1); /* It may overlap, since meeting a logit twice does no harm. */
    meet(seen, seen[1].top);
    seen->second = larger(seen->second, seen[1].second), seen->lowest = smaller(seen->lowest, seen[1].lowest);
    return seen[0];
}

static int has_finite_mask(const float *logits, int64_t count, float mask) {
    int found = 0;
    for (int64_t i = 0; i < count; i++) found |= logits[i] == mask;
    return found;
}

/* z / T of float32 logits, which are contiguous if there is an `out`. The sum is nonzero if that might not do: if a row
   has a finite mask, an extreme top, or a runner-up within rounding of it. */
static void divide(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int by_rows = lanes_are_rows(job), step = by_rows ? W : 1;
    const int64_t k = job->k, length = buffer_length(job);
    const float divisor = (float)job->parameters[0], mask = mask_value(job), *scores = (const float *)job->scores;
    float *results = job->out;
    if (!job->center) { /* Independent logits have no winner to keep. */
        for (int64_t i = first * k; i < last * k; i++) results[i] = scores[i] / divisor;
        sums[0] += has_finite_mask(scores + first * k, (last - first) * k, mask);
        return;
    }
    vf *z = scratch;
    vi found = {0}, is_low = {0};
    for (int64_t row = first; row < last; row += step) {
        const int64_t count = lesser(last - row, step);
        Leaders seen = NONE_YET;
        if (results && !by_rows) {
            seen = divide_long_row(scores + row * k, k, divisor, results + row * k);
        } else {
            by_rows ? load_rows(job, row, count, LANES < (int32_t)count, z) : load_row(job, row, z);
            for (int64_t i = 0; i < length; i++) meet(&seen, z[i]), found |= z[i] == mask;
            for (int64_t i = row * k; results && i < (row + count) * k; i++) results[i] = scores[i] / divisor;
        }
        vf top = by_rows ? seen.top : max_of_lanes(seen.top), size = larger(top, -top);
        vf rival = choose(seen.top < top, seen.top, seen.second);
        found |= ~(size < 1e30f) | (rival >= top - (size * 0x1p-21f + 1e-30f));
        is_low |= ~(seen.lowest > mask);
    }
    EACH_LANE sums[0] -= found[lane];
    /* The lowest logit may be -inf, which needs nothing done, and hides a finite mask. */
    if (results && !by_rows && lanes_of(is_low)) sums[0] += has_finite_mask(scores + first * k, (last - first) * k, mask);
}

/* What a row's logits add up to in each lane, and the greatest size among all so far. */
typedef struct {
    vf totals[2], largest[2]; /* Two of each, so that no step waits for the one before. */
} Survey;

INLINE void survey(Survey *seen, int which, vf z) {
    seen->totals[which] += z, seen->largest[which] = larger(seen->largest[which], (vf)((vu)z & 0x7fffffff));
}

INLINE void map_vector(const float *z, vf mean, const float *weight, const float *bias, float *out, int64_t at) {
    vf mapped = (reals_at(z + at) - mean) * reals_at(weight + at) + reals_at(bias + at);
    memcpy(out + at, &mapped, sizeof mapped);
}

/* Surveys the row `next` of at least W logits, and meanwhile maps the row `z`, unless there is no `out`. */
INLINE vf map_and_survey(const float *z, const float *next, int64_t k, vf mean, const float *weight, const float *bias,
                         float *out, Survey *seen) {
    int64_t i = 0;
    seen->totals[0] = seen->totals[1] = splat(0);
    for (; i + 2 * W <= k; i += 2 * W)
        UNROLLED for (int j = 0; j < 2; j++) {
            survey(seen, j, reals_at(next + i + j * W));
            if (out) map_vector(z, mean, weight, bias, out, i + j * W);
        }
    if (i + W <= k) {
        survey(seen, 0, reals_at(next + i));
        if (out) map_vector(z, mean, weight, bias, out, i);
    }
    /* The last vector overlaps those before it, whose logits must not be added twice. */
    survey(seen, 1, choose(LANES >= (int32_t)(W - k % W), reals_at(next + k - W), splat(0)));
    if (out) map_vector(z, mean, weight, bias, out, k - W);
    return sum_of_lanes(seen->totals[0] + seen->totals[1]);
}

/* weight u + bias of contiguous float32 logits. The sum is nonzero if that might not do, since a logit is not finite,
   or is large enough to be a mask or to make one of another. */
static void vector_map(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int64_t k = job->k;
    const float *scores = (const float *)job->scores, share = job->center ? 1 / (float)k : 0;
    float *restrict weight = scratch, *restrict bias = weight + (k + W - 1) / W * W;
    for (int64_t i = 0; i < k; i++) weight[i] = (float)job->parameters[i], bias[i] = (float)job->bias[i];
    Survey seen = {0};
    vf total = k < W ? splat(0) : map_and_survey(NULL, scores + first * k, k, splat(0), weight, bias, NULL, &seen);
    vi is_bad = {0};
    for (int64_t row = first; row < last; row++) {
        const float *z = scores + row * k, *next = row + 1 < last ? z + k : z;
        float *out = (float *)job->out + row * k;
        if (!out) __builtin_unreachable(); /* So that the loop need not ask. */
        if (k >= W) {
            is_bad |= ~(total > -1e30f);
            total = map_and_survey(z, next, k, total * share, weight, bias, out, &seen);
            continue;
        }
        seen.totals[0] = splat(0);
        for (int64_t i = 0; i < k; i++) survey(&seen, 0, splat(z[i]));
        is_bad |= ~(seen.totals[0] > -1e30f);
        for (int64_t i = 0; i < k; i++) out[i] = (z[i] - seen.totals[0][0] * share) * weight[i] + bias[i];
    }
    const double largest = max_of_lanes(larger(seen.largest[0], seen.largest[1]))[0];
    sums[0] += lanes_of(is_bad) || 2 * largest > job->depth || largest > 1e30;
}
