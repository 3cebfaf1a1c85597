"""The loss ln(1 + e^f̂) − y·f̂, for labels from 0 to 1. Its residual is y − sigmoid(f̂).

A label between the two is the probability of the class 1.
"""

from sgdlimit.problem.parts import Loss, Measure, Numbers
from sgdlimit.simd.elementwise import Value, absolute, exponential, where


def residual(label: Value, output: Value, zeta: Value, numbers: Numbers) -> Value:
    small = exponential(-absolute(output))
    return label - where(output < 0, small, 1.0) / (1 + small)


POPULATION_LOSS = Measure(
    name="population_loss",
    meaning="mean of the logistic loss",
    alone="relu(x) + log(1 + exp(-abs(x)))",
    times_label="-x",
)
ERROR_RATE = Measure(
    name="error_rate",
    meaning="probability that the sign of the output gives the wrong class",
    alone="0.5 + 0.5*sign(x)",
    times_label="-sign(x)",
)

PART = Loss(
    residual=residual,
    prediction="sigmoid(x)",
    measures=(POPULATION_LOSS, ERROR_RATE),
    labels=(0, 1),
)
