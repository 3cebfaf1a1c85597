"""The weights' coordinates in an orthonormal frame that grows with each step.

The rows are the teachers', the students', and any velocities'. An input has normal coordinates in
the frame. What a step adds outside it gives new columns. Once those fill their room, reflections
turn the frame so that it needs only as many columns as rows. docs/mathematics.md has the law.
"""

from typing import NamedTuple

from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Pointer, Real, copysign, fma, splat, sqrt, where
from sgdlimit.simd.random import Generator, chi_square, normal_pair

_TINY = 1e-200  # It keeps a division defined where a row is 0.
_SHIFT = 1e-14  # Of each diagonal entry, which keeps Cholesky's algorithm stable if it is singular.


class Frame(NamedTuple):
    entries: Pointer  # By rows. Those past the columns in use are 0.
    teachers: int  # They have entries in only as many columns.
    rows: int
    room: int  # The columns that a row has room for.
    columns: int  # Those in use.


@inline
def dot(frame: Frame, row: int, x: Pointer, first: int, columns: int) -> Real:
    """Of a row and the numbers in `x` from `first` on."""
    at, total = row * frame.room, splat(0)
    for c in range(columns):
        total = fma(frame.entries[at + c], x[first + c], total)
    return total


@inline
def overlap(frame: Frame, row: int, other: int) -> Real:
    return dot(frame, row, frame.entries, other * frame.room, frame.columns)


@inline
def scale_row(frame: Frame, row: int, scale: Real) -> None:
    at = row * frame.room
    for c in range(frame.columns):
        frame.entries[at + c] = frame.entries[at + c] * scale


@inline
def cholesky(gram: Pointer, n: int) -> None:
    """Replace the lower triangle of a Gram matrix, which is by rows, with that of its factor."""
    for j in range(n):
        own = gram[j * n + j]
        square = own * (1 + _SHIFT)
        for c in range(j):
            square = square - gram[j * n + c] * gram[j * n + c]
        least = fma(own, _SHIFT / 2, _TINY)
        pivot = sqrt(where(square < least, least, square))
        inverse = 1 / pivot
        gram[j * n + j] = pivot
        for i in range(j + 1, n):
            entry = gram[i * n + j]
            for c in range(j):
                entry = entry - gram[i * n + c] * gram[j * n + c]
            gram[i * n + j] = entry * inverse
            gram[j * n + i] = splat(0)


@inline
def draw_column(rng: Generator, out: Pointer, count: int, freedom: float) -> Generator:
    """A column of Bartlett's factor from its diagonal down: √χ², and then normals."""
    for i in range(0, count, 2):
        rng, out[i], out[i + 1] = normal_pair(rng)
    rng, square = chi_square(rng, out[0], freedom)
    out[0] = sqrt(square)
    return rng


@inline
def shrink(frame: Frame) -> None:
    """Leave entries in only `rows` columns, by Householder's reflections of those after the
    teachers'. They change no overlap."""
    x, room, columns = frame.entries, frame.room, frame.columns
    for j in range(frame.teachers, frame.rows):
        at = j * room
        square = splat(_TINY)
        for c in range(j, columns):
            square = fma(x[at + c], x[at + c], square)
        length = copysign(sqrt(square), x[at + j])
        x[at + j] = x[at + j] + length  # The rest of the row is now the mirror's normal.
        scale = -1 / (length * x[at + j])
        # A row of zeros is left alone: its mirror would not be of the length that `scale` is for.
        scale = where(square > 1e20 * _TINY, scale, 0)
        for i in range(j + 1, frame.rows):
            along = splat(0)
            for c in range(j, columns):
                along = fma(x[i * room + c], x[at + c], along)
            along = along * scale
            for c in range(j, columns):
                x[i * room + c] = fma(along, x[at + c], x[i * room + c])
        x[at + j] = where(square > 1e20 * _TINY, -length, 0)
        for c in range(j + 1, columns):
            x[at + c] = splat(0)
