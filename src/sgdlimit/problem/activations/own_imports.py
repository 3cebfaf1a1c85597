"""A user's σ is known by its source alone, so the source must hold all that σ depends on."""

import ast
from collections.abc import Iterator

# Libraries whose functions give the same values for everyone.
_LIBRARIES = {"math", "cmath", "numpy", "scipy", "numba", "builtins", "__future__", "typing"}
_LIBRARIES |= {"collections", "fractions", "functools", "itertools", "operator", "statistics"}
# What Python and those libraries have for reading files, running text, and drawing at random.
_BUILTINS = {"open", "input", "eval", "exec", "__import__"}
_ATTRIBUTES = {"random", "rvs", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "io"}


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    """Every node, but for those under ``if __name__ == "__main__"``, which never run."""
    yield node
    is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    for child in node.orelse if is_main else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
        yield from _executed(child)


def _imported(node: ast.AST) -> Iterator[tuple[str, str]]:
    """The names that an import binds, each with the dotted name of what it gets."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], alias.name
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name, f"{node.module or ''}.{alias.name}"


def outside_input(tree: ast.AST) -> str | None:
    """Something that the code uses, and whose values its text does not hold; or None."""
    nodes = list(_executed(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)} | {"*"}
    starred = any(name == "*" for node in nodes for name, _ in _imported(node))
    for node in nodes:
        for name, origin in _imported(node):
            library, *inside = origin.split(".")
            if name in used and (
                library not in _LIBRARIES or (_ATTRIBUTES | _BUILTINS) & {*inside}
            ):
                return origin
        if isinstance(node, ast.Attribute) and node.attr in _ATTRIBUTES:
            return ast.unparse(node)
        if starred and isinstance(node, ast.Name) and node.id in _ATTRIBUTES:
            return node.id
        if isinstance(node, ast.Call) and ast.unparse(node.func) in _BUILTINS:
            return ast.unparse(node.func)
    return None
