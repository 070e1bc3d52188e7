"""Sets of classes that hold the true one at a given rate."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import (
    NotFittedError,
    RefusalError,
    check_flag,
    check_share,
    first_few,
    naming_unknown_keywords,
)
from torchcal._core.issues import argument, warn, warn_of
from torchcal._core.pickles import DESCRIPTION, public, without
from torchcal._core.precision import is_masked, to_float64, upcast
from torchcal._core.sums import Sums
from torchcal._data.alignment import with_columns
from torchcal._data.batch import Batch
from torchcal._data.reader import Reader
from torchcal._data.rows import Known
from torchcal._data.spec import Inputs, Layout, Spec, Task
from torchcal._measures.tallies import measure
from torchcal._released import monitors as released
from torchcal._storage.array_files import naming_damage
from torchcal._storage.arrays import to_tensor
from torchcal._storage.atomic import PathLike
from torchcal._storage.calibrator_file import read_record, write_calibrator
from torchcal.decisions._groups import group_codes, groups_in
from torchcal.functional import Options

_VERSION = 1


def outcome_probabilities(block: Block, rounding: float = 0.0) -> Tensor:
    """Float64 (n, K), or for sigmoid scores (n x labels, 2). A masked class has -1, so that no set holds it.

    With a relative `rounding` of the scores, each is the most that it may have been.
    """
    scores = to_float64(upcast(block.scores))
    if block.sigmoid:
        scores = scores.reshape(-1, 1)
    if block.probs:
        yes = scores * (1 + rounding)
        return torch.cat([1 - scores * (1 - rounding), yes], 1) if block.sigmoid else yes
    logits = torch.cat([torch.zeros_like(scores), scores], 1) if block.sigmoid else scores
    probs = logits.softmax(1)
    if rounding:
        error = rounding * (1 + logits.abs().nan_to_num(posinf=0))
        probs = probs * (error + (probs * error).sum(1, keepdim=True)).clamp(max=50).exp()
    may_have_masks = block.masked and not block.sigmoid
    return probs.masked_fill_(is_masked(logits), -1) if may_have_masks else probs


def _true_classes(block: Block, reader: Known) -> Sums:
    """(n, 4) the true class's probability, that class, its share of the label, and the weight."""
    parts = []
    for tile in block.small_tiles():
        targets = tile.as_softmax().labels if tile.soft else None
        shares, labels = (torch.ones_like(tile.labels), tile.labels) if targets is None else targets.max(1)
        probs = outcome_probabilities(tile)  # From MPS they come to the host.
        stated = probs.gather(1, labels.to(probs.device)[:, None])[:, 0]
        if tile.sigmoid:  # Each label has a no and a yes of its own.
            labels = labels + 2 * torch.arange(tile.width, device=labels.device).repeat(len(tile))
        parts.append(torch.stack([stated, *map(to_float64, (labels, shares, tile.all_weights().flatten()))], 1))
    return {"rows": parts} | groups_in(block)


def _most_of_one_group(groups: Tensor, labels: Tensor, n_labels: int) -> Tensor:
    """For each label, the most rows that one group has of it; at least 1."""
    pairs, counts = (groups * n_labels + labels).unique(return_counts=True)
    most: Tensor = counts.new_ones(n_labels)
    return most.scatter_reduce_(0, pairs % n_labels, counts, "amax")


@public("torchcal.decisions")
class PredictionSets:
    """Split-conformal sets: every class whose probability reaches a threshold (Sadinle, Lei and Wasserman, 2019).

    The threshold is the floor((n + 1) alpha)-th lowest probability of a true class among n fitted rows. So a new row's
    set holds its class with a probability of at least 1 - alpha. A set can be empty. Ties with the threshold stay in
    the set, also in another dtype.

    The rows of an image, a text or another group may all fail together. So if one holds up to m of the rows, the rank
    is floor((n + m) alpha) - m + 1, and the rate holds over the rows of new groups (Angelopoulos et al., 2024).

    Args:
        per_class: Give each class, or each label's yes and no, its own threshold, so that the rate holds for each.

    `task`, `inputs`, `class_dim` and `ignore_index` are `Calibrator`'s.

    Examples:
        >>> probs = torch.tensor([[0.7, 0.2, 0.1]] * 20)
        >>> PredictionSets(alpha=0.1, inputs="probs").fit(probs, [0] * 15 + [1] * 4 + [2])(probs[:1])
        tensor([[ True,  True, False]])
    """

    def __init__(
        self,
        alpha: float = 0.1,
        *,
        per_class: bool = False,
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        self.alpha, self.per_class = check_share("alpha", alpha), check_flag("per_class", per_class)
        self.thresholds: Tensor | None = None
        self._spec = Spec.checked(task, inputs, class_dim, ignore_index)
        self._dtype = "float32"
        """Of the fitted outputs."""

    @naming_unknown_keywords(Options)
    def fit(self, preds: Any, target: Any = None, *, groups: Any = None, **options: Unpack[Options]) -> Self:
        """On held-out rows that no calibrator was fitted on, with the metrics' options and a calibrator's `groups`."""
        declared: dict[str, Any] = self._spec.arguments()
        if self._spec.inputs_assumed:
            declared["inputs"] = None
        declared |= options
        found = measure(_true_classes, preds, target, numbered=True, groups=groups, **declared)
        warn_of(*found.input_issues())
        rows, layout = torch.cat(found.summary["rows"]).cpu(), found.layout
        counted = (rows[:, 3] > 0).nonzero()[:, 0]
        stated, labels, shares, weights = rows[counted].T
        if ((weights != 1) | (shares != shares.round())).any():
            text = "This guarantee counts rows, so it takes no weights other than 0 and 1, and no soft labels."
            raise RefusalError("uncountable_rows", text)

        # Each threshold has its own rows: those of a class, or all.
        n_thresholds = layout.n_classes * (1 + layout.sigmoid) if self.per_class else 1
        owners = labels.long() * self.per_class
        order = stated.argsort()
        order = order[owners[order].argsort(stable=True)]
        counts = owners.bincount(minlength=n_thresholds)
        most = _most_of_one_group(group_codes(found, groups, counted), owners, n_thresholds)
        ranks = (((counts + most).double() * self.alpha + 1e-9).floor().long() - most + 1).clamp(min=0)
        if too_few := (ranks == 0).nonzero()[:, 0].tolist():
            self._warn_of_few_rows(too_few, has_groups=bool(most[too_few].max() > 1))
        places = (counts.cumsum(0) - counts + ranks - 1).clamp(0, len(order) - 1)
        self.thresholds = stated[order[places]].masked_fill(ranks == 0, 0)
        has_small_scores = layout.sigmoid and found.signs.are_small
        self._spec = replace(found.spec, ignore_index=declared["ignore_index"], has_small_scores=has_small_scores)
        self._dtype = str(found.dtype).removeprefix("torch.")
        return self

    @property
    def classes(self) -> list[Any] | None:
        """The name of each column of the sets: the fit's `classes`, or else the columns of its DataFrame."""
        names = self._spec.classes or self._spec.columns
        return None if names is None else list(names)

    def __call__(self, preds: Any) -> Tensor:
        """Booleans in the shape of `preds`. Single scores and multilabel outputs gain a last axis: no, and yes.

        The columns of a DataFrame are found by name, and the result has them in the order of `classes`.
        """
        thresholds, layout = self._fitted()
        outputs = to_tensor("preds", with_columns(preds, self._spec.columns, self._spec.classes)[0])
        reader = Reader(self._spec, needs_labels=False)
        blocks = reader.read(Batch(outputs, None))
        warn_of(*reader.issues())
        # In another dtype, a value that ties with the threshold may round to either side of it.
        dtypes = {outputs.dtype, getattr(torch, self._dtype)}
        rounding = max(torch.finfo(dtype).eps for dtype in dtypes) if len(dtypes) > 1 else 0.0
        tiles = (tile for block in blocks for tile in block.small_tiles())
        probs = (outcome_probabilities(tile, rounding).view(len(tile), -1) for tile in tiles)
        # The slack keeps a tie with the threshold in the set, however its row's sum was rounded.
        parts = [part >= thresholds.to(part.device) * (1 - 1e-12) for part in probs]
        flat = torch.cat(parts).to(outputs.device) if parts else outputs.new_empty(0, dtype=torch.bool)
        if (axis := layout.axis_in(outputs.shape)) is None:
            return flat.view(*outputs.shape, 2)
        shape = outputs.movedim(axis, -1).shape
        return flat.view(*shape, 2).movedim(-2, axis) if layout.sigmoid else flat.view(shape).movedim(-1, axis)

    def save(self, path: PathLike) -> None:
        """Write the thresholds and settings, atomically and with no pickle."""
        thresholds, _ = self._fitted()
        write_calibrator(path, self._description(), {"thresholds": thresholds})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """The sets that `save` wrote."""
        description, tensors = read_record(path, "set predictor", _VERSION)
        with naming_damage(Path(path)):
            sets = cls(**description["settings"])
            sets._restore(released.upgraded_sets(description))
            sets.thresholds = tensors["thresholds"]
        return sets

    def _description(self) -> dict[str, Any]:
        spec = self._spec.description()
        return {
            "version": _VERSION,
            "kind": "set predictor",
            "settings": {"alpha": self.alpha, "per_class": self.per_class, **self._spec.arguments()},
            "layout": spec["layout"],
            "dtype": self._dtype,
            "spec": spec,
        }

    def _restore(self, description: dict[str, Any]) -> None:
        self._spec = Spec.described(description["spec"])
        self._dtype = description["dtype"]

    def __getstate__(self) -> dict[str, Any]:
        return without(vars(self), ["_spec", "_dtype"]) | {DESCRIPTION: self._description()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = released.upgraded_sets_pickle(state)
        vars(self).update(without(state, [DESCRIPTION]))
        self._restore(state[DESCRIPTION])

    def _warn_of_few_rows(self, classes: list[int], has_groups: bool) -> None:
        text = f"alpha={self.alpha:g} needs {math.ceil((1 - 1e-9) / self.alpha) - 1} rows"
        if self.per_class:
            text += f" of each class, and some have fewer ({first_few(classes)})"
        text += ". Without them a class is in every set."
        if has_groups:
            text += (
                " The largest image, text or group counts as one row. If their rows are independent, pass "
                f"{argument('groups', False)}."
            )
        warn("few_rows", text)

    def _fitted(self) -> tuple[Tensor, Layout]:
        if self.thresholds is None or self._spec.layout is None:
            raise NotFittedError("These PredictionSets are not fitted: call fit, or load saved ones.")
        return self.thresholds, self._spec.layout
