"""A factor on the learning rates that changes with time. It is read at each step's start."""

from typing import TYPE_CHECKING

import numpy as np

from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.options import FormulaOf
from sgdlimit.problem.parts import Rule
from sgdlimit.problem.state import Array

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

FACTOR = FormulaOf(
    name="schedule",
    meaning="A factor on the learning rates: a formula in `alpha` or `t`, such as `1/(1 + alpha)`.",
    variables=("alpha", "t"),
)
# One that falls to 0 at the horizon is a little below 0 at the step nearest to that.
_LEAST = -0.01


def factors(model: "Model", alpha: Array, t: Array) -> Array:
    found = arrays.evaluate(FACTOR.parsed(model.schedule), {"alpha": alpha, "t": t})
    found = np.broadcast_to(found, alpha.shape)
    bad = ~(np.isfinite(found) & (found >= _LEAST))
    if bad.any():
        raise ValueError(
            f"the schedule {model.schedule} is {found[bad][0]:.3g} at alpha = {alpha[bad][0]:g}, "
            f"t = {t[bad][0]:g}; it must be finite and not negative, as min(1, 1/alpha) is"
        )
    return found


def check_model(model: "Model") -> None:
    factors(model, np.zeros(1), np.zeros(1))


PART = Rule(options=[FACTOR], schedule=factors, check_model=check_model)
