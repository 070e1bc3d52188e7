"""What a user declares about model outputs, and what follows from their shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torchcal._core.errors import check_choice, check_integer

Task = Literal["multiclass", "binary", "multilabel"]
Inputs = Literal["logits", "probs"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Contract:
    task: Task | None = None
    inputs: Inputs = "logits"
    class_dim: int | None = None
    ignore_index: int | None = -100

    def __post_init__(self) -> None:
        check_choice("task", self.task, ("multiclass", "binary", "multilabel", None))
        check_choice("inputs", self.inputs, ("logits", "probs"))
        for name in ("class_dim", "ignore_index"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_integer(name, getattr(self, name)))
        if self.class_dim == 0:
            raise ValueError("class_dim must not be 0: axis 0 runs over samples. Transpose the outputs.")


@dataclass(frozen=True)
class Layout:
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
                raise ValueError(
                    f"The outputs must have {self.n_classes} classes on axis 1 or the last, but have shape "
                    f"{tuple(shape)}. If these are a model's inputs, wrap it, as torchcal.load(path, model) does."
                )
            if len(fitting) > 1:
                raise _unknown_axis(shape, f"axis 1 and the last fit {self.n_classes} classes equally well")
            return fitting[0]
        axis = len(shape) - 1 if len(shape) <= 2 else _declared_axis(self.class_dim or 1, shape)
        if axis < 0 or not (shape[axis] == self.n_classes or (any_width and axis > 0 and shape[axis] > 1)):
            raise ValueError(
                f"The outputs must have {self.n_classes} classes, as before, but have shape {tuple(shape)}. "
                "Check that they come from the same model. If the number of options varies, pad the logits with -inf."
            )
        return axis


def find_layout(contract: Contract, shape: Shape, label_shape: Shape | None) -> Layout:
    if not shape or 0 in shape[1:]:
        raise ValueError(f"The outputs must have a row for each sample and a class, but have shape {shape}.")
    task = contract.task
    if holds_single_scores(contract, shape, label_shape):
        if task == "multiclass":
            raise ValueError(
                f'task="multiclass" needs at least 2 classes, but the outputs have shape {shape}. '
                "Leave task out for one score a row."
            )
        return Layout(task or "binary", 1)
    axis = _class_axis(contract, shape, label_shape)
    if shape[axis] == 1:
        return replace(find_layout(Contract(task), shape[:1], None), class_dim=axis)
    if task == "binary" and shape[axis] != 2:
        raise ValueError(
            f'task="binary" takes one or two scores a row, but the outputs have shape {shape}. '
            'Use task="multiclass" or "multilabel".'
        )
    return Layout(task or "multiclass", shape[axis], contract.class_dim or remembered_axis(axis, len(shape)))


def remembered_axis(axis: int, n_axes: int) -> int | None:
    """A class axis that was found, in the form that `Layout.class_dim` keeps."""
    return None if n_axes <= 2 else -1 if axis == n_axes - 1 else axis


def holds_single_scores(contract: Contract, shape: Shape, label_shape: Shape | None) -> bool:
    """Whether each value is a binary score of its own."""
    if len(shape) <= 1:
        return True
    if contract.class_dim is not None:
        return shape[_declared_axis(contract.class_dim, shape)] == 1
    if label_shape is not None and label_shape != shape:
        return len(shape) == 2 and shape[1] == 1
    if contract.task == "binary":
        return len(shape) > 2 or shape[1] != 2
    # (B, 1, V) is as likely a one-token sequence as a one-channel signal.
    return shape[-1] == 1 if len(shape) <= 3 else shape[1] == 1 or shape[-1] == 1


def index_shapes(shape: Shape, axis: int) -> tuple[Shape, Shape]:
    """The shapes that one value for each row can have: without the class axis, or with it as 1."""
    return shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :])


def _class_axis(contract: Contract, shape: Shape, label_shape: Shape | None) -> int:
    if contract.class_dim is not None:
        return _declared_axis(contract.class_dim, shape)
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
            f"class_dim must name an axis after the first, but is {class_dim} for outputs of shape {tuple(shape)}."
        )
    return class_dim % len(shape)


def _unknown_axis(shape: Sequence[int], why: str) -> ValueError:
    return ValueError(
        f"The class axis of outputs of shape {tuple(shape)} is unclear: {why}. "
        "Pass class_dim=1 for (N, K, H, W), or class_dim=-1 for (B, S, V)."
    )


def mismatch(shape: Shape, label_shape: Shape) -> ValueError:
    return ValueError(
        f"labels must have the outputs' shape, with or without the class axis, but have shape {label_shape} "
        f"for outputs of shape {shape}. Check that both hold the same samples."
    )
