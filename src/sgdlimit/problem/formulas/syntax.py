"""Reading a formula. Python's parser finds its structure, and only what is listed here is kept."""

import ast
import keyword
import math
import re
import unicodedata
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sgdlimit import checks
from sgdlimit.problem.formulas import arrays, matrices
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, FormulaError, Symbol

_LONGEST = 400  # Characters.
_MOST_OPERATIONS = 60
_DEEPEST = 100  # Operations inside one another.
_HIGHEST_HERMITE = 20

_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "^",
}
CONSTANTS = {"pi": Constant(math.pi), "e": Constant(math.e)}
_TWO_OPERANDS = ("min", "max", "hermite")
_AS_TYPED = {"^": "**", "−": "-", "–": "-", "·": "*", "×": "*", "²": "**2", "³": "**3"}
GREEK_LETTERS = {unicodedata.name(x).split()[-1].lower(): x for x in "αβγδεζηθικμνξπρστυφχψω"}
GREEK_LETTERS["lambda"] = "λ"
_AS_TYPED |= {letter: name for name, letter in GREEK_LETTERS.items()} | {
    "µ": "mu",
    "∗": "*",
    "⋅": "*",
}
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
    "zeros": "0*ones(p)",
    "dot": "sum(x*y)",
    "where": "step(x)*y + (1 - step(x))*z",
    "softmax": "exp(x)/sum(exp(x))",
    "gelu": "x*(1 + erf(x/sqrt(2)))/2",
    "silu": "x*sigmoid(x)",
    **dict.fromkeys(["elu", "celu"], "relu(x) + exp(min(x, 0)) - 1"),
    **dict.fromkeys(["arcsin", "asin"], "arctan(x/sqrt(1 - x^2))"),
    **dict.fromkeys(["arccos", "acos"], "pi/2 - arctan(x/sqrt(1 - x^2))"),
    **dict.fromkeys(["arcsinh", "asinh"], "log(x + sqrt(1 + x^2))"),
    **dict.fromkeys(["arctanh", "atanh"], "log((1 + x)/(1 - x))/2"),
}
_FRACTION_AFTER_POWER = re.compile(r"\*\* *([-+]? *\d+) */ *(\d+)(?![\d.e])")
_KEYWORD = re.compile(rf"\b({'|'.join(keyword.kwlist)})\b")


class Grammar(NamedTuple):
    """What a kind of formula may have beyond numbers, arithmetic and the usual functions."""

    characters: str = ""
    functions: Mapping[str, Sequence[int]] = {}  # Each with the numbers of operands that it takes.
    has_lists: bool = False


NUMBERS = Grammar()
MATRICES = Grammar("@[]", {name: [1] for name in matrices.FUNCTIONS})


def parse(what: str, text: str, names: Collection[str], grammar: Grammar = NUMBERS) -> Formula:
    """Read a short formula in the symbols `names`. An error calls it `what`. Letter case counts
    only if two of the names differ in nothing else."""
    try:
        if len(text) > _LONGEST:
            raise ValueError(f"a formula may have {_LONGEST} characters")
        has_twins = len({name.lower() for name in names}) < len(names)
        reader = Reader(text if has_twins else text.lower(), names, grammar)
        operations = ast.BinOp | ast.UnaryOp | ast.Call | ast.Subscript
        if sum(isinstance(x, operations) for x in ast.walk(reader.expression)) > _MOST_OPERATIONS:
            raise ValueError(f"a formula may have {_MOST_OPERATIONS} operations")
        return reader.formula(reader.expression)
    except ValueError as error:
        raise ValueError(f"{what} {checks.short_repr(text)}: {error}") from None


def normalize_characters(text: str) -> str:
    """With spaces for all blanks, and with signs such as ² written as Python has them."""
    return re.sub(r"\s", " ", text.translate(str.maketrans(_AS_TYPED)))


class Reader:
    """It reads `typed`, which begins at the position `first` of a longer text. With None for
    `names`, any name is a symbol."""

    def __init__(
        self, typed: str, names: Collection[str] | None, grammar: Grammar, first: int = 0
    ) -> None:
        self._names, self._grammar = names, grammar
        first, typed = first + len(typed) - len(typed.lstrip()), typed.strip()
        self._source = normalize_characters(typed)
        # The position at which each character of the source was typed, and then that of its end.
        self._positions = [first + i for i, x in enumerate(typed) for _ in _AS_TYPED.get(x, x)]
        self._positions.append(first + len(typed))
        self._check_characters()
        self.expression = self._structure()

    def _fault(self, cause: str, offset: int) -> FormulaError:
        return FormulaError(cause, self._positions[min(max(offset, 0), len(self._source))])

    def _check_characters(self) -> None:
        extra = re.escape(self._grammar.characters)
        if odd := re.search(rf"[^a-zA-Z0-9_.,+*/(){extra} -]", self._source):
            advice = "; write step(x - y) for x > y" if odd[0] in "<>≤≥" else ""
            raise self._fault(f"a formula cannot hold {odd[0]!r}{advice}", odd.start())
        # x^1/2 may mean a square root, as d^1/2 does in a config. Nobody means a power by x^2/2.
        for match in _FRACTION_AFTER_POWER.finditer(self._source):
            above, below = int(match[1].replace(" ", "")[:20]), int(match[2][:20])
            if math.gcd(above, below) == 1:
                raise self._fault(
                    f"^{above}/{below} could be read two ways; write x^({above}/{below}) or "
                    f"(x^{above})/{below}",
                    match.start(),
                )

    def _structure(self) -> ast.expr:
        """A word such as lambda is a name here, so Python's parser is not shown it."""
        source = _KEYWORD.sub(lambda word: "_" * len(word[0]), self._source)
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(source, mode="eval").body
        except (MemoryError, RecursionError):
            raise self._fault(f"a formula may be nested {_DEEPEST} deep", 0) from None
        except SyntaxError as error:
            cause = "it cannot be read; check its brackets, and write 2*x for 2x"
            if "nested" in error.msg:
                cause = f"a formula may be nested {_DEEPEST} deep"
            raise self._fault(cause, (error.offset or len(source) + 1) - 1) from None

    def _text(self, node: ast.expr) -> str:
        return self._source[node.col_offset : node.end_col_offset]

    def formula(self, node: ast.expr, depth: int = 0) -> Formula:
        offset = node.col_offset
        if isinstance(node, ast.BinOp):  # It is at its operator.
            between = self._source[node.left.end_col_offset : node.right.col_offset]
            offset = node.right.col_offset - len(between.lstrip(" )"))
        try:
            if depth > _DEEPEST:
                raise ValueError(f"a formula may be nested {_DEEPEST} deep, or have so many terms")
            return self._formula(node, self._positions[offset], depth + 1)
        except FormulaError:
            raise
        except ValueError as error:
            raise self._fault(str(error), offset) from None

    def _formula(self, node: ast.expr, position: int, depth: int) -> Formula:
        def call(name: str, *operands: ast.expr) -> Call:
            return Call(name, tuple(self.formula(x, depth) for x in operands), position=position)

        match node:
            case ast.Constant(int(value) | float(value)):
                return Constant(_finite(float(str(value))), position=position)
            case ast.Name():
                return self._named(re.sub(r"^z_(?=\d)", "z", self._text(node)), position)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.formula(operand, depth)
            case ast.UnaryOp(ast.USub(), operand):
                return call("negative", operand)
            case ast.BinOp(left, ast.MatMult(), right):
                return call("@", left, right)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                between = self._source[left.end_col_offset : right.col_offset]
                if _is_power(node) and _is_power(right) and "(" not in between:
                    raise ValueError("a^b^c could be read two ways; add brackets")
                if _is_power(node) and self._text(left) == "e" and self._names is not None:
                    return _checked(call("exp", right))
                return _checked(call(_OPERATORS[type(operator)], left, right))
            case ast.Call(ast.Name() as function, arguments, []):
                return self._fitted(call(self._function(self._text(function)), *arguments))
            case ast.Call(ast.Attribute(ast.Name("np" | "numpy" | "math" | "torch"), name)):
                raise ValueError(f"write {name}(…), with no module before it")
            case ast.Subscript(matrix, index):
                return call(
                    "index", matrix, *(index.elts if isinstance(index, ast.Tuple) else [index])
                )
            case ast.Attribute(matrix, "t" | "T") if "transpose" in self._grammar.functions:
                return call("transpose", matrix)
            case ast.List([_, *_] as entries) if self._grammar.has_lists:
                return call("vector", *entries)
            case ast.Tuple():
                raise ValueError("it has a comma outside a function; write decimals with a point")
        raise ValueError(f"a formula cannot hold {checks.short_repr(self._text(node))}")

    def _named(self, name: str, position: int) -> Formula:
        if self._names is None or name in self._names:
            return Symbol(name, position=position)
        if name in CONSTANTS and not checks.known_spelling(name, self._names):
            return CONSTANTS[name]
        return Symbol(checks.choice("variable", name, self._names))

    def _function(self, name: str) -> str:
        name = _OTHER_NAMES.get(name.lower(), name)
        if name in _WRITTEN_OUT:
            raise ValueError(f"a formula has no {name}; write it as {_WRITTEN_OUT[name]}")
        return checks.choice("function", name, [*arrays.FUNCTIONS, *self._grammar.functions])

    def _fitted(self, call: Call) -> Call:
        """The call, once its operands are known to fit its function."""
        name, count, own = call.name, len(call.operands), self._grammar.functions
        if count in own.get(name, ()):
            return call
        needed = 2 if name in _TWO_OPERANDS else 1 if name in arrays.FUNCTIONS else own[name][-1]
        if count != needed:
            raise ValueError(f"{name} takes {needed} in its brackets, not {count}")
        if name == "hermite":
            if not _is_a_number(call.operands[0]):
                raise ValueError("in hermite(n, x), n must be a number")
            checks.integer(
                "hermite's degree", arrays.constant_value(call.operands[0]), 0, _HIGHEST_HERMITE
            )
        return _checked(call)


def _is_power(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)


def _is_a_number(formula: Formula) -> bool:
    return not formula.symbols and arrays.is_scalar(formula)


def _checked(call: Call) -> Call:
    if _is_a_number(call):
        _finite(arrays.constant_value(call))
    return call


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError("a number in it is not finite")
    return value
