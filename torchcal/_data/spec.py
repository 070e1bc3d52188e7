"""`Spec`: how to read a model's outputs. Part is declared, and part follows from their shape and their values."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from torch import Tensor
from torch._C import _are_functorch_transforms_active as _is_under_vmap

from torchcal._core.errors import RefusalError, check_choice, check_integer
from torchcal._core.issues import argument
from torchcal._core.precision import upcast
from torchcal._core.unstated import Unstated, description_of, unstated_described
from torchcal._core.zero_floor import Floor
from torchcal._data.alignment import Names, plain_names

Task = Literal["multiclass", "binary", "multilabel"]
Inputs = Literal["logits", "probs"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """What the shape of the outputs showed."""

    task: Task
    n_classes: int
    """1 where each value is a binary score of its own."""
    class_dim: int | None = None
    """None if it was never declared, and the outputs had at most two axes."""

    @property
    def sigmoid(self) -> bool:
        return self.n_classes == 1 or self.task == "multilabel"

    def axis_in(self, shape: Sequence[int], any_width: bool = False) -> int | None:
        """The class axis of outputs of this shape; None for single binary scores."""
        if self.n_classes == 1:
            return None
        if len(shape) > 2 and self.class_dim is None:
            fitting = [axis for axis in (1, len(shape) - 1) if shape[axis] == self.n_classes]
            if not fitting:
                raise RefusalError(
                    "shape",
                    f"The outputs must have {self.n_classes} classes on axis 1 or the last, but have shape "
                    f"{tuple(shape)}. If these are a model's inputs, wrap it, as torchcal.load(path, model) does.",
                )
            if len(fitting) > 1:
                raise _unknown_axis(shape, f"axis 1 and the last fit {self.n_classes} classes equally well")
            return fitting[0]
        if len(shape) == 1 and self.n_classes == 2 and not (self.sigmoid or _is_under_vmap()):
            raise RefusalError(
                "shape",
                f"The outputs must have 2 columns, as before, but have shape {tuple(shape)}, which could be one row "
                "or a score for each of several. Pass both columns, with outputs[None] for one row.",
            )
        axis = len(shape) - 1 if len(shape) <= 2 else _declared_axis(self.class_dim or 1, shape)
        if axis < 0 or not (shape[axis] == self.n_classes or (any_width and axis > 0 and shape[axis] > 1)):
            raise RefusalError(
                "shape",
                f"The outputs must have {self.n_classes} classes, as before, but have shape {tuple(shape)}. "
                "Check that they come from the same model. If the number of options varies, pad the logits with -inf.",
            )
        return axis


@dataclass(frozen=True)
class Spec:
    """The first four fields are the public arguments of the same names. The others are learnt from rows."""

    task: Task | None = None
    inputs: Inputs = "logits"
    class_dim: int | None = None
    ignore_index: int | None = -100
    layout: Layout | None = None
    unstated: Unstated | Floor = Floor()  # noqa: RUF009 (it is a tuple)
    """What an exact zero or a stand-in is worth. It is a `Floor` where that was not learnt."""
    inputs_assumed: bool = False
    """`inputs` was left out. A stored key may then say "probs"; other outputs that may be probabilities are refused."""
    has_small_scores: bool = False
    """The sigmoid scores of a fit all lay in [-1, 1], so later ones may well lie in [0, 1]."""
    columns: Names | None = None
    """The names of the scores' columns, in the order of their classes."""
    classes: Names | None = None
    positive: Any = None
    """These two are the names that the labels had, as in `Calibrator.fit`."""

    @property
    def doubts_logits(self) -> bool:
        return self.inputs_assumed and self.inputs == "logits" and not self.has_small_scores

    @property
    def has_plain_softmax(self) -> bool:
        """Whether (n, K) outputs with K > 1 are softmax logits in which nothing is to be filled in."""
        if self.inputs != "logits" or isinstance(self.unstated, Unstated):
            return False
        return self.task is None and self.class_dim is None if self.layout is None else not self.layout.sigmoid

    def as_declared(self) -> "Spec":
        """Without what was learnt from rows."""
        inputs = "logits" if self.inputs_assumed else self.inputs
        return Spec(self.task, inputs, self.class_dim, self.ignore_index, inputs_assumed=self.inputs_assumed)

    def names(self) -> dict[str, Any]:
        """The fields that hold the names of columns and classes."""
        return {"columns": self.columns, "classes": self.classes, "positive": self.positive}

    @staticmethod
    def checked(
        task: Task | None = None, inputs: Inputs | None = None, class_dim: Any = None, ignore_index: Any = -100
    ) -> "Spec":
        """From a user's arguments."""
        check_choice("task", task, ("multiclass", "binary", "multilabel", None))
        check_choice("inputs", inputs, ("logits", "probs", None))
        if class_dim is not None and (class_dim := check_integer("class_dim", class_dim)) == 0:
            raise ValueError(f"{argument('class_dim')} must not be 0: axis 0 runs over samples. Transpose the outputs.")
        if ignore_index is not None:
            ignore_index = check_integer("ignore_index", ignore_index)
        return Spec(task, inputs or "logits", class_dim, ignore_index, inputs_assumed=inputs is None)

    @staticmethod
    def taken_from(options: dict[str, Any]) -> "Spec":
        """From a user's keywords, which lose those that it takes."""
        return Spec.checked(**{name: options.pop(name) for name in Spec().arguments() if name in options})

    @staticmethod
    def described(description: Mapping[str, Any]) -> "Spec":
        """From a file's `description`."""
        return replace(
            Spec.checked(**description["contract"]),
            layout=description["layout"] and Layout(**description["layout"]),
            unstated=unstated_described(description),
            inputs_assumed=description["inputs_assumed"],
            has_small_scores=description["has_small_scores"],
            columns=plain_names(description["columns"]),
            classes=plain_names(description["classes"]),
            positive=description["positive"],
        )

    def description(self) -> dict[str, Any]:
        """As files store it."""
        return {
            "contract": self.arguments(),
            "layout": self.layout and asdict(self.layout),
            **description_of(self.unstated),
            "inputs_assumed": self.inputs_assumed,
            "has_small_scores": self.has_small_scores,
            "columns": self.columns and list(self.columns),
            "classes": self.classes and list(self.classes),
            "positive": self.positive,
        }

    def arguments(self, only_changed: bool = False) -> dict[str, Any]:
        """What was declared, by name."""
        declared = {name: getattr(self, name) for name in ("task", "inputs", "class_dim", "ignore_index")}
        return {name: value for name, value in declared.items() if not only_changed or value != getattr(Spec, name)}

    def joined_with(self, other: "Spec", name: str) -> "Spec":
        """What either declares. `other` is that of the argument `name`."""
        theirs = other.arguments(only_changed=True)
        for key, value in self.arguments(only_changed=True).items():
            if theirs.get(key, value) != value:
                raise ValueError(f"{key} is {value!r} here, but {theirs[key]!r} in the {name}.")
        return replace(self, **theirs, inputs_assumed=self.inputs_assumed and other.inputs_assumed)

    def logits(self, outputs: Tensor, sigmoid: bool) -> Tensor:
        """A copy of outputs with their classes last as logits, in float32 or better, with every mask as -inf."""
        return upcast(outputs) if self.inputs == "logits" else self.unstated.logits(outputs, sigmoid)


def find_layout(spec: Spec, shape: Shape, label_shape: Shape | None) -> Layout:
    if not shape or 0 in shape[1:]:
        raise ValueError(f"The outputs must have a row for each sample and a class, but have shape {shape}.")
    task = spec.task
    if len(shape) == 2 and shape[1] > 1 and task is None and spec.class_dim is None:
        return Layout("multiclass", shape[1])
    if holds_single_scores(spec, shape, label_shape):
        if task == "multiclass":
            raise ValueError(
                f"{argument('task', 'multiclass')} needs at least 2 classes, but the outputs have shape {shape}. "
                "Leave task out for one score a row."
            )
        return Layout(task or "binary", 1)
    axis = _class_axis(spec, shape, label_shape)
    if shape[axis] == 1:
        return replace(find_layout(Spec(task), shape[:1], None), class_dim=axis)
    if task == "binary" and shape[axis] != 2:
        raise ValueError(
            f"{argument('task', 'binary')} takes one or two scores a row, but the outputs have shape {shape}. "
            f"Use {argument('task', 'multiclass')} or {argument('task', 'multilabel')}."
        )
    return Layout(task or "multiclass", shape[axis], spec.class_dim or remembered_axis(axis, len(shape)))


def remembered_axis(axis: int, n_axes: int) -> int | None:
    """A class axis that was found, in the form that `Layout.class_dim` keeps."""
    return None if n_axes <= 2 else -1 if axis == n_axes - 1 else axis


def holds_single_scores(spec: Spec, shape: Shape, label_shape: Shape | None) -> bool:
    """Whether each value is a binary score of its own."""
    if len(shape) <= 1:
        return True
    if spec.class_dim is not None:
        return shape[_declared_axis(spec.class_dim, shape)] == 1
    if label_shape is not None and label_shape != shape:
        return len(shape) == 2 and shape[1] == 1
    if spec.task == "binary":
        return len(shape) > 2 or shape[1] != 2
    # (B, 1, V) is as likely a one-token sequence as a one-channel signal.
    return shape[-1] == 1 if len(shape) <= 3 else shape[1] == 1 or shape[-1] == 1


def index_shapes(shape: Shape, axis: int) -> tuple[Shape, Shape]:
    """The shapes that one value for each row can have: without the class axis, or with it as 1."""
    return shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :])


def _class_axis(spec: Spec, shape: Shape, label_shape: Shape | None) -> int:
    if spec.class_dim is not None:
        return _declared_axis(spec.class_dim, shape)
    if len(shape) == 2:
        return 1
    if label_shape is None or label_shape == shape:
        raise _unknown_axis(shape, "there are no index labels to tell it from")
    fitting = [axis for axis in (1, len(shape) - 1) if label_shape in index_shapes(shape, axis)]
    if not fitting:
        raise mismatch(shape, label_shape)
    if len(fitting) > 1:
        raise _unknown_axis(shape, f"labels of shape {label_shape} fit both axis 1 and the last")
    return fitting[0]


def _declared_axis(class_dim: int, shape: Sequence[int]) -> int:
    if not -len(shape) < class_dim < len(shape):
        raise ValueError(
            f"{argument('class_dim')} must name an axis after the first, but is {class_dim} for outputs of shape "
            f"{tuple(shape)}."
        )
    return class_dim % len(shape)


def _unknown_axis(shape: Sequence[int], why: str) -> RefusalError:
    return RefusalError(
        "unclear_axis",
        f"The class axis of outputs of shape {tuple(shape)} is unclear: {why}. "
        f"Pass {argument('class_dim', 1)} for (N, K, H, W), or {argument('class_dim', -1)} for (B, S, V).",
    )


def mismatch(shape: Shape, label_shape: Shape) -> RefusalError:
    return RefusalError(
        "shape",
        f"labels must have the outputs' shape, with or without the class axis, but have shape {label_shape} "
        f"for outputs of shape {shape}. Check that both hold the same samples.",
    )
