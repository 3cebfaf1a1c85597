"""A user's σ, held as source text, so that it can be hashed, stored and sent to workers.

Results hold that text too, and may come from anyone. So a source runs only once the caller has
given it to this process.

A user's σ is known by its source alone, so the source must hold all that σ depends on.
"""

import ast
import hashlib
import inspect
import numbers
import os
import textwrap
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from sgdlimit import checks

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


_Function = Callable[[float], float]
_MOST_VALUES = 100_000  # In an array that is written into the source.
_GIVEN: set[str] = set()  # The hash of each source that may run.


def _hash(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def require_given(source: str) -> None:
    if _hash(source) not in _GIVEN:
        raise ValueError(
            f"the activation own-{_hash(source)[:8]} is Python code from a stored result, which "
            "is never run. Give the same code first: sl.Activation.from_file(path) for a study's "
            "file, or sl.Activation(sigma, derivative) for functions"
        )


def _literal(value: Any) -> str | None:
    """Source for a number, or for a tuple or an array of numbers. None for anything else."""
    if isinstance(value, numbers.Real):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        return repr(number) if abs(number) < np.inf else f"float('{number}')"
    if isinstance(value, tuple):
        items = [_literal(item) for item in value]
        return None if None in items else f"({''.join(f'{item}, ' for item in items)})"
    if isinstance(value, np.ndarray) and value.dtype.kind in "if" and value.size <= _MOST_VALUES:
        return f"numpy.array({value.tolist()})"
    return None


def _outer_values(function: types.FunctionType, tree: ast.AST) -> dict[str, Any]:
    """What the function, or a comprehension or function inside it, takes from around it."""
    code = function.__code__
    inner = [code]
    for each in inner:
        inner += [x for x in each.co_consts if isinstance(x, types.CodeType)]
    looked_up = {name for each in inner for name in each.co_names}
    found = {name: value for name, value in function.__globals__.items() if name in looked_up}
    found |= inspect.getclosurevars(function).nonlocals
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}  # Not attributes.
    return {name: found[name] for name in sorted(names & found.keys())}


class _Writer:
    """Writes source that defines functions, after all that they refer to."""

    def __init__(self, float_defaults: bool) -> None:
        self._float_defaults = float_defaults
        self._known: dict[str, Any] = {}

    def definition(self, name: str, value: Any) -> str:
        if name in self._known:
            earlier = self._known[name]
            if earlier is not value and not np.array_equal(earlier, value):
                raise ValueError(f"the activation uses the name {name!r} for two different things")
            return ""
        self._known[name] = value
        if isinstance(value, types.ModuleType):
            return f"import {value.__name__} as {name}\n"
        if (literal := _literal(value)) is not None:
            imports = self.definition("numpy", np) if "numpy" in literal else ""
            return f"{imports}{name} = {literal}\n"
        if isinstance(value, np.ufunc | types.BuiltinFunctionType):
            home = getattr(value, "__module__", None) or "scipy.special"
            return f"from {home} import {value.__name__} as {name}\n"
        return self._function(name, getattr(value, "py_func", value))  # It may be compiled already.

    def _function(self, name: str, function: Any) -> str:
        try:
            (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        except (OSError, TypeError, SyntaxError, ValueError):
            tree = None
        written = isinstance(function, types.FunctionType) and function.__name__
        if not isinstance(tree, ast.FunctionDef) or tree.name != written:
            raise ValueError(
                f"the activation's {name!r} must be a module, a number, a tuple or an array of "
                "numbers, or a function written with def in a file or a notebook"
            )
        tree.name, tree.returns, tree.decorator_list = name, None, []
        tree.args.defaults = [self._default(name, value) for value in function.__defaults__ or ()]
        for argument in tree.args.posonlyargs + tree.args.args + tree.args.kwonlyargs:
            argument.annotation = None
        keywords = function.__kwdefaults__ or {}
        tree.args.kw_defaults = [
            self._default(name, keywords[each.arg]) if each.arg in keywords else None
            for each in tree.args.kwonlyargs
        ]
        needs = [self.definition(*need) for need in _outer_values(function, tree).items()]
        return "".join(needs) + ast.unparse(tree) + "\n"

    def _default(self, name: str, value: Any) -> ast.expr:
        if self._float_defaults and isinstance(value, numbers.Real):
            value = float(value)
        literal = _literal(value)
        if literal is None or "numpy" in literal:
            raise ValueError(f"the defaults of {name!r} must be numbers, or tuples of numbers")
        return ast.parse(literal, mode="eval").body


class _ForNumba(ast.NodeTransformer):
    """Rewrites what numba cannot compile into what it can, with the same meaning."""

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(ast.ListComp(node.elt, node.generators), node)

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        defaults = [default for default in node.kw_defaults if default is not None]
        if node.vararg is None and len(defaults) == len(node.kwonlyargs):
            node.args += node.kwonlyargs
            node.defaults += defaults
            node.kwonlyargs, node.kw_defaults = [], []
        return node


def functions(source: str) -> dict[str, Any]:
    """Run the source, which is the user's own code, and return what it defines."""
    require_given(source)
    defined: dict[str, Any] = {"__name__": "sgdlimit_activation"}
    try:
        tree = ast.parse(source, "<activation>")
        outside = outside_input(tree)
        if outside is None:
            exec(compile(_ForNumba().visit(tree), "<activation>", "exec"), defined)
    except (Exception, SystemExit) as error:
        raise ValueError(f"the activation's code fails: {error!r}") from None
    if outside is not None:
        raise ValueError(
            f"the activation uses {outside}, which could change while its source stays the same. "
            "Runs are known by that source, so write the values or functions into it"
        )
    if not all(isinstance(defined.get(x), types.FunctionType) for x in ("sigma", "derivative")):
        raise ValueError("an activation's file must define sigma(x) and derivative(x)")
    return defined


def numbers_in(source: str) -> list[float]:
    """Return the distinct numbers that the source spells out or gives a global name."""
    waiting = [compile(source, "<activation>", "exec"), *functions(source).values()]
    numbers_found = set()
    for value in waiting:
        if isinstance(value, types.CodeType):
            waiting += value.co_consts
        elif isinstance(value, tuple):
            waiting += value
        elif isinstance(value, int | float) and abs(value) < 1e300:
            numbers_found.add(float(value))
    return sorted(numbers_found)


def check(source: str) -> None:
    """Refuse a derivative that is not σ's. The points are irregular, so that they miss kinks."""
    defined, h = functions(source), 1e-6
    sigma, derivative = defined["sigma"], defined["derivative"]
    for x in (np.linspace(-8, 8, 641) + np.pi / 1000).tolist():
        try:
            found = float(sigma(x + h) - sigma(x - h)) / (2 * h)
            given = float(derivative(x))
        except Exception as error:
            raise ValueError(f"the activation fails at x = {x:.3f}: {error!r}") from None
        if not abs(found - given) <= 1e-5 * (1 + abs(found)) + 1e-8 * abs(sigma(x)):
            raise ValueError(
                f"the derivative does not match sigma: at x = {x:.3f} it gives {given:.6g}, "
                f"but sigma's slope is {found:.6g}"
            )


def _checked_source(sigma: _Function, derivative: _Function, float_defaults: bool) -> str:
    writer = _Writer(float_defaults)
    source = writer.definition("sigma", sigma) + writer.definition("derivative", derivative)
    _GIVEN.add(_hash(source))
    check(source)
    return source


@dataclass(frozen=True, init=False)
class Activation:
    """Your own σ, where a formula will not do.

    The functions' source identifies a run, with the values of any numbers that they use. So write
    them in a file or a notebook, and not at Python's prompt.

    The theory finds every feature of σ up to ``|x| = 16`` that is wider than 10⁻⁵, and any narrower
    one that lies at a number in the code. Its stated errors cannot cover any other, so write a σ
    with such a feature as a formula.

    Parameters
    ----------
    sigma, derivative
        Plain functions of one float, which numba compiles. They may use `math`, NumPy, numbers and
        other such functions. A derivative that does not match is refused.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> def sigma(x):
    ...     return x / (1 + x * x) ** 0.5
    >>> def derivative(x):
    ...     return (1 + x * x) ** -1.5
    >>> model = sl.Model(p=2, k=1, gamma=1, activation=sl.Activation(sigma, derivative))
    >>> sl.simulate(model, d=100, t=[1]).risk.shape
    (1, 1)
    """

    source: str = field(repr=False)

    def __init__(self, sigma: _Function, derivative: _Function) -> None:
        # Defaults are written as floats, so that 2 and 2.0 name the same runs, unless the code
        # needs an integer, as `range` does.
        try:
            source = _checked_source(sigma, derivative, float_defaults=True)
        except ValueError:
            source = _checked_source(sigma, derivative, float_defaults=False)
        checks.set_frozen(self, source=source)

    @classmethod
    def from_source(cls, source: str) -> Self:
        """From Python code that you trust, which defines `sigma(x)` and `derivative(x)`."""
        _GIVEN.add(_hash(checks.instance("source", source, str, "text")))
        return cls._held(source)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """From a file of such code, as a config names one. After this, `rebuild` can make that
        config's runs again."""
        return cls.from_source(read_source(path))

    @classmethod
    def _held(cls, source: str) -> Self:
        made = object.__new__(cls)
        checks.set_frozen(made, source=source)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker may run what the process that sends it may run."""
        is_given = _hash(self.source) in _GIVEN
        return (self.from_source if is_given else self._held), (self.source,)

    def __str__(self) -> str:
        return f"own-{_hash(self.source)[:8]}"


def stored(source: str) -> Activation:
    """From text that the caller may never have seen. It can be named, but not run."""
    return Activation._held(source)


def read_source(path: object) -> str:
    try:
        return checks.path("the file", path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
