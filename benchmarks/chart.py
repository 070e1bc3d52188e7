"""Draws the temperature table: python -m benchmarks.chart docs/benchmarks.md docs/images/speed.png"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

METHODS = ("torchcal", "autograd L-BFGS", "scikit-learn", "probmetrics")


def times_in(text):
    """For each input, each method's time as printed, and over ours."""
    table = text[text.index("| logits | torchcal |") :].split("\n\n")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return {
        title: {name: (time, seconds(time) / seconds(times[0])) for name, time in zip(header[1:], times, strict=True)}
        for title, *times in rows
    }


def seconds(time):
    number, unit = time.split()
    return float(number) / {"s": 1, "ms": 1000}[unit]


def main(source, image):
    inputs = list(times_in(Path(source).read_text()).items())[:4]
    figure = Figure(figsize=(9, 4), layout="constrained")
    for ax, (title, times) in zip(figure.subplots(2, 2, sharey=True).flat, inputs, strict=True):
        shown = [times[name] for name in METHODS]
        bars = ax.barh(METHODS, [ratio for _, ratio in shown], color=["#0072b2", *["0.72"] * 3])
        ax.bar_label(bars, [time + f" ({ratio:.0f}x)" * (ratio != 1) for time, ratio in shown], padding=4)
        ax.set(xlim=(0, 1.5 * max(ratio for _, ratio in shown)), xticks=[], ylim=(len(METHODS) - 0.4, -0.6))
        ax.set_title(f"{title} logits", loc="left", fontsize="medium")
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Time to fit a temperature (shorter is better)")
    figure.savefig(image, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
