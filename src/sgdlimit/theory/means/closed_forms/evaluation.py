"""The values of closed forms at many states, each with an estimate of its rounding error.

A *tape* is a list of operations that `tape.py` runs at many points. A moment's *pattern* is the
shape of its product, whatever linear forms stand in it.

The values are computed in three stages. One tape gives all that depends on the state alone: the
state factors, and the means and covariances of the linear forms. Then each pattern's own tape gives
all of the moments with that pattern at once. Last, the terms are multiplied and added up. So only
the first tape grows with the model, and a pattern's tape serves every model.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.primitives import Buffer, Variable, equal, loop, where
from sgdlimit.problem.formulas.algebra import ONE, add, call, multiply
from sgdlimit.problem.formulas.tree import Constant, Formula
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.closed_forms import rules, vectors
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.closed_forms.factors import Factors, Numbering, symbol_and_place
from sgdlimit.theory.means.closed_forms.moments import Mean, Moment
from sgdlimit.theory.means.closed_forms.rules import Pattern, difference
from sgdlimit.theory.means.closed_forms.tape import Tape
from sgdlimit.theory.means.closed_forms.terms import Kind, TooLargeError

_ROUNDING = 2e-15  # The error of a sum of terms, as a share of the sum of their sizes.
# A form counts as 0 if its mean square is below this share of its `Factors.gross_variance`. Rounded
# overlaps cannot tell such a form from 0, and the stated errors leave out the difference.
_VANISHING_SHARE = 1e-15
_FAR_FROM_ZERO = 100  # So many standard deviations from 0, a form's sign counts as fixed.
# An erf is *steep* if its argument has a larger gross variance than this. The rounding of that
# variance then shows in the erf's mean, and is added to the error.
_LARGE_VARIANCE = 20
_FREE = 2  # A fixed sign is −1, 0 or 1. This value marks one that changes from sample to sample.
_TERMS_AT_ONCE = 2**15  # For all states in one pass, so that they stay in the processor's cache.

# A function that returns some means, or None unless the rules reach all of them.
Derivation: TypeAlias = Callable[[Expansion], Sequence[Mean] | None]


@functools.lru_cache(maxsize=1024)
def _pattern_tape(pattern: Pattern) -> Tape:
    """Return the tape of a pattern's mean, and then of its error if it has a sign or a delta."""
    if pattern.slots(*rules.SHARP_KINDS):
        return Tape(vectors.mean_and_error(pattern))
    mean = rules.closed_form(pattern)
    assert mean is not None
    return Tape([mean])


@functools.lru_cache(maxsize=1024)
def _pattern_inputs(pattern: Pattern) -> list[tuple[str, tuple[int, ...]]]:
    """Return each input of a pattern's tape as the name of a method of `Factors`, and the slots
    whose forms that takes."""
    slots = range(len(pattern.kinds))
    meanings: dict[Formula, tuple[str, tuple[int, ...]]] = {}
    for u, v in itertools.product(slots, slots):
        meanings[pattern.mean_symbol(u)] = "mean", (u,)
        meanings[pattern.covariance_symbol(u, v)] = "covariance", (u, v)
        meanings[vectors.gross_variance_symbol(u)] = "gross_variance", (u,)
    return [meanings[symbol] for symbol in _pattern_tape(pattern).inputs]


def _as_covariance(moment: Moment) -> tuple[int, int] | None:
    """Return the two forms whose covariance this moment is, if it is a product of two normals."""
    is_covariance = set(moment.pattern.kinds) == {Kind.POWER} and sum(moment.pattern.exponents) == 2
    return (moment.forms[0], moment.forms[-1]) if is_covariance else None


def _fixed_sign(factors: Factors, form: int) -> Formula:
    """Return a formula for the sign that a form has in every sample, up to rounding. Its value is
    `_FREE` if there is no such sign."""
    mean, gross_variance = factors.mean(form), factors.gross_variance(form)

    def exceeds(square: Formula, share: float) -> Formula:
        return call("step", difference(square, multiply(Constant(share), gross_variance)))

    square = multiply(mean, mean)
    is_alive = exceeds(add(factors.covariance(form, form), square), _VANISHING_SHARE)
    sign: Formula = Constant(_FREE)
    if factors.forms[form].mean:
        is_far = exceeds(square, _FAR_FROM_ZERO**2)
        sign = add(sign, multiply(is_far, difference(call("sign", mean), sign)))
    return multiply(is_alive, sign)


class _PatternStage(NamedTuple):
    tape: Tape
    input_rows: Array  # Over (input, moment).
    result_rows: slice


def _rows_of_terms(state_rows: list[int], moment_rows: list[list[int]], row_of_ones: int) -> Array:
    """Return the rows of the table whose product is each term, over (factor, term). Its state
    factor comes first and its moments next. The row of ones pads a term with few moments."""
    rows = np.full((1 + max(map(len, moment_rows), default=0), len(state_rows)), row_of_ones)
    rows[0] = state_rows
    for term, own_rows in enumerate(moment_rows):
        rows[1 : 1 + len(own_rows), term] = own_rows
    return rows


class ClosedMeans:
    """Means that the rules reach, as a function of the states. Threads may share one.

    All stages write to one *table*, which has a column for each state. It has a row for each result
    of the first tape, and then one for each moment.

    `operations` is about the number of arithmetic operations at one state. `has_signs` says whether
    any moment has a sign or a delta. If none has, the means are analytic, even a little outside the
    overlaps that real weights can have.
    """

    def __init__(self, expansion: Expansion, means: Sequence[Mean], derivation: Derivation) -> None:
        self._expansion, self._derivation, self.size = expansion, derivation, len(means)
        self._by_fixed_signs: dict[tuple[int, ...], ClosedMeans | None] = {}
        factors, formulas = expansion.factors, Numbering[Formula]()
        row_of_ones = formulas.number(ONE)
        self._sign_forms = sorted(expansion.sign_forms)
        fixed_signs = (_fixed_sign(factors, form) for form in self._sign_forms)
        self._sign_rows = np.array([*map(formulas.number, fixed_signs)], int)

        @functools.cache
        def row_of(method: str, *arguments: object) -> int:
            """Put a result of this method of `Factors` on the first tape, and return its row."""
            return formulas.number(getattr(factors, method)(*arguments))

        terms = [term for mean in means for term in mean.closed]
        state_rows = [row_of("state_product", term.state_factors) for term in terms]
        moment_rows: dict[Moment, int] = {}
        by_pattern = collections.defaultdict(list)
        for moment in dict.fromkeys(moment for term in terms for moment in term.moments):
            if pair := _as_covariance(moment):
                moment_rows[moment] = row_of("covariance", *pair)
            else:
                by_pattern[moment.pattern].append(moment)
        input_rows = {
            pattern: [
                [row_of(method, *(moment.forms[u] for u in slots)) for moment in moments]
                for method, slots in _pattern_inputs(pattern)
            ]
            for pattern, moments in by_pattern.items()
        }
        erf_forms = {
            moment.forms[u]
            for pattern, moments in by_pattern.items()
            for u in pattern.slots(*rules.SMOOTH_KINDS)
            for moment in moments
        }
        self._erf_variance_rows = np.array([row_of("covariance", x, x) for x in erf_forms], int)
        self._erf_gross_rows = np.array([row_of("gross_variance", x) for x in erf_forms], int)
        self._first_tape = Tape(formulas.items, expansion.graph.activations)
        self._places = self._places_by_symbol()

        self._stages, self._row_count = [], len(formulas.items)
        for pattern, moments in by_pattern.items():
            rows = range(self._row_count, self._row_count + len(moments))
            moment_rows |= zip(moments, rows, strict=True)
            stage = _pattern_tape(pattern), np.array(input_rows[pattern]), slice(rows[0], rows.stop)
            self._stages.append(_PatternStage(*stage))
            self._row_count = rows.stop
        self.has_signs = any(pattern.slots(*rules.SHARP_KINDS) for pattern in by_pattern)
        self.operations = len(self._first_tape) + len(terms)
        self.operations += sum(len(tape) * rows.shape[1] for tape, rows, _ in self._stages)

        rows_by_term = [[moment_rows[moment] for moment in term.moments] for term in terms]
        self._term_rows = _rows_of_terms(state_rows, rows_by_term, row_of_ones)
        self._coefficients = np.array([x for mean in means for x in mean.closed.values()], float)
        self._mean_numbers = np.repeat(np.arange(len(means)), [len(mean.closed) for mean in means])

    def _places_by_symbol(self) -> dict[str, Array]:
        """Return, for each symbol, the first tape's inputs that it fills and their places."""
        places = collections.defaultdict(list)
        for number, leaf in enumerate(map(symbol_and_place, self._first_tape.inputs)):
            assert leaf is not None
            places[leaf[0].name].append((number, leaf[1]))
        return {name: np.array(pairs).T for name, pairs in places.items()}

    def __call__(self, values: Arrays, count: int = 1) -> Bounded:
        """Return the means and their errors over (mean, state), at so many states.

        `values` has everything that the lines read except for the sample. It also has the inputs'
        mean eigenvalue `xx`, and the fields' covariance under its `factors.covariance_name`. Each
        is over (entry, state), and either axis may have the length 1. A state's means are NaN if
        some signs are fixed there, and the rules do not reach the expansion with those signs.
        """
        results = np.empty((2, self.size, count))
        length = max(_TERMS_AT_ONCE // (self._row_count + len(self._coefficients)), 8)
        for begin in range(0, count, length):
            states = slice(begin, min(begin + length, count))
            results[:, :, states] = self._in_one_pass(
                _at_states(values, states), states.stop - begin
            )
        return Bounded(*results)

    def _in_one_pass(self, values: Arrays, count: int) -> Array:
        """Return the means and their errors over (value or error, mean, state)."""
        inputs = np.empty((len(self._first_tape.inputs), count))
        for name, (numbers, entries) in self._places.items():
            inputs[numbers] = values[name][entries] if len(values[name]) > 1 else values[name]
        table, first_results = np.empty((self._row_count, count)), self._first_tape(inputs)
        table[: len(first_results)] = first_results
        has_steep_erfs = (table[self._erf_gross_rows] > _LARGE_VARIANCE).any()
        has_errors = bool(self.has_signs or has_steep_erfs)
        errors = np.zeros((self._row_count, count if has_errors else 0))
        self._fill_moments(table, errors)
        if has_steep_erfs:
            errors += self._errors_of_steep_erfs(table)
        results = np.zeros((2, self.size, count))
        _add_terms(
            has_errors,
            self._coefficients,
            self._term_rows,
            self._mean_numbers,
            table,
            errors,
            results,
        )
        self._redo_where_signs_are_fixed(values, table[self._sign_rows], results)
        return results

    def _redo_where_signs_are_fixed(self, values: Arrays, signs: Array, results: Array) -> None:
        """Replace the results at each state where some form has the same sign in every sample, by
        those of an expansion with that sign fixed. `signs` is over (form, state)."""
        if (is_fixed := signs < _FREE).any():  # A form with no value has no fixed sign.
            signs = np.where(is_fixed, signs, _FREE).astype(int)
            for own_signs in np.unique(signs[:, is_fixed.any(axis=0)], axis=1).T:
                states = np.flatnonzero((signs.T == own_signs).all(axis=1))
                other = self._with_fixed_signs(tuple(own_signs.tolist()))
                results[:, :, states] = (
                    other(_at_states(values, states), len(states)) if other else np.nan
                )

    def _fill_moments(self, table: Array, errors: Array) -> None:
        """Write each moment into the table, and the error of any that has a sign or a delta."""
        for tape, input_rows, rows in self._stages:
            means_and_errors = tape(table[input_rows].reshape(len(input_rows), -1))
            for target, source in zip((table, errors), means_and_errors, strict=False):
                target[rows] = source.reshape(-1, table.shape[1])

    @np.errstate(invalid="ignore")  # A form with no value has an infinite variance, and gives NaN.
    def _errors_of_steep_erfs(self, table: Array) -> Array:
        """Return each moment's error from its steep erfs, in the table's shape. That is twice the
        moment's largest change if the variances of its erfs' arguments are rounded up or down."""
        rounding, errors = _ROUNDING * table[self._erf_gross_rows], np.zeros_like(table)
        for change in rounding, -rounding:
            moved = table.copy()
            moved[self._erf_variance_rows] += change
            self._fill_moments(moved, np.empty_like(table))
            for _, _, rows in self._stages:
                errors[rows] = np.maximum(errors[rows], np.abs(moved[rows] - table[rows]))
        return 2 * errors

    def _with_fixed_signs(self, signs: tuple[int, ...]) -> "ClosedMeans | None":
        if signs not in self._by_fixed_signs:
            by_form = {x: y for x, y in zip(self._sign_forms, signs, strict=True) if y != _FREE}
            expansion = self._expansion.with_fixed_signs(by_form)
            self._by_fixed_signs[signs] = closed_means(expansion, self._derivation)
        return self._by_fixed_signs[signs]


def _at_states(values: Arrays, states: slice | Array) -> Arrays:
    return {name: x[:, states] if x.shape[1] > 1 else x for name, x in values.items()}


@Kernel
def _add_terms(
    has_errors: bool,
    coefficients: Buffer,
    term_rows: Buffer,
    mean_numbers: Buffer,
    table: Buffer,
    errors: Buffer,
    results: Buffer,
) -> None:
    """Add each term to its mean in `results`, and its error to that mean's error. A term whose
    state factor is 0 adds nothing, even if one of its moments has no value."""
    for term in loop(coefficients.length):
        means, mean_errors = results[0, mean_numbers[term]], results[1, mean_numbers[term]]
        for state in loop(table.shape[1]):
            factor = coefficients[term] * table[term_rows[0, term], state]
            product = Variable("product", factor)
            error = Variable("error", abs(factor) * 0)
            for place in loop(1, term_rows.length):
                moment = table[term_rows[place, term], state]
                if has_errors:
                    own_error = errors[term_rows[place, term], state]
                    error.value = error.value * abs(moment) + abs(product.value) * own_error
                product.value *= moment
            is_masked = equal(factor, 0)
            means[state] += where(is_masked, 0, product.value)
            mean_errors[state] += where(is_masked, 0, error.value + _ROUNDING * abs(product.value))


def closed_means(expansion: Expansion, derivation: Derivation) -> ClosedMeans | None:
    """Return the means that a derivation gives, or None if the rules leave a term of any, or if
    they are too large."""
    try:
        means = derivation(expansion)
        if means is None or any(mean.left for mean in means):
            return None
        return ClosedMeans(expansion, means, derivation)
    except TooLargeError:
        return None
