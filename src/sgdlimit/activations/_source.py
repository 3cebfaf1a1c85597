"""A user's σ, held as source text, so that it can be hashed, stored and sent to workers."""

import ast
import hashlib
import inspect
import numbers
import textwrap
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

_Function = Callable[[float], float]


def _definition(name: str, value: Any, known: dict[str, Any]) -> str:
    """Source that binds `name` to `value`, after all that it refers to."""
    if name in known:
        if known[name] is not value and known[name] != value:
            raise ValueError(f"the activation uses the name {name!r} for two different things")
        return ""
    known[name] = value
    if isinstance(value, types.ModuleType):
        return f"import {value.__name__} as {name}\n"
    if isinstance(value, numbers.Real):
        return f"{name} = {int(value) if isinstance(value, numbers.Integral) else float(value)!r}\n"
    if isinstance(value, np.ufunc | types.BuiltinFunctionType):
        home = getattr(value, "__module__", None) or "scipy.special"
        return f"from {home} import {value.__name__} as {name}\n"
    value = getattr(value, "py_func", value)  # It may be compiled already.
    try:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        tree = None
    if not isinstance(tree, ast.FunctionDef) or tree.name != value.__name__:
        raise ValueError(
            f"the activation's {name!r} must be a module, a number, or a function written with "
            "def in a file or a notebook"
        )
    tree.name, tree.returns, tree.decorator_list = name, None, []
    tree.args.defaults = [ast.Constant(float(default)) for default in value.__defaults__ or ()]
    for argument in tree.args.args:
        argument.annotation = None
    used = inspect.getclosurevars(value)
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}  # Not attributes.
    needs = [x for x in sorted({**used.globals, **used.nonlocals}.items()) if x[0] in names]
    return "".join(_definition(*need, known) for need in needs) + ast.unparse(tree) + "\n"


def functions(source: str) -> dict[str, Any]:
    """Run the source, which is the user's own code, and return what it defines."""
    defined: dict[str, Any] = {"__name__": "sgdlimit_activation"}
    try:
        exec(compile(source, "<activation>", "exec"), defined)
    except Exception as error:
        raise ValueError(f"the activation's code fails: {error!r}") from None
    if not all(isinstance(defined.get(x), types.FunctionType) for x in ("sigma", "derivative")):
        raise ValueError("an activation's file must define sigma(x) and derivative(x)")
    return defined


def check(source: str) -> None:
    """Refuse a derivative that is not σ's. The points are irregular, so that they miss kinks."""
    defined, h = functions(source), 1e-6
    sigma, derivative = defined["sigma"], defined["derivative"]
    for x in (np.linspace(-8, 8, 641) + np.pi / 1000).tolist():
        try:
            found, given = (sigma(x + h) - sigma(x - h)) / (2 * h), float(derivative(x))
        except Exception as error:
            raise ValueError(f"the activation fails at x = {x:.3f}: {error!r}") from None
        if not abs(found - given) <= 1e-5 * (1 + abs(found)) + 1e-8 * abs(sigma(x)):
            raise ValueError(
                f"the derivative does not match sigma: at x = {x:.3f} it gives {given:.6g}, "
                f"but sigma's slope is {found:.6g}"
            )


@dataclass(frozen=True, init=False)
class Activation:
    """Your own σ and σ′, as two plain functions of one float, which numba compiles.

    They may use `math`, NumPy, numbers and other such functions. It is their source, with the
    values of those numbers, that identifies a run.
    """

    source: str = field(repr=False)

    def __init__(self, sigma: _Function, derivative: _Function) -> None:
        known: dict[str, Any] = {}
        source = _definition("sigma", sigma, known) + _definition("derivative", derivative, known)
        check(source)
        vars(self)["source"] = source

    @classmethod
    def from_source(cls, source: str) -> Self:
        """This runs none of it, so that opening a result runs no code."""
        made = object.__new__(cls)
        vars(made)["source"] = source
        return made

    def __str__(self) -> str:
        return f"own-{hashlib.sha256(self.source.encode()).hexdigest()[:8]}"
