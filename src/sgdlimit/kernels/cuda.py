"""Writing a traced `Program` as CUDA C++, which `gpu` compiles and launches.

On a CPU, a kernel works on groups of *lanes*, which fill its vectors, and a *wide* value has a
number in each lane. Here a group is a block of threads and each lane is a thread. `program.py`
describes the instructions, and `placement.py` says where a thread keeps its local arrays.
"""

import math
import struct

from sgdlimit.kernels import placement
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


class _Writer:
    """Collects the `lines` of a kernel. A short value that is used once is written where it is
    used."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._unrolled = placement.loops_to_unroll(program)
        self._workspace = placement.workspace(program)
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
        # An array that all threads share has the lanes as its last axis.
        if memory in self._workspace or (access.is_wide and not memory.is_local):
            offset = f"{offset} * {self._program.width} + threadIdx.x"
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

    def declare_arrays(self) -> None:
        program = self._program
        size = placement.workspace_size(program)
        for array in program.locals:
            if array in self._workspace:
                first = f"(blockIdx.x * {size}LL + {self._workspace[array].start})"
                line = f"double* __restrict__ {array.name} = workspace + {first} * {program.width};"
            else:
                line = f"{_TYPES[array.kind]} {array.name}[{array.size}] = {{}};"
            self.lines.append(f"  {line}")

    def _pragma(self, loop: Instruction, is_in_unrolled: bool) -> str:
        """Return the line that says how far to unroll a loop. Four turns of an innermost loop at
        once let their loads wait together. A 1 forbids unrolling, which keeps compiling quick."""
        if loop in self._unrolled:
            return "#pragma unroll"
        is_innermost = loop.body and not any(inner.body for inner in loop.body.instructions)
        has_known_end = loop.operands[1].operation == "constant"
        turns = 4 if is_innermost and has_known_end and not is_in_unrolled else 1
        return f"#pragma unroll {turns}"

    def write_body(self, body: Body, indent: str, is_in_unrolled: bool = False) -> None:
        for instruction in body.instructions:
            if instruction.operation == "loop":
                self.lines.append(indent + self._pragma(instruction, is_in_unrolled))
            if statement := self._statement(instruction):
                self.lines.append(indent + statement)
            if instruction.body is not None:
                is_unrolled = is_in_unrolled or instruction in self._unrolled
                self.write_body(instruction.body, indent + "  ", is_unrolled)
                self.lines.append(indent + "}")


def source(program: Program) -> str:
    """Return the text of the function `kernel`, to be launched with a block for each group and a
    thread for each lane. Its last argument is zeros over (group, entry, lane), with as many entries
    as `placement.workspace_size` says."""
    arguments = [
        f"{_TYPES[arg.kind]}{'* __restrict__' if isinstance(arg, Memory) else ''} {arg.name}"
        for arg in program.arguments
    ]
    writer = _Writer(program)
    writer.declare_arrays()
    writer.write_body(program.body, "  ")
    # The 1 lets the compiler take all the registers that it can use.
    head = f'extern "C" __global__ void __launch_bounds__({program.width}, 1) kernel('
    declared = ",\n    ".join([*arguments, "double* __restrict__ workspace"])
    return "\n".join([_ESTIMATES, head, f"    {declared}) {{", *writer.lines, "}", ""])
