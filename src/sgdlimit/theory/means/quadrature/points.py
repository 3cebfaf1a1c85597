"""The Sobol' points at which an integrand is sampled, in independently randomised *scrambles*.

A point has a normal coordinate for each sampled field of each fresh input, and for each sampled
draw, such as the label's noise ζ. Sobol' points cope far better with a jump across one of their
first axes than with a slanting one. So the teachers' normals and ζ take the first axes.

- With one input, those are rotated until the linear combinations that the label reads lie along the
  axes.
- With several inputs of two fields each, the first axes give the angle in each input's plane of
  normals. That angle alone decides the signs of its fields.
- An integrand that `is_cubic` needs no Sobol' points. Every scramble is then one small exact rule.

Points are not paired with their mirror images, or with copies whose inputs are permuted. In nine
models with 2¹⁵ points, such pairs make the error 0.9 to 2.6 times as large for the same work.
"""

import functools
import math

import numpy as np

from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.problem.formulas.singularities import JUMPING_OPERATIONS
from sgdlimit.problem.formulas.tree import Call, Formula, nodes
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import recognition, sobol
from sgdlimit.theory.means.averages.label import Term, split_into_terms
from sgdlimit.theory.means.quadrature.integrand import Integrand

SCRAMBLES = 8
MAX_CACHED_NUMBERS = 2**19  # A scramble with more is made anew for each call, to bound the memory.
_FEWEST_POINTS = 16 * WIDTH  # The kernel of `sums` takes up to so many at a time.
FIRST_SCRAMBLE_SEED = 100  # The other scrambles have the seeds that follow it.


def _is_continuous(term: Term) -> bool:
    return not any(
        isinstance(x, Call) and x.name in JUMPING_OPERATIONS for x in nodes([term.function])
    )


def _rotation(label: Formula, P: Array, teachers: Array, size: int) -> Array:
    """Return an orthogonal matrix over these teachers' normals, and then over ζ if `size` allows.

    Its first columns follow the label's linear combinations, beginning with those where it jumps.
    """
    terms = sorted(split_into_terms(label, len(P)), key=_is_continuous)
    forms = np.vstack([term.forms for term in terms])[:, [*teachers, -1]]
    forms[:, :-1] = forms[:, :-1] @ sobol.symmetric_root(P[np.ix_(teachers, teachers)])
    q, r = np.linalg.qr(np.vstack([forms[:, :size], np.eye(size)]).T)
    return np.asarray(q * np.copysign(1, r.diagonal()))  # QR alone leaves the signs open.


def _has_planes(integrand: Integrand) -> bool:
    """Return whether each input's normals are made from an angle and a length."""
    return integrand.input_count > 1 and len(integrand.units) == 2


def turn(integrand: Integrand, number: int) -> Array:
    """Return a random orthogonal matrix for each input's normals. The `number` is its seed.

    The turned points have the same law and are as even, but make other errors. So they stand in for
    new points at no cost. A single input's points follow the label, and so are left alone.
    """
    size, generator = len(integrand.units), np.random.default_rng(number)
    if _has_planes(integrand):
        angle = generator.uniform(0, 2 * math.pi)
        return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return (
        np.diag(generator.choice([-1.0, 1.0], size)) if integrand.input_count > 1 else np.eye(size)
    )


def _sobol_points(
    integrand: Integrand, P: Array, index: int, count: int
) -> tuple[Array, Array, Array]:
    """Return a scramble's normals over (point, axis), the coordinate that each axis gives, and the
    points' probabilities."""
    graph, dimensions, teachers = integrand.graph, integrand.dimensions, integrand.teachers
    has_noise = graph.label_noise in integrand.draws
    has_planes = _has_planes(integrand)
    generator = np.random.default_rng(FIRST_SCRAMBLE_SEED + index)
    normals, probabilities = sobol.weighted_normals(
        dimensions,
        count,
        generator,
        sobol.widened_variance(dimensions),
        planes=integrand.input_count if has_planes else 0,
    )
    if integrand.input_count == 1 and len(teachers) and (label := recognition.label_formula(graph)):
        first = len(teachers) + has_noise
        normals[:, :first] = normals[:, :first] @ _rotation(label, P, teachers, first).T

    fields, draws = np.split(np.arange(dimensions), [integrand.field_dimensions])
    by_input = fields.reshape(integrand.input_count, -1)
    order: tuple[Array, ...]
    if has_planes:
        order = by_input.T, draws
    else:
        teacher_fields, student_fields = np.split(by_input, [len(teachers)], axis=1)
        order = teacher_fields, draws[: int(has_noise)], student_fields, draws[int(has_noise) :]
    return normals, np.concatenate(order, axis=None), probabilities


def _cubic_rule(dimensions: int) -> tuple[Array, Array, Array]:
    """Return what `_sobol_points` does, for points that have the first three moments of standard
    normals. They lie at ±√dimensions on each axis, and are repeated to fill the kernel's passes."""
    ends = math.sqrt(dimensions) * np.vstack([np.eye(dimensions), -np.eye(dimensions)])
    which = np.arange(_FEWEST_POINTS * math.ceil(len(ends) / _FEWEST_POINTS)) % len(ends)
    return ends[which], np.arange(dimensions), 1 / (len(ends) * np.bincount(which)[which])


def _make_scramble(integrand: Integrand, P: bytes, index: int, count: int) -> Array:
    """Return `scramble`'s result. P comes as bytes so that the result can be cached."""
    dimensions, k = integrand.dimensions, integrand.graph.k
    normals, coordinates, probabilities = (
        _cubic_rule(dimensions)
        if integrand.is_cubic
        else _sobol_points(integrand, np.frombuffer(P).reshape(k, k), index, count)
    )
    points = aligned_zeros(len(normals) // WIDTH, dimensions + 1)
    points[:, coordinates] = normals.reshape(-1, WIDTH, dimensions).swapaxes(1, 2)
    points[:, -1] = probabilities.reshape(-1, WIDTH)
    return points


cached_scramble = functools.lru_cache(maxsize=4 * SCRAMBLES)(_make_scramble)


def scramble(integrand: Integrand, P: Array, index: int, count: int) -> Array:
    """Return the `count` points of the scramble of this index, where `count` is a large power of 2.

    The array is over (group, coordinate, lane), with a point in each lane of a kernel's vectors. A
    point's last entry is its importance weight, with which its widened normals stand for standard
    ones. P is the covariance of the teachers' fields.
    """
    is_small = count * integrand.dimensions <= MAX_CACHED_NUMBERS
    return (cached_scramble if is_small else _make_scramble)(integrand, P.tobytes(), index, count)
