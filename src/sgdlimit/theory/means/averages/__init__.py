"""Gaussian averages of activations, each with a bound on its error.

`choice` picks a method for a model. `erf`, `polynomials` and `two_slopes` are exact.
For any other σ, `two_fields` has the averages over two fields, from a `series` or
from `panels`, and ψ_var comes from a `lattice`, or as a last resort from `sampling`.
"""
