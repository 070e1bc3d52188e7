"""The package's warning and errors, and checks of plain arguments."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from torchcal._core.pickles import public

P = ParamSpec("P")
R = TypeVar("R")


@public("torchcal")
class CalibrationWarning(UserWarning):
    """A remark on a result that is right. Its `code` names the remark, and stays when the words change."""

    def __init__(self, text: str = "", code: str | None = None) -> None:
        super().__init__(text)
        self.code = code


@public("torchcal")
class RefusalError(ValueError):
    """The data has no right result, or more than one. Its `code` names the cause, and stays when the words change."""

    def __init__(self, code: str, text: str) -> None:
        super().__init__(code, text)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


@public("torchcal")
class NotFittedError(RuntimeError):
    """A calibrator was used before it was fitted or loaded."""

    code = "not_fitted"


class NLLOverflowError(RefusalError):
    """Finite logits gave sums that are not."""

    def __init__(self, *_: object) -> None:
        super().__init__("overflow", "The logits or weights are so large that the NLL overflows. Rescale them.")


class NotFloatingError(RefusalError, TypeError):
    """The outputs are integers, as labels in their place are."""

    def __init__(self, *args: str) -> None:
        super().__init__("not_floating", args[-1])


class OccupiedError(RefusalError, FileExistsError):
    """A folder holds something other than the work of the job that is to write there."""


class NoRowsError(RefusalError):
    """Nothing is left to fit or to measure."""

    def __init__(self, *_: object) -> None:
        text = "There are no rows that count: the data is empty, or every row is ignored or weighs 0."
        super().__init__("no_rows", text)


def first_few(items: Sequence[object], most: int = 8) -> str:
    """A list for a message, cut short with an ellipsis."""
    return ", ".join(map(str, items[:most])) + ", ..." * (len(items) > most)


def naming_unknown_keywords(options: object) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For functions whose `**options` are those of a TypedDict or of another function: a wrong one is refused here."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        known = {*inspect.signature(function).parameters, *options.__annotations__} - {"options", "return"}

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            for name in kwargs.keys() - known:
                raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {name!r}")
            return function(*args, **kwargs)

        return checked

    return decorate


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")


def check_integer(name: str, value: object, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
    return int(value)


def check_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """Return a finite, positive (or non-negative) scalar as a float."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    if math.prod(shape := tuple(getattr(value, "shape", ()))) != 1:
        raise TypeError(f"{name} must be one number, but has shape {shape}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        sign = "non-negative" if allow_zero else "positive"
        raise ValueError(f"{name} must be finite and {sign}, but is {number}.")
    return number


def check_share(name: str, value: object) -> float:
    """Return a probability that is neither 0 nor 1."""
    if (share := check_number(name, value)) >= 1:
        raise ValueError(f"{name} must lie between 0 and 1, but is {value}.")
    return share


def check_flag(name: str, value: object) -> bool:
    check_choice(name, value, (True, False))
    return bool(value)


def shortened(name: Any, printable: bool = False) -> Any:
    """A user's name for a message. With `printable`, one that would break a line of a table is quoted."""
    if not isinstance(name, str):
        return name
    name = f"{name[:40]}..." if len(name) > 43 else name
    return repr(name) if printable and not name.isprintable() else name
