"""What each release pickled or stored opens whole, and goes on working. Only the public API is used."""

import copy
import io
import json
import pickletools
import pkgutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
import transformers
from torchmetrics import MetricCollection

import torchcal
from tests.cli_support import result, run
from tests.hf import test_metrics as hf
from tests.lightning_support import Learner, Passing, loader, named_logits, quiet_lightning, train_and_val, trainer
from tests.support import BIAS_LEFT, ROOT, flattened, ignoring, reference_temperature, refused
from torchcal import NotFittedError, functional, metrics
from torchcal.decisions import PredictionSets
from torchcal.hf import CalibrationMetrics

RELEASES = ("b17beb9", "030e8e3", "0.4.0")
PUBLIC_MODULES = ("decisions", "functional", "hf", "metrics", "plot", "results", "sklearn")
each_release = pytest.mark.parametrize("release", RELEASES)


def folder_of(release):
    return ROOT / "tests" / "fixtures" / f"objects_{release}"


def members(release):
    with tarfile.open(folder_of(release) / "cases.tar.xz") as archive:
        for member in archive:
            yield f"{release}/{member.name.removesuffix('.pt')}", archive.extractfile(member).read()


STORED = {name: content for release in RELEASES for name, content in members(release)}
"""The bytes of each case, under "release/group/name"."""


def opened(name):
    return torch.load(io.BytesIO(STORED[name]), weights_only=False)


def cases(group, keep=lambda name: True):
    names = [name for name in STORED if name.split("/")[1] == group and keep(name)]
    assert names
    return pytest.mark.parametrize("case", names, indirect=True)


@pytest.fixture
def case(request):
    return opened(request.param)


def rows(name):
    """Every release was given the same rows, which only the first archive holds."""
    return opened(f"{RELEASES[0]}/rows/{name}")


def repickled(thing):
    torch.save(thing, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_holds(found, expected, tolerance=0.0):
    """Every stored key has its stored value. There may be further keys."""
    found = flattened(found)
    for key, value in flattened(expected).items():
        near = pytest.approx(value, rel=tolerance, abs=tolerance, nan_ok=True) if isinstance(value, float) else value
        assert found[key] == near, key


def names_in(content):
    """The classes and functions that a file of `torch.save` names, each as "module name"."""
    pickled = zipfile.ZipFile(io.BytesIO(content)).read("archive/data.pkl")
    return {argument for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}


def test_the_pickles_need_nothing_of_the_tests():
    for name, content in STORED.items():
        assert not [path for path in names_in(content) if path.startswith(("tests", "__main__"))], name


def test_a_new_pickle_names_only_what_is_public():
    """Errors and the rows of a batch only pass between processes, so they may be private."""
    modules = ["torchcal", *(f"torchcal.{name}" for name in PUBLIC_MODULES)]
    public = {f"{module} {name}" for module in modules for name in pkgutil.resolve_name(module).__all__}
    for name in STORED:
        if "/errors/" not in name and not name.endswith("tokens"):
            torch.save(opened(name), buffer := io.BytesIO())
            assert {path for path in names_in(buffer.getvalue()) if path.startswith("torchcal")} <= public, name


@cases("calibrators", lambda name: "unfitted" not in name)
def test_a_calibrator_from_its_pickle_its_state_or_its_file(case, tmp_path):
    whole, inputs = case["object"], rows(case["rows"])[0][:8]
    cls = getattr(torchcal, case["class"])
    from_state = cls(copy.deepcopy(whole.model))
    from_state.load_state_dict(case["state"])
    from_file = torchcal.load(written(tmp_path / "released.safetensors", case["file"]), whole.model)
    for calibrator in (whole, from_state, from_file):
        calibrator.save(tmp_path / "again.safetensors")
        from_new_state = cls(copy.deepcopy(whole.model))
        from_new_state.load_state_dict(calibrator.state_dict())
        from_new_file = torchcal.load(tmp_path / "again.safetensors", whole.model)
        for found in (calibrator, repickled(calibrator), from_new_state, from_new_file):
            assert type(found) is cls
            assert repr(found) == repr(whole)
            assert found.output == case["arguments"].get("output")
            assert_close(found.predict_proba({found.output: inputs} if found.output else inputs), case["probs"])
            assert {name: getattr(found.result, name) for name in case.get("result", ())} == case.get("result", {})


@cases("calibrators")
def test_a_pickled_calibrator_is_fitted_as_a_new_one_is(case):
    stored, new = case["object"], getattr(torchcal, case["class"])(**case["arguments"])
    assert stored.is_fitted == ("probs" in case)
    scores, labels = (part[len(part) // 2 :] for part in rows(case["rows"]))
    if case["class"] == "PriorShift" and "source_prior" not in case["arguments"]:
        for calibrator in (stored, new):
            with refused("unknown_prior"):
                calibrator.fit(scores, labels)
        return
    with ignoring(""):
        assert_close(*(calibrator.fit(scores, labels).predict_proba(scores) for calibrator in (stored, new)))


@cases("segments", lambda name: "unfitted" not in name)
def test_a_segment_scaler_from_its_pickle_its_state_or_its_file(case, tmp_path):
    whole, inputs = case["object"], rows(case["rows"])[0][:8]
    by = {column: values[:8] for column, values in case["by"].items()}
    from_state = torchcal.SegmentScaler(whole.model)
    from_state.load_state_dict(case["state"])
    from_file = torchcal.load(written(tmp_path / "released.safetensors", case["file"]), whole.model)
    for scaler in (whole, from_state, from_file):
        scaler.save(tmp_path / "again.safetensors")
        for found in (scaler, repickled(scaler), torchcal.load(tmp_path / "again.safetensors", whole.model)):
            assert_close(found.predict_proba(inputs, by=by), case["probs"])
            assert (found.effects, found.result) == (case["effects"], whole.result)
    assert "Oslo" in repr(case["effects"])


@cases("segments", lambda name: name.endswith(("unfitted", "binary")))
def test_a_pickled_segment_scaler_is_fitted_as_a_new_one_is(case):
    (scores, labels), by = rows(case["rows"]), case["by"]
    with ignoring(""):
        stored = case["object"].fit(scores, labels, by=by)
        new = torchcal.SegmentScaler(**case["arguments"]).fit(scores, labels, by=by)
    assert_close(stored.predict_proba(scores, by=by), new.predict_proba(scores, by=by))


@cases("additions")
def test_a_calibrator_keeps_its_chain_names_stand_ins_and_intervals(case, tmp_path):
    path = written(tmp_path / "released.safetensors", case["file"])
    for found in (case["object"], repickled(case["object"]), torchcal.load(path, case["net"])):
        assert_close(found.predict_proba(case["inputs"]), case["probs"])
        assert found.classes == case["classes"]
        if "interval" in case:
            assert_close(found.predict_interval(case["inputs"]), case["interval"])
    if case["net"] is not None:
        with refused("other_model"):
            torchcal.load(path, torch.nn.Linear(3, 3))


def test_a_calibrator_keeps_its_notes_and_the_version_that_fitted_it(tmp_path):
    case, from_state = opened("030e8e3/others/notes"), torchcal.TemperatureScaler()
    from_state.load_state_dict(case["state"])
    for found in (case["object"], from_state, torchcal.load(written(tmp_path / "noted.safetensors", case["file"]))):
        found.save(tmp_path / "again.safetensors")
        assert_holds(torchcal.load(tmp_path / "again.safetensors").provenance, case["provenance"])


def test_a_segment_scaler_that_the_command_line_wrote(tmp_path):
    case = opened("030e8e3/command_line/fit by segment")
    path, table = written(tmp_path / "fit.safetensors", case["file"]), written(tmp_path / "rows.csv", case["table"])
    result("apply", path, table, "-o", tmp_path / "probs.npy")
    assert_close(torch.tensor(np.load(tmp_path / "probs.npy")[:8]).float(), case["probs"], 1e-4)


@each_release
def test_a_calibrator_that_the_command_line_wrote(release, tmp_path):
    case = opened(f"{release}/command_line/fit")
    path = written(tmp_path / "fit.safetensors", case["file"])
    assert_close(torchcal.load(path).predict_proba(rows("logits")[0][:8]), case["probs"])
    # The file names its columns, so they are found in another order.
    reordered = "\n".join(",".join(line.split(",")[::-1]) for line in case["table"].splitlines())
    result("apply", path, written(tmp_path / "rows.csv", reordered), "-o", tmp_path / "probs.npy")
    assert_close(torch.tensor(np.load(tmp_path / "probs.npy")[:8]).float(), case["probs"], 1e-4)


@each_release
def test_a_monitor_that_the_command_line_wrote(release, tmp_path):
    case, state = opened(f"{release}/command_line/monitor"), tmp_path / "state.safetensors"
    repair = torchcal.load(written(tmp_path / "repair.safetensors", case["repair"]))
    assert_close(repair.predict_proba(rows("logits")[0][:8]), case["probs"])

    def monitored(table):
        code, out, err = run("monitor", written(tmp_path / "rows.csv", table), "--state", state, "--json")
        assert code == 3, err
        return json.loads(out)

    for store in (lambda: written(state, case["file"]), lambda: case["object"].save(state)):
        store()
        assert_holds(monitored(case["table"]), case["status"] | {"added": False}, 1e-9)
        assert_holds(monitored(case["next table"]), {"added": True, "n_rows": 240, "classes": ["a", "b", "c"]})


def from_state(metric, state):
    metric.persistent(True)
    metric.load_state_dict(state)
    return metric


def metrics_of(case):
    def new():
        return getattr(metrics, case["class"])(**case["arguments"])

    whole = case["object"]
    return whole, repickled(whole), from_state(new(), case["state"]), from_state(new(), repickled(whole.state_dict()))


@cases("metrics", lambda name: "bad" not in name)
def test_a_metric_goes_on_from_its_pickle_or_its_state(case):
    scores, labels = rows(case["rows"])
    for metric in metrics_of(case):
        metric(scores[case["n_seen"] :], labels[case["n_seen"] :])
        assert_close(metric.compute(), case["value"])
        metric.reset()
        metric.update(scores, labels)
        assert_close(metric.compute(), case["value"])


@cases("metrics", lambda name: "bad" in name)
@pytest.mark.filterwarnings("ignore:The ``compute`` method of metric")
def test_a_metric_still_owes_its_error(case):
    scores, labels = rows(case["rows"])
    for metric, message in zip(metrics_of(case), [case["error"]] * 2 + ["bad rows"] * 2, strict=True):
        metric.update(scores, labels)
        with pytest.raises(ValueError, match="row") as caught:
            metric.compute()
        assert message in str(caught.value)
        metric.reset()
        metric.update(scores, labels)
        assert_close(metric.compute(), case["value"])


def test_a_temperature_whose_rows_were_not_counted_is_not_shrunk():
    scores, labels = rows("logits")
    metric = metrics.OptimalTemperature()
    metric.persistent(True)
    metric.update(scores, labels, torch.full((len(labels),), 1 / len(labels)))
    as_released = {name: part for name, part in metric.state_dict().items() if name != "weight_sums"}
    found = from_state(metrics.OptimalTemperature(), as_released).compute()
    assert float(found) == pytest.approx(reference_temperature(scores, labels), rel=1e-3)


@cases("collections")
def test_a_collection_of_metrics_goes_on(case):
    new = MetricCollection({name: getattr(metrics, kind)(**given) for name, (kind, given) in case["members"].items()})
    for collection in (case["object"], repickled(case["object"]), from_state(new, case["state"])):
        collection.update(*(part[case["n_seen"] :] for part in rows("logits")))
        assert_close(collection.compute(), case["value"])


@cases("results", lambda name: name.islower())
def test_a_report_or_a_comparison(case):
    for found in (case["object"], repickled(case["object"])):
        assert type(found) is getattr(torchcal, case["class"])
        assert_holds(json.loads(json.dumps(found.to_dict())), case["dict"])
        assert case["dict"].get("verdict", case["dict"].get("method")) in repr(found)
        assert "<table" in found._repr_html_()
        if "probs" in case:
            assert_close(found.best.predict_proba(rows("biased")[0][:8]), case["probs"])


@cases("results", lambda name: not name.islower())
def test_a_smaller_result(case):
    for found in (case["object"], repickled(case["object"])):
        for module in (torchcal, functional, torchcal.decisions):
            assert isinstance(found, getattr(module, case["class"], object))
        assert repr(found)
        np.testing.assert_equal(
            plain([getattr(found, name) for name in case["fields"]]), plain(case["fields"].values())
        )
        if "items" in case:
            np.testing.assert_equal(plain(found), plain(case["items"]))


def plain(values):
    return [value.tolist() if isinstance(value, torch.Tensor) else value for value in values]


@cases("errors")
def test_an_error_or_a_warning(case, request):
    # These two take their message from the code, which may word it anew.
    is_reworded = any(name in request.node.name for name in ("no rows", "overflow"))
    for error in (case["object"], repickled(case["object"])):
        assert isinstance(error, case["caught as"])
        assert str(error) if is_reworded else str(error) == case["message"]


def run_of(case):
    """A module and loaders like those that the callback has seen."""
    if case["rows"] is None:
        return Learner(), *train_and_val()
    return Passing(named_logits), *[loader(*rows(case["rows"]), batch_size=600)] * 2


def has_checkpoint(name):
    return not name.endswith(("new", "is named"))


@quiet_lightning
@cases("callbacks")
def test_a_pickled_callback_goes_on(case, request, recwarn):
    callback = repickled(case["object"])
    for found in (case["object"], callback):
        assert_holds(found.history, case["history"])
        if case["history"]:
            assert found.temperature == case["history"][-1]["temperature"]
            assert_close(found.calibrator.predict_proba(rows(case["rows"] or "logits")[0][:8]), case["probs"])
    fitting = trainer(case["object"], num_sanity_val_steps=0)
    fitting.fit(*run_of(case))
    history = case["object"].history
    assert len(history) == 1  # A new run has its own.
    assert f"{case.get('settings', {}).get('prefix', 'cal')}_nll_after" in fitting.callback_metrics
    if "of probs with a floor" in request.node.name:  # A new fit takes zeros otherwise than those releases did.
        scores, labels = rows(case["rows"])
        expected = torchcal.TemperatureScaler(inputs="probs").fit(scores, labels).temperature
        assert history[-1]["temperature"] == pytest.approx(expected, rel=1e-3)
    elif case["rows"] is not None:
        scores = ("temperature", "ece_before", "ece_after", "nll_before", "nll_after")
        assert_holds(history[-1], {key: case["history"][-1][key] for key in scores}, 1e-3)
    notices = [warning for warning in recwarn if BIAS_LEFT in str(warning.message)]
    assert len(notices) == ("before a class bias" in request.node.name)


@cases("callbacks", has_checkpoint)
def test_a_callbacks_checkpoint_its_state_and_the_model_that_it_calibrated(case, tmp_path):
    scores, path = rows(case["rows"] or "logits")[0][:8], written(tmp_path / "run.ckpt", case["checkpoint"])
    loaded = torchcal.load_calibrated(type(run_of(case)[0]), path)
    callback = torchcal.CalibrationCallback(**case["settings"])
    callback.load_state_dict(case["state"])
    callback.load_state_dict(repickled(callback.state_dict()))
    assert_holds(callback.history, case["history"])
    for calibrator in (loaded, callback.calibrator, case["loaded"], repickled(case["loaded"])):
        assert_close(calibrator.calibrate(scores).softmax(1), case["probs"])
    assert_close(case["loaded"].predict_proba(scores), case["probs"])


@cases("callbacks", lambda name: name.endswith(("temperature", "with a calibrator")))
def test_a_loaded_model_still_notices_probabilities(case, tmp_path):
    logits, labels = rows("logits")
    for loaded in (repickled(case["loaded"]), case["loaded"]):
        with refused("probabilities"):
            loaded(logits.softmax(1))
        loaded.save(tmp_path / "again.safetensors")
        assert_close(torchcal.load(tmp_path / "again.safetensors").predict_proba(logits[:8]), case["probs"])
        assert loaded.fit(logits, labels).result.converged


def test_a_loaded_model_that_was_still_in_doubt_of_its_outputs_refuses_probabilities():
    stored, probs = opened("030e8e3/others/half screened")["object"], rows("binary")[0].sigmoid()
    for loaded in (repickled(stored), stored):
        loaded(probs[20:26])
        with refused("probabilities"):
            loaded(probs[:40])


@quiet_lightning
@cases("callbacks", lambda name: name.endswith("with a calibrator"))
def test_a_run_is_resumed_and_predicts(case, tmp_path):
    path, (module, train, val) = written(tmp_path / "run.ckpt", case["checkpoint"]), run_of(case)
    batches = torch.utils.data.DataLoader(inputs := val.dataset.tensors[0][:8], batch_size=8)
    predicted = trainer(case["object"]).predict(torchcal.load_calibrated(Learner, path).model, batches)[0]
    assert_close(predicted, torchcal.load_calibrated(Learner, path)(inputs))
    callback = torchcal.CalibrationCallback(**case["settings"])
    trainer(callback, max_epochs=3).fit(module, train, val, ckpt_path=path)
    assert_holds(callback.history, case["history"])
    assert len(callback.history) == 3


@cases("hf")
def test_hugging_face_metrics_go_on(case):
    scores, labels = rows(case["rows"])
    for measure in (repickled(case["object"]), case["object"]):
        assert_holds(measure.history, case["history"])
        if case["history"]:
            assert measure.temperature == case["history"][-1]["temperature"]
            assert_close(measure.calibrator.predict_proba(scores[:8]), case["probs"])
        assert_holds(measure((scores.numpy(), labels.numpy())), case.get("logged", {}), 1e-3)
        assert len(measure.history) == len(case["history"]) + 1


@cases("trainer_states")
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_hugging_face_run_goes_on_from_its_trainer_state(case, tmp_path):
    model, measure = hf.bert(max_position_embeddings=6), CalibrationMetrics(**case["settings"])
    model.load_state_dict(case["weights"])
    resumed = hf.trainer(model, case["labels"], None, tmp_path)
    measure.attach(resumed)
    resumed.state = transformers.TrainerState.load_from_json(written(tmp_path / "state.json", case["trainer state"]))
    for found in (measure, case["object"]):
        assert_holds(found.history, case["history"])
        # This would be refused if the stored fit were not known to be that of these weights.
        assert_close(found.calibrator.predict_proba(rows("logits")[0][:8]), case["probs"])
    model.classifier.weight.data *= 1.01  # Or these weights would only be scored.
    resumed.evaluate()
    last, stored = measure.history[2], case["history"][1]
    assert_holds(last, {key: stored[key] for key in ("temperature", "drift_total", "drift_total_error")}, 0.03)
    # The samples are paired with the stored ones, so weights this close leave little noise in the drift.
    assert last["drift_error"] < 0.05 * last["temperature_error"]


@cases("monitors")
def test_a_monitor_goes_on_and_repairs(case, tmp_path):
    whole, (scores, labels) = case["object"], rows(case["rows"])
    whole.save(again := tmp_path / "again.safetensors")
    # A repair is a new fit, which takes exact zeros otherwise than those releases did.
    tolerance = 0.07 if scores.ndim == 1 and (scores == 0).any() else 1e-2
    loaded = [torchcal.Monitor.load(path) for path in (written(tmp_path / "released.safetensors", case["file"]), again)]
    for monitor in (repickled(whole), whole, *loaded):
        assert_holds(monitor.status._asdict(), case["status"], 1e-9)
        np.testing.assert_allclose(monitor.history, case["history"], rtol=1e-9)
        assert_holds(monitor.update(scores, labels, **case["options"])._asdict(), case["next status"], 1e-3)
        with ignoring(""):
            assert_close(monitor.repair().predict_proba(scores[:8])[..., :8], case["repaired"], tolerance)
        monitor.reset()
        assert not monitor.status.alarm


@cases("sets")
def test_prediction_sets(case, tmp_path):
    whole, (scores, labels) = case["object"], rows(case["rows"])
    if "file" in case:
        whole.save(again := tmp_path / "again.safetensors")
        paths = (written(tmp_path / "released.safetensors", case["file"]), again)
        for sets in (whole, repickled(whole), *map(PredictionSets.load, paths)):
            assert torch.equal(sets(scores), case["sets"])
    else:
        with pytest.raises(NotFittedError):
            whole(scores)
    assert torch.equal(whole.fit(scores, labels)(scores), case["sets"])


@cases("classifiers")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_scikit_learn_classifier(case):
    whole, (scores, labels) = case["object"], rows(case["rows"])
    x, y = scores.view(len(scores), -1).double().numpy(), np.array(["a", "b", "c"])[labels]
    for classifier in (whole, repickled(whole)):
        assert_close(torch.tensor(classifier.predict_proba(x[:8])), case["probs"])
        assert classifier.predict(x[:8]).tolist() == case["predicted"]
    with ignoring(""):
        assert_close(torch.tensor(whole.fit(x, y).predict_proba(x[:8])), case["probs"], 1e-2)


@cases("others", lambda name: "shards" in name)
def test_shards(case, monkeypatch):
    monkeypatch.chdir(ROOT)
    for shards in (case["object"], repickled(case["object"]), case["object"].split(0, 1)):
        assert len(shards.files) == case["n_files"]
        assert_close(functional.nll(shards), case["nll"])


@each_release
def test_a_folder_of_shards(release):
    assert_close(functional.nll(folder_of(release) / "shards"), functional.nll(*rows("logits")))


@cases("folders")
def test_a_folder_with_ids_hidden_states_or_parquet(case, tmp_path):
    for name, content in case["files"].items():
        written(tmp_path / name, content)
    assert_close(functional.nll(tmp_path), functional.nll(case["logits"], case["labels"]))
    if case["ids"] is not None:
        assert [name for batch in torchcal.Shards(tmp_path).batches() for name in batch["ids"]] == case["ids"]


def test_a_folder_of_calibrated_probabilities(tmp_path):
    case = opened("030e8e3/others/calibrated folder")
    for name, content in case["files"].items():
        written(tmp_path / name, content)
    assert_close(functional.nll(tmp_path, inputs="probs"), case["nll"])


def test_logits_that_were_never_computed():
    case = opened("030e8e3/others/linear logits")
    for logits in (case["object"], repickled(case["object"])):
        assert_close(logits[2:].materialize(), case["logits"][2:])


@each_release
def test_the_rows_of_a_language_model_remember_their_texts(release):
    case = opened(f"{release}/others/tokens")
    for tokens in (case["object"], repickled(case["object"])):
        assert_close(tuple(tokens), case["items"], 0)
        with ignoring(""):
            found = torchcal.report([tokens], step=lambda _, batch: batch)
        assert (found.nll, found.n_units) == pytest.approx((case["nll"], case["n_units"]), rel=1e-5)
        assert found.n_units < found.n_samples


@each_release
def test_classes_and_functions_that_were_pickled_by_name(release):
    """As in the hyperparameters of a checkpoint."""
    for (module, name), export in opened(f"{release}/others/exports")["object"].items():
        assert export is getattr(pkgutil.resolve_name(module), name)
