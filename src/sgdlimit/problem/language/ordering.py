"""Which lines are in force, and an order in which each reads only earlier ones."""

from collections.abc import Iterable, Mapping

from sgdlimit.problem.formulas.tree import Formula, symbols_in
from sgdlimit.problem.language.expansion import LineError


def _visit(
    name: str, lines: Mapping[str, Formula], path: list[str], found: dict[str, Formula]
) -> None:
    for symbol in symbols_in([lines[name]]):
        read = symbol.name if symbol.name in lines else f"{symbol.name}(0)"
        if read in (*path, name):
            circle = " → ".join([*path, name, read][[*path, name].index(read) :])
            raise LineError(
                name,
                f"the lines go round in a circle, {circle}; a value that is carried from step to "
                "step is a variable, with the lines v(0) and dv",
                symbol.position,
            )
        if read in lines and read not in found:
            _visit(read, lines, [*path, name], found)
    found[name] = lines[name]


def needed_for(results: Iterable[str], lines: Mapping[str, Formula]) -> dict[str, Formula]:
    """Those of the results that have a line, and all that they read. To read a variable is to read
    its start."""
    found: dict[str, Formula] = {}
    for name in results:
        if name in lines and name not in found:
            _visit(name, lines, [], found)
    return found
