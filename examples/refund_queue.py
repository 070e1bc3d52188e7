"""What miscalibration costs when a threshold comes from costs, and how few labels win it back.

A forecaster screens refund requests for fraud. Its true belief is drawn from Beta(0.45, 0.45), the outcome from
that belief, and it reports the belief at a temperature. Reviewing an honest request costs 5 and paying a
fraudulent one 20, so a request is reviewed above a probability of 0.2.

Then the forecaster goes into production, where it drifts. A monitor sees a tenth of the labels, and repairs it.

    python examples/refund_queue.py [--quick] [--out DIR]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from torchcal import Monitor, TemperatureScaler, decisions, plot
from torchcal import functional as F

MISTAKES = {"false_positive": 5, "false_negative": 20}
COSTS = [[0, MISTAKES["false_positive"]], [MISTAKES["false_negative"], 0]]
THRESHOLD = decisions.optimal_threshold(**MISTAKES)
TEMPERATURES = (1.0, 0.5, 2.5)
REQUESTS, LABELLED = 20_000, 300
DAYS, DAILY, AUDITED, DRIFT_DAY = 350, 500, 50, 50


def draw(rng, n):
    """The true log-odds and the outcomes. A ratio of gammas is the Beta's odds, and never rounds to 0 or 1."""
    odds = np.log(rng.gamma(0.45, size=n)) - np.log(rng.gamma(0.45, size=n))
    return torch.tensor(odds), torch.tensor(rng.logistic(size=n) < odds).long()


def cost(logits, fraud):
    return float(decisions.expected_cost(decisions.decide(logits, COSTS), fraud, COSTS))


def one_run(seed, temperature):
    rng = np.random.default_rng(seed)
    odds, fraud = draw(rng, REQUESTS)
    few_odds, few_labels = draw(rng, LABELLED)
    reported = odds / temperature
    parts = F.brier_decomposition(reported, fraud, n_bins=10)
    exact = TemperatureScaler(temperature=1 / temperature, inputs="probs")
    fitted = TemperatureScaler().fit(few_odds / temperature, few_labels)
    return {
        "AUC": roc_auc_score(fraud, reported),
        "accuracy": float(((reported > 0) == fraud).double().mean()),
        "ECE": float(F.calibration_error(reported, fraud, n_bins=10)),
        "reliability": float(parts.reliability),
        "resolution": float(parts.resolution),
        "cost": cost(reported, fraud),
        "threshold": decisions.raw_threshold(exact, THRESHOLD),
        "fitted T": fitted.temperature,
        "cost after": cost(fitted(reported), fraud),
        "ideal cost": cost(odds, fraud),
    }


def measure(runs):
    """For each temperature, the mean of each figure over the runs."""
    table = {}
    for temperature in TEMPERATURES:
        results = [one_run(seed, temperature) for seed in range(runs)]
        table[temperature] = {name: np.mean([result[name] for result in results]) for name in results[0]}
    return table


def in_production(seed, temperature):
    """The costs after the drift: with no loop, with it, and of the true odds. Also the first alarm, and the monitor."""
    rng, monitor, repairs = np.random.default_rng(seed), Monitor(), torch.nn.Sequential()
    costs, first_alarm = [], None
    for day in range(DAYS):
        odds, fraud = draw(rng, DAILY)
        reported = odds / (temperature if day >= DRIFT_DAY else 1)
        served = repairs(reported)
        costs.append([cost(logits, fraud) for logits in (reported, served, odds)])
        status = monitor.update(served[:AUDITED], fraud[:AUDITED])
        # A first repair rests on a few hundred labels, so it is refined once there are more.
        if status.alarm or (first_alarm and status.n_rows - first_alarm.n_rows in (1000, 4000)):
            first_alarm = first_alarm or status
            repairs.append(monitor.repair())
            monitor.reset()
    return np.mean(costs[DRIFT_DAY:], 0), first_alarm, monitor


def show_production(runs, folder):
    print(
        f"\n{DAILY} requests a day, {AUDITED} of them audited, and a drift on day {DRIFT_DAY}. Means of {runs} runs:\n"
    )
    for temperature in TEMPERATURES[1:]:
        costs, alarms, monitors = zip(*(in_production(seed, temperature) for seed in range(runs)), strict=True)
        without, looped, ideal = np.mean(costs, 0)
        days = np.mean([alarm.n_rows for alarm in alarms]) / AUDITED - DRIFT_DAY
        print(
            f"T = {temperature}: {alarms[0].change} after {days:.0f} days. Cost {without:.3f} without the loop and "
            f"{looped:.3f} with it, which recovers {(without - looped) / (without - ideal):.0%} of the excess."
        )
    plot.evidence_history(monitors[0]).figure.savefig(folder / "refund_queue_monitor.png")


def show(table, names):
    print(f"{'reported at':<12}" + "".join(f"{name:>12}" for name in names))
    for temperature, row in table.items():
        print(f"{f'T = {temperature}':<12}" + "".join(f"{row[name]:12.5f}" for name in names))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="2 runs, not 200")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the figure")
    args = parser.parse_args()
    runs = 2 if args.quick else 200
    table = measure(runs)

    print(f"Means of {runs} runs of {REQUESTS:,} requests. AUC and accuracy cannot see the temperature; cost can.")
    print(f'"cost" is at {THRESHOLD} on the reported values, and "threshold" is the one on them that equals it.\n')
    show(table, ["AUC", "accuracy", "ECE", "reliability", "resolution", "cost", "threshold"])
    print(f"\nAfter fitting a temperature on {LABELLED} labels:\n")
    show(table, ["fitted T", "cost", "cost after", "ideal cost"])
    print()
    for temperature in TEMPERATURES[1:]:
        row = table[temperature]
        share = (row["cost"] - row["cost after"]) / (row["cost"] - row["ideal cost"])
        print(f"T = {temperature}: {share:.0%} of the excess cost is recovered.")

    odds, fraud = draw(np.random.default_rng(0), REQUESTS + LABELLED)
    reported = odds / TEMPERATURES[-1]
    scaler = TemperatureScaler().fit(reported[:LABELLED], fraud[:LABELLED])
    ax = plot.cost_curve(reported[LABELLED:], fraud[LABELLED:], after=scaler(reported[LABELLED:]), **MISTAKES)
    args.out.mkdir(parents=True, exist_ok=True)
    ax.figure.savefig(args.out / "refund_queue.png")
    show_production(max(runs // 10, 1), args.out)
    print(f"Wrote two figures to {args.out}")


if __name__ == "__main__":
    main()
