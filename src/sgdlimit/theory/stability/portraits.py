"""The distinct fixed points of one model, as far as a search from many guesses finds them.

A symmetry of a model swaps its units, flips their signs or rotates them. None of those changes the
risk, the eigenvalues of Ω or the sizes of the variables' entries. So those are a point's
*signature*, and two points with one signature and the same eigenvalues count as one. So do two with
one risk on a continuum of points.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.jacobian import Measure
from sgdlimit.theory.means import risk
from sgdlimit.theory.progress import Report, ignore_progress
from sgdlimit.theory.stability import fixed_points, zeros
from sgdlimit.theory.stability.fixed_points import FixedPoint

# Signatures may differ by the first share, and by their errors up to the second.
_SAME, _NOT_THE_SAME = 1e-6, 1e-2
_SAME_RATES = 0.02  # Eigenvalues may differ by this share of the largest.
_NEUTRAL = 1e-6  # An eigenvalue below this share of the largest is along a continuum.
_VAGUE = 0.1  # A point with a larger error is not known to exist.
_PATIENCE = 3  # The search goes on to so many times the guesses that its last new point took.
_MOST_GROWTH = 10  # Of the number of guesses.
_FOLLOWED = 4  # The ODE is followed from the first so many guesses, to find what attracts it.


class _Known(NamedTuple):
    point: FixedPoint
    signature: Array
    is_neutral: bool  # Whether it has a mode that neither grows nor dies away.


class Portrait:
    """The `points` that are known so far. `start` gives P, and is where runs begin."""

    def __init__(self, model: Model, start: Overlaps, ode: str) -> None:
        self.drift = fixed_points.steady_drift(model, start, ode, symmetric=False)
        self.start = start
        self.risk = Measure(self.drift, risk.teacher_overlaps(model, start), "risk")
        self._known: list[_Known] = []

    @property
    def points(self) -> list[FixedPoint]:
        return [each.point for each in self._known]

    def risk_of(self, index: int) -> float:
        return float(self._known[index].signature[0])

    def signature(self, state: Array) -> Array:
        """Return the numbers that no symmetry changes. Each variable is in its own unit."""
        entries, eigenvalues = self.drift.entries, np.linalg.eigvalsh(self.drift.omega(state))
        variables = entries.kept_variables(state / entries.units).values()
        return np.concatenate(
            [[self.risk(state, 0)], eigenvalues, *(np.sort(abs(x)) for x in variables)]
        )

    def index(self, zero: zeros.Zero, on_continuum: int | None = None) -> int | None:
        """Return the index of the known point that this is, if any. If it is `on_continuum` with so
        many unstable modes, it is any such point of the same risk."""
        signature = self.signature(zero.state)
        for index, known in enumerate(self._known):
            gaps, size = np.abs(signature - known.signature), zeros.size_of(known.point.state)
            tolerance = min(
                _SAME * size + 4 * (known.point.error + zero.error), _NOT_THE_SAME * size
            )
            shares_a_continuum = known.is_neutral and known.point.unstable == on_continuum
            if shares_a_continuum and gaps[0] <= tolerance:
                return index
            if gaps.max() <= tolerance and self._is_as_stable(zero, known.point, tolerance):
                return index
        return None

    def _is_as_stable(self, zero: zeros.Zero, known: FixedPoint, tolerance: float) -> bool:
        """Say whether a point with a known one's signature has its eigenvalues too. If their
        variables differ, that tells a symmetry from a chance, as with the zeros of 1 − b²."""
        first = self.drift.entries.overlap_count
        if np.abs(zero.state - known.state)[first:].max(initial=0) <= tolerance:
            return True
        point = fixed_points.described(self.drift, zero)
        own, other = point.eigenvalues.real, known.eigenvalues.real
        allowed = _SAME_RATES * np.abs(other).max(initial=0)
        allowed += 4 * (point.eigenvalue_error + known.eigenvalue_error)
        return own.shape == other.shape and bool((np.abs(own - other) <= allowed).all())

    def add(self, zero: zeros.Zero | None) -> int | None:
        """Add the point if it is new, and return its index."""
        if zero is None:
            return None
        if (index := self.index(zero)) is not None:
            return index
        point = fixed_points.described(self.drift, zero)
        if point.error > _VAGUE:
            return None
        rates = np.abs(point.eigenvalues)
        is_neutral = bool(rates.min() <= _NEUTRAL * rates.max() + point.eigenvalue_error)
        refined = zeros.Zero(point.state, point.error)
        if (index := self.index(refined, point.unstable if is_neutral else None)) is not None:
            return index
        self._known.append(_Known(point, self.signature(point.state), is_neutral))
        return len(self._known) - 1

    def add_reached(self) -> int | None:
        """The point at which the ODE from the start comes to rest."""
        return self.add(zeros.resting_point(self.drift, self.drift.start))

    def _state_of(self, rows: Array, generator: np.random.RandomState) -> Array:
        """Each row is a student, in the teachers and then in directions of the students' own."""
        model, k, omegas = (
            self.drift.model,
            self.drift.model.k,
            band_overlaps.band_omegas(self.start),
        )
        teachers, shares = omegas[:, model.p :, model.p :], bands(model).shares[:, None, None]
        Q = rows[:, :k] @ teachers @ rows[:, :k].T + shares * (rows[:, k:] @ rows[:, k:].T)
        M = rows[:, :k] @ teachers
        if model.spherical:
            lengths = np.sqrt(Q.sum(axis=0).diagonal())
            Q, M = Q / np.outer(lengths, lengths), M / lengths[:, None]
        state = self.drift.entries.from_blocks(Q, M, starts.initial_variables(self.start, model))
        variables = state[self.drift.entries.overlap_count :]
        variables += generator.randint(2) * generator.standard_normal(len(variables))
        return np.where(self.drift.is_free, state, self.drift.start)

    def search(self, guesses: int, report: Report = ignore_progress) -> bool:
        """Add the points that at least so many guesses lead to. It returns whether new ones had
        stopped coming."""
        model, generator = self.drift.model, starts.named_generator("fixed points")
        quick = self.drift.with_one_set()
        needed, count = guesses, len(self._known)
        for number, rows in enumerate(_guesses(model.p, model.k, generator), 1):
            state = self._state_of(rows, generator)
            if number <= _FOLLOWED:
                self.add(zeros.resting_point(self.drift, state))
            zero = zeros.find_zero(quick, state)
            if zero and quick.replicate and self.index(zero) is None:
                zero = zeros.find_zero(self.drift, zero.state)
            self.add(zero)
            if len(self._known) > count:
                needed, count = max(needed, _PATIENCE * number), len(self._known)
            report(number / min(needed, _MOST_GROWTH * guesses))
            if number >= min(needed, _MOST_GROWTH * guesses):
                break
        return number >= needed


def _structured(p: int, k: int, generator: np.random.RandomState) -> Array:
    """Each student is along one teacher, between several or orthogonal to all, or it is like an
    earlier student. Newton's method keeps that symmetry, so it finds the saddles that have it."""
    rows, length = np.zeros((p, k + p)), generator.uniform(0.4, 1.3)
    own = generator.choice([0.05, 0.5, 1])
    for j in range(p):
        rows[j, k + j] = own
        if j and generator.rand() < 0.4:
            copied = k if generator.rand() < 0.5 else k + p
            rows[j, :copied] = rows[generator.randint(j), :copied]
        elif count := generator.choice([0, 1, 1, 1, k, generator.randint(k) + 1]):
            signs = generator.choice([1, 1, 1, 1, -1], count)
            rows[j, generator.permutation(k)[:count]] = length * signs / np.sqrt(count)
    return rows


def _guesses(p: int, k: int, generator: np.random.RandomState) -> Iterator[Array]:
    """Each has a row for each student."""
    own = 0.05 * np.eye(p)
    yield np.hstack([np.eye(k)[np.arange(p) % k], own])
    yield np.hstack([np.full((p, k), (k * (2 * k - 1)) ** -0.5), np.tile(own[0], (p, 1))])
    for number in itertools.count():
        generic = generator.standard_normal((p, k + p)) / np.sqrt(k + p)
        rows = _structured(p, k, generator) if number % 3 else generic
        yield rows if number % 4 else rows * generator.uniform(0.5, 2.5, (p, 1))
