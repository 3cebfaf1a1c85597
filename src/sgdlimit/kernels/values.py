"""The numbers that a kernel computes with. As in NumPy, a single number is copied to every lane."""

from collections.abc import Callable
from typing import Any, TypeAlias

from sgdlimit.kernels.program import BEING_TRACED, Instruction, Kind

Operand: TypeAlias = "Value | float"
_COMPARISONS = ("<", "<=", ">", ">=")
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "/": 1}


def _operator(sign: str, is_reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(value: "Value", other: Operand) -> "Value":
        is_identity = not isinstance(other, Value) and other == _IDENTITIES.get(sign)
        if is_identity and not (is_reflected and sign in "-/"):
            return value
        operands = (other, value) if is_reflected else (value, other)
        return operation(
            sign, value.kind, *operands, result="flag" if sign in _COMPARISONS else None
        )

    return apply


class Value:
    """A number that will be known when the kernel runs."""

    __array_ufunc__ = None  # A NumPy number on the left then leaves the operator to this class.

    def __init__(self, instruction: Instruction) -> None:
        self.instruction, self.kind, self.is_wide = (
            instruction,
            instruction.kind,
            instruction.is_wide,
        )

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; choose with `where` or `when`")

    def __neg__(self) -> "Value":
        return operation("negate", "real", self)

    def __abs__(self) -> "Value":
        return operation("fabs", "real", self)

    def __invert__(self) -> "Value":
        """The opposite of a flag."""
        return operation("^", "flag", self, 1)

    __add__, __radd__ = _operator("+"), _operator("+", is_reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", is_reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", is_reflected=True)
    __floordiv__ = _operator("//")  # For indices that are not negative.
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = (
        _operator("<"),
        _operator("<="),
        _operator(">"),
        _operator(">="),
    )


def instruction_for(operand: Operand, kind: Kind, is_wide: bool = False) -> Instruction:
    """The operand as this kind of number. An index may become a real, and one number many."""
    program = BEING_TRACED.get()
    if not isinstance(operand, Value):
        if kind != "real" and operand != int(operand):
            raise TypeError(f"{operand} is not a whole number")
        number = float(operand) if kind == "real" else int(operand)
        return program.add_once("constant", (), kind, is_wide, number)
    found = operand.instruction
    if (found.kind, kind) == ("index", "real"):
        found = program.add_once("to_real", (found,), kind, found.is_wide)
    if found.kind != kind or found.is_wide > is_wide:
        raise TypeError(f"{kind} is needed, with as many lanes or fewer, not {found.kind}")
    return found if found.is_wide == is_wide else program.add_once("splat", (found,), kind, True)


def _any_is_wide(*operands: Operand) -> bool:
    return any(isinstance(each, Value) and each.is_wide for each in operands)


def operation(
    name: str, kind: Kind, *operands: Operand, result: Kind | None = None, detail: Any = None
) -> Value:
    """On operands of one kind, lane by lane."""
    is_wide = _any_is_wide(*operands)
    alike = tuple(instruction_for(each, kind, is_wide) for each in operands)
    return Value(BEING_TRACED.get().add_once(name, alike, result or kind, is_wide, detail))


def real(x: Operand) -> Value:
    return Value(instruction_for(x, "real", _any_is_wide(x)))


def splat(x: Operand) -> Value:
    """A real number in every lane."""
    return Value(instruction_for(x, "real", is_wide=True))


def sqrt(x: Operand) -> Value:
    return operation("sqrt", "real", x)


def copysign(size: Operand, sign: Operand) -> Value:
    return operation("copysign", "real", size, sign)


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """x·y + z, in one rounding where the processor can."""
    return operation("fma", "real", x, y, z)


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    kinds: list[Kind] = [x.kind for x in (if_true, if_false) if isinstance(x, Value)]
    kind, is_wide = kinds[0] if kinds else "real", _any_is_wide(condition, if_true, if_false)
    choices = (instruction_for(each, kind, is_wide) for each in (if_true, if_false))
    operands = instruction_for(condition, "flag", is_wide), *choices
    return Value(BEING_TRACED.get().add_once("where", operands, kind, is_wide))


def equal(x: Value, y: Operand) -> Value:
    return (x >= y) & (x <= y)


def minimum(x: Operand, y: Operand) -> Value:
    """It is x if either is NaN."""
    return where(x >= y, y, x)


def maximum(x: Operand, y: Operand) -> Value:
    """It is x if either is NaN."""
    return where(x <= y, y, x)


def as_bits(x: Operand) -> Value:
    """The 64 bits that a real number is stored as."""
    return operation("as_bits", "real", x, result="bits")


def as_real(bits: Value) -> Value:
    return operation("as_real", "bits", bits, result="real")


def anywhere(condition: Value) -> Value:
    """Whether it holds in any lane. It may only decide whether to skip work, since on a GPU each
    thread answers for itself."""
    if not condition.is_wide:
        return condition
    return Value(BEING_TRACED.get().add_once("anywhere", (condition.instruction,), "flag", False))


def lane(x: Value, number: int) -> Value:
    """One lane's number. On a GPU each thread takes its own, so there all lanes must be equal."""
    return Value(BEING_TRACED.get().add_once("lane", (x.instruction,), x.kind, False, number))


def sum_of_lanes(x: Value) -> Value:
    """This and `call` are for the CPU alone."""
    terms = [lane(x, number) for number in range(BEING_TRACED.get().width)]
    while len(terms) > 1:
        terms = [terms[i] + terms[i + 1] for i in range(0, len(terms), 2)]
    return terms[0]


def call(function: str, x: Value) -> Value:
    """Apply a compiled function of one float, which `cpu.register` has named, to each lane."""
    return operation("call", "real", x, detail=function)
