"""Writing a traced `Program` as CUDA C++, which `gpu` compiles and launches.

On a CPU, a kernel works on groups of *lanes*, which fill its vectors, and a *wide* value has a
number in each lane. Here a group is a block of threads and each lane is a thread. `program.py`
describes the instructions.
"""

import math
import struct
from collections.abc import Iterator

from sgdlimit.kernels.program import Body, Instruction, Memory, Program

_TYPES = {"real": "double", "bits": "unsigned long long", "index": "long long", "flag": "bool"}
_FORMS = {
    "negate": "(-{0})",
    "fabs": "fabs({0})",
    "sqrt": "sqrt({0})",
    "estimate_reciprocal": "estimate_reciprocal({0})",
    "estimate_inverse_root": "estimate_inverse_root({0})",
    "copysign": "copysign({0}, {1})",
    "fma": "fma({0}, {1}, {2})",
    "where": "({0} ? {1} : {2})",
    "as_bits": "(unsigned long long) __double_as_longlong({0})",
    "as_real": "__longlong_as_double({0})",
    "to_real": "(double) {0}",
    "//": "({0} / {1})",
    # A thread sees only its own lane, so these three have nothing to do.
    "splat": "{0}",
    "anywhere": "{0}",
    "lane": "{0}",
    **{sign: f"({{0}} {sign} {{1}})" for sign in [*"+-*/&|^<>", "<=", ">=", "<<", ">>"]},
}
# CUDA C++ has no names for these two instructions. A build for the host must bring its own.
_ESTIMATES = """#ifdef __CUDA_ARCH__
__device__ inline double estimate_reciprocal(double x) {
  asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}
__device__ inline double estimate_inverse_root(double x) {
  asm("rsqrt.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}
#endif"""
_MAX_INLINE_LENGTH = 60  # In characters. A longer expression gets a line and a name of its own.


def _constant(value: Instruction) -> str:
    """Return a constant as C++. Infinities and NaN have no literal, and are written as bits."""
    if value.kind != "real":
        return f"{value.detail}{'ULL' if value.kind == 'bits' else ''}"
    if math.isfinite(value.detail):
        return repr(value.detail) if math.copysign(1, value.detail) > 0 else f"({value.detail!r})"
    return f"__longlong_as_double(0x{struct.pack('>d', value.detail).hex()}ULL)"


def _instructions(body: Body) -> Iterator[Instruction]:
    """Yield every instruction of the body, with those inside its loops and branches."""
    for instruction in body.instructions:
        yield instruction
        if instruction.body is not None:
            yield from _instructions(instruction.body)


def _loops_to_unroll(program: Program) -> set[Instruction]:
    """Return the loops on whose counters any index into a local array depends. A thread keeps such
    an array in registers only if every index into it is a constant."""
    waiting = [
        instruction.operands[0]
        for instruction in _instructions(program.body)
        if instruction.operation in ("load", "store") and instruction.detail.is_local
    ]
    needed = set()
    while waiting:
        if (value := waiting.pop()) not in needed:
            needed.add(value)
            waiting += value.operands
    return {instruction for instruction in needed if instruction.operation == "loop"}


class _Writer:
    """Collects the `lines` of a kernel. A short value that is used once is written where it is
    used."""

    def __init__(self, program: Program, in_registers: bool) -> None:
        self._width = program.width
        self._unrolled = _loops_to_unroll(program) if in_registers else set()
        self.lines: list[str] = []
        self._inlined: dict[Instruction, str] = {}

    def _text(self, value: Instruction) -> str:
        if value.operation == "constant":
            return _constant(value)
        return self._inlined.get(value, value.name)

    def _element(self, access: Instruction) -> str:
        """Return the array element that a load or a store names."""
        memory = access.detail
        offset = self._text(access.operands[0])
        # An argument has the lanes as its last axis. A local array is the thread's own.
        if access.is_wide and not memory.is_local:
            offset = f"{offset} * {self._width} + threadIdx.x"
        return f"{memory.name}[{offset}]"

    def _statement(self, instruction: Instruction) -> str:
        """Return an instruction's line, which is empty if its value is unused or inlined."""
        name = instruction.name
        operands = [self._text(operand) for operand in instruction.operands]
        match instruction.operation:
            case "each_group":
                return f"{{ const long long {name} = blockIdx.x;"
            case "loop":
                step = instruction.detail
                test = f"{name} {'<' if step > 0 else '>'} {operands[1]}"
                return f"for (long long {name} = {operands[0]}; {test}; {name} += {step}) {{"
            case "when":
                return f"if ({operands[0]}) {{"
            case "break_if":
                return f"if ({operands[0]}) break;"
            case "store":
                return f"{self._element(instruction)} = {operands[1]};"
        if not instruction.uses or instruction.operation in ("constant", "argument"):
            return ""
        if instruction.operation == "load":
            return f"const {_TYPES[instruction.kind]} {name} = {self._element(instruction)};"
        expression = _FORMS[instruction.operation].format(*operands)
        if instruction.uses == 1 and len(expression) <= _MAX_INLINE_LENGTH:
            self._inlined[instruction] = expression
            return ""
        return f"const {_TYPES[instruction.kind]} {name} = {expression};"

    def write_body(self, body: Body, indent: str) -> None:
        for instruction in body.instructions:
            if instruction.operation == "loop":
                limit = "" if instruction in self._unrolled else " 1"  # 1 forbids unrolling.
                self.lines.append(f"{indent}#pragma unroll{limit}")
            if statement := self._statement(instruction):
                self.lines.append(indent + statement)
            if instruction.body is not None:
                self.write_body(instruction.body, indent + "  ")
                self.lines.append(indent + "}")


def source(program: Program, in_registers: bool = False) -> str:
    """Return the text of the function `kernel`, to be launched with a block for each group and a
    thread for each lane. With `in_registers`, loops are unrolled so that local arrays can stay in
    registers, which suits only small arrays."""
    arguments = ",\n    ".join(
        f"{_TYPES[arg.kind]}{'* __restrict__' if isinstance(arg, Memory) else ''} {arg.name}"
        for arg in program.arguments
    )
    arrays = [f"  {_TYPES[x.kind]} {x.name}[{x.size}] = {{}};" for x in program.locals]
    writer = _Writer(program, in_registers)
    writer.write_body(program.body, "  ")
    head = f'extern "C" __global__ void __launch_bounds__({program.width}) kernel('
    return "\n".join([_ESTIMATES, head, f"    {arguments}) {{", *arrays, *writer.lines, "}", ""])
