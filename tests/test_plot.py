import subprocess
import sys

import pytest
from matplotlib.figure import Figure

from tests.support import ROOT, simulated
from torchcal import functional, plot


def test_occupied_bins_are_drawn_at_their_mean_probability():
    ax = Figure().subplots()
    assert plot.reliability_diagram([0.02, 0.998, 1.0], [1, 1, 0], inputs="probs", n_bins=10, ax=ax) is ax
    assert ax.lines[0].get_xydata().flatten() == pytest.approx([0.02, 1, 0.999, 0.5])
    assert [bar.get_height() for bar in ax.figure.axes[1].patches] == [1, 2]


def test_lines_are_the_reliability_curves(tmp_path):
    logits, labels = simulated()
    ax = plot.reliability_diagram(logits, labels, after=logits / 2)
    for line, values in zip(ax.lines[:2], (logits, logits / 2), strict=True):
        curve = functional.reliability_curve(values, labels)
        assert line.get_ydata().tolist() == curve.frequency[curve.count > 0].tolist()
        assert f"{functional.calibration_error(values, labels):.1%}" in line.get_label()
    ax.figure.savefig(tmp_path / "figure.png")


def test_history_leaves_a_gap_for_an_unscored_epoch():
    entry = {"temperature": 1.5, "nll_before": 0.5, "nll_after": 0.4, "ece_before": 0.1, "ece_after": 0.02}
    history = [entry | {"epoch": 0}, entry | {"epoch": 1, "nll_before": 3.4e38}, entry | {"epoch": 2}]
    panels = plot.temperature_history(history).figure.axes
    assert [list(panel.lines[0].get_ydata()[::2]) for panel in panels] == [[1.5, 1.5], [0.5, 0.5], [10, 10]]
    assert panels[1].get_ylim()[1] < 1


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("pass", ["torch", "numpy"]),
        (
            "import torch; torchcal.VectorScaler().fit(torch.tensor([[4., 0]] * 4), torch.tensor([0, 0, 0, 1]))",
            ["lightning", "torchmetrics", "matplotlib", "triton", "scipy", "torch._dynamo"],
        ),
        ("torchcal.plot.reliability_diagram([-1., 2.], [0, 1])", ["matplotlib.pyplot", "lightning"]),
    ],
)
def test_nothing_is_imported_unasked(code, unwanted):
    script = f"import sys, torchcal; {code}; print([name for name in {unwanted} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "[]"
