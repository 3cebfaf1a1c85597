"""A derived ODE as a system of equations in SymPy, with each name defined once.

There are two ways to write one. The *folded* one has sums over units and named moments. The other
lists the ODE's own entries, and is shorter for a perceptron. The shorter of the two is chosen.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.theory.derivation import rates
from sgdlimit.theory.derivation.latex import naming, tidying
from sgdlimit.theory.derivation.latex.folding import Folding, NotAlikeError, Terms, terms_of
from sgdlimit.theory.derivation.latex.indices import (
    BAND,
    STUDENT,
    TEACHER,
    Equation,
    Mean,
    Rate,
    SymmetricEntry,
    Unit,
    entry,
    in_order,
    leaves,
    name_of,
    new_index,
    subscripts_in,
    unit,
)
from sgdlimit.theory.derivation.latex.integrands import WholeUnits
from sgdlimit.theory.derivation.latex.lines import width
from sgdlimit.theory.derivation.latex.moments import Moment, Moments
from sgdlimit.theory.derivation.latex.notation import Law, Notation, function
from sgdlimit.theory.derivation.latex.printer import Printer
from sgdlimit.theory.derivation.special import Expectation
from sgdlimit.theory.means.closed_forms.terms import Polynomial, TooLargeError

if TYPE_CHECKING:
    from sgdlimit.theory.derivation.ode import DerivedODE

_MAX_UNITS_TO_LIST = 3  # With more, the list of entries is tried only if folding fails.
_MAX_OPERATIONS_TO_LIST = 100_000  # In all entries' closed forms.
_Array: TypeAlias = Mapping[Expr, Terms]  # The terms of each entry, by the entry's own symbol.


class System(NamedTuple):
    """The equations of a derived ODE, in the groups in which they are shown.

    An equation holds for all values of the index letters on its left side. `letters` has the kind
    of units that each letter runs over, and `laws` has the law of each random array, by its name.
    """

    rates: list[Equation]
    measures: list[Equation]
    parts: list[Equation]  # Named parts, the schedule and the like.
    moments: list[Equation]  # In the means and the covariances of their arguments.
    functions: list[Equation]
    letters: dict[Expr, str]
    laws: dict[str, Law]
    notation: Notation
    is_spherical: bool
    positive: Sequence[Expr] = ()  # The parameters that the equations take to be positive.

    @property
    def equations(self) -> list[Equation]:
        return [*self.rates, *self.measures, *self.parts, *self.moments, *self.functions]

    @property
    def has_means_left(self) -> bool:
        return any(equation.right.has(Mean) for equation in self.equations)

    @property
    def length(self) -> float:
        printer = Printer()
        return sum(width(printer(side)) for equation in self.equations for side in equation[:2])


def _powers(term: Expr) -> dict[Expr, Expr]:
    """Return the exponent of each of a product's factors, other than its number."""
    return dict(x.as_base_exp() for x in sympy.Mul.make_args(term) if not x.is_Number)


def _with_common_factors(total: Expr) -> Expr:
    """Return a sum with its terms gathered by their power of γ, or else of the commonest symbol,
    and with the factors that each such group shares written once."""
    powers = [_powers(term) for term in sympy.Add.make_args(total)]
    counts = collections.Counter(
        x for term in powers for x in term if x.is_Symbol and term[x].is_positive
    )
    commonest = max(in_order(counts), key=lambda x: (x.name == "gamma", counts[x]), default=None)
    groups = collections.defaultdict(list)
    for term, own_powers in zip(sympy.Add.make_args(total), powers, strict=True):
        groups[own_powers.get(commonest, 0)].append((term, own_powers))
    gathered = []
    for (first, first_powers), *others in groups.values():
        common = sympy.S.One
        for base in first_powers if others else ():
            exponents = [sympy.S(x.get(base, 0)) for x in (first_powers, *(x for _, x in others))]
            if all(x.is_Rational and x * exponents[0] > 0 for x in exponents):
                common *= base ** min(exponents, key=abs)
        rest = sympy.Add(*(term / common for term in (first, *(x for x, _ in others))))
        numbers = [term.as_coeff_Mul()[0] for term in sympy.Add.make_args(rest)]
        smallest = min(map(abs, numbers))
        number = smallest if all((x / smallest).is_Integer for x in numbers) else 1
        number *= -1 if max(numbers) < 0 else 1
        gathered.append(rest if common == 1 else sympy.Mul(number, common, rest / number))
    return sympy.Add(*gathered)


def _is_small_and_closed(ode: "DerivedODE") -> bool:
    return ode.model.p + ode.model.k <= _MAX_UNITS_TO_LIST and ode.is_closed


def _tidied(ode: "DerivedODE") -> tuple[dict[str, Expr], list[Expr]]:
    """Return the simplified entries, and the parameters that they take to be positive."""
    entries = dict(ode)
    lengths = {
        symbol
        for symbol, (name, indices) in ode.meanings.items()
        if name in ("Q", "P") and len(indices) == 2 and indices[0] == indices[1]
    }
    parameters = {symbol for symbol, value in ode.parameters.items() if value > 0}
    assumed = tidying.deciding_signs(entries.values(), lengths | parameters) - lengths
    tidy = {key: tidying.tidied(x, lengths | assumed) for key, x in entries.items()}
    return tidy, in_order(assumed)


class _Writer:
    """The two ways to write one model's system."""

    def __init__(self, model: Model) -> None:
        self._model, self._expansion = model, WholeUnits(graph_of(model))
        self._notation = Notation(model, self._expansion.factors)
        self._moments = Moments(self._expansion, self._notation)
        counts = {kind: count for kind, count in self._notation.counts.items() if count > 1}
        self._foldings = {
            kinds: Folding({kind: counts[kind] for kind in kinds})
            for size in range(len(counts), -1, -1)
            for kinds in itertools.combinations(counts, size)
        }
        self._factor_terms = functools.cache(self._terms_of_factor)

    # The folded system

    def _is_atom(self, total: Expr) -> bool:
        """Return whether a sum stays whole. One of overlaps, or of several units' variables, is
        multiplied out, since only its terms can be folded."""
        kinds = [x.kind for x in subscripts_in(total)]
        is_one_units = len(kinds) == len({*kinds}) and not total.has(SymmetricEntry)
        return is_one_units or self._notation.is_random(total)

    def _terms_of_factor(self, factor: Expr) -> Terms:
        if factor.is_Add and self._is_atom(factor):
            return [((factor,), 1.0)]
        return terms_of(factor, self._is_atom)

    def _terms(self, integrand: Polynomial) -> Terms:
        terms: Terms = []
        for term, coefficient in self._expansion.over_outcomes(integrand):
            products: Terms = [((), coefficient)]
            for parts in map(self._factor_terms, self._notation.factors_of(term)):
                products = [(x + y, a * b) for x, a in products for y, b in parts]
            terms += products
        return terms

    def _fold_over(self, kinds: tuple[str, ...], array: _Array) -> list[Equation]:
        """Return an equation for each value of the subscripts that are not units of these kinds."""
        rows: dict[Expr, dict[tuple[Unit, ...], Terms]] = collections.defaultdict(dict)
        index_at = functools.cache(lambda place, kind: new_index(kind))
        for left, terms in array.items():
            subscripts = list(getattr(left, "indices", ()))
            places = [n for n, x in enumerate(subscripts) if getattr(x, "kind", None) in kinds]
            units = tuple(subscripts[n] for n in places)
            for n in places:
                subscripts[n] = index_at(n, subscripts[n].kind)
            general = left.func(left.base, *subscripts) if subscripts else left
            rows[general][units] = terms
            if STUDENT in kinds and isinstance(left, SymmetricEntry) and len(units) > 1:
                rows[general][*units[:-2], units[-1], units[-2]] = terms  # Q is symmetric.
        equations = []
        for left, entries in rows.items():
            indices = [x for x in getattr(left, "indices", ()) if getattr(x, "kind", None) in kinds]
            right = self._foldings[kinds].fold(entries, indices, self._moments)
            equations.append(Equation(left, _with_common_factors(right)))
        return equations

    def _fold(self, array: _Array) -> list[Equation]:
        """Return an array's equations, with sums over as many kinds of units as are alike."""
        for kinds in filter(None, self._foldings):
            with contextlib.suppress(NotAlikeError):
                return self._fold_over(kinds, array)
        return self._fold_over((), array)

    def _growth(self, student: Expr) -> Expr:
        """Return the symbol for the rate of a student's squared length, before the sphere."""
        return entry(self._notation.letter("kappa"), student)

    def _overlaps_from_bands(self) -> list[Equation]:
        notation, equations = self._notation, []
        for block, kinds in ("Q", [STUDENT] * 2), ("M", [STUDENT, TEACHER]), ("P", [TEACHER] * 2):
            units = [new_index(x) if notation.counts[x] > 1 else unit(x, 0) for x in kinds]
            band = new_index(BAND)
            part = notation.band_number("band_eigenvalue", band) * notation.overlap(
                block, band, *units
            )
            total = sympy.Sum(part, (band, 0, notation.counts[BAND] - 1))
            equations.append(Equation(notation.overlap(block, *units), total))
        return equations

    def folded(self) -> System:
        model, notation = self._model, self._notation
        integrands, has_bands = rates.Integrands(model, self._expansion), notation.counts[BAND] > 0
        overlaps = ("Q_band", "M_band") if has_bands else ("Q", "M")
        arrays: dict[str, dict[Expr, Terms]] = collections.defaultdict(dict)
        for key in rates.keys_of(model):
            if not (has_bands and key.name in ("Q", "M")):
                left = notation.left_side(key)
                arrays[key.name][left] = terms = self._terms(integrands.unprojected(key))
                if model.spherical and key.name in overlaps:
                    students = (x for x in left.indices if x.kind == STUDENT)
                    terms += [((self._growth(student), left), -0.5) for student in students]
        names = sorted(arrays, key=lambda name: name not in overlaps)
        by_name = {name: self._fold(arrays[name]) for name in names}
        parts = self._overlaps_from_bands() if has_bands else []
        if model.spherical:
            growths = {j: self._terms(integrands.growth(j)) for j in range(model.p)}
            parts[:0] = self._fold({self._growth(unit(STUDENT, j)): growths[j] for j in growths})
        return self._system(by_name, parts)

    # The list of entries

    def listed(self, ode: "DerivedODE") -> System:
        notation = self._notation
        if (count := ode.operation_count(ode)) > _MAX_OPERATIONS_TO_LIST:
            raise TooLargeError(
                f"this ODE is too long to typeset: its closed forms have {count:,} operations, and "
                f"the limit is {_MAX_OPERATIONS_TO_LIST:,}. Derive a model with fewer units"
            )

        @functools.cache
        def indexed(part: Expr) -> Expr:
            if part in ode.meanings:
                return notation.symbol(ode.meanings[part].name, *ode.meanings[part].indices)
            if isinstance(part, Expectation):
                return Mean(indexed(part.integrand))
            return naming.rebuilt(part, [*map(indexed, part.args)])

        entries, assumed = _tidied(ode) if _is_small_and_closed(ode) else (dict(ode), [])
        by_name = collections.defaultdict(list)
        for key in rates.keys_of(self._model):
            left = notation.left_side(key)
            by_name[key.name].append(Equation(left, indexed(entries[str(key)])))
        return self._system(by_name, [])._replace(positive=[*map(indexed, assumed)])

    # What the folded system and the list of entries share

    def _definitions(self, equations: Sequence[Equation]) -> list[Equation]:
        """Return the definitions of the schedule, the tables, t and xx, where the equations read
        those directly or through another definition."""
        definitions: dict[Expr, Equation] = {}
        waiting = [equation.right for equation in equations]
        while waiting:
            for leaf in in_order(leaves(waiting.pop()) - definitions.keys()):
                if (value := self._notation.definition(name_of(leaf))) is not None:
                    folds = subscripts_in(value)
                    (definitions[leaf],) = (
                        self._fold({leaf: self._factor_terms(value)})
                        if folds
                        else [Equation(leaf, value)]
                    )
                    waiting.append(value)
        return [*definitions.values()]

    def _functions(self, equations: Iterable[Equation]) -> list[Equation]:
        sides = (x for equation in equations for x in equation[1:] if x is not None)
        names = sorted({call.name for side in sides for call in side.atoms(AppliedUndef)})
        u = entry(self._notation.letter("u") + "{}")
        values = {name: self._notation.function_definition(name, u) for name in names}
        return [Equation(function(x)(u), values[x]) for x in names if values[x] is not None]

    def _system(self, by_name: Mapping[str, list[Equation]], parts: list[Equation]) -> System:
        notation, measures = self._notation, measure_names(self._model)
        state = [
            Equation(Rate(left), right)
            for name, equations in by_name.items() if name not in measures
            for left, right, _ in equations
        ]  # fmt: skip
        main = [*state, *(equation for name in measures for equation in by_name[name])]
        parts = parts + self._definitions([*main, *parts])
        calls = {x.func for equation in (*main, *parts) for x in equation.right.atoms(Moment)}
        moments = self._moments.definitions(calls)
        functions = self._functions([*main, *parts, *moments])
        short, named = naming.with_parts_named([*main, *parts], notation)
        letters = naming.Letters(notation)
        short, named = [*map(letters, short)], [*map(letters, named)]
        read = {name_of(x) for equation in (*short, *named) for x in leaves(equation.right)}
        return System(
            rates=short[: len(state)],
            measures=short[len(state) : len(main)],
            parts=short[len(main) :] + named,
            moments=naming.with_calls_shortened(moments, "Gamma", notation),
            functions=naming.with_calls_shortened(functions, "phi", notation),
            letters=letters.kinds,
            laws={name: law for name, law in notation.laws.items() if name in read},
            notation=notation,
            is_spherical=self._model.spherical,
        )


def system_of(ode: "DerivedODE") -> System:
    """Return the folded system or the list of entries, whichever serves better.

    The list is chosen if folding takes too long. Unless it is too long itself, it is also chosen if
    only the folded system leaves a mean, or if the model is small and the list is the shorter.
    """
    writer = _Writer(ode.model)
    try:
        folded = writer.folded()
    except TooLargeError:
        return writer.listed(ode)
    with contextlib.suppress(TooLargeError):
        if ode.is_closed and folded.has_means_left:
            return writer.listed(ode)
        if _is_small_and_closed(ode):
            return min(folded, writer.listed(ode), key=lambda system: system.length)
    return folded
