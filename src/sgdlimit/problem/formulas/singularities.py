"""Which operations jump, have a kink or a pole, or bend, and where they do so.

An operation jumps, or has a kink or a pole, only where some formula in its operands is 0. That
formula is its *critical argument*: x for step(x), x − y for max(x, y), and y for x/y.
The ODE's solver watches the critical arguments that read the state, and the quadrature watches
those that read the sample, so that neither steps over a narrow feature.
"""

import enum
from typing import NamedTuple

from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.algebra import call
from sgdlimit.problem.formulas.arrays import BERNOULLI as BERNOULLI
from sgdlimit.problem.formulas.tree import Call, Formula

JUMPING_OPERATIONS = ("step", "sign", BERNOULLI)
POLYNOMIAL_OPERATIONS = (
    *("+", "-", "*", "chain", "negative", "hermite"),  # "chain" is a product in which 0·∞ is 0.
    *("sum", "index", "vector", "ones"),
)
# These maxima only rescale a sum of exponentials (see `overflow.py`), so their kinks cancel.
CANCELLING_OPERATIONS = ("larger", "largest")


class Behaviour(enum.Enum):
    """What an operation does as its critical argument passes 0."""

    JUMP = enum.auto()  # Its value jumps at 0.
    KINK = enum.auto()  # Its slope jumps at 0.
    POLE = enum.auto()  # Its value or its slope may grow without bound on the way to 0.
    BEND = enum.auto()  # It is smooth, and bends over a range of about 1 in the argument.


class CriticalArgument(NamedTuple):
    formula: Formula
    behaviour: Behaviour


def critical_arguments(node: Call) -> list[CriticalArgument]:
    """Return the critical arguments of this one operation, without those of its operands.

    Any function that is not listed here is taken to be smooth. That includes an activation σ and
    its derivatives, whose own jumps and kinks the caller must add.
    """
    match node.name, node.operands:
        case name, _ if name in POLYNOMIAL_OPERATIONS + CANCELLING_OPERATIONS:
            return []
        case arrays.BERNOULLI, (probability, uniform_draw):
            return [CriticalArgument(call("-", probability, uniform_draw), Behaviour.JUMP)]
        case name, operands if name in JUMPING_OPERATIONS:
            return [CriticalArgument(operands[0], Behaviour.JUMP)]
        case "abs" | "relu", (argument,):
            return [CriticalArgument(argument, Behaviour.KINK)]
        case "min" | "max", operands:
            return [CriticalArgument(call("-", *operands), Behaviour.KINK)]
        case ("sqrt" | "log", (argument,)) | ("/", (_, argument)):
            return [CriticalArgument(argument, Behaviour.POLE)]
        case "^", (base, power):
            if arrays.is_positive_whole(power):
                return []
            return [CriticalArgument(base, Behaviour.POLE), CriticalArgument(power, Behaviour.BEND)]
    return [CriticalArgument(argument, Behaviour.BEND) for argument in node.operands]
