"""A model's formulas in indexed symbols, with the law of those that are new in each sample.

Unlike the ODE's own entries, these keep the activations, the schedule and the like under their
names, and `definition` says what each name stands for.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sympy
from sympy import Expr

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import entrywise
from sgdlimit.problem.formulas.algebra import call
from sgdlimit.problem.formulas.tree import Call, Symbol, nodes, substitute
from sgdlimit.problem.language.axes import measure_dims, variable_dims
from sgdlimit.problem.language.equations import graph_of, measure_names, own_lines
from sgdlimit.problem.model import Model
from sgdlimit.theory.derivation.conversion import OPERATIONS, Converter
from sgdlimit.theory.derivation.latex.indices import (
    BAND,
    STUDENT,
    TEACHER,
    SymmetricEntry,
    delta,
    entry,
    leaves,
    name_of,
    unit,
)
from sgdlimit.theory.derivation.latex.integrands import fixed_chances
from sgdlimit.theory.derivation.latex.printer import BAND_MARK, name_in_latex
from sgdlimit.theory.derivation.rates import Key, band_count, shapes_of
from sgdlimit.theory.means.closed_forms.factors import Factors, symbol_and_place
from sgdlimit.theory.means.closed_forms.terms import Factor, Kind, Term

FIELD, NORMAL, UNIFORM, BERNOULLI = "field", "normal", "uniform", "bernoulli"
_PLAIN = ""  # The kind of an axis that runs over no units.
_BLOCKS = {"Q": (STUDENT, STUDENT), "M": (STUDENT, TEACHER), "P": (TEACHER, TEACHER)}
_FIELDS = {"h": STUDENT, "z": TEACHER}
_DRAW_LETTERS = {NORMAL: "xi", UNIFORM: "U", BERNOULLI: "chi"}
_FUNCTIONS = {Kind.EXP: "exp", Kind.ERF: "normal_erf", Kind.ERF_SLOPE: "bell", Kind.SIGN: "sign"}
_WRITTEN_OUT = "negative", "stop_gradient", "sqrt"
# The functions that a reader may not know, or may know with another scale.
_TO_DEFINE = "relu", "softplus", "log_softplus", "sigmoid", "sech2", "normal_erf", "bell"


class Law(NamedTuple):
    """The law of a random array's entries. Arrays with different `source`s are independent."""

    family: str
    source: str
    chance: Expr | None = None


def function(name: str) -> type[sympy.Function]:
    """Return the operation of this name as a function that SymPy does not rewrite."""
    return sympy.Function(name, real=True)  # type: ignore[no-any-return]


class Notation(Converter):
    """A `Converter` whose symbols are `Indexed`. `counts` has the number of units of each kind, and
    `laws` has the law of each random array so far, by its name."""

    def __init__(self, model: Model, factors: Factors) -> None:
        graph = graph_of(model)
        self.counts = {STUDENT: model.p, TEACHER: model.k, BAND: band_count(model)}
        self.laws = {"zeta": Law(NORMAL, "zeta")}
        self.has_several_inputs = sum(fresh.size for fresh in graph.inputs) > 1
        self._results, self._measures = shapes_of(model), measure_names(model)
        self.kinds = functools.cache(self._axis_kinds)
        self._draw_kind = functools.cache(self._guess_kind)
        self._fixed_chances = fixed_chances(graph)
        # The default line y adds noise of the variance `noise`. Other lines can give it any role.
        self.has_default_label = "y" in graph.lines and "y" not in own_lines(model)
        self._of_time = ["schedule", "t", *(name for name in graph.tables if name.isidentifier())]
        named = [*self._of_time, "xx", "band_eigenvalue", "band_share"]
        # On the sphere Q_jj is 1. It stays a symbol here, so that it is like Q's other entries.
        super().__init__(dataclasses.replace(model, spherical=False), factors, named)

    def is_free(self, name: str) -> bool:
        """Return whether the model has nothing of this name."""
        return name not in {*self._shapes, *self._results, *self._graph.tables}

    def letter(self, name: str) -> str:
        """Return a Latin or Greek letter in LaTeX, with a tilde if the model has taken that
        name."""
        latex = name if len(name) == 1 else "\\" + name
        return latex if self.is_free(name) else rf"\tilde{{{latex}}}"

    # Symbols

    def _guess_kind(self, name: str, length: int) -> str:
        """Return what an array's last axis runs over. A wrong guess only lengthens the text."""
        p, k = self._graph.p, self._graph.k
        if length == p == k:
            weights = {"h", "z", *(overlap.name for overlap in self._graph.overlaps)}
            readers = (x.symbols for x in nodes(self._graph.all_formulas) if name in x.symbols)
            first = min((x for x in readers if x & weights), key=len, default=weights)
            return STUDENT if first & weights == {"h"} else TEACHER
        return {p: STUDENT, k: TEACHER}.get(length, _PLAIN)

    def _axis_kinds(self, name: str) -> tuple[str, ...]:
        """Return the kind of units along each axis of a variable, a measure or a parameter."""
        graph, shape = self._graph, (self._results | self._shapes)[name]
        kinds = [_PLAIN] * len(shape)
        is_measure = name in graph.lines and name not in graph.first_values
        if name in graph.first_values or is_measure:
            dims = (measure_dims if is_measure else variable_dims)(graph, name)
            kinds = [{STUDENT: STUDENT, TEACHER: TEACHER}.get(x.rstrip("2"), _PLAIN) for x in dims]
        if kinds and not any(kinds) and not is_measure:
            kinds[-1] = self._guess_kind(name, shape[-1])
        return tuple(kinds)

    def symbol(self, name: str, *indices: int) -> Expr:
        """Return an array's entry, from its name and its indices in the ODE's own symbols."""
        block, field = name.removesuffix("_band"), name.rstrip("_").removesuffix("_band")
        by_band = [BAND] if self.counts[BAND] and "_band" in name else []
        if block in _BLOCKS and (by_band or block == name) and len(indices) > 1:
            return self.overlap(block, *_subscripts([*by_band, *_BLOCKS[block]], indices))
        if name in self._shapes:
            shown = {"noise": self.letter("Delta"), "P": r"\mathrm{P}"}.get(name, name)
            return entry(shown, *_subscripts(self.kinds(name), indices))
        if field in _FIELDS:
            name = field + BAND_MARK * len(by_band)
            self.laws[name] = Law(FIELD, FIELD)
            kinds = [*by_band, *[_PLAIN] * self.has_several_inputs, _FIELDS[field]]
            return entry(name, *_subscripts(kinds, indices))
        if name in ("band_eigenvalue", "band_share") and indices:
            return self.band_number(name, unit(BAND, *indices))
        if indices:  # All draws with one law are numbered in turn.
            law = NORMAL if name.startswith("xi") else UNIFORM
            draws = (x for x, own_law in self._graph.draws.items() if own_law == law)
            places = ((draw, place) for draw in draws for place in range(draw.size))
            return self._draw_entry(law, *next(itertools.islice(places, indices[0], None)))
        return entry(name)

    def left_side(self, key: Key) -> Expr:
        """Return a key's symbol. A measure gets a bar if another symbol has its name."""
        if key.name not in self._measures:
            return self.symbol(key.name, *key.indices)
        is_taken = key.name in (*_BLOCKS, *_FIELDS, "zeta", "xx", *self._of_time, *self._shapes)
        name = rf"\overline{{{name_in_latex(key.name)}}}" if is_taken else key.name
        return entry(name, *_subscripts(self.kinds(key.name), key.indices))

    def overlap(self, block: str, *subscripts: Expr) -> Expr:
        """Return an entry of Q, M or P. A third subscript, before the others, is a band."""
        whole = entry(block + BAND_MARK * (len(subscripts) > 2), *subscripts)
        return whole if block == "M" else SymmetricEntry(whole.base, *subscripts)

    def band_number(self, name: str, band: Expr) -> Expr:
        return entry(self.letter("lambda" if name == "band_eigenvalue" else "rho"), band)

    def _draw_entry(self, family: str, draw: Symbol, place: int, chance: Expr = None) -> Expr:
        law, letter = self._graph.draws[draw], self.letter(_DRAW_LETTERS[family])
        alike = [x for x in self._graph.draws if self._graph.draws[x] == law]
        name = f"{letter}^{{({alike.index(draw) + 1})}}" if len(alike) > 1 else f"{letter}{{}}"
        self.laws[name] = Law(family, draw.name, chance)
        return entry(
            name, *_subscripts([self._draw_kind(draw.name, draw.size)], [place] * (draw.size > 1))
        )

    # Functions

    def _apply(self, node: Call, operands: list[Expr]) -> Expr:
        if node.name == entrywise.BERNOULLI:
            draw, place = symbol_and_place(node.operands[1]) or (None, 0)
            if draw in self._fixed_chances:
                clipped = call("min", call("max", self._fixed_chances[draw], 0), 1)
                return self._draw_entry(BERNOULLI, draw, place, self(clipped))
            return function("step")(operands[0] - operands[1])
        if node.name == "chain":
            return sympy.Mul(*operands)
        sigma = self._graph.activation_of(node)
        is_named = len(operands) == 1 and node.name not in _WRITTEN_OUT
        if (is_named and self.is_random(*operands)) or (sigma and not isinstance(sigma, str)):
            return function(node.name)(*operands)
        value = super()._apply(node, operands)
        if isinstance(value, sympy.Max | sympy.Min):  # SymPy would compare the operands again.
            return function(value.func.__name__.lower())(*value.args)
        return value

    def factors_of(self, term: Term) -> list[Expr]:
        """Return each factor of a term."""
        formulas, draws = self._factors.formulas, self._factors.draws
        parts = [self(formulas[number]) for number in term.state_factors]
        parts += [self(draws[draw].indicators[number]) for draw, number in sorted(term.outcomes)]
        for kind, number in [*term.factors, *(Factor(Kind.SIGN, x) for x in sorted(term.signs))]:
            if kind in (Kind.UNIFORM, Kind.UNREACHED):
                parts.append(self(formulas[number]))
            elif kind == Kind.POWER:
                parts.append(self.form(number))
            else:
                parts.append(function(_FUNCTIONS[kind])(self.form(number)))
                parts += [sympy.sqrt(2 / sympy.pi)] * (kind == Kind.ERF_SLOPE)
        return parts

    def function_definition(self, name: str, argument: Expr) -> Expr | None:
        """Return what a function stands for, or None if it is well known or is Python's."""
        zeta = self._graph.label_noise
        sigma = self._graph.activation_of(call(name, zeta))
        if not isinstance(sigma, str):
            return OPERATIONS[name](argument) if name in _TO_DEFINE else None
        formula = substitute(activations.derivative(sigma, name.count("'")), Symbol("x"), zeta)
        value = Converter(self._model, self._factors)(formula)
        return value.xreplace({entry(zeta.name): argument})

    def definition(self, name: str) -> Expr | None:
        """Return what xx or a function of the time stands for, or None for any other name."""
        is_defined = name in self._of_time or (name == "xx" and self.counts[BAND])
        return self._definition(name) if is_defined else None

    # The sample's law

    def random_leaves(self, expression: Expr) -> list[Expr]:
        return [leaf for leaf in leaves(expression) if name_of(leaf) in self.laws]

    def is_random(self, expression: Expr) -> bool:
        return bool(self.random_leaves(expression))

    def input_of(self, leaf: Expr) -> Expr | None:
        """Return which of several inputs a field belongs to, or None for anything else."""
        is_numbered = self.has_several_inputs and self.laws[name_of(leaf)].family == FIELD
        return leaf.indices[-2] if is_numbered else None

    def source_of(self, leaf: Expr) -> tuple[str, Expr | None]:
        """Return something that two random symbols share unless they are independent."""
        return self.laws[name_of(leaf)].source, self.input_of(leaf)

    def covariance(self, first: Expr, second: Expr) -> Expr:
        """Return the covariance of two normal symbols, whose subscripts may be indices."""
        if self.source_of(first) != self.source_of(second):
            return sympy.S.Zero
        if self.laws[name_of(first)].family != FIELD:
            return sympy.S.One if first == second else delta(*first.indices, *second.indices)
        pair = sorted([first, second], key=name_of)
        block = {"hh": "Q", "hz": "M", "zz": "P"}["".join(name_of(x)[0] for x in pair)]
        units = [x.indices[-1] for x in pair]
        bands = [x.indices[0] for x in pair if BAND_MARK in name_of(x)]
        if not bands:
            return self.overlap(block, *units)
        eigenvalue = self.band_number("band_eigenvalue", bands[0])
        is_one_band = delta(*bands) if len(bands) > 1 else 1
        return is_one_band * eigenvalue * self.overlap(block, bands[0], *units)


def _subscripts(kinds: Sequence[str], indices: Iterable[int]) -> list[Expr]:
    pairs = zip(kinds, indices, strict=False)  # A draw of one number has a kind, but no index.
    return [unit(kind, int(n)) if kind else sympy.Integer(int(n)) for kind, n in pairs]
