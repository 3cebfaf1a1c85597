"""Checks of arguments. Each returns the value in canonical form or raises `ValueError`."""

import difflib
import itertools
import math
import numbers
import os
import reprlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

MAX_TIMES = 10**7
MAX_SEEDS = 10**8
_MOST_LISTED_SEEDS = 10**7
_MOST_ENTRIES = 2**28
_TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "no", "off", "0"], False)


def short_repr(value: object) -> str:
    """A value for a message, cut short if it is long or deeply nested."""
    short = reprlib.Repr()
    short.maxlevel = 2
    short.maxstring = short.maxother = 60
    return short.repr(value)


def set_frozen(frozen: object, **values: object) -> None:
    """Give a frozen dataclass its checked values, while it is being made."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def instance(name: str, value: object, kind: type[T], wording: str) -> T:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be {wording}, not {short_repr(value)}")
    return value


def real(name: str, value: object, minimum: float, maximum: float = 1e100) -> float:
    if isinstance(value, np.generic):  # NumPy would round the bounds to the value's own precision.
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value != value:
        raise ValueError(f"{name} must be a number, not {short_repr(value)}")
    if not minimum <= value <= maximum:  # type: ignore[operator]
        raise ValueError(
            f"{name} must be between {minimum:g} and {maximum:g}, not {short_repr(value)}"
        )
    return float(value) + 0.0  # -0.0 would hash differently.


def integer(name: str, value: object, minimum: int = 1, maximum: float = 2**53) -> int:
    number = real(name, value, minimum, maximum)
    if number != math.floor(number):
        raise ValueError(f"{name} must be a whole number, not {value}")
    return int(number)


def flag(name: str, value: object) -> bool:
    """From itself, from 0 or 1, or from a word such as yes."""
    if isinstance(value, str) and (word := value.strip().lower()) in _TRUTHS:
        return _TRUTHS[word]
    if isinstance(value, numbers.Real | np.bool_) and value in (0, 1):
        return bool(value)
    raise ValueError(f"{name} must be true or false, not {short_repr(value)}")


def known_spelling(word: object, known: Collection[str]) -> str | None:
    """The known name that `word` is, whatever its letter case, or None."""
    if not isinstance(word, str):
        return None
    if word in known:
        return str(word)
    return next((name for name in known if name.casefold() == word.strip().casefold()), None)


def suggestion(word: object, known: Collection[str]) -> str:
    """The nearest known word, or all of them if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    near = (
        difflib.get_close_matches(word.lower(), by_lower_case, 1) if isinstance(word, str) else []
    )
    return (
        f"did you mean {by_lower_case[near[0]]!r}?" if near else f"choose from {', '.join(known)}"
    )


def choice(name: str, value: object, known: Collection[str]) -> str:
    found = known_spelling(value, known)
    if found is None:
        raise ValueError(f"unknown {name} {short_repr(value)}; {suggestion(value, known)}")
    return found


def path(name: str, value: object) -> Path:
    """A path, with a leading ~ expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise ValueError(f"{name} must be a path, not {short_repr(value)}")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(
            f"{name} {short_repr(text)} is in the home of a user who is not known"
        ) from None


def _outer_shape(value: Any, most_axes: int) -> tuple[int, ...]:
    """The shape of nested sequences by their first items, which takes no time at any size."""
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if isinstance(value, str) or not isinstance(value, Sequence) or most_axes == 0:
        return ()
    return (len(value), *_outer_shape(value[0], most_axes - 1)) if value else (0,)


def axis_count(value: Any) -> int:
    """How many an array, or nested lists, has: up to 4, and 0 for anything else."""
    try:
        return len(_outer_shape(value, 4))
    except (TypeError, OverflowError):
        return 0


def finite_array(
    name: str, value: Any, ndim: int, maximum: int = _MOST_ENTRIES
) -> NDArray[np.float64]:
    """A read-only copy with `ndim` dimensions. A lone number counts as an array of one."""
    what = ("a list", "a matrix with rows of equal length", "a matrix for each band,")[ndim - 1]
    try:
        shape = _outer_shape(value, ndim + 1)
    except (TypeError, OverflowError):
        raise ValueError(
            f"{name} must be {what} of real numbers, not {short_repr(value)}"
        ) from None
    if len(shape) not in (0, ndim) or 0 in shape:
        raise ValueError(f"{name} must be {what} of real numbers, not of shape {shape}")
    if math.prod(shape) > maximum:
        raise ValueError(f"{name} has {math.prod(shape):,} values; the limit is {maximum:,}")
    try:
        array: NDArray[np.float64] = np.asarray(value).astype(float, casting="same_kind")
        array += 0.0  # -0.0 would hash differently.
        array = array.reshape(shape or (1,) * ndim)
    except (TypeError, ValueError, RuntimeError) as error:
        if hasattr(value, "dtype") and not isinstance(value.dtype, np.dtype):
            raise ValueError(
                f"NumPy cannot read {name}, whose type is {value.dtype} ({error}); convert it "
                "first, as with .detach().double().cpu()"
            ) from None
        raise ValueError(f"{name} must be {what} of real numbers") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite")
    array.flags.writeable = False
    return array


def times(value: Any, name: str = "t") -> NDArray[np.float64]:
    t = finite_array(name, value, 1, MAX_TIMES)
    if t[0] < 0 or (t[1:] < t[:-1]).any():
        raise ValueError(f"{name} must start at 0 or later and never decrease")
    real(name, t[-1], 0)
    return t


def as_list(name: str, value: Any, maximum: int) -> list[Any]:
    """The items of a list or any other iterable, or a lone value as a list of one."""
    if isinstance(value, str) or not np.iterable(value):
        return [value]
    items = list(itertools.islice(value, maximum + 1))
    if len(items) > maximum:
        raise ValueError(f"{name} has more than {maximum:,} values, which is the limit")
    return items


def seeds(value: Any) -> Sequence[int]:
    """Seed numbers, from themselves or from their count."""
    if not np.iterable(value):
        return range(integer("seeds", value, maximum=MAX_SEEDS))
    if isinstance(value, range) and value:
        integer("a seed", value[0], 0)
        integer("a seed", value[-1], 0)
        integer("the number of seeds", len(value), maximum=MAX_SEEDS)
        return value
    found = [integer("a seed", seed, 0) for seed in as_list("seeds", value, _MOST_LISTED_SEEDS)]
    if not found or len(set(found)) < len(found):
        raise ValueError("seeds must hold at least one seed, and none twice")
    return found
