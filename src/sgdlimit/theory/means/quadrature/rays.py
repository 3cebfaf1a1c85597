"""An integrand's values along straight lines through the space of a sample's normals.

Each line is two *rays* from its middle outwards. A ray watches the argument of every function that
can jump, bend or blow up, and shortens its steps as one nears 0. So it passes through any feature
that it meets, however narrow or far out, where fixed points would fall on either side of it.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros, to_lanes
from sgdlimit.kernels.linear_algebra import copy
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Value,
    Variable,
    any_lane,
    break_if,
    fma,
    local,
    loop,
    maximum,
    minimum,
    real,
    splat,
    sqrt,
    where,
)
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.algebra import call
from sgdlimit.problem.formulas.tree import Call, Formula, nodes
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.quadrature import sums
from sgdlimit.theory.means.quadrature.integrand import Integrand

END = 8.0  # Standard deviations. A normal is past this once in 10¹⁵ samples.
_MIDDLE = 0.0618  # Where a line's rays start. Many features lie at 0 itself.
_FIRST_STEP, _SHORTEST_STEP, _LONGEST_STEP = 1e-3, 1e-13, 0.25
# A step is this share of the way to a watched 0 ahead, or this multiple of the way from one behind.
_AHEAD, _BEHIND = 0.75, 2.0
_CLOSE = 0.1  # How near the centre a line passes, beside a typical one.
_RARELY_REACHED = 5  # Standard deviations.
_MOST_AIMED_NORMALS = 256
_LINES_A_GROUP = WIDTH // 2
_NARROW_PIECE = 0.05  # Of an activation, between two of its knots.
_FEATURELESS = (
    *("+", "-", "*", "chain", "negative", "hermite"),
    *("sum", "index", "vector", "ones", "larger", "largest"),
)
_SHARP = ("step", "sign", "relu", "abs", "sqrt", "log")


class _Watched(NamedTuple):
    formula: Formula
    width: float  # The range around its 0 in which something happens. A jump or a pole has none.


def _activation_features(activation: AnyActivation) -> Iterator[tuple[float, float]]:
    """Yield the place and the width of each jump, kink and narrow piece."""
    its_shape, knots = smooth_pieces(activation), smooth_pieces(activation).knots
    yield from ((x, 0.0) for x in np.union1d(its_shape.jumps, its_shape.slope_jumps).tolist())
    for place, width in zip(knots.tolist(), np.diff(knots).tolist(), strict=False):
        if width < _NARROW_PIECE:
            yield place, width


def _arguments_to_watch(integrand: Integrand, part: Call) -> Iterator[_Watched]:
    activation = integrand.graph.activations.get(part.name.rstrip("'"))
    match part.name, part.operands:
        case name, _ if name in _FEATURELESS or part in integrand.bernoullis:
            pass
        case name, (argument,) if name in _SHARP:
            yield _Watched(argument, 0)
        case "min" | "max" | "coin", (first, second):
            yield _Watched(call("-", first, second), 0)
        case "/", (_, denominator):
            yield _Watched(denominator, 0)
        case "^", (base, power):
            if (arrays.whole_number(power) or 0) <= 0:
                yield from (_Watched(base, 0), _Watched(power, 1))
        case _, operands:
            yield from (_Watched(argument, 1) for argument in operands)
            for place, width in _activation_features(activation) if activation else ():
                yield _Watched(call("-", operands[0], place), width)


@functools.lru_cache(maxsize=64)
def _watched(integrand: Integrand) -> list[_Watched]:
    parts = nodes([*integrand.scale_and_shift, *integrand.results])
    every = (x for p in parts if isinstance(p, Call) for x in _arguments_to_watch(integrand, p))
    return [x for x in dict.fromkeys(every) if x.formula.symbols & integrand.graph.random_inputs]


def watched_widths(integrand: Integrand) -> Array:
    """Return the width of each watched value's feature. With none, there is one that stays 0."""
    widths = [width for formula, width in _watched(integrand) for _ in range(formula.size)]
    return np.array(widths or [0], float)


def entry_count(integrand: Integrand) -> int:
    """Return the number of entries in the integrand's formulas and in any dw."""
    return sum(formula.size for formula in integrand.results)


class _Ray:
    """Evaluates the points of a ray in turn, for one state."""

    def __init__(self, integrand: Integrand, loadings: Buffer, given: Buffer) -> None:
        self._integrand, self._watched = integrand, _watched(integrand)
        self._sampler = sums.PointEvaluator(integrand, loadings, given)
        self.dimensions = integrand.dimensions
        outcomes, size = len(integrand.outcomes), len(watched_widths(integrand))
        self.last_values = local("watched", outcomes * size).reshape(outcomes, size)

    def _add(self, outcome: sums.Outcome, position: Value, out: Buffer) -> None:
        integrand, magnitudes = self._integrand, out[entry_count(self._integrand) :]
        for number, formula in enumerate(integrand.results):
            is_dw = number == len(integrand.formulas)
            # The ODE takes dw times a field, which is about this large.
            weight = outcome.weight * (sqrt(fma(position, position, 1)) if is_dw else 1)
            for i in loop(formula.size):
                value = real(outcome.entries[number](i))
                magnitude = value * value if is_dw and integrand.dw_moments == 2 else abs(value)
                out[i] = fma(weight, value, out[i])
                magnitudes[i] = fma(outcome.weight, magnitude, magnitudes[i])
            out, magnitudes = out[formula.size :], magnitudes[formula.size :]

    def visit(self, point: Buffer, position: Value, outcomes: Buffer, out: Buffer) -> Value:
        """Add the point's values to `out`, and return the next step as a multiple of the last."""
        growth, formulas = Variable("growth", splat(1 + _BEHIND)), [x for x, _ in self._watched]
        for outcome in self._sampler.each_outcome(point, splat(1), outcomes, formulas):
            self._add(outcome, position, out)
            last = self.last_values[outcome.number]
            for (formula, width), values in zip(self._watched, outcome.extras, strict=True):
                for i in loop(formula.size):
                    value = real(values[i])
                    change, last[i] = value - last[i], value
                    share = where(value * change < 0, _AHEAD, _BEHIND)
                    growth.value = minimum(growth.value, share * (abs(value) + width) / abs(change))
                last = last[formula.size :]
        return real(growth.value)


def _follow(ray: _Ray, lines: Buffer, outcomes: Buffer, floors: Buffer, out: Buffer) -> Index:
    """Follow a ray in each lane to its end, and return the number of points that this took."""
    dimensions = ray.dimensions
    point, count = local("point", dimensions), Variable("count", 0)
    position, step = Variable("position", lines[2 * dimensions]), Variable("step", splat(0))
    for number in loop(floors.length):
        for c in loop(dimensions):
            point[c] = fma(position.value, lines[dimensions + c], lines[c])
        out[number, 0], count.value = position.value, count.value + 1
        growth = ray.visit(point, position.value, outcomes, out[number][1:])
        break_if(~any_lane(position.value < END))
        wanted = where(step.value > 0, step.value * growth, _FIRST_STEP)
        step.value = minimum(maximum(wanted, floors[number]), _LONGEST_STEP)
        position.value = minimum(position.value + step.value, END)
    used: Index = count.value
    return used


@Kernel
def _follow_all(
    integrand: Integrand,
    loadings: Buffer,
    given: Buffer,
    outcomes: Buffer,
    lines: Buffer,
    floors: Buffer,
    out: Buffer,
    counts: Buffer,
    watched: Buffer,
) -> None:
    for state in loop(loadings.length):
        ray = _Ray(integrand, loadings[state], given[state])
        for group in loop(lines.shape[1]):
            its_lines, its_out = lines.in_lanes()[state, group], out.in_lanes()[state, group]
            counts[state, group] = _follow(ray, its_lines, outcomes, floors, its_out)
            last = ray.last_values[len(integrand.outcomes) - 1]
            copy(last, watched.in_lanes()[state, group], last.length)


def _trace(
    integrand: Integrand, loadings: Array, given: Array, rays: Array, floors: Array
) -> tuple[Array, int, Array]:
    """Follow rays that are over (state, group, entry, lane), and return their points, the most
    points that any has, and the watched values at their ends."""
    lines, shape = aligned_zeros(*rays.shape[:-1]), rays.shape[:2]
    lines[:] = rays
    out = aligned_zeros(*shape, len(floors), 1 + 2 * entry_count(integrand))
    counts, watched = np.zeros(shape), aligned_zeros(*shape, len(watched_widths(integrand)))
    _follow_all(integrand, loadings, given, integrand.outcomes, lines, floors, out, counts, watched)
    return out, int(counts.max()), watched


def at_points(
    integrand: Integrand, loadings: Array, given: Array, points: Array
) -> tuple[Array, Array]:
    """Return the columns of `Profiles.values` and the watched values, over (state, point, entry),
    at points over (point, normal)."""
    rays = to_lanes(np.pad(points, [(0, 0), (0, integrand.dimensions + 1)]))
    rays = np.broadcast_to(rays, (len(loadings), *rays.shape))
    out, _, watched = _trace(integrand, loadings, given, rays, np.ones(1))
    values, watched = (
        x.swapaxes(2, 3).reshape(len(x), -1, x.shape[2])[:, : len(points)]
        for x in (out[:, :, 0, 1:], watched)
    )
    return values, watched


class Effort(NamedTuple):
    most_axes: int  # Lines along single fields and draws.
    aimed_lines: int  # Straight at the 0 of a watched value, where that is rarely reached.
    other_lines: int
    most_steps: int  # On one ray.

    def axes(self, integrand: Integrand) -> int:
        return min(integrand.dimensions, self.most_axes)

    def lines(self, integrand: Integrand) -> int:
        wanted = self.axes(integrand) + self.aimed_lines + self.other_lines
        return math.ceil(wanted / _LINES_A_GROUP) * _LINES_A_GROUP


@functools.lru_cache(maxsize=64)
def _layout(integrand: Integrand, effort: Effort) -> tuple[Array, Array]:
    """Return each line's weights on the fields and the draws, and a typical point for it.

    The axes come first, and take the teachers, the students and each draw in turns. Then come the
    sums of those vectors, and then random sums of a few entries. The sums pass close to the centre,
    and so into a corner in which several rare conditions hold.
    """
    p, k, count = integrand.graph.p, integrand.graph.k, effort.lines(integrand)
    sizes = [p, k, *(draw.size for draw in integrand.draws)]
    vector = np.repeat(np.arange(len(sizes)), sizes)
    order = np.argsort(np.concatenate([np.arange(size) for size in sizes]), kind="stable")
    axes = order[: effort.axes(integrand), None] == np.arange(len(vector))
    totals = [vector == number for number, size in enumerate(sizes) if size > 1]
    generator = np.random.default_rng(0)
    noise, typical = generator.normal(size=(2, count, len(vector)))
    ranks = generator.random(noise.shape).argsort(axis=1)
    random = np.sign(noise) * (ranks < generator.integers(2, 5, (count, 1)))
    typical[len(axes) :] *= np.resize([_CLOSE, _CLOSE, _CLOSE, 1], count - len(axes))[:, None]
    chosen = np.vstack([axes, np.ones(len(vector)), *totals[: effort.other_lines // 2], random])
    typical[-effort.aimed_lines :] = _CLOSE * noise[-effort.aimed_lines :]
    return chosen[:count], typical


def _aims(integrand: Integrand, loadings: Array, given: Array, count: int) -> Array:
    """Return the gradients of up to `count` watched values, over (state, value, normal). Those come
    first whose 0 is nearest to the distance at which points begin to miss it."""
    dimensions = integrand.dimensions
    centre = _CLOSE * np.cos(np.arange(dimensions))
    points = centre + np.eye(min(dimensions, _MOST_AIMED_NORMALS) + 1, dimensions, -1)
    _, values = at_points(integrand, loadings, given, points)
    gradients = np.nan_to_num(values[:, 1:] - values[:, :1], posinf=0, neginf=0).swapaxes(1, 2)
    distances = np.abs(values[:, 0]) / np.linalg.norm(gradients, axis=-1)
    first = np.abs(np.log(distances / _RARELY_REACHED)).argsort(axis=1, kind="stable")[:, :count]
    aims = np.take_along_axis(gradients, first[..., None], axis=1)
    aims /= np.abs(aims).max(axis=-1, keepdims=True).clip(1e-300)
    return np.pad(aims, [(0, 0), (0, 0), (0, dimensions - aims.shape[-1])])


def _lines(integrand: Integrand, effort: Effort, loadings: Array, given: Array) -> Array:
    """Return the rays' origins, directions and first positions, over (state, group, entry, lane).
    The first half of the lanes go backwards along the lines that the others go forwards along."""
    (weights, typical), n = _layout(integrand, effort), integrand.graph.p + integrand.graph.k
    directions = np.tile(weights, (len(loadings), 1, 1))
    directions[..., :n] = weights[:, :n] @ loadings[:, : n * n].reshape(-1, n, n)
    aims = _aims(integrand, loadings, given, effort.aimed_lines)
    directions[:, -aims.shape[1] :] = aims
    directions = np.where(directions.any(axis=-1, keepdims=True), directions, typical[::-1])
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    origins = typical - (typical * directions).sum(axis=-1, keepdims=True) * directions
    middle = np.full((*origins.shape[:2], 1), _MIDDLE)
    halves = (np.concatenate([origins, x * directions, x * middle], axis=-1) for x in (-1, 1))
    grouped = [x.reshape(len(loadings), -1, _LINES_A_GROUP, x.shape[-1]) for x in halves]
    return np.concatenate(grouped, axis=2).swapaxes(2, 3)


@functools.cache
def _floors(steps: int) -> Array:
    """Return the shortest that each step may be. It rises, so that every ray gets to its end."""
    last = steps - round(END / _LONGEST_STEP) - 4
    exponents = np.interp(np.arange(steps), [0.75 * last, last], [0, 1])
    return np.asarray(_SHORTEST_STEP * (_LONGEST_STEP / _SHORTEST_STEP) ** exponents)


class Profiles(NamedTuple):
    """The points of every line of every state, one after another and in order along each line."""

    line: Array  # The number of each point's line, counted through all states.
    position: Array
    # Over (column, point): the mean over the outcomes of each entry, and then of each entry's
    # magnitude. That is its absolute value, or its square for a dw whose variance is needed.
    values: Array


def profiles(integrand: Integrand, loadings: Array, given: Array, effort: Effort) -> Profiles:
    """Return the integrand along the lines, for the states of `sums.loadings_and_given`."""
    rays = _lines(integrand, effort, loadings, given)
    out, longest, _ = _trace(integrand, loadings, given, rays, _floors(effort.most_steps))
    by_ray = out.reshape(-1, *out.shape[2:])[:, :longest].transpose(2, 0, 3, 1)
    is_new = np.ones(by_ray.shape[1:], bool)
    is_new[..., 1:] = np.logical_and.accumulate(by_ray[0, ..., :-1] < END, axis=-1)
    by_line, is_kept = (
        np.concatenate([x[..., :_LINES_A_GROUP, :0:-1], x[..., _LINES_A_GROUP:, :]], axis=-1)
        for x in (by_ray, is_new)
    )
    by_line[0, ..., : longest - 1] *= -1
    kept = np.flatnonzero(is_kept)
    data = by_line.reshape(len(by_line), -1).take(kept, axis=1)
    return Profiles(kept // (2 * longest - 1), data[0], data[1:])
