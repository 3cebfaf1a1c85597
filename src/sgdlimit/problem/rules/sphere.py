"""Spherical SGD: after each step, every student's weights are rescaled to the length √d."""

from typing import TYPE_CHECKING

import numpy as np

from sgdlimit.problem.options import Flag
from sgdlimit.problem.overlaps import Overlaps, has_bands
from sgdlimit.problem.parts import Rule
from sgdlimit.problem.state import Arrays
from sgdlimit.problem.update import Update

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

SPHERICAL = Flag(
    name="spherical",
    meaning="Whether each student's weights are rescaled to the length √d after every step.",
)
_ROUNDING = 1e-5  # As in weights of single precision.


def update(model: "Model", form: Update) -> Update:
    return form._replace(on_sphere=True)


def rates(free: Arrays, state: Arrays) -> Arrays:
    """A student that would grow at the relative rate r takes r/2 of each of its overlaps away."""
    further_axes = (..., *[None] * (free["Q"].ndim - state["Q"].ndim))
    Q, M = state["Q"][further_axes], state["M"][further_axes]
    own = np.arange(Q.shape[1])
    half = (free["Q"][:, own, own].sum(axis=0) / Q[:, own, own].sum(axis=0) / 2)[:, None]
    of_Q = free["Q"] - (half + half.swapaxes(0, 1)) * Q
    if len(Q) == 1:  # This is what is left, but for rounding.
        of_Q[:, own, own] = 0
    return free | {"Q": of_Q, "M": free["M"] - half * M}


def start(overlaps: Overlaps, given: bool) -> Overlaps:
    squares = np.atleast_2d(overlaps.Q.diagonal(axis1=-2, axis2=-1)).sum(axis=0)
    furthest = squares[np.abs(squares - 1).argmax()]
    if (given and abs(furthest - 1) > _ROUNDING) or squares.min() <= 0:
        length = "the bands' Q_jj adding up to" if has_bands(overlaps) else "each Q_jj ="
        raise ValueError(
            f"a spherical model must start on the sphere, with {length} 1, not {furthest:g}"
        )
    Q = overlaps.Q / np.sqrt(np.outer(squares, squares))
    if not has_bands(overlaps):
        np.fill_diagonal(Q, 1)
    return Overlaps(Q, overlaps.M / np.sqrt(squares)[:, None], overlaps.P, overlaps.a)


PART = Rule(options=[SPHERICAL], update=update, rates=rates, start=start)
