"""The derived ODE of a *case* (one model, start and dimension) in MathML, if it is short enough.

In that ODE the learning rate, the noise and the parameters are symbols, so it serves all cases
that differ only in those. Such cases have the same *form*. SymPy is imported only once a model has
proved small enough, and no refusal, failure or slowness of the derivation can cost the report.
"""

import contextlib
import dataclasses
import logging
import signal
from collections.abc import Hashable, Iterator
from html import escape
from typing import NamedTuple

from latex2mathml.converter import convert

from sgdlimit.problem import starts
from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.problem.language.equations import graph_of, own_lines, tables_of
from sgdlimit.problem.language.order import names_read
from sgdlimit.problem.model import Model, bands
from sgdlimit.runs.case import Case
from sgdlimit.theory.derivation.expansion import PrintedExpansion
from sgdlimit.theory.derivation.rates import Integrands
from sgdlimit.theory.means.closed_forms.terms import TooLargeError

_log = logging.getLogger(__name__)

# An ODE is not derived if its model has more fields than this, as `field_count` counts them.
_MAX_FIELDS = 12
# Nor is it if that takes more products of terms. An erf network with p = 8 and k = 4 takes 7,332.
_MAX_PRODUCTS = 10_000
_MAX_ROWS = 50  # An ODE with more rows is derived, but is not shown.
_MAX_CPU_SECONDS = 3.0  # A derivation is then stopped. One that fits the rows takes about a second.


class Equation(NamedTuple):
    """A displayed equation in MathML. The first of its right side's `rows` begins with "="."""

    left: str
    rows: list[str]


class Paragraph(NamedTuple):
    """Some words in HTML, and the equations that follow them."""

    text: str
    equations: list[Equation]


class _OutOfTime(BaseException):
    """A derivation has used up its time. This is no `Exception`, since SymPy would catch that."""


def _has_symbols_for_a(case: Case) -> bool:
    """Return whether the case's ODE holds the second layer a. If not, that is all ones."""
    return "a" in starts.variable_shapes(case.start, case.model)


def model_to_derive(case: Case) -> Model:
    """Return the model whose derived ODE is the case's."""
    model = case.model
    if _has_symbols_for_a(case) and "a(0)" not in own_lines(model):
        # A derivation sees no start, and so would take the second layer a to be all ones. With a
        # line for a(0), it keeps a as symbols, which stand for whatever the start gave.
        model = dataclasses.replace(model, equations=f"{model.equations or ''}\na(0) = ones(p)")
    return model


def form_of(case: Case) -> Hashable:
    """Return a value that two cases share only if they have the same ODE in symbols."""
    model = case.model
    graph, tables, spectrum = graph_of(model), tables_of(model), bands(model)
    reads_t = bool(tables) or "t" in names_read(graph.lines)
    return (
        graph,
        (bool(model.gamma), model.batch > 1, model.momentum > 0, model.spherical),
        _has_symbols_for_a(case),
        (tuple(tables.items()), time_of_alpha(model) if reads_t else None),
        (spectrum.eigenvalues.tobytes(), spectrum.shares.tobytes()),
    )


def field_count(model: Model) -> int:
    """Return p + k, times the number of bands in the inputs' spectrum."""
    return (model.p + model.k) * len(bands(model).shares)


@contextlib.contextmanager
def _cpu_time_limit(seconds: float) -> Iterator[None]:
    """Raise `_OutOfTime` in the main thread once the process has computed for so long."""

    def stop(number: int, frame: object) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGVTALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def _prose(text: str) -> str:
    """Return as HTML a text that has LaTeX between dollar signs."""
    parts = text.split("$")
    return "".join(convert(part) if i % 2 else escape(part) for i, part in enumerate(parts))


def _equation(left: str, rows: list[str]) -> Equation:
    return Equation(convert(left, display="block"), [convert(x, display="block") for x in rows])


def _derive(case: Case) -> list[Paragraph] | None:
    if field_count(case.model) > _MAX_FIELDS:
        return None
    model = model_to_derive(case)
    if Integrands(model, PrintedExpansion(graph_of(model))).products_of_dw() > _MAX_PRODUCTS:
        return None
    from sgdlimit.theory.derivation.ode import DerivedODE

    with _cpu_time_limit(_MAX_CPU_SECONDS):
        paragraphs = DerivedODE(model).paragraphs()
    if sum(len(rows) for _, equations in paragraphs for _, rows in equations) > _MAX_ROWS:
        return None
    return [
        Paragraph(_prose(text), [_equation(*sides) for sides in equations])
        for text, equations in paragraphs
    ]


def typeset(case: Case) -> list[Paragraph] | None:
    """Return the case's true ODE, or None if it is too long or cannot be derived."""
    try:
        return _derive(case)
    except (TooLargeError, _OutOfTime):
        return None
    except Exception as error:  # Even a bug in the derivation must not cost the report.
        _log.warning(f"the report leaves out an ODE, whose derivation failed: {error!r}")
        return None
