"""An activation σ that the user gives as Python functions, held as source text.

Text can be hashed into a run's identity, stored with results and sent to workers. Two rules follow.

1. σ is known by its source alone, so the source must hold all that σ depends on. `_SourceWriter`
   writes in the values and the functions that it uses, and code that is seen to read anything else,
   such as a file, is refused.
2. Results may come from anyone, so the source in one is never run. A source becomes *trusted* only
   when the caller gives it to this process, as functions, as text or as a file.
"""

import ast
import hashlib
import inspect
import numbers
import os
import re
import textwrap
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from sgdlimit import checks

_Function = Callable[[float], float]
_LibraryFunction = np.ufunc | types.BuiltinFunctionType  # Such as np.sin or math.sin.
_MAX_ARRAY_SIZE = 100_000  # For an array that is written into the source.
# Functions are checked here. The shift off round numbers makes the points miss kinks.
_CHECK_POINTS = (np.linspace(-8, 8, 641) + np.pi / 1000).tolist()
_TRUSTED_HASHES: set[str] = set()  # The hash of each source that may run.

# Libraries whose functions give the same values for everyone.
_ALLOWED_LIBRARIES = {
    *("math", "cmath", "fractions", "statistics", "numpy", "scipy", "numba"),
    *("builtins", "__future__", "typing", "collections", "functools", "itertools", "operator"),
}
# What Python and those libraries have for reading files, running text, and drawing at random.
_REFUSED_BUILTINS = {"open", "input", "eval", "exec", "__import__"}
_REFUSED_ATTRIBUTES = {"random", "rvs", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "io"}


def _executed_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield every node, but for those under ``if __name__ == "__main__"``, which never run."""
    yield node
    is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    for child in node.orelse if is_main else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
        yield from _executed_nodes(child)


def _imported_names(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with the dotted name of what it is bound to."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], alias.name
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name, f"{node.module or ''}.{alias.name}"


def _outside_input(tree: ast.AST) -> str | None:
    """Return the name of something that the code uses and that its text does not fix, or None."""
    nodes = list(_executed_nodes(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)} | {"*"}
    has_star_import = any(name == "*" for node in nodes for name, _ in _imported_names(node))
    for node in nodes:
        for name, origin in _imported_names(node):
            library, *inside = origin.split(".")
            if name in used and (
                library not in _ALLOWED_LIBRARIES
                or (_REFUSED_ATTRIBUTES | _REFUSED_BUILTINS) & {*inside}
            ):
                return origin
        if isinstance(node, ast.Attribute) and node.attr in _REFUSED_ATTRIBUTES:
            return ast.unparse(node)
        if has_star_import and isinstance(node, ast.Name) and node.id in _REFUSED_ATTRIBUTES:
            return node.id
        if isinstance(node, ast.Call) and ast.unparse(node.func) in _REFUSED_BUILTINS:
            return ast.unparse(node.func)
    return None


def _hash(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def _require_trusted(source: str) -> None:
    if _hash(source) not in _TRUSTED_HASHES:
        raise ValueError(
            f"the activation own-{_hash(source)[:8]} is Python code from a stored result, which "
            "is never run. Give the same code first: sl.Activation.from_file(path) for a study's "
            "file, or sl.Activation(sigma, derivative) for functions"
        )


def _literal(value: Any) -> str | None:
    """Return source for a number, or for a tuple or an array of numbers, and else None."""
    if isinstance(value, numbers.Real):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        return repr(number) if abs(number) < np.inf else f"float('{number}')"
    if isinstance(value, tuple):
        items = [_literal(item) for item in value]
        return None if None in items else f"({''.join(f'{item}, ' for item in items)})"
    if isinstance(value, np.ndarray) and value.dtype.kind in "if" and value.size <= _MAX_ARRAY_SIZE:
        return re.sub("inf|nan", r"numpy.\g<0>", f"numpy.array({value.tolist()})")
    return None


def _outer_values(function: types.FunctionType, tree: ast.AST) -> dict[str, Any]:
    """Return by name the globals and the closure's values that the function's code reads."""
    code_objects = [function.__code__]  # Each comprehension or function inside it has its own.
    for code in code_objects:
        code_objects += [x for x in code.co_consts if isinstance(x, types.CodeType)]
    looked_up = {name for code in code_objects for name in code.co_names}
    outer = {name: value for name, value in function.__globals__.items() if name in looked_up}
    outer |= inspect.getclosurevars(function).nonlocals
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}  # Not attributes.
    return {name: outer[name] for name in sorted(names & outer.keys())}


class _SourceWriter:
    """A writer of source that defines functions, after all that they refer to.

    With `float_defaults`, a default argument such as 2 is written as 2.0.
    """

    def __init__(self, float_defaults: bool) -> None:
        self._float_defaults = float_defaults
        self._written: dict[str, Any] = {}

    def definition(self, name: str, value: Any) -> str:
        """Return source that binds the name to the value, or "" if that has been written."""
        if name in self._written:
            earlier = self._written[name]
            if earlier is not value and not np.array_equal(earlier, value):
                raise ValueError(f"the activation uses the name {name!r} for two different things")
            return ""
        self._written[name] = value
        if isinstance(value, types.ModuleType):
            return f"import {value.__name__} as {name}\n"
        if (literal := _literal(value)) is not None:
            imports = self.definition("numpy", np) if "numpy" in literal else ""
            return f"{imports}{name} = {literal}\n"
        if isinstance(value, _LibraryFunction):
            # SciPy's ufuncs do not say which module they come from.
            home = getattr(value, "__module__", None) or "scipy.special"
            return f"from {home} import {value.__name__} as {name}\n"
        return self._function(name, getattr(value, "py_func", value))  # It may be compiled already.

    def with_def(self, name: str, function: _Function) -> str:
        """Return source that defines the function with `def`, even if it is a library's."""
        if not isinstance(function, _LibraryFunction):
            return self.definition(name, function)
        wrapper = f"def {name}(x):\n    return library_{name}(x)\n"
        return self.definition(f"library_{name}", function) + wrapper

    def _function(self, name: str, function: Any) -> str:
        """Return a function's source under this name, with no annotations or decorators."""
        try:
            (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        except (OSError, TypeError, SyntaxError, ValueError):
            tree = None
        own_name = function.__name__ if isinstance(function, types.FunctionType) else None
        if not isinstance(tree, ast.FunctionDef) or tree.name != own_name:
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
            self._default(name, keywords[argument.arg]) if argument.arg in keywords else None
            for argument in tree.args.kwonlyargs
        ]
        dependencies = [self.definition(*item) for item in _outer_values(function, tree).items()]
        return "".join(dependencies) + ast.unparse(tree) + "\n"

    def _default(self, name: str, value: Any) -> ast.expr:
        if self._float_defaults and isinstance(value, numbers.Real):
            value = float(value)
        literal = _literal(value)
        if literal is None or "numpy" in literal:
            raise ValueError(f"the defaults of {name!r} must be numbers, or tuples of numbers")
        return ast.parse(literal, mode="eval").body


class _ForNumba(ast.NodeTransformer):
    """A pass that respells what numba cannot compile. A generator becomes a list, and a
    keyword-only argument an ordinary one."""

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


def run_source(source: str) -> dict[str, Any]:
    """Run a trusted source, and return what it defines, which includes sigma and derivative."""
    _require_trusted(source)
    namespace: dict[str, Any] = {"__name__": "sgdlimit_activation"}
    try:
        tree = ast.parse(source, "<activation>")
        outside = _outside_input(tree)
        if outside is None:
            exec(compile(_ForNumba().visit(tree), "<activation>", "exec"), namespace)
    except (Exception, SystemExit) as error:
        raise ValueError(f"the activation's code fails: {error!r}") from None
    if outside is not None:
        raise ValueError(
            f"the activation uses {outside}, which could change while its source stays the same. "
            "Runs are known by that source, so write the values or functions into it"
        )
    if not all(isinstance(namespace.get(x), types.FunctionType) for x in ("sigma", "derivative")):
        raise ValueError("an activation's file must define sigma(x) and derivative(x) with def")
    return namespace


def numbers_in(source: str) -> list[float]:
    """Return the distinct numbers that the source spells out or gives a global name."""
    queue = [compile(source, "<activation>", "exec"), *run_source(source).values()]
    constants = set()
    for value in queue:
        if isinstance(value, types.CodeType):
            queue += value.co_consts
        elif isinstance(value, tuple):
            queue += value
        elif isinstance(value, int | float) and abs(value) < 1e300:  # So it is a finite float.
            constants.add(float(value))
    return sorted(constants)


def check_derivative(source: str) -> None:
    """Refuse a derivative that central differences of σ do not match.

    The tolerance's second term allows for rounding in the difference, which grows with σ's size.
    """
    namespace = run_source(source)
    h = 1e-6
    sigma, derivative = namespace["sigma"], namespace["derivative"]
    for x in _CHECK_POINTS:
        try:
            slope = float(sigma(x + h) - sigma(x - h)) / (2 * h)
            claimed = float(derivative(x))
        except Exception as error:
            raise ValueError(f"the activation fails at x = {x:.3f}: {error!r}") from None
        if not abs(slope - claimed) <= 1e-5 * (1 + abs(slope)) + 1e-8 * abs(sigma(x)):
            raise ValueError(
                f"the derivative does not match sigma: at x = {x:.3f} it gives {claimed:.6g}, "
                f"but sigma's slope is {slope:.6g}"
            )


def _write_source(sigma: _Function, derivative: _Function, float_defaults: bool) -> str:
    """Return source that defines the two functions, once it is trusted and has been checked."""
    writer = _SourceWriter(float_defaults)
    source = writer.with_def("sigma", sigma) + writer.with_def("derivative", derivative)
    _TRUSTED_HASHES.add(_hash(source))
    check_derivative(source)
    written, given = run_source(source)["sigma"], getattr(sigma, "py_func", sigma)
    if any(abs(written(x) - given(x)) > 1e-5 * (1 + abs(written(x))) for x in _CHECK_POINTS):
        raise ValueError("sigma differs from its source; remove any decorator, or reload its file")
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
        Python functions of one float, which numba compiles. They may use `math`, NumPy, numbers and
        other such functions. A derivative that does not match for ``|x| ≤ 8`` is refused.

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
            source = _write_source(sigma, derivative, float_defaults=True)
        except ValueError:
            source = _write_source(sigma, derivative, float_defaults=False)
        checks.set_frozen(self, source=source)

    @classmethod
    def from_source(cls, source: str) -> Self:
        """Make σ from Python code that you trust, which defines `sigma(x)` and `derivative(x)`."""
        _TRUSTED_HASHES.add(_hash(checks.instance("source", source, str, "text")))
        return cls._holding(source)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Make σ from a file that you trust, which defines `sigma(x)` and `derivative(x)`.

        If a config names that file, `rebuild` can then make the config's runs again.
        """
        return cls.from_source(read_source(path))

    @classmethod
    def _holding(cls, source: str) -> Self:
        """Make an activation that holds this source, without trusting or checking it."""
        activation = object.__new__(cls)
        checks.set_frozen(activation, source=source)
        return activation

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it so that a worker trusts the source just if this process does."""
        is_trusted = _hash(self.source) in _TRUSTED_HASHES
        return (self.from_source if is_trusted else self._holding), (self.source,)

    def __str__(self) -> str:
        return f"own-{_hash(self.source)[:8]}"


def from_stored_source(source: str) -> Activation:
    """Return the activation of a stored result. It cannot be run until its source is trusted."""
    return Activation._holding(source)


def read_source(path: object) -> str:
    """Return the text of an activation's file, or raise a ValueError that says why not."""
    try:
        return checks.path("the file", path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
