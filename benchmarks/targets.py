"""The speed that the project holds itself to, as ratios of calls that take turns in one run."""

import warnings
from functools import partial

import torch
from torch.nn.functional import cross_entropy

import torchcal
from benchmarks import peers
from benchmarks.breadth import given_as
from benchmarks.harness import duration, in_turns, overconfident, print_header, print_row, rows


def fit(name, *arguments, **settings):
    return lambda: getattr(torchcal, name)(**settings).fit(*arguments)


def forms_of_logits():
    logits, labels = overconfident(rows(25_000), 1000)
    batches = [(part.clone(), own.clone()) for part, own in zip(logits.split(64), labels.split(64), strict=True)]
    forms = {
        "NumPy float64": fit("TemperatureScaler", logits.double().numpy(), labels.numpy()),
        "probabilities": fit("TemperatureScaler", logits.softmax(1), labels, inputs="probs"),
        "a list of batches of 64": fit("TemperatureScaler", batches),
        "a generator of them": lambda: torchcal.TemperatureScaler().fit(iter(batches)),
    }
    one_tensor = fit("TemperatureScaler", logits, labels)
    for name, call in forms.items():
        yield f"temperature, 25,000 x 1,000, from {name}", call, "one float32 tensor", one_tensor, 2.5


def small_fits():
    logits, labels = overconfident(10_000, 100)
    loss = partial(cross_entropy, logits, labels)
    yield "temperature, 10,000 x 100", fit("TemperatureScaler", logits, labels), "`cross_entropy`", loss, 2
    few = given_as("NumPy float64", (1000,))
    yield "Platt, 1,000", fit("PlattScaler", *few), "scikit-learn", partial(peers.platt, *few), 1
    yield "isotonic, 1,000", fit("IsotonicCalibrator", *few), "scikit-learn", partial(peers.isotonic, *few), 1


def large_binary_fits():
    many = given_as("NumPy float64", (1_000_000,))
    yield "Platt, 1,000,000", fit("PlattScaler", *many), "scikit-learn", partial(peers.platt, *many), 0.04
    yield "isotonic, 1,000,000", fit("IsotonicCalibrator", *many), "scikit-learn", partial(peers.isotonic, *many), 0.3
    ours, theirs = fit("IsotonicCalibrator", *many)().predict_proba, peers.isotonic(*many)
    yield "its predictions", partial(ours, many[0]), "scikit-learn", partial(theirs, many[0]), 0.3


def monitor_updates():
    for width in (256, 1000):
        logits, labels = overconfident(rows(4000), width)
        monitor = torchcal.Monitor()
        updates = list(zip(logits.div(2).split(1), labels.split(1), strict=True))
        states = []
        for part in (updates[: len(updates) // 40], updates[len(updates) // 40 :]):
            for update in part:
                monitor.update(*update)
            states.append(dict(vars(monitor)))

        def update_from(state, monitor=monitor, row=updates[0]):
            vars(monitor).update(state)
            monitor.update(*row)

        early, late = (partial(update_from, state) for state in states)
        yield f"a monitor's 4,000th update of one row of {width:,}", late, "its 100th", early, 1.1


def main(device="cpu", parts=(forms_of_logits, small_fits, large_binary_fits, monitor_updates)):
    warnings.simplefilter("ignore")
    peers.keep_to_one_blas_thread()
    torch.manual_seed(0)
    print_header("call", "time", "baseline", "its time", "ratio", "target")
    for part in parts:
        for name, call, baseline_name, baseline, target in part():
            ours, theirs = in_turns([call, baseline], budget=1.5, rounds=7)
            print_row(name, duration(ours), baseline_name, duration(theirs), f"{ours / theirs:.3g}", target)
