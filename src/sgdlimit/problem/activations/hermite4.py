"""σ(x) = x⁴ − 6x² + 3."""

from sgdlimit.problem.activations import from_formula

DEFINITION = from_formula("hermite(4, x)")
