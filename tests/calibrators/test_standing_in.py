"""A calibrator wraps the models that people serve, and goes where they went."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import fx, nn

import torchcal
from tests.support import ignoring, reference_temperature, refused
from torchcal import PlattScaler, PriorShift, SegmentScaler, TemperatureScaler, VectorScaler

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*quantiz")

X = 4 * torch.randn(1500, 6, generator=torch.Generator().manual_seed(0))


def small_net(width=3):
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, width)).eval()


def labels_of(logits):
    return torch.distributions.Categorical(logits=logits.detach() / 2).sample()


def exported(net):
    return torch.export.export(net, (X[:4],), dynamic_shapes=({0: torch.export.Dim("batch")},))


class EightBit(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return torch.quantize_per_tensor(self.net(x), 0.05, 128, torch.quint8)


SERVED = {
    "exported": lambda net: exported(net).module(),
    "exported program": exported,
    "scripted": torch.jit.script,
    "frozen": lambda net: torch.jit.freeze(torch.jit.script(net)),
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "fx": fx.symbolic_trace,
    "quantised": lambda net: torch.ao.quantization.quantize_dynamic(net, {nn.Linear}),
    "quint8 logits": EightBit,
}


@pytest.mark.parametrize("form", SERVED)
def test_a_served_model_is_fitted_called_and_loaded(form, tmp_path):
    served = SERVED[form](small_net())
    logits = (served.module() if form == "exported program" else served)(X).detach().dequantize()
    labels = labels_of(logits)
    scaler = TemperatureScaler(served, penalty=0).fit(X, labels, batch_size=len(X))
    assert scaler.temperature == pytest.approx(reference_temperature(logits, labels), rel=1e-6)
    scaler.save(tmp_path / "scaler")
    for net in (scaler, scaler.train().eval().to("cpu"), torchcal.load(tmp_path / "scaler", served)):
        torch.testing.assert_close(net(X), logits / scaler.temperature)
        torch.testing.assert_close(net.predict_proba(X), (logits / scaler.temperature).softmax(1))
    assert nn.Sequential(scaler).eval()(X).shape == logits.shape
    for _ in range(2):
        shards = torchcal.write_shards(served, X, tmp_path / "set", labels=labels, batch_size=len(X))
    assert TemperatureScaler(penalty=0).fit(shards).temperature == pytest.approx(scaler.temperature)
    with refused("would_overwrite", "weights"):
        torchcal.write_shards(SERVED[form](small_net()), X, tmp_path / "set", labels=labels, batch_size=len(X))


def test_quantised_logits_are_read_everywhere():
    logits = EightBit(small_net())(X)
    labels = labels_of(logits.dequantize())
    for use in (torchcal.functional.nll, lambda *rows: VectorScaler().fit(*rows)(rows[0])):
        torch.testing.assert_close(use(logits, labels), use(logits.dequantize(), labels))


class WithMethods(nn.Module):
    names = ("cat", "dog", "eel")

    def __init__(self):
        super().__init__()
        self.head, self.module = nn.Linear(6, 3), nn.Identity()

    def forward(self, x, scale=1.0):
        return scale * self.head(x)

    def normalised(self, x):
        return (x - x.mean()) / x.std()

    def fused(self):
        return self

    def predict(self, x):
        return self.forward(x).softmax(1).tolist()

    def get_logits(self, x):
        return x @ self.head.weight.T

    def quietly(self, x):
        try:
            return self(x)
        except RuntimeError:
            return None

    def stream(self, x):
        yield self(x)

    def nearest(self, x):
        return torch.cdist(x, self.head.weight).argmin(1)

    def similarity(self, x):
        return torch.cosine_similarity(x[:, None], self.head.weight, dim=-1)

    @torch.inference_mode()
    def scores_of_lists(self, x):
        return torch.einsum("nd,kd->nk", torch.tensor(x.tolist()), self.head.weight)

    def lazily(self, x):
        return map(self, x)

    def twin(self, x):
        return copy.deepcopy(self)

    def to_label(self, index):
        return self.names[index]

    def grey(self, x):
        return x @ torch.ones(6) / 6

    def each_name(self):
        yield from self.names

    def set_bias(self, values):
        self.head.bias.data.copy_(values)
        return float(self.head.bias.detach().norm())

    def to_onnx(self, x):
        raise AssertionError("it must not be called")


def test_attributes_show_through_a_chain_and_harmless_methods_work():
    net = WithMethods()
    chain = PriorShift(TemperatureScaler(net, temperature=2), source_prior=[1 / 3] * 3, target_prior=[0.5, 0.3, 0.2])
    assert (chain.names, chain.head, chain.fused()) == (net.names, net.head, chain)
    assert torch.equal(chain.normalised(X), net.normalised(X))
    assert (chain.to_label(1), tuple(chain.each_name()), chain.set_bias(torch.tensor([0, 3, 4]))) == (
        "dog",
        net.names,
        5,
    )
    assert torch.equal(chain.grey(X), net.grey(X))
    for name in ("absent", "module", "temperature", "_private"):
        assert not hasattr(chain, name)
    assert not hasattr(TemperatureScaler(), "config")
    for twin in (copy.deepcopy(chain), pickle.loads(pickle.dumps(chain))):
        assert twin.names == net.names
        assert torch.equal(twin(X), chain(X))


@pytest.mark.parametrize(
    "name",
    [
        "predict",
        "get_logits",
        "quietly",
        "stream",
        "nearest",
        "similarity",
        "scores_of_lists",
        "lazily",
        "twin",
        "to_onnx",
    ],
)
def test_no_method_gives_raw_results(name):
    with refused("uncalibrated_method", name):
        list(getattr(TemperatureScaler(WithMethods(), temperature=2), name)(X))


def test_a_quantised_net_gives_no_raw_results_either():
    with refused("uncalibrated_method", "predict"):
        TemperatureScaler(SERVED["quantised"](WithMethods()), temperature=2).predict(X)


@pytest.mark.parametrize("form", ["exported", "compiled"])
def test_a_calibrator_of_a_served_model_compiles_whole(form):
    net = small_net()
    scaler = TemperatureScaler(SERVED[form](net), temperature=2)
    torch.testing.assert_close(torch.compile(scaler, fullgraph=True, backend="eager")(X), net(X) / 2)


def test_a_compiled_model_folds_after_it_has_run_and_a_scripted_one_is_traced():
    net = small_net()
    scaler = TemperatureScaler(SERVED["compiled"](net), temperature=2)
    with torch.no_grad():
        scaler(X[:4])
    torch.testing.assert_close(torchcal.fold_into_linear(scaler, X[:4])(X), net(X) / 2)
    scaler = TemperatureScaler(SERVED["scripted"](net), temperature=2)
    torch.testing.assert_close(fx.symbolic_trace(scaler)(X), net(X) / 2)
    with pytest.raises(ValueError, match="scripted"):
        torchcal.fold_into_linear(scaler, X[:4])


def bert(**options):
    config = transformers.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=8, **options)
    model = transformers.BertForSequenceClassification(config).eval()
    nn.init.normal_(model.classifier.weight, std=30)
    return model


def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


def test_a_pipeline_serves_calibrated_scores_and_saves_no_raw_model(tmp_path):
    model, texts = bert(), ["a good film", "bad"]
    net = TemperatureScaler(model, temperature=3)
    assert (net.config, net.device, net.dtype) == (model.config, model.device, model.dtype)
    assert net.num_parameters() == model.num_parameters()
    classify = transformers.pipeline("text-classification", model=net, tokenizer=tokenizer())
    expected = (model(**tokenizer()(texts, padding=True, return_tensors="pt")).logits / 3).softmax(1).amax(1)
    assert [row["score"] for row in classify(texts, batch_size=2)] == pytest.approx(expected.tolist(), abs=1e-6)
    assert net.resize_token_embeddings(30).num_embeddings == 30
    for holder in (net, classify):
        with refused("uncalibrated_method", "hf.save_pretrained"):
            holder.save_pretrained(tmp_path)


@pytest.mark.parametrize("form", ["plain", "compiled", "lora"])
@pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
def test_generate_samples_from_calibrated_logits(form):
    config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)
    model = transformers.GPT2LMHeadModel(config).eval()
    if form == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    net = TemperatureScaler(torch.compile(model, backend="eager") if form == "compiled" else model, temperature=4)

    def sampled(generator, **options):
        torch.manual_seed(0)
        ids = torch.ones(8, 2, dtype=torch.long)
        return generator.generate(input_ids=ids, do_sample=True, max_new_tokens=5, pad_token_id=0, **options).tolist()

    assert sampled(net) == sampled(model, temperature=4.0) != sampled(model)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def forward(self, x, shift, scale=1.0):
        return {"features": x, "logits": scale * self.net(x + shift)}


@pytest.mark.parametrize("cls", [TemperatureScaler, VectorScaler, PlattScaler, torchcal.SplineScaler])
@pytest.mark.parametrize("place", ["around", "chain", "after", "bare"])
def test_fx_traces_it(cls, place):
    net = small_net()
    with ignoring(""):
        scaler = cls(net if place in ("around", "chain") else None).fit_logits(net(X), labels_of(net(X)))
    module = {"chain": TemperatureScaler(scaler, temperature=2), "after": nn.Sequential(net, scaler)}.get(place, scaler)
    traced = fx.symbolic_trace(module)
    inputs = net(X) if place == "bare" else X
    for graph in (traced, pickle.loads(pickle.dumps(traced)), fx.Interpreter(traced).run):
        torch.testing.assert_close(graph(inputs[:7]), module(inputs[:7]))
    n_linear = sum(isinstance(part, nn.Linear) for part in traced.modules())
    assert n_linear == (0 if place == "bare" else 2)


def test_an_fx_graph_takes_the_required_inputs_and_drops_none_in_silence():
    net = TemperatureScaler(TwoInputs(), temperature=2)
    traced = fx.symbolic_trace(net)
    torch.testing.assert_close(traced(X, X), net(X, X))
    for args, kwargs in (((X, X, 2.0), {}), ((X, X), {"scale": 2.0})):
        with pytest.raises(AssertionError, match="2 input"):
            traced(*args, **kwargs)


def test_fx_traces_segments():
    net, site = small_net(), torch.arange(len(X)) % 2
    scaler = SegmentScaler(net, base=TemperatureScaler()).fit(X, labels_of(net(X) * (1 + 5 * site[:, None])), by=site)

    class Served(nn.ModuleList):
        def forward(self, x, site):
            return self[0](x, by=site)

    torch.testing.assert_close(fx.symbolic_trace(Served([scaler]))(X, site), scaler(X, by=site))
    with pytest.raises(TypeError, match="put it in a module"):
        fx.symbolic_trace(scaler)


@pytest.mark.slow
def test_a_hugging_face_model_compiles_as_one_graph():
    net, ids = TemperatureScaler(bert(), temperature=3), torch.randint(9, (2, 5))
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(input_ids=ids).logits, net.model(ids).logits / 3)
    assert compiled.config is net.model.config


@pytest.mark.parametrize("cls", [PlattScaler, PriorShift])
def test_a_reranker_is_saved_with_its_map(cls, tmp_path):
    model, ids = bert(num_labels=1), torch.randint(9, (600, 5))
    logits = model(ids).logits.detach()
    options = {"source_prior": 0.5, "target_prior": 0.1} if cls is PriorShift else {}
    with ignoring(""):
        net = cls(model, **options).fit_logits(logits, (logits / 2 - 1).sigmoid().bernoulli())
    torchcal.hf.save_pretrained(TemperatureScaler(net, temperature=2), tmp_path, {"input_ids": ids[:2]})
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(ids).logits, net(ids).logits / 2, atol=1e-5, rtol=1e-4)
    assert [record["kind"] for record in loaded.config.calibration] == [net._kind, "temperature"]
