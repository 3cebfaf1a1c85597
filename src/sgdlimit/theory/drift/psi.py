"""The drift ψ = (g ψ_GF + g² ψ_var) / max(g, g²): the mean of a step, over δt.

`means` has the means HΩ and V, and `rates` assembles them. A band with the eigenvalue s and the
share r of the coordinates has its own overlaps Ω_n. In them, those two means are s·HΩ_n and s·r·V.
An input's shift adds its own mean times the teachers' rows of Ω_n.

The state's rate of change, assembled from the terms of a step.

With w_j ← (1 − decay_j/d) w_j + (g/d) u_j x√d, an overlap w_j·w_b/d gains (g/d) u_j λ_b from its
first row, the like from its second, and (g²/d) u_j u_b from both. This is the same whether the
terms are means, for the ODE, or those of single samples, for its noise.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from sgdlimit.problem import schedules, starts
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import band_overlaps, soundness
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.drift.entries import Entries, variable_units
from sgdlimit.theory.drift.switches import Levels, step_levels
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.samples import sample_steps
from sgdlimit.theory.means.step_means import StepMeans, best_averager
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.symmetry import Reduction


class Coordinates(Protocol):
    """How a state holds the students. A student's *row* is linear in its weights: it is a row of Ω
    in each band, or one of a factor of Ω. Rows are over (band, student, column, any samples)."""

    def squared_length_rates(self, rows: Array, of_rows: Array, of_pairs: Array | float) -> Array:
        """The rate of each |w_j|²/d, from the rows' rates and the variance term of pairs of
        students."""

    def pack_rates(self, of_rows: Array, of_pairs: Array | float, of_variables: Arrays) -> Array:
        """The rate of a flat state."""


class Terms(NamedTuple):
    learning: Array  # u_j times the input, in the shape of the rows.
    variance: Array | float  # u_j u_l times the band's trace, over (band, pair, any samples).
    decay: Array | None  # Over (student, any samples).
    changes: Mapping[str, Array]  # Each variable's change, times d.


def assemble_rates(
    terms: Terms, weights: TermWeights, rows: Array, coordinates: Coordinates, is_spherical: bool
) -> Array:
    of_rows, of_pairs = weights.learning * terms.learning, weights.variance * terms.variance
    if terms.decay is not None:
        of_rows = of_rows - weights.decay * terms.decay[:, None] * rows
    if is_spherical:  # Each student shrinks as fast as it would have grown.
        growth = coordinates.squared_length_rates(rows, of_rows, of_pairs)
        of_rows = (
            of_rows - (growth / coordinates.squared_length_rates(rows, rows, 0.0))[:, None] * rows
        )
    of_variables = {name: weights.variables * change for name, change in terms.changes.items()}
    return coordinates.pack_rates(of_rows, of_pairs, of_variables)


# The solver's, by the accuracy of ψ. It need only stay below the error of ψ itself.
TOLERANCES = {"exact": 1e-12, "bounded": 1e-9, "sampled": 1e-7, "rough": 1e-5}
_ROUNDING = 1e-14


class Drift:
    """ψ as a function of a flat state and the time, at first 0.

    The state's `entries` are those that the start leaves distinct, or all if not `symmetric`.
    A `replicate` above 0 serves to estimate ψ's error: it samples other points, and is wrong on
    purpose by the whole of each error that has a bound.
    """

    # A step that is sampled has so many `points` in a set, or else its usual number. Any
    # `correction` gives, for a time, what to add to ψ for each set. See `refinement.py`.
    points: int | None = None
    correction: Callable[[float], Array] | None = None
    turned_rough = False  # Whether ψ becomes rough along the solution, though not at its start.
    ties: Callable[[Array], Array] | None = None  # What keeps ψ symmetric. See `settling.py`.

    def __init__(
        self,
        model: Model,
        start: Overlaps,
        weights: TermWeights,
        *,
        threads: int = 1,
        symmetric: bool = True,
        replicate: int = 0,
    ) -> None:
        self._symmetric, self._bands = symmetric, bands(model)
        self._traces = self._bands.eigenvalues * self._bands.shares
        omegas, p = band_overlaps.band_omegas(start), model.p
        Q, M = omegas[:, :p, :p], omegas[:, :p, p:]
        reduced = symmetric and recognition.is_reducible(model)
        variables = starts.initial_variables(start, model)
        units = variable_units(model, start, variables)
        self.entries = entries = Entries(model, Q, M, variables, reduced, units)
        self.start = entries.start
        self._prepare(model, start, weights, entries.reduction, entries.pairs, threads, replicate)
        # The teachers' block stays as it is, and the others are written over.
        first = p - len(entries.reduction.students)
        self._omegas = omegas[:, first:, first:].copy()

    def _prepare(
        self,
        model: Model,
        start: Overlaps,
        weights: TermWeights,
        reduction: Reduction,
        pairs: Array,
        threads: int,
        replicate: int,
    ) -> None:
        """What does not depend on the form of the state."""
        soundness.check_start(model, start)
        self.model, self.weights, self.replicate = model, weights, replicate
        self._first, self._threads, self._graph = start, threads, graph_of(model)
        self._reduction, self._pairs = reduction, pairs
        self.reads_time = bool(self._graph.time_inputs)
        self._reads_overlaps = bool(self._graph.overlaps) or "norm2" in self._graph.step_reads
        self._choose_means()

    def _choose_means(self) -> None:
        arguments = self._reduction, self._pairs, self.replicate, self._threads, self.points
        self.means = best_averager(self.model, self.weights, *arguments)
        self.accuracy = "rough" if self.turned_rough else self.means.accuracy

    def changed(self, **changes: Any) -> Self:
        """A drift with the same entries, and another `start`, `weights`, `replicate`, `points`,
        `correction` or `ties`."""
        other = copy.copy(self)
        vars(other).pop("_error_signs", None)
        vars(other).update(changes)
        other._choose_means()
        return other

    @functools.cached_property
    def _error_signs(self) -> Array:
        return starts.named_generator(f"replicate/{self.replicate}").choice(
            [-1, 1], len(self.start)
        )

    def __call__(self, state: Array, t: float = 0) -> Array:
        psi, error = self.bounded(state, t)
        if self.replicate:
            psi = psi + error * self._error_signs * self.is_free
        return self.ties(psi) if self.ties else psi

    def bounded(self, state: Array, t: float = 0) -> Bounded:
        found = self._uncorrected(state, t)
        if self.correction is None:
            return found
        each = self.correction(t)
        return Bounded(
            found.value + (each[self.replicate - 1] if self.replicate else each.mean(axis=0))
        )

    @functools.cached_property
    def is_free(self) -> Array:
        """Which entries can change. A frozen layer cannot, nor can a length that is held."""
        free = np.ones(len(self.start), bool)
        free[: self.entries.overlap_count] = self.model.gamma > 0
        for name, places in self.entries.variable_places.items():
            free[self.entries.overlap_count + places] = name in self._graph.changes
        if self.model.spherical and not self.entries.has_bands:
            free[self.entries.lengths()] = False
        return free

    def directions(self) -> Array:
        """Orthonormal columns that span the changes that the state can make."""
        free = np.eye(len(self.start))[:, self.is_free]
        if not (self.model.spherical and self.entries.has_bands and self.model.gamma):
            return free
        held = (free[self.entries.lengths()] / self.entries.band_scales[:, None, None]).sum(axis=0)
        return np.asarray(np.linalg.svd(held)[2][len(held) :].T)

    def alpha_at(self, t: Any) -> Any:
        return t / self.weights.time_of_alpha

    def of_time(self, t: float) -> tuple[Arrays, float]:
        """The inputs that the time gives, and among them the schedule's factor."""
        if not self.reads_time:
            return {}, 1.0
        known = schedules.inputs_of_ode(self.model, self.alpha_at(t))
        return known, known["schedule"].item()

    def inputs_at(self, states: Array) -> Arrays:
        """The inputs that one state gives, or several along a second axis."""
        if self._reads_overlaps:
            blocks = self.entries.unpack(states.T) | self.entries.unpack_bands(states.T)
            return inputs.state_values(self._graph, blocks)
        variables = self.entries.kept_variables(states)
        return {name: values.reshape(len(values), -1) for name, values in variables.items()}

    @functools.cached_property
    def switches(self) -> Levels | None:
        """Where ψ may change abruptly with the state. It is None if the lines are polynomials in
        the variables and the overlaps that they read."""
        return Levels(self) if step_levels(self._graph) else None

    def decided_rows(self, state: Array, t: float) -> Array:
        """Which rows of the levels are held at 0, or follow from one that is. Only a drift that
        slides along a jump has any."""
        return np.zeros(len(self.switches.is_bend) if self.switches else 0, bool)

    def has_diverged(self, states: Array) -> Array:
        """Whether each state along the last axis has an entry past its limit or with no value."""
        return np.asarray(~(np.abs(states) < self.entries.limits).all(axis=-1))

    def line_of(self, entry: int) -> str:
        """The name of the line that changes this entry of the state."""
        owners = self.entries.kept_variables(1.0 * (np.arange(len(self.start)) == entry))
        return next((f"d{x}" for x in self._graph.changes if owners[x].any()), "dw")

    def stretches(self, horizon: float) -> list[schedules.Interval]:
        """The stretches of time in which ψ is smooth."""
        return schedules.smooth_intervals(self.model, horizon, self.weights.time_of_alpha)

    def assemble(self, terms: Terms, rows: Array, schedule: float) -> Array:
        weights = self.weights.scheduled(schedule) if self.reads_time else self.weights
        return assemble_rates(terms, weights, rows, self.entries, self.model.spherical)

    def _total(self, omegas: Array) -> Array:
        return (
            band_overlaps.field_covariance(omegas, self._bands)
            if self.entries.has_bands
            else omegas[0]
        )

    def band_omegas(self, state: Array) -> Array:
        """Each band's own Ω, of the kept students and the teachers. A later call changes it."""
        rows = self.entries.kept_rows(state)
        size = rows.shape[1]
        self._omegas[:, :size] = rows
        self._omegas[:, size:, :size] = rows[:, :, size:].swapaxes(1, 2)
        return self._omegas

    def omega(self, state: Array) -> Array:
        """The fields' covariance, among the same units. A later call changes it."""
        return self._total(self.band_omegas(state))

    def omegas_of_many(self, states: Array) -> Array:
        """Over (band, unit, unit, state), for states along a second axis. Every student must be
        kept."""
        rows, p = self.entries.kept_rows(states), self.model.p
        omegas = np.repeat(self._omegas[..., None], states.shape[1], axis=-1)
        omegas[:, :p], omegas[:, p:, :p] = rows, rows[:, :, p:].swapaxes(1, 2)
        return omegas

    def _uncorrected(self, state: Array, t: float) -> Bounded:
        omegas, (known, schedule) = self.band_omegas(state), self.of_time(t)
        means = self.means(self._total(omegas), omegas, known | self.inputs_at(state))
        rows = omegas[:, : -self.model.k]
        learning = means.learning.value @ omegas if self.weights.learning else np.zeros_like(rows)
        variance = means.variance.value[None]
        if self.entries.has_bands:
            learning = self._bands.eigenvalues[:, None, None] * learning
            variance = self._traces[:, None] * variance
        if means.along_teachers is not None:
            learning = learning + means.along_teachers @ omegas[:, -self.model.k :]
        psi = self.assemble(
            Terms(learning, variance, means.decay, means.mean_changes), rows, schedule
        )
        bound = self._bound(means, schedule, omegas)
        return Bounded(psi, 2 * bound if self.model.spherical else bound)

    def sampled_rates(self, states: Array, parts: Array, normals: Array, t: float) -> Array:
        """The step over δt of single samples, at d = ∞. Every student must be kept.

        `parts` are the bands' parts of the unshifted fields, over (band, unit, sample), and
        `normals` give the draws. `states` has a last axis for the samples, which may have the
        length 1.
        """
        (known, schedule), (j, l) = self.of_time(t), self.entries.pairs.T
        omegas, known = self.omegas_of_many(states), known | self.inputs_at(states)
        u, parts, scale, decay, changes = sample_steps(self.model, omegas, parts, normals, known)
        variance = self._traces[:, None, None] * (scale**2 * u[j] * u[l])
        terms = Terms(u[:, None] * parts[:, None], variance, decay, changes)
        return self.assemble(terms, omegas[:, : self.model.p], schedule)

    def _term_bounds(self, means: StepMeans, schedule: float) -> tuple[Array | float, ...]:
        """Bounds on the errors that the learning term, the variance and the variables' changes
        bring."""
        units = self.entries.variable_units
        of_changes = sum(change.error / units[name] for name, change in means.changes.items())
        return (
            2 * self.weights.learning * abs(schedule) * means.learning.error,
            self.weights.variance * schedule**2 * means.variance.error,
            self.weights.variables * of_changes,
        )

    def _bound(self, means: StepMeans, schedule: float, omegas: Array) -> Array | float:
        """A bound on the error of each entry of ψ."""
        of_learning, of_variance, of_changes = self._term_bounds(means, schedule)
        if not self.entries.has_bands or not (of_learning or of_variance):
            return of_learning + of_variance + of_changes
        variances = self._bands.eigenvalues * omegas.diagonal(axis1=1, axis2=2).max(axis=1).clip(0)
        of_bands = of_learning * np.sqrt(variances / variances.max()) + of_variance * self._traces
        bounds = np.repeat(of_bands * self.entries.band_scales, self.entries.in_a_band)
        return np.asarray(np.pad(bounds, (0, len(self.start) - len(bounds))) + of_changes)

    def decay_rates(self) -> Array:
        """How fast weight decay alone shrinks each entry. It only guides the solver."""
        entries, model = self.entries, self.model
        of_band = np.full(entries.in_a_band, float(model.gamma > 0))
        of_band[: len(entries.pairs)] *= 2
        of_variables = np.full(len(self.start) - entries.overlap_count, model.gamma_second > 0)
        shares = np.concatenate([np.tile(of_band, len(entries.band_scales)), of_variables])
        return np.asarray(self.weights.decay * model.weight_decay * shares)

    def unreduced(self) -> "Drift":
        return Drift(
            self.model, self._first, self.weights, symmetric=False, replicate=self.replicate
        )

    def with_one_set(self) -> Self:
        """A quicker and rougher drift, if the step is sampled at several sets of points."""
        return self if recognition.has_factored_step(self.model) else self.changed(replicate=1)

    def replicates(self) -> list[Self]:
        """The drifts that estimate this one's error at the states that it has seen. An exact drift
        has none, and sampling needs several."""
        return [self.changed(replicate=replicate) for replicate in self.means.perturbations]

    def error(self, state: Array, t: float = 0) -> float:
        """The largest error of an entry of ψ, or of its totals."""
        return float(self.entry_errors(state, t).max())

    def entry_errors(self, state: Array, t: float = 0) -> Array:
        """Return an error for each entry of ψ. The overlaps share one that leaves out the
        variables', which can be far larger if a variable is fast."""
        psi, bound = self.bounded(state, t)
        gaps = [other.bounded(state, t).value - psi for other in self.replicates()]

        def error_of_the_first(count: int) -> float:
            def largest(rates: Array) -> float:
                both = rates[:count], self.entries.totals(rates[:count])
                return float(max(np.abs(each).max() for each in both))

            rounding = _ROUNDING * max(largest(psi), largest(state))
            of_bound = largest(np.broadcast_to(bound, psi.shape))
            return of_bound + rounding + self.means.error_from([largest(gap) for gap in gaps])

        errors = np.full(len(psi), error_of_the_first(len(psi)))
        errors[: self.entries.overlap_count] = error_of_the_first(self.entries.overlap_count)
        return errors
