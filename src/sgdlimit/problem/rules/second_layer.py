"""A trained second layer: a_j += (gamma_second/p) E σ(λ_j)/d."""

from sgdlimit.problem.options import Number
from sgdlimit.problem.parts import Numbers, Rule
from sgdlimit.problem.state import Array
from sgdlimit.simd.elementwise import Value, fma

RATE = Number(
    name="gamma_second",
    meaning="The learning rate of the student's second layer.",
    default=0.0,
)


def train(a: Value, residual: Value, value: Value, numbers: Numbers) -> Value:
    rate = numbers.gamma_second / numbers.p / numbers.d
    return fma(residual * rate, value, a)


def drift(mean_of_residual_times_value: Array, numbers: Numbers) -> Array:
    rate: float = numbers.gamma_second / numbers.p
    return rate * mean_of_residual_times_value


PART = Rule(options=[RATE], second_layer=train, second_layer_drift=drift)
