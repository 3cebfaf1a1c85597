"""A label that is any formula in the teachers' fields, such as `z1 + z1*z2`."""

from typing import TYPE_CHECKING

from sgdlimit.problem.formulas import labels
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.options import FormulaOfTeachers
from sgdlimit.problem.parts import Target

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

LABEL = FormulaOfTeachers(
    name="target",
    meaning="The noiseless label, in place of the teacher network: a formula in the teachers' "
    "fields `z1`, `z2`, … and the standard normal `zeta`, such as `z1 + z1*z2`.",
    variables=("z1", "z2", labels.NOISE),
)


def formula(model: "Model") -> Formula:
    return LABEL.parsed(model.target)


def check_model(model: "Model") -> None:
    needed = 1 + max(labels.teachers(formula(model)).values(), default=0)
    if needed > model.k:
        raise ValueError(f"the target {model.target} has z{needed}, but k = {model.k}")


PART = Target(options=[LABEL], formula=formula, check_model=check_model)
