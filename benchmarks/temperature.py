"""A temperature fit, from raw tensors to T, beside other libraries' and the cost of touching the logits."""

import math
import multiprocessing
import warnings

import torch
from torch.nn.functional import cross_entropy

from benchmarks.harness import duration, measure, overconfident, print_header, print_row
from torchcal import CalibrationWarning, TemperatureScaler

INPUTS = (
    ((10_000, 100), torch.float32),
    ((50_000, 1000), torch.float32),
    ((1_000_000, 10), torch.float32),
    ((2048, 50_257), torch.float32),
    ((16, 19, 512, 512), torch.float32),
    ((50_000, 1000), torch.bfloat16),
)


def scikit_learn(logits, labels):
    # The solver alone: CalibratedClassifierCV would add a wrapper's costs.
    from sklearn.calibration import _TemperatureScaling

    return 1 / float(_TemperatureScaling().fit(logits.cpu().numpy(), labels.cpu().numpy()).beta_)


def probmetrics(logits, labels):
    from probmetrics.calibrators import TemperatureScalingCalibrator
    from probmetrics.distributions import CategoricalLogits

    calibrator = TemperatureScalingCalibrator()
    calibrator.fit_torch(CategoricalLogits(logits), labels)
    return 1 / float(calibrator.invtemp_)


def autograd_lbfgs(logits, labels):
    log_scale = torch.zeros((), device=logits.device, requires_grad=True)
    solver = torch.optim.LBFGS([log_scale], max_iter=50, line_search_fn="strong_wolfe")

    def closure():
        solver.zero_grad()
        loss = cross_entropy(logits * log_scale.exp(), labels)
        loss.backward()
        return loss

    solver.step(closure)
    return math.exp(-log_scale.item())


def warm_cross_entropy(rows, labels):
    """In blocks that stay in cache. On a whole tensor it spends most of its time on fresh pages for its output."""
    step = max(1, 2**19 // rows.shape[1])
    blocks = zip(rows.split(step), labels.split(step), strict=True)
    # As floats: kept tensors would split the freed block, and the next would get fresh pages after all.
    return sum(float(cross_entropy(*block, reduction="sum")) for block in blocks)


def exact_temperature(rows, labels):
    """Newton's method in float64, from the temperature that the logits were made with."""
    scale = 0.5
    for _ in range(4):
        slope = curvature = 0.0
        step = max(1, 2**20 // rows.shape[1])
        for z, y in zip(rows.split(step), labels.split(step), strict=True):
            z = z.double()
            q = (z * scale).softmax(1)
            mean = (q * z).sum(1, keepdim=True)
            slope += float((mean - z.gather(1, y[:, None])).sum())
            curvature += float((q * (z - mean).square()).sum())
        scale -= slope / curvature
    return 1 / scale


def compare_on(shape, dtype, peers, device):
    rows, row_labels = overconfident(math.prod(shape) // shape[1], shape[1], device)
    rows = rows.to(dtype)
    logits = rows.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1).contiguous()
    labels, exact = row_labels.view(shape[0], *shape[2:]), exact_temperature(rows, row_labels)
    same_rows, rows = rows, rows.float()  # The peers get what they need, flat float32 rows, free of charge.

    if logits.is_cuda:
        TemperatureScaler().fit(logits, labels)  # Compiles the kernels for this class count.
    ours = measure(lambda: TemperatureScaler().fit(logits, labels), device)
    results = {f"torchcal, {ours.value.result.passes:.2f} passes": ours._replace(value=ours.value.temperature)}
    results["one read"] = measure(logits.sum, device, budget=1)._replace(value=None)
    results["`cross_entropy`"] = measure(lambda: cross_entropy(logits, labels), device)._replace(value=None)
    results["the same, warm"] = measure(lambda: warm_cross_entropy(same_rows, row_labels), device)._replace(value=None)
    for name, peer in peers.items():
        results[name] = measure(lambda peer=peer: peer(rows, row_labels), device)
    title = " x ".join(f"{size:,}" for size in shape) + " " + str(dtype).removeprefix("torch.")
    for name, (seconds, megabytes, found) in results.items():
        error = "" if found is None else f"{abs(found / exact - 1):.0e}"
        print_row(title, name, duration(seconds), f"{seconds / ours.seconds:.3g}", error, f"{megabytes:.0f}")
        title = ""


def torchcal(logits, labels):
    return TemperatureScaler().fit(logits, labels).temperature


def seconds_alone(fit):
    rows = overconfident(*INPUTS[0][0])
    fit(*rows)
    return measure(lambda: fit(*rows)).seconds


def compare_in_new_processes(peers):
    """Small fits depend on whether malloc already holds large free blocks, as it does after other work."""
    print()
    print_header("10,000 x 100, each in a new process", "time", "over ours")
    methods = {"torchcal": torchcal, **peers}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        times = pool.map(seconds_alone, methods.values(), chunksize=1)
    for name, seconds in zip(methods, times, strict=True):
        print_row(name, duration(seconds), f"{seconds / times[0]:.3g}")


def main(device="cpu"):
    warnings.filterwarnings("ignore", ".*are missing", CalibrationWarning)
    peers = {"scikit-learn": scikit_learn, "probmetrics": probmetrics, "autograd L-BFGS": autograd_lbfgs}
    for name, peer in list(peers.items()):
        try:
            peer(*overconfident(500, 3, device))  # Pays for imports.
        except ImportError:
            print(f"{name} is not installed, or too old, and is skipped.\n")
            del peers[name]
    TemperatureScaler().fit(*overconfident(500, 3, device))
    print_header("logits", "method", "time", "over ours", "error in T", "peak MB")
    for shape, dtype in INPUTS:
        compare_on(shape, dtype, peers, device)
    if torch.device(device).type == "cpu":
        compare_in_new_processes(peers)
