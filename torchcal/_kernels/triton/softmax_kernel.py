"""One Triton kernel for the temperature sums, the one-pass grid, the bins and the scores of rows.

Each thread serves one row at one scale, and LANES threads share a row. A thread keeps its own running maximum and
its own moments sum(2^y y^m), with y = b log2(e) (z - max), so the loop over classes needs no barrier or shuffle.
Tensors of shape [THREADS] hold a value for each thread.
"""

import triton
import triton.language as tl

LOWEST_EXPONENT = tl.constexpr(-120.0)
INFINITY = tl.constexpr(float("inf"))
LN_2 = tl.constexpr(0.6931471805599453)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _exponent(logits: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Clamped, since 0 x -inf is NaN. A NaN that was there stays, and so shows in the NLL."""
    return tl.maximum((logits - top) * scale, LOWEST_EXPONENT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract, even while every class so far is masked."""
    return tl.where(top == -INFINITY, 0.0, top)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    logits = tl.load(pointers, mask=mask, other=-INFINITY).to(tl.float32)
    if pointers.dtype.element_ty == tl.float16:  # The others' minimum is low enough as it is.
        logits = tl.where(logits == -65504.0, -INFINITY, logits)
    return logits


@triton.jit
def _repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Loads are laid out flat, as [TIMES x THREADS], since only then does every Triton keep each part in its thread."""
    return tl.reshape(tl.broadcast_to(values[None, :], [TIMES, values.shape[0]]), [TIMES * values.shape[0]])


@triton.jit
def _places(TIMES: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """In that flat layout, which piece of its row each thread takes each time."""
    index = tl.arange(0, TIMES * THREADS)
    return index // THREADS * LANES + index % LANES


@triton.jit
def _tile(flat: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """[THREADS, elements], from [vectors x THREADS] or [vectors x THREADS, elements of a vector]."""
    VECTORS: tl.constexpr = flat.shape[0] // THREADS
    ELEMENTS: tl.constexpr = flat.numel // THREADS
    return tl.reshape(
        tl.permute(tl.reshape(flat, [VECTORS, THREADS, ELEMENTS // VECTORS]), [1, 0, 2]), [THREADS, ELEMENTS]
    )


@triton.jit
def _of_row(values: tl.tensor, LANES: tl.constexpr, MAXIMUM: tl.constexpr) -> tl.tensor:
    """The sum or maximum over the threads that share a row, in each of them."""
    if LANES > 1:
        grouped = tl.reshape(values, [values.shape[0] // LANES, LANES])
        reduced = tl.max(grouped, 1, keep_dims=True) if MAXIMUM else tl.sum(grouped, 1, keep_dims=True)
        values = tl.reshape(tl.broadcast_to(reduced, grouped.shape), values.shape)
    return values


@triton.jit
def _raised(state: tl.tuple, new_top: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """A higher maximum moves every earlier y by d, and the binomial theorem moves their moments."""
    top, s0, s1, s2, s3, s4, unscaled, rival = state
    d = _exponent(top, _finite(new_top), scale)
    decay = tl.exp2(d)
    s4 = decay * (s4 + d * (4 * s3 + d * (6 * s2 + d * (4 * s1 + d * s0))))
    s3 = decay * (s3 + d * (3 * s2 + d * (3 * s1 + d * s0)))
    s2 = decay * (s2 + d * (2 * s1 + d * s0))
    s1 = decay * (s1 + d * s0)
    unscaled *= tl.exp2((top - _finite(new_top)) * LOG2_E)
    return new_top, decay * s0, s1, s2, s3, s4, unscaled, rival


@triton.jit
def _with_tile(state: tl.tuple, logits: tl.tensor, before_label: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """What a variant does not store is never computed: the compiler drops it."""
    logits, before_label = _tile(logits, scale.shape[0]), _tile(before_label, scale.shape[0])
    top, s0, s1, s2, s3, s4, unscaled, rival = _raised(state, tl.maximum(state[0], tl.max(logits, 1)), scale)
    shift = _finite(top)[:, None]
    y = _exponent(logits, shift, scale[:, None])
    term = tl.exp2(y)
    square = y * y
    second = term * square
    return (
        top,
        s0 + tl.sum(term, 1),
        s1 + tl.sum(term * y, 1),
        s2 + tl.sum(second, 1),
        s3 + tl.sum(second * y, 1),
        s4 + tl.sum(second * square, 1),
        unscaled + tl.sum(tl.exp2((logits - shift) * LOG2_E), 1),
        tl.maximum(rival, tl.max(tl.where(before_label, logits, -INFINITY), 1)),
    )


@triton.jit
def _read_row(
    start: tl.tensor, skew: tl.tensor, n_classes: tl.tensor, class_stride: tl.tensor, live: tl.tensor,
    label: tl.tensor, scale: tl.tensor,
    LANES: tl.constexpr, VECTORS: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each thread's state after its share of the row. `skew` is how far `start` lies past a 16-byte boundary."""
    zero = tl.zeros(scale.shape, tl.float32)
    state = (zero - INFINITY, zero, zero, zero, zero, zero, zero, zero - INFINITY)
    head = tl.where(live, (VECTOR - skew) % VECTOR, 0)
    n_vectors = tl.where(live, (n_classes - head) // VECTOR, 0)
    if VECTOR > 1:
        # Only whole, aligned vectors load at once. What lies before and after them is read one by one.
        EDGES: tl.constexpr = (2 * VECTOR + LANES - 1) // LANES
        edge = _places(EDGES, scale.shape[0], LANES)
        column = tl.where(edge < _repeated(head, EDGES), edge, edge + _repeated(n_vectors * VECTOR, EDGES))
        edges = _load(_repeated(start, EDGES) + column, _repeated(live, EDGES) & (column < n_classes))
        state = _with_tile(state, edges, column < _repeated(label, EDGES), scale)
    vectors = _places(VECTORS, scale.shape[0], LANES)
    done = 0
    while done < n_classes // VECTOR:
        inside = vectors < _repeated(n_vectors - done, VECTORS)
        to_label = _repeated(label - head - done * VECTOR, VECTORS)
        if VECTOR > 1:
            columns = vectors[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
            pointers = _repeated(start + head + done * VECTOR, VECTORS)[:, None] + columns
            pointers = tl.max_contiguous(tl.multiple_of(pointers, [1, 16]), [1, VECTOR])
            logits, before_label = _load(pointers, inside[:, None]), columns < to_label[:, None]
        else:
            pointers = _repeated(start, VECTORS) + (vectors + done).to(tl.int64) * class_stride
            logits, before_label = _load(pointers, inside), vectors < to_label
        state = _with_tile(state, logits, before_label, scale)
        done += VECTORS * LANES
    return state


@triton.jit
def _add_to_bins(
    bins: tl.tensor, n_bins: tl.tensor, confidence: tl.tensor, correct: tl.tensor, weight: tl.tensor, mask: tl.tensor
) -> None:
    """A bin is (lo, hi]. No two threads share their bins, so the atomics neither queue nor vary in order."""
    stated = tl.where(confidence <= 1, confidence, 1.0)  # A NaN shows in the NLL.
    count = n_bins.to(tl.float32)
    nearest = (stated * count + 0.5).to(tl.int32)
    bins += nearest - (stated <= tl.div_rn(nearest.to(tl.float32), count)).to(tl.int32)
    p, y = stated.to(tl.float64), correct.to(tl.float64)
    terms = (weight, weight * p, weight * y, weight * p * p, weight * y, weight * (p - y) * (p - y))
    for i in tl.static_range(6):
        tl.atomic_add(bins + i * n_bins, terms[i], mask=mask, sem="relaxed")


@triton.jit(
    do_not_specialize=[
        "n_rows",
        "n_classes",
        "row_stride",
        "class_stride",
        "skew",
        "soft",
        "weighted",
        "n_scales",
        "n_bins",
        "n_slopes",
    ],
    do_not_specialize_on_alignment=["scores", "labels", "true_scores", "weights"],
)
def softmax_kernel(
    scores: tl.tensor, n_rows: tl.tensor, n_classes: tl.tensor, row_stride: tl.tensor, class_stride: tl.tensor,
    skew: tl.tensor, labels: tl.tensor, true_scores: tl.tensor, soft: tl.tensor, weights: tl.tensor,
    weighted: tl.tensor, scales: tl.tensor, n_scales: tl.tensor, n_bins: tl.tensor,
    sums: tl.tensor, bins: tl.tensor, row_scores: tl.tensor, n_slopes: tl.tensor,
    THREADS: tl.constexpr, SCALES: tl.constexpr, LANES: tl.constexpr, VECTORS: tl.constexpr, VECTOR: tl.constexpr,
    DERIVED: tl.constexpr, UNSCALED: tl.constexpr, PREDICTS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program adds up every so-manyth group of rows.

    `sums` is (programs, SCALES, 8): the `TemperatureSums`, then with UNSCALED the NLL at scale 1. With PREDICTS it
    fills `bins`, (programs, rows of a group, SCALES, 6, n_bins), or if there are none the (n, 3) `row_scores`.
    With DERIVED, that tensor takes the (n_slopes, 2, n) slopes and curvatures instead.
    """
    ROWS: tl.constexpr = THREADS // (SCALES * LANES)
    thread, program = tl.arange(0, THREADS), tl.program_id(0).to(tl.int64)
    lane, which = thread % LANES, thread // LANES % SCALES
    scale = tl.load(scales + which, mask=which < n_scales, other=1.0)
    zero = tl.zeros([THREADS], tl.float64)
    # Flags and not constants, since every constant doubles the variants to compile.
    each = tl.zeros([THREADS], tl.int32)
    is_soft, is_weighted, has_bins = each + soft != 0, each + weighted != 0, each + n_bins != 0
    totals = (zero, zero, zero, zero, zero, zero, zero, zero)

    first_row = program * ROWS
    while first_row < n_rows:
        row = first_row + thread // (SCALES * LANES)
        inside = (row < n_rows) & (which < n_scales)
        weight = tl.load(weights + row, mask=inside & is_weighted, other=1.0)
        live = inside & (weight > 0)
        label = tl.load(labels + row, mask=live & ~is_soft, other=0)
        offset = row * row_stride
        true = _load(scores + offset + label * class_stride, live & ~is_soft)
        true = tl.where(is_soft, tl.load(true_scores + row, mask=live & is_soft, other=0.0), true)

        row_skew = (offset + skew).to(tl.int32) & (VECTOR - 1)
        state = _read_row(
            scores + offset, row_skew, n_classes, class_stride, live, label.to(tl.int32), scale,
            LANES, VECTORS, VECTOR,
        )  # fmt: skip
        top, s0, s1, s2, s3, s4, unscaled, rival = _raised(state, _of_row(state[0], LANES, True), scale)
        s0, s1, s2 = _of_row(s0, LANES, False), _of_row(s1, LANES, False), _of_row(s2, LANES, False)
        s3, s4, unscaled = _of_row(s3, LANES, False), _of_row(s4, LANES, False), _of_row(unscaled, LANES, False)

        # Below the highest of the three dtypes' minima, the true class is masked.
        gap = tl.where(true <= -3.3895e38, INFINITY, tl.maximum(top - true, 0.0))
        confidence, shortfall = tl.div_rn(1.0, s0), gap * (scale * LN_2)
        nll = tl.log(s0) + shortfall
        mean = s1 * confidence
        variance = s2 * confidence - mean * mean
        third = s3 * confidence - mean * (3 * variance + mean * mean)
        fourth = (s4 - 4 * mean * s3) * confidence + 3 * mean * mean * (2 * variance + mean * mean)
        leads = live & (lane == 0)
        slope, curvature = mean * LN_2 + shortfall, variance * (LN_2 * LN_2)
        if DERIVED:
            own_slopes, is_kept = row_scores + (2 * which * n_rows + row), leads & (which < n_slopes)
            tl.store(own_slopes, slope, mask=is_kept)
            tl.store(own_slopes + n_rows, curvature, mask=is_kept)
        totals = (
            _plus(totals[0], nll, weight, leads),
            _plus(totals[1], slope, weight, leads),
            _plus(totals[2], curvature, weight, leads),
            _plus(totals[3], third * (LN_2 * LN_2 * LN_2), weight, leads),
            _plus(totals[4], (fourth - 3 * variance * variance) * (LN_2 * LN_2 * LN_2 * LN_2), weight, leads),
            _plus(totals[5], confidence, weight, leads),
            _plus(totals[6], shortfall, weight, leads),
            _plus(totals[7], tl.log(unscaled) + gap, weight, leads),
        )
        if PREDICTS:
            correct = ((true == top) & (_of_row(rival, LANES, True) < top)).to(tl.float32)
            own_bins = bins + (program * (ROWS * SCALES) + thread // LANES) * (6 * n_bins)
            _add_to_bins(own_bins, n_bins, confidence, correct, weight, leads & has_bins)
            results = (confidence, correct, nll)
            for i in tl.static_range(3):
                tl.store(row_scores + row * 3 + i, results[i], mask=leads & ~has_bins)
        first_row += tl.num_programs(0) * ROWS

    out = sums + (program * SCALES + tl.arange(0, SCALES)) * 8
    for i in tl.static_range(8):
        if i == 0 or (UNSCALED if i == 7 else DERIVED):
            tl.store(out + i, tl.sum(tl.sum(tl.reshape(totals[i], [ROWS, SCALES, LANES]), 2), 0))


@triton.jit
def _plus(total: tl.tensor, value: tl.tensor, weight: tl.tensor, counted: tl.tensor) -> tl.tensor:
    return total + tl.where(counted, value, 0.0).to(tl.float64) * weight
