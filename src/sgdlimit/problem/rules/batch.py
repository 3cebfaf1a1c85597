"""Mini-batches: a step takes the mean of the gradients of several new samples."""

from typing import TYPE_CHECKING

from sgdlimit.problem.options import Count
from sgdlimit.problem.parts import Rule
from sgdlimit.problem.update import Update

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

SIZE = Count(
    name="batch",
    meaning="The new samples in a step, whose gradients are averaged.",
    default=1,
    most=10**8,  # A step cannot be interrupted, and this many take about a minute.
)


def update(model: "Model", form: Update) -> Update:
    return form._replace(samples=model.batch)


PART = Rule(options=[SIZE], update=update)
