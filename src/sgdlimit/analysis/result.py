"""One case's results, read in pieces, so that a million runs need little memory.

The mean and the spread of values over seeds.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.problem.state import OVERLAPS, Array, Arrays
from sgdlimit.runs import errors, names
from sgdlimit.runs.case import Case


class Moments(NamedTuple):
    mean: Array
    spread: Array  # It is NaN for one seed.


class RunningMoments:
    """Of values that arrive some seeds at a time.

    Sums are of the gaps from the first seed, so that a small spread is not lost to rounding.
    """

    def __init__(self) -> None:
        self._count = 0
        self._origin = self._total = self._squares = np.zeros(())

    def add(self, values: Array) -> None:
        if self._count == 0:
            self._origin = np.where(np.isfinite(values[0]), values[0], 0)
        gaps = values - self._origin
        self._total = self._total + gaps.sum(axis=0)
        self._squares = self._squares + (gaps**2).sum(axis=0)
        self._count += len(values)

    def result(self) -> Moments:
        with np.errstate(invalid="ignore"):  # A run that has diverged is infinite.
            about_mean = np.maximum(self._squares - self._total**2 / self._count, 0)
        freedom = self._count - 1 if self._count > 1 else np.nan
        return Moments(self._origin + self._total / self._count, np.sqrt(about_mean / freedom))


_VALUES_A_PIECE = 2**22


class _OnTheOde:
    def __init__(self, arrays: Any) -> None:
        self._arrays = arrays

    def __getitem__(self, path: str) -> Any:
        found, (group, _, name) = self._arrays[path], path.partition("/")
        if name.startswith(("distance_", "peak_")):
            return np.broadcast_to(np.inf, found.shape)
        if group == "sgd" or path == "runs/risk":
            return np.broadcast_to(np.asarray(self._arrays[f"ode/{name}"][...]), found.shape)
        return found


@dataclass(frozen=True)
class Result:
    """`arrays` gives an array for a path such as "runs/risk": a Zarr group, a tree or a dict.

    No method leaves a diverged run out. It makes an error, and a mean over seeds, infinite.
    """

    case: Case
    arrays: Any
    _errors: dict[tuple[str, str], Array] = field(default_factory=dict, init=False)

    def until(self, horizon: float) -> "Result":
        """The result as if the runs had stopped at the last record up to `horizon`."""
        records = int(np.searchsorted(self.case.time, horizon + self.case.dt / 2, side="right"))
        if records < 2:
            raise ValueError(f"horizon {horizon} ends before the first record of {self.case}")
        return Result(replace(self.case, steps=self.case.steps[:records]), self.arrays)

    def with_runs_on_the_ode(self) -> "Result":
        """As if every run had followed the ODE that they share. They then have no error to fit."""
        return Result(self.case, _OnTheOde(self.arrays))

    @property
    def _records(self) -> slice:
        return slice(len(self.case.steps))

    def _pieces(self, path: str) -> Iterator[Array]:
        """An array over (seed, time), some seeds at a time."""
        array = self.arrays[path]
        seeds, records = array.shape
        rows = max(1, _VALUES_A_PIECE // records)
        for first in range(0, seeds, rows):
            yield np.asarray(array[first : first + rows, self._records])

    def _holds(self, path: str) -> bool:
        try:
            self.arrays[path]
        except KeyError:
            return False
        return True

    @cached_property
    def variables(self) -> list[str]:
        """The variables whose distances from the ODE it holds. Stores before 0.3 hold none."""
        compared = self.case.compared_variables
        return [x for x in compared if self._holds(f"runs/{names.distance(x, self.case.odes[0])}")]

    def error(self, ode: str = "full", blocks: Sequence[str] = OVERLAPS) -> Array:
        """For each seed, the largest distance in these blocks, which are Q, M or variables.

        That is over every step for Q and M of the full ODE, and otherwise over the records.
        """
        for block in blocks:
            if (ode, block) not in self._errors:
                pieces = self._pieces(f"runs/{names.distance(block, ode)}")
                self._errors[ode, block] = np.concatenate([errors.error([x]) for x in pieces])
        largest = [self._errors[ode, block] for block in blocks]
        if ode == "full":
            largest += [self._peaks[block] for block in blocks if block in self._peaks]
        return np.asarray(np.max(largest, axis=0))

    @cached_property
    def _peaks(self) -> Arrays:
        """Each seed's largest, by the block. Not all runs were checked between their records."""
        try:
            each = {block: self._pieces(f"runs/{names.peak(block)}") for block in OVERLAPS}
            return {
                x: np.concatenate([y.max(axis=1) for y in pieces]) for x, pieces in each.items()
            }
        except KeyError:
            return {}

    @cached_property
    def distance_moments(self) -> Moments:
        """The mean and the spread of the overlaps' distance from the ODE, over time."""
        moments = RunningMoments()
        readers = [self._pieces(f"runs/{names.distance(block, 'full')}") for block in OVERLAPS]
        for distances in zip(*readers, strict=True):
            moments.add(np.maximum.reduce(distances))
        return moments.result()

    @cached_property
    def risk_moments(self) -> Moments:
        moments = RunningMoments()
        for piece in self._pieces("runs/risk"):
            moments.add(piece)
        return moments.result()

    def first_runs(self, name: str = "risk") -> Array:
        """A measure over (seed, time). With very many seeds, it has only the first of them."""
        return next(self._pieces(f"runs/{name}"))

    def first_distances(self) -> Array:
        """From the ODE, for those same seeds."""
        each = [self.first_runs(names.distance(block, "full")) for block in OVERLAPS]
        return np.asarray(np.maximum.reduce(each))

    def risk(self) -> Array:
        """Over (seed, time)."""
        return np.concatenate(list(self._pieces("runs/risk")))

    def window(self, first: float, last: float) -> Array:
        """Which records lie between these fractions of the horizon; at least the last before."""
        fraction = np.array(self.case.steps) / self.case.steps[-1]
        inside: Array = (fraction > first) & (fraction <= last)
        inside[np.searchsorted(fraction, last, side="right") - 1] = True
        return inside

    def window_mean(self, first: float = 0.75, last: float = 1, name: str = "risk") -> Array:
        """For each seed, the mean over a `window` of the risk, or of another measure."""
        inside = self.window(first, last)
        means = [piece[:, inside].mean(axis=1) for piece in self._pieces(f"runs/{name}")]
        return np.concatenate(means)

    @cached_property
    def diverged(self) -> int:
        return sum(int(errors.diverged(piece).sum()) for piece in self._pieces("runs/risk"))

    def passage_steps(self) -> Array:
        """For each seed. It is infinite for a run that had not crossed by the last record."""
        steps = np.asarray(self.arrays["runs/passage_step"][...])
        return np.where(steps <= self.case.steps[-1], steps, np.inf)

    def passage_samples(self) -> Array:
        return self.passage_steps() * self.case.model.batch

    def kept(self, name: str, *entry: int) -> Array:
        """Q or M, or one entry of it, over (kept seed, time)."""
        return np.asarray(self.arrays[f"sgd/{name}"][:, self._records, *entry])

    def kept_deviations(self, name: str) -> Array:
        """SGD less its ODE in one block, over (kept seed, time, entry)."""
        index = (slice(None), self._records) if self.case.has_random_start else self._records
        gaps = self.kept(name) - np.asarray(self.arrays[f"ode/{name}"][index])
        return np.asarray(gaps.reshape(*gaps.shape[:2], -1))

    def ode(self, name: str, *entry: int, ode: str = "full") -> Array:
        """Q, M or the risk of an ODE over time. For a random start, the kept seeds' mean."""
        array = self.arrays[f"{names.ode_group(ode)}/{name}"]
        if not self.case.has_random_start:
            return np.asarray(array[self._records, *entry])
        of_each_seed = np.asarray(array[:, self._records, *entry])
        return np.asarray(of_each_seed.mean(axis=0))

    def predicted(self, name: str, group: str = "prediction") -> Array:
        """A variable of the predicted fluctuations: a number, or an array over time."""
        values = np.asarray(self.arrays[f"{group}/{name}"][...])
        return values[self._records] if values.ndim else values

    def predicted_shortfall(self, dt: float, group: str = "prediction") -> float:
        """How far steps of this δt leave the error over √δt below its limit. A prediction for the
        records alone has none."""
        try:
            return float(self.predicted("error_shortfall", group)[-1]) * math.sqrt(dt)
        except KeyError:
            return 0.0

    def predicted_quantile(self, probability: float) -> float:
        """Of the error over √δt, up to the study's own horizon."""
        if len(self.case.steps) < self.arrays["runs/risk"].shape[1]:
            raise ValueError("the error's quantiles were predicted for the whole horizon only")
        levels = self.arrays["prediction/quantile"][...]
        values = self.arrays["prediction/error_quantile"][...]
        return float(np.interp(probability, levels, values)) - self.predicted_shortfall(
            self.case.dt
        )

    @cached_property
    def solver_error(self) -> float:
        group = "runs" if self.case.has_random_start else "ode"
        return float(np.max(np.asarray(self.arrays[f"{group}/solver_error"][...])))

    def stated_error(self, block: str) -> float:
        """The ODE's own error in Q, in M or in a variable. A store before 0.3 has only
        `solver_error`, which covers them all."""
        path = f"{'runs' if self.case.has_random_start else 'ode'}/{names.stated_error(block)}"
        if not self._holds(path):
            return self.solver_error
        return float(np.max(np.asarray(self.arrays[path][...])))

    def solver_error_of(self, ode: str) -> float:
        """For a start that the seeds share."""
        return float(self.arrays[f"{names.ode_group(ode)}/solver_error"][...])

    @cached_property
    def step_error(self) -> float:
        """Of the diffusion's runs."""
        if self.case.backend.is_exact:
            return 0.0
        return errors.mean_step_error(np.asarray(self.arrays["runs/step_error"][...]))

    @cached_property
    def risk_error(self) -> float:
        """The largest bound on a run's risk. Closed forms have none, nor has the first release."""
        try:
            bounds = np.asarray(self.arrays["runs/risk_error"][...])
        except KeyError:
            return 0.0
        return float(np.fmax.reduce(bounds, initial=0.0))
