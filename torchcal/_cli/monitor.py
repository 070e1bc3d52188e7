"""`torchcal monitor`: adds a file's rows to a saved monitor."""

import hashlib
from argparse import Namespace
from pathlib import Path

from filelock import FileLock

import torchcal
from torchcal._cli.commands import new_axes, read_predictions, save_figure, with_reading
from torchcal._cli.outputs import Outcome, aligned, check_output
from torchcal._cli.predictions import library_options, reading_notes, recall_reading
from torchcal._cli.saved import save_calibrator
from torchcal._core.issues import warn
from torchcal._storage.arrays import as_array
from torchcal._storage.atomic import check_writable
from torchcal._workflows.monitor import Monitor

_REMEMBERED_FILES = 10_000
_SETTINGS = ("tolerance", "alpha", "least_inclusion")
_COLUMN_FLAGS = ("label", "predicted", "positive", "weights", "groups", "no_groups", "id")


def monitor(args: Namespace) -> Outcome:
    axes = None if args.plot is None else new_axes(args)
    for output, others in ((args.state, ()), (args.repair, (args.state,)), (args.plot, (args.state,))):
        if output is not None:
            check_output(output, [args.file, args.labels, args.weights, args.groups, *others])
    with FileLock(f"{check_writable(args.state)}.lock"):
        watcher = _resumed(args) if args.state.exists() else None
        digest, found = _digest(args), read_predictions(args)
        spec, running = library_options(args, found)
        if watcher is None:
            settings = {name: getattr(args, name) for name in _SETTINGS if getattr(args, name) is not None}
            watcher = Monitor(**settings, **spec)
            watcher._notes = {"files": [], **reading_notes(args, found)}
            flags = {name: getattr(args, name) for name in _COLUMN_FLAGS}
            watcher._notes["flags"] = {name: value for name, value in flags.items() if not Path(str(value)).is_file()}
        files = watcher._notes.setdefault("files", [])
        if is_new := digest not in files:
            if args.reset:
                watcher._notes["repairs"] = watcher._notes.get("repairs", 0) + watcher.status.alarm
                watcher.reset()
            inclusion = (
                None if found.weights is None or args.weights is None else as_array("inclusion", found.weights).read(())
            )
            with found.naming_lines():
                watcher.update(found.scores, found.labels, inclusion, running["groups"])
            files[:] = [*files[1 - _REMEMBERED_FILES :], digest]
            watcher.save(args.state)
        else:
            warn("monitor_state", f"The rows of {args.file} were counted before, so they were not added again.")
    status = watcher.status
    shown = {"alarm": "yes" if status.alarm else "no", "evidence": status.evidence, "alarm level": 1 / watcher.alpha}
    text = aligned(shown | {"labelled rows": status.n_rows})
    if status.alarm:
        text += f"\n{status.change}, since about row {status.since:,}"
    if status.alarm and args.repair is not None:
        if earlier := watcher._notes.get("repairs"):
            args.repair = args.repair.with_stem(f"{args.repair.stem}.{earlier + 1}")
            warn(
                "monitor_state",
                f"An earlier repair is in use, so this one goes to {args.repair}. "
                "Apply it after both the model and that.",
            )
        save_calibrator(watcher.repair(), args.repair, watcher._notes)
        text += f"\nsaved a repair to {args.repair}; pass --reset with the first file that it has served"
    if axes is not None:
        save_figure(torchcal.plot.evidence_history(watcher, ax=axes), args.plot)
    return with_reading(status._asdict() | {"added": is_new}, text, found, spec)


def _resumed(args: Namespace) -> Monitor:
    """What the flags leave open is as it was. Refused if they contradict the state."""
    watcher = Monitor.load(args.state)
    for name, value in (watcher._spec.arguments() | {name: getattr(watcher, name) for name in _SETTINGS}).items():
        given = getattr(args, name)
        if given not in (None, value) and (name, given) != ("ignore_index", -100):
            raise ValueError(f"--{name.replace('_', '-')} is {given}, but {args.state} was started with {value}.")
        setattr(args, name, value)
    for name, value in watcher._notes.get("flags", {}).items():
        if name == "positive" and args.positive not in (None, value):
            raise ValueError(f"--positive is {args.positive}, but {args.state} was started with {value}.")
        setattr(args, name, getattr(args, name) or value)
    args.log |= bool(watcher._notes.get("log"))
    recall_reading(args, watcher._notes)
    return watcher


def _digest(args: Namespace) -> str:
    """Of the content, since a retry may have another name, and tomorrow's file the same."""
    digest = hashlib.sha256()
    for path in filter(None, (args.file, args.labels)):
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:24]
