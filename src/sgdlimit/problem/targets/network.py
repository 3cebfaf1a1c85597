"""The teacher network: f = (1/k) Σ_r a*_r σ*(λ*_r), or with another readout's factor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.options import OtherActivation, PerTeacher
from sgdlimit.problem.parts import Numbers, Target, Values
from sgdlimit.problem.state import Array
from sgdlimit.simd.elementwise import Value

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

ACTIVATION = OtherActivation(
    name="teacher_activation",
    meaning="The teacher's σ, if it is not the student's.",
)
SECOND_LAYER = PerTeacher(
    name="teacher_second",
    meaning="The teacher's second layer: k numbers, by default ones.",
    shows_second_layer=True,
)


def activation(model: "Model") -> AnyActivation:
    own: AnyActivation | None = model.teacher_activation
    return own or model.activation


def second_layer(model: "Model") -> Sequence[float]:
    own: Sequence[float] | None = model.teacher_second
    return own or [1.0] * model.k


def label(values: Values, zeta: Value, k: int, table: Array, numbers: Numbers) -> Value:
    total = values[0] * table[0]
    for r in range(1, k):
        total = total + values[r] * table[r]
    return total * numbers.teacher_readout


PART = Target(
    options=[ACTIVATION, SECOND_LAYER],
    label=label,
    activation=activation,
    table=second_layer,
    is_network=True,
)
