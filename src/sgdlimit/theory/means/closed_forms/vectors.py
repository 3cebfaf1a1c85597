"""The law of some normal variables as vectors, which keeps the rules right at singular overlaps.

Where learning ends, a student's field is parallel to a teacher's. A product of signs then has
conditional variances of 0, and correlations of 0/0. The rules still have a limit there, but only
because the terms that Stein's lemma gives cancel. They do so only if all of them see one and the
same law, and covariances that are rounded anew in each term do not describe one.

So each variable is written as a vector, whose dot products are the covariances. Given that one
variable is 0, the others are their parts across its vector. Each sign also gets a tiny noise on an
axis of its own, so that no such part is 0 and every angle exists. Covariances that are known to
1e-16 fix these vectors only to 1e-8, so noise of that size loses nothing.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

from sgdlimit.problem.formulas.algebra import ONE, ZERO, add, call, multiply, negative, sum_of
from sgdlimit.problem.formulas.tree import Constant, Formula, Symbol
from sgdlimit.theory.means.averages.four_signs import FOUR_SIGNS_ERROR
from sgdlimit.theory.means.closed_forms import rules
from sgdlimit.theory.means.closed_forms.rules import Law, Pattern, difference, quotient
from sgdlimit.theory.means.closed_forms.terms import Kind

_OWN_NOISE = 5e-9  # The size of each sign's own noise, as a share of its variable's scale.
_OWN_NOISE_OF_TWO_SIGNS = 1e-16  # Their mean is one term, so that nothing needs to cancel.
_ROUNDING = 4e-16  # Of a covariance, as a share of the variables' gross variances.
_MIN_VARIANCE = 1e-200  # It keeps a quotient finite.

Vector = list[Formula]


def gross_variance_symbol(slot: int) -> Symbol:
    """Return the symbol for a slot's `Factors.gross_variance`, which sets its rounding error."""
    return Symbol(f"gross variance {slot}")


def _cholesky_rows(matrix: list[Vector]) -> list[Vector]:
    """Return rows whose dot products are a positive semidefinite matrix, by Cholesky's method.

    Each column is made from the largest diagonal entry that is left. Only that order is stable if
    the matrix is singular, or not quite semidefinite. It is chosen by masks, since a formula has no
    branches.
    """
    slots, columns = range(len(matrix)), []
    for _ in slots:
        pivot, chosen = matrix[0][0], matrix[0]
        for row in slots[1:]:
            is_larger = call("step", difference(matrix[row][row], pivot))
            is_not_larger = difference(ONE, is_larger)
            chosen = [
                add(multiply(is_larger, new), multiply(is_not_larger, old))
                for new, old in zip(matrix[row], chosen, strict=True)
            ]
            pivot = call("max", pivot, matrix[row][row])
        root = call("sqrt", call("max", pivot, _MIN_VARIANCE))
        column: Vector = [
            call("max", call("min", quotient(x, root), root), negative(root)) for x in chosen
        ]
        columns.append(column)
        matrix = [
            [
                difference(matrix[i][j], multiply(column[min(i, j)], column[max(i, j)]))
                for j in slots
            ]
            for i in slots
        ]
    return [[column[row] for column in columns] for row in slots]


class _VectorLaw(Law):
    """A law in which each slot's variable has a vector.

    `used_deviations` collects each standard deviation that the rules ask of this law or of a
    conditional one, as that law and the slot. The smallest of them decides the rounding error.
    """

    def __init__(
        self,
        mean: Callable[[int], Formula],
        vector: Callable[[int], Vector],
        used_deviations: dict[tuple[Law, int], None],
    ) -> None:
        self._vector, self._used_deviations = functools.cache(vector), used_deviations
        super().__init__(mean, lambda u, v: sum_of(map(multiply, self._vector(u), self._vector(v))))

    def deviation(self, u: int) -> Formula:
        self._used_deviations[self, u] = None
        return super().deviation(u)

    def _condition(self, u: int) -> Law:
        def part_across(v: int) -> Vector:
            share, pairs = self.regression(v, u), zip(self._vector(v), self._vector(u), strict=True)
            return [difference(x, multiply(share, along)) for x, along in pairs]

        return _VectorLaw(
            functools.partial(self.mean_given_zero, u), part_across, self._used_deviations
        )


def mean_and_error(pattern: Pattern) -> tuple[Formula, Formula]:
    """Return the mean of a product that has a sign or a delta, and an estimate of its error.

    Both read the pattern's own symbols, and each slot's `gross_variance_symbol`. The error grows as
    a sign's variable comes close to being 0, given any others.
    """
    slots, kinds = range(len(pattern.kinds)), pattern.kinds
    scales = [call("sqrt", call("max", gross_variance_symbol(u), _MIN_VARIANCE)) for u in slots]
    rows = _cholesky_rows(
        [
            [
                quotient(
                    pattern.covariance_symbol(u, v), multiply(scales[min(u, v)], scales[max(u, v)])
                )
                for v in slots
            ]
            for u in slots
        ]
    )
    own_noise = _OWN_NOISE_OF_TWO_SIGNS if kinds == (Kind.SIGN,) * 2 else _OWN_NOISE

    def vector(u: int) -> Vector:
        noise = ONE if kinds[u] in rules.SMOOTH_KINDS else multiply(Constant(own_noise), scales[u])
        own_axes = [noise if v == u else ZERO for v in slots if kinds[v] != Kind.POWER]
        return [*(multiply(scales[u], x) for x in rows[u]), *own_axes]

    used_deviations: dict[tuple[Law, int], None] = {}
    law = _VectorLaw(pattern.mean_symbol, vector, used_deviations)

    def mean_of_signs(given: Law, signs: tuple[int, ...]) -> Formula:
        if len(signs) == 4:  # Their integral loses digits if any three lie in one plane.
            for u, v, w in itertools.combinations(signs, 3):
                used_deviations[given.given_zero(u).given_zero(v), w] = None
        return rules.third_rule(given, signs)

    mean = rules.mean_of_product(pattern, law, mean_of_signs)
    return mean, _rounding_error(pattern, law, scales, used_deviations)


def _rounding_error(
    pattern: Pattern,
    law: Law,
    scales: Sequence[Formula],
    used_deviations: Iterable[tuple[Law, int]],
) -> Formula:
    """Return an estimate of the rounding error in a pattern's mean, which used these deviations.
    Each slot's scale is the root of its gross variance."""
    slots, kinds = range(len(pattern.kinds)), pattern.kinds

    def width(given: Law, u: int) -> Formula:
        """Return the root mean square of a variable, as a share of its scale."""
        square = add(given.covariance(u, u), multiply(given.mean(u), given.mean(u)))
        return call("max", quotient(call("sqrt", square), scales[u]), _OWN_NOISE)

    narrowest: Formula = ONE
    for given, u in used_deviations:
        if kinds[u] in rules.SHARP_KINDS:
            narrowest = call("min", narrowest, width(given, u))
    has_four_signs = len(pattern.slots(Kind.SIGN, Kind.ERF)) >= 4
    error = add(
        quotient(Constant(_ROUNDING), narrowest), Constant(has_four_signs * FOUR_SIGNS_ERROR)
    )
    for u in slots:  # Each factor scales the error as it does the product.
        for order in range(1, pattern.exponents[u] + 1):
            error = multiply(error, multiply(Constant(order**0.5), scales[u]))
        if kinds[u] == Kind.SIGN_SLOPE:
            error = quotient(error, multiply(scales[u], width(law, u)))
    return error
