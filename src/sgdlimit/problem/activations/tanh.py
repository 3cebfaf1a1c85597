"""σ(x) = tanh x."""

from sgdlimit.problem.activations import Definition
from sgdlimit.problem.formulas.operations import tanh

DEFINITION = Definition(tanh)
