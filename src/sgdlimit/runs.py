"""Running a batch of a case's seeds, and measuring each run against the ODEs as it goes."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from sgdlimit import cost, effort, starts
from sgdlimit.case import Case, suffix
from sgdlimit.kernels import cuda
from sgdlimit.kernels.overlaps import OverlapChain
from sgdlimit.kernels.weights import WeightSGD
from sgdlimit.model import DIVERGED, Array, Arrays
from sgdlimit.theory.drift import risk

# One call of a kernel is short, so that Ctrl-C and checkpoints get their turn, and its records few.
_CALL_SECONDS = 0.2
_CALL_BYTES = 2**21
_ENGINES: dict[str, type[OverlapChain | WeightSGD]] = {
    "overlaps": OverlapChain,
    "weights": WeightSGD,
}

T = TypeVar("T")


def solve_odes(case: Case, seed: int = 0, threads: int = 1) -> Arrays:
    """The case's ODEs, from the start of this seed, at exactly the recorded times."""
    from sgdlimit.theory.ode import solve  # SciPy takes long to import, and SGD can do without.

    start = case.first_overlaps(seed)
    solved = {
        f"ode{suffix(ode)}": solve(case.model, start, case.time, ode, threads) for ode in case.odes
    }
    for name in case.predictions:
        from sgdlimit.theory.fluctuations import predict

        paths = effort.prediction_paths(case.model, len(case.steps))
        solved[name] = predict(case.model, start, case.time, paths, feedback=name == "prediction")
    return {f"{group}/{name}": x for group, arrays in solved.items() for name, x in arrays.items()}


class Batch:
    """Some seeds of a case, part of the way through their steps.

    `solutions` are the ODEs that they share. Runs from a random start solve their own instead.
    """

    def __init__(self, case: Case, seeds: Sequence[int], kept: bool, solutions: Arrays) -> None:
        self._case, self._solutions = case, solutions
        model, random = case.model, starts.is_random(case.start)
        factors = [starts.factor(case.first_overlaps(s)) for s in (seeds if random else seeds[:1])]
        a = starts.second_layer(case.start, model)
        engine = cuda.engine() if case.device == "cuda" else _ENGINES[case.engine]
        streams = [case.stream(seed) for seed in seeds]
        self._engine: Any = engine(model, case.d, np.array(factors), a, streams)
        self._reduced = (
            getattr(self._engine, "reduces", False) and bool(case.odes) and not (kept or random)
        )
        self._P = starts.teacher_overlaps(case.start, model.k)
        self._steps = np.array(case.steps, dtype=np.int64)
        self.step = self._records = 0
        self.kernel_seconds = 0.0
        shape = len(seeds), len(case.steps)
        names = ["risk"] + [f"distance_{x}{suffix(ode)}" for ode in case.odes for x in "QM"]
        self.results: Arrays = {f"runs/{name}": np.zeros(shape) for name in names}
        if kept:
            self.results["sgd/Q"] = np.zeros((*shape, model.p, model.p))
            self.results["sgd/M"] = np.zeros((*shape, model.p, model.k))
            self.results |= {} if a is None else {"sgd/a": np.zeros((*shape, model.p))}
        if random and case.odes:
            own = [solve_odes(case, seed) for seed in seeds]
            self._solutions = {name: np.array([each[name] for each in own]) for name in own[0]}
            self.results["runs/solver_error"] = self._solutions["ode/solver_error"]
            self.results |= self._solutions if kept else {}
        rows = cost.busy_runs(case, len(seeds))
        self._most_steps = max(1, int(_CALL_SECONDS / (rows * cost.step_seconds(case))))
        self._most_records = max(1, _CALL_BYTES // (8 * rows * model.p * (model.p + model.k)))

    @property
    def finished(self) -> bool:
        return self._records == len(self._steps)

    @property
    def fraction(self) -> float:
        return self.step / max(self._case.steps[-1], 1)

    def advance(self) -> None:
        """Go on for a fraction of a second."""
        ahead = self._steps[self._records : self._records + self._most_records]
        ahead = ahead[ahead <= self.step + self._most_steps]
        if len(ahead) == 0:
            self._timed(self._engine.skip, self._most_steps)
            self.step += self._most_steps
            return
        now, gaps = (
            slice(self._records, self._records + len(ahead)),
            np.diff(ahead, prepend=self.step),
        )
        if self._reduced:
            self._reduce_on_device(gaps, now)
        else:
            self._measure(self._timed(self._engine.advance, gaps), now)
        self.step, self._records = int(ahead[-1]), now.stop
        if np.isnan(self.results["runs/risk"][:, self._records - 1]).all():  # All have diverged.
            for path, values in self.results.items():
                if path.startswith(("sgd/", "runs/risk", "runs/distance")):
                    values[:, self._records :] = np.nan
            self._records = len(self._steps)

    def _timed(self, call: Callable[..., T], *arguments: object) -> T:
        began = time.perf_counter()
        found = call(*arguments)
        self.kernel_seconds += time.perf_counter() - began
        return found

    def _diverged(self, largest: Array) -> Array:
        """Over (run, new record), from each one's largest entry. A diverged run stays so."""
        lost = ~(largest < DIVERGED)
        if self._records:
            lost[:, 0] |= np.isnan(self.results["runs/risk"][:, self._records - 1])
        return np.logical_or.accumulate(lost, axis=1)

    def _measure(self, rows: Array, now: slice) -> None:
        model, results = self._case.model, self.results
        rows[self._diverged(np.abs(rows).max(axis=(2, 3)))] = np.nan
        Q, M, a = np.split(rows, [model.p, model.p + model.k], axis=3)
        state = {"Q": Q, "M": M} | ({"a": a[..., 0]} if a.size else {})
        results["runs/risk"][:, now] = risk(model, self._P, state)
        for name, values in state.items():
            if f"sgd/{name}" in results:
                results[f"sgd/{name}"][:, now] = values
        for name, values in ("Q", Q), ("M", M):
            for end in map(suffix, self._case.odes):
                gap = np.abs(values - self._solutions[f"ode{end}/{name}"][..., now, :, :])
                results[f"runs/distance_{name}{end}"][:, now] = gap.max(axis=(2, 3))

    def _reduce_on_device(self, gaps: Array, now: slice) -> None:
        odes = [
            np.dstack([self._solutions[f"ode{end}/{name}"][now] for name in "QM"]).reshape(
                len(gaps), -1
            )
            for end in map(suffix, self._case.odes)
        ]
        largest, *found = self._timed(self._engine.reduce, gaps, np.array(odes), self._P)
        lost = self._diverged(largest)
        for values, measured in zip(self.results.values(), found, strict=True):
            values[:, now] = np.where(lost, np.nan, measured)

    def checkpoint(self) -> Arrays:
        """All that `restore` needs to go on as if there had been no stop."""
        saved: Arrays = self._engine.save()
        return self.results | saved | {"position": np.array([self.step, self._records])}

    def restore(self, checkpoint: Arrays) -> None:
        self.results = {name: checkpoint[name].copy() for name in self.results}
        self._engine.load(checkpoint)
        self.step, self._records = checkpoint["position"].tolist()


def run(case: Case, seeds: Sequence[int], kept: bool, solutions: Arrays) -> Arrays:
    """The results of these seeds, batch after batch."""
    size, parts = cost.batch_size(case, kept), []
    for first in range(0, len(seeds), size):
        batch = Batch(case, seeds[first : first + size], kept, solutions)
        while not batch.finished:
            batch.advance()
        parts.append(batch.results)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
