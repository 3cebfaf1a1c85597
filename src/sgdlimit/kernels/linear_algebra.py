"""Operations on vectors and small matrices, for use inside a kernel.

They are traced, as `primitives` describes: `loop` writes a loop of the kernel, and a `Variable` is
a number that it changes. If the arrays are *wide*, each lane of the processor's vectors has its own
vector or matrix, and no function here mixes two lanes. A `length` says how many of an array's first
elements take part.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Repeated,
    Value,
    Variable,
    copysign,
    equal,
    fma,
    local,
    loop,
    maximum,
    real,
    several_at_a_time,
    splat,
    sqrt,
    unrolled,
    where,
)

_MIN_SQUARE = 1e-200  # A floor on a squared length, which keeps divisions defined where a row is 0.
# Each diagonal entry gains this share, which keeps Cholesky's algorithm stable when singular.
_DIAGONAL_SHIFT = 1e-14
# These two affect only speed: the rows that share one pass over a vector, and the most reflections
# that are written out one by one.
_ROWS_A_PASS = 8
_MAX_UNROLLED_REFLECTIONS = 16


def dot(x: Buffer, y: Buffer, length: Index, start: Operand = 0) -> Value:
    """Return start + x·y, with the terms added in order."""
    total = Variable("dot", splat(start) if x.is_wide or y.is_wide else real(start))
    for i in loop(length):
        total.value = fma(x[i], y[i], total.value)
    product: Value = total.value
    return product


def dots(x: Buffer, others: Sequence[Buffer], length: Index) -> list[Value]:
    """Return the product of x with each of the others, from one pass over x."""
    totals = [Variable("dot", splat(0) if x.is_wide else real(0)) for _ in others]
    for i in loop(length):
        entry = x[i]
        for total, other in zip(totals, others, strict=True):
            total.value = fma(entry, other[i], total.value)
    return [total.value for total in totals]


def copy(source: Any, target: Buffer, length: Index) -> None:
    for i in loop(length):
        target[i] = source[i]


def scale(x: Buffer, factor: Operand, length: Index) -> None:
    for i in loop(length):
        x[i] *= factor


def add_multiple(target: Buffer, factor: Operand, x: Any, length: Index) -> None:
    for i in loop(length):
        target[i] = fma(factor, x[i], target[i])


def add_products(sums: Buffer, matrix: Buffer, rows: Index, x: Buffer, length: Index) -> None:
    """Add matrix·x to the sums, for the matrix's first so many rows."""
    for indices in several_at_a_time(0, rows, _ROWS_A_PASS):
        products = dots(x, [matrix[i] for i in indices], length)
        totals = [sums[i] + product for i, product in zip(indices, products, strict=True)]
        for i, total in zip(indices, totals, strict=True):  # An index may be listed twice.
            sums[i] = total


def cholesky(gram: Buffer) -> None:
    """Replace a Gram matrix, of which only the lower triangle is read, with its Cholesky factor."""
    for j in loop(gram.length):
        diagonal = gram[j, j]
        square = diagonal * (1 + _DIAGONAL_SHIFT) - dot(gram[j], gram[j], j)
        # Only rounding can leave less than the shift, so the square is kept to at least half of it.
        gram[j, j] = pivot = sqrt(maximum(square, fma(diagonal, _DIAGONAL_SHIFT / 2, _MIN_SQUARE)))
        inverse = 1 / pivot
        for i in loop(j + 1, gram.length):
            gram[i, j] = (gram[i, j] - dot(gram[i], gram[j], j)) * inverse
            gram[j, i] = 0


def triangularize(matrix: Buffer, first: int, rows: int, columns: Index) -> None:
    """Make the first so many rows lower triangular, by Householder's reflections, which change no
    product of two rows. The rows before `first` must be triangular already."""
    multiples = local("multiples", rows)
    _begin_reflection(matrix, first, multiples, columns, follows_another=False)
    for j in unrolled(first + 1, rows, max_turns=_MAX_UNROLLED_REFLECTIONS):
        _begin_reflection(matrix, j, multiples, columns, follows_another=True)
        copy(Repeated(0.0), matrix[j - 1][j:], columns - j)
    copy(Repeated(0.0), matrix[rows - 1][rows:], columns - rows)


def _begin_reflection(
    matrix: Buffer, j: Index, multiples: Buffer, columns: Index, follows_another: bool
) -> None:
    """Apply to column j the reflection that clears row j after its diagonal.

    In the later columns, each later row i is still to gain `multiples[i]` times row j. The next
    reflection adds that, in the pass that it must make over those rows in any case.
    """

    def products_with_tail(indices: list[Index]) -> Iterator[tuple[Index, Value, Value]]:
        """Yield each row's index, its entry in column j, and its product with row j after that."""
        owed = [multiples[i] for i in indices]

        def finish_column(c: Index) -> list[Value]:
            entries = [matrix[i, c] for i in indices]  # An index may be listed twice.
            if follows_another:
                entries = [fma(x, matrix[j - 1, c], y) for x, y in zip(owed, entries, strict=True)]
                for i, entry in zip(indices, entries, strict=True):
                    matrix[i, c] = entry
            return entries

        heads = finish_column(j)
        totals = [Variable("dot", splat(0)) for _ in indices]
        for c in loop(j + 1, columns):
            for total, entry in zip(totals, finish_column(c), strict=True):
                total.value = fma(entry, matrix[j, c], total.value)
        return zip(indices, heads, [total.value for total in totals], strict=True)

    # The mirror's normal is row j from its diagonal on, with `length` added to that entry.
    ((_, head, squared_tail),) = products_with_tail([j])
    square = fma(head, head, squared_tail + _MIN_SQUARE)
    length = copysign(sqrt(square), head)
    # Unless the floor is lost in rounding, `length` is not the row's, and the mirror would be
    # wrong. So a row that small is set to 0, with no reflection.
    is_reflected = square > 1e20 * _MIN_SQUARE
    factor = where(is_reflected, -1 / (length * (head + length)), 0)
    for indices in several_at_a_time(j + 1, multiples.length, _ROWS_A_PASS):
        for i, entry, product in products_with_tail(indices):
            multiples[i] = multiple = fma(entry, head + length, product) * factor
            matrix[i, j] = fma(multiple, head + length, entry)
    matrix[j, j] = where(is_reflected, -length, 0)


def invert(matrix: Buffer, inverse: Buffer) -> None:
    """Write a square matrix's inverse, by Gauss–Jordan elimination, which spoils the matrix.

    Each lane may need another pivot. So every later row is offered in turn, and swapped in where
    its entry is the larger.
    """
    n = matrix.length
    for i in loop(n):
        for j in loop(n):
            inverse[i, j] = 0
        inverse[i, i] = 1
    for c in loop(n):
        for i in loop(c + 1, n):
            is_larger = abs(matrix[i, c]) > abs(matrix[c, c])
            for rows in matrix, inverse:
                for j in loop(n):
                    upper, lower = rows[c, j], rows[i, j]
                    rows[c, j] = where(is_larger, lower, upper)
                    rows[i, j] = where(is_larger, upper, lower)
        reciprocal = 1 / matrix[c, c]
        for rows in matrix, inverse:
            scale(rows[c], reciprocal, n)
        for i in loop(n):
            factor = where(equal(real(i), c), 0, -matrix[i, c])
            for rows in matrix, inverse:
                add_multiple(rows[i], factor, rows[c], n)
