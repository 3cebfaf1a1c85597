"""Computing many formulas of single numbers at many points, with no kernel for each model.

A closed form can have 10⁵ operations, which would take the compiler minutes. So it is written on a
*tape*, which is an array with a row for each operation: its code, and the *registers* of its result
and its operands. One compiled kernel runs any tape. A register holds a number for each of many
points, so that reading a row costs little beside computing it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.primitives import Buffer, Value, equal, loop, real, when
from sgdlimit.problem.activations import AnyActivation, evaluation
from sgdlimit.problem.formulas import entrywise
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, nodes
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.closed_forms import special
from sgdlimit.theory.means.closed_forms.factors import symbol_and_place

_ROW_LENGTH = 7  # The code, the result, and up to five operands.
_NUMBERS_AT_ONCE = 2**16  # In all registers together, so that they stay in the processor's cache.


class _Operation(NamedTuple):
    name: str
    operand_count: int
    activation: AnyActivation | None = None  # If the operation applies a user's Python functions.

    def in_kernel(self, *operands: Value) -> Value:
        if self.activation:
            return evaluation.in_kernel(self.activation, operands[0], self.name.count("'"))
        compute = special.OPERATIONS.get(self.name) or entrywise.OPERATIONS[self.name].in_kernel
        return real(compute(*operands))


# Every kernel has these, so that most tapes share one.
_USUAL_OPERATIONS = [
    *(_Operation(name, 2) for name in ("*", "+", "-", "/", "chain", "min", "max", "angle")),
    *(_Operation(name, 1) for name in ("negative", "sqrt", "abs", "sign", "step", "bell")),
    _Operation("normal_erf", 1),
]


@Kernel
def _run(operations: tuple[_Operation, ...], tape: Buffer, registers: Buffer) -> None:
    """Run a tape on registers over (register, group, lane)."""
    wide = registers.in_lanes()
    for number in loop(tape.length):
        row = tape[number]
        code, result = row[0], wide[row[1]]
        for own_code, operation in enumerate(operations):
            with when(equal(code, own_code)):
                operands = [wide[row[2 + i]] for i in range(operation.operand_count)]
                for group in loop(result.length):
                    result[group] = operation.in_kernel(*(x[group] for x in operands))


def _operation_of(activations: Mapping[str, AnyActivation], node: Call) -> _Operation:
    return _Operation(node.name, len(node.operands), activations.get(node.name.rstrip("'")))


class Tape:
    """Formulas in which the only arrays are symbols under an index, ready to be computed.

    `inputs` lists the entries of symbols that they read. `activations` has any Python activations
    that they call, by their names.
    """

    def __init__(
        self, formulas: Sequence[Formula], activations: Mapping[str, AnyActivation] | None = None
    ) -> None:
        calls = [x for x in nodes(formulas) if isinstance(x, Call) and not symbol_and_place(x)]
        last_readers = {operand: node for node in calls for operand in node.operands}
        read = dict.fromkeys([*formulas, *last_readers])
        self.inputs = [x for x in read if symbol_and_place(x)]
        constants = [x for x in read if isinstance(x, Constant)]
        self._constants = np.array([x.value for x in constants])[:, None]

        operations = [_operation_of(activations or {}, node) for node in calls]
        others = sorted({*operations} - {*_USUAL_OPERATIONS}, key=lambda operation: operation.name)
        self._operations = *_USUAL_OPERATIONS, *others
        codes = {operation: code for code, operation in enumerate(self._operations)}

        # A register is used again once its last reader has been computed.
        registers = {node: number for number, node in enumerate([*constants, *self.inputs])}
        kept, free, rows = {*formulas, *constants}, list[int](), []
        self._register_count = len(registers)
        for node, operation in zip(calls, operations, strict=True):
            spent = (x for x in dict.fromkeys(node.operands) if last_readers[x] is node)
            free += [registers[x] for x in spent if x not in kept]
            if not free:
                free.append(self._register_count)
                self._register_count += 1
            registers[node] = free.pop()
            row = [codes[operation], registers[node], *(registers[x] for x in node.operands)]
            rows.append(row + [0] * (_ROW_LENGTH - len(row)))
        self._rows = np.array(rows, np.int64).reshape(-1, _ROW_LENGTH)
        self._results = np.array([registers[formula] for formula in formulas], int)

    def __len__(self) -> int:
        return len(self._rows)

    def __call__(self, inputs: Array) -> Array:
        """Return the formulas over (formula, point), from the `inputs` over (input, point)."""
        count, first = inputs.shape[1], len(self._constants)
        groups = min(_NUMBERS_AT_ONCE // (WIDTH * self._register_count), math.ceil(count / WIDTH))
        registers = aligned_zeros(self._register_count, max(groups, 1))
        flat = registers.reshape(self._register_count, -1)
        flat[:first] = self._constants
        results = np.empty((len(self._results), count))
        for begin in range(0, count, flat.shape[1]):
            chunk = inputs[:, begin : begin + flat.shape[1]]
            flat[first : first + len(chunk), : chunk.shape[1]] = chunk
            _run(self._operations, self._rows, registers)
            results[:, begin : begin + flat.shape[1]] = flat[self._results, : chunk.shape[1]]
        return results
