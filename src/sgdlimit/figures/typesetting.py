"""Raising and lowering the powers and indices in plain text, such as d^(−1/2) and γ_eff."""

import re
from collections.abc import Iterator
from html import escape
from typing import Literal, NamedTuple

_SCRIPT = re.compile(
    r"""
    (?<=[\w)]) \^ \( (?P<bracketed> (?: [^()] | \([^()]*\) )+ ) \)
    | (?<=[\w)]) \^ (?P<power> [-−]? (?: \d+ (?:\.\d+)? (?:e[-+]?\d+)? | [^\W\d_] \b ) )
    | (?: (?<=\b[^\W_]) | (?<=\b[^\W_]\*) ) _ (?P<index> eff | var | GF | [a-z0-9]{1,2} )
      (?: \b | (?=[²³⁴]) )
    """,
    re.VERBOSE,
)


class Piece(NamedTuple):
    text: str
    place: Literal["line", "sup", "sub"]


class Verbatim(str):
    """A user's own text, in which nothing is raised or lowered."""


class Mathtext(str):
    """A user's own label for Matplotlib, which it reads as it would any other."""


def pieces(text: str) -> Iterator[Piece]:
    done = 0
    for match in () if isinstance(text, Verbatim) else _SCRIPT.finditer(text):
        yield Piece(text[done : match.start()], "line")
        if match["index"]:
            yield Piece(match["index"], "sub")
        else:
            yield Piece((match["bracketed"] or match["power"]).replace("-", "−"), "sup")
        done = match.end()
    yield Piece(text[done:], "line")


def html(text: str) -> str:
    """Any markup in the text stays text."""
    return "".join(
        escape(words) if place == "line" else f"<{place}>{escape(words)}</{place}>"
        for words, place in pieces(text)
    )


def mathtext(text: str) -> str:
    """For Matplotlib."""
    if isinstance(text, Mathtext):
        return str(text)
    forms = {"line": "%s", "sup": r"$^\mathregular{%s}$", "sub": r"$_\mathregular{%s}$"}
    typeset = "".join(forms[place] % words.replace("$", r"\$") for words, place in pieces(text))
    return typeset.replace("Ω̄", r"$\overline{\Omega}$")  # The font's own bar touches the letter.
