"""A model's ODE and measures as a mapping from their names to SymPy expressions.

All means are taken at once, in the quick terms of `closed_forms`, so a model that is too large is
refused at once. An entry becomes a SymPy expression only when it is asked for.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import sympy

from sgdlimit import checks
from sgdlimit.problem.formulas.tree import nodes
from sgdlimit.problem.language.equations import graph_of, measure_names, parameter_values, tables_of
from sgdlimit.problem.model import Model
from sgdlimit.theory.derivation import rates
from sgdlimit.theory.derivation.conversion import Converter
from sgdlimit.theory.derivation.expansion import PrintedExpansion
from sgdlimit.theory.derivation.latex import layout, system
from sgdlimit.theory.derivation.means import SymbolicMeans
from sgdlimit.theory.derivation.special import Expectation
from sgdlimit.theory.means.closed_forms import rules
from sgdlimit.theory.means.closed_forms.moments import Averaging, Mean
from sgdlimit.theory.means.closed_forms.terms import TooLargeError

MAX_KEYS = 1000
MAX_TERMS = 100_000  # In all integrands together, once they are multiplied out.
MAX_STAGES = 256  # In a table of values over time.
MAX_FACTOR_LENGTH = 100_000  # The operations in a factor that is printed as it stands.
MAX_OPERATIONS = 200_000  # In one entry's closed forms. SymPy builds about 20,000 in a second.
_MAX_PRINTED_KEYS = 20  # With more keys or operations, printing all would be slow and unreadable.
_MAX_PRINTED_OPERATIONS = 500


def _refuse_if(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"{what.format(f'{count:,}')}, and the limit is {limit:,}")


def _take_means(model: Model, expansion: PrintedExpansion) -> dict[str, Mean]:
    """Return the mean for each key, or raise a `TooLargeError` before the costly part."""
    _refuse_if(rates.key_count(model), MAX_KEYS, "its state and its measures have {} entries")
    for name in graph_of(model).tables:
        _refuse_if(len(tables_of(model)[name].value), MAX_STAGES, "a Schedule has {} stages")
    integrands, factors = rates.Integrands(model, expansion), expansion.factors
    too_many_terms = "its equations multiply out to at least {} terms"
    _refuse_if(integrands.products_of_dw(), MAX_TERMS, too_many_terms)
    by_key, count = {}, 0
    for key in rates.keys_of(model):
        by_key[str(key)] = integrand = integrands.integrand(key)
        _refuse_if(count := count + len(integrand), MAX_TERMS, too_many_terms)
    longest = max((formula.length for formula in factors.formulas.items), default=0)
    _refuse_if(longest, MAX_FACTOR_LENGTH, "a part of a line is {} operations long in full")
    averaging = Averaging(factors)
    return {key: averaging.mean(integrand) for key, integrand in by_key.items()}


@functools.lru_cache(maxsize=4096)
def _pattern_length(pattern: rules.Pattern) -> int:
    formula = rules.closed_form(pattern)
    assert formula is not None
    return len(nodes([formula]))


class DerivedODE(Mapping[str, sympy.Expr]):
    """The rate in α of each entry of a model's state, and the value of each of its measures.

    Attributes
    ----------
    model
        The model that was derived.
    parameters
        The model's own number for each symbol of a parameter or of a key such as gamma.
    """

    def __init__(self, model: Model) -> None:
        rates.check_names(model)
        self.model, expansion = model, PrintedExpansion(graph_of(model))
        try:
            self._means = _take_means(model, expansion)
        except TooLargeError as cause:
            raise TooLargeError(
                f"this model is too large to derive: {cause}. Derive one with fewer units, inputs "
                "or bands; sl.drift and sl.integrate have no such limit"
            ) from None
        converter = Converter(model, expansion.factors)
        self.meanings = converter.meanings  # The array and the entry of each symbol so far.
        self._symbolic = SymbolicMeans(expansion.factors, converter)
        self._expressions: dict[str, sympy.Expr] = {}
        self.parameters: dict[sympy.Symbol, float] = {
            converter.symbol(name, *index): float(value)
            for name, values in parameter_values(model).items()
            for index, value in np.ndenumerate(values)
        }
        self._in_front = {*self.parameters, converter.symbol("alpha")}

    def _mean(self, key: str) -> Mean:
        if key not in self._means:
            raise KeyError(f"this ODE has no {key!r}; {checks.suggestion(str(key), self._means)}")
        return self._means[key]

    def operation_count(self, keys: Iterable[str]) -> int:
        """Return about how long these keys' closed forms are, without building them."""
        terms = (term for key in keys for term in self._mean(key).closed)
        return sum(_pattern_length(moment.pattern) for term in terms for moment in term.moments)

    def __getitem__(self, key: str) -> sympy.Expr:
        if key not in self._expressions:
            cause = f"{key} is too long to write out: its closed form has {{}} operations"
            _refuse_if(self.operation_count([key]), MAX_OPERATIONS, cause)
            self._expressions[key] = self._symbolic.expression(self._means[key], self._in_front)
        return self._expressions[key]

    def __contains__(self, key: object) -> bool:
        return key in self._means

    def __iter__(self) -> Iterator[str]:
        return iter(self._means)

    def __len__(self) -> int:
        return len(self._means)

    def __reduce__(self) -> tuple[type["DerivedODE"], tuple[Model]]:
        return DerivedODE, (self.model,)

    def __repr__(self) -> str:
        names = ", ".join(rates.shapes_of(self.model))
        state = "closed" if self.is_closed else "with means left"
        return f"<DerivedODE: {len(self)} entries of {names}; {state}>"

    def __str__(self) -> str:
        """Return a short system as one equation for each key, or say how to read a long one."""
        if len(self) > _MAX_PRINTED_KEYS or self.operation_count(self) > _MAX_PRINTED_OPERATIONS:
            return (
                f"{self!r}\nIt is too long to print in full. Its method latex() gives a compact "
                f"form, and a key such as {next(iter(self))!r} gives one entry."
            )
        measures = measure_names(self.model)
        return "\n".join(
            f"{key} = {value}" if key.split("[")[0] in measures else f"d{key}/dalpha = {value}"
            for key, value in self.items()
        )

    def is_closed_at(self, key: str) -> bool:
        """Return whether this key's expression has no unevaluated mean."""
        left = self._mean(key)._replace(closed={})
        return not self._symbolic.expression(left, self._in_front).has(Expectation)

    @property
    def is_closed(self) -> bool:
        """True if no unevaluated mean is left in any rate or measure."""
        return all(map(self.is_closed_at, self))

    @functools.cached_property
    def _paragraphs(self) -> list[layout.Paragraph]:
        return layout.paragraphs(system.system_of(self))

    def paragraphs(self) -> list[layout.Paragraph]:
        """Return the words and the displayed equations that `latex` is made of."""
        return [*self._paragraphs]

    def latex(self) -> str:
        """Return the whole system as LaTeX for a document's body, which needs only amsmath."""
        return layout.as_latex(self._paragraphs)

    def _repr_latex_(self) -> str:
        return layout.as_one_formula(self._paragraphs)
