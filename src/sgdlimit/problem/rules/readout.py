"""How a network's units are put together: f̂ = c Σ_j a_j σ(λ_j), and likewise for the teacher."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from sgdlimit.problem.options import Choice
from sgdlimit.problem.parts import Rule
from sgdlimit.problem.update import Update

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model


def _one(units: int) -> float:
    return 1.0


_DIVISORS: dict[str, Callable[[int], float]] = {"mean": float, "sum": _one, "sqrt": math.sqrt}

READOUT = Choice(
    name="readout",
    meaning="The output of n units is their `mean`, their `sum`, or with `sqrt` their sum over √n.",
    default="mean",
    known=tuple(_DIVISORS),
)


def update(model: "Model", form: Update) -> Update:
    return form._replace(divisor=_DIVISORS[model.readout])


PART = Rule(options=[READOUT], update=update)
