"""One case's results, as a study reads them. A case is one model, start and dimension.

The arrays are read a few seeds at a time, so that a million runs need little memory. They are in
these groups:

- "runs" has each seed's risk and its distances from the ODEs, at each recorded time or *record*;
- "sgd" has the states of the first few seeds, which are called *kept*;
- "ode" has the true ODE, which is called "full", and "ode_<name>" has any other;
- "prediction" has the predicted fluctuations, in units of √δt, where δt is the time of a step.

A *block* is a named part of the state: the overlaps Q or M, or a variable.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.state import OVERLAPS, Array, Arrays
from sgdlimit.runs import errors, names
from sgdlimit.runs.case import Case

VALUES_PER_CHUNK = 2**22  # The most numbers that are read from one array at once.


class Moments(NamedTuple):
    mean: Array  # Over seeds.
    spread: Array  # Their standard deviation, which is NaN if there is only one.


def _moments(chunks: Iterator[Array]) -> Moments:
    """Return the moments over the first axis of an array that arrives in chunks of rows.

    The sums are of the gaps from the first row, so that a small spread is not lost to rounding.
    """
    count = 0
    origin = total = squares = np.zeros(())
    for chunk in chunks:
        if count == 0:
            origin = np.where(np.isfinite(chunk[0]), chunk[0], 0)
        gaps = chunk - origin
        total = total + gaps.sum(axis=0)
        squares = squares + (gaps**2).sum(axis=0)
        count += len(chunk)
    with np.errstate(invalid="ignore"):  # A run that has diverged is infinite.
        squares_about_mean = np.maximum(squares - total**2 / count, 0)
    degrees_of_freedom = count - 1 if count > 1 else np.nan
    return Moments(origin + total / count, np.sqrt(squares_about_mean / degrees_of_freedom))


class _RunsOnTheOde:
    """A view of a case's arrays in which every run's state and risk are those of the ODE."""

    def __init__(self, arrays: Any) -> None:
        self._arrays = arrays

    def __getitem__(self, path: str) -> Any:
        array = self._arrays[path]
        group, _, name = path.partition("/")
        if name.startswith(("distance_", "peak_")):
            return np.broadcast_to(np.inf, array.shape)
        if group == "sgd" or path == "runs/risk":
            return np.broadcast_to(np.asarray(self._arrays[f"ode/{name}"][...]), array.shape)
        return array


@dataclass(frozen=True)
class Result:
    """A case with its arrays.

    No method leaves a diverged run out. Its error is infinite, and so is any mean that holds it.
    """

    case: Case
    arrays: Any  # A Zarr group, a tree or a dict, which is indexed by paths such as "runs/risk".
    _error_cache: dict[tuple[str, str], Array] = field(default_factory=dict, init=False)
    _stated_errors: dict[str, float] = field(default_factory=dict, init=False)  # By their paths.

    def until(self, horizon: float) -> "Result":
        """Return the result as if the runs had stopped at the last record up to `horizon`."""
        count = int(np.searchsorted(self.case.time, horizon + self.case.dt / 2, side="right"))
        if count < 2:
            raise ValueError(f"horizon {horizon} leaves fewer than two records of {self.case}")
        return Result(replace(self.case, steps=self.case.steps[:count]), self.arrays)

    def redrawn_only_in(self, resamples: range) -> "Result":
        """Return the result with its seeds redrawn in only these of a bootstrap's resamples.

        Nothing else depends on that, so the copy keeps all that has been read or worked out.
        """
        case, result = copy.copy(self.case), copy.copy(self)
        checks.set_frozen(case, **vars(self.case) | {"resampled": resamples})
        checks.set_frozen(result, case=case)
        return result

    def with_runs_on_the_ode(self) -> "Result":
        """Return the result as if every run had followed the shared ODE exactly.

        That shows what a claim on the risk or the states would measure with no noise. Such runs
        have no error to fit, so their distances are infinite, and claims on those get no value.
        """
        return Result(self.case, _RunsOnTheOde(self.arrays))

    @property
    def _records(self) -> slice:
        """The case's records. After `until`, the arrays hold more than these."""
        return slice(len(self.case.steps))

    def _chunks(self, path: str, *entry: int) -> Iterator[Array]:
        """Yield an array, or one entry of it, over (seed, record), some seeds at a time."""
        array = self.arrays[path]
        seed_count, record_count = array.shape[:2]
        rows = max(1, VALUES_PER_CHUNK // record_count)
        for first in range(0, seed_count, rows):
            yield np.asarray(array[first : first + rows, self._records, *entry])

    def _read(self, path: str) -> Array:
        return np.asarray(self.arrays[path][...])

    def _holds(self, path: str) -> bool:
        try:
            self.arrays[path]
        except KeyError:
            return False
        return True

    @cached_property
    def variables(self) -> list[str]:
        """The variables whose distances from the ODE are stored. Stores before 0.3 have none."""
        return [
            name
            for name in self.case.compared_variables
            if self._holds(f"runs/{names.distance(name, self.case.odes[0])}")
        ]

    def error(self, ode: str = "full", blocks: Sequence[str] = OVERLAPS) -> Array:
        """Return each seed's largest distance from an ODE, in any of these blocks.

        That is over every step for Q and M against the full ODE, and otherwise over the records.
        """
        for block in blocks:
            if (ode, block) not in self._error_cache:
                chunks = self._chunks(f"runs/{names.distance(block, ode)}")
                by_chunk = [errors.error([chunk]) for chunk in chunks]
                self._error_cache[ode, block] = np.concatenate(by_chunk)
        largest = [self._error_cache[ode, block] for block in blocks]
        if ode == "full":
            largest += [self._peaks[block] for block in blocks if block in self._peaks]
        return np.asarray(np.max(largest, axis=0))

    @cached_property
    def _peaks(self) -> Arrays:
        """Each seed's largest distance between records, in Q and in M, if the store has those."""
        peaks = {}
        for block in OVERLAPS:
            if self._holds(path := f"runs/{names.peak(block)}"):
                peaks[block] = np.concatenate([chunk.max(axis=1) for chunk in self._chunks(path)])
        return peaks

    def _distance_chunks(self) -> Iterator[Array]:
        """Yield the larger of the distances in Q and in M from the full ODE, in chunks of seeds."""
        readers = [self._chunks(f"runs/{names.distance(block, 'full')}") for block in OVERLAPS]
        return map(np.maximum, *readers)

    @cached_property
    def distance_moments(self) -> Moments:
        """The mean and the spread of the overlaps' distance from the ODE, at each record."""
        return _moments(self._distance_chunks())

    @cached_property
    def risk_moments(self) -> Moments:
        """The mean and the spread of the risk, at each record."""
        return _moments(self._chunks("runs/risk"))

    def first_runs(self, name: str = "risk", *entry: int) -> Array:
        """Return a measure, or one entry of it, over (seed, record), for only as many seeds as fit
        in one chunk."""
        return next(self._chunks(f"runs/{name}", *entry))

    def first_distances(self) -> Array:
        """Return the overlaps' distance from the ODE, for the same seeds as `first_runs`."""
        return next(self._distance_chunks())

    def risk(self) -> Array:
        """Return the risk of every seed, over (seed, record)."""
        return np.concatenate(list(self._chunks("runs/risk")))

    def window(self, first: float, last: float) -> Array:
        """Return whether each record is after the share `first` of the horizon, and up to `last`.

        The latest record up to `last` always counts, so that a window is never empty.
        """
        shares = np.array(self.case.steps) / self.case.steps[-1]
        is_inside: Array = (shares > first) & (shares <= last)
        is_inside[np.searchsorted(shares, last, side="right") - 1] = True
        return is_inside

    def window_mean(self, first: float = 0.75, last: float = 1, name: str = "risk") -> Array:
        """Return each seed's mean of the risk, or of another measure, over a `window` of time."""
        is_inside = self.window(first, last)
        means = [chunk[:, is_inside].mean(axis=1) for chunk in self._chunks(f"runs/{name}")]
        return np.concatenate(means)

    @cached_property
    def diverged(self) -> int:
        """The number of runs that diverged."""
        return sum(int(errors.diverged(chunk).sum()) for chunk in self._chunks("runs/risk"))

    def passage_steps(self) -> Array:
        """Return the step at which each run first crossed the case's level, or else infinity."""
        steps = self._read("runs/passage_step")
        return np.where(steps <= self.case.steps[-1], steps, np.inf)

    def passage_samples(self) -> Array:
        """Return the number of samples that each run had used at its `passage_steps`."""
        return self.passage_steps() * self.case.model.batch

    def kept(self, name: str, *entry: int) -> Array:
        """Return a block of the kept runs, or one entry of it, over (kept seed, record, …)."""
        return np.asarray(self.arrays[f"sgd/{name}"][:, self._records, *entry])

    def kept_deviations(self, name: str) -> Array:
        """Return SGD less its ODE in one block, over (kept seed, record, entry)."""
        index = (slice(None), self._records) if self.case.has_random_start else self._records
        gaps = self.kept(name) - np.asarray(self.arrays[f"ode/{name}"][index])
        return np.asarray(gaps.reshape(*gaps.shape[:2], -1))

    def ode(self, name: str, *entry: int, ode: str = "full") -> Array:
        """Return an ODE's risk or block, or one entry of it, over (record, …).

        With a random start each seed has its own ODE, and this is the mean over the kept seeds.
        """
        array = self.arrays[f"{names.ode_group(ode)}/{name}"]
        if not self.case.has_random_start:
            return np.asarray(array[self._records, *entry])
        by_seed = np.asarray(array[:, self._records, *entry])
        return np.asarray(by_seed.mean(axis=0))

    def predicted(self, name: str, group: str = "prediction") -> Array:
        """Return one array of the predicted fluctuations, over records or for the whole horizon."""
        values = self._read(f"{group}/{name}")
        return values[self._records] if values.ndim else values

    def predicted_shortfall(self, dt: float, group: str = "prediction") -> float:
        """Return how far steps of this δt leave the error over √δt below its limit.

        The limit's path is continuous, and finite steps miss its peaks between them. The shortfall
        is 0 for a stored prediction that was made for the recorded times alone.
        """
        if not self._holds(f"{group}/error_shortfall"):
            return 0.0
        return float(self.predicted("error_shortfall", group)[-1]) * math.sqrt(dt)

    def predicted_quantile(self, probability: float) -> float:
        """Return a quantile of the predicted error over √δt. It cannot be had after `until`."""
        if len(self.case.steps) < self.arrays["runs/risk"].shape[1]:
            raise ValueError("the error's quantiles were predicted for the whole horizon only")
        levels = self._read("prediction/quantile")
        values = self._read("prediction/error_quantile")
        in_the_limit = float(np.interp(probability, levels, values))
        return in_the_limit - self.predicted_shortfall(self.case.dt)

    def _ode_error_path(self, ode: str, name: str) -> str:
        """Return the path of one of an ODE's errors. With a random start, every seed has those of
        its full ODE, and only the kept seeds have those of the others."""
        is_among_runs = self.case.has_random_start and ode == "full"
        return f"{'runs' if is_among_runs else names.ode_group(ode)}/{name}"

    def _largest_error(self, path: str) -> float:
        if path not in self._stated_errors:
            self._stated_errors[path] = float(np.max(self._read(path)))
        return self._stated_errors[path]

    def solver_error_of(self, ode: str) -> float:
        """Return the stated numerical error of an ODE, or the largest of the seeds' own ODEs."""
        return self._largest_error(self._ode_error_path(ode, "solver_error"))

    @cached_property
    def solver_error(self) -> float:
        """The stated numerical error of the full ODE."""
        return self.solver_error_of("full")

    def stated_error(self, block: str, ode: str = "full") -> float:
        """Return an ODE's numerical error in one block.

        That is the solver's if no variable changes, or if the store is from before version 0.3. A
        constant `a` in the state does not count, since the model is the same without it.
        """
        path = self._ode_error_path(ode, names.stated_error(block))
        if self.case.compared_variables and self._holds(path):
            return self._largest_error(path)
        return self.solver_error_of(ode)

    @cached_property
    def step_error(self) -> float:
        """The mean error that the engine "diffusion" estimates for its own steps, or else 0."""
        if self.case.backend.is_exact:
            return 0.0
        return errors.mean_step_error(self._read("runs/step_error"))

    @cached_property
    def risk_error(self) -> float:
        """The largest numerical error of a risk. It is 0 for closed forms, or if none is stored."""
        if not self._holds("runs/risk_error"):
            return 0.0
        return float(np.fmax.reduce(self._read("runs/risk_error"), initial=0.0))
