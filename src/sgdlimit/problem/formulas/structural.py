"""The operations that move an array's entries about, or combine them, such as slices and products.

Each is a class that says how NumPy computes it, how a compiled kernel does, how a derivative passes
back through it, and how it reads entry by entry. The functions at the end build them, and leave out
any that would do nothing. `array_functions.py` writes all that users type in terms of these few.

A formula's entries lie in one flat list, with a matrix row by row. In NumPy a value is over (entry,
sample). A node's *adjoint* is the derivative of some number in that node's entries. An entry may be
a whole *d-vector*, such as a student's weights, and the linear operations then act on those.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sgdlimit.kernels import linear_algebra
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Repeated,
    Variable,
    Vector,
    fma,
    loop,
    maximum,
    real,
)
from sgdlimit.problem.formulas.algebra import ONE, ZERO, broadcast, call, multiply, negative, sum_of
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, nodes
from sgdlimit.problem.state import Array

_MAX_WRITTEN_INVERSE = 8  # The rows of an inverse that is written out, which takes n⁴ operations.
Entries: TypeAlias = Sequence[Formula]  # An array, with a formula for each of its entries.
NewArray: TypeAlias = Callable[[int], Buffer]  # It gives a kernel a local array of this size.


class Window(NamedTuple):
    """Some places in a flat array, as a view in NumPy has them. The index (i, j) of the window is
    the place offset + i·strides[0] + j·strides[1]. Only a stride of 0 may repeat a place."""

    offset: int
    lengths: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.lengths)

    def simplified(self) -> "Window":
        """Return the same places in the same order, with as few axes as possible."""
        axes: list[tuple[int, int]] = []
        for length, stride in zip(self.lengths, self.strides, strict=True):
            if axes and axes[-1][1] == length * stride:
                axes[-1] = axes[-1][0] * length, stride
            elif length > 1:
                axes.append((length, stride))
        return Window(self.offset, tuple(x[0] for x in axes), tuple(x[1] for x in axes))

    def places(self) -> list[int]:
        indices = itertools.product(*map(range, self.lengths))
        return [self.offset + int(np.dot(index, self.strides)) for index in indices]

    def view(self, rows: Array) -> Array:
        """Return these rows of an array over (entry, sample), with the window's own axes."""
        strides = *(stride * rows.strides[0] for stride in self.strides), rows.strides[1]
        return as_strided(rows[self.offset :], (*self.lengths, rows.shape[1]), strides)

    def each_place(self) -> Iterator[tuple[Index, Index]]:
        """Loop in a kernel over the window's entries, with each one's number and its place."""
        if not self.lengths:
            yield 0, self.offset
            return
        inner = Window(self.offset, self.lengths[1:], self.strides[1:])
        for i in loop(self.lengths[0]):
            for number, place in inner.each_place():
                yield i * inner.size + number, i * self.strides[0] + place


class Target(NamedTuple):
    """A window in a new array of this size."""

    window: Window
    size: int


class Product(NamedTuple):
    """The sizes in a product of a `rows` × `inner` matrix and an `inner` × `columns` one."""

    rows: int
    inner: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


class Structural:
    """One kind of operation. Each method takes the node, and the values of its operands."""

    is_linear = True  # If true, each entry is a fixed sum of the operands' entries.

    def on_arrays(self, node: Call, *operands: Any) -> Array:
        """Return the value in NumPy. A single row may stand for entries that are all the same."""
        raise NotImplementedError

    def in_kernel(self, node: Call, new: NewArray, *operands: Any) -> Vector:
        raise NotImplementedError

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        """Return what the node's adjoint adds to that of its operand number `place`. In both, one
        number may stand for all entries."""
        return ZERO

    def written_out(self, node: Call, *operands: Any) -> Entries:
        """Return a formula for each entry, from those of the operands' entries."""
        raise NotImplementedError

    def additions(self, node: Call) -> int:
        """Return about how many additions the node costs a kernel."""
        return node.size


class _Ones(Structural):
    is_linear = False

    def on_arrays(self, node: Call, *operands: Any) -> Array:
        return np.ones((1, 1))

    def in_kernel(self, node: Call, new: NewArray, *operands: Any) -> Vector:
        return Repeated(1.0)

    def written_out(self, node: Call, *operands: Any) -> Entries:
        return [ONE] * node.size


class _List(Structural):
    """The array whose entries are the operands, each of which is one number."""

    def on_arrays(self, node: Call, *operands: Any) -> Array:
        return np.vstack(np.broadcast_arrays(*operands))

    def in_kernel(self, node: Call, new: NewArray, *operands: Any) -> Vector:
        array = new(node.size)
        for i, entry in enumerate(operands):
            array[i] = entry[0]
        return array

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        return adjoint if adjoint.size == 1 else call("index", adjoint, place)

    def written_out(self, node: Call, *operands: Any) -> Entries:
        return [entry for (entry,) in operands]


class _Take(Structural):
    """The operand's entries in a window. It serves for slices, transposes and broadcasting. The
    operation "index" is the same for a single entry, whose place is its second operand."""

    def on_arrays(self, node: Call, *operands: Any) -> Array:
        return window_of(node).view(operands[0]).reshape(node.size, -1)

    def in_kernel(self, node: Call, new: NewArray, *operands: Any) -> Vector:
        source, window = operands[0], window_of(node)
        if node.size == 1 or isinstance(source, Repeated):
            return Repeated(source[window.offset])
        array = new(node.size)
        for number, place in window.each_place():
            array[number] = source[place]
        return array

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        return add_at(broadcast(adjoint, node.size), window_of(node), node.operands[0].size)

    def written_out(self, node: Call, *operands: Any) -> Entries:
        return [operands[0][place] for place in window_of(node).places()]


def _sum_of_rows(rows: Array) -> Array:
    """Sum over the first axis. NumPy's own order of additions depends on the other axes and on the
    layout in memory, so a sample's rounding would depend on the samples beside it."""
    if len(rows) <= 8:
        return np.asarray(functools.reduce(np.add, rows))
    return np.asarray(np.ascontiguousarray(rows.T).sum(axis=-1).T)


class _AddAt(Structural):
    """An array of zeros, with the operand's entries added in a window. It is the transpose of
    "take", and serves for stacking, for diagonal matrices, and for sums along an axis."""

    def on_arrays(self, node: Call, *operands: Any) -> Array:
        window = window_of(node)
        array = np.zeros((node.size, operands[0].shape[1]))
        terms = operands[0].reshape(*window.lengths, -1)
        for axis, stride in enumerate(window.strides):
            if not stride:
                terms = _sum_of_rows(terms.swapaxes(0, axis))[None].swapaxes(0, axis)
        window._replace(lengths=terms.shape[:-1]).view(array)[...] = terms
        return array

    def in_kernel(self, node: Call, new: NewArray, *operands: Any) -> Vector:
        array, window = new(node.size), window_of(node)
        for i in loop(node.size):
            array[i] = 0
        for number, place in window.each_place():
            array[place] = operands[0][number] + (array[place] if 0 in window.strides else 0)
        return array

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        return adjoint if adjoint.size == 1 else take(adjoint, window_of(node))

    def written_out(self, node: Call, *operands: Any) -> Entries:
        terms: list[list[Formula]] = [[] for _ in range(node.size)]
        for place, entry in zip(window_of(node).places(), operands[0], strict=True):
            terms[place].append(entry)
        return list(map(sum_of, terms))

    def additions(self, node: Call) -> int:
        return node.size + node.operands[0].size


class _Sum(Structural):
    """The sum of all of the operand's entries."""

    def _join(self, total: Any, entry: Any) -> Any:
        return total + entry

    def on_arrays(self, node: Call, *operands: Any) -> Array:
        return _sum_of_rows(operands[0])[None]

    def in_kernel(self, node: Call, new: NewArray, *operands: Any) -> Vector:
        total = Variable(node.name, real(operands[0][0]))
        for i in loop(1, node.operands[0].size):
            total.value = self._join(total.value, operands[0][i])
        return Repeated(total.value)

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        return adjoint

    def written_out(self, node: Call, *operands: Any) -> Entries:
        return [sum_of(operands[0])]

    def additions(self, node: Call) -> int:
        return node.operands[0].size


class _Largest(_Sum):
    """The maximum m in m + log(sum(exp(x − m))). It cancels there, so it has the slope 0."""

    is_linear = False

    def _join(self, total: Any, entry: Any) -> Any:
        return maximum(total, entry)

    def on_arrays(self, node: Call, *operands: Any) -> Array:
        return np.asarray(np.maximum.reduce(operands[0], axis=0, keepdims=True))

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        return ZERO

    def written_out(self, node: Call, *operands: Any) -> Entries:
        return [functools.reduce(functools.partial(call, "max"), operands[0])]


def _matrices(rows: Array, *shape: int) -> Array:
    """Return a value over (entry, sample) as a stack of matrices, with one for each sample."""
    return np.ascontiguousarray(rows.T).reshape(-1, *shape)


class _MatrixProduct(Structural):
    """The product of two matrices. The second may be one column of d-vectors."""

    is_linear = False

    def on_arrays(self, node: Call, *operands: Any) -> Array:
        rows, inner, columns = node.layout
        product = _matrices(operands[0], rows, inner) @ _matrices(operands[1], inner, columns)
        return np.asarray(product.reshape(-1, node.size).T)

    def in_kernel(self, node: Call, new: NewArray, *operands: Any) -> Vector:
        (rows, inner, columns), (left, right) = node.layout, operands
        product = new(node.size)
        for i in loop(rows):
            for j in loop(columns):
                place = i * columns + j
                product[place] = left[i * inner] * right[j]
                for m in loop(1, inner):
                    product[place] = fma(
                        left[i * inner + m], right[m * columns + j], product[place]
                    )
        return product

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        (rows, inner, columns), (left, right) = node.layout, node.operands
        adjoint = broadcast(adjoint, node.size)
        if place == 1:
            return matrix_product(transpose(left, rows), adjoint, inner=rows)
        if right.is_vector:
            return gram(adjoint, right)
        return matrix_product(adjoint, transpose(right, inner), inner=columns)

    def written_out(self, node: Call, *operands: Any) -> Entries:
        (rows, inner, columns), (left, right) = node.layout, operands
        return [
            sum_of(map(multiply, left[i * inner : (i + 1) * inner], right[j::columns]))
            for i in range(rows)
            for j in range(columns)
        ]

    def additions(self, node: Call) -> int:
        return math.prod(node.layout)


class _Inverse(Structural):
    """The inverse of a square matrix. It is not finite if the matrix is exactly singular."""

    is_linear = False

    def on_arrays(self, node: Call, *operands: Any) -> Array:
        n = math.isqrt(node.size)
        matrices = _matrices(operands[0], n, n)
        inverses = np.full_like(matrices, np.nan)
        is_regular = np.isfinite(np.linalg.slogdet(matrices).logabsdet)
        inverses[is_regular] = np.linalg.inv(matrices[is_regular])
        return inverses.reshape(-1, node.size).T

    def in_kernel(self, node: Call, new: NewArray, *operands: Any) -> Vector:
        n = math.isqrt(node.size)
        matrix, inverse = new(node.size), new(node.size)
        linear_algebra.copy(operands[0], matrix, node.size)
        linear_algebra.invert(matrix.reshape(n, n), inverse.reshape(n, n))
        return inverse

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        n = math.isqrt(node.size)
        transposed = transpose(node, n)
        left = matrix_product(transposed, broadcast(adjoint, node.size), inner=n)
        return negative(matrix_product(left, transposed, inner=n))

    def written_out(self, node: Call, *operands: Any) -> Entries:
        """Return the adjugate over the determinant, by the Faddeev–LeVerrier recurrence."""
        n = math.isqrt(node.size)
        if n > _MAX_WRITTEN_INVERSE:
            raise ValueError(f"inv may have {_MAX_WRITTEN_INVERSE} rows here, not {n}")
        matrix, adjugate = call("vector", *operands[0]), diagonal_matrix(ONE, n)
        for order in range(1, n + 1):
            product = matrix_product(matrix, adjugate, inner=n)
            coefficient = call("/", call("sum", take(product, diagonal_window(n))), order)
            if order < n:
                adjugate = call("-", product, diagonal_matrix(coefficient, n))
        return entries(call("/", adjugate, coefficient))

    def additions(self, node: Call) -> int:
        return 4 * node.size * math.isqrt(node.size)


# The last three operations take d-vectors. They are never computed, since `language/reduction.py`
# first rewrites them in terms of fields and overlaps.


class _Dot(Structural):
    """The inner product of each d-vector in one array with the same entry of another."""

    is_linear = False

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        return multiply(adjoint, node.operands[1 - place])


class _Gram(Structural):
    """The matrix of the inner products of each d-vector in one array with each in another."""

    is_linear = False

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        adjoint, other = broadcast(adjoint, node.size), node.operands[1 - place]
        coefficients = transpose(adjoint, other.size) if place == 1 else adjoint
        return matrix_product(coefficients, other, inner=other.size)


class _TimesCovariance(Structural):
    """Each d-vector times the inputs' covariance Σ, which is symmetric."""

    def adjoint(self, node: Call, place: int, adjoint: Formula) -> Formula:
        return call(node.name, adjoint)


OPERATIONS: dict[str, Structural] = {
    "ones": _Ones(),
    "vector": _List(),
    "index": _Take(),
    "take": _Take(),
    "add_at": _AddAt(),
    "sum": _Sum(),
    "largest": _Largest(),
    "@": _MatrixProduct(),
    "inverse": _Inverse(),
    "dot": _Dot(),
    "gram": _Gram(),
    "times_covariance": _TimesCovariance(),
}


def is_linear(node: Call) -> bool:
    """Return whether each of an operation's entries is a fixed linear combination of its operands'
    entries. The second operand of "index" is a place, and does not count."""
    operation = OPERATIONS.get(node.name)
    return operation.is_linear if operation else node.name in ("+", "-", "negative")


def window_of(node: Call) -> Window:
    """Return the window of an "index", a "take", an "add_at" or a "sum"."""
    match node:
        case Call("index", (_, Constant(place))):
            return Window(int(place), (), ())
        case Call("sum", (terms,)):
            return Window(0, (terms.size,), (0,))
    window: Window = node.layout if node.name == "take" else node.layout.window
    return window


def _is_everything(window: Window, size: int) -> bool:
    return window == Window(0, (size,), (1,)).simplified()


def take(formula: Formula, window: Window) -> Formula:
    window = window.simplified()
    if formula.size == 1:
        return broadcast(formula, window.size)
    if window.size == 1:
        return call("index", formula, window.offset)
    return formula if _is_everything(window, formula.size) else Call("take", (formula,), window)


def add_at(formula: Formula, window: Window, size: int) -> Formula:
    window = window.simplified()
    if _is_everything(window, size):
        return formula
    return call("sum", formula) if size == 1 else Call("add_at", (formula,), Target(window, size))


def transpose(matrix: Formula, rows: int) -> Formula:
    """Return the transpose of a matrix that has so many rows."""
    columns = matrix.size // rows
    return take(matrix, Window(0, (columns, rows), (1, columns)))


def diagonal_window(n: int) -> Window:
    return Window(0, (n,), (n + 1,))


def diagonal_matrix(diagonal: Formula, n: int) -> Formula:
    return add_at(broadcast(diagonal, n), diagonal_window(n), n * n)


def concatenate(parts: Sequence[Formula]) -> Formula:
    """Return the array that has the entries of each part in turn."""
    *offsets, size = itertools.accumulate((part.size for part in parts), initial=0)
    return sum_of(
        add_at(part, Window(offset, (part.size,), (1,)), size)
        for part, offset in zip(parts, offsets, strict=True)
    )


def matrix_product(left: Formula, right: Formula, inner: int) -> Formula:
    """Return the product of a matrix with `inner` columns and one with as many rows."""
    layout = Product(left.size // inner, inner, right.size // inner)
    if inner == 1 and 1 in (left.size, right.size):
        is_zero_vector = right.is_vector and left == ZERO  # It must not become the number 0.
        product = call("*", left, right) if is_zero_vector else multiply(left, right)
        return broadcast(product, layout.size)
    if layout.size == 1:
        return call("sum", call("*", left, right))
    return Call("@", (left, right), layout)


def gram(left: Formula, right: Formula) -> Formula:
    return Call("gram", (left, right), Product(left.size, 1, right.size))


def entries(formula: Formula) -> Entries:
    """Return a formula for each entry, in which the only arrays are symbols under an index."""
    by_node: dict[Formula, Entries] = {}
    for node in nodes([formula]):
        if not isinstance(node, Call):
            by_node[node] = [take(node, Window(i, (), ())) for i in range(node.size)]
            continue
        operands = [by_node[operand] for operand in node.operands]
        if node.name in OPERATIONS:
            by_node[node] = OPERATIONS[node.name].written_out(node, *operands)
        else:  # The remainder repeats an operand that is one number.
            by_node[node] = [
                node.with_operands(operand[i % len(operand)] for operand in operands)
                for i in range(node.size)
            ]
    return by_node[formula]
