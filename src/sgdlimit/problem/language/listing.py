"""A model's lines, as text and as LaTeX."""

import re

from sgdlimit.problem.formulas import printing
from sgdlimit.problem.formulas.tree import Constant, Formula
from sgdlimit.problem.keys import Keys
from sgdlimit.problem.language.equations import (
    default_lines,
    graph_of,
    names_read,
    own_lines,
    parameter_values,
    tables_of,
)

# The keys that no line reads, and that act on the step as a whole.
KEYS_OUTSIDE_THE_LINES = ("batch", "momentum", "spherical", "inputs", "spectrum")


class Listing(str):
    """Text that a notebook shows typeset."""

    latex: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_latex_(self) -> str:
        return f"$${self.latex}$$"


def shown_lines(keys: Keys) -> dict[str, Formula]:
    graph = graph_of(keys)
    return {x: line for x, line in graph.lines.items() if x != "schedule" or graph.has_schedule}


def settings(keys: Keys) -> dict[str, str]:
    """The values that the lines read by their names, and the keys that act around them."""
    graph, values = graph_of(keys), parameter_values(keys)
    found = {"p": str(keys.p), "k": str(keys.k)}
    for name in dict.fromkeys(["gamma", *graph.parameters]):
        numbers = ", ".join(printing.as_text(Constant(each)) for each in values[name])
        found[name] = f"[{numbers}]" if name == "teacher_second" else numbers
    found |= {name: str(table) for name, table in tables_of(keys).items()}
    read = names_read(graph.lines)
    found |= {name: str(sigma) for name, sigma in graph.activations.items() if name in read}
    defaults = Keys.__dataclass_fields__
    return found | {
        name: str(getattr(keys, name))
        for name in KEYS_OUTSIDE_THE_LINES
        if getattr(keys, name) != defaults[name].default
    }


def _left_side(keys: Keys, name: str) -> str:
    if name.endswith("(0)"):
        return f"{printing.latex_name(name.removesuffix('(0)'))}(0)"
    is_a_change = name == "dw" or (f"{name[1:]}(0)" in graph_of(keys) and name[0] == "d")
    return (
        rf"\mathrm{{d}}{printing.latex_name(name[1:])}"
        if is_a_change
        else printing.latex_name(name)
    )


def latex_lines(keys: Keys) -> list[tuple[str, str]]:
    """The two sides of each, in LaTeX."""
    return [(_left_side(keys, x), printing.as_latex(line)) for x, line in shown_lines(keys).items()]


def text_lines(keys: Keys) -> list[str]:
    """Return the text of each line in force, in an order in which each reads only earlier ones."""
    written = default_lines(keys) | {
        x: printing.as_text(y.formula) for x, y in own_lines(keys).items()
    }
    return [f"{name} = {written[name]}" for name in shown_lines(keys)]


def listing(keys: Keys) -> Listing:
    values = ", ".join(map(" = ".join, settings(keys).items()))
    found = Listing("\n".join([f"# {values}", *text_lines(keys)]))
    rows = [f"{left} &= {right}" for left, right in latex_lines(keys)]
    words = re.sub(r"[^\w =,.()\[\]*/+-]|_", " ", values.replace("^", "**"))
    rows.append(rf"& \text{{with {words}}}")
    found.latex = r"\begin{aligned}" + " \\\\\n".join(rows) + r"\end{aligned}"
    return found
