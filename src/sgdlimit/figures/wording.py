"""Lists and values in English, for the paragraph of methods."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sgdlimit.problem.activations.user_code import Activation

_MAX_LISTED = 4  # More numbers than this are given by their range.


def join(words: Iterable[str], last: str = "and") -> str:
    """Return the distinct words as a list in English, such as "a, b and c"."""
    *others, final = dict.fromkeys(words)
    return f"{', '.join(others)} {last} {final}" if others else final


def format_value(value: Any) -> str:
    """Return a number, an array or an activation as a paper would write it."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, Activation):
        return f"a Python function ({value})"
    return "erf(x/√2)" if value == "erf" else str(value)


def format_values(values: Iterable[Any]) -> str:
    """Return the distinct values as a list such as "1, 2 or 4", or many numbers as a range."""
    distinct = list({format_value(value): value for value in values}.values())
    if not all(isinstance(value, int | float) for value in distinct):
        return join(map(format_value, distinct), "or")
    if len(distinct) > _MAX_LISTED:
        return f"{format_value(min(distinct))} to {format_value(max(distinct))}"
    return join(map(format_value, sorted(distinct)), "or")


def in_some_cases(count: int, total: int) -> str:
    """Return the words to add to a statement that holds for `count` of `total` cases or models."""
    return " (in some cases)" if count < total else ""
