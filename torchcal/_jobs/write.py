"""`write_shards`: runs a model over data once, on any number of ranks, and goes on where an earlier run stopped."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from torchcal._core.errors import RefusalError, check_choice, check_integer
from torchcal._core.memory import parse_bytes
from torchcal._core.pickles import public
from torchcal._core.ranks import Ranks
from torchcal._data.arguments import runs_user_code
from torchcal._data.batches import Step, Unpacker
from torchcal._data.class_names import Naming
from torchcal._data.model import check_model, preserving_state
from torchcal._data.outputs import Output, check_output
from torchcal._data.progress import Progress
from torchcal._data.reading import Reading
from torchcal._data.spec import Spec
from torchcal._data.stored import own_part
from torchcal._data.transfer import unsharded
from torchcal._jobs.digests import (
    Digest,
    HeldValues,
    autocast_marks,
    is_sharded_model,
    joined_text,
    model_marks,
    step_code,
)
from torchcal._jobs.folder import Job, Plan, running
from torchcal._jobs.inputs import Input, as_ids, distributed_sampler, inputs_of, random_states, restore_random_states
from torchcal._jobs.shard_buffer import ShardBuffer
from torchcal._jobs.shard_files import Earlier, Record, earlier_shard
from torchcal._storage.atomic import PathLike
from torchcal._storage.locations import located
from torchcal._storage.shards import Shards

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_OTHER_DATA = "other data, or batches of another size or order"


@public("torchcal")
def write_shards(
    model: nn.Module | None,
    data: Any,
    path: PathLike,
    *,
    labels: Any = None,
    ids: Any = None,
    output: Output = None,
    step: Step | None = None,
    batch_size: int = 256,
    dtype: torch.dtype | None = None,
    shard_size: int | str = "128MB",
    process_group: "ProcessGroup | None" = None,
    progress: bool | None = None,
) -> Shards:
    """Run a model over data once, and store its outputs, the labels and the ids in a folder.

    Args:
        model: None if `data` holds outputs already.
        path: A new or empty folder, or that of an earlier run of this job. It may be an fsspec URL.
        ids: The key or the index of each batch that holds its samples' ids, as numbers or text. With a tensor of data,
            the ids themselves. By default the key "id", if there is one and no `step`; False for none.
        output: The key, attribute or index that holds the logits, if the model returns several things.
        dtype: Store the outputs in this precision, not their own.
        shard_size: Batches are joined into files of about this many bytes, or of five minutes' work if that is less.
        process_group: Each of its ranks passes its own data and the same `path`. What a `DistributedSampler` repeats
            to even out the ranks is not stored.

    The other arguments are those of `Calibrator.fit`. Settings such as `ignore_index` are not stored.

    Stopped jobs:
        The set is valid only once every rank has finished. Called again, the job loads the batches of finished shards
        to see that they are the same, but does not run the model on them. Other weights, data, settings or another
        number of ranks are refused, and so is a second job at the same time. A finished set is never changed.

    Hidden states:
        `LinearLogits`, which `causal_lm_step` also makes, are stored as hidden states with one copy of the head.

    Returns:
        The `Shards` of the whole set, on every rank.

    Examples:
        >>> import torch, torchcal
        >>> logits, labels = torch.tensor([[4.0, 0.0]] * 400), torch.tensor([0, 0, 0, 1] * 100)
        >>> shards = write_shards(None, logits, "val-logits", labels=labels)
        >>> round(torchcal.TemperatureScaler().fit("val-logits").temperature, 3)
        3.641
    """
    ranks = Ranks(process_group)
    with ranks.failing_together():
        check_choice("dtype", dtype, (torch.float16, torch.bfloat16, torch.float32, torch.float64, None))
        batch_size = check_integer("batch_size", batch_size, 1)
        model = check_model(model)
        reading = Reading(model=model, output=check_output(output), step=step, batch_size=batch_size)
        shard_bytes = parse_bytes("shard_size", shard_size)
        folder = located(path)
        bar = Progress(progress, ranks)
    if not runs_user_code(reading):
        data = own_part(data, ranks, given_apart=labels is not None)

    name_of = partial(_shard_name, ranks.rank, ranks.size)
    with preserving_state(model), running(folder, _plan_for(ranks), ranks, bar) as job:
        with ranks.failing_together():
            record: Record = {
                "weights": Digest(model_marks(model)).text(),
                "settings": Digest([str(dtype), output, step_code(step), autocast_marks()]).text(),
            }
            held = HeldValues(step)
            finished = _finished_shards(job, name_of, record, held)
            if finished:
                restore_random_states(data, finished[0].record.get("random", []))
            else:
                record["random"] = random_states(data)
            inputs = inputs_of(data, labels, ids, reading, shard_bytes)
            first = list(itertools.islice(inputs, 1))
            start = _Start.of(model, data, first, finished)
        n_skipped = _agreed_start(start, ranks)

        buffer = ShardBuffer(job, name_of, len(finished), record, held, shard_bytes, dtype)
        with job.working():
            _work(job, itertools.chain(first, inputs), reading, finished, n_skipped, buffer)
    return Shards(folder)


def _shard_name(rank: int, n_ranks: int, number: int) -> str:
    of_rank = "" if n_ranks == 1 else f"{rank:05d}-of-{n_ranks:05d}-"
    return f"torchcal-{of_rank}{number:05d}.safetensors"


def _plan_for(ranks: Ranks) -> Plan:
    of_rank = "" if ranks.size == 1 else rf"\d+-of-{ranks.size:05d}-"
    return Plan(lambda name: re.fullmatch(rf"torchcal-{of_rank}\d+\.safetensors", name) is not None)


def _finished_shards(job: Job, name_of: Callable[[int], str], record: Record, held: HeldValues) -> list[Earlier]:
    """This rank's, up to the first that is missing."""
    finished = []
    for number in itertools.count():
        earlier = earlier_shard(job, name_of(number))
        if earlier is None:
            break
        for key in ("weights", "settings"):
            if earlier.record.get(key) != record[key]:
                raise job.other_job(f"other {key}")
        if (name := held.first_change(earlier.record["held"])) is not None:
            raise job.other_job(f"other settings (the value of {name} in step)")
        finished.append(earlier)
    return finished


class _Start(NamedTuple):
    """What a rank tells the others before it runs the model."""

    n_finished: int
    """Batches."""
    parameters: str | None
    """None if each rank holds other parts of them."""
    first_ids: str | None
    turn: tuple[int, int] | None
    """The rank and the number of replicas that its `DistributedSampler` was given."""
    shuffle: tuple[int, ...] | None
    """What decides the order that the sampler deals out, which must be the same on all ranks."""

    @staticmethod
    def of(model: nn.Module | None, data: Any, first: list[Input], finished: list[Earlier]) -> "_Start":
        sampler = distributed_sampler(data)
        parameters = [] if model is None else list(model.parameters())
        has_own_ids = first and first[0].ids is not None and not first[0].is_padding
        return _Start(
            n_finished=sum(earlier.record["batches"] for earlier in finished),
            parameters=None if is_sharded_model(model) else Digest(parameters).text(),
            first_ids=Digest(first[0]).text() if has_own_ids else None,
            turn=None if sampler is None else (sampler.rank, sampler.num_replicas),
            shuffle=None if sampler is None else (sampler.seed + sampler.epoch,) * sampler.shuffle,
        )


def _agreed_start(own: _Start, ranks: Ranks) -> int:
    """How many batches this rank need not run the model on."""
    if ranks.group is None:
        return own.n_finished
    starts = ranks.gather(own)
    if own.parameters is None:  # The model's forward is a collective, so all ranks must start at the same batch.
        return min(start.n_finished for start in starts)
    if len({start.parameters for start in starts}) > 1:
        raise RefusalError("other_model", "The ranks' models have different weights. Load the same ones on each rank.")

    first_ids = [start.first_ids for start in starts if start.first_ids is not None]
    turns = [start.turn for start in starts if start.turn is not None]
    are_dealt_once = sorted(turns) == [(rank, len(turns)) for rank in range(len(turns))]
    are_dealt_once &= len({start.shuffle for start in starts if start.turn is not None}) <= 1
    if len(set(first_ids)) < len(first_ids) or not (are_dealt_once or all(turn == (0, 1) for turn in turns)):
        raise RefusalError(
            "same_rows",
            "The ranks do not each have their own share of the samples, so some would be stored twice or not at all. "
            "Give the loader a DistributedSampler whose ranks are those of process_group, with one seed for all.",
        )
    return own.n_finished


def _work(
    job: Job, inputs: Iterator[Input], reading: Reading, finished: list[Earlier], n_skipped: int, buffer: ShardBuffer
) -> None:
    unpacker = Unpacker(reading.model, reading.step, reading.output, Naming(Spec(), None, None), needs_labels=False)
    numbered = enumerate(inputs)

    for place, earlier in enumerate(finished):
        digests = []
        for number, item in itertools.islice(numbered, earlier.record["batches"]):
            digests.append(Digest(item, buffer.heads))
            if number >= n_skipped:
                unsharded(unpacker.unpack(item.raw, f"batch {number}"), job.ranks.group)
            job.team.advance(0)
        if joined_text(digests) != earlier.record["data"]:
            raise job.other_job(_OTHER_DATA)
        job.keep(earlier.name, (job.ranks.rank, place), earlier.head)
        job.team.advance(earlier.record["rows"])

    try:
        for number, item in numbered:
            digest = Digest(item, buffer.heads)  # First, since a model may work in place on its input.
            batch, is_replica = unsharded(unpacker.unpack(item.raw, f"batch {number}"), job.ranks.group)
            if item.is_padding or is_replica or batch.outputs.numel() == 0:
                buffer.skip(digest)
                continue
            buffer.add(batch, None if item.ids is None else as_ids(item.ids), digest)
            job.team.advance(len(batch.outputs))
    except RefusalError:  # The job will have to change, so its last rows are of no use.
        raise
    except BaseException:
        with contextlib.suppress(Exception):  # The device may be lost, or the disk full. The first error says more.
            buffer.flush()
        raise
    buffer.flush()
