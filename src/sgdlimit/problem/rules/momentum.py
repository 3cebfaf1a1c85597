"""Heavy-ball momentum on the first layer: v ← βv + (the step), and w ← w + v. v starts at 0."""

from typing import TYPE_CHECKING

from sgdlimit.problem.options import Number
from sgdlimit.problem.parts import Rule
from sgdlimit.problem.update import Update

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

BETA = Number(
    name="momentum",
    meaning="The share β of the first layer's velocity that a step keeps.",
    default=0.0,
)


def update(model: "Model", form: Update) -> Update:
    if model.momentum >= 1:
        raise ValueError(f"momentum must be below 1, not {model.momentum:g}")
    return form._replace(memory=model.momentum)


def check_model(model: "Model") -> None:
    if model.gamma == 0:
        raise ValueError("momentum acts on the first layer, which gamma = 0 freezes")


PART = Rule(options=[BETA], update=update, check_model=check_model)
