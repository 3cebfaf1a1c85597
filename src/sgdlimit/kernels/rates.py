"""The numbers that a step of either engine needs."""

import math
from typing import NamedTuple

from sgdlimit.model import Model

# A floor far below rounding. It stops a noiseless run from decaying into subnormal numbers, which
# are a hundred times slower.
LEAST_RESIDUAL = 1e-80


class Rates(NamedTuple):
    first: float  # The first layer's learning rate, over d.
    second: float
    first_kept: float  # The share of the first layer that weight decay leaves.
    second_kept: float
    noise_sd: float


def rates(model: Model, d: int) -> Rates:
    kept, second = 1 - model.weight_decay / d, model.gamma_second / model.p / d
    return Rates(model.gamma_eff / d, second, kept, kept if second else 1.0, math.sqrt(model.noise))
