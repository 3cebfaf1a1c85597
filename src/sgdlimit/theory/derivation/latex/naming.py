"""Giving names to the parts of some equations that are long or repeated, and letters to indices."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import sympy
from sympy import Expr
from sympy.core.function import Application

from sgdlimit.theory.derivation.latex.indices import (
    BAND,
    STUDENT,
    TEACHER,
    Equation,
    Index,
    Mean,
    SymmetricEntry,
    Unit,
    entry,
    name_of,
    new_index,
    subscripts_in,
)
from sgdlimit.theory.derivation.latex.lines import has_many_cases, width
from sgdlimit.theory.derivation.latex.moments import Moment
from sgdlimit.theory.derivation.latex.notation import Notation
from sgdlimit.theory.derivation.latex.printer import Printer

_MAX_CALL_WIDTH = 20  # In em. No row can break inside a call, or under a root.
_MIN_WIDTH = 6  # A repeated part is named only if it is wider than this.
_MIN_SAVING = 18  # And only if its repeats are together wider than this.
_MAX_CASE_WIDTH = 7  # A wider part of one case of a `Piecewise` is named.
_PART_LETTERS = {False: "ABDFGH", True: "VXYZ"}  # By whether the part changes with the sample.
_INDEX_LETTERS = {STUDENT: "jlmni", TEACHER: "rsq", BAND: "bc"}


def _is_leaf(expression: Expr) -> bool:
    return not expression.args or isinstance(expression, sympy.Indexed)


def rebuilt(expression: Expr, arguments: Sequence[Expr]) -> Expr:
    """Return an expression with new arguments."""
    if tuple(arguments) == expression.args:
        return expression
    if isinstance(expression, sympy.asin | sympy.Max | sympy.Min):  # These are slow to simplify.
        return expression.func(*arguments, evaluate=False)
    return expression.func(*arguments)


class _Parts:
    """One pass that names the long or repeated parts of some equations. `new_name` returns the next
    name, given whether the part is random and whether it has indices."""

    def __init__(self, notation: Notation, new_name: Callable[[bool, bool], str]) -> None:
        self._notation, self._new_name, self._print = notation, new_name, Printer()
        self._indices = functools.cache(lambda kind, place: new_index(kind))
        self._uses: collections.Counter[Expr] = collections.Counter()
        self._names: dict[Expr, str] = {}
        self._random_names: set[str] = set()
        self._general = functools.cache(self._with_own_indices)
        self._has_mean = functools.cache(self._contains_mean)
        self.shortened = functools.cache(self._shorten)
        self.definitions: dict[bool, list[Equation]] = {False: [], True: []}

    def _with_own_indices(self, part: Expr) -> tuple[Expr, list[Expr], list[Expr]]:
        """Return a part rewritten in the indices that all parts share, so that equal parts look the
        same. Return those indices too, and then the ones that they replaced."""
        had = sorted((x for x in subscripts_in(part) if isinstance(x, Index)), key=name_of)
        own = [self._indices(x.kind, place) for place, x in enumerate(had)]
        return part.xreplace(dict(zip(had, own, strict=True))), own, had

    def _contains_mean(self, part: Expr) -> bool:
        return isinstance(part, Mean | Moment) or any(map(self._has_mean, part.args))

    def count(self, part: Expr) -> None:
        if _is_leaf(part):
            return
        general = part if self._has_mean(part) else self._general(part)[0]
        self._uses[general] += 1
        if self._uses[general] == 1 or part.is_Mul:  # A product is never named for being repeated.
            for argument in part.args:
                self.count(argument)

    def _named(self, part: Expr) -> Expr:
        general, own, had = self._general(part)
        if general not in self._names:
            entries = general.atoms(sympy.Symbol)
            is_random = self._notation.is_random(general) or any(
                x.name in self._random_names for x in entries
            )
            self._names[general] = name = self._new_name(is_random, bool(own))
            self._random_names |= {name} if is_random else set()
            self.definitions[is_random].append(Equation(entry(name, *own), general))
        return entry(self._names[general], *had)

    def _width(self, part: Expr) -> float:
        return width(self._print(part))

    def _shorten(self, part: Expr) -> Expr:
        if _is_leaf(part):
            return part
        arguments = map(self.shortened, part.args)
        short = rebuilt(part, [self._named(x) if has_many_cases(x) else x for x in arguments])
        if not isinstance(part, Expr):  # It is a case or a condition, and shares its row.
            is_long = (isinstance(x, Expr) and self._width(x) > _MAX_CASE_WIDTH for x in short.args)
            return rebuilt(short, [self._named(x) if next(is_long) else x for x in short.args])
        if part.is_Mul or isinstance(part, Mean):
            return short
        is_breakable = short.is_Pow and short.exp.is_Integer and short.exp > 0
        while isinstance(short, Application | sympy.Pow) and not is_breakable:
            long = [x for x in short.args if isinstance(x, Expr) and not _is_leaf(x)]
            if not long or self._width(short) <= _MAX_CALL_WIDTH:
                break
            widest = max(long, key=self._width)
            short = rebuilt(short, [self._named(x) if x == widest else x for x in short.args])
        if self._has_mean(part) or (repeats := self._uses[self._general(part)[0]] - 1) < 1:
            return short
        size = self._width(short)
        return self._named(short) if size > _MIN_WIDTH and size * repeats > _MIN_SAVING else short


def with_parts_named(
    equations: Sequence[Equation], notation: Notation
) -> tuple[list[Equation], list[Equation]]:
    """Return the equations with some parts named, and the definitions of those names.

    A few names are letters of their own. If there are more, they are numbered.
    """
    numbers = {False: itertools.count(1), True: itertools.count(1)}
    letters = {x: [*filter(notation.is_free, _PART_LETTERS[x])] for x in numbers}
    counts: dict[bool, int] = {}

    def new_name(is_random: bool, has_indices: bool) -> str:
        number = next(numbers[is_random])
        if counts and counts[is_random] <= len(letters[is_random]):
            return letters[is_random][number - 1] + "{}"
        letter = notation.letter(_PART_LETTERS[is_random][0])
        return f"{letter}^{{({number})}}" if has_indices else f"{letter}_{{{number}}}"

    while True:  # The first pass only counts the names, unless they are many.
        parts = _Parts(notation, new_name)
        for equation in equations:
            parts.count(equation.right)
        short = [x._replace(right=parts.shortened(x.right)) for x in equations]
        now = {x: len(parts.definitions[x]) for x in numbers}
        fits = all(now[x] <= len(letters[x]) for x in now)
        if counts or not any(now.values()) or not fits:
            return short, parts.definitions[True] + parts.definitions[False]
        counts, numbers = now, {x: itertools.count(1) for x in numbers}


def with_calls_shortened(
    equations: Sequence[Equation], letter: str, notation: Notation
) -> list[Equation]:
    """Return some definitions with their long parts named, and then the definitions of those names.
    Each name is the `letter` with a number."""
    numbers = itertools.count(1)
    parts = _Parts(notation, lambda *_: f"{notation.letter(letter)}_{{{next(numbers)}}}")
    for equation in equations:
        parts.count(equation.right)
    short = [x._replace(right=parts.shortened(x.right)) for x in equations]
    return short + parts.definitions[False]


class Letters:
    """Puts letters in place of indices, and integers in place of units. A model's only student or
    teacher needs no subscript. `kinds` has the kind of each letter that has been used."""

    def __init__(self, notation: Notation) -> None:
        self._notation = notation
        self.kinds: dict[Expr, str] = {}
        self._lettered = functools.cache(self._with_letters)

    def __call__(self, equation: Equation) -> Equation:
        letters = self._extended({}, subscripts_in(equation.left))
        left, right = (self._lettered(side, letters) for side in equation[:2])
        return equation._replace(left=left, right=right)

    def _all_letters(self, kind: str) -> Iterator[Expr]:
        stems = [*filter(self._notation.is_free, _INDEX_LETTERS[kind])]
        primed = (x + "'" * n for n in itertools.count(1) for x in _INDEX_LETTERS[kind])
        return (sympy.Symbol(name, integer=True) for name in itertools.chain(stems, primed))

    def _extended(
        self, letters: Mapping[Expr, Expr], subscripts: Sequence[Expr]
    ) -> tuple[tuple[Expr, Expr], ...]:
        letters = dict(letters)
        for index in (x for x in subscripts if isinstance(x, Index)):
            unused = (x for x in self._all_letters(index.kind) if x not in letters.values())
            letters[index] = next(unused)
            self.kinds[letters[index]] = index.kind
        return tuple(letters.items())

    def _with_letters(self, part: Expr, letters: tuple[tuple[Expr, Expr], ...]) -> Expr:
        if isinstance(part, Unit | Index):
            return sympy.Integer(part.number) if isinstance(part, Unit) else dict(letters)[part]
        if isinstance(part, sympy.Indexed):
            kept = [self._lettered(x, letters) for x in part.indices if not self._is_only_one(x)]
            if isinstance(part, SymmetricEntry) and len(kept) > 1:
                return SymmetricEntry(part.base, *kept)
            return entry(name_of(part), *kept)
        if isinstance(part, sympy.Sum):
            letters = self._extended(dict(letters), part.variables)
        return rebuilt(part, [self._lettered(x, letters) for x in part.args])

    def _is_only_one(self, subscript: Expr) -> bool:
        is_unit = isinstance(subscript, Unit) and subscript.kind != BAND
        return is_unit and self._notation.counts[subscript.kind] == 1
