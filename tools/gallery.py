"""Writes each example's lines and its derived ODE into docs/gallery.md.

python tools/gallery.py

The page marks each place with `<!-- lines of NAME -->` or `<!-- ODE of NAME -->`, and ends it with
`<!-- end -->`. The tests call `with_lines` and `with_odes`, and compare.
"""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

import yaml

import sgdlimit as sl
from sgdlimit.config import examples, schema
from sgdlimit.figures.derived_odes import model_to_derive
from sgdlimit.theory.derivation.latex.layout import Display

PAGE = Path(__file__).parents[1] / "docs/gallery.md"
# The keys in which a shown ODE's model differs from the example's, whose own ODE is much longer.
SMALLER = {
    "xor": {"p": 1},
    "denoising": {"p": 1},
    "episodes": {"parameters": {"length": 2}},
}
MAX_UNFOLDED_ROWS = 12
# GitHub reads a formula as Markdown first, in which a backslash before punctuation is an escape,
# and an underscore after a brace begins italics. It also refuses \operatorname.
_FOR_GITHUB = {
    r"\,": r"\hspace{0.17em}",
    r"\{": r"\lbrace ",
    r"\}": r"\rbrace ",
    r"\_": r"\ ",
    "}_": "} _ ",
    r"\operatorname": r"\mathrm",
}


def _lines(name: str) -> str:
    """Return the lines of the study that makes the example's figure, as its file has them."""
    file = examples.by_name()[name]
    lines = yaml.safe_load(file.read_text(encoding="utf-8"))["studies"][name]["equations"]
    if lines.endswith(".txt"):
        lines = file.with_name(lines).read_text(encoding="utf-8")
    return f"```text\n{lines.strip()}\n```"


def _model(name: str) -> sl.Model:
    """Return the model whose ODE is shown. It comes from the last case of the example's figure."""
    case = schema.load([examples.by_name()[name]]).studies[name].cases[-1]
    return dataclasses.replace(model_to_derive(case), **SMALLER.get(name, {}))


def _formula(equations: list[Display]) -> str:
    rows = [
        ("" if n else left) + (" &" if row.startswith("=") else r" &\quad {}") + row
        for left, right_side in equations
        for n, row in enumerate(right_side)
    ]
    body = " \\cr\n".join(row.strip() for row in rows)
    return f"$$\n\\begin{{align*}}\n{body}\n\\end{{align*}}\n$$"


def _ode(name: str) -> str:
    blocks, row_count = [], 0
    for words, equations in sl.derive(_model(name)).paragraphs():
        blocks.append(re.sub(r"(?<=\.) (?=[A-Z$])", "\n", words))
        if equations:
            blocks.append(_formula(equations))
        row_count += sum(len(equation.rows) for equation in equations)
    text = "\n\n".join(blocks)
    for command, substitute in _FOR_GITHUB.items():
        text = text.replace(command, substitute)
    if row_count <= MAX_UNFOLDED_ROWS:
        return text
    return f"<details>\n<summary>Show the ODE</summary>\n\n{text}\n\n</details>"


def _filled(page: str, kind: str, content: Callable[[str], str]) -> str:
    place = re.compile(rf"(<!-- {kind} of (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    return place.sub(lambda match: f"{match[1]}\n\n{content(match[2])}\n\n{match[3]}", page)


def with_lines(page: str) -> str:
    return _filled(page, "lines", _lines)


def with_odes(page: str) -> str:
    return _filled(page, "ODE", _ode)


if __name__ == "__main__":
    PAGE.write_text(with_odes(with_lines(PAGE.read_text(encoding="utf-8"))), encoding="utf-8")
