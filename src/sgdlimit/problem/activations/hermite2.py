"""σ(x) = x² − 1."""

from sgdlimit.problem.activations import from_formula

DEFINITION = from_formula("x^2 - 1")
