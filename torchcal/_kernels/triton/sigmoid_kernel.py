"""The Triton form of the kernel that `_kernels/sigmoid.py` describes."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FARTHEST = tl.constexpr(1e30)


@triton.jit
def _log_one_plus(t: tl.tensor) -> tl.tensor:
    """2 atanh(t / (2 + t)) for t in [0, 1], which keeps the digits of a tiny t."""
    s = t / (2 + t)
    q = s * s
    return 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q * (1 / 11 + q * (1 / 12)))))))


@triton.jit(do_not_specialize=["n_rows", "n_columns", "n_problems", "weighted", "has_slopes"])
def sigmoid_kernel(
    scores: tl.tensor, labels: tl.tensor, weights: tl.tensor, weighted: tl.tensor, n_rows: tl.tensor,
    n_columns: tl.tensor, n_problems: tl.tensor, parameters: tl.tensor, sums: tl.tensor,
    slopes: tl.tensor, has_slopes: tl.tensor, BLOCK: tl.constexpr, BETA: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` is (strips of rows, problems, 11). Neighbouring programs read the same rows, which are then in cache."""
    program = tl.program_id(0).to(tl.int64)
    problem, row = program % n_problems, program // n_problems * BLOCK + tl.arange(0, BLOCK)
    at, inside, own = problem % n_columns * n_rows + row, row < n_rows, parameters + problem * 8
    weight = tl.load(weights + at, mask=inside & (tl.zeros([BLOCK], tl.int32) + weighted != 0), other=1.0)
    weight = tl.where(inside, weight, 0.0)
    score, y = tl.load(scores + at, mask=inside, other=0.0).to(tl.float32), tl.load(labels + at, mask=inside, other=0.0)
    if scores.dtype.element_ty == tl.float16:  # The others' minimum is low enough as it is.
        score = tl.where(score == -65504.0, -float("inf"), score)
    s = tl.minimum(tl.maximum(score * tl.load(own), -FARTHEST), FARTHEST)
    soft = _log_one_plus(tl.exp2(-tl.abs(s) * LOG2_E))
    x = (tl.minimum(s, 0.0) - soft if BETA else s) - tl.load(own + 4)
    other = tl.maximum(s, 0.0) + soft - tl.load(own + 5)
    odds = tl.load(own + 1) + tl.load(own + 2) * x
    if BETA:
        odds += tl.load(own + 3) * other
    no, miss, says_yes, size = tl.load(own + 6), tl.load(own + 7), odds > 0, tl.abs(odds)
    wrong = tl.where(says_yes, y * miss + (1 - y) * (1 - no), y * (1 - miss) + (1 - y) * no)
    side, tail = tl.where(says_yes, 1.0, -1.0), tl.exp2(-size * LOG2_E)
    likely = 1 / (1 + tail)
    unlikely, shortfall = tail * likely, wrong * size
    r, h = side * (wrong - unlikely), likely * unlikely
    first = (_log_one_plus(tail) + shortfall, r * x, r, h * x * x, h * x, h)
    if BETA:
        last = (r * other, h * other * other, h * x * other, h * other)
    else:
        last = (h * x * x * x * side * (unlikely - likely), h * x * x * x * x * (1 - 6 * h), likely, shortfall)
        is_kept = inside & (tl.zeros([BLOCK], tl.int32) + has_slopes != 0)
        tl.store(slopes + 2 * problem * n_rows + row, first[1], mask=is_kept)
        tl.store(slopes + (2 * problem + 1) * n_rows + row, first[3], mask=is_kept)
    out = sums + program * 11
    for i in tl.static_range(6):
        tl.store(out + i, tl.sum(first[i].to(tl.float64) * weight))
    tl.store(out + 6, tl.sum(((says_yes != (s > 0)) & (weight > 0)).to(tl.float64)))
    for i in tl.static_range(4):
        tl.store(out + 7 + i, tl.sum(last[i].to(tl.float64) * weight))
