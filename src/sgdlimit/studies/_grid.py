"""Studies over every combination of listed values."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Self

from pydantic import model_validator

from sgdlimit.runs.case import Case
from sgdlimit.studies._base import Study
from sgdlimit.values.kinds import Counts, NotNegatives, Positives, Rates, RatesOrZero, Widths
from sgdlimit.values.numbers import at, scale_and_power


def rule(value: str) -> str:
    """A power of d, as a label."""
    scale, power = scale_and_power(value)
    return f"{scale:g}·d^{power:g}"


class Grid(Study):
    """Keys of the kinds that run every combination of the listed values."""

    divisible = True

    d: Counts | None = None
    """Input dimensions. Give this or `dt`."""
    dt: Positives | None = None
    """Times δt of one step, from which d is chosen."""
    p: Widths = (4,)
    """Student units: numbers, or powers of d such as `2*d^1/4`, which are rounded."""
    gamma: RatesOrZero | None = None
    """Learning rates γ: numbers, or powers of d such as `8*d^-1/2`. Give this or `gamma_eff`."""
    gamma_eff: Rates | None = None
    """Effective learning rates γ_eff, written likewise."""
    noise: NotNegatives = (0,)
    """Variances Δ of the labels' noise."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for first, second in ("gamma", "gamma_eff"), ("d", "dt"):
            given = [key for key in (first, second) if getattr(self, key) is not None]
            if not given:
                raise ValueError(f"give one of {first} and {second}")
            if len(given) > 1:
                raise ValueError(f"give one of {first} and {second}, not both")
        if self.dt and any(isinstance(value, str) for value in (*self.p, *self._rates)):
            raise ValueError("powers of d need a list of d, not of dt")
        return self

    @property
    def _rates(self) -> tuple[float | str, ...]:
        return self.gamma or self.gamma_eff or ()

    def _axes(self) -> tuple[tuple[Any, ...], ...]:
        return self.p, self._rates, self.noise, self.d or (self.dt or ())[::-1]

    def size(self) -> int:
        return math.prod(map(len, self._axes()))

    def points(self) -> Iterator[dict[str, Any]]:
        """The arguments of `case` at each point of the grid."""
        for width, rate, noise, size in itertools.product(*self._axes()):
            p = max(1, round(at(width, size)))
            gamma = at(rate, size) if self.gamma else self.gamma_for(at(rate, size), p)
            d = size if self.d else self.dimension(self.model(p, gamma, noise).gamma_eff, size)
            written = {"p_rule": width, "gamma_rule" if self.gamma else "gamma_eff_rule": rate}
            labels = {key: rule(value) for key, value in written.items() if isinstance(value, str)}
            yield {"p": p, "gamma": gamma, "noise": noise, "d": d, "labels": labels}

    def make_cases(self) -> Iterator[Case]:
        return (self.case(**point) for point in self.points())
