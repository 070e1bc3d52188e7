"""The two Triton kernels of vector scaling: one over rows for the softmax, then one over classes for the gradients.

A program takes BLOCK_N rows and BLOCK_K classes at a time. K is a compile-time constant, and the row stride comes in
units of ALIGN, so that loads can be vectorised. Offsets are int64.
"""

import triton
import triton.language as tl

MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def _row_indices(tile: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tile.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _load_logits(
    row_starts: tl.tensor, live: tl.tensor, columns: tl.tensor, column_stride: tl.tensor,
    K: tl.constexpr, MASK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile in float32; masks, and whatever lies outside the block, are -inf."""
    inside = live[:, None] & (columns < K)[None, :]
    offsets = columns.to(tl.int64) * column_stride
    logits = tl.load(row_starts[:, None] + offsets[None, :], mask=inside, other=0.0).to(tl.float32)
    return tl.where(inside & (logits > tl.full([], MASK, tl.float32)), logits, MINUS_INFINITY)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """A running maximum that is safe to subtract, even while every class so far is masked."""
    return tl.where(top == MINUS_INFINITY, 0.0, top)


@triton.jit
def _row_weights(weights: tl.tensor, weighted: tl.tensor, rows: tl.tensor, n_rows: tl.tensor) -> tl.tensor:
    given = tl.load(weights + rows, mask=rows < n_rows * weighted, other=1.0)
    return tl.where(rows < n_rows, given, 0.0)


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
    K: tl.constexpr, SOFT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if SOFT:
        inside = live[:, None] & (columns < K)[None, :]
        targets = tl.load(labels + rows[:, None] * K + columns[None, :], mask=inside, other=0.0).to(tl.float32)
    else:
        indices = tl.load(labels + rows, mask=live, other=-1).to(tl.int32)
        targets = (indices[:, None] == columns[None, :]).to(tl.float32)
    return targets


@triton.jit(
    do_not_specialize=["n_rows", "row_stride", "weighted"], do_not_specialize_on_alignment=["labels", "weights"]
)
def vector_rows_kernel(
    scores: tl.tensor, n_rows: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    labels: tl.tensor, weights: tl.tensor, weighted: tl.tensor, parameters: tl.tensor, row_state: tl.tensor,
    K: tl.constexpr, ALIGN: tl.constexpr, MASK: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SOFT: tl.constexpr, CENTER: tl.constexpr,
) -> None:  # fmt: skip
    """Vector scaling, first half: each row's mean, top logit, sum of exponentials and NLL."""
    rows = _row_indices(tl.program_id(0), BLOCK_N)
    live = _row_weights(weights, weighted, rows, n_rows) > 0
    row_starts = scores + rows * row_stride * ALIGN

    means = tl.zeros([BLOCK_N], tl.float32)
    if CENTER:
        counts = tl.zeros([BLOCK_N], tl.float32)
        for start in range(0, K, BLOCK_K):
            columns = start + tl.arange(0, BLOCK_K)
            logits = _load_logits(row_starts, live, columns, column_stride, K, MASK)
            means += tl.sum(tl.where(logits > MINUS_INFINITY, logits, 0.0), 1)
            counts += tl.sum((logits > MINUS_INFINITY).to(tl.float32), 1)
        means = means / tl.maximum(counts, 1.0)

    top = tl.full([BLOCK_N], MINUS_INFINITY, tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    true_logits = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        logits = _load_logits(row_starts, live, columns, column_stride, K, MASK)
        _, scaled = _affine(logits, means, parameters, columns, K)
        new_top = tl.maximum(top, tl.max(scaled, 1))
        shift = _finite(new_top)
        top, total = new_top, total * tl.exp(top - shift) + tl.sum(tl.exp(scaled - shift[:, None]), 1)
        targets = _targets(labels, rows, live, columns, K, SOFT)
        true_logits += tl.sum(tl.where(targets > 0, scaled, 0.0) * targets, 1)

    top = _finite(top)
    tl.store(row_state + rows * 4, means, mask=live)
    tl.store(row_state + rows * 4 + 1, top, mask=live)
    tl.store(row_state + rows * 4 + 2, total, mask=live)
    tl.store(row_state + rows * 4 + 3, tl.log(total) + (top - true_logits), mask=live)


@triton.jit(
    do_not_specialize=["n_rows", "row_stride", "weighted", "n_tiles"],
    do_not_specialize_on_alignment=["labels", "weights"],
)
def vector_columns_kernel(
    scores: tl.tensor, n_rows: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    labels: tl.tensor, weights: tl.tensor, weighted: tl.tensor, parameters: tl.tensor, row_state: tl.tensor,
    partials: tl.tensor, n_tiles: tl.tensor,
    K: tl.constexpr, ALIGN: tl.constexpr, MASK: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SOFT: tl.constexpr,
) -> None:  # fmt: skip
    """Vector scaling, second half: the gradients of BLOCK_K classes over `n_tiles` tiles of rows."""
    N_PARTS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    strip = tl.program_id(0) // N_PARTS
    columns = tl.program_id(0) % N_PARTS * BLOCK_K + tl.arange(0, BLOCK_K)
    weight_gradient = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    bias_gradient = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    tile = strip * n_tiles
    while tile < (strip + 1) * n_tiles:
        rows = _row_indices(tile, BLOCK_N)
        row_weights = _row_weights(weights, weighted, rows, n_rows)
        live = row_weights > 0
        logits = _load_logits(scores + rows * row_stride * ALIGN, live, columns, column_stride, K, MASK)
        means = tl.load(row_state + rows * 4, mask=live, other=0.0)
        top = tl.load(row_state + rows * 4 + 1, mask=live, other=0.0)
        share = 1 / tl.load(row_state + rows * 4 + 2, mask=live, other=1.0)
        features, scaled = _affine(logits, means, parameters, columns, K)
        residuals = tl.exp(scaled - top[:, None]) * share[:, None]
        residuals -= _targets(labels, rows, live, columns, K, SOFT)
        residuals *= row_weights.to(tl.float32)[:, None]
        weight_gradient += residuals * features
        bias_gradient += residuals
        tile += 1

    out = partials + strip.to(tl.int64) * (2 * K) + columns
    tl.store(out, tl.sum(weight_gradient.to(tl.float64), 0), mask=columns < K)
    tl.store(out + K, tl.sum(bias_gradient.to(tl.float64), 0), mask=columns < K)
