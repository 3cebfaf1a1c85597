"""Measures as means over fixed points, with an independent Sobol' rule in each lane."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sgdlimit.problem import activations, numbers, soundness
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.model import Model
from sgdlimit.problem.parts import Measure
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.simd.compiler import inline, kernel
from sgdlimit.simd.lanes import WIDTH, Pointer, Real, aligned, fma, lanes, splat
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.averages.protocol import Bounded
from sgdlimit.theory.tasks import points

_POINTS = 2048  # In each lane.
_FIRST_RULE = 100
_STANDARD_ERRORS = 4  # Of eight rules' mean. That misses the true error once in two hundred.

# (sums, output, label, probability). It adds one point to the sum of each measure.
_Add = Callable[[Pointer, Real, Real, Real], None]


def _adder(prediction: str, measures: Sequence[Measure]) -> _Add:
    """The risk's sum is the first."""
    if not measures:
        predict = activations.find(prediction).evaluate

        @inline
        def add_risk(sums: Pointer, output: Real, label: Real, probability: Real) -> None:
            gap = label - predict(output)[0]
            sums[0] = fma(gap * gap, probability, sums[0])

        return add_risk

    earlier, place = _adder(prediction, measures[:-1]), len(measures)
    alone = activations.find(measures[-1].alone).evaluate
    times_label = activations.find(measures[-1].times_label).evaluate

    @inline
    def add(sums: Pointer, output: Real, label: Real, probability: Real) -> None:
        earlier(sums, output, label, probability)
        value = fma(label, times_label(output)[0], alone(output)[0])
        sums[place] = fma(value, probability, sums[place])

    return add


@functools.cache
def _compiled(
    student: AnyActivation, prediction: str, measures: tuple[Measure, ...]
) -> Callable[..., None]:
    evaluate, add = activations.find(student).evaluate, _adder(prediction, measures)

    def sum_over_points(loadings: Array, layers: Array, rules: Array, out: Array) -> None:
        """A point is its normals, its label and its probability."""
        states, p, count = loadings.shape
        for state in range(states):
            sums = lanes(out[state], 0)
            for number in range(len(rules)):
                point, output = lanes(rules[number], 0), splat(0)
                for j in range(p):
                    field = splat(0)
                    for c in range(count):
                        field = fma(loadings[state, j, c], point[c], field)
                    output = fma(layers[state, j], evaluate(field)[0], output)
                add(sums, output, point[count], point[count + 1])

    return kernel(sum_over_points, student, prediction, repr(measures))


@functools.lru_cache(maxsize=8)
def _points(model: Model, P: bytes) -> Array:
    """The teachers take the first normals, so the labels are the same at every state."""
    overlaps = np.frombuffer(P).reshape(model.k, model.k)
    root, found = sampling.symmetric_root(overlaps), aligned(_POINTS, model.p + model.k + 2)
    for lane in range(WIDTH):
        normals, zeta, probability = points.normals(model, overlaps, _FIRST_RULE + lane, _POINTS)
        labels = soundness.labels_at(model, root @ normals[: model.k], zeta)
        found[:, :, lane] = np.vstack([normals, labels, probability]).T
    return found


def means(
    model: Model, P: Array, state: Arrays, prediction: str, measures: tuple[Measure, ...]
) -> list[Bounded]:
    """The risk and then each measure, over the first axis of the state's blocks."""
    with_teachers = state["M"] @ sampling.inverse_root(P)
    own = sampling.symmetric_root(state["Q"] - with_teachers @ with_teachers.swapaxes(1, 2))
    layers = state.get("a", np.ones(own.shape[:2])) * numbers.for_theory(model).readout
    sums = aligned(len(own), 1 + len(measures))
    loadings = np.ascontiguousarray(np.concatenate([with_teachers, own], axis=2))
    _compiled(model.activation, prediction, measures)(
        loadings, np.ascontiguousarray(layers), _points(model, P.tobytes()), sums
    )
    errors = _STANDARD_ERRORS * sums.std(axis=2, ddof=1) / np.sqrt(WIDTH)
    return [Bounded(*each) for each in zip(sums.mean(axis=2).T, errors.T, strict=True)]
