"""The label is `product` times the product of the teachers' fields."""

from sgdlimit.problem.options import Number
from sgdlimit.problem.parts import Numbers, Target, Values
from sgdlimit.problem.state import Array
from sgdlimit.simd.elementwise import Value

SCALE = Number(name="product", meaning="Makes the label this times the teachers' fields.")


def label(values: Values, zeta: Value, k: int, table: Array, numbers: Numbers) -> Value:
    total = values[0] * numbers.product
    for r in range(1, k):
        total = total * values[r]
    return total


PART = Target(options=[SCALE], label=label)
