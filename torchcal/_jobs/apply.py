"""`apply_to_shards`: calibrates stored outputs into a new set, a file at a time, on any number of ranks."""

import fnmatch
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.segment import SegmentScaler
from torchcal._core.errors import RefusalError, check_flag
from torchcal._core.memory import parse_bytes
from torchcal._core.pickles import public
from torchcal._core.ranks import Ranks
from torchcal._data.progress import Progress
from torchcal._data.source import usable_device
from torchcal._data.stored import column_names
from torchcal._jobs.apply_arrays import ArrayFiles
from torchcal._jobs.calibrated import Applier
from torchcal._jobs.digests import Digest
from torchcal._jobs.folder import Job, Plan, running
from torchcal._jobs.tasks import Files, Task
from torchcal._storage.atomic import PathLike
from torchcal._storage.listing import Member
from torchcal._storage.locations import Location, full_path, located
from torchcal._storage.shards import Paths, Shards

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_REMARKS = ("result", "notes", "fitted_by", "model", "covariance")
"""The parts of a calibrator's description that change none of its outputs."""


@public("torchcal")
def apply_to_shards(
    calibrator: Calibrator,
    source: Paths | Shards,
    destination: PathLike,
    *,
    probabilities: bool = False,
    by: str | Sequence[str] | None = None,
    device: torch.device | str | None = None,
    shard_size: int | str = "128MB",
    process_group: "ProcessGroup | None" = None,
    progress: bool | None = None,
) -> Shards:
    """Calibrate stored outputs into a folder, in their order and with their labels and ids. A wrapped net is not run.

    The outputs are what `predict_proba` takes of a calibrator with no net, so a chain of those is applied whole.
    Parquet gives Parquet, with the same files, partitions and other columns.

    Args:
        source: As `Shards` takes it.
        destination: A new or empty folder, or that of an earlier run of this job. It may be an fsspec URL.
        probabilities: Write probabilities, under the name "probs", and not logits.
        by: For a `SegmentScaler`, the columns that hold the segments. By default those that its fit names.
        shard_size: A larger file of arrays is cut into pieces of about this many bytes.
        process_group: Its ranks all pass the same arguments, and share the files out.

    Stopped jobs:
        As for `write_shards`, but the number of ranks may change. If a source file has changed since, its part of an
        unfinished set is made again.

    Returns:
        The `Shards` of the whole set, on every rank.

    Examples:
        >>> import torch, torchcal
        >>> logits, labels = torch.tensor([[4.0, 0.0]] * 400), torch.tensor([0, 0, 0, 1] * 100)
        >>> raw = torchcal.write_shards(None, logits, "raw", labels=labels)
        >>> calibrated = apply_to_shards(torchcal.TemperatureScaler().fit(raw), raw, "calibrated")
        >>> round(float(torchcal.functional.nll(calibrated)), 3)
        0.562
    """
    ranks = Ranks(process_group)
    with ranks.failing_together():
        applier = Applier(calibrator, check_flag("probabilities", probabilities))
        shards = source if isinstance(source, Shards) else Shards(source)
        folder = located(destination)
        _require_outside(folder, shards)
        columns = _segment_columns(calibrator, by)
        kind = _kind_of(shards)
        files = kind(shards, applier, columns, None if device is None else usable_device(device))
        shard_bytes = parse_bytes("shard_size", shard_size)
        settings = Digest([list(map(_marks_of, applier.links)), probabilities, columns, tuple(shards._names)]).text()
        bar = Progress(progress, ranks)
    tasks = files.tasks(_members_of_all(shards, settings, shard_bytes, ranks), shard_bytes)

    plan = Plan({task.name for task in tasks}.__contains__, files.manifest_name)
    with torch.no_grad(), running(folder, plan, ranks, bar) as job:
        with ranks.failing_together():  # No rank writes before all have seen that the folder is this job's.
            due = [task for task in tasks[ranks.rank :: ranks.size] if not _is_done(job, files, task, settings)]
        with job.working():
            for task in due:
                files.write(job, task, {"settings": settings, "data": task.stamp})
    names = shards._names if shards._is_parquet() else None
    return Shards(folder, labels=names and names.labels, weights=names and names.weights)


def _kind_of(shards: Shards) -> type[Files]:
    if not shards._is_parquet():
        return ArrayFiles
    from torchcal._jobs.apply_parquet import ParquetFiles  # pyarrow is slow to import.

    return ParquetFiles


def _require_outside(folder: Location, shards: Shards) -> None:
    own = full_path(folder)
    for path in shards._paths():
        source = full_path(path)
        if own.startswith(f"{source}/") or (own != source and fnmatch.fnmatchcase(own, source)):
            text = f"{folder} lies in {path}, where it could be taken for a part of it. Write it elsewhere."
            raise RefusalError("would_overwrite", text)


def _segment_columns(calibrator: Calibrator, by: Any) -> dict[str, str]:
    """For each column of the fit, its name in the source."""
    if not isinstance(calibrator, SegmentScaler):
        if by is not None:
            raise ValueError(f"by changes nothing, since a {type(calibrator).__name__} has no segments.")
        return {}
    fitted = [rule.column for rule in calibrator._columns]
    given = fitted if by is None else column_names(by)
    if given is None or len(given) != len(fitted):
        raise ValueError(f"by must name a column of the source for each of the fit's, {fitted}, but is {by!r}.")
    if set(given) == set(fitted):
        return {name: name for name in fitted}
    return dict(zip(fitted, given, strict=True))


def _marks_of(link: Calibrator) -> list[Any]:
    def without_remarks(description: Any) -> Any:
        if not isinstance(description, dict):
            return description
        return {key: without_remarks(value) for key, value in description.items() if key not in _REMARKS}

    values = [part.cpu().double() for part in link._fitted_values().values()]
    return [json.dumps(without_remarks(link._description()), default=str), values]


def _members_of_all(shards: Shards, settings: str, shard_bytes: int, ranks: Ranks) -> list[Member]:
    """The files that any rank was given. Each may have passed its own `split` of the source."""
    if ranks.group is None:
        return shards._members()
    everything = shards._found.members
    listing = Digest([(member.name, member.entry.size) for member in everything]).text()
    own = None if len(shards.files) == len(everything) else {member.name for member in shards._members()}
    of_ranks = ranks.gather(((listing, settings, shard_bytes), own))
    if len({job for job, _ in of_ranks}) > 1:
        raise RefusalError(
            "other_job",
            "All ranks must pass the same calibrator, source and settings. To calibrate several folders, name them "
            "all on each rank, as a list or a glob.",
        )
    if any(names is None for _, names in of_ranks):
        return everything
    given = {name for _, names in of_ranks for name in names or ()}
    return [member for member in everything if member.name in given]


def _is_done(job: Job, files: Files, task: Task, settings: str) -> bool:
    earlier = files.earlier(job, task.name)
    if earlier is None:
        return False
    if earlier.record.get("settings") != settings:
        raise job.other_job("another calibrator, or other settings")
    if earlier.record["data"] != task.stamp:
        job.discard(task.name)
        return False
    job.keep(task.name, (task.number,), earlier.head)
    job.team.advance(earlier.record["rows"])
    return True
