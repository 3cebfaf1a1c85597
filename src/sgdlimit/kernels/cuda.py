"""A program as CUDA C++. A group of lanes is a block of threads, and each lane is a thread."""

import math
import struct
from collections.abc import Iterator

from sgdlimit.kernels.program import Block, Instruction, Memory, Program

_TYPES = {"real": "double", "bits": "unsigned long long", "index": "long long", "flag": "bool"}
_FORMS = {
    "negate": "(-{0})",
    "fabs": "fabs({0})",
    "sqrt": "sqrt({0})",
    "copysign": "copysign({0}, {1})",
    "fma": "fma({0}, {1}, {2})",
    "where": "({0} ? {1} : {2})",
    "as_bits": "(unsigned long long) __double_as_longlong({0})",
    "as_real": "__longlong_as_double({0})",
    "to_real": "(double) {0}",
    "//": "({0} / {1})",
    "splat": "{0}",
    "anywhere": "{0}",
    "lane": "{0}",
    **{sign: f"({{0}} {sign} {{1}})" for sign in [*"+-*/&|^<>", "<=", ">=", "<<", ">>"]},
}
_LONGEST_EXPRESSION = 60  # Characters. A longer one gets a line and a name of its own.


def _constant(value: Instruction) -> str:
    if value.kind != "real":
        return f"{value.detail}{'ULL' if value.kind == 'bits' else ''}"
    if math.isfinite(value.detail):
        return repr(value.detail) if math.copysign(1, value.detail) > 0 else f"({value.detail!r})"
    return f"__longlong_as_double(0x{struct.pack('>d', value.detail).hex()}ULL)"


def _instructions(block: Block) -> Iterator[Instruction]:
    for each in block.instructions:
        yield each
        if each.body is not None:
            yield from _instructions(each.body)


def _loops_to_unroll(program: Program) -> set[Instruction]:
    """A thread keeps a local array in registers only if every index into it is a constant. So these
    are the loops whose counters such an index depends on."""
    waiting = [
        each.operands[0]
        for each in _instructions(program.body)
        if each.operation in ("load", "store") and each.detail.size is not None
    ]
    needed = set()
    while waiting:
        if (value := waiting.pop()) not in needed:
            needed.add(value)
            waiting += value.operands
    return {each for each in needed if each.operation == "loop"}


class _Writer:
    def __init__(self, program: Program, in_registers: bool) -> None:
        self._width = program.width
        self._unrolled = _loops_to_unroll(program) if in_registers else set()
        self.lines: list[str] = []
        self._written_in_place: dict[Instruction, str] = {}

    def _text(self, value: Instruction) -> str:
        if value.operation == "constant":
            return _constant(value)
        return self._written_in_place.get(value, value.name)

    def _element(self, access: Instruction) -> str:
        memory, offset = access.detail, self._text(access.operands[0])
        if access.is_wide and memory.size is None:  # A local array is the thread's own.
            offset = f"{offset} * {self._width} + threadIdx.x"
        return f"{memory.name}[{offset}]"

    def _statement(self, each: Instruction) -> str:
        """It is empty if the value is not used, or is written where it is used."""
        name, operands = each.name, [self._text(operand) for operand in each.operands]
        match each.operation:
            case "each_group":
                return f"{{ const long long {name} = blockIdx.x;"
            case "loop":
                test = f"{name} {'<' if each.detail > 0 else '>'} {operands[1]}"
                return f"for (long long {name} = {operands[0]}; {test}; {name} += {each.detail}) {{"
            case "when":
                return f"if ({operands[0]}) {{"
            case "break_if":
                return f"if ({operands[0]}) break;"
            case "store":
                return f"{self._element(each)} = {operands[1]};"
        if not each.uses or each.operation in ("constant", "argument"):
            return ""
        if each.operation == "load":
            return f"const {_TYPES[each.kind]} {name} = {self._element(each)};"
        expression = _FORMS[each.operation].format(*operands)
        if each.uses == 1 and len(expression) <= _LONGEST_EXPRESSION:
            self._written_in_place[each] = expression
            return ""
        return f"const {_TYPES[each.kind]} {name} = {expression};"

    def block(self, block: Block, indent: str) -> None:
        for each in block.instructions:
            if each.operation == "loop":
                self.lines.append(f"{indent}#pragma unroll{'' if each in self._unrolled else ' 1'}")
            if statement := self._statement(each):
                self.lines.append(indent + statement)
            if each.body is not None:
                self.block(each.body, indent + "  ")
                self.lines.append(indent + "}")


def source(program: Program, in_registers: bool = False) -> str:
    """The function `kernel`. It is launched with a block for each group, of a thread for each
    lane. Local arrays can be kept `in_registers` if they are small."""
    arguments = ",\n    ".join(
        f"{_TYPES[each.kind]}{'* __restrict__' if isinstance(each, Memory) else ''} {each.name}"
        for each in program.arguments
    )
    arrays = [f"  {_TYPES[each.kind]} {each.name}[{each.size}] = {{}};" for each in program.locals]
    writer = _Writer(program, in_registers)
    writer.block(program.body, "  ")
    head = f'extern "C" __global__ void __launch_bounds__({program.width}) kernel('
    return "\n".join([head, f"    {arguments}) {{", *arrays, *writer.lines, "}", ""])
