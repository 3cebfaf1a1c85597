"""σ(x) = max(x, 0)."""

from sgdlimit.problem.activations import Definition
from sgdlimit.problem.formulas.operations import relu

DEFINITION = Definition(relu)
