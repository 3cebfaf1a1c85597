"""Where runs start: given overlaps, or a named recipe for them."""

import hashlib
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem import algorithm, overlaps
from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps, triangular_factor
from sgdlimit.problem.state import Array

NAMES = ("fixed", "span", "random")
_COPIES = 8  # Of Ω, that are held at once while it is built and checked.


@dataclass(frozen=True, eq=False, init=False)
class Start:
    """A named start, with teachers whose overlaps are `P` (by default the identity).

    - "fixed": student j is a quarter of teacher j mod k, plus a direction of its own with squared
      length ½. It does not depend on d, and is alike at every p.
    - "span": each student is a combination of the teachers, with a unit vector of coefficients.
      These are random, but the same for every d and seed; `draw` picks another set of them.
    - "random": normal weights in R^d, whose standard deviation is `scale`. Each seed has its own,
      and so its own ODE.

    For a spherical model, each student is then rescaled to the sphere.
    """

    name: str
    P: Array | None
    draw: int
    scale: float

    def __init__(
        self, name: str, *, P: ArrayLike | None = None, draw: int = 0, scale: float = 1
    ) -> None:
        name = checks.choice("start", name, NAMES)
        draw = checks.whole("draw", draw, 0)
        if draw and name != "span":
            raise ValueError(f"only the start 'span' takes a draw, not {name!r}")
        scale = checks.real("scale", scale, 1e-50, 1e3)
        if scale != 1 and name != "random":
            raise ValueError(f"only the start 'random' takes a scale, not {name!r}")
        teachers = None if P is None else overlaps.checked_gram("P", P)
        checks.set_frozen(self, name=name, P=teachers, draw=draw, scale=scale)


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
    if isinstance(start, Overlaps):
        constrained(start, model, given=True)
    if d is None or d >= model.p + model.k:
        return start
    if isinstance(start, Overlaps):
        if overlaps.directions(start) > d:
            start = overlaps.without_rounding(start)
        rank = overlaps.directions(start)
    else:
        rank = model.k if start.P is None else overlaps.rank(start.P)
        if start.name == "fixed":
            rank += model.p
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
    return np.ones(model.p) if algorithm.has_second_layer(model) else None


def constrained(found: Overlaps, model: Model, given: bool = False) -> Overlaps:
    """The overlaps as the model's rules want them. Those that the user has `given` must be so."""
    for rule in algorithm.of(model).rules:
        if rule.start:
            found = rule.start(found, given)
    return found


def resolve(start: AnyStart, model: Model, d: int = 0, stream: str = "") -> Overlaps:
    """The start's overlaps. Only a random start needs `d`, and the name of its run's stream."""
    if isinstance(start, Overlaps):
        return constrained(start, model, given=True)
    p, k = model.p, model.k
    P = teacher_overlaps(start, k)
    if start.name == "random":
        return constrained(_random(P, p, d, stream, start.scale), model)
    if start.name == "fixed":
        mix = np.eye(k)[np.arange(p) % k] / 4
        own = np.eye(p) / 2
    else:
        own = np.zeros((p, p))
        mix = seeded(f"span/{start.draw}").standard_normal((p, k))
        mix /= np.linalg.norm(mix, axis=1, keepdims=True)
    return constrained(Overlaps(mix @ P @ mix.T + own, mix @ P, P), model)


def seeded(name: str) -> np.random.RandomState:
    """NumPy keeps the streams of `RandomState`, unlike `Generator`'s, the same in every version."""
    return np.random.RandomState(np.frombuffer(hashlib.sha256(name.encode()).digest(), "<u4"))


def _random(P: Array, p: int, d: int, stream: str, scale: float) -> Overlaps:
    """The overlaps of Gaussian weights, by Bartlett's decomposition, at a cost free of d."""
    numbers = seeded(f"{stream}/start")
    teachers = triangular_factor(P)
    teachers = teachers[:, teachers.any(axis=0)]
    free = d - teachers.shape[1]
    inside = numbers.standard_normal((p, teachers.shape[1]))
    outside = np.tril(numbers.standard_normal((p, min(p, free))))
    np.fill_diagonal(outside, np.sqrt(numbers.chisquare(free - np.arange(min(p, free)))))
    Q = (inside @ inside.T + outside @ outside.T) / d
    return Overlaps(scale**2 * Q, scale * (inside @ teachers.T / np.sqrt(d)), P)


def describe(start: AnyStart) -> dict[str, Any]:
    """The start as plain data, the same for equal starts; `from_description` is the inverse."""
    if isinstance(start, Overlaps):
        given = {"Q": start.Q, "M": start.M, "P": start.P, "a": start.a}
        return {key: value.tolist() for key, value in given.items() if value is not None}
    description: dict[str, Any] = {"name": start.name}
    if start.draw:
        description["draw"] = start.draw
    if start.scale != 1:
        description["scale"] = start.scale
    if start.P is not None and not np.array_equal(start.P, np.eye(len(start.P))):
        description["P"] = start.P.tolist()
    return description


def from_description(description: dict[str, Any]) -> AnyStart:
    return Start(**description) if "name" in description else Overlaps(**description)
