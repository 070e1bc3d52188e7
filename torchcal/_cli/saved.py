"""Saves a calibrator with how its file was read, so that later commands read theirs alike."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.loading import load
from torchcal._calibrators.segment import SegmentScaler
from torchcal._cli.from_arrays import column_name
from torchcal._cli.predictions import recall_reading
from torchcal._data.segments import UNNAMED
from torchcal._storage.calibrator_file import read_calibrator, write_calibrator
from torchcal._storage.table import listed


def save_calibrator(calibrator: Calibrator, path: Path, notes: Mapping[str, Any]) -> None:
    reading = {key: notes.get(key) for key in ("columns", "classes", "log", "sign")}
    write_calibrator(path, calibrator._description() | reading, calibrator._fitted_values())


def saved_calibrator(args: Namespace) -> Calibrator:
    """What the flags leave open is read as it was for its fit. It is refused if they contradict it."""
    calibrator, notes = load(args.calibrator), read_calibrator(args.calibrator)[0]
    args.log |= args.inputs is None and notes.get("log") is True
    if args.class_dim is not None:
        layout = calibrator._spec.layout and replace(calibrator._spec.layout, class_dim=args.class_dim)
        calibrator._spec = replace(calibrator._spec, class_dim=args.class_dim, layout=layout)
    spec = calibrator._spec
    for name, value in {"inputs": spec.inputs, "task": (spec.layout or spec).task}.items():
        if getattr(args, name) not in (None, value):
            raise ValueError(f"--{name} is {getattr(args, name)}, but {args.calibrator} was fitted with {value}.")
    args.task, args.class_dim = args.task or spec.task, spec.layout.class_dim if spec.layout else args.class_dim
    if spec.inputs == "probs":
        args.inputs = "probs"
    recall_reading(args, notes)
    if isinstance(calibrator, SegmentScaler):
        _add_fitted_segments(calibrator, args)
    return calibrator


def _add_fitted_segments(calibrator: SegmentScaler, args: Namespace) -> None:
    """Those that --by leaves out are sought under their own names. Each is read as it was for the fit."""
    rules, given = calibrator._columns, list(map(column_name, args.by))
    if len(rules) == len(given) == 1 and (rules[0].column == UNNAMED or Path(args.by[0]).is_file()):
        calibrator._columns = rules = [replace(rules[0], column=given[0])]
    names = [rule.column for rule in rules]
    if args.command == "apply" and (others := [name for name in given if name not in names]):
        raise ValueError(f"--by names {listed(others)}, but {args.calibrator} was fitted on {listed(names)}.")
    args.by += [rule.column for rule in rules if rule.column not in given]
    args.quantities = {rule.column: rule.edges is not None for rule in rules}
