"""What the data says of itself, in column names, a pandas index and stored keys, decides how it pairs up."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import cross_entropy

import torchcal
from tests.support import reference_temperature, refused, simulated, simulated_binary
from torchcal import PlattScaler, TemperatureScaler, VectorScaler
from torchcal import functional as F

NAMES = ["owl", "cat", "dog", "ant"]
LOGITS, LABELS = simulated(1500, 4)
FRAME = pd.DataFrame(LOGITS.numpy(), columns=NAMES)
WORDS = np.array(NAMES)[LABELS]
T = reference_temperature(LOGITS, LABELS)
NLL = float(cross_entropy(LOGITS, LABELS))
MIXED = ["dog", "ant", "owl", "cat"]


@pytest.mark.parametrize("kind", [TemperatureScaler, VectorScaler, torchcal.MatrixScaler, torchcal.IsotonicCalibrator])
@pytest.mark.parametrize("table", [lambda frame: frame, pa.Table.from_pandas], ids=["pandas", "arrow"])
def test_columns_in_another_order_are_read_by_name_also_after_saving(kind, table, tmp_path):
    kind().fit(table(FRAME), LABELS).save(tmp_path / "map")
    loaded, expected = torchcal.load(tmp_path / "map"), kind().fit(LOGITS, LABELS)
    assert loaded.classes == NAMES
    torch.testing.assert_close(loaded.predict_proba(table(FRAME[MIXED])), expected.predict_proba(LOGITS))
    torch.testing.assert_close(loaded(table(FRAME[MIXED].assign(id=1.0))), expected(LOGITS))
    torch.testing.assert_close(loaded.calibrate(LOGITS), expected(LOGITS))


def test_other_columns_are_refused_and_unnamed_ones_pair_by_position():
    scaler = VectorScaler().fit(FRAME, LABELS)
    with refused("other_columns", "to_numpy"):
        scaler.predict_proba(FRAME.rename(columns={"owl": "bat"}))
    torch.testing.assert_close(scaler(pd.DataFrame(LOGITS.numpy())), scaler(LOGITS))
    assert scaler.fit(LOGITS, LABELS).classes is None


def test_saved_classes_order_a_frame_that_bears_them(tmp_path):
    VectorScaler().fit(LOGITS, WORDS, classes=NAMES).save(tmp_path / "map")
    loaded = torchcal.load(tmp_path / "map")
    torch.testing.assert_close(loaded(FRAME[MIXED]), loaded(LOGITS))
    torch.testing.assert_close(loaded(FRAME.add_prefix("score of ")), loaded(LOGITS))


def test_one_row_of_a_frame_is_read_by_name():
    scaler = VectorScaler().fit(FRAME, LABELS)
    torch.testing.assert_close(scaler(FRAME[MIXED].iloc[3]), scaler(LOGITS[3]))


def test_a_prior_is_read_by_its_index():
    inner, shares = VectorScaler().fit(FRAME, LABELS), [0.1, 0.2, 0.6, 0.1]
    for index in (NAMES, range(4)):
        by_size = pd.Series(shares, index).sort_values(ascending=False)
        shift = torchcal.PriorShift(inner, source_prior=[0.25] * 4, target_prior=by_size)
        assert shift.target_prior.tolist() == pytest.approx(shares)
    with refused("class_names", "to_numpy"):
        torchcal.PriorShift(source_prior=pd.Series(shares, NAMES))


def test_a_chain_is_fitted_on_a_frame_by_the_names_of_its_first_calibrator():
    inner = VectorScaler().fit(FRAME, LABELS)
    chain = TemperatureScaler(inner).fit(FRAME[MIXED], LABELS)
    assert chain.temperature == pytest.approx(reference_temperature(inner(LOGITS), LABELS), rel=1e-5)
    assert chain.classes == NAMES


def test_a_calibrator_may_be_saved_beside_its_shards(tmp_path):
    torchcal.write_shards(None, LOGITS, tmp_path, labels=LABELS)
    TemperatureScaler().fit(tmp_path).save(tmp_path / "calibrator.safetensors")
    assert float(F.nll(tmp_path)) == pytest.approx(NLL, rel=1e-5)


def test_positive_is_saved(tmp_path):
    scores, labels = simulated_binary(300)
    PlattScaler().fit(scores, np.array(["ok", "fraud"])[labels], positive=np.str_("fraud")).save(tmp_path / "map")
    assert torchcal.load(tmp_path / "map").positive == "fraud"


@pytest.mark.parametrize(
    ("scores", "labels", "options"),
    [
        (FRAME[MIXED], WORDS, {}),
        (FRAME[MIXED], pd.Series(WORDS, dtype="category"), {}),
        (FRAME[MIXED], WORDS, {"classes": NAMES}),
        (FRAME[MIXED], LABELS, {"classes": NAMES}),
        (FRAME[MIXED].add_prefix("p_"), WORDS, {"classes": NAMES}),
        (FRAME, pd.get_dummies(WORDS, dtype=float), {}),
        (pd.DataFrame(LOGITS.numpy())[[2, 0, 3, 1]], LABELS, {}),
        (pd.DataFrame(LOGITS.numpy()).add_prefix("logit_").iloc[:, ::-1], LABELS, {}),
        ([(FRAME[:700], LABELS[:700]), (FRAME[MIXED][700:], LABELS[700:])], None, {}),
    ],
)
def test_names_pair_columns_with_labels(scores, labels, options):
    assert float(F.nll(scores, labels, **options)) == pytest.approx(NLL, rel=1e-5)
    assert TemperatureScaler().fit(scores, labels, **options).temperature == pytest.approx(T, rel=1e-5)


def test_a_metric_keeps_the_order_of_its_first_frame():
    metric = torchcal.metrics.NLL()
    metric.update(FRAME[:700], LABELS[:700])
    metric.update(FRAME[MIXED][700:], LABELS[700:])
    assert float(metric.compute()) == pytest.approx(NLL, rel=1e-5)


@pytest.mark.parametrize("ids", [[f"id {n}" for n in range(1500)], pd.date_range("2020-01-01", periods=1500)])
def test_an_index_of_ids_pairs_labels_weights_and_groups(ids):
    weights, groups = torch.rand(1500).numpy(), np.arange(1500) // 10
    expected = TemperatureScaler().fit(LOGITS, LABELS, weights=weights, groups=groups)
    shuffled = [pd.Series(part, ids).sample(frac=1, random_state=n) for n, part in enumerate((LABELS, weights, groups))]
    found = TemperatureScaler().fit(FRAME.set_axis(ids), shuffled[0], weights=shuffled[1], groups=shuffled[2])
    assert found.result == expected.result
    first = FRAME.set_axis(ids)[:100]
    assert F.nll(first, shuffled[0]) == F.nll(LOGITS[:100], LABELS[:100])


def test_an_index_pairs_the_inputs_of_a_model():
    ids = np.arange(1500) + 7000
    found = TemperatureScaler(torch.nn.Identity()).fit(FRAME.set_axis(ids), pd.Series(LABELS, ids)[::-1])
    assert found.temperature == pytest.approx(T, rel=1e-5)
    assert found.classes is None


@pytest.mark.parametrize(
    ("scores", "labels"),
    [
        (FRAME, pd.Series(LABELS).sample(frac=1, random_state=0)),
        (FRAME, pd.Series(LABELS, map(str, range(1500)))[::-1]),
        (FRAME.sort_values("owl"), pd.Series(LABELS)),
        (FRAME.set_axis(range(10, 1510)), pd.Series(LABELS, range(20, 1520))),
        (FRAME.set_axis(np.arange(1500) // 2), pd.Series(LABELS, np.arange(1500)[::-1] // 2)),
    ],
)
def test_an_index_that_may_or_may_not_pair_the_rows_is_refused(scores, labels):
    for call in (TemperatureScaler().fit, F.nll, torchcal.report):
        with refused("other_index", r"labels\.to_numpy\(\)"):
            call(scores, labels)


def test_the_labels_of_a_split_pair_with_fresh_scores_by_position():
    joined = pd.concat([FRAME[:700], FRAME[700:].reset_index(drop=True)])
    assert float(F.nll(joined, pd.Series(LABELS))) == pytest.approx(NLL, rel=1e-5)
    labels = pd.Series(LABELS, np.random.default_rng(0).permutation(6000)[:1500])
    assert TemperatureScaler().fit(FRAME, labels).temperature == pytest.approx(T, rel=1e-5)


@pytest.mark.parametrize("other", ["Fraud", " fraud", "FRAUD\t"])
def test_a_positive_that_is_spelt_in_two_ways_is_refused(other):
    scores, labels = simulated_binary(300)
    words = np.array(["ok", "fraud", other])[labels * (1 + torch.arange(300) % 2)]
    with refused("class_names", "Spell"):
        PlattScaler().fit(scores, words, positive="fraud")


def test_a_third_label_beside_positive_is_refused():
    scores, labels = simulated_binary(300)
    words = np.where(np.arange(300) % 3, np.array(["ok", "fraud"])[labels], "pending")
    with refused("class_names", "'pending'"):
        F.calibration_error(scores, words, positive="fraud")


def stored_probabilities(form, folder):
    probs = LOGITS.softmax(1)
    match form:
        case "ours":
            raw = torchcal.write_shards(None, LOGITS, folder / "raw", labels=LABELS)
            return torchcal.apply_to_shards(TemperatureScaler(temperature=1), raw, folder / "set", probabilities=True)
        case "npz":
            np.savez(folder / "set.npz", probs=probs, labels=LABELS)
            return folder / "set.npz"
        case "npy":
            np.save(folder / "probs_0.npy", probs)
            np.save(folder / "labels_0.npy", LABELS)
            return folder
        case "copied":
            return torchcal.write_shards(None, [{"probs": probs, "labels": LABELS}], folder / "set")
    return [{"probs": probs, "labels": LABELS}]


@pytest.mark.parametrize("form", ["ours", "npz", "npy", "copied", "batches"])
def test_the_key_probs_says_what_the_outputs_are(form, tmp_path):
    data = stored_probabilities(form, tmp_path)
    assert float(F.nll(data)) == pytest.approx(NLL, rel=1e-5)
    scaler = TemperatureScaler().fit(data)
    torch.testing.assert_close(scaler.predict_proba(LOGITS.softmax(1)), (LOGITS / T).softmax(1))
    torch.testing.assert_close(scaler.fit(LOGITS, LABELS).predict_proba(LOGITS), (LOGITS / T).softmax(1))
    expected = torchcal.IsotonicCalibrator(inputs="probs").fit(LOGITS.softmax(1), LABELS)
    assert torchcal.IsotonicCalibrator().fit(data).result.nll_after == pytest.approx(expected.result.nll_after)


@pytest.mark.parametrize("scaler", [TemperatureScaler(temperature=2), VectorScaler().fit(LOGITS, LABELS)])
def test_a_map_of_logits_refuses_stored_probabilities(scaler, tmp_path):
    with refused("probabilities"):
        torchcal.apply_to_shards(scaler, stored_probabilities("npz", tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["weights.npy", "sample_weight_all.npy"])
def test_weights_that_match_no_shard_are_refused_until_they_are_passed(name, tmp_path):
    weights = torch.rand(1500).numpy()
    for part, rows in enumerate((slice(700), slice(700, None))):
        np.save(tmp_path / f"logits_{part}.npy", LOGITS[rows])
        np.save(tmp_path / f"labels_{part}.npy", LABELS[rows])
    np.save(tmp_path / "class_weights.npy", np.ones(4))
    torch.save(torch.nn.Linear(3, 4).state_dict(), tmp_path / "model_weights.pt")
    assert float(F.nll(tmp_path)) == pytest.approx(NLL, rel=1e-5)

    np.save(tmp_path / name, weights)
    with refused("stray_file", name):
        F.nll(tmp_path)
    expected = np.average(cross_entropy(LOGITS, LABELS, reduction="none"), weights=weights)
    assert float(F.nll(tmp_path, weights=tmp_path / name)) == pytest.approx(expected, rel=1e-5)


def test_weights_for_only_some_shards_are_refused(tmp_path):
    for part in range(2):
        np.savez(tmp_path / f"logits_{part}.npz", logits=LOGITS, labels=LABELS)
    np.savez(tmp_path / "weights_0.npz", weights=np.full(1500, 0.5))
    with refused("stray_file", "logits_1"):
        F.nll(tmp_path)


@pytest.mark.parametrize("deeper", ["day2/part1.pt", "2024/05/other.pt"])
def test_shards_in_a_subfolder_are_refused_and_other_files_are_not(deeper, tmp_path):
    for name in ("part0.pt", ".ipynb_checkpoints/part0.pt", "checkpoints/net.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save({"w": LOGITS} if "net" in name else {"logits": LOGITS, "labels": LABELS}, tmp_path / name)
    assert float(F.nll(tmp_path)) == pytest.approx(NLL, rel=1e-5)

    (tmp_path / deeper).parent.mkdir(parents=True)
    torch.save({"logits": LOGITS, "labels": LABELS}, tmp_path / deeper)
    with refused("stray_file", "subfolder"):
        F.nll(tmp_path)


def test_an_empty_batch_of_names_adds_nothing():
    scores, names = torch.tensor([[2.0, -1.0], [0.0, 3.0]]), np.array(["cat", "dog"])
    found = torchcal.functional.nll([(scores, names), (scores[:0], names[:0])], classes=["cat", "dog"])
    assert float(found) == pytest.approx(float(torch.nn.functional.cross_entropy(scores, torch.tensor([0, 1]))))
