"""What is recorded of a batch's runs: risks, distances from the ODEs, and kept states."""

from collections.abc import Sequence

import numpy as np

from sgdlimit.engines.protocol import Summary
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.state import COMPACT_PARTS, OVERLAPS, Array, Arrays, Layout, select_times
from sgdlimit.runs import errors, names, observables, solutions, supremum
from sgdlimit.runs.case import Case
from sgdlimit.theory.means import recognition, risk


class Measurements:
    """`shared` are the ODEs that the seeds share. Runs from a random start solve their own."""

    def __init__(
        self, case: Case, seeds: Sequence[int], kept: bool, layout: Layout, shared: Arrays
    ) -> None:
        self._case, self._kept, self._layout = case, kept, layout
        self.teacher_overlaps = case.teacher_overlaps
        self.count = 0  # The records that have been made.

        shape = len(seeds), len(case.steps)
        self._over_time: Arrays = {f"runs/{name}": np.zeros(shape) for name in case.observables}
        for name in measure_names(case.model):
            entries = graph_of(case.model).line(name).size
            self._over_time[f"runs/{name}"] = np.zeros((*shape, entries) if entries > 1 else shape)
        for ode in case.odes:
            for block in *OVERLAPS, *case.compared_variables:
                self._over_time[f"runs/{names.distance(block, ode)}"] = np.zeros(shape)
        self._peaks = [f"runs/{names.peak(block)}" for block in OVERLAPS if case.is_checked]
        self._over_time |= {path: np.zeros(shape) for path in self._peaks}
        if kept:
            for block, size in layout.shapes.items():
                self._over_time[f"sgd/{block}"] = np.zeros((*shape, *size))

        self._risk_errors: Arrays = {}
        if not recognition.has_closed_risk(case.model):
            for name in measure_names(case.model):
                self._risk_errors[f"runs/{name}_error"] = np.zeros(len(seeds))

        self._solutions = shared
        self._of_own_odes: Arrays = {}
        each, pilot = [shared], shared
        if case.has_random_start and case.odes:
            each = [solutions.solve(case, seed) for seed in seeds]
            pilot = each[0] if seeds[0] == 0 or not case.is_checked else solutions.solve(case, 0)
            self._solutions = solutions.stacked(each)
            stated = map(names.stated_error, (*OVERLAPS, *case.compared_variables))
            for name in "solver_error", *stated:
                if f"ode/{name}" in self._solutions:
                    self._of_own_odes[f"runs/{name}"] = self._solutions[f"ode/{name}"]
            if kept:
                self._of_own_odes |= self._solutions
        self.checks = None
        if pilot_path := solutions.path_of(pilot):
            paths = [path for path in map(solutions.path_of, each) if path]
            self.checks = supremum.Checks(case, pilot_path, paths)

    @property
    def results(self) -> Arrays:
        """The results by their paths in a store. Each has the seed as its first axis."""
        return self._over_time | self._risk_errors | self._of_own_odes

    def can_take_over(self, earlier: Arrays) -> bool:
        """Whether earlier results have these measurements, or the states to make them from."""
        needed = self._peaks if "sgd/Q" in earlier else [*self._over_time, *self._risk_errors]
        return earlier.keys() >= set(needed)

    def restore(self, results: Arrays, count: int) -> None:
        for path, values in (self._over_time | self._risk_errors).items():
            values[...] = results[path]
        self.count = count

    def take_over(self, earlier: Arrays, records: Array) -> None:
        """The first records, from these ones of earlier results of the same runs. The peaks after
        the last of them count towards the next record, if there is one."""
        for path in self._peaks:
            since = np.searchsorted(records, np.arange(earlier[path].shape[1]))
            is_needed = since < len(self._case.steps)
            np.maximum.at(self._over_time[path].T, since[is_needed], earlier[path].T[is_needed])
        if "sgd/Q" in earlier:
            blocks = {name: earlier[f"sgd/{name}"][:, records] for name in self._layout.shapes}
            self.add_states(self._layout.pack(blocks))
            return
        for path in self._over_time.keys() - self._peaks:
            self._over_time[path][:, : len(records)] = earlier[path][:, records]
        for path, values in self._risk_errors.items():
            values[...] = earlier[path]
        self.count = len(records)

    def add_peaks(self, peaks: Array) -> None:
        """Over (run, interval before each of the next records, block)."""
        for block, path in enumerate(self._peaks):
            held = self._over_time[path][:, self.count : self.count + peaks.shape[1]]
            np.maximum(held, peaks[:, : held.shape[1], block], out=held)

    def next_odes(self, records: int) -> dict[str, Arrays]:
        """Each ODE's overlaps at the next so many records. They may be compact."""
        now = slice(self.count, self.count + records)
        found = {}
        for ode in self._case.odes:
            group = names.ode_group(ode)
            if self._case.is_compact:
                state = {name: self._solutions[f"{group}/{name}"] for name in (*COMPACT_PARTS, "M")}
                found[ode] = select_times(state, now)
            else:
                found[ode] = {x: self._solutions[f"{group}/{x}"][..., now, :, :] for x in OVERLAPS}
        return found

    def _diverged(self, has_diverged: Array) -> Array:
        """Over (run, new record). A diverged run stays so."""
        lost = has_diverged.copy()
        if self.count:
            lost[:, 0] |= errors.diverged(self._over_time["runs/risk"][:, : self.count])
        return np.logical_or.accumulate(lost, axis=1)

    def _summary(self, flat: Array) -> Summary:
        state = self._layout.unpack(flat)
        distances = {
            ode: errors.distances(state, solution)
            for ode, solution in self.next_odes(flat.shape[1]).items()
        }
        return Summary(self._layout.has_diverged(flat), distances)

    def add_states(self, flat: Array, summary: Summary | None = None) -> None:
        """The next records, from states over (run, record, entry), and any `summary` that the
        engine has made of them."""
        summary = summary or self._summary(flat)
        flat[self._diverged(summary.has_diverged)] = np.nan
        state, now = self._layout.unpack(flat), slice(self.count, self.count + flat.shape[1])
        if self._kept:
            for block, values in state.items():
                self._over_time[f"sgd/{block}"][:, now] = values
        for name, formula in self._case.observables.items():
            values = observables.evaluate(formula, self._case.model, self.teacher_overlaps, state)
            self._over_time[f"runs/{name}"][:, now] = values
        risks = self._add_measures(state, now) if summary.risk is None else summary.risk
        distances = {
            ode: in_overlaps | self._variable_distances(state, ode, now)
            for ode, in_overlaps in summary.distances.items()
        }
        self.add_summary(Summary(summary.has_diverged, distances, risks))

    def _add_measures(self, state: Arrays, records: slice) -> Array:
        """Record each measure of these states, and return the risk."""
        case = self._case
        alpha = case.alpha_at(case.steps[records])
        measured = risk.measures(case.model, case.teachers_for_measures, state, alpha)
        for name, (values, bounds) in measured.items():
            self._over_time[f"runs/{name}"][:, records] = values
            if (largest := self._risk_errors.get(f"runs/{name}_error")) is not None:
                bounds = np.where(np.isnan(values), 0, bounds).reshape(len(largest), -1)
                np.maximum(largest, bounds.max(axis=1), out=largest)
        return measured["risk"].value

    def _variable_distances(self, state: Arrays, ode: str, records: slice) -> Arrays:
        """Each variable's distance from one of the ODEs, over (run, record)."""
        index = (slice(None), records) if self._case.has_random_start else records
        return {
            name: errors.variable_distance(
                state[name], self._solutions[f"{names.ode_group(ode)}/{name}"][index]
            )
            for name in self._case.compared_variables
        }

    def add_summary(self, summary: Summary) -> None:
        """The next records, from what was measured of them."""
        assert summary.risk is not None
        measured = {"runs/risk": summary.risk}
        for ode, blocks in summary.distances.items():
            for block, values in blocks.items():
                measured[f"runs/{names.distance(block, ode)}"] = values
        lost = self._diverged(summary.has_diverged)
        now = slice(self.count, self.count + lost.shape[1])
        for path, values in measured.items():
            # A distance is NaN where the ODE has diverged.
            self._over_time[path][:, now] = np.where(np.isnan(values), np.inf, values)
        if lost.any():  # Unlike NaN, infinity is not left out of a mean.
            for values in self._over_time.values():
                values[:, now][lost] = np.inf
        self.count = now.stop
        if errors.diverged(self._over_time["runs/risk"][:, : self.count]).all():
            self._end_early()

    def _end_early(self) -> None:
        for values in self._over_time.values():
            values[:, self.count :] = np.inf
        self.count = len(self._case.steps)
