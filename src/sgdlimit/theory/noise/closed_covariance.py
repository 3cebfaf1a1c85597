"""The covariance Σ of one step of SGD in closed form, where that is no slower than sampling it.

`drift/many_states.py` writes a sample's step as dW = DᵀG + AR, where λ has the fields of the inputs
G. The step changes the state linearly in some random numbers, which are called its *terms* here.
They are the entries of Dᵀλ, of DᵀD, of the decay, of A and of each variable's change. So Σ follows
from the terms' covariance, which the rules of `means/closed_forms` give from the mean of each
product of two terms. For those rules, each term is multiplied out into *summands*.
"""

import functools
import itertools

import numpy as np

from sgdlimit.problem.keys import update_unit
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import bands
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.drift.many_states import rates_from_terms
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.closed_averager import fixed_inputs
from sgdlimit.theory.means.closed_forms.evaluation import ClosedMeans, closed_means
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.closed_forms.factors import covariance_name
from sgdlimit.theory.means.closed_forms.moments import Averaging, Mean
from sgdlimit.theory.means.closed_forms.terms import Polynomial, total

# The most summands in all terms together. The time to derive Σ grows as their square. At this limit
# it is about 0.1 s, which is what sampling Σ for one prediction takes.
_MAX_SUMMANDS = 100


def _term_sizes(graph: Graph, band_count: int) -> list[int]:
    """Return how many entries Dᵀλ has, then DᵀD, and then each of the step's other formulas."""
    p, others = graph.p, graph.step.formulas[1:]
    return [band_count * p * (p + graph.k), p * (p + 1) // 2, *(x.size for x in others)]


def _random_terms(expansion: Expansion, band_count: int) -> list[Polynomial] | None:
    """Return the part of each term that changes from sample to sample. Return None if the rules do
    not reach one, or if they have too many summands."""
    graph = expansion.graph
    p, units, rows = graph.p, graph.p + graph.k, range(graph.step.input_count)
    dw = expansion.entries(graph.step.dw)
    if sum(map(len, dw)) * units * band_count > _MAX_SUMMANDS:
        return None
    each_band = range(band_count) if band_count > 1 else [None]
    terms = [
        total(dw[i * p + j] * expansion.field(i, unit, band) for i in rows)
        for band, j, unit in itertools.product(each_band, range(p), range(units))
    ]
    terms += [
        total(dw[i * p + j] * dw[i * p + l] for i in rows) for j in range(p) for l in range(j + 1)
    ]
    terms += [entry for formula in graph.step.formulas[1:] for entry in expansion.entries(formula)]
    terms = [polynomial.part(lambda summand: summand.is_random) for polynomial in terms]
    is_short = sum(map(len, terms)) <= _MAX_SUMMANDS
    return terms if is_short and all(term.is_reached for term in terms) else None


def _means_and_products(band_count: int, expansion: Expansion) -> list[Mean] | None:
    """Return the mean of each term, and then those of the lower triangle of their products."""
    if (terms := _random_terms(expansion, band_count)) is None:
        return None
    averaging = Averaging(expansion.factors)
    # The squares are tried first, so that most models with no closed form are refused early.
    if any(averaging.mean(term * term).left for term in terms):
        return None
    products = (terms[i] * terms[j] for i in range(len(terms)) for j in range(i + 1))
    return [averaging.mean(integrand) for integrand in itertools.chain(terms, products)]


@functools.lru_cache(maxsize=64)
def _closed_moments(graph: Graph, band_count: int) -> ClosedMeans | None:
    if sum(_term_sizes(graph, band_count)) > _MAX_SUMMANDS:
        return None
    return closed_means(Expansion(graph), functools.partial(_means_and_products, band_count))


def _values_at(drift: Drift, state: Array) -> Arrays:
    """Return all that the closed forms read at a state, except for the time."""
    model = drift.model
    by_band = bands(model).eigenvalues[:, None, None] * drift.band_omegas(state)
    values = {covariance_name(band): x.reshape(-1, 1) for band, x in enumerate(by_band)}
    values[covariance_name()] = by_band.sum(axis=0).reshape(-1, 1)
    return fixed_inputs(model) | values | drift.state_values(state)


def _covariance_of_terms(moments: ClosedMeans, values: Arrays, count: int) -> Bounded:
    """Return the covariance of so many terms at one state, with each entry's error from rounding.
    `moments` has the closed forms that `_means_and_products` lists."""
    results = np.array(moments(values))[..., 0]  # Over (value or error, mean).
    means, mean_errors = results[:, :count]
    matrices = np.empty((2, count, count))
    i, j = np.tril_indices(count)
    matrices[:, i, j] = matrices[:, j, i] = results[:, count:]
    products, errors = matrices
    errors += np.outer(np.abs(means), mean_errors) + np.outer(mean_errors, np.abs(means))
    return Bounded(products - np.outer(means, means), errors)


def closed_covariance(drift: Drift, state: Array, t: float) -> Bounded | None:
    """Return Σ, with each entry's error from rounding, or None if it has no short closed form.

    Σ is the covariance of one step's change of the state, divided by the step's time δt. The drift
    must keep every student.
    """
    model = drift.model
    graph, band_count = graph_of(model), len(bands(model).shares)
    if (moments := _closed_moments(graph, band_count)) is None:
        return None
    known, schedule = drift.time_values(t)
    sizes = _term_sizes(graph, band_count)
    count = sum(sizes)
    covariance, errors = _covariance_of_terms(moments, _values_at(drift, state) | known, count)

    # Column n of `to_rates` has the rates of a step in which term n is 1 and all others are 0.
    with_fields, in_pairs, *others = np.split(np.eye(count), np.cumsum(sizes)[:-1])
    unit = update_unit(model)
    with_fields = with_fields.reshape(band_count, model.p, -1, count) / unit
    to_rates = rates_from_terms(
        drift, state[:, None], schedule, with_fields, in_pairs / unit**2, others
    )
    return Bounded(
        to_rates @ covariance @ to_rates.T / model.batch,
        np.abs(to_rates) @ errors @ np.abs(to_rates).T / model.batch,
    )
