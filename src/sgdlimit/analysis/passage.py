"""When runs first reach a level."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array


def first_passage(risk: Array, steps: ArrayLike, target: float) -> Array:
    """For each row, the step at which it first falls to `target`, or infinity if it never does.

    Between two records, the logarithm of the risk is taken to be linear.
    """
    below = risk <= target
    after = below.argmax(axis=1)
    before = np.maximum(after - 1, 0)
    runs = np.arange(len(risk))
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.log(risk[runs, before] / target) / np.log(risk[runs, before] / risk[runs, after])
    share[after == 0] = 0
    at = np.array(steps)
    crossing = at[before] + share * (at[after] - at[before])
    return np.where(below.any(axis=1), crossing, np.inf)


def never_crossed(
    results: Sequence[Result], passages: Callable[[Result], Array] = Result.passage_steps
) -> str:
    """A claim's note on the runs that never made their passage."""
    counts = (
        f"{np.isinf(passages(result)).sum()} of {result.case.seeds} at d = {result.case.d:.7g}"
        for result in results
    )
    return f"Runs that never got there: {', '.join(counts)}."
