"""The step at which a run first crosses a level."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array, Arrays
from sgdlimit.theory.means import risk

_ENTRY = re.compile(r"(\w+)\[([0-9]{1,9}(?:,[0-9]{1,9})?)\]")


def _parts(of: str) -> tuple[str, tuple[int, ...]]:
    """A name, and any index."""
    entry = _ENTRY.fullmatch(of)
    return (entry[1], tuple(map(int, entry[2].split(",")))) if entry else (of, ())


def quantity(value: object, model: Model, variables: Arrays) -> str:
    """The one spelling of something that can be watched in runs that hold these variables."""
    typed = "".join(checks.instance("of", value, str, "text, such as 'risk' or 'M[0,0]'").split())
    sizes = {name: graph_of(model).line(name).size for name in measure_names(model)}
    shapes: dict[str, tuple[int, ...]] = {x: (size,) * (size > 1) for x, size in sizes.items()}
    shapes |= {"Q": (model.p, model.p), "M": (model.p, model.k)}
    shapes |= {name: values.shape for name, values in variables.items()}
    name, index = _parts(typed)
    name = checks.choice("quantity", name, [*shapes, "M[0,0]"])
    shape = shapes[name]
    if not index and (name in OVERLAPS or not shape):
        return name
    if len(index) != len(shape) or any(i >= size for i, size in zip(index, shape, strict=True)):
        extent = " × ".join(map(str, shape)) or "one number"
        cause = f"has no {typed}" if index else f"needs an index, as in {name}[0]"
        raise ValueError(f"{name} is {extent}, counted from 0, and {cause}")
    return f"{name}[{','.join(map(str, index))}]"


@dataclass(frozen=True, kw_only=True)
class Passage:
    """`of` is a measure such as the risk, or a variable; an entry such as M[0,0]; or Q or M, for
    the largest size of any of its entries. It has crossed once it is at least `above`, or at most
    `below`."""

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

    def is_of_measure(self, model: Model) -> bool:
        """Whether it watches the risk or the like, which costs far more than an overlap."""
        return _parts(self.of)[0] in measure_names(model)

    def values(self, model: Model, P: Array, state: Arrays, alpha: Array) -> Array:
        """What it watches, over the leading axes of the state's blocks."""
        name, index = _parts(self.of)
        if self.of in OVERLAPS:
            block = state[self.of]  # NumPy is slow to reduce short axes, so this loops over them.
            entries = np.moveaxis(block.reshape(*block.shape[:-2], -1), -1, 0)
            return np.asarray(functools.reduce(np.maximum, map(np.abs, entries)))
        found = state[name] if name in state else risk.measures(model, P, state, alpha)[name].value
        entry: tuple[Any, ...] = ..., *index
        return np.asarray(found[entry])

    def is_crossed(self, values: Any) -> Array:
        return np.asarray(values <= self.below if self.above is None else values >= self.above)
