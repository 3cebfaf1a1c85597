"""When a run first reaches a given risk."""

import numpy as np

from sgdlimit.model import Array


def first_passage(risk: Array, steps: tuple[int, ...], target: float) -> Array:
    """For each row, the step at which it first falls to `target`, or infinity if it never does.

    Between two records, the logarithm of the risk is taken to be linear.
    """
    below = risk <= target
    after = below.argmax(axis=1)
    before, rows, at = np.maximum(after - 1, 0), np.arange(len(risk)), np.array(steps)
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.log(risk[rows, before] / target) / np.log(risk[rows, before] / risk[rows, after])
    crossing = at[before] + np.where(after > 0, share, 0) * (at[after] - at[before])
    return np.where(below.any(axis=1), crossing, np.inf)
