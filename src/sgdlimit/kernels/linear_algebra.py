"""Factors of small matrices, with one matrix in each lane."""

from sgdlimit.kernels.control import Index, loop, several_at_a_time, unrolled
from sgdlimit.kernels.memory import Buffer, add_multiples, dot, dots, local
from sgdlimit.kernels.values import copysign, fma, maximum, sqrt, where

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
