"""A formula in the teachers' fields z1, z2, … and the noise zeta, as the `label` of a target."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.tree import Formula, variables
from sgdlimit.problem.state import Array
from sgdlimit.simd.elementwise import Value

NOISE = "zeta"


def teachers(formula: Formula) -> dict[str, int]:
    """For each field in the formula, its teacher's number from 0."""
    return {name: int(name[1:]) - 1 for name in sorted(variables(formula) - {NOISE})}


def on_arrays(formula: Formula) -> Callable[..., Value]:
    def label(values: Array, zeta: Array, *_: object) -> Array:
        fields = {name: values[number] for name, number in teachers(formula).items()}
        return np.broadcast_to(arrays.evaluate(formula, fields | {NOISE: zeta}), zeta.shape)

    return label


def in_kernels(formula: Formula) -> Callable[..., Value]:
    from sgdlimit.problem.formulas.lanes import Compiled, compiled
    from sgdlimit.simd.compiler import inline
    from sgdlimit.simd.lanes import like, splat

    def variable(name: str) -> Compiled:
        number = teachers(formula).get(name)

        def noise(sample: Any) -> tuple[Value, Value]:
            _, zeta = sample
            return splat(zeta), splat(0)

        def field(sample: Any) -> tuple[Value, Value]:
            values, _ = sample
            return splat(values[number]), splat(0)

        return inline(noise if name == NOISE else field)

    function = compiled(formula, variable)

    def label(values: Any, zeta: Value, k: int, table: Array, numbers: Any) -> Value:
        value, _ = function((values, zeta))
        return like(value, zeta)

    return label
