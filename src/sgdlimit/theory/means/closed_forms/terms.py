"""Sums of products, and their algebra. An integrand is expanded into such a sum.

A `Term` refers to its factors by their numbers in the tables of `factors.py`, so that terms are
quick to multiply and to compare. Two rules keep a term short. The square of a sign is 1. And of the
indicators of one discrete draw's outcomes, each is its own square, and any two multiply to 0.
"""

import enum
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

# The most terms in one product as it is multiplied out, and in all parts of one expansion together.
MAX_TERMS = 50_000
_ROUNDING = 1e-15  # Two coefficients cancel if their sum is below this share of either.
K = TypeVar("K", bound=Hashable)


class TooLargeError(ValueError):
    """The closed form would take too long to derive."""


class Kind(enum.IntEnum):
    """The kind of a factor that changes from sample to sample. Here σ(u) is erf(u/√2)."""

    EXP = enum.auto()  # exp(u), for a linear form u.
    ERF_SLOPE = enum.auto()  # σ′(u).
    SIGN_SLOPE = enum.auto()  # 2δ(u), the slope of sign(u).
    POWER = enum.auto()  # One of the sample's normals. A power repeats it.
    ERF = enum.auto()  # σ(u).
    SIGN = enum.auto()  # sign(u).
    UNIFORM = enum.auto()  # A uniform draw.
    UNREACHED = enum.auto()  # A formula that is none of these, such as tanh(h[0]).


class Factor(NamedTuple):
    kind: Kind
    number: int  # Its place in `Factors.formulas` if it is uniform or unreached, else in `forms`.


class Outcome(NamedTuple):
    """The indicator that a discrete draw has one of its outcomes."""

    draw: int
    number: int


class Term(NamedTuple):
    """A product without its coefficient. Its tuples are sorted, and may have repeats."""

    state_factors: tuple[int, ...] = ()  # The numbers of formulas that no sample changes.
    factors: tuple[Factor, ...] = ()  # All random factors other than signs and outcomes.
    signs: frozenset[int] = frozenset()  # The numbers of the forms whose signs it has.
    outcomes: frozenset[Outcome] = frozenset()

    @property
    def is_random(self) -> bool:
        return bool(self.factors or self.signs or self.outcomes)

    @property
    def is_reached(self) -> bool:
        return not self.factors or self.factors[-1].kind != Kind.UNREACHED

    def times(self, other: "Term") -> "Term | None":
        """Return the product, or None if it is 0."""
        outcomes = self.outcomes | other.outcomes
        if self.outcomes and len({outcome.draw for outcome in outcomes}) < len(outcomes):
            return None
        return Term(
            tuple(sorted(self.state_factors + other.state_factors)),
            tuple(sorted(self.factors + other.factors)),
            self.signs ^ other.signs,
            outcomes,
        )


def collected(terms: Iterable[tuple[K, float]]) -> dict[K, float]:
    """Add up the coefficients of equal terms, and leave out those that cancel."""
    totals: dict[K, float] = {}
    for term, coefficient in terms:
        total = totals.get(term, 0.0) + coefficient
        totals[term] = 0.0 if abs(total) < _ROUNDING * abs(coefficient) else total
    return {term: total for term, total in totals.items() if total}


class Polynomial:
    """A sum of terms with numbers as their coefficients. It never changes, and iterating over it
    gives each term with its coefficient."""

    def __init__(self, terms: Iterable[tuple[Term, float]] = ()) -> None:
        self.coefficients: Mapping[Term, float] = collected(terms)

    def __iter__(self) -> Iterator[tuple[Term, float]]:
        return iter(self.coefficients.items())

    def __len__(self) -> int:
        return len(self.coefficients)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.coefficients == other.coefficients

    def __hash__(self) -> int:
        return hash(frozenset(self))

    def __repr__(self) -> str:
        return f"Polynomial({list(self)})"

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return total([self, other])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * -1

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        if not isinstance(other, Polynomial):
            return Polynomial((term, coefficient * other) for term, coefficient in self)
        if len(self) * len(other) > MAX_TERMS:
            raise TooLargeError(f"a product would have over {MAX_TERMS:,} terms")
        products = ((left.times(right), x * y) for left, x in self for right, y in other)
        return Polynomial((term, coefficient) for term, coefficient in products if term)

    @property
    def is_random(self) -> bool:
        return any(term.is_random for term in self.coefficients)

    @property
    def is_reached(self) -> bool:
        """True if no term has a factor of the kind `UNREACHED`."""
        return all(term.is_reached for term in self.coefficients)

    def part(self, is_kept: Callable[[Term], bool]) -> "Polynomial":
        """Return the sum of the terms that `is_kept` accepts."""
        return Polynomial((term, coefficient) for term, coefficient in self if is_kept(term))

    def given_sign(self, form: int, sign: int) -> "Polynomial":
        """Return the polynomial in the case that the form of this number has this sign."""
        return Polynomial(
            (term._replace(signs=term.signs - {form}), x * sign if form in term.signs else x)
            for term, x in self
        )

    def given_outcome(self, outcome: Outcome) -> "Polynomial":
        """Return the polynomial in the case that a discrete draw has this outcome."""
        return Polynomial(
            (term._replace(outcomes=term.outcomes - {outcome}), coefficient)
            for term, coefficient in self
            if all(other == outcome or other.draw != outcome.draw for other in term.outcomes)
        )


def single(term: Term, coefficient: float = 1.0) -> Polynomial:
    return Polynomial([(term, coefficient)])


def constant(value: float) -> Polynomial:
    return single(Term(), value)


def total(polynomials: Iterable[Polynomial]) -> Polynomial:
    return Polynomial(entry for polynomial in polynomials for entry in polynomial)
