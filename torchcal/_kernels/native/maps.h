/* The kernels of `forward`. */

/* In each lane: the two highest distinct logits so far, and whether any was a finite mask. */
typedef struct {
    vf top, second;
    vi masks;
} Leaders;

INLINE void meet(Leaders *seen, vf z, vf mask) {
    seen->second = larger(seen->second, choose(z == seen->top, splat(-INFINITY), -larger(-z, -seen->top)));
    seen->top = larger(seen->top, z), seen->masks |= z == mask;
}

/* z / T of float32 logits, which are contiguous if there is an `out`. The sum is nonzero if that might not do: if a row
   has a finite mask, an extreme top, or a runner-up within rounding of it. */
static void divide(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int by_rows = lanes_are_rows(job), step = by_rows ? W : 1;
    const int64_t k = job->k, length = buffer_length(job);
    const vf mask = splat(mask_value(job)), lowest = splat(-INFINITY);
    const float divisor = job->out ? (float)job->parameters[0] : 1;
    vf *z = scratch;
    vi found = {0};
    for (int64_t row = first; row < last; row += step) {
        const int64_t count = lesser(last - row, step);
        const float *restrict given = (const float *)job->scores + row * k;
        float *restrict out = job->out ? job->out + row * k : NULL;
        Leaders seen = {lowest, lowest, {0}};
        int64_t done = 0;
        if (out && !by_rows) { /* A long row is read once, while it is divided. */
            for (; done + W <= k; done += W) {
                vf logits = widen((const char *)(given + done), FLOAT32), quotients = logits / divisor;
                meet(&seen, logits, mask), memcpy(out + done, &quotients, sizeof quotients);
            }
            meet(&seen, widen((const char *)(given + k - W), FLOAT32), mask);
        } else {
            by_rows ? load_rows(job, row, count, LANES < (int32_t)count, z) : load_row(job, row, z);
            for (int64_t i = 0; i < length; i++) meet(&seen, z[i], mask);
        }
        for (; out && done < count * k; done++) out[done] = given[done] / divisor;
        vf top = by_rows ? seen.top : max_of_lanes(seen.top), size = larger(top, -top);
        vf rival = choose(seen.top < top, seen.top, seen.second);
        found |= seen.masks | ~(size < 1e30f) | (rival >= top - (size * 0x1p-21f + 1e-30f));
    }
    EACH_LANE sums[0] -= found[lane];
}

/* weight u + bias of contiguous float32 logits. The sum is nonzero if that might not do, since a logit is not finite,
   or is large enough to be a mask or to make one of another. */
static void vector_map(const Job *job, int64_t first, int64_t last, void *scratch, double *sums) {
    const int64_t k = job->k;
    float *restrict weight = scratch, *restrict bias = weight + k;
    for (int64_t i = 0; i < k; i++) weight[i] = (float)job->parameters[i], bias[i] = (float)job->parameters[k + i];
    vf largest = splat(0);
    for (int64_t row = first; row < last; row++) {
        const float *restrict z = (const float *)job->scores + row * k;
        float *restrict out = job->out + row * k;
        vf parts[TOGETHER] = {0};
        int64_t i = 0;
        for (; i + TOGETHER * W <= k; i += TOGETHER * W) {
            vf v[TOGETHER];
            UNROLLED for (int j = 0; j < TOGETHER; j++) parts[j] += v[j] = widen((const char *)(z + i + j * W), FLOAT32), v[j] *= v[j];
            largest = larger(largest, larger(larger(v[0], v[1]), larger(v[2], v[3])));
        }
        for (; i + W <= k; i += W) {
            vf v = widen((const char *)(z + i), FLOAT32);
            parts[0] += v, largest = larger(largest, v * v);
        }
        float total = sum_of_lanes((parts[0] + parts[1]) + (parts[2] + parts[3]))[0];
        for (; i < k; i++) total += z[i], largest = larger(largest, splat(z[i] * z[i]));
        sums[0] += !(total > -1e30f);
        const float mean = job->center ? total / (float)k : 0;
        for (i = 0; i < k; i++) out[i] = (z[i] - mean) * weight[i] + bias[i];
    }
    sums[0] += 4 * (double)max_of_lanes(largest)[0] > job->parameters[2 * k] * job->parameters[2 * k];
}
