"""σ(x) = ±1, and 0 at 0. Its slope is 0, so it is of use in a teacher."""

from sgdlimit.problem.activations import Definition
from sgdlimit.problem.formulas.operations import sign

DEFINITION = Definition(sign)
