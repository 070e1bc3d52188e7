"""Every calibrator, around a net, exports with a dynamic batch and gives the same logits."""

import copy
import itertools

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import torchcal
from tests.support import ignoring, refused, simulated_binary
from torchcal._calibrators.registry import METHODS, class_of

DYNAMIC = (({0: torch.export.Dim("batch")},),)
"""A calibrator's forward takes *args, so the shapes of its inputs are one tuple."""

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec.*:FutureWarning")  # torch's exporter warns of itself.

TASKS = {
    "multiclass": (lambda: nn.Linear(6, 3), {}),
    "binary probabilities": (lambda: nn.Sequential(nn.Linear(6, 1), nn.Sigmoid(), nn.Flatten(0)), {"inputs": "probs"}),
    "class probabilities": (lambda: nn.Sequential(nn.Linear(6, 3), nn.Softmax(1)), {"inputs": "probs"}),
    "two columns": (lambda: nn.Linear(6, 2), {"task": "binary"}),
    "multilabel": (lambda: nn.Linear(6, 3), {"task": "multilabel"}),
    "signal": (lambda: nn.Sequential(nn.Unflatten(1, (3, 2)), nn.Conv1d(3, 4, 1)), {"class_dim": 1}),
}


def fitted(kind, task):
    make_net, contract = TASKS[task]
    net, x = make_net(), 3 * torch.randn(500, 6)
    with torch.no_grad():
        probs = torchcal.TemperatureScaler(net, temperature=2.0, **contract).predict_proba(x)
    independent = probs.ndim == 1 or task == "multilabel"
    labels = probs.bernoulli() if independent else torch.distributions.Categorical(probs.movedim(1, -1)).sample()
    if kind == "prior_shift":
        contract = contract | {"source_prior": probs.movedim(1, -1).flatten(0, -2).mean(0) if probs.ndim > 1 else 0.5}
    with ignoring(""):
        return class_of(kind)(net, **contract).fit(x, labels).eval(), x


def assert_same(run, calibrator):
    for size in (1, 37):
        x = 3 * torch.randn(size, 6)
        torch.testing.assert_close(run(x), calibrator(x), rtol=1e-3, atol=1e-4)


def assert_no_float64_and_no_scatter(graph):
    values = [node.meta.get("val") for node in graph.nodes if node.users]
    assert not any(value.dtype == torch.float64 for value in values if isinstance(value, torch.Tensor))
    assert not any(word in str(node.target) for node in graph.nodes for word in ("scatter", "index_put"))


def in_onnxruntime(module, x):
    program = torch.onnx.export(module, (x[:5],), dynamic_shapes=DYNAMIC, verbose=False)
    graph = program.model_proto.graph
    assert onnx.TensorProto.DOUBLE not in [tensor.data_type for tensor in graph.initializer]
    assert not any("Scatter" in node.op_type for node in graph.node)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


@pytest.mark.parametrize(
    ("kind", "task"), [*((kind, "multiclass") for kind in METHODS), *zip(METHODS, itertools.cycle(list(TASKS)[1:]))]
)
@pytest.mark.sweep
def test_torch_export(kind, task):
    calibrator, x = fitted(kind, task)
    program = torch.export.export(calibrator, (x[:5],), dynamic_shapes=DYNAMIC)
    assert_same(program.module(), calibrator)
    if task == "multiclass":
        assert_no_float64_and_no_scatter(program.graph)


class SideBySide(nn.ModuleList):
    def forward(self, *inputs):
        return torch.stack([calibrator(*inputs) for calibrator in self], 1)


@pytest.mark.slow
def test_onnx():
    """One graph holds every kind, since much of an export's time does not depend on the graph."""
    calibrators, inputs = zip(*(fitted(kind, "multiclass") for kind in METHODS), strict=True)
    together = SideBySide(calibrators).eval()
    assert_same(in_onnxruntime(together, inputs[0]), together)


def test_an_exported_program_can_be_saved(tmp_path):
    calibrator, x = fitted("isotonic", "multiclass")
    torch.export.save(torch.export.export(calibrator, (x[:5],), dynamic_shapes=DYNAMIC), tmp_path / "net.pt2")
    assert_same(torch.export.load(tmp_path / "net.pt2").module(), calibrator)


@pytest.mark.parametrize(("kind", "inputs"), [("beta", "logits"), ("isotonic", "probs"), ("histogram", "probs")])
@pytest.mark.sweep
def test_extreme_scores_and_bin_edges_survive_onnx(kind, inputs):
    scores, labels = simulated_binary(1000)
    extremes = torch.tensor([-1e4, -200, -90, -30, -17, 0, 17, 30, 90, 200, 1e4])
    if inputs == "probs":
        scores, extremes = scores.sigmoid(), torch.cat([torch.arange(16) / 15, torch.tensor([1e-30, 1e-8, 1 - 1e-7])])
    with ignoring(""):
        layer = class_of(kind)(inputs=inputs).fit(scores, labels).eval()
    torch.testing.assert_close(in_onnxruntime(layer, scores)(extremes), layer(extremes), rtol=1e-4, atol=1e-4)


def test_masks_survive_onnx():
    logits = torch.randn(300, 3)
    with ignoring(""):
        layer = torchcal.VectorScaler().fit(logits, (logits + torch.randn(300, 3)).argmax(1)).eval()
    masked = torch.tensor([[1.0, -torch.inf, 0.0], [torch.finfo().min, 2.0, 0.5]])
    torch.testing.assert_close(in_onnxruntime(layer, logits)(masked), layer(masked))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_known_temperature_can_be_traced():
    logits = torch.randn(4, 3)
    traced = torch.jit.trace(torchcal.TemperatureScaler(temperature=2), logits)
    torch.testing.assert_close(traced(3 * logits), 1.5 * logits)


@pytest.mark.parametrize("change", ["in place", "assigned", "copied"])
def test_an_export_has_the_values_as_they_are_now(change):
    calibrator, x = fitted("matrix", "multiclass")
    calibrator = copy.deepcopy(calibrator) if change == "copied" else calibrator
    before = calibrator(x)
    if change == "assigned":
        calibrator.bias = calibrator.bias + 1
    else:
        calibrator.bias.add_(1)
    exported = torch.export.export(calibrator, (x,)).module()
    torch.testing.assert_close([exported(x), calibrator(x)], [before + 1] * 2)


def test_values_that_are_swapped_in_stay_inputs_of_the_graph():
    class WithTemperature(nn.Module):
        def __init__(self):
            super().__init__()
            self.scaler = torchcal.TemperatureScaler(temperature=2)

        def forward(self, logits, temperature):
            return torch.func.functional_call(self.scaler, {"divisor": temperature}, (logits,))

    logits = torch.randn(4, 3)
    exported = torch.export.export(WithTemperature(), (logits, torch.tensor(4.0))).module()
    torch.testing.assert_close(exported(logits, torch.tensor(5.0)), logits / 5)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_tracing_onnx_exporter(tmp_path):
    scores, labels = simulated_binary(500)
    layer = torchcal.PlattScaler().fit(scores, labels)
    torch.onnx.export(layer, (scores,), tmp_path / "platt.onnx", dynamo=False, input_names=["x"])
    (found,) = onnxruntime.InferenceSession(tmp_path / "platt.onnx").run(None, {"x": 2 * scores.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), layer(2 * scores))


def test_a_chain_exports():
    inner, x = fitted("spline", "multiclass")
    chain = torchcal.PriorShift(inner, source_prior=[1 / 3] * 3, target_prior=[0.7, 0.2, 0.1])
    program = torch.export.export(chain, (x[:5],), dynamic_shapes=DYNAMIC)
    assert_same(program.module(), chain)
    assert_no_float64_and_no_scatter(program.graph)


def with_segments(n=6000):
    """A scaler whose every column matters, and rows with values that its fit never saw."""

    def columns():
        store = 2**55 + torch.randint(7, (n,))
        dose = torch.tensor([0.1, 0.7, torch.nan])[torch.randint(3, (n,))]
        return {"store": store, "dose": dose, "age": 50 * torch.rand(n), "income": 7 * torch.randint(3000, (n,))}

    logits, by = torch.randn(n, 3), columns()
    shift = (by["store"] % 7 - 3) / 3 + by["dose"].nan_to_num(-1) + by["age"] / 25 - by["income"] / 1e4
    labels = torch.distributions.Categorical(logits=logits + shift[:, None] * torch.tensor([1, 0, -1])).sample()
    with ignoring(""):
        scaler = torchcal.SegmentScaler(base=torchcal.TemperatureScaler()).fit(logits, labels, by=by)
    assert {effect.column for effect in scaler.effects if effect.bias[0] != 0} == set(by)
    by = columns()
    by["store"][:2] = torch.tensor([0, 2**62])
    by["dose"][:2] = torch.tensor([0.3, 9])
    edges = torch.tensor(scaler._columns[2].edges, dtype=torch.float64).float()
    by["age"][: 2 * len(edges) + 1] = torch.cat([edges, edges.nextafter(edges + 1), torch.tensor([torch.nan])])
    return scaler, logits, by


class Segmented(nn.Module):
    def __init__(self, scaler):
        super().__init__()
        self.scaler = scaler

    def forward(self, logits, by, codes):
        return self.scaler(logits, by=by), self.scaler(logits, codes=codes)


@pytest.mark.parametrize("way", ["export", "compile", pytest.param("onnx", marks=pytest.mark.slow)])
def test_segments_are_inputs_of_the_graph(way):
    scaler, logits, by = with_segments()
    module, codes, expected = Segmented(scaler).eval(), scaler.encode(by), scaler(logits, by=by)
    example = logits[:5], {name: values[:5] for name, values in by.items()}, codes[:5]
    batch = {0: torch.export.Dim("batch")}
    shapes = batch, dict.fromkeys(by, batch), batch
    if way == "onnx":
        graph = torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False).model_proto
        session = onnxruntime.InferenceSession(graph.SerializeToString())
        inputs = zip(session.get_inputs(), [logits, *by.values(), codes], strict=True)
        found = map(torch.from_numpy, session.run(None, {slot.name: values.numpy() for slot, values in inputs}))
    elif way == "export":
        program = torch.export.export(module, example, dynamic_shapes=shapes)
        assert_no_float64_and_no_scatter(program.graph)
        found = program.module()(logits, by, codes)
    else:
        found = torch.compile(module, fullgraph=True, backend="aot_eager")(logits, by, codes)
    torch.testing.assert_close(list(found), [expected] * 2, rtol=1e-4, atol=1e-5)


def test_a_column_of_text_needs_its_codes():
    logits, labels = simulated_binary(1000)
    scaler = torchcal.SegmentScaler(base=torchcal.TemperatureScaler()).fit(logits, labels, by=["a", "b"] * 500)
    with refused("unclear_segments", "encode"):
        torch.export.export(scaler, (logits,), {"by": labels})
    with pytest.raises(ValueError, match="encode"):
        scaler(logits, codes=labels)
