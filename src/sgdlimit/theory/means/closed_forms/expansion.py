"""Writing a formula of the sample as a sum of products whose means the `rules` can take.

Sums and products are multiplied out. With σ(u) = erf(u/√2), a function of a linear form u becomes a
factor σ(u), σ′(u), exp(u) or sign(u), by these identities:

    step(u) = (sign u + sign² u)/2     relu(u) = u (1 + sign u)/2     |u| = u sign u
    sign(uv) = sign u · sign v         max(u, v) = u (1 + s)/2 + v (1 − s)/2, for s = sign(u − v)

An argument may also hold signs and discrete draws, as 1 − y·h does for a label y = ±1. The function
is then applied in each *case* of those, and multiplied by that case's indicator. Anything else,
such as tanh(h), stays whole, as an *unreached* factor.

The square of a sign is 1 unless its form is 0 in every sample, as the field of a student of length
0 is. Such a form *vanishes*. Another may lie far to one side of 0, as 10⁹ − h does, and the terms
of min(h, 10⁹) would then lose their digits as they cancel. `evaluation` looks for both at each
state, and expands again with those signs *fixed*.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from sgdlimit.problem.formulas import arrays, lowering, structural
from sgdlimit.problem.formulas.algebra import ONE, call, is_short
from sgdlimit.problem.formulas.entrywise import BERNOULLI, CATEGORICAL
from sgdlimit.problem.formulas.tree import (
    Call,
    Constant,
    Formula,
    Symbol,
    nodes,
)
from sgdlimit.problem.language.graph import MEAN_EIGENVALUE, Graph
from sgdlimit.theory.means.closed_forms.factors import (
    Draw,
    Factors,
    Normal,
    entry_of,
    symbol_and_place,
)
from sgdlimit.theory.means.closed_forms.spellings import in_basic_operations, split_squares
from sgdlimit.theory.means.closed_forms.terms import (
    MAX_TERMS,
    Kind,
    Outcome,
    Polynomial,
    Term,
    TooLargeError,
    constant,
    single,
    total,
)

_MAX_CASES = 256  # In one function's argument.
_MAX_POWER = 16  # A higher power of something random stays unreached.
_MAX_OPERATIONS = 50_000  # In a formula that is written out entry by entry.
_MAX_INVERSE_ENTRIES = 16  # A larger inverse that is written out could lose digits.
_SIGN_KEEPING_FUNCTIONS = "erf", "normal_erf", "tanh", "arctan", "sign"  # f(x) has x's sign.
_ONE = constant(1)
# A function of polynomials that hold no signs or outcomes. It returns None where it is unreached.
_InOneCase: TypeAlias = Callable[..., Polynomial | None]


def _indicator(outcome: Outcome) -> Polynomial:
    return single(Term(outcomes=frozenset([outcome])))


def normal_of_entry(graph: Graph, symbol: Symbol, place: int) -> Normal:
    """Return the normal that is this entry of an input's fields, of ζ or of a normal draw."""
    for fresh in graph.inputs:
        for fields, first, width in zip(
            fresh.fields, (0, graph.p), (graph.p, graph.k), strict=True
        ):
            if fields == symbol:
                row, unit = divmod(place, width)
                return Normal(fresh.source.name, row, first + unit)
    return Normal(symbol.name, place)


class Expansion:
    """Expansions of a graph's formulas, which share the tables of their `factors`.

    `sign_forms` collects the numbers of the forms whose signs were taken. A formula that is too
    large raises a `TooLargeError`.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.factors = graph, Factors(graph.p + graph.k)
        self.sign_forms: set[int] = set()
        self._fixed_signs: dict[int, int] = {}
        self._sample_names = graph.random_inputs - {MEAN_EIGENVALUE.name}
        self._values: dict[Formula, Polynomial] = {}
        self._term_count = 0
        # In these two, a discrete draw's key is the uniform number that decides its outcome.
        self._categories: dict[Formula, Sequence[Formula]] = {}
        self._draw_numbers: dict[Formula, int] = {}

    def with_fixed_signs(self, signs: Mapping[int, int]) -> "Expansion":
        """Return a new expansion, in which the forms of these numbers have these signs too."""
        other = Expansion(self.graph)
        other.factors = self.factors.with_same_forms()
        other._fixed_signs = {**self._fixed_signs, **signs}
        return other

    def entries(self, formula: Formula) -> list[Polynomial]:
        """Return the expansion of each of a formula's entries."""
        parts = nodes([formula])
        if lowering.cost_in_additions(parts) > _MAX_OPERATIONS:
            raise TooLargeError(f"a line takes over {_MAX_OPERATIONS:,} operations")
        if any(x.size > _MAX_INVERSE_ENTRIES for x in parts if _is_call_of("inverse", x)):
            raise TooLargeError(f"an inverse has over {_MAX_INVERSE_ENTRIES} entries")
        formula = in_basic_operations(self.graph, formula)
        for draw in (x for x in nodes([formula]) if _is_call_of(CATEGORICAL, x)):
            self._note_categories(structural.entries(draw))
        return [self.value(entry) for entry in structural.entries(formula)]

    def field(self, row: int, unit: int, band: int | None = None) -> Polynomial:
        """Return a unit's field of the input along which this row of dw steps. With a `band`,
        return only that band's part of the field."""
        return self.factors.normal(self.input_of(row)._replace(unit=unit, band=band))

    def input_of(self, row: int) -> Normal:
        """Return the source and the row of the input along which this row of dw steps."""
        inputs = self.graph.step.inputs
        return [Normal(fresh.source.name, i) for fresh in inputs for i in range(fresh.size)][row]

    def value(self, number: Formula) -> Polynomial:
        """Return the expansion of a formula in which the only arrays are symbols under an index."""
        for node in nodes([number], self._values):
            if node.size == 1 and not self._is_fixed(node):
                value = self._expand(node)
                if value is None:
                    value = self.factors.formula_factor(Kind.UNREACHED, node)
                self._values[node] = value
                self._term_count += len(value)
                if self._term_count > MAX_TERMS:
                    raise TooLargeError(f"the lines expand into over {MAX_TERMS:,} terms")
        return self._expanded(number)

    def _is_fixed(self, node: Formula) -> bool:
        """Return whether no sample changes this formula."""
        return self._sample_names.isdisjoint(node.symbols)

    def _expanded(self, node: Formula) -> Polynomial:
        """Return the expansion of a node that has been visited, or that no sample changes."""
        if node not in self._values:
            self._values[node] = self.factors.state_factor(node)
        return self._values[node]

    def _expand(self, node: Formula) -> Polynomial | None:
        """Return a node's expansion from those of its operands, or None if it is unreached."""
        if leaf := symbol_and_place(node):
            return self._sample_entry(*leaf)
        assert isinstance(node, Call)
        values = list(map(self._expanded, node.operands))
        match node.name, node.operands:
            case "+", _:
                return values[0] + values[1]
            case "-", _:
                return values[0] - values[1]
            case "negative", _:
                return values[0] * -1
            case "*" | "chain", _:
                return values[0] * values[1]
            case "/", (numerator, denominator) if numerator != ONE:
                return values[0] * self.value(call("/", 1, denominator))
            case "^", (_, power) if 0 < (exponent := arrays.whole_number(power) or 0) <= _MAX_POWER:
                return functools.reduce(Polynomial.__mul__, values[:1] * exponent)
            case "sign", (x,):
                return self._sign(x)
            case "step" | "relu" | "abs" | "max" | "min", _:
                return self._by_sign(node, *values)
            case "exp", (x,) if is_short(x):
                return self._exponential(x)
        if node.name in (BERNOULLI, CATEGORICAL):
            return self._outcome(node)
        return self._by_cases(functools.partial(self._function, node.name), values)

    def _sample_entry(self, symbol: Symbol, place: int) -> Polynomial:
        """Return an entry of a symbol that is new in each sample."""
        graph, leaf = self.graph, entry_of(symbol, place)
        if graph.draws.get(symbol) == "uniform":
            return self.factors.formula_factor(Kind.UNIFORM, leaf)
        normal = normal_of_entry(graph, symbol, place)
        self.factors.sample_symbols[normal] = leaf
        return self.factors.normal(normal)

    # Functions

    def _by_cases(self, function: _InOneCase, operands: list[Polynomial]) -> Polynomial | None:
        """Return a function of some polynomials, as a sum over the cases of their signs and
        discrete draws. Return None if it is unreached in any case, or if the cases are many."""
        terms = [term for operand in operands for term, _ in operand]
        signs = {form for term in terms for form in term.signs}
        draws = {outcome.draw for term in terms for outcome in term.outcomes}
        counts = {draw: len(self.factors.draws[draw].chances) for draw in draws}
        is_reached = all(term.is_reached for term in terms)
        if not is_reached or 2 ** len(signs) * math.prod(counts.values()) > _MAX_CASES:
            return None
        cases: list[tuple[Polynomial, list[Polynomial]]] = []  # Each has its indicator first.
        if draws:
            for number in range(counts[min(draws)]):
                outcome = Outcome(min(draws), number)
                cases.append((_indicator(outcome), [x.given_outcome(outcome) for x in operands]))
        elif signs:
            for sign in 1, -1:
                indicator = (
                    _ONE + self.factors.function_of_form(Kind.SIGN, min(signs)) * sign
                ) * 0.5
                cases.append((indicator, [x.given_sign(min(signs), sign) for x in operands]))
        else:
            return function(*operands)
        parts = []
        for indicator, given in cases:
            if (value := self._by_cases(function, given)) is None:
                return None
            parts.append(indicator * value)
        return total(parts)

    def _function(self, name: str, *operands: Polynomial) -> Polynomial | None:
        """Return the entrywise operation of this name in one case."""
        if not any(operand.is_random for operand in operands):
            result = arrays.folded(call(name, *map(self.factors.formula, operands)))
            has_no_value = isinstance(result, Constant) and not math.isfinite(result.value)
            return None if has_no_value else self.factors.state_factor(result)
        match name:
            case "sign":
                return self._sign_in_one_case(operands[0])
            case "normal_erf":
                return self._function_of_linear_form(Kind.ERF, operands[0])
            case "erf":
                return self._function_of_linear_form(Kind.ERF, operands[0] * math.sqrt(2))
            case "bell":
                slope = self._function_of_linear_form(Kind.ERF_SLOPE, operands[0])
                return slope and slope * math.sqrt(math.pi / 2)
            case "exp" if form := self.factors.linear_form(operands[0]):
                return self.factors.function_of_form(Kind.EXP, self.factors.forms.number(form))
        return None

    def _function_of_linear_form(self, kind: Kind, argument: Polynomial) -> Polynomial | None:
        """Return σ, σ′ or the sign of an argument, or None unless that is a linear form.

        Opposite forms u and −u get the same number, since each function is odd or even. Under a
        sign, so do all multiples of u.
        """
        _, leading = min((term, x) for term, x in argument if term.factors)
        divisor = leading if kind == Kind.SIGN else math.copysign(1, leading)
        form = self.factors.linear_form(Polynomial((term, x / divisor) for term, x in argument))
        if form is None:
            return None
        number = self.factors.forms.number(form)
        parity = 1 if kind == Kind.ERF_SLOPE else math.copysign(1, leading)
        if kind == Kind.SIGN:
            if number in self._fixed_signs:
                return constant(self._fixed_signs[number] * parity)
            self.sign_forms.add(number)
        return self.factors.function_of_form(kind, number) * parity

    def _exponential(self, exponent: Formula) -> Polynomial | None:
        """Return exp of a formula, in which each summand −u²/2 gives a factor σ′(u)."""
        roots, rest = split_squares(exponent, self._sample_names)
        product = self._by_cases(functools.partial(self._function, "exp"), [self.value(rest)])
        for root in roots:
            product = product and product * self.value(call("bell", root))
        return product if product and product.is_reached else None

    def _sign_in_one_case(self, argument: Polynomial) -> Polynomial | None:
        """Return the sign of a linear form, or of a multiple of one product of factors."""
        factors, *others = {term.factors for term, _ in argument}
        if others:
            return self._function_of_linear_form(Kind.SIGN, argument)
        _, leading = min(argument)
        multiple = Polynomial((Term(term.state_factors), x / leading) for term, x in argument)
        sign = self.factors.state_factor(call("sign", self.factors.formula(multiple)))
        for kind, number in factors:
            if kind in (Kind.POWER, Kind.ERF):  # The other kinds are positive.
                form_sign = self._function_of_linear_form(
                    Kind.SIGN, self.factors.form_polynomial(number)
                )
                sign *= form_sign or Polynomial()
        return sign * math.copysign(1, leading)

    def _sign(self, x: Formula) -> Polynomial | None:
        """Return the sign of a formula. A product is taken apart as it was written, since its
        factors cannot be seen once it is multiplied out."""

        def sign_of(part: Formula) -> Polynomial:
            return self.value(call("sign", part))

        match x:
            case Call("*" | "chain" | "/", (left, right)):
                sign = sign_of(left) * sign_of(right)
            case Call("^", (base, power)) if 0 < (count := arrays.whole_number(power) or 0):
                sign = sign_of(base) if count % 2 else sign_of(base) * sign_of(base)
            case Call("negative", (inner,)) | Call("-", (Constant(0), inner)):
                sign = sign_of(inner) * -1
            case Call("+" | "-", (inner, Constant(0))) | Call("+", (Constant(0), inner)):
                sign = sign_of(inner)
            case Call("-", (Call("sigmoid", (inner,)), Constant(0.5))):
                sign = sign_of(inner)
            case Call("-", (Constant(0.5), Call("sigmoid", (inner,)))):
                sign = sign_of(inner) * -1
            case Call("-", (Call("^", (base, Constant(2))), bound)) if self._is_fixed(bound):
                root = call("*", call("sign", bound), call("sqrt", call("abs", bound)))
                sign = sign_of(call("-", call("abs", base), root))
            case Call("-", (bound, Call("^", (_, Constant(2))) as square)) if self._is_fixed(bound):
                sign = sign_of(call("-", square, bound)) * -1
            case Call(name, (inner,)) if name in _SIGN_KEEPING_FUNCTIONS:
                sign = sign_of(inner)
            case _:
                return self._by_cases(
                    functools.partial(self._function, "sign"), [self._expanded(x)]
                )
        return sign if sign.is_reached else None

    def _by_sign(self, node: Call, x: Polynomial, y: Polynomial | None = None) -> Polynomial | None:
        """Return the node's step, relu or abs of x, or its max or min of x and y, from a sign."""
        operands = node.operands[::-1] if node.name == "min" else node.operands
        sign = self.value(call("sign", operands[0] if y is None else call("-", *operands)))
        if not sign.is_reached:
            return None
        if node.name == "step":
            return (sign + sign * sign) * 0.5
        if node.name == "abs":
            return x * sign
        return (x * (_ONE + sign) + (y or Polynomial()) * (_ONE - sign)) * 0.5

    # Discrete draws

    def _note_categories(self, entries: Sequence[Formula]) -> None:
        """Keep the entries of each row of a categorical draw together."""
        rows: dict[Formula, dict[Formula, None]] = {}
        for entry in entries:
            assert isinstance(entry, Call)
            rows.setdefault(entry.operands[-1], {})[entry] = None
        for uniform, row in rows.items():
            self._categories.setdefault(uniform, list(row))

    def _chance(self, chance: Polynomial) -> Polynomial | None:
        """Return a Bernoulli draw's chance in one case, clipped to the range from 0 to 1 as a run
        clips it. One that reads the fields is reached only if it cannot leave that range."""
        if not chance.is_random:
            formula = self.factors.formula(chance)
            return self.factors.state_factor(call("min", call("max", formula, 0), 1))
        swing = chance - constant(0.5)
        has_only_erfs = all(
            not term.state_factors and all(factor.kind == Kind.ERF for factor in term.factors)
            for term, _ in swing
        )
        return chance if has_only_erfs and sum(abs(x) for _, x in swing) <= 0.5 else None

    def _new_draw(self, node: Call) -> Draw | None:
        if node.name == BERNOULLI:
            chance = self._by_cases(self._chance, [self._expanded(node.operands[0])])
            if chance is None:
                return None
            return Draw([call("-", 1, node), node], [_ONE - chance, chance])
        row = list(self._categories[node.operands[-1]])
        bounds = (entry.operands[:2] for entry in row if isinstance(entry, Call))
        chances = [self.value(call("-", high, low)) for low, high in bounds]
        return Draw(row, chances) if all(chance.is_reached for chance in chances) else None

    def _outcome(self, node: Call) -> Polynomial | None:
        """Return a Bernoulli draw, or an entry of a categorical draw, as an outcome's indicator."""
        uniform = node.operands[-1]
        if uniform not in self._draw_numbers:
            if (draw := self._new_draw(node)) is None:
                return None
            self._draw_numbers[uniform] = len(self.factors.draws)
            self.factors.draws.append(draw)
        number = self._draw_numbers[uniform]
        indicators = self.factors.draws[number].indicators
        # A second draw from the same uniform number is not independent of the first.
        return _indicator(Outcome(number, indicators.index(node))) if node in indicators else None


def _is_call_of(name: str, node: Formula) -> bool:
    return isinstance(node, Call) and node.name == name
