"""Checks of arguments. Each returns the value in canonical form or raises `ValueError`."""

import difflib
import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray


def real(name: str, value: object, least: float, most: float = 1e100) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value != value:
        raise ValueError(f"{name} must be a number, not {value!r}")
    if not least <= value <= most:  # type: ignore[operator]
        raise ValueError(f"{name} must be between {least:g} and {most:g}, not {value}")
    return float(value) + 0.0  # -0.0 would hash differently.


def whole(name: str, value: object, least: int = 1, most: float = 2**53) -> int:
    number = real(name, value, least, most)
    if number != math.floor(number):
        raise ValueError(f"{name} must be a whole number, not {value}")
    return int(number)


def suggestion(word: object, known: Collection[str]) -> str:
    """The nearest known word, or all of them if none is near."""
    near = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(known)}"


def choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"unknown {name} {value!r}; {suggestion(value, known)}")
    return value


def finite_array(name: str, value: Any, ndim: int) -> NDArray[np.float64]:
    """A read-only copy with `ndim` dimensions. A lone number counts as an array of one."""
    what = "a matrix with rows of equal length" if ndim == 2 else "a list"
    try:
        array: NDArray[np.float64] = np.asarray(value).astype(float, casting="same_kind") + 0.0
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be {what} of real numbers") from None
    if array.ndim == 0:
        array = np.full((1,) * ndim, array)
    if array.ndim != ndim or array.size == 0:
        raise ValueError(f"{name} must be {what} of real numbers, not of shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite")
    array.flags.writeable = False
    return array


def times(value: Any) -> NDArray[np.float64]:
    t = finite_array("t", value, 1)
    if t[0] < 0 or (np.diff(t) < 0).any():
        raise ValueError("t must start at 0 or later and never decrease")
    return t


def seeds(value: Any) -> list[int]:
    """Seed numbers, from themselves or from their count."""
    if not np.iterable(value):
        return list(range(whole("seeds", value)))
    found = [whole("a seed", seed, 0) for seed in value]
    if not found or len(set(found)) < len(found):
        raise ValueError("seeds must hold at least one seed, and none twice")
    return found
