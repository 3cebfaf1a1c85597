"""The algorithm's own step, run in NumPy on many inputs at once."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem import algorithm, numbers
from sgdlimit.problem.activations._arrays import values_and_slopes
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.problem.step import Units, compose


class SampledSteps(NamedTuple):
    """Over (student, input)."""

    pushes: Array  # With no learning rate.
    layer_gains: Array | None  # Times d, if the second layer is trained.


def sample_steps(model: Model, fields: Array, zeta: Array, a: Array | None) -> SampledSteps:
    """`fields` are over (unit, input), students first, and `zeta` over the inputs."""
    p, k, of = model.p, model.k, algorithm.of(model)
    step = compose(of, a is not None, in_kernels=False)
    constants = numbers.for_theory(model)
    values, slopes = values_and_slopes(of.student, fields[:p])
    teacher_values, _ = values_and_slopes(of.teacher, fields[p:])
    units = Units(teacher_values, values, slopes, layer=a, pushes=np.empty_like(values))
    residual = step.find_pushes(units, zeta, 1.0, p, k, algorithm.target_table(model), constants)
    if not of.trains_second_layer:
        return SampledSteps(units.pushes, None)
    gains = np.zeros_like(values)
    step.add_gains(gains, units, residual, p, constants)
    return SampledSteps(units.pushes, gains)
