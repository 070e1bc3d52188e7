/* Reads a job's logits, labels and weights.

   Logits are read into a buffer of vectors, in one of two forms. With many classes the buffer holds one
   row, and the lanes are classes. With few classes, or class-major logits, it holds W rows, and the lanes are rows.
   The loops over a buffer are the same for both. Probabilities become their logarithms there.
   Rows of weight 0 may hold anything. */
#include "vectors.h"

#define FEW_CLASSES 48
#define SEGMENT (1024 / W) /* vectors that are summed apart, so that small terms are not lost against a large sum */

INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int element_bytes(const Job *job) { return bytes_of(job->dtype); }
INLINE int lanes_are_rows(const Job *job) {
    return job->k <= FEW_CLASSES || (job->row_stride == 1 && job->class_stride != 1 && job->k <= 4096);
}
INLINE int64_t buffer_length(const Job *job) { return lanes_are_rows(job) ? job->k : (job->k + W - 1) / W; }
INLINE real mask_value(const Job *job) { return job->dtype == BFLOAT16 ? -0x1.fep127f : -BY_PRECISION(FLT_MAX, DBL_MAX); }
INLINE double weight_of(const Job *job, int64_t row) { return job->weights ? job->weights[row] : 1; }

/* `count` values that lie `step` apart. The lanes past them hold anything. */
static __attribute__((noinline)) vf load_one_by_one(const Job *job, int64_t at, int64_t step, int64_t count) {
    char packed[sizeof(vf)] = {0};
    for (int lane = 0; lane < lesser(count, W); lane++) {
        const char *stored = job->scores + element_bytes(job) * (at + lane * step);
        if (element_bytes(job) == 2) memcpy(packed + 2 * lane, stored, 2);
        else memcpy(packed + sizeof(real) * lane, stored, sizeof(real));
    }
    return widen(packed, job->dtype);
}

INLINE vf load(const Job *job, int64_t at, int64_t step, int64_t count) {
    if (step == 1 && at + W <= job->extent) return widen(job->scores + at * element_bytes(job), job->dtype);
    return load_one_by_one(job, at, step, count);
}

INLINE vf load_whole_vectors(const char *stored, int64_t count, vf *buffer, int dtype) {
    const int64_t bytes = W * bytes_of(dtype);
    vf top = splat(-INFINITY), z[TOGETHER];
    int64_t i = 0;
    for (; i + TOGETHER <= count; i += TOGETHER) {
        UNROLLED for (int j = 0; j < TOGETHER; j++) buffer[i + j] = z[j] = widen(stored + (i + j) * bytes, dtype);
        top = larger(top, larger(larger(z[0], z[1]), larger(z[2], z[3])));
    }
    for (; i < count; i++) top = larger(top, buffer[i] = widen(stored + i * bytes, dtype));
    return top;
}

/* One row as it is stored, padded with -inf. Returns the maximum of each lane. */
INLINE vf load_stored_row(const Job *job, int64_t row, vf *buffer) {
    int64_t at = row * job->row_stride, step = job->class_stride, i = step == 1 ? job->k / W : 0;
    const char *stored = job->scores + at * element_bytes(job);
    vf top = element_bytes(job) != 2  ? load_whole_vectors(stored, i, buffer, FLOAT32)
             : job->dtype == BFLOAT16 ? load_whole_vectors(stored, i, buffer, BFLOAT16)
                                      : load_whole_vectors(stored, i, buffer, FLOAT16);
    for (; i * W < job->k; i++) {
        whole count = (whole)lesser(job->k - i * W, W);
        buffer[i] = choose(LANES < count, load(job, at + i * W * step, step, count), splat(-INFINITY));
        top = larger(top, buffer[i]);
    }
    return top;
}

/* `count` rows as they are stored, a lane each, with zeros where `counted` is not set. Returns their maxima. */
static vf load_stored_rows(const Job *job, int64_t row, int64_t count, vi counted, vf *buffer) {
    if (job->class_stride == 1) {
        for (int64_t first = 0; first < job->k; first += W) {
            vf square[W];
            UNROLLED EACH_LANE square[lane] = load(job, (row + lesser(lane, count - 1)) * job->row_stride + first, 1, job->k - first);
            transpose(square);
            EACH_LANE buffer[first + lane] = square[lane];
        }
    } else {
        for (int64_t i = 0; i < job->k; i++)
            buffer[i] = load(job, row * job->row_stride + i * job->class_stride, job->row_stride, count);
    }
    vf top = splat(-INFINITY);
    for (int64_t i = 0; i < job->k; i++) top = larger(top, buffer[i] = choose(counted, buffer[i], splat(0)));
    return top;
}

/* As `Floor.logits` in _core/zero_floor.py: a 0 is 1e-12, or its row's least positive value if that is lower. */
static vf take_logarithms(vf *p, int64_t length, int by_rows) {
    vf least = splat((real)1e-12), top = splat(-INFINITY);
    for (int64_t i = 0; i < length; i++) least = choose(p[i] > 0, smaller(p[i], least), least);
    least = larger(splat(TINY), by_rows ? least : -max_of_lanes(-least));
    for (int64_t i = 0; i < length; i++) top = larger(top, p[i] = choose(p[i] < 0, p[i], logarithm(larger(least, p[i]))));
    return top;
}

/* The logits of one row. Returns their maximum. */
INLINE vf load_row(const Job *job, int64_t row, vf *buffer) {
    vf top = load_stored_row(job, row, buffer);
    return max_of_lanes(job->probs ? take_logarithms(buffer, (job->k + W - 1) / W, 0) : top);
}

/* The logits of `count` rows. Returns their maxima. */
INLINE vf load_rows(const Job *job, int64_t row, int64_t count, vi counted, vf *buffer) {
    vf top = load_stored_rows(job, row, count, counted, buffer);
    return job->probs ? take_logarithms(buffer, job->k, 1) : top;
}

/* Where the logits of a later buffer lie, so that memory is read while this one is worked on. */
typedef struct {
    uintptr_t at, step;
} Ahead;

INLINE Ahead ahead_of(const Job *job, int64_t row) {
    int64_t size = element_bytes(job), class_major = lanes_are_rows(job) && job->class_stride != 1;
    int64_t rows = lanes_are_rows(job) ? 4 * W : 1 + 1024 / job->k;
    return (Ahead){(uintptr_t)job->scores + (row + rows) * job->row_stride * size, (class_major ? job->class_stride : W) * size};
}

INLINE void prefetch(Ahead ahead, int64_t i) { __builtin_prefetch((const void *)(ahead.at + i * ahead.step), 0, 2); }

/* The weights of up to W rows. Returns which of them count. */
INLINE vi load_weights(const Job *job, int64_t row, int64_t count, double weights[W]) {
    vi counted = LANES < (whole)count;
    EACH_LANE weights[lane] = counted[lane] & 1;
    if (!job->weights) return counted;
    for (int lane = 0; lane < count; lane++) counted[lane] = -((weights[lane] = job->weights[row + lane]) > 0);
    return counted;
}

/* Clamped, since the caller could change its labels after they were checked. */
INLINE int64_t label_of(const Job *job, int64_t row) { return lesser(job->labels[row] & INT64_MAX, job->k - 1); }
