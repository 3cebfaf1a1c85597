"""One case's results, read in blocks, so that a million runs need little memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sgdlimit import starts
from sgdlimit.case import Case, suffix
from sgdlimit.data import provenance
from sgdlimit.model import Array

_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Result:
    """`arrays` gives an array for a path such as "runs/risk": a Zarr group, a tree or a dict.

    No method leaves a diverged run out. It makes an error infinite, and a mean over seeds NaN.
    """

    case: Case
    arrays: Any
    _errors: dict[tuple[str, str], Array] = field(default_factory=dict, init=False)

    @classmethod
    def stored(cls, node: Any) -> "Result":
        return cls(provenance.read(node.attrs)[0], node)

    def until(self, horizon: float) -> "Result":
        """The result as if the runs had stopped at the last record up to `horizon`."""
        records = int(np.searchsorted(self.case.time, horizon + self.case.dt / 2, side="right"))
        if records < 2:
            raise ValueError(f"horizon {horizon} ends before the first record of {self.case}")
        return Result(replace(self.case, steps=self.case.steps[:records]), self.arrays)

    def _blocks(self, path: str) -> Iterator[Array]:
        array, records = self.arrays[path], len(self.case.steps)
        rows = max(1, _BLOCK_VALUES // array.shape[1])
        for first in range(0, array.shape[0], rows):
            yield np.asarray(array[first : first + rows, :records])

    def _distances(self, ode: str, block: str) -> Iterator[Array]:
        paths = [f"runs/distance_{name}{suffix(ode)}" for name in block]
        for parts in zip(*map(self._blocks, paths), strict=True):
            yield np.maximum.reduce(parts)

    def error(self, ode: str = "full", block: str = "QM") -> Array:
        """For each seed, the largest distance from the ODE in Q, M or both, at any record."""
        if (ode, block) not in self._errors:
            found = np.concatenate([part.max(axis=1) for part in self._distances(ode, block)])
            self._errors[ode, block] = np.where(np.isnan(found), np.inf, found)
        return self._errors[ode, block]

    def _moments(self, blocks: Iterator[Array]) -> tuple[Array, Array]:
        origin = total = squares = None
        for block in blocks:
            origin = block[0] if origin is None else origin
            total = (block - origin).sum(axis=0) + (0 if total is None else total)
            squares = ((block - origin) ** 2).sum(axis=0) + (0 if squares is None else squares)
        assert total is not None
        n = self.case.seeds
        spread = np.sqrt(np.maximum(squares - total**2 / n, 0) / (n - 1 or np.nan))
        return origin + total / n, spread

    @cached_property
    def distance_moments(self) -> tuple[Array, Array]:
        """The mean and standard deviation over seeds of the distance from the ODE, over time."""
        return self._moments(self._distances("full", "QM"))

    @cached_property
    def risk_moments(self) -> tuple[Array, Array]:
        return self._moments(self._blocks("runs/risk"))

    def risk(self) -> Array:
        """Over (seed, time)."""
        return np.concatenate(list(self._blocks("runs/risk")))

    def window(self, first: float, last: float) -> Array:
        """Which records lie between these fractions of the horizon; at least the last before."""
        fraction = np.array(self.case.steps) / self.case.steps[-1]
        inside: Array = (fraction > first) & (fraction <= last)
        inside[np.searchsorted(fraction, last, side="right") - 1] = True
        return inside

    def mean_risk(self, first: float = 0.75, last: float = 1) -> Array:
        """For each seed, the mean risk over a `window`."""
        inside = self.window(first, last)
        return np.concatenate([part[:, inside].mean(axis=1) for part in self._blocks("runs/risk")])

    @cached_property
    def diverged(self) -> int:
        return sum(int(np.isnan(part[:, -1]).sum()) for part in self._blocks("runs/risk"))

    def kept(self, name: str, *entry: int) -> Array:
        """Q or M, or one entry of it, over (kept seed, time)."""
        return np.asarray(self.arrays[f"sgd/{name}"][:, : len(self.case.steps), *entry])

    def ode(self, name: str, *entry: int, ode: str = "full") -> Array:
        """Q, M or the risk of an ODE over time. For a random start, the kept seeds' mean."""
        records = slice(len(self.case.steps))
        if not starts.is_random(self.case.start):
            return np.asarray(self.arrays[f"ode{suffix(ode)}/{name}"][records, *entry])
        mean: Array = np.mean(
            np.asarray(self.arrays[f"ode{suffix(ode)}/{name}"][:, records, *entry]), 0
        )
        return mean

    def predicted(self, name: str, group: str = "prediction") -> Array:
        """A variable of the predicted fluctuations: a number, or an array over time."""
        values = np.asarray(self.arrays[f"{group}/{name}"][...])
        return values[: len(self.case.steps)] if values.ndim else values

    def predicted_quantile(self, probability: float) -> float:
        """Of the error over √δt, up to the study's own horizon."""
        if len(self.case.steps) < self.arrays["runs/risk"].shape[1]:
            raise ValueError("the error's quantiles were predicted for the whole horizon only")
        levels, values = (self.arrays[f"prediction/{x}quantile"][...] for x in ("", "error_"))
        return float(np.interp(probability, levels, values))

    @cached_property
    def solver_error(self) -> float:
        group = "runs" if starts.is_random(self.case.start) else "ode"
        return float(np.max(np.asarray(self.arrays[f"{group}/solver_error"][...])))

    def row(self) -> dict[str, Any]:
        """The case's line in cases.csv."""
        case = self.case
        row = {"case": case.name} | provenance.parameters(case)
        row |= {"horizon": case.time[-1], "steps": case.steps[-1], "seeds": case.seeds}
        for name, block in ("error", "QM"), ("error_Q", "Q"), ("error_M", "M"):
            row |= _mean_and_error(
                name, self.error(block=block) if case.odes else np.full(1, np.nan)
            )
        row |= _mean_and_error("late_risk", self.mean_risk()) | {"diverged": self.diverged}
        if case.odes:
            row["late_risk_ode"] = self.ode("risk")[self.window(0.75, 1)].mean()
            row["error_max_of_mean"] = np.nan_to_num(self.distance_moments[0], nan=np.inf).max()
            row["error_over_sqrt_dt"] = row["error_mean"] / np.sqrt(case.dt)
            row["solver_error"] = self.solver_error
        return row


def _mean_and_error(name: str, values: Array) -> dict[str, float]:
    spread = values.std(ddof=1) if len(values) > 1 else np.nan
    return {f"{name}_mean": values.mean(), f"{name}_se": spread / np.sqrt(len(values))}
