"""σ(x) = 1/(1 + e^−x)."""

from sgdlimit.problem.activations import Definition
from sgdlimit.problem.formulas.operations import sigmoid

DEFINITION = Definition(sigmoid)
