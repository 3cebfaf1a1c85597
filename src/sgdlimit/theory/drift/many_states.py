"""The rates of many states at once: the drift ψ, and the steps of single samples, whose mean it is.

States and rates are over (entry, state), and no state's rates depend on another's. Jacobians and
the diffusion need ψ at many states. The noise of SGD is found from the single samples.

A *band* is a set of the input's coordinates that share one variance, and a unit's field is the sum
of the bands' parts. Ω holds the overlaps of the p students and then the k teachers.

One sample has L independent inputs G, and its step is dW = DᵀG + AR, where R stacks all units. Take
a band with the variance s, the share r of the coordinates, the overlaps Ω and the parts λ of the
fields. The sample adds 1/d times this to Ω, if D and A are padded with zeros for the teachers:

    Dᵀλ + λᵀD + AΩ + ΩAᵀ + s·r·DᵀD

Each of these terms is random, and nothing else is at that order. The last stands for DᵀGGᵀD/d, in
which the inputs' lengths and cross products stray from s·r·I by only about 1/√d.
"""

import functools
from collections.abc import Sequence

import numpy as np

from sgdlimit.kernels.lanes import aligned_zeros, to_lanes
from sgdlimit.problem.keys import update_unit
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import bands, mean_eigenvalue
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.drift.psi import Drift, Terms, step_reads_overlaps
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import erf
from sgdlimit.theory.means.closed_averager import ClosedAverager
from sgdlimit.theory.means.factored_averager import FactoredAverager


def _fits_lanes(drift: Drift) -> bool:
    """Return whether the closed forms for erf can take one state in each lane of a SIMD vector.
    The state must then be every entry of one matrix of overlaps, and the step's coefficients must
    not read it."""
    entries, model, p = drift.entries, drift.model, drift.model.p
    keeps_all = len(entries.pairs) == p * (p + 1) // 2 and len(entries.representatives) == p
    is_one_matrix = keeps_all and not (entries.variables or entries.has_bands)
    is_erf = recognition.has_factored_erf_step(model)
    return is_one_matrix and is_erf and not step_reads_overlaps(graph_of(model))


def takes_all_at_once(drift: Drift) -> bool:
    """Return whether `rates` computes its states together, and not one by one. It never does so for
    a subclass of `Drift`, such as one that slides along a jump, which has a ψ of its own."""
    is_closed = isinstance(drift.averager, ClosedAverager)
    return type(drift) is Drift and (is_closed or _fits_lanes(drift))


def field_covariances(drift: Drift, omegas: Array) -> Array:
    """Return the fields' covariance over (unit, unit, state), from each band's Ω."""
    return np.asarray((bands(drift.model).eigenvalues[:, None, None, None] * omegas).sum(axis=0))


def _states_last(in_lanes: Array, count: int) -> Array:
    """Turn an array over (group, ..., lane) into one over (..., state), for `count` states."""
    moved = in_lanes.transpose(*range(1, in_lanes.ndim - 1), 0, -1)
    return moved.reshape(*in_lanes.shape[1:-1], -1)[..., :count]


def rates(drift: Drift, states: Array, t: float) -> Array:
    """Return ψ at each state, without the error that a drift may add to test its accuracy."""
    if not takes_all_at_once(drift):
        return np.transpose([drift.bounded(state, t).value for state in states.T])
    averager, omegas = drift.averager, drift.band_omegas_at_states(states)
    known, schedule = drift.time_values(t)
    if isinstance(averager, ClosedAverager):
        terms = _closed_terms(drift, averager, omegas, known | drift.state_values(states))
    else:
        assert isinstance(averager, FactoredAverager)
        terms = _erf_terms(drift, averager, omegas, known)
    return drift.assemble(terms, omegas[:, : -drift.model.k], schedule)


def _closed_terms(drift: Drift, averager: ClosedAverager, omegas: Array, known: Arrays) -> Terms:
    means = averager.at_states(field_covariances(drift, omegas), known)
    eigenvalues = bands(drift.model).eigenvalues[:, None, None, None]
    learning = eigenvalues * _products(means.learning.value, omegas)
    for name, part in means.along_rows.items():
        learning += _along_rows(drift, name, part, omegas)
    variance = drift.band_traces[:, None, None] * means.variance.value
    return Terms(learning, variance, means.decay, means.mean_changes)


def _erf_terms(drift: Drift, averager: FactoredAverager, omegas: Array, known: Arrays) -> Terms:
    p, (_, units, _, count) = drift.model.p, omegas.shape
    in_lanes = to_lanes(omegas.reshape(-1, count).T)
    # u_j is a residual times σ′(h_j), and times any factor of student j's own.
    residual, factors = averager.residual_and_factors(known)
    groups, pairs = len(in_lanes), len(drift.entries.pairs)
    outputs = aligned_zeros(groups, p, units), aligned_zeros(groups, pairs)
    scratch = aligned_zeros(3, units)
    erf.terms_at_states(in_lanes, *residual, scratch, *outputs)
    learning, variance = (_states_last(output, count)[None] for output in outputs)
    if factors is not None:
        learning = factors[:, None, None] * learning
        variance = factors[drift.entries.pairs].prod(axis=1)[:, None] * variance
    for name, part in averager.along_rows(known).items():
        learning = learning + _along_rows(drift, name, part[:, None], omegas)
    decay = averager.decay(known)
    return Terms(learning, variance, None if decay is None else decay[:, None], {})


def _products(left: Array, right: Array) -> Array:
    """Return the matrix product of `left`, over (student, inner, sample), with each band of
    `right`, over (band, inner, unit, sample). Unlike einsum, it rounds alike for any number of
    samples."""
    terms = (left[:, i, None] * right[:, None, i] for i in range(left.shape[1]))
    return functools.reduce(np.add, terms)


def _along_rows(drift: Drift, name: str, entries: Array, omegas: Array) -> Array:
    """Return the students' rows of AΩ for the part of A that has this name in `Step.along_rows`.
    Its `entries` are over (entry, sample), and `omegas` is over (band, unit, unit, sample)."""
    p = len(drift.reduction.students)
    if name == "along_self":
        return np.asarray(entries[:, None] * omegas[:, :p])
    size = graph_of(drift.model).step.along_rows[name].size
    A = np.broadcast_to(entries, (size, entries.shape[1])).reshape(p, size // p, -1)
    return _products(A, omegas[:, :p] if name == "along_students" else omegas[:, p:])


def sampled_rates(drift: Drift, states: Array, parts: Array, normals: Array, t: float) -> Array:
    """Return the step that each sample would make, over its time δt, in the dimension d = ∞.

    `parts` has each band's part of the fields, over (band, unit, input, sample), and `normals` are
    the standard normals that make `inputs.step_draws`. `states` has one state for each sample, or
    one for all. The drift must keep every student.
    """
    model, p, sample_count = drift.model, drift.model.p, parts.shape[-1]
    graph, (known, schedule) = graph_of(model), drift.time_values(t)
    step, parts = graph.step, parts.swapaxes(1, 2)
    students, teachers = np.split(parts.sum(axis=0), [p], axis=1)
    sample = (
        inputs.ArrayInputs(graph, inputs.constants(model) | known | drift.state_values(states))
        .with_draws_from_normals(inputs.step_draws(graph), normals)
        .with_fields(step.inputs, *(x.reshape(-1, sample_count) for x in (students, teachers)))
        .with_mean_eigenvalue(np.full((1, 1), mean_eigenvalue(model)))
    )
    dw, *others = sample.evaluate(step.formulas)
    D = np.broadcast_to(dw / update_unit(model), (step.dw.size, sample_count))
    D = D.reshape(step.input_count, p, sample_count)
    j, l = drift.entries.pairs.T
    with_fields = _products(D.swapaxes(0, 1), parts)
    in_pairs = functools.reduce(np.add, (row[j] * row[l] for row in D))
    return rates_from_terms(drift, states, schedule, with_fields, in_pairs, others)


def rates_from_terms(
    drift: Drift,
    states: Array,
    schedule: float,
    with_fields: Array,
    in_pairs: Array,
    others: Sequence[Array],
) -> Array:
    """Return the rates of some steps from their random terms, in which those rates are linear.

    `with_fields` is Dᵀλ over (band, student, unit, step), and `in_pairs` is DᵀD over (pair, step).
    In both, D is divided by the model's `update_unit`. `others` has the values of `Step.formulas`
    after the first, each over (entry, step).
    """
    graph, unit = graph_of(drift.model), update_unit(drift.model)
    step, omegas = graph.step, drift.band_omegas_at_states(states)
    values = dict(zip(step.formulas[1:], others, strict=True))
    learning = with_fields
    for name, part in step.along_rows.items():
        learning = learning + _along_rows(drift, name, values[part] / unit, omegas)
    variance = drift.band_traces[:, None, None] * in_pairs
    changes = {name: values[change] for name, change in step.changes.items()}
    terms = Terms(learning, variance, values[step.decay] if step.decay else None, changes)
    return drift.assemble(terms, omegas[:, : graph.p], schedule)
