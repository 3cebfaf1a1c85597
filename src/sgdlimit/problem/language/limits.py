"""Collecting the powers of the dimension d in a formula, and taking its limit as d → ∞.

A formula on fields reads d where the user wrote it, and in each product of two fresh inputs, which
is d times an entry of the matrix xx. The ODE exists only if the step and the measures stay finite
as d grows. So each node becomes a *series* Σ_n c_n·dⁿ with finitely many terms, while xx is still a
symbol. A coefficient may read 1/d, but stays finite. A result is refused if a positive power is
left.

Only then is xx put at its limit, which is the inputs' mean eigenvalue times the identity. So
x @ x / d has a limit, and x @ x − d has none: it is d·(xx − 1), which is of the order √d. The
series also gives runs a form in which nothing large cancels, so they keep their digits at any d.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Set
from typing import TypeAlias

import numpy as np

from sgdlimit.problem.formulas import algebra, arrays, entrywise, structural
from sgdlimit.problem.formulas.algebra import ONE, ZERO, broadcast, call, multiply
from sgdlimit.problem.formulas.singularities import Behaviour, critical_arguments
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, nodes
from sgdlimit.problem.language.expansion import DIMENSION

INVERSE_D = Symbol("1/d")
_Series: TypeAlias = dict[int, Formula]  # The coefficient of each power of d, with all its entries.
_MAX_EXPANDED_POWER = 4  # A whole power of a series up to this is multiplied out.
_MAX_POWER_OF_D = 16
_CANCELLATION = 1e-12  # A sum counts as 0 if it is below this share of its terms' sizes.
_COMPUTABLE = entrywise.OPERATIONS.keys() | structural.OPERATIONS.keys()  # All but the activations.
_PRODUCTS = ("*", "chain", "@")


class GrowsWithD(ValueError):
    """The fault of a formula that grows with d. It may still be a part of one that has a limit."""


def _is_zero(formula: Formula, is_symmetric: Callable[[Formula], bool]) -> bool:
    """Return whether a formula is 0 by the rules of arithmetic alone, whatever its symbols are.

    It is taken as a polynomial whose unknowns are its symbols, its reciprocals and its functions'
    values. A polynomial that is not 0 is almost never 0 at random values, so those are tried, and
    the result is compared with the sum of the terms' sizes.
    """
    generator = np.random.RandomState(0)
    values = {}

    @functools.cache
    def unknown(node: Formula) -> Symbol:
        entries = generator.uniform(0.5, 1.5, (node.size, 1))
        if is_symmetric(node):
            matrix = entries.reshape(round(node.size**0.5), -1)
            entries = (matrix + matrix.T).reshape(-1, 1)
        values[node.identity] = entries
        return Symbol(node.identity, node.size)

    signed: dict[Formula, Formula] = {}
    sizes: dict[Formula, Formula] = {}
    for node in nodes([formula]):
        match node:
            case Constant() | Call("ones"):
                signed[node], sizes[node] = node, call("abs", node)
            case Call("/", (numerator, denominator)) if denominator.symbols:
                reciprocal = unknown(call("/", 1, denominator))
                signed[node] = call("*", signed[numerator], reciprocal)
                sizes[node] = call("*", sizes[numerator], reciprocal)
            case Call(name, operands) if structural.is_linear(node) or name in (*_PRODUCTS, "/"):
                signed[node] = node.with_operands(signed[x] for x in operands)
                unsigned = {"-": "+", "negative": "abs"}.get(name, name)
                parts = (x if name == "index" and not x.symbols else sizes[x] for x in operands)
                sizes[node] = call("abs", Call(unsigned, tuple(parts), node.layout))
            case Call("^", (base, power)) if arrays.is_positive_whole(power):
                signed[node], sizes[node] = (call("^", x[base], power) for x in (signed, sizes))
            case Call(name, operands) if not node.symbols and name in _COMPUTABLE:
                signed[node] = node.with_operands(signed[x] for x in operands)
                sizes[node] = call("abs", signed[node])
            case _:
                signed[node] = sizes[node] = unknown(node)
    value, size = arrays.evaluate_vectors([signed[formula], sizes[formula]], values, {})
    return bool((np.abs(value) <= _CANCELLATION * size).all())


def _collected(terms: Iterable[tuple[int, Formula]], size: int) -> _Series:
    series: _Series = {}
    for power, coefficient in terms:
        if abs(power) > _MAX_POWER_OF_D:
            raise ValueError(f"it has a power of d past {_MAX_POWER_OF_D}")
        series[power] = algebra.add(series.get(power, ZERO), broadcast(coefficient, size))
    return series


def _over_power(series: _Series, power: int, size: int) -> Formula:
    """Return a series over d^power, as a formula in 1/d. No term may have a higher power."""
    terms = (
        multiply(coefficient, algebra.product_of([INVERSE_D] * (power - n)))
        for n, coefficient in sorted(series.items(), reverse=True)
    )
    return broadcast(algebra.sum_of(terms), size)


def _has_a_pole_in(node: Call, names: Set[str]) -> bool:
    """Return whether an operation has a pole whose place depends on any of these symbols."""
    poles = (x.formula for x in critical_arguments(node) if x.behaviour == Behaviour.POLE)
    return any(pole.symbols & names for pole in poles)


def _without_vanishing_terms(node: Call, operands: list[Formula], has_a_pole: bool) -> Formula:
    """Return a node with its operands' limits, and without the terms that are then 0.

    A product with 0 is kept if it `has_a_pole`, since its other factor may be infinite. The limit
    is then NaN where that matters, and is refused.
    """
    is_zero = [x == broadcast(ZERO, x.size) for x in operands]
    if node.name in _PRODUCTS and any(is_zero) and not has_a_pole:
        return broadcast(ZERO, node.size)
    if node.name in ("take", "index", "add_at", "sum", "negative") and is_zero[0]:
        return broadcast(ZERO, node.size)
    if node.name in ("+", "-") and is_zero[1]:
        return broadcast(operands[0], node.size)
    if node.name == "+" and is_zero[0]:
        return broadcast(operands[1], node.size)
    return node.with_operands(operands)


class Limits:
    """The series of formulas that share their parts. `is_symmetric` says whether a symbol stands
    for a symmetric matrix."""

    def __init__(self, is_symmetric: Callable[[Formula], bool]) -> None:
        self._is_symmetric = is_symmetric
        self._series: dict[Formula, _Series] = {DIMENSION: {1: ONE}}

    def exact(self, formula: Formula) -> Formula:
        """Return the formula in terms of 1/d, or refuse one that has no limit."""
        return _over_power(self._bounded(formula), 0, formula.size)

    def limit(self, exact: Formula, limits_of_xx: Mapping[Formula, Formula]) -> Formula:
        """Return the limit of a result of `exact`, in which the symbols in xx take these values."""
        replaced = {INVERSE_D: ZERO, **limits_of_xx}
        names = frozenset().union(*(symbol.symbols for symbol in replaced))
        limits: dict[Formula, Formula] = {}
        with_poles: set[Formula] = set()  # The nodes with a part whose limit may be infinite.
        for node in nodes([exact]):
            if isinstance(node, Call) and node.symbols & names:
                if not with_poles.isdisjoint(node.operands) or _has_a_pole_in(node, names):
                    with_poles.add(node)
                operands = [limits[operand] for operand in node.operands]
                limits[node] = _without_vanishing_terms(node, operands, node in with_poles)
            else:
                limits[node] = replaced.get(node, node)
        return limits[exact]

    def _without_leading_zeros(self, series: _Series, lowest: int) -> _Series:
        """Return the series without any highest terms that cancel, down to the `lowest` power."""
        series = dict(series)
        while (
            series and max(series) >= lowest and _is_zero(series[max(series)], self._is_symmetric)
        ):
            del series[max(series)]
        return series

    def _bounded(self, formula: Formula) -> _Series:
        if DIMENSION.name not in formula.symbols:
            return {0: formula}
        for node in nodes([formula], self._series):
            if isinstance(node, Call) and DIMENSION.name in node.symbols:
                self._series[node] = self._series_of_call(node)
            else:
                self._series[node] = {0: node}
        series = self._without_leading_zeros(self._series[formula], lowest=1)
        if (power := max(series, default=0)) > 0:
            raise GrowsWithD(
                f"it has a term in {'d' if power == 1 else f'd^{power}'} that nothing cancels, so "
                "it has no limit as d grows. An input's x @ x is of the order d, and x @ x - d and "
                "x[0] @ x[1] are of the order √d; divide by d, or subtract the same term, as in "
                "gap @ gap - x @ x"
            )
        return series

    def _leading(self, operand: Formula) -> tuple[int, Formula]:
        """Return an operand's highest power n of d, and the operand over dⁿ."""
        series = self._series[operand]
        if series.keys() != {0}:
            series = self._without_leading_zeros(series, lowest=-_MAX_POWER_OF_D)
        power = max(series, default=0)
        return power, _over_power(series, power, operand.size)

    def _series_of_call(self, node: Call) -> _Series:
        """Return a node's series, from those of its operands."""
        series = [self._series[operand] for operand in node.operands]
        match node.name, node.operands:
            case "+" | "-", _:
                left, right = series
                if node.name == "-":
                    right = {n: algebra.negative(x) for n, x in right.items()}
                return _collected([*left.items(), *right.items()], node.size)
            case "vector", _:
                powers = set().union(*series)
                return {n: node.with_operands(x.get(n, ZERO) for x in series) for n in powers}
            case _, (_, *rest) if structural.is_linear(node):
                return {n: node.with_operands([x, *rest]) for n, x in series[0].items()}
            case name, _ if name in _PRODUCTS:
                return self._product(node, *series)
            case "/", (_, denominator):
                power, regular = self._leading(denominator)
                terms = [(n - power, algebra.divide(x, regular)) for n, x in series[0].items()]
                return _collected(terms, node.size)
            case "inverse", (matrix,):
                power, regular = self._leading(matrix)
                return {-power: call("inverse", regular)}
            case "^", (base, exponent) if (whole := arrays.whole_number(exponent)) is not None:
                return self._whole_power(base, whole)
        return {0: node.with_operands(self._argument(node, x) for x in node.operands)}

    def _product(self, node: Call, left: _Series, right: _Series) -> _Series:
        def product(x: Formula, y: Formula) -> Formula:
            return node.with_operands([x, y]) if node.layout else multiply(x, y, node.name)

        terms = ((m + n, product(x, y)) for m, x in left.items() for n, y in right.items())
        return _collected(terms, node.size)

    def _whole_power(self, base: Formula, exponent: int) -> _Series:
        power, regular = self._leading(base)
        if (
            len(self._series[base]) > 1 and 1 <= exponent <= _MAX_EXPANDED_POWER
        ):  # Its terms may yet cancel.
            square = call("*", base, base)
            factors = [self._series[base]] * exponent
            return functools.reduce(functools.partial(self._product, square), factors)
        return _collected([(power * exponent, call("^", regular, exponent))], base.size)

    def _argument(self, function: Call, operand: Formula) -> Formula:
        """Return a function's operand in terms of 1/d. It must be of the order 1."""
        power, regular = self._leading(operand)
        if power:
            name = {"^": "a power", "largest": "softmax", "larger": "softmax"}.get(
                function.name, function.name.rstrip("'")
            )
            raise ValueError(
                f"d stands inside {name}, whose argument {'grows' if power > 0 else 'vanishes'} "
                "as d grows, so no limit can be found. The rows of W have the factor 1/√d already, "
                "and an input's x @ x is of the order d; write sqrt(x @ x/d) for norm(x)/sqrt(d)"
            )
        return regular
