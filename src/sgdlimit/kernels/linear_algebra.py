"""Factors of small matrices, with one matrix in each lane."""

from sgdlimit.kernels.control import Index, loop
from sgdlimit.kernels.memory import Buffer, add_multiple, dot
from sgdlimit.kernels.values import copysign, fma, maximum, sqrt, where

_TINY = 1e-200  # It keeps a division defined where a row is 0.
# The share added to each diagonal entry, which keeps Cholesky's algorithm stable if it is singular.
_SHIFT = 1e-14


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
    for j in loop(first, rows):
        normal, count = matrix[j][j:], columns - j
        square = dot(normal, normal, count, start=_TINY)
        length = copysign(sqrt(square), normal[0])
        normal[0] += length  # The rest of the row is now the mirror's normal.
        # A row of zeros is left alone, since its mirror would not be of the length assumed here.
        is_reflected = square > 1e20 * _TINY
        factor = where(is_reflected, -1 / (length * normal[0]), 0)
        for i in loop(j + 1, rows):
            row = matrix[i][j:]
            add_multiple(row, dot(row, normal, count) * factor, normal, count)
        normal[0] = where(is_reflected, -length, 0)
        for c in loop(1, count):
            normal[c] = 0
