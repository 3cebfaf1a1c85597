"""A system of equations as paragraphs, and those as LaTeX for a paper or for a notebook."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import sympy
from sympy.core.function import Application

from sgdlimit.theory.derivation.latex.indices import (
    BAND,
    KINDS,
    STUDENT,
    TEACHER,
    Equation,
    leaves,
    name_of,
)
from sgdlimit.theory.derivation.latex.lines import LineBreaker, width
from sgdlimit.theory.derivation.latex.moments import Moment
from sgdlimit.theory.derivation.latex.notation import BERNOULLI, FIELD, NORMAL, UNIFORM
from sgdlimit.theory.derivation.latex.printer import BAND_MARK, MEAN, Printer, name_in_latex
from sgdlimit.theory.derivation.latex.system import System

_PAGE_WIDTH = 32.5  # In em. The text of LaTeX's article is 32.9 to 34.5 wide, by its font's size.
_MAX_NOTEBOOK_ROWS = 150  # MathJax takes seconds for more.
_NOTEBOOK_COLUMNS = 90
_INDENT = r"\quad {}"
_SPECIAL_FUNCTIONS = {
    "bivariate_normal_cdf": r"$\Phi_2(x, y; \rho)$ is the chance that two standard normals with "
    r"the correlation $\rho$ lie below $x$ and $y$.",
    "four_signs": r"$S_4(\rho_{12}, \rho_{13}, \rho_{14}, \rho_{23}, \rho_{24}, \rho_{34})$ is the "
    "mean product of the signs of four standard normals with those correlations.",
    "step": r"The function $\operatorname{step}$ is 1 above 0, and otherwise 0.",
}


class Display(NamedTuple):
    """A displayed equation. Its first row begins with "=", and each row is LaTeX by itself."""

    left: str
    rows: list[str]


class Paragraph(NamedTuple):
    """Some words, with mathematics between dollar signs, and the equations after them."""

    text: str
    equations: list[Display]


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _displays(equations: Sequence[Equation]) -> list[Display]:
    printer = Printer()
    room = _PAGE_WIDTH - max((width(printer(x.left)) for x in equations), default=0)
    displays = []
    for left, right, mean in equations:
        rows = LineBreaker(printer).rows(right, room)
        if mean is not None and mean != right:
            rows[:0] = LineBreaker(printer).rows(mean, room)
            rows = [" ".join(rows)] if width(" ".join(rows)) <= room else rows
        displays.append(Display(printer(left), rows))
    return displays


def _about_symbols(system: System) -> Iterator[str]:
    notation = system.notation
    for kind in KINDS:
        if letters := [f"${x.name}$" for x in system.letters if system.letters[x] == kind]:
            subject = (
                f"indices {_listed(letters)} run" if letters[1:] else f"index {letters[0]} runs"
            )
            yield f"The {subject} over the {notation.counts[kind]} {kind}s."
    read = {name_of(x) for equation in system.equations for x in leaves(equation.right)}
    eigenvalue, share, growth = map(notation.letter, ["lambda", "rho", "kappa"])
    if notation.counts[BAND]:
        yield "A superscript in brackets on an overlap or a field marks one band's part of it."
    if notation.counts[BAND] and read & {eigenvalue, share}:
        yield f"A band has the eigenvalue ${eigenvalue}$, and a share ${share}$ of all dimensions."
    if (noise := notation.letter("Delta")) in read:
        if notation.has_default_label:
            yield f"The label's noise has the variance ${noise}$."
        else:
            yield rf"The symbol ${noise}$ stands for the model's parameter $\mathrm{{noise}}$."
    if system.positive:
        conditions = [f"${Printer()(symbol)} > 0$" for symbol in system.positive]
        yield f"The equations hold for {_listed(conditions)}."
    if system.is_spherical:
        yield "Each student's squared length over the dimension is held at 1."
    if growth in {name_of(equation.left) for equation in system.parts}:
        yield f"It would otherwise grow at the rate ${growth}$."


def _about_the_sample(system: System) -> Iterator[str]:
    notation, families = system.notation, {law.family for law in system.laws.values()}
    if families:
        yield f"${MEAN}$ is the mean over one sample."
    if FIELD in families:
        j, l = ("j", "l") if notation.counts[STUDENT] > 1 else ("", "")
        r, s = ("r", "s") if notation.counts[TEACHER] > 1 else ("", "")
        h, z = name_in_latex("h", j), name_in_latex("z", r)
        covariances = [
            rf"${MEAN}[{h} {name_in_latex('h', l)}] = {name_in_latex('Q', j + l)}$",
            rf"${MEAN}[{h} {z}] = {name_in_latex('M', j + r)}$",
            rf"${MEAN}[{z} {name_in_latex('z', s)}] = {name_in_latex('P', r + s)}$",
        ]
        yield (
            f"The fields ${h}$ and ${z}$ of a fresh input are jointly normal with the mean 0, and "
            f"with {_listed(covariances)}."
        )
        if notation.has_several_inputs:
            yield "A field's first subscript numbers the inputs, which are independent."
        if any(BAND_MARK in name for name in system.laws):
            yield (
                "The bands' parts of a field are independent, and their covariances are the band's "
                "overlaps times its eigenvalue."
            )
    laws = {NORMAL: "standard normal", UNIFORM: "uniform between 0 and 1"}
    for name, (family, _, chance) in system.laws.items():
        if family != FIELD:
            is_array = any(
                isinstance(x, sympy.Indexed) and name_of(x) == name
                for equation in system.equations
                for x in leaves(equation.right)
            )
            law = (
                f"1 with the chance ${Printer()(chance)}$ and otherwise 0"
                if chance is not None
                else ""
            )
            subject = f"{'Each entry of' if is_array else 'The draw'} ${name_in_latex(name)}$"
            yield f"{subject} is {law if family == BERNOULLI else laws[family]}, independently."


def _about_moments(system: System) -> str:
    moments = [x.left for x in system.moments if isinstance(x.left, Moment)]
    u, mu, c = map(system.notation.letter, ["u", "mu", "C"])
    law = f"Below, the ${u}_a$ are jointly normal, with the covariances ${c}_{{ab}}$ and"
    if not any(moment.has_means for moment in moments):
        return f"{law} the mean 0."
    centred = [f"${moment.func.__name__}$" for moment in moments if not moment.has_means]
    cases = [f"in {_listed(centred)}"] if centred else []
    if any(moment.has_means and not slot.name for moment in moments for slot in moment.slots):
        cases.append("for a variable that stands outside any function")
    exceptions = f" The mean is 0 {', and '.join(cases)}." if cases else ""
    return f"{law} the means ${mu}_a$.{exceptions}"


def _called(expressions: Iterable[sympy.Expr]) -> set[str]:
    return {call.func.__name__ for x in expressions for call in x.atoms(Application)}


def _about_functions(system: System) -> Iterator[str]:
    called = _called(side for x in system.equations for side in x[1:] if side is not None)
    called |= {"step"} if "Heaviside" in called else set()
    yield from (text for name, text in _SPECIAL_FUNCTIONS.items() if name in called)
    if "DistinctCount" in called:
        yield r"Bars around a set, as in $|\{j, l\}|$, count its distinct members."
    closed = [x.mean for x in system.moments if x.mean not in (None, x.right)]
    in_means = _called([*closed, *(x.right for x in system.functions)])
    if closed and in_means & {"step", "sign", "relu", "abs", "Max", "Min", "Abs", "Heaviside"}:
        yield "Where a mean's arguments are linearly dependent, its formula stands for its limit."


def paragraphs(system: System) -> list[Paragraph]:
    """Return the rates, the measures and the definitions, with the words that explain them."""
    notes = " ".join([*_about_symbols(system), *_about_the_sample(system)])
    means = [equation for equation in system.moments if equation.mean is not None]
    in_turn = [
        (r"In the time $\alpha$, which is the number of samples over the dimension,", system.rates),
        ("The measures are" if system.measures[1:] else "The risk is", system.measures),
        ("where", system.parts),
        (f"{notes} {_about_moments(system) if system.moments else ''}", means),
        ("with", system.moments[len(means) :]),
        ("Here", system.functions),
        (" ".join(_about_functions(system)), []),
    ]
    return [
        Paragraph(text.strip(), _displays(equations))
        for text, equations in in_turn
        if equations or text.strip().endswith(".")
    ]


def _aligned_rows(equations: Sequence[Display]) -> list[str]:
    return [
        f"{'' if n else left} &{'' if row.startswith('=') else _INDENT}{row}".strip()
        for left, rows in equations
        for n, row in enumerate(rows)
    ]


def as_latex(text: Sequence[Paragraph]) -> str:
    """Return LaTeX for the body of a document, which needs only amsmath."""
    lines = [r"\begingroup\allowdisplaybreaks\emergencystretch=3em"]
    for words, equations in text:
        lines.append(words)
        if equations:
            lines += [r"\begin{align*}", " \\\\\n".join(_aligned_rows(equations)), r"\end{align*}"]
    return "\n".join([*lines, r"\par\endgroup", ""])


def _text_rows(words: str) -> list[str]:
    """Return a paragraph's words as rows of mathematics, since MathJax breaks no lines."""
    formulas = iter(re.findall(r"\$(.*?)\$", words))
    short = re.sub(r"\$(.*?)\$", lambda match: f"<{'#' * round(2 * width(match[1]))}>", words)
    return [
        r"\text{" + re.sub("<#*>", lambda _: rf"}} {next(formulas)} \text{{", row) + "}"
        for row in textwrap.wrap(short, _NOTEBOOK_COLUMNS, break_long_words=False)
    ]


def as_one_formula(text: Sequence[Paragraph]) -> str:
    """Return one displayed formula for a notebook. A long system is cut short, and says so."""
    blocks, room = [], _MAX_NOTEBOOK_ROWS
    for words, equations in text:
        blocks += _text_rows(words)
        if rows := _aligned_rows(equations):
            blocks.append(r"\quad \begin{aligned}" + r" \\ ".join(rows[:room]) + r"\end{aligned}")
        if (room := room - len(rows)) < 0:
            blocks += _text_rows("The system goes on. Call latex() for all of it.")
            break
    return r"$$\begin{aligned}&" + r" \\ &".join(blocks) + r"\end{aligned}$$"
