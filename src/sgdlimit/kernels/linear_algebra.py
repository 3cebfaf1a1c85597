"""Factors of small matrices, with one matrix in each lane."""

from collections.abc import Sequence
from typing import Any

from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Value,
    Variable,
    copysign,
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


def dot(x: Buffer, y: Buffer, length: Index, start: Operand = 0) -> Value:
    """`start` plus the products of their first elements, lane by lane and in order."""
    total = Variable("dot", splat(start) if x.is_wide or y.is_wide else real(start))
    for i in loop(length):
        total.value = fma(x[i], y[i], total.value)
    found: Value = total.value
    return found


def dots(x: Buffer, others: Sequence[Buffer], length: Index) -> list[Value]:
    """`dot` of x with each of the others, in one pass."""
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
    """target += factor·x."""
    for i in loop(length):
        target[i] = fma(factor, x[i], target[i])


def add_multiples(
    targets: Sequence[Buffer], factors: Sequence[Operand], x: Buffer, length: Index
) -> None:
    """`add_multiple` for each target, in one pass. One that is listed twice changes once."""
    for i in loop(length):
        entry = x[i]
        sums = [fma(each, entry, target[i]) for each, target in zip(factors, targets, strict=True)]
        for target, total in zip(targets, sums, strict=True):
            target[i] = total


_TINY = 1e-200  # It keeps a division defined where a row is 0.
# The share added to each diagonal entry, which keeps Cholesky's algorithm stable if it is singular.
_SHIFT = 1e-14


def add_products(sums: Buffer, matrix: Buffer, rows: int, x: Buffer, length: Index) -> None:
    """sums += matrix·x, for the first so many rows and entries of x."""
    for some in several_at_a_time(0, rows, 8):
        products = dots(x, [matrix[i] for i in some], length)
        totals = [sums[i] + each for i, each in zip(some, products, strict=True)]
        for i, total in zip(some, totals, strict=True):  # An index may be listed twice.
            sums[i] = total


def cholesky(gram: Buffer) -> None:
    """Replace a Gram matrix, of which only the lower triangle is read, with its factor."""
    for j in loop(gram.length):
        diagonal = gram[j, j]
        square = diagonal * (1 + _SHIFT) - dot(gram[j], gram[j], j)
        gram[j, j] = pivot = sqrt(maximum(square, fma(diagonal, _SHIFT / 2, _TINY)))
        inverse = 1 / pivot
        for i in loop(j + 1, gram.length):
            gram[i, j] = (gram[i, j] - dot(gram[i], gram[j], j)) * inverse
            gram[j, i] = 0


def triangularize(matrix: Buffer, first: int, rows: int, columns: Index) -> None:
    """Make the first so many rows lower triangular, by Householder's reflections, which change no
    product of two rows. Those before row `first` must be triangular already."""
    multiples = local("multiples", rows)
    for j in unrolled(first, rows, most=16):
        # The mirror's normal is the row from its diagonal on, with `length` added to that entry.
        head, tail, count = matrix[j, j], matrix[j][j + 1 :], columns - (j + 1)
        for some in several_at_a_time(j, rows, 8):
            products = dots(tail, [matrix[i][j + 1 :] for i in some], count)
            for i, product in zip(some, products, strict=True):
                multiples[i] = product
        square = fma(head, head, multiples[j] + _TINY)
        length = copysign(sqrt(square), head)
        # A row of zeros is left alone, since its mirror would not be of the length assumed here.
        is_reflected = square > 1e20 * _TINY
        factor = where(is_reflected, -1 / (length * (head + length)), 0)
        for i in loop(j + 1, rows):
            multiples[i] = fma(matrix[i, j], head + length, multiples[i]) * factor
            matrix[i, j] = fma(multiples[i], head + length, matrix[i, j])
        for some in several_at_a_time(j + 1, rows, 8):
            others = [matrix[i][j + 1 :] for i in some]
            add_multiples(others, [multiples[i] for i in some], tail, count)
        matrix[j, j] = where(is_reflected, -length, 0)
        for c in loop(count):
            tail[c] = 0
