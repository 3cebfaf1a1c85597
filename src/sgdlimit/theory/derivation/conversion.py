"""A graph's formulas as SymPy expressions, in symbols that are named as results name their entries.

A symbol of the state is `Q[0, 1]`, `a[0]` or `v`. Those of a sample appear only inside a mean that
is left. They are the fields `h[j]` and `z[r]` of the fresh input, or `h[i, j]` and `z[i, r]` if
there are several; a band's parts of those, such as `h_band[n, j]`; the label's noise `zeta`; and
the lines' own draws, which are the standard normals `xi[n]` and the uniform numbers `u[n]`.

A name is only ever given to `sympy.Symbol`, and is never parsed, so a user's `E` or `lambda` is a
symbol like any other.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import sympy

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import structural
from sgdlimit.problem.formulas.entrywise import BERNOULLI, CATEGORICAL
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, nodes, substitute
from sgdlimit.problem.keys.tables import Schedule
from sgdlimit.problem.language.equations import graph_of, tables_of
from sgdlimit.problem.language.graph import MEAN_EIGENVALUE
from sgdlimit.problem.model import Model, bands
from sgdlimit.theory.derivation.numbers import exact
from sgdlimit.theory.derivation.rates import Key, band_count, band_overlaps_name, own_shapes
from sgdlimit.theory.derivation.special import absolute, bell, normal_erf, sign, step
from sgdlimit.theory.means.closed_forms.expansion import normal_of_entry
from sgdlimit.theory.means.closed_forms.factors import (
    Factors,
    Normal,
    covariance_name,
    symbol_and_place,
)
from sgdlimit.theory.means.closed_forms.terms import Polynomial


def _softplus(x: sympy.Expr) -> sympy.Expr:
    return sympy.log(1 + sympy.exp(x))


def _extremum(function: Any, *operands: sympy.Expr) -> sympy.Expr:
    """Return a Max or a Min. SymPy is slow to find that it cannot compare two expressions."""
    is_plain = len(set(operands)) == 1 or all(operand.is_number for operand in operands)
    return function(*operands, evaluate=is_plain)


def _smaller(*operands: sympy.Expr) -> sympy.Expr:
    """Return a Min. One such as min(1, 1/alpha) becomes 1/max(1, alpha), which is finite at 0."""
    bound, other = sorted(operands, key=lambda x: not x.is_number)
    numerator, denominator = other.as_numer_denom()
    if bound.is_number and numerator.is_number and bound.is_positive and numerator.is_positive:
        in_time = {x: sympy.Dummy(positive=True) for x in other.free_symbols if x.name == "alpha"}
        if in_time and denominator.xreplace(in_time).is_positive:
            return numerator / _extremum(sympy.Max, numerator / bound, denominator)
    return _extremum(sympy.Min, *operands)


def _product(x: sympy.Expr, y: sympy.Expr) -> sympy.Expr:
    """Return x·y, or 0 if either is 0, even if the other has no value."""
    return sympy.S.Zero if 0 in (x, y) else x * y


def _product_in_time(x: sympy.Expr, y: sympy.Expr) -> sympy.Expr:
    """Return x·y, as a `Piecewise` if x is a step or 1 minus a step. A schedule such as where(alpha
    > 1, 1/alpha, 1) then has a value at alpha = 0."""
    for mask, chosen, otherwise in (x, y, 0), (1 - x, 0, y):
        if isinstance(mask, sympy.Heaviside):
            return sympy.Piecewise((chosen, mask.args[0] > 0), (otherwise, True))
    return _product(x, y)


OPERATIONS: dict[str, Callable[..., sympy.Expr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    "negative": operator.neg,
    "chain": _product,
    "exp": sympy.exp,
    "log": sympy.log,
    "sqrt": sympy.sqrt,
    "abs": sympy.Abs,
    "sign": sympy.sign,
    "step": step,
    "relu": functools.partial(_extremum, sympy.Max, sympy.S.Zero),
    "softplus": _softplus,
    "log_softplus": lambda x: sympy.log(_softplus(x)),
    "tanh": sympy.tanh,
    "sech2": lambda x: sympy.cosh(x) ** -2,
    "erf": sympy.erf,
    "normal_erf": normal_erf,
    "bell": bell,
    "sigmoid": lambda x: 1 / (1 + sympy.exp(-x)),
    "sin": sympy.sin,
    "cos": sympy.cos,
    "arctan": sympy.atan,
    "arcsin": sympy.asin,
    "arccos": sympy.acos,
    "min": _smaller,
    "max": functools.partial(_extremum, sympy.Max),
    "larger": functools.partial(_extremum, sympy.Max),
    "hermite": sympy.hermite_prob,
    "stop_gradient": lambda x: x,
    BERNOULLI: lambda chance, uniform: 1 - step(uniform - chance),
    CATEGORICAL: lambda low, high, uniform: step(uniform - low) - step(uniform - high),
}


def _derivative_at(function: Any, order: int, x: sympy.Expr) -> sympy.Expr:
    """Return an undefined function's derivative of this order, at x."""
    if not order:
        return function(x)
    if x.is_Symbol:
        return sympy.Derivative(function(x), (x, order))
    point = sympy.Symbol("_x", real=True)  # No name of a user's begins with an underscore.
    return sympy.Subs(sympy.Derivative(function(point), (point, order)), point, x)


class Converter:
    """A function from one entry of a model's formulas to SymPy.

    The schedule, t, the tables, xx, `band_eigenvalue`, `band_share` and the activations are written
    out, except for those that are `named`, which stay as symbols or functions of those names.

    `meanings` has the array and the entry that each symbol made so far stands for. `normals` and
    `uniforms` have the symbols of the sample's normal and uniform numbers.
    """

    def __init__(self, model: Model, factors: Factors, named: Collection[str] = ()) -> None:
        self._model, self._graph, self._factors = model, graph_of(model), factors
        self._named = named
        self.meanings: dict[sympy.Symbol, Key] = {}
        self.normals: dict[sympy.Symbol, Normal] = {}
        self.uniforms: set[sympy.Symbol] = set()
        self._values: dict[Formula, sympy.Expr] = {}
        self._shapes = own_shapes(model)
        self._band_matrices = {
            name(n): (n, name is covariance_name)
            for n in range(band_count(model))
            for name in (covariance_name, band_overlaps_name)
        }
        self._chances: list[tuple[str, sympy.Expr]] = []
        self._chances += [
            (function, self(chance))
            for _, function, values in self._graph.chances
            if values.symbols <= self._graph.parameters.keys()
            for chance in structural.entries(values)
        ]

    def __call__(self, formula: Formula) -> sympy.Expr:
        for node in nodes([formula], self._values):
            if isinstance(node, Constant):
                self._values[node] = exact(float(node.value))
            elif node.size > 1:  # It is a symbol under an index.
                continue
            elif leaf := symbol_and_place(node):
                self._values[node] = self._entry(*leaf)
            else:
                assert isinstance(node, Call)
                self._values[node] = self._apply(node, [self._values[x] for x in node.operands])
        return self._values[formula]

    def _apply(self, node: Call, operands: list[sympy.Expr]) -> sympy.Expr:
        if activation := self._graph.activation_of(node):
            name, order = node.name.rstrip("'"), node.name.count("'")
            if name in self._named or not isinstance(activation, str):
                return _derivative_at(sympy.Function(name, real=True), order, operands[0])
            formula = activations.derivative(activation, order)
            return self(substitute(formula, Symbol("x"), node.operands[0]))
        # A run clips each chance to its range. That clip is left out for a constant chance, since
        # a model is refused if such a chance lies outside the range.
        match node.name, operands:
            case ("relu", [x]) | ("max", [x, 0]) if x in (chance for _, chance in self._chances):
                return x
            case "min", [x, 1] if ("bernoulli", x) in self._chances:
                return x
        if node.name in ("sign", "abs") and node.symbols.isdisjoint(self._graph.random_inputs):
            return (sign if node.name == "sign" else absolute)(*operands)
        if node.name == "chain" and node.symbols <= {"alpha", "t", *self._graph.parameters}:
            return _product_in_time(*operands)
        return OPERATIONS[node.name](*operands)

    def symbol(self, name: str, *indices: int) -> sympy.Symbol:
        key = Key(name, indices)
        symbol = sympy.Symbol(str(key), real=True)
        self.meanings[symbol] = key
        return symbol

    def _entry(self, symbol: Symbol, place: int) -> sympy.Expr:
        """Return an entry of any of the graph's symbols, or of those that `rates` adds."""
        model, graph, name = self._model, self._graph, symbol.name
        if name in graph.random_inputs and symbol != MEAN_EIGENVALUE:
            return self._sample_entry(symbol, place)
        if overlap := graph.overlaps.get(symbol):
            columns = model.p if overlap.block == "Q" else model.k
            row, column = overlap.entry or divmod(place, columns)
            units = (
                row + model.p * (overlap.block == "P"),
                column + model.p * (overlap.block != "Q"),
            )
            return self._overlap(*units) if overlap.is_weighted else self._unweighted(*units)
        units = divmod(place, model.p + model.k)
        if name == covariance_name():
            return self._overlap(*units)
        if name in self._band_matrices:
            band, is_covariance = self._band_matrices[name]
            return (
                self._band_covariance(*units, band)
                if is_covariance
                else self._overlap(*units, band)
            )
        if name == "norm2":
            return self._unweighted(place, place)
        if name in self._shapes:
            return self.symbol(name, *map(int, np.unravel_index(place, self._shapes[name])))
        if name in ("band_eigenvalue", "band_share") and name not in graph.tables:
            return self._band_number(name, place)
        return self.symbol(name) if name in (*self._named, "alpha") else self._definition(name)

    # The state

    def _overlap(self, first: int, second: int, band: int | None = None) -> sympy.Expr:
        """Return the overlap of two units, which count the students and then the teachers."""
        model, (row, column) = self._model, sorted([first, second])
        if model.spherical and model.spectrum is None and row == column < model.p:
            return sympy.S.One
        block = "Q" if column < model.p else "M" if row < model.p else "P"
        indices = (unit if unit < model.p else unit - model.p for unit in (row, column))
        if band is None:
            return self.symbol(block, *indices)
        return self.symbol(f"{block}_band", band, *indices)

    def _unweighted(self, first: int, second: int) -> sympy.Expr:
        """Return the inner product of two units' weights over d, with no eigenvalues in it."""
        if self._model.spherical and first == second < self._model.p:
            return sympy.S.One
        numbers: Iterable[int | None] = range(band_count(self._model)) or [None]
        return sympy.Add(*(self._overlap(first, second, band) for band in numbers))

    def _band_number(self, name: str, band: int) -> sympy.Expr:
        if name in self._named:
            return self.symbol(name, band)
        eigenvalues, shares, _, _ = bands(self._model)
        return exact(float((shares if name == "band_share" else eigenvalues)[band]))

    def _band_covariance(self, first: int, second: int, band: int) -> sympy.Expr:
        return self._band_number("band_eigenvalue", band) * self._overlap(first, second, band)

    def _definition(self, name: str) -> sympy.Expr:
        """Return the mean eigenvalue xx, or a function of the time, written out."""
        if name == MEAN_EIGENVALUE.name:
            traces = (
                self._band_number("band_eigenvalue", n) * self._band_number("band_share", n)
                for n in range(band_count(self._model))
            )
            return sympy.Add(*traces) or sympy.S.One
        if name == "schedule":
            (factor,) = structural.entries(self._graph.line("schedule"))
            return self(factor)
        if name == "t":
            g = self._effective_rate()
            return self.symbol("alpha") * _extremum(sympy.Max, g, g**2)
        return self._stages(tables_of(self._model)[name])

    def _effective_rate(self) -> sympy.Expr:
        model = self._model
        power = {"mean": 1, "sum": 0, "sqrt": sympy.S.Half}[model.readout]
        rate = self.symbol("gamma" if model.gamma else "gamma_second") / sympy.S(model.p) ** power
        if model.batch > 1 or "batch" in self._graph.parameters:
            rate /= self.symbol("batch")
        if model.momentum or "momentum" in self._graph.parameters:
            rate /= 1 - self.symbol("momentum")
        return rate

    def _stages(self, table: Schedule) -> sympy.Expr:
        clock, starts = ("alpha", table.alpha) if table.t is None else ("t", table.t)
        assert starts is not None
        conditions = [self(Symbol(clock)) < exact(end) for end in starts[1:].tolist()]
        values = map(exact, table.value.tolist())
        pieces = zip(values, [*conditions, True], strict=True)
        return sympy.Piecewise(*pieces, evaluate=not conditions)

    # The sample

    def _unused(self, name: str) -> str:
        """Return a name for a symbol of the sample that none of the user's own names has."""
        while name in self._shapes or name in self._graph.tables:
            name += "_"
        return name

    def _draw(self, law: str, source: str, place: int) -> sympy.Symbol:
        """Return the symbol of a draw's entry. All draws with one law are numbered in turn."""
        draws = (draw for draw, own_law in self._graph.draws.items() if own_law == law)
        earlier = itertools.takewhile(lambda draw: draw.name != source, draws)
        name = self._unused("u" if law == "uniform" else "xi")
        return self.symbol(name, place + sum(draw.size for draw in earlier))

    def _sample_entry(self, symbol: Symbol, place: int) -> sympy.Symbol:
        if self._graph.draws.get(symbol) == "uniform":
            self.uniforms.add(uniform := self._draw("uniform", symbol.name, place))
            return uniform
        return self.normal(normal_of_entry(self._graph, symbol, place))

    def normal(self, normal: Normal) -> sympy.Symbol:
        """Return the symbol of one of the sample's normals."""
        (source, row, unit, band), p = normal, self._model.p
        if unit is None:
            is_label_noise = source == self._graph.label_noise.name
            symbol = self.symbol(source) if is_label_noise else self._draw("normal", source, row)
        else:
            rows = [(x.source.name, i) for x in self._graph.inputs for i in range(x.size)]
            name, index = ("h", unit) if unit < p else ("z", unit - p)
            indices = [rows.index((source, row)), index] if len(rows) > 1 else [index]
            if band is not None:
                name, indices = self._unused(f"{name}_band"), [band, *indices]
            symbol = self.symbol(name, *indices)
        self.normals[symbol] = normal
        return symbol

    def covariance(self, first: sympy.Symbol, second: sympy.Symbol) -> sympy.Expr:
        """Return the covariance of two of the `normals`."""
        x, y = self.normals[first], self.normals[second]
        numbers = {band for band in (x.band, y.band) if band is not None}
        if (x.source, x.row) != (y.source, y.row) or len(numbers) > 1:
            return sympy.S.Zero
        if x.unit is None or y.unit is None:
            return sympy.S.One
        if numbers:
            return self._band_covariance(x.unit, y.unit, numbers.pop())
        return self._overlap(x.unit, y.unit)

    def state_product(self, numbers: Iterable[int]) -> sympy.Expr:
        """Return the product of the state factors that have these numbers."""
        factors = [self(self._factors.formulas[number]) for number in numbers]
        return sympy.S.Zero if 0 in factors else sympy.Mul(*factors)

    def _state_polynomial(self, polynomial: Polynomial) -> sympy.Expr:
        terms = (exact(x) * self.state_product(term.state_factors) for term, x in polynomial)
        return sympy.Add(*terms)

    def form_parts(self, number: int) -> tuple[sympy.Expr, dict[sympy.Symbol, sympy.Expr]]:
        """Return the mean of the linear form with this number, and its loading on each normal."""
        mean, loadings = self._factors.forms[number]
        by_symbol = {self.normal(normal): self._state_polynomial(x) for normal, x in loadings}
        return self._state_polynomial(mean), by_symbol

    def form(self, number: int) -> sympy.Expr:
        mean, loadings = self.form_parts(number)
        return sympy.Add(mean, *(x * normal for normal, x in loadings.items()))
