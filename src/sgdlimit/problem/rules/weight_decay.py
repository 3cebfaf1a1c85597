"""Weight decay: w ← (1 − weight_decay/d) w, for every trained weight. It does not scale with γ."""

from typing import TYPE_CHECKING

from sgdlimit.problem.options import Number
from sgdlimit.problem.parts import Rule
from sgdlimit.problem.update import Update

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

RATE = Number(
    name="weight_decay",
    meaning="A step takes `weight_decay`/d of every trained weight away.",
    default=0.0,
    shows_second_layer=True,
)


def update(model: "Model", form: Update) -> Update:
    return form._replace(decay=model.weight_decay)


def check(model: "Model", d: int) -> None:
    if model.weight_decay >= d:
        raise ValueError(f"weight_decay must be below d = {d}, or a step erases the weights")


PART = Rule(options=[RATE], update=update, check=check)
