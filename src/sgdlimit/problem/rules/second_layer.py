"""A trained second layer: a_j += c·gamma_second·E σ(λ_j)/d, where c is the readout's factor."""

from typing import TYPE_CHECKING

from sgdlimit.problem.options import Number
from sgdlimit.problem.parts import Numbers, Rule
from sgdlimit.problem.state import Array
from sgdlimit.problem.update import Update
from sgdlimit.simd.elementwise import Value, fma

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

RATE = Number(
    name="gamma_second",
    meaning="The learning rate of the student's second layer.",
    default=0.0,
)


def train(a: Value, residual: Value, value: Value, numbers: Numbers) -> Value:
    rate = numbers.gamma_second / numbers.divisor / numbers.samples / numbers.d
    return fma(residual * rate, value, a)


def drift(mean_of_residual_times_value: Array, numbers: Numbers) -> Array:
    rate: float = numbers.gamma_second / numbers.divisor
    return rate * mean_of_residual_times_value


def update(model: "Model", form: Update) -> Update:
    return form._replace(second_gamma=model.gamma_second)


PART = Rule(options=[RATE], update=update, second_layer=train, second_layer_drift=drift)
