"""The drift ψ = (g ψ_GF + g² ψ_var) / max(g, g²): the mean of a step of SGD, over its time δt.

Here g is the effective learning rate, and Ω holds the overlaps w_j·w_b/d of all students and
teachers. A step sets w_j ← (1 − decay_j/d) w_j + (g u_j x√d + Σ_b A_jb w_b)/d, for an input x, an
*update* u_j and a matrix A. So an overlap gains (g/d) (u_j λ_b + (AΩ)_jb/g) from its first unit,
where λ_b is unit b's field, and the like from its second. Those make the learning term ψ_GF. It
also gains (g²/d) u_j u_b from both together, which is the variance term ψ_var. If a sample has
several fresh inputs, each has its own update, and the products with u are summed over them.

An *averager* from `theory/means` gives the means over the input: a matrix H with (HΩ)_jb =
E[u_j λ_b], and V_jl = E[u_j u_l]. `Drift.assemble` turns them into rates. A *band* is a set of the
input's coordinates with one variance s. If it has the share r of the coordinates and its own
overlaps Ω_n, its two terms are (sH + E[A]/g)Ω_n and s·r·V.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from sgdlimit.problem import schedules, starts
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import band_overlaps, soundness
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.drift import errors
from sgdlimit.theory.drift.entries import Entries, variable_units
from sgdlimit.theory.drift.switches import Switches, step_switches
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.closed_averager import ClosedAverager
from sgdlimit.theory.means.step_means import SamplingAverager, best_averager
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.symmetry import Reduction

# The solver's tolerance need only stay below the error of ψ itself, so it depends on ψ's accuracy:
# closed forms; a quadrature with a bound; sampling; or sampling that makes ψ jitter as Ω changes.
TOLERANCES = {"exact": 1e-12, "bounded": 1e-9, "sampled": 1e-7, "rough": 1e-5}


class Terms(NamedTuple):
    """The terms of a step, before the ODE weighs them. They may be means, or be those of single
    samples along a last axis. A student's *row* is its row of Ω in one band."""

    learning: Array  # u_j λ_b + (AΩ)_jb/g, over (band, student, unit).
    variance: Array | float  # s·r·u_j u_l, over (band, pair of students).
    decay: Array | None  # Over the students.
    changes: Mapping[str, Array]  # Each variable's change, times d.


def step_reads_overlaps(graph: Graph) -> bool:
    """Return whether the step reads Q, M, P or norm2, and not only fields and variables."""
    return not graph.step.reads.isdisjoint(["norm2", *(symbol.name for symbol in graph.overlaps)])


class Drift:
    """ψ as a function of a flat state and the time: `drift(state, t)`.

    `entries` says how the state holds the overlaps and the variables, and `start` is its first
    value. It has only the entries that the start's symmetry leaves distinct, or all of them if not
    `symmetric`. Without `keeps_constants`, it leaves out any variable that always has the value
    that the model's equations give it. A drift writes to arrays that its `changed` copies share, so
    all of them must stay in one thread.

    A drift with a `perturbation` above 0 serves to estimate errors. It samples other points, and is
    wrong on purpose by the whole of each error that has a bound. See `errors.py`.
    """

    # `solving/refinement.py` sets these three, where the means are sampled. They are the number of
    # points in each *scramble*, or independent set of points, if it is not the default; a function
    # of the time that gives what to add to ψ for each scramble; and whether ψ becomes rough later.
    point_count: int | None = None
    correction: Callable[[float], Array] | None = None
    turns_rough = False
    # `stability/zeros.py` sets this function of ψ, to keep a symmetry exact.
    symmetrize: Callable[[Array], Array] | None = None

    def __init__(
        self,
        model: Model,
        start: Overlaps,
        weights: TermWeights,
        *,
        threads: int = 1,
        symmetric: bool = True,
        keeps_constants: bool = True,
        perturbation: int = 0,
    ) -> None:
        self._bands = bands(model)
        self.band_traces = self._bands.eigenvalues * self._bands.shares  # s·r, for each band.
        p, graph = model.p, graph_of(model)
        omegas = band_overlaps.band_omegas(start)
        Q, M = omegas[:, :p, :p], omegas[:, :p, p:]
        is_reduced = symmetric and recognition.is_reducible(model)
        variables = starts.initial_variables(start, model)
        if not keeps_constants:
            variables = {
                name: values
                for name, values in variables.items()
                if name in graph.step.changes
                or graph.draws_in([graph.first_values[name]])
                or (values.ravel() != inputs.constants(model)[name][:, 0]).any()
            }
        units = variable_units(model, start, variables)
        self.entries = entries = Entries(model, Q, M, variables, is_reduced, units)
        self.start, self.perturbation = entries.start, perturbation
        self._prepare(model, start, weights, entries.reduction, entries.pairs, threads)
        # The teachers' block stays as it is, and `band_omegas` writes over the rest.
        first = p - len(entries.reduction.students)
        self._omegas = omegas[:, first:, first:].copy()
        self._teacher_blocks = {"P": start.P, "P_band": omegas[:, p:, p:]}

    def _prepare(
        self,
        model: Model,
        start: Overlaps,
        weights: TermWeights,
        reduction: Reduction,
        pairs: Array,
        threads: int,
    ) -> None:
        """Set up all that does not depend on how the state holds the overlaps."""
        soundness.check_start(model, start)
        soundness.check_limit_exists(model, start, None)
        self.model, self.weights, self.reduction = model, weights, reduction
        self._first_overlaps, self._graph = start, graph_of(model)
        self._pairs, self._threads = pairs, threads
        self.reads_time = bool(self._graph.time_inputs)
        self._step_reads_overlaps = step_reads_overlaps(self._graph)
        self._choose_averager()

    def _choose_averager(self) -> None:
        sampling = self.perturbation, self._threads, self.point_count
        self.averager = best_averager(
            self.model, self.weights, self.reduction, self._pairs, *sampling
        )
        self.accuracy = "rough" if self.turns_rough else self.averager.accuracy

    @property
    def is_sampled(self) -> bool:
        """True if the step is neither factored nor closed, so that ψ is a mean over points."""
        return isinstance(self.averager, SamplingAverager)

    @property
    def has_closed_form(self) -> bool:
        """True if ψ is good to rounding. One that has signs is still not "exact", since it is not
        analytic where the overlaps are singular."""
        return self.accuracy == "exact" or isinstance(self.averager, ClosedAverager)

    def changed(self, **attributes: Any) -> Self:
        """Return a copy with new values of some attributes, such as `start` or `perturbation`."""
        other = copy.copy(self)
        vars(other).update(attributes)
        other._choose_averager()
        return other

    def unreduced(self) -> "Drift":
        """Return a new drift of this ODE, with the default points, whose state has every entry."""
        start, weights = self._first_overlaps, self.weights
        return Drift(self.model, start, weights, symmetric=False, perturbation=self.perturbation)

    def with_one_scramble(self) -> Self:
        """Return a quicker and rougher drift if the whole step is sampled, and else this one."""
        return self.changed(perturbation=1) if self.is_sampled else self

    def __call__(self, state: Array, t: float = 0) -> Array:
        psi, bound = self.bounded(state, t)
        if self.perturbation:  # An entry that cannot change, such as a frozen layer, has no error.
            signs = errors.signs(self.perturbation, len(psi))
            psi = psi + bound * np.where(self.entries.is_free, signs, 0)
        return self.symmetrize(psi) if self.symmetrize else psi

    def bounded(self, state: Array, t: float = 0) -> Bounded:
        """Return ψ with no deliberate error, and its quadrature's bound, or 0 if corrected."""
        psi = self._uncorrected(state, t)
        if self.correction is None:
            return psi
        by_scramble = self.correction(t)
        if self.perturbation:  # The perturbations from 1 on take one scramble each.
            return Bounded(psi.value + by_scramble[self.perturbation - 1])
        return Bounded(psi.value + by_scramble.mean(axis=0))

    def _uncorrected(self, state: Array, t: float) -> Bounded:
        omegas = self.band_omegas(state)
        time_values, schedule = self.time_values(t)
        means = self.averager(
            self._field_covariance(omegas), time_values | self.state_values(state)
        )
        rows = omegas[:, : -self.model.k]
        variance, eigenvalues = means.variance.value[None], None
        if self.entries.has_bands:
            variance, eigenvalues = self.band_traces[:, None] * variance, self._bands.eigenvalues
        if self.weights.learning:
            learning = means.row_coefficients(eigenvalues) @ omegas
        else:
            learning = np.zeros_like(rows)
        terms = Terms(learning, variance, means.decay, means.mean_changes)
        psi = self.assemble(terms, rows, schedule)
        return Bounded(psi, errors.entry_bounds(self, means, schedule, omegas))

    def assemble(self, terms: Terms, rows: Array, schedule: float) -> Array:
        """Return the rate of the flat state, from a step's terms, the students' present rows and
        the schedule's factor on the learning rate."""
        entries = self.entries
        weights = self.weights.scheduled(schedule) if self.reads_time else self.weights
        row_rates, pair_rates = weights.learning * terms.learning, weights.variance * terms.variance
        if terms.decay is not None:
            row_rates = row_rates - weights.decay * terms.decay[:, None] * rows
        if self.model.spherical:  # Each student shrinks as fast as it would have grown.
            growth = entries.squared_length_rates(rows, row_rates, pair_rates)
            shrinking = growth / entries.squared_length_rates(rows, rows, 0.0)
            row_rates = row_rates - shrinking[:, None] * rows
        variable_rates = {name: weights.variables * dv for name, dv in terms.changes.items()}
        return entries.pack_rates(row_rates, pair_rates, variable_rates)

    # What the *graph* of the model's equations reads, from the time and from the state.

    def alpha_at(self, t: Any) -> Any:
        """Return α, the number of samples over d, at one time or at an array of times."""
        return t / self.weights.time_of_alpha

    def time_values(self, t: float) -> tuple[Arrays, float]:
        """Return the graph's inputs that depend on the time, and the schedule's factor."""
        if not self.reads_time:
            return {}, 1.0
        values = schedules.inputs_of_ode(self.model, self.alpha_at(t))
        return values, values["schedule"].item()

    def state_values(self, states: Array) -> Arrays:
        """Return what the step reads of the state, each over (entry, state). `states` is one state,
        or several along a second axis. Variables may have only the kept students' entries."""
        if self._step_reads_overlaps:
            return self.whole_state_values(states)
        return self._kept_variables(states)

    def whole_state_values(self, states: Array) -> Arrays:
        """Return what any line reads of the state, with every student's entries. The arrays are as
        in `state_values`, and values of P have one column for all states."""
        blocks = self.entries.unpack(states.T) | self._teacher_blocks
        if self.entries.has_bands:
            blocks |= self.entries.unpack_bands(states.T)
        return inputs.state_values(self._graph, blocks)

    def _kept_variables(self, states: Array) -> Arrays:
        variables = self.entries.kept_variables(states)
        return {name: values.reshape(len(values), -1) for name, values in variables.items()}

    def band_omegas(self, state: Array) -> Array:
        """Return each band's Ω among the kept students and the teachers. A later call writes over
        the result."""
        rows = self.entries.kept_rows(state)
        students = rows.shape[1]
        self._omegas[:, :students] = rows
        self._omegas[:, students:, :students] = rows[:, :, students:].swapaxes(1, 2)
        return self._omegas

    def band_omegas_at_states(self, states: Array) -> Array:
        """Return each band's Ω over (band, unit, unit, state), for states along a second axis."""
        rows, p = self.entries.kept_rows(states), len(self.reduction.students)
        omegas = np.repeat(self._omegas[..., None], states.shape[1], axis=-1)
        omegas[:, :p], omegas[:, p:, :p] = rows, rows[:, :, p:].swapaxes(1, 2)
        return omegas

    def omega(self, state: Array) -> Array:
        """Return the covariance of the kept students' and the teachers' fields. A later call writes
        over the result."""
        return self._field_covariance(self.band_omegas(state))

    def _field_covariance(self, omegas: Array) -> Array:
        if not self.entries.has_bands:
            return np.asarray(omegas[0])
        return band_overlaps.field_covariance(omegas, self._bands)

    # Where ψ is smooth.

    def has_diverged(self, states: Array) -> Array:
        """Return whether each state along the last axis has an entry past its limit, or a NaN."""
        return np.asarray(~(np.abs(states) < self.entries.limits).all(axis=-1))

    def smooth_intervals(self, horizon: float) -> list[schedules.Interval]:
        """Return the intervals, up to the horizon, in which ψ is smooth in the time."""
        return schedules.smooth_intervals(self.model, horizon, self.weights.time_of_alpha)

    @functools.cached_property
    def switches(self) -> Switches | None:
        """The functions of the state at whose zeros ψ may change abruptly. There are none if the
        equations are polynomials in the variables and the overlaps that they read."""
        return Switches(self) if step_switches(self._graph) else None

    def held_switches(self, state: Array, t: float) -> Array:
        """Return a mask of the switches that stay at 0 because ψ points at their zero from both
        sides, or that follow from such a one. Only a `sliding.SlidingDrift` has any."""
        return np.zeros(len(self.switches.is_bend) if self.switches else 0, bool)
