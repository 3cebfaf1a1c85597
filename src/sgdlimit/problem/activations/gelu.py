"""σ(x) = x Φ(x), where Φ is the normal distribution function."""

from sgdlimit.problem.activations import from_formula

DEFINITION = from_formula("0.5*x*(1 + erf(x*sqrt(0.5)))")
