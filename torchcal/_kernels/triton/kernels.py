"""The Triton kernels. They read logits in their stored dtype and write only partial sums or row results.

A program takes BLOCK_N rows and walks over their K classes BLOCK_K at a time. K is a compile-time
constant, and the row stride comes in units of ALIGN, so that loads can be vectorised. Offsets are int64.
"""

import triton
import triton.language as tl

LOWEST_EXPONENT = tl.constexpr(-70.0)
MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def _row_indices(tile: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tile.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _load_logits(
    row_starts: tl.tensor, live: tl.tensor, columns: tl.tensor, column_stride: tl.tensor,
    K: tl.constexpr, MASK: tl.constexpr, WORK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile in the working dtype; masks, and whatever lies outside the block, are -inf."""
    inside = live[:, None] & (columns < K)[None, :]
    offsets = columns.to(tl.int64) * column_stride
    logits = tl.load(row_starts[:, None] + offsets[None, :], mask=inside, other=0.0).to(WORK)
    return tl.where(inside & (logits > tl.full([], MASK, WORK)), logits, MINUS_INFINITY)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """A running maximum that is safe to subtract, even while every class so far is masked."""
    return tl.where(top == MINUS_INFINITY, 0.0, top)


@triton.jit
def _exponent(logits: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.maximum((logits - top) * scale, LOWEST_EXPONENT)


@triton.jit
def _extend_softmax(top: tl.tensor, total: tl.tensor, logits: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Fold a tile into the running maximum and the running sum of exponentials."""
    new_top = tl.maximum(top, tl.max(logits, 1))
    shift = _finite(new_top)
    total = total * tl.exp(_exponent(top, shift, scale))
    return new_top, total + tl.sum(tl.exp(_exponent(logits, shift[:, None], scale)), 1)


@triton.jit
def _row_weights(weights: tl.tensor, rows: tl.tensor, live: tl.tensor, WEIGHTED: tl.constexpr) -> tl.tensor:
    row_weights = live.to(tl.float64)
    if WEIGHTED:
        row_weights = tl.load(weights + rows, mask=live, other=0.0)
    return row_weights


@triton.jit
def _store_sum(out: tl.tensor, values: tl.tensor, row_weights: tl.tensor) -> None:
    tl.store(out, tl.sum(tl.where(row_weights > 0, values.to(tl.float64) * row_weights, 0.0), 0))


@triton.jit
def temperature_kernel(
    scores: tl.tensor, n_rows: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    true_scores: tl.tensor, weights: tl.tensor, scales: tl.tensor, n_scales: tl.tensor, partials: tl.tensor,
    K: tl.constexpr, ALIGN: tl.constexpr, MASK: tl.constexpr, WORK: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """The seven `TemperatureSums` of one tile of rows at one scale, in one read.

    Neighbouring programs share their rows and differ in scale, so a grid of scales reads from L2.
    """
    program = tl.program_id(0)
    rows = _row_indices(program // n_scales, BLOCK_N)
    live = rows < n_rows
    row_starts = scores + rows * row_stride * ALIGN
    scale = tl.load(scales + program % n_scales)

    top = tl.full([BLOCK_N], MINUS_INFINITY, WORK)
    s0 = tl.zeros([BLOCK_N], WORK)
    s1, s2, s3, s4 = s0, s0, s0, s0
    for start in range(0, K, BLOCK_K):
        logits = _load_logits(row_starts, live, start + tl.arange(0, BLOCK_K), column_stride, K, MASK, WORK)
        new_top = tl.maximum(top, tl.max(logits, 1))
        shift = _finite(new_top)
        if K > BLOCK_K:
            # A higher maximum moves every earlier y by d: the binomial theorem moves their moments.
            d = _exponent(top, shift, scale)
            decay = tl.exp(d)
            s4 = decay * (s4 + d * (4 * s3 + d * (6 * s2 + d * (4 * s1 + d * s0))))
            s3 = decay * (s3 + d * (3 * s2 + d * (3 * s1 + d * s0)))
            s2 = decay * (s2 + d * (2 * s1 + d * s0))
            s1 = decay * (s1 + d * s0)
            s0 = decay * s0
        y = _exponent(logits, shift[:, None], scale)
        term = tl.exp(y)
        s0 += tl.sum(term, 1)
        term *= y
        s1 += tl.sum(term, 1)
        term *= y
        s2 += tl.sum(term, 1)
        term *= y
        s3 += tl.sum(term, 1)
        s4 += tl.sum(term * y, 1)
        top = new_top

    shortfall = tl.maximum(_finite(top) - tl.load(true_scores + rows, mask=live, other=0.0), 0.0) * scale
    confidence = 1 / s0
    mean = s1 * confidence
    variance = s2 * confidence - mean * mean
    third = s3 * confidence - mean * (3 * variance + mean * mean)
    fourth = (s4 - 4 * mean * s3) * confidence + 3 * mean * mean * (2 * variance + mean * mean)

    row_weights = _row_weights(weights, rows, live, WEIGHTED)
    out = partials + program.to(tl.int64) * 7
    _store_sum(out, tl.log(s0) + shortfall, row_weights)
    _store_sum(out + 1, mean + shortfall, row_weights)
    _store_sum(out + 2, variance, row_weights)
    _store_sum(out + 3, third, row_weights)
    _store_sum(out + 4, fourth - 3 * variance * variance, row_weights)
    _store_sum(out + 5, confidence, row_weights)
    _store_sum(out + 6, shortfall, row_weights)


@triton.jit
def row_scores_kernel(
    scores: tl.tensor, n_rows: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    true_scores: tl.tensor, scales: tl.tensor, confidences: tl.tensor, predictions: tl.tensor, losses: tl.tensor,
    K: tl.constexpr, ALIGN: tl.constexpr, MASK: tl.constexpr, WORK: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's confidence, first top class and NLL."""
    rows = _row_indices(tl.program_id(0), BLOCK_N)
    live = rows < n_rows
    row_starts = scores + rows * row_stride * ALIGN
    scale = tl.load(scales)

    top = tl.full([BLOCK_N], MINUS_INFINITY, WORK)
    total = tl.zeros([BLOCK_N], WORK)
    best = tl.zeros([BLOCK_N], tl.int32)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        logits = _load_logits(row_starts, live, columns, column_stride, K, MASK, WORK)
        new_top, total = _extend_softmax(top, total, logits, scale)
        first = tl.min(tl.where(logits == new_top[:, None], columns[None, :], K), 1)
        best = tl.where(new_top > top, first, best)
        top = new_top

    shortfall = (_finite(top) - tl.load(true_scores + rows, mask=live, other=0.0)) * scale
    tl.store(confidences + rows, 1 / total, mask=live)
    tl.store(predictions + rows, best.to(tl.int64), mask=live)
    tl.store(losses + rows, tl.log(total) + shortfall, mask=live)


@triton.jit
def _affine(
    logits: tl.tensor, means: tl.tensor, parameters: tl.tensor, columns: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """The features u, 0 where masked, and weight * u + bias, -inf where masked."""
    weight = tl.load(parameters + columns, mask=columns < K, other=0.0)
    bias = tl.load(parameters + K + columns, mask=columns < K, other=0.0)
    possible = logits > MINUS_INFINITY
    features = tl.where(possible, logits - means[:, None], 0.0)
    return features, tl.where(possible, features * weight[None, :] + bias[None, :], MINUS_INFINITY)


@triton.jit
def _targets(
    labels: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor,
    K: tl.constexpr, SOFT: tl.constexpr, WORK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if SOFT:
        inside = live[:, None] & (columns < K)[None, :]
        targets = tl.load(labels + rows[:, None] * K + columns[None, :], mask=inside, other=0.0).to(WORK)
    else:
        indices = tl.load(labels + rows, mask=live, other=-1).to(tl.int32)
        targets = (indices[:, None] == columns[None, :]).to(WORK)
    return targets


@triton.jit
def vector_rows_kernel(
    scores: tl.tensor, n_rows: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    labels: tl.tensor, parameters: tl.tensor, row_state: tl.tensor,
    K: tl.constexpr, ALIGN: tl.constexpr, MASK: tl.constexpr, WORK: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SOFT: tl.constexpr, CENTER: tl.constexpr,
) -> None:  # fmt: skip
    """Vector scaling, first half: each row's mean, top logit, sum of exponentials and NLL."""
    rows = _row_indices(tl.program_id(0), BLOCK_N)
    live = rows < n_rows
    row_starts = scores + rows * row_stride * ALIGN

    means = tl.zeros([BLOCK_N], WORK)
    if CENTER:
        counts = tl.zeros([BLOCK_N], WORK)
        for start in range(0, K, BLOCK_K):
            columns = start + tl.arange(0, BLOCK_K)
            logits = _load_logits(row_starts, live, columns, column_stride, K, MASK, WORK)
            means += tl.sum(tl.where(logits > MINUS_INFINITY, logits, 0.0), 1)
            counts += tl.sum((logits > MINUS_INFINITY).to(WORK), 1)
        means = means / tl.maximum(counts, 1.0)

    top = tl.full([BLOCK_N], MINUS_INFINITY, WORK)
    total = tl.zeros([BLOCK_N], WORK)
    true_logits = tl.zeros([BLOCK_N], WORK)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        logits = _load_logits(row_starts, live, columns, column_stride, K, MASK, WORK)
        _, scaled = _affine(logits, means, parameters, columns, K)
        top, total = _extend_softmax(top, total, scaled, 1.0)
        targets = _targets(labels, rows, live, columns, K, SOFT, WORK)
        true_logits += tl.sum(tl.where(targets > 0, scaled, 0.0) * targets, 1)

    top = _finite(top)
    tl.store(row_state + rows * 4, means, mask=live)
    tl.store(row_state + rows * 4 + 1, top, mask=live)
    tl.store(row_state + rows * 4 + 2, total, mask=live)
    tl.store(row_state + rows * 4 + 3, tl.log(total) + (top - true_logits), mask=live)


@triton.jit
def vector_columns_kernel(
    scores: tl.tensor, n_rows: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    labels: tl.tensor, parameters: tl.tensor, row_state: tl.tensor, weights: tl.tensor, partials: tl.tensor,
    K: tl.constexpr, ALIGN: tl.constexpr, MASK: tl.constexpr, WORK: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SOFT: tl.constexpr, WEIGHTED: tl.constexpr,
    TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Vector scaling, second half: the gradients of BLOCK_K classes over TILES tiles of rows."""
    strip = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    weight_gradient = tl.zeros([BLOCK_N, BLOCK_K], WORK)
    bias_gradient = tl.zeros([BLOCK_N, BLOCK_K], WORK)
    for tile in range(TILES):
        rows = _row_indices(strip * TILES + tile, BLOCK_N)
        live = rows < n_rows
        logits = _load_logits(scores + rows * row_stride * ALIGN, live, columns, column_stride, K, MASK, WORK)
        means = tl.load(row_state + rows * 4, mask=live, other=0.0)
        top = tl.load(row_state + rows * 4 + 1, mask=live, other=0.0)
        share = 1 / tl.load(row_state + rows * 4 + 2, mask=live, other=1.0)
        features, scaled = _affine(logits, means, parameters, columns, K)
        residuals = tl.exp(scaled - top[:, None]) * share[:, None]
        residuals -= _targets(labels, rows, live, columns, K, SOFT, WORK)
        if WEIGHTED:
            residuals *= _row_weights(weights, rows, live, WEIGHTED).to(WORK)[:, None]
        weight_gradient += residuals * features
        bias_gradient += residuals

    out = partials + strip.to(tl.int64) * (2 * K) + columns
    tl.store(out, tl.sum(weight_gradient.to(tl.float64), 0), mask=columns < K)
    tl.store(out + K, tl.sum(bias_gradient.to(tl.float64), 0), mask=columns < K)
