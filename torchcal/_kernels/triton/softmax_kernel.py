"""One Triton kernel for the temperature sums, the one-pass grid, the bins and the scores of rows.

Each thread serves one row at one scale, and LANES threads share a row. A thread keeps its own running maximum and
its own moments sum(2^y y^m), with y = b log2(e) (z - max), so the loop over classes needs no barrier or shuffle.
Tensors of shape [THREADS] hold a value for each thread.
"""

import triton
import triton.language as tl

from torchcal._kernels.triton.tiles import INFINITY, LOG2_E, add_to_bin, clear, finite, is_mask, note_fault, row_weights

LOWEST_EXPONENT = tl.constexpr(-120.0)
LN_2 = tl.constexpr(0.6931471805599453)
TINY = tl.constexpr(2.0**-126)
N_SUMS = tl.constexpr(7)
N_SQUARES = tl.constexpr(4)
N_TOTALS = tl.constexpr(3)


@triton.jit
def _exponent(logits: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Clamped, since 0 x -inf is NaN. A NaN that was there stays, and so shows in the NLL."""
    return tl.maximum((logits - top) * scale, LOWEST_EXPONENT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _logarithm(probs: tl.tensor) -> tl.tensor:
    """As `Floor.logits`, of probabilities that hold no 0."""
    return tl.log(tl.maximum(probs, TINY, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, PROBS: tl.constexpr) -> tl.tensor:
    logits = tl.load(pointers, mask=mask, other=-INFINITY).to(tl.float32)
    if PROBS:
        logits = tl.where(mask, _logarithm(logits), -INFINITY)
    elif pointers.dtype.element_ty == tl.float16:  # The others' minimum is low enough as it is.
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
    top, s0, s1, s2, s3, s4, unscaled, rival, squares = state
    d = _exponent(top, finite(new_top), scale)
    decay = tl.exp2(d)
    s4 = decay * (s4 + d * (4 * s3 + d * (6 * s2 + d * (4 * s1 + d * s0))))
    s3 = decay * (s3 + d * (3 * s2 + d * (3 * s1 + d * s0)))
    s2 = decay * (s2 + d * (2 * s1 + d * s0))
    s1 = decay * (s1 + d * s0)
    unscaled *= tl.exp2((top - finite(new_top)) * LOG2_E)
    return new_top, decay * s0, s1, s2, s3, s4, unscaled, rival, decay * decay * squares


@triton.jit
def _with_tile(state: tl.tuple, logits: tl.tensor, before_label: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """What a variant does not store is never computed: the compiler drops it."""
    logits, before_label = _tile(logits, scale.shape[0]), _tile(before_label, scale.shape[0])
    top, s0, s1, s2, s3, s4, unscaled, rival, squares = _raised(state, tl.maximum(state[0], tl.max(logits, 1)), scale)
    shift = finite(top)[:, None]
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
        squares + tl.sum(term * term, 1),
    )


@triton.jit
def _read_row(
    start: tl.tensor, skew: tl.tensor, n_classes: tl.tensor, class_stride: tl.tensor, live: tl.tensor,
    label: tl.tensor, scale: tl.tensor,
    LANES: tl.constexpr, VECTORS: tl.constexpr, VECTOR: tl.constexpr, PROBS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each thread's state after its share of the row. `skew` is how far `start` lies past a 16-byte boundary."""
    zero = tl.zeros(scale.shape, tl.float32)
    state = (zero - INFINITY, zero, zero, zero, zero, zero, zero, zero - INFINITY, zero)
    head = tl.where(live, (VECTOR - skew) % VECTOR, 0)
    n_vectors = tl.where(live, (n_classes - head) // VECTOR, 0)
    if VECTOR > 1:
        # Only whole, aligned vectors load at once. What lies before and after them is read one by one.
        EDGES: tl.constexpr = (2 * VECTOR + LANES - 1) // LANES
        edge = _places(EDGES, scale.shape[0], LANES)
        column = tl.where(edge < _repeated(head, EDGES), edge, edge + _repeated(n_vectors * VECTOR, EDGES))
        edges = _load(_repeated(start, EDGES) + column, _repeated(live, EDGES) & (column < n_classes), PROBS)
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
            logits, before_label = _load(pointers, inside[:, None], PROBS), columns < to_label[:, None]
        else:
            pointers = _repeated(start, VECTORS) + (vectors + done).to(tl.int64) * class_stride
            logits, before_label = _load(pointers, inside, PROBS), vectors < to_label
        state = _with_tile(state, logits, before_label, scale)
        done += VECTORS * LANES
    return state


@triton.jit
def _plus(total: tl.tensor, value: tl.tensor, weight: tl.tensor, counted: tl.tensor) -> tl.tensor:
    return total + tl.where(counted, value, 0.0).to(tl.float64) * weight


@triton.jit
def _of_scale(totals: tl.tensor, SCALES: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """[SCALES] the sum over the threads of each scale."""
    return tl.sum(tl.sum(tl.reshape(totals, [totals.shape[0] // (SCALES * LANES), SCALES, LANES]), 2), 0)


@triton.jit(
    do_not_specialize=[
        *("n_rows", "n_classes", "row_stride", "class_stride", "skew", "label_stride", "ignore_index", "soft"),
        *("weight_stride", "n_scales", "n_bins", "n_lines", "n_kept", "notes_faults"),
    ],
    do_not_specialize_on_alignment=["scores", "labels", "true_scores", "weights"],
)
def softmax_kernel(
    scores: tl.tensor, n_rows: tl.tensor, n_classes: tl.tensor, row_stride: tl.tensor, class_stride: tl.tensor,
    skew: tl.tensor, labels: tl.tensor, label_stride: tl.tensor, ignore_index: tl.int64, true_scores: tl.tensor,
    soft: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor,
    first_scale: tl.tensor, second_scale: tl.tensor, scales: tl.tensor, n_scales: tl.tensor, n_bins: tl.tensor,
    partials: tl.tensor, n_lines: tl.tensor, by_row: tl.tensor, n_kept: tl.tensor,
    findings: tl.tensor, notes_faults: tl.tensor,
    THREADS: tl.constexpr, SCALES: tl.constexpr, LANES: tl.constexpr, VECTORS: tl.constexpr, VECTOR: tl.constexpr,
    DERIVED: tl.constexpr, UNSCALED: tl.constexpr, PREDICTS: tl.constexpr, PROBS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program adds up every so-manyth group of rows, into `n_lines` lines of `partials`.

    A line holds a row of `Backend.softmax_sums` for each scale, then the N_SQUARES sums of squared slopes for each,
    and then the N_TOTALS of `RawSums`. With bins, each row of a group has its own line. With UNSCALED, the threads of
    the first scale also find the NLL of the second, which is 1. With PROBS, the logits are the scores' logarithms.

    `by_row` takes (n_kept, 2, n) slopes and curvatures if DERIVED, and otherwise the (3, n) `RowScores`.
    """
    ROWS: tl.constexpr = THREADS // (SCALES * LANES)
    thread = tl.arange(0, THREADS)
    program = tl.program_id(0).to(tl.int64)
    which = thread // LANES % SCALES
    if SCALES <= 2:  # These come by value, so a search uploads nothing.
        scale = tl.where(which == 0, first_scale, second_scale)
    else:
        scale = tl.load(scales + which, mask=which < n_scales, other=1.0)
    # Flags and not constants, since every constant doubles the variants to compile.
    each = tl.zeros([THREADS], tl.int32)
    is_soft = each + soft != 0
    has_bins = each + n_bins != 0

    card_size = N_SUMS + 6 * n_bins
    line_size = n_scales * (card_size + N_SQUARES) + N_TOTALS
    line = partials + program * n_lines * line_size
    clear(line, n_lines * line_size)
    own_bins = line + thread // (SCALES * LANES) * line_size + which * card_size + N_SUMS

    zero = tl.zeros([THREADS], tl.float64)
    sums = (zero, zero, zero, zero, zero, zero, zero)
    squared = (zero, zero, zero, zero)
    unscaled_nll, total_weight, brier = zero, zero, zero
    n_unlike = each
    first_row = program * ROWS
    while first_row < n_rows:
        row = first_row + thread // (SCALES * LANES)
        inside = (row < n_rows) & (which < n_scales)
        weight = row_weights(weights, weight_stride, row, n_rows)
        label = tl.load(labels + row * label_stride, mask=inside & ~is_soft, other=0)
        live = inside & (weight > 0) & (label != ignore_index)
        is_known = (label >= 0) & (label < n_classes)
        offset = row * row_stride
        true = tl.load(scores + offset + label * class_stride, mask=live & is_known & ~is_soft, other=0.0)
        true = tl.where(is_soft, tl.load(true_scores + row, mask=live & is_soft, other=0.0), true.to(tl.float32))
        if PROBS:
            true = _logarithm(true)

        row_skew = (offset + skew).to(tl.int32) & (VECTOR - 1)
        state = _read_row(
            scores + offset, row_skew, n_classes, class_stride, live, label.to(tl.int32), scale,
            LANES, VECTORS, VECTOR, PROBS,
        )  # fmt: skip
        top, s0, s1, s2, s3, s4, unscaled, rival, squares = _raised(state, _of_row(state[0], LANES, True), scale)
        s0, s1, s2 = _of_row(s0, LANES, False), _of_row(s1, LANES, False), _of_row(s2, LANES, False)
        s3, s4, unscaled = _of_row(s3, LANES, False), _of_row(s4, LANES, False), _of_row(unscaled, LANES, False)

        leads = live & (thread % LANES == 0)
        is_masked = is_mask(true, scores)
        is_infinite = s0 != s0
        gap = tl.where(is_masked, INFINITY, tl.maximum(top - true, 0.0))
        confidence = tl.div_rn(1.0, s0)
        shortfall = gap * (scale * LN_2)
        nll = tl.log(s0) + shortfall
        mean = s1 * confidence
        variance = s2 * confidence - mean * mean
        third = s3 * confidence - mean * (3 * variance + mean * mean)
        fourth = (s4 - 4 * mean * s3) * confidence + 3 * mean * mean * (2 * variance + mean * mean)
        slope = mean * LN_2 + shortfall
        curvature = variance * (LN_2 * LN_2)
        sums = (
            _plus(sums[0], nll, weight, leads),
            _plus(sums[1], slope, weight, leads),
            _plus(sums[2], curvature, weight, leads),
            _plus(sums[3], third * (LN_2 * LN_2 * LN_2), weight, leads),
            _plus(sums[4], (fourth - 3 * variance * variance) * (LN_2 * LN_2 * LN_2 * LN_2), weight, leads),
            _plus(sums[5], confidence, weight, leads),
            _plus(sums[6], shortfall, weight, leads),
        )
        pull = tl.where(leads, slope, 0.0).to(tl.float64) * weight
        squared = (
            _plus(squared[0], slope, pull * weight, leads),
            _plus(squared[1], curvature, pull * weight, leads),
            _plus(squared[2], slope, pull, leads),
            _plus(squared[3], curvature, pull, leads),
        )
        unscaled_nll = _plus(unscaled_nll, tl.log(unscaled) + gap, weight, leads)
        true_term = tl.exp2(-gap * scale)
        others = tl.maximum(_of_row(squares, LANES, False) - true_term * true_term, 0.0)
        brier = _plus(brier, (others + (s0 - true_term) * (s0 - true_term)) * confidence * confidence, weight, leads)

        heads = leads & (which == 0)
        is_bad = is_masked | is_infinite | ~is_known
        total_weight = _plus(total_weight, tl.where(is_bad, float("nan"), 1.0), weight, heads)
        n_unlike += (heads & ((top > 2) | (true < -1))).to(tl.int32)
        if notes_faults != 0:
            note_fault(findings + each, 0, heads & ~is_known, row, label)
            note_fault(findings + each, 1, heads & is_infinite, row, tl.where(top == INFINITY, top, s0))
            note_fault(findings + each, 2, heads & is_masked, row, true)

        is_kept = inside & (thread % LANES == 0) & (which < n_kept)
        if DERIVED:
            own_slopes = by_row + (2 * which.to(tl.int64) * n_rows + row)
            tl.store(own_slopes, tl.where(live, slope, 0.0), mask=is_kept)
            tl.store(own_slopes + n_rows, tl.where(live, curvature, 0.0), mask=is_kept)
        if PREDICTS:
            correct = ((true == top) & (_of_row(rival, LANES, True) < top)).to(tl.float32)
            add_to_bin(own_bins, n_bins, confidence, correct, weight, leads & has_bins)
            if not DERIVED:
                tl.store(by_row + row, tl.where(live, confidence, 0.0), mask=is_kept)
                tl.store(by_row + n_rows + row, tl.where(live, correct, 0.0), mask=is_kept)
                tl.store(by_row + n_rows + n_rows + row, tl.where(live, nll, 0.0), mask=is_kept)
        first_row += tl.num_programs(0) * ROWS

    cards = tl.arange(0, SCALES)
    for i in tl.static_range(N_SUMS if DERIVED else 1):
        tl.store(line + cards * card_size + i, _of_scale(sums[i], SCALES, LANES), mask=cards < n_scales)
    if UNSCALED:
        tl.store(line + card_size, tl.sum(unscaled_nll))
    line += n_scales * card_size
    if DERIVED:
        for i in tl.static_range(N_SQUARES):
            tl.store(line + cards * N_SQUARES + i, _of_scale(squared[i], SCALES, LANES), mask=cards < n_scales)
    line += n_scales * N_SQUARES
    tl.store(line, tl.sum(total_weight))
    tl.store(line + 1, tl.sum(n_unlike).to(tl.float64))
    if SCALES == 1 and not (DERIVED or PREDICTS):
        tl.store(line + 2, tl.sum(brier))
