"""Reading a formula. Python's parser finds its structure, and only what is listed here is kept."""

import ast
import math
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sgdlimit import checks
from sgdlimit.problem.formulas import arrays, matrices
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, nodes

_LONGEST = 400  # Characters.
_MOST_OPERATIONS = 60
_HIGHEST_HERMITE = 20

_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "^",
}
_TWO_OPERANDS = ("min", "max", "hermite")
_AS_TYPED = {"^": "**", "−": "-", "–": "-", "·": "*", "×": "*", "²": "**2", "³": "**3"}
_AS_TYPED |= {"α": "alpha", "ζ": "zeta", "π": "pi"}
_AS_TYPED |= dict(zip("₀₁₂₃₄₅₆₇₈₉", "0123456789", strict=True))
_OTHER_NAMES = {"ln": "log", "atan": "arctan", "sgn": "sign", "minimum": "min", "maximum": "max"}
# Functions that a formula lacks, and how to write each.
_WRITTEN_OUT = {
    "tan": "sin(x)/cos(x)",
    "sinh": "(exp(x) - exp(-x))/2",
    "cosh": "(exp(x) + exp(-x))/2",
    "log2": "log(x)/log(2)",
    "log10": "log(x)/log(10)",
    "log1p": "log(1 + x)",
    "expm1": "exp(x) - 1",
    "erfc": "1 - erf(x)",
    "heaviside": "step(x)",
    "pow": "x^y",
    "clip": "min(max(x, low), high)",
    "gelu": "x*(1 + erf(x/sqrt(2)))/2",
    "silu": "x*sigmoid(x)",
    **dict.fromkeys(["elu", "celu"], "relu(x) + exp(min(x, 0)) - 1"),
    **dict.fromkeys(["arcsin", "asin"], "arctan(x/sqrt(1 - x^2))"),
    **dict.fromkeys(["arccos", "acos"], "pi/2 - arctan(x/sqrt(1 - x^2))"),
    **dict.fromkeys(["arcsinh", "asinh"], "log(x + sqrt(1 + x^2))"),
    **dict.fromkeys(["arctanh", "atanh"], "log((1 + x)/(1 - x))/2"),
}
_FRACTION_AFTER_POWER = re.compile(r"\*\* ?([-+]? ?\d+) ?/ ?(\d+)(?![\d.e])")


class Grammar(NamedTuple):
    """What a kind of formula may have beyond numbers, arithmetic and the usual functions."""

    characters: str = ""
    functions: Mapping[str, Sequence[int]] = {}  # Each with the numbers of operands that it takes.
    has_lists: bool = False
    keeps_case: bool = False  # Whether G and g are two names.


NUMBERS = Grammar()
MATRICES = Grammar("@[]", {name: [1] for name in matrices.FUNCTIONS})


def parse(what: str, text: str, names: Collection[str], grammar: Grammar = NUMBERS) -> Formula:
    """A formula in the symbols `names`. An error calls it `what`."""
    try:
        return _parse(text, names, grammar)
    except ValueError as error:
        raise ValueError(f"{what} {checks.shown(text)}: {error}") from None


def plain(text: str, keeps_case: bool = False) -> str:
    """In lower case, with single spaces, and with signs such as ² written as Python has them."""
    spelt = (text if keeps_case else text.lower())[: _LONGEST + 1].translate(
        str.maketrans(_AS_TYPED)
    )
    return re.sub(r"\bz_(?=\d)", "z", " ".join(spelt.split()))


def _parse(text: str, names: Collection[str], grammar: Grammar) -> Formula:
    if len(text) > _LONGEST:
        raise ValueError(f"a formula may have {_LONGEST} characters")
    source = plain(text, grammar.keeps_case)
    extra = re.escape(grammar.characters)
    if odd := re.search(rf"[^a-zA-Z0-9_.,+*/(){extra} -]", source):
        raise ValueError(f"a formula cannot hold {odd[0]!r}")
    _refuse_a_fraction_as_power(source)
    try:
        with warnings.catch_warnings(action="ignore"):
            expression = ast.parse(source, mode="eval").body
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError("it cannot be read; check its brackets, and write 2*x for 2x") from None
    operations = ast.BinOp | ast.UnaryOp | ast.Call | ast.Subscript
    if sum(isinstance(node, operations) for node in ast.walk(expression)) > _MOST_OPERATIONS:
        raise ValueError(f"a formula may have {_MOST_OPERATIONS} operations")
    return _Reader(source, names, grammar).formula(expression)


def _refuse_a_fraction_as_power(source: str) -> None:
    """x^1/2 may mean a square root, as d^1/2 does in a config. Nobody means a power by x^2/2."""
    for match in _FRACTION_AFTER_POWER.finditer(source):
        above, below = int(match[1].replace(" ", "")), int(match[2])
        if math.gcd(above, below) == 1:
            raise ValueError(
                f"^{above}/{below} could be read two ways; write x^({above}/{below}) or "
                f"(x^{above})/{below}"
            )


class _Reader:
    def __init__(self, source: str, names: Collection[str], grammar: Grammar) -> None:
        self._source, self._names, self._grammar = source, names, grammar

    def formula(self, node: ast.expr) -> Formula:
        match node:
            case ast.Constant(int(value) | float(value)):
                return Constant(_finite(float(str(value))))
            case ast.Name("pi"):
                return Constant(math.pi)
            case ast.Name("e"):
                return Constant(math.e)
            case ast.Name(name):
                is_known = name in self._names
                return Symbol(name if is_known else checks.choice("variable", name, self._names))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.formula(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return Call("negative", (self.formula(operand),))
            case ast.BinOp(left, ast.MatMult(), right):
                return Call("@", (self.formula(left), self.formula(right)))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                between = self._source[left.end_col_offset : right.col_offset]
                if _is_power(node) and _is_power(right) and "(" not in between:
                    raise ValueError("a^b^c could be read two ways; add brackets")
                operands = self.formula(left), self.formula(right)
                if _is_power(node) and isinstance(left, ast.Name) and left.id == "e":
                    return _checked(Call("exp", operands[1:]))
                return _checked(Call(_OPERATORS[type(operator)], operands))
            case ast.Call(ast.Name(name), arguments, []):
                return self._call(name, tuple(map(self.formula, arguments)))
            case ast.Call(ast.Attribute(ast.Name("np" | "numpy" | "math" | "torch"), name)):
                raise ValueError(f"write {name}(…), with no module before it")
            case ast.Subscript(matrix, index):
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                return Call("index", (self.formula(matrix), *map(self.formula, indices)))
            case ast.Attribute(matrix, "t") if "transpose" in self._grammar.functions:
                return Call("transpose", (self.formula(matrix),))
            case ast.List([_, *_] as entries) if self._grammar.has_lists:
                return Call("vector", tuple(map(self.formula, entries)))
            case ast.Tuple():
                raise ValueError("it has a comma outside a function; write decimals with a point")
        raise ValueError(f"a formula cannot hold {checks.shown(ast.unparse(node))}")

    def _call(self, name: str, operands: tuple[Formula, ...]) -> Formula:
        name = _OTHER_NAMES.get(name, name)
        if name in _WRITTEN_OUT:
            raise ValueError(f"a formula has no {name}; write it as {_WRITTEN_OUT[name]}")
        own = self._grammar.functions
        name = checks.choice("function", name, [*arrays.FUNCTIONS, *own])
        if len(operands) in own.get(name, ()):
            return Call(name, operands)
        if name not in arrays.FUNCTIONS:
            raise ValueError(f"{name} takes {own[name][-1]} in its brackets, not {len(operands)}")
        return _function(name, operands)


def _is_power(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)


def _function(name: str, operands: tuple[Formula, ...]) -> Formula:
    count = 2 if name in _TWO_OPERANDS else 1
    if len(operands) != count:
        raise ValueError(f"{name} takes {count} in its brackets, not {len(operands)}")
    if name == "hermite":
        if operands[0].symbols:
            raise ValueError("in hermite(n, x), n must be a number")
        checks.whole(
            "hermite's degree", matrices.evaluate(operands[0], {}).item(), 0, _HIGHEST_HERMITE
        )
    return _checked(Call(name, operands))


def _checked(call: Call) -> Call:
    if not call.symbols and all(
        x.name in arrays.OPERATIONS for x in nodes([call]) if isinstance(x, Call)
    ):
        _finite(matrices.evaluate(call, {}).item())
    return call


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError("a number in it is not finite")
    return value
