"""The noiseless label y0's mean square, and its mean times a function f(λ) of a normal field λ.

`risk` needs no others for a squared error. The label is a network, or a formula in the k teachers'
fields z1, z2, … and the standard normal ζ. It is split into a sum of *terms*, each a function of a
few *forms*, which are linear combinations of those fields and ζ. So step(z1 + 0.3*zeta) has one
form, and sign(z1*z2) has two.

A term with one form is a *ridge*. It is like a teacher unit, and has the same averages. Any other
term is expanded in Hermite polynomials by `label_expansion`.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.formulas import algebra, arrays
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.gram_matrices import triangular_factor
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import correlation, label_expansion, series
from sgdlimit.theory.means.averages.protocol import Bounded, weighted_sum


class Term(NamedTuple):
    """A number times a function of some forms."""

    factor: float
    function: Formula  # Its symbols x, x1, x2, … stand for the forms.
    forms: Array  # A row for each, over the teachers and then ζ.


def _form_name(index: int) -> str:
    return f"x{index}" if index else "x"


def _affine_parts(formula: Formula, k: int) -> tuple[float, Array]:
    """Return an affine formula's constant, and its coefficients over the teachers and then ζ. They
    come from its values at 0 and along each axis."""
    axes = {name: int(name[1:]) - 1 for name in sorted(formula.symbols - {"zeta"})} | {"zeta": k}
    points = np.eye(len(axes) + 1)  # The last point is 0 in every symbol.
    values = arrays.evaluate(formula, dict(zip(axes, points, strict=False)))
    coefficients = np.zeros(k + 1)
    coefficients[list(axes.values())] = values[:-1] - values[-1]
    return float(values[-1]), coefficients


def _in_forms(formula: Formula, k: int, forms: list[Array]) -> Formula:
    """Return the formula with each affine part written in a form, and add new forms to the list.

    A form's first coefficient that is not 0 is 1, so parallel parts share a form.
    """
    if not formula.symbols:
        return formula
    if isinstance(formula, Call) and arrays.degree(formula) > 1:
        return Call(formula.name, tuple(_in_forms(part, k, forms) for part in formula.operands))
    constant, coefficients = _affine_parts(formula, k)
    if not coefficients.any():
        return Constant(constant)
    scale = float(coefficients[coefficients != 0][0])
    form = coefficients / scale
    matches = [np.allclose(form, earlier, rtol=1e-14, atol=0) for earlier in forms]
    index = matches.index(True) if any(matches) else len(forms)
    if index == len(forms):
        forms.append(form)
    linear_part: Formula = Symbol(_form_name(index))
    if scale != 1:
        linear_part = Call("*", (Constant(scale), linear_part))
    return Call("+", (linear_part, Constant(constant))) if constant else linear_part


def split_into_terms(label: Formula, k: int) -> list[Term]:
    """Return the terms whose sum is this formula in z1, z2, … and zeta."""
    terms = []
    for product, factor in algebra.summands(label, label.symbols).items():
        forms: list[Array] = []
        function = _in_forms(algebra.product_of(product), k, forms)
        terms.append(Term(arrays.constant_value(factor), function, np.reshape(forms, (-1, k + 1))))
    return terms


class _Ridge(NamedTuple):
    """The term factor·activation(form)."""

    factor: float
    activation: AnyActivation
    form: Array


def _ridge_activation(term: Term) -> str | None:
    """Return the term's function as an activation, or None if the term is no ridge."""
    if len(term.forms) != 1:
        return None
    activation = recognition.as_activation(term.function)
    if arrays.degree(term.function) == np.inf:
        try:
            smooth_pieces(activation)
        except ValueError:  # A label may have an infinite slope, as sqrt(abs(z1)) does.
            return None
    return activation


def _dot(rows: Array, vector: Array) -> Array:
    """Return each row times the vector. It avoids BLAS, with which a row's rounding would depend on
    the other rows."""
    return np.asarray((rows * vector).sum(axis=-1))


class _TermProduct:
    """One term, or the product of several, as a function of as few standard normals y as it needs.

    `covariance` is that of the teachers' fields and ζ.
    """

    def __init__(self, covariance: Array, *terms: Term) -> None:
        self._terms = terms
        self._forms = np.vstack([term.forms for term in terms])
        loadings = triangular_factor(self._forms @ covariance @ self._forms.T)
        is_used = np.asarray(loadings.any(axis=0))
        if not is_used.any():  # A grid needs one axis, even for a constant.
            is_used[0] = True
        self._loadings = loadings[:, is_used]  # The forms' values are this times y.
        self.axes = int(is_used.sum())
        self.degree = sum(arrays.degree(term.function) for term in terms)

    def __call__(self, y: list[Array]) -> Array:
        forms = (sum(c * axis for c, axis in zip(row, y, strict=True)) for row in self._loadings)
        product = np.ones(())
        for term in self._terms:
            values = {_form_name(i): np.asarray(next(forms)) for i in range(len(term.forms))}
            product = product * term.factor * arrays.evaluate(term.function, values)
        return product

    def mean(self) -> Bounded:
        return label_expansion.mean(self, self.axes, self.degree)

    def mean_square(self) -> Bounded:  # The grid for a degree is exact for twice that degree.
        return label_expansion.mean(lambda y: self(y) ** 2, self.axes, self.degree)

    @functools.cached_property
    def _expansion(self) -> label_expansion.Expansion:
        return label_expansion.expand(self, self.axes, self.degree)

    def times(self, f: AnyActivation, covariances: Array, variances: Array) -> Bounded:
        """Return the mean of this product times f(λ), for fields λ as `Label.times` takes them."""
        normals = np.linalg.pinv(self._loadings) @ self._forms
        lengths = np.sqrt(np.where(variances > 0, variances, np.inf))
        correlations = _dot(covariances[:, None], normals) / lengths[:, None]
        f_series = series.expand(series.FieldFunction(f), variances)
        return label_expansion.mean_product(self._expansion, f_series, correlations)


class Label:
    """The averages of a model's label y0, which must be a network or a formula. P is the covariance
    of the teachers' fields."""

    def __init__(self, model: Model, P: Array) -> None:
        graph, k = graph_of(model), model.k
        self._covariance = np.eye(k + 1)  # Of the teachers' fields and ζ.
        self._covariance[:k, :k] = P
        self._constant = 0.0
        self._ridges: list[_Ridge] = []
        self._others: list[Term] = []
        if weights := recognition.label_weights(graph):
            (values,) = graph.evaluate([weights], inputs.constants(model))
            _, activation = recognition.activations_of(graph)
            factors = np.broadcast_to(values[:, 0], k)
            for factor, form in zip(factors, np.eye(k, k + 1), strict=True):
                self._ridges.append(_Ridge(factor, activation, form))
        elif formula := recognition.label_formula(graph):
            for term in split_into_terms(formula, k):
                if len(term.forms) == 0:
                    self._constant += term.factor * arrays.constant_value(term.function)
                elif name := _ridge_activation(term):
                    self._ridges.append(_Ridge(term.factor, name, term.forms[0]))
                else:
                    self._others.append(term)
        self._products = [_TermProduct(self._covariance, term) for term in self._others]

    def _correlated_pairs(self) -> list[tuple[int, int]]:
        """Return the indices of each two terms, other than ridges, with correlated forms."""
        return [
            (i, j)
            for (i, first), (j, second) in itertools.combinations(enumerate(self._others), 2)
            if (first.forms @ self._covariance @ second.forms.T).any()
        ]

    def _pair(self, i: int, j: int) -> _TermProduct:
        return _TermProduct(self._covariance, self._others[i], self._others[j])

    @property
    def is_affordable(self) -> bool:
        """True if a grid can hold each term, and each product of two correlated terms."""
        products = [*self._products, *(self._pair(*pair) for pair in self._correlated_pairs())]
        return all(label_expansion.is_affordable(x.axes, x.degree) for x in products)

    @property
    def needs_grid(self) -> bool:
        """True if some term has an inexact grid, which could miss a pole or a narrow peak."""
        return any(arrays.degree(term.function) == np.inf for term in self._others)

    def times(self, f: AnyActivation, covariances: Array, variances: Array) -> Bounded:
        """Return E[y0·f(λ)] for each of some fields λ with these `variances`. Each field has a row
        of `covariances`, with the teachers and then with ζ."""
        parts = [(1.0, product.times(f, covariances, variances)) for product in self._products]
        for factor, activation, form in self._ridges:
            form_variance = np.array([form @ self._covariance @ form])
            with_form = _dot(covariances, form)[:, None, None]
            mean = correlation(f, activation, with_form, variances[:, None], form_variance)
            error = np.broadcast_to(mean.error, mean.value.shape)
            parts.append((factor, Bounded(mean.value.ravel(), error.ravel())))
        if self._constant:
            parts.append((self._constant, series.one_field_mean(f, variances)))
        zero = Bounded(np.zeros(len(variances)))  # It gives the shape if the label is 0.
        return weighted_sum([(0.0, zero), *parts])

    @functools.cached_property
    def mean_square(self) -> Bounded:
        """E[y0²]. With y0 = c + r + g, for the constant, the ridges and the other terms, it is
        E[y0·r] + E[r·g] + E[g²] + c·E[c + r + 2g]."""
        c, parts = self._constant, []
        for factor, activation, form in self._ridges:
            variances = np.array([form @ self._covariance @ form])
            field = (form @ self._covariance)[None], variances
            parts.append((factor, self.times(activation, *field)))
            parts += [(factor, product.times(activation, *field)) for product in self._products]
            if c:
                parts.append((c * factor, series.one_field_mean(activation, variances)))
        means = [product.mean() for product in self._products]
        correlated = self._correlated_pairs()
        parts += [(2 * c, mean) for mean in means]
        parts += [(1.0, product.mean_square()) for product in self._products]
        for i, j in itertools.combinations(range(len(means)), 2):
            if (i, j) in correlated:
                parts.append((2.0, self._pair(i, j).mean()))
            else:  # The product of the two means, and then the first one's share of its error.
                parts.append((2 * float(means[i].value), means[j]))
                parts.append((2 * float(means[j].value), Bounded(np.zeros(()), means[i].error)))
        value, error = weighted_sum([(c * c, Bounded(np.ones(()))), *parts])
        return Bounded(np.asarray(value.item()), float(np.max(error)))
