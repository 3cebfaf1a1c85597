"""Gaussian averages of a label h: its mean square, and its mean times a function of a field."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.activations import NAMES, AnyActivation
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.formulas import arrays, printing
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.language import equations, inputs
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.gram_matrices import triangular_factor
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import series
from sgdlimit.theory.means.averages.choice import correlation
from sgdlimit.theory.means.averages.protocol import Bounded, added
from sgdlimit.theory.means.averages.series import Factor
from sgdlimit.theory.means.tasks import expansion, terms
from sgdlimit.theory.means.tasks.terms import Term


class _Ridge(NamedTuple):
    """A term with one form. It is like a teacher unit, and has the same averages."""

    factor: float
    activation: AnyActivation
    form: Array


def _activation(term: Term) -> str | None:
    """The term's function as one, if it can be."""
    if len(term.forms) != 1:
        return None
    written = printing.as_text(term.function)
    names = {"x": "linear"} | {f"{name}(x)": name for name in NAMES if name != "erf"}
    if arrays.degree(term.function) == np.inf:
        try:
            smooth_pieces(names.get(written, written))
        except ValueError:  # A label may have an infinite slope, as sqrt(abs(z1)) does.
            return None
    return names.get(written, written)


def mean_of(activation: AnyActivation, variances: Array) -> Bounded:
    """E[f(λ)], for each variance."""
    found = series.expand(Factor(activation), variances)
    return Bounded(found.coefficients[:, 0], found.error)


def _dot(rows: Array, vector: Array) -> Array:
    """With no BLAS, so that a row's result does not depend on the other rows."""
    return np.asarray((rows * vector).sum(axis=-1))


class _Product:
    """A product of terms, as a function of standard normals y. Their forms are `loadings` times
    y."""

    def __init__(self, covariance: Array, *factors: Term) -> None:
        self._factors = factors
        self._forms = np.vstack([term.forms for term in factors])
        loadings = triangular_factor(self._forms @ covariance @ self._forms.T)
        used = np.asarray(loadings.any(axis=0))
        used[0] |= not used.any()
        self._loadings = loadings[:, used]
        self.axes = int(used.sum())
        self.degree = sum(arrays.degree(term.function) for term in factors)

    def __call__(self, y: list[Array]) -> Array:
        forms = (sum(c * axis for c, axis in zip(row, y, strict=True)) for row in self._loadings)
        product = np.ones(())
        for term in self._factors:
            own = {terms.name(number): np.asarray(next(forms)) for number in range(len(term.forms))}
            product = product * term.factor * arrays.evaluate(term.function, own)
        return product

    def mean(self) -> Bounded:
        return expansion.mean(self, self.axes, self.degree)

    def mean_square(self) -> Bounded:
        return expansion.mean(lambda y: self(y) ** 2, self.axes, self.degree)

    @functools.cached_property
    def _expansion(self) -> expansion.Expansion:
        return expansion.expand(self, self.axes, self.degree)

    def times(self, activation: AnyActivation, covariances: Array, variances: Array) -> Bounded:
        """E[product · f(λ)] for each of some fields, from its covariances with the teachers and
        ζ."""
        normals = np.linalg.pinv(self._loadings) @ self._forms
        lengths = np.sqrt(np.where(variances > 0, variances, np.inf))
        correlations = _dot(covariances[:, None], normals) / lengths[:, None]
        of_field = series.expand(Factor(activation), variances)
        return expansion.times(self._expansion, of_field, correlations)


class Label:
    """The averages of a network or a formula. `covariance` is that of the teachers' fields and
    ζ."""

    def __init__(self, model: Model, covariance: Array) -> None:
        self._covariance, self._constant = covariance, 0.0
        self._ridges: list[_Ridge] = []
        self._others: list[Term] = []
        graph = equations.graph_of(model)
        formula = recognition.label_formula(graph)
        if network := recognition.network_weights(graph, "y0"):
            (weights,) = graph.evaluate([network.teachers], inputs.constants(model))
            forms = np.eye(model.k, model.k + 1)
            for factor, form in zip(np.broadcast_to(weights[:, 0], model.k), forms, strict=True):
                self._ridges.append(_Ridge(factor, teacher_activation(model), form))
        for term in terms.split(formula, model.k) if formula else []:
            if len(term.forms) == 0:
                self._constant += term.factor * arrays.constant_value(term.function)
            elif activation := _activation(term):
                self._ridges.append(_Ridge(term.factor, activation, term.forms[0]))
            else:
                self._others.append(term)
        self._products = [_Product(covariance, term) for term in self._others]

    def _correlated_pairs(self) -> list[tuple[int, int]]:
        """The pairs of terms, other than ridges, whose forms are correlated."""
        return [
            (i, j)
            for (i, first), (j, second) in itertools.combinations(enumerate(self._others), 2)
            if (first.forms @ self._covariance @ second.forms.T).any()
        ]

    def _pair(self, i: int, j: int) -> _Product:
        return _Product(self._covariance, self._others[i], self._others[j])

    @functools.cached_property
    def is_affordable(self) -> bool:
        every = [*self._products, *(self._pair(*pair) for pair in self._correlated_pairs())]
        return all(expansion.is_affordable(each.axes, each.degree) for each in every)

    @property
    def needs_grid(self) -> bool:
        """Whether some term is averaged on a grid, which could miss a pole or a narrow peak."""
        return any(arrays.degree(term.function) == np.inf for term in self._others)

    def times(self, activation: AnyActivation, covariances: Array, variances: Array) -> Bounded:
        """E[h f(λ)] for each of some fields, from its covariances with the teachers and ζ."""
        parts = [(1.0, each.times(activation, covariances, variances)) for each in self._products]
        for factor, other, form in self._ridges:
            own, with_form = np.array([form @ self._covariance @ form]), _dot(covariances, form)
            found = correlation(
                activation, other, with_form[:, None, None], variances[:, None], own
            )
            error = np.broadcast_to(found.error, found.value.shape)
            parts.append((factor, Bounded(found.value.ravel(), error.ravel())))
        if self._constant:
            parts.append((self._constant, mean_of(activation, variances)))
        return added([(0.0, Bounded(np.zeros(len(variances)))), *parts])

    @functools.cached_property
    def mean_square(self) -> Bounded:
        """With h = c + r + g, for the constant, the ridges and the rest, this is
        E[h·r] + E[r·g] + E[g²] + c·E[c + r + 2g]."""
        c, parts = self._constant, []
        for factor, activation, form in self._ridges:
            field = (form @ self._covariance)[None], np.array([form @ self._covariance @ form])
            parts.append((factor, self.times(activation, *field)))
            parts += [(factor, each.times(activation, *field)) for each in self._products]
            if c:
                parts.append((c * factor, mean_of(activation, field[1])))
        means, correlated = [each.mean() for each in self._products], self._correlated_pairs()
        parts += [(2 * c, mean) for mean in means]
        parts += [(1.0, each.mean_square()) for each in self._products]
        for i, j in itertools.combinations(range(len(means)), 2):
            if (i, j) in correlated:
                parts.append((2.0, self._pair(i, j).mean()))
            else:
                parts.append((2 * float(means[i].value), means[j]))
                parts.append((2 * float(means[j].value), Bounded(np.zeros(()), means[i].error)))
        value, error = added([(c * c, Bounded(np.ones(()))), *parts])
        return Bounded(np.asarray(value.item()), float(np.max(error)))


@functools.lru_cache(maxsize=32)
def _cached_averages(model: Model, P: bytes) -> Label | None:
    covariance = np.eye(model.k + 1)
    covariance[:-1, :-1] = np.frombuffer(P).reshape(model.k, model.k)
    label = Label(model, covariance)
    return label if label.is_affordable else None


def averages(model: Model, P: Array) -> Label | None:
    """None if the label is neither a network nor a formula, or if a term has too many forms."""
    graph = equations.graph_of(model)
    if not (recognition.label_formula(graph) or recognition.network_weights(graph, "y0")):
        return None
    return _cached_averages(model, P.tobytes())
