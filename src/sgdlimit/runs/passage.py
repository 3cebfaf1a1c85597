"""The step at which a run first crosses a level."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.equations import measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array, Arrays
from sgdlimit.theory import risk

_ENTRY = re.compile(r"([QM])\[([0-9]{1,9}),([0-9]{1,9})\]")


def quantity(value: object, model: Model) -> str:
    """The one spelling of something that can be watched in this model's runs."""
    typed = "".join(checks.instance("of", value, str, "text, such as 'risk' or 'M[0,0]'").split())
    if not (entry := _ENTRY.fullmatch(typed.upper())):
        return checks.choice("quantity", typed, [*measure_names(model), *OVERLAPS, "M[0,0]"])
    block, row, column = entry[1], int(entry[2]), int(entry[3])
    columns = model.p if block == "Q" else model.k
    if row >= model.p or column >= columns:
        raise ValueError(f"{block} is {model.p} × {columns}, counted from 0, and has no {typed}")
    return f"{block}[{row},{column}]"


@dataclass(frozen=True, kw_only=True)
class Passage:
    """`of` is a measure such as the risk; an entry such as M[0,0]; or Q or M, for the largest size
    of any of its entries. It has crossed once it is at least `above`, or at most `below`."""

    of: str
    above: float | None = None
    below: float | None = None
    stop: bool = True  # Whether a run stays as it is from then on.

    def __post_init__(self) -> None:
        if (self.above is None) == (self.below is None):
            raise ValueError("give the level as one of above and below")
        side = "below" if self.above is None else "above"
        checks.set_frozen(self, **{side: checks.real(side, getattr(self, side), -1e100)})

    def __str__(self) -> str:
        if self.above is None:
            return f"{self.of} ≤ {self.below:g}"
        return f"{self.of} ≥ {self.above:g}"

    @property
    def is_of_measure(self) -> bool:
        """Whether it watches the risk or the like, which costs far more than an overlap."""
        return self.of not in OVERLAPS and not _ENTRY.fullmatch(self.of)

    def values(self, model: Model, P: Array, state: Arrays) -> Array:
        """What it watches, over the leading axes of the state's blocks."""
        if entry := _ENTRY.fullmatch(self.of):
            return state[entry[1]][..., int(entry[2]), int(entry[3])]
        if self.of in OVERLAPS:
            block = state[self.of]  # NumPy is slow to reduce short axes, so this loops over them.
            entries = np.moveaxis(block.reshape(*block.shape[:-2], -1), -1, 0)
            return np.asarray(functools.reduce(np.maximum, map(np.abs, entries)))
        return risk.measures(model, P, state)[self.of].value

    def is_crossed(self, model: Model, P: Array, state: Arrays) -> Array:
        """Whether each state is past the level, over the leading axes of its blocks."""
        values: Any = self.values(model, P, state)
        return np.asarray(values <= self.below if self.above is None else values >= self.above)
