"""Where runs start: given overlaps, or a named recipe for them."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.model import DIVERGED, Array, Model

NAMES = ("fixed", "span", "random")
_MOST_TEACHERS = 2**14
_COPIES = 8  # Of Ω, that are held at once while it is built and checked.
# How far from symmetric and semidefinite, relative to its size, rounding takes a matrix that was
# computed in double precision, and in single precision.
_ROUNDING = 1e-12
_SINGLE_ROUNDING = 1e-6


def _symmetric(name: str, value: ArrayLike) -> Array:
    matrix = checks.finite_array(name, value, 2)
    size = np.abs(matrix).max()
    if size >= DIVERGED:
        raise ValueError(f"{name} must have entries under {DIVERGED:g}")
    if matrix.shape != matrix.T.shape or np.abs(matrix - matrix.T).max() > _SINGLE_ROUNDING * size:
        raise ValueError(f"{name} must be square and symmetric")
    return checks.finite_array(name, (matrix + matrix.T) / 2, 2)


def _without_rounding(gram: Array) -> Array:
    """The matrix with 0 for each eigenvalue that single precision cannot tell from 0."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > _SINGLE_ROUNDING * values[-1]
    return _symmetric("Ω", (vectors[:, kept] * values[kept]) @ vectors[:, kept].T)


def _gram(name: str, value: ArrayLike) -> Array:
    """`value` as a symmetric, positive semidefinite matrix."""
    matrix = _symmetric(name, value)
    least, largest = np.linalg.eigvalsh(matrix)[[0, -1]]
    if least >= -_ROUNDING * np.abs(matrix).max() * len(matrix):
        return matrix
    if least >= -_SINGLE_ROUNDING * largest:
        return _without_rounding(matrix)
    raise ValueError(
        f"{name} is not positive semidefinite (it has the eigenvalue {least:.3g}), "
        "so no weights have these overlaps"
    )


def triangular_factor(gram: Array) -> Array:
    """A lower triangular L with LLᵀ = `gram`, and only as many non-zero columns as its rank.

    Cholesky's algorithm is unstable on singular matrices, so this orthonormalises the rows of a
    square root instead. A row that adds no new direction gets a zero column.
    """
    values, vectors = np.linalg.eigh(gram)
    kept = values > 4 * len(gram) * np.finfo(float).eps * values[-1]
    rows = vectors[:, kept] * np.sqrt(values[kept])
    frame = np.zeros_like(rows)
    for i, row in enumerate(rows):
        rest = row - frame[:i] @ row @ frame[:i]
        rest -= frame[:i] @ rest @ frame[:i]
        length = np.linalg.norm(rest)
        if length > _ROUNDING * np.linalg.norm(row):
            frame[i] = rest / length
    return np.asarray(np.tril(rows @ frame.T))


def _rank(gram: Array) -> int:
    return int(triangular_factor(gram).any(axis=0).sum())


@dataclass(frozen=True, eq=False, init=False)
class Overlaps:
    """Ω = [[Q, M], [Mᵀ, P]], which must be positive semidefinite. `P` defaults to the identity.

    `a` is the student's second layer, by default all ones. Overlaps that miss being semidefinite
    by no more than single precision's rounding are moved to the nearest that are.
    """

    Q: Array
    M: Array
    P: Array
    a: Array | None

    def __init__(
        self, Q: ArrayLike, M: ArrayLike, P: ArrayLike | None = None, a: ArrayLike | None = None
    ) -> None:
        Q, M = _symmetric("Q", Q), checks.finite_array("M", M, 2)
        checks.whole("the number of M's columns", M.shape[1], most=_MOST_TEACHERS)
        P = _symmetric("P", np.eye(M.shape[1]) if P is None else P)
        p = len(Q)
        if M.shape != (p, len(P)):
            raise ValueError(f"M must have shape {(p, len(P))} to fit Q and P, not {M.shape}")
        layer = None if a is None else checks.finite_array("a", a, 1)
        if layer is not None and len(layer) != p:
            raise ValueError(f"a must have a value for each of the {p} students")
        omega = _gram("Ω = [[Q, M], [Mᵀ, P]]", np.block([[Q, M], [M.T, P]]))
        vars(self).update(
            Q=checks.finite_array("Q", omega[:p, :p], 2),
            M=checks.finite_array("M", omega[:p, p:], 2),
            P=checks.finite_array("P", omega[p:, p:], 2),
            a=layer,
        )

    @property
    def omega(self) -> Array:
        """The whole matrix, students first."""
        return np.block([[self.Q, self.M], [self.M.T, self.P]])

    @cached_property
    def _factor(self) -> Array:
        return triangular_factor(np.block([[self.P, self.M.T], [self.M, self.Q]]))


@dataclass(frozen=True, eq=False, init=False)
class Start:
    """A named start, with teachers whose overlaps are `P` (by default the identity).

    - "fixed": student j is a quarter of teacher j mod k, plus a direction of its own with squared
      length ½. It does not depend on d, and is alike at every p.
    - "span": each student is a combination of the teachers, with a unit vector of coefficients.
      These are random, but the same for every d and seed; `draw` picks another set of them.
    - "random": standard normal weights in R^d. Each seed has its own, and so its own ODE.
    """

    name: str
    P: Array | None
    draw: int

    def __init__(self, name: str, *, P: ArrayLike | None = None, draw: int = 0) -> None:
        name, draw = checks.choice("start", name, NAMES), checks.whole("draw", draw, 0)
        if draw and name != "span":
            raise ValueError(f"only the start 'span' takes a draw, not {name!r}")
        vars(self).update(name=name, P=None if P is None else _gram("P", P), draw=draw)


AnyStart: TypeAlias = Overlaps | Start


def checked(start: object, model: Model, d: int | None = None) -> AnyStart:
    """`start` as an object, once it is known to fit the model and, if given, the dimension."""
    if isinstance(start, str):
        start = Start(start)
    if not isinstance(start, Overlaps | Start):
        raise ValueError(
            f"start must be Overlaps, a Start or a start's name, not {checks.shown(start)}"
        )
    if start.P is not None and len(start.P) != model.k:
        raise ValueError(f"the start's P has {len(start.P)} teachers, but k = {model.k}")
    if isinstance(start, Overlaps) and len(start.Q) != model.p:
        raise ValueError(f"the start's Q has {len(start.Q)} students, but p = {model.p}")
    if d is None or d >= model.p + model.k:
        return start
    if isinstance(start, Overlaps):
        rank = int(start._factor.any(axis=0).sum())
        if rank > d:  # Weights in single precision give overlaps whose rank seems higher.
            omega, p = _without_rounding(start.omega), model.p
            start = Overlaps(omega[:p, :p], omega[:p, p:], omega[p:, p:], start.a)
            rank = int(start._factor.any(axis=0).sum())
    else:
        rank = model.k if start.P is None else _rank(start.P)
        rank += model.p if start.name == "fixed" else 0
    if rank > d:
        raise ValueError(
            f"the start has rank {rank}, which does not fit in d = {d}; "
            "raise d, or use the start 'span' or 'random', which need only d ≥ k"
        )
    return start


def bytes_to_build(model: Model) -> int:
    """The memory that it takes to make and factor a start's Ω."""
    return _COPIES * 8 * (model.p + model.k) ** 2


def is_random(start: AnyStart) -> bool:
    return isinstance(start, Start) and start.name == "random"


def teacher_overlaps(start: AnyStart, k: int) -> Array:
    return np.eye(k) if start.P is None else start.P


def second_layer(start: AnyStart, model: Model) -> Array | None:
    """The student's first second layer, or None if the model and the start have no use for one."""
    if isinstance(start, Overlaps) and start.a is not None:
        return start.a
    needed = model.gamma_second or model.weight_decay or model.teacher_second
    return np.ones(model.p) if needed else None


def resolve(start: AnyStart, model: Model, d: int = 0, stream: str = "") -> Overlaps:
    """The start's overlaps. Only a random start needs `d`, and the name of its run's stream."""
    if isinstance(start, Overlaps):
        return start
    p, k = model.p, model.k
    P = teacher_overlaps(start, k)
    if start.name == "random":
        return _random(P, p, d, stream)
    if start.name == "fixed":
        mix, own = np.eye(k)[np.arange(p) % k] / 4, np.eye(p) / 2
    else:
        mix, own = seeded(f"span/{start.draw}").standard_normal((p, k)), np.zeros((p, p))
        mix /= np.linalg.norm(mix, axis=1, keepdims=True)
    return Overlaps(mix @ P @ mix.T + own, mix @ P, P)


def factor(overlaps: Overlaps) -> Array:
    """The triangular factor of Ω with the teachers first, as the engines take it."""
    return overlaps._factor


def seeded(name: str) -> np.random.RandomState:
    """NumPy keeps the streams of `RandomState`, unlike `Generator`'s, the same in every version."""
    return np.random.RandomState(np.frombuffer(hashlib.sha256(name.encode()).digest(), "<u4"))


def _random(P: Array, p: int, d: int, stream: str) -> Overlaps:
    """The overlaps of Gaussian weights, by Bartlett's decomposition, at a cost free of d."""
    numbers = seeded(f"{stream}/start")
    teachers = triangular_factor(P)
    teachers = teachers[:, teachers.any(axis=0)]
    free = d - teachers.shape[1]
    inside = numbers.standard_normal((p, teachers.shape[1]))
    outside = np.tril(numbers.standard_normal((p, min(p, free))))
    np.fill_diagonal(outside, np.sqrt(numbers.chisquare(free - np.arange(min(p, free)))))
    Q = (inside @ inside.T + outside @ outside.T) / d
    return Overlaps(Q, inside @ teachers.T / np.sqrt(d), P)


def describe(start: AnyStart) -> dict[str, Any]:
    """The start as plain data, the same for equal starts; `from_description` is the inverse."""
    if isinstance(start, Overlaps):
        given = {"Q": start.Q, "M": start.M, "P": start.P, "a": start.a}
        return {key: value.tolist() for key, value in given.items() if value is not None}
    description: dict[str, Any] = {"name": start.name} | (
        {"draw": start.draw} if start.draw else {}
    )
    if start.P is not None and not np.array_equal(start.P, np.eye(len(start.P))):
        description["P"] = start.P.tolist()
    return description


def from_description(description: dict[str, Any]) -> AnyStart:
    return Start(**description) if "name" in description else Overlaps(**description)
