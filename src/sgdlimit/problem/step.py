"""The learning algorithm, put together from its parts. This is its only definition.

Whatever the parts, a step has the form in `update.py`. For each sample, an engine finds the units'
values and calls `find_pushes`. It then applies that form, and trains the second layer. The theory
calls the same functions on arrays of sampled fields. Parts are inlined when a kernel is
compiled, so one that a model does not use costs nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sgdlimit.problem.algorithm import Algorithm
from sgdlimit.problem.parts import Numbers, Values
from sgdlimit.problem.state import Array
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.elementwise import Value, absolute, where

# A floor far below rounding. It stops a noiseless run from decaying into subnormal numbers, which
# are a hundred times slower.
_LEAST_RESIDUAL = 1e-80


class Units(NamedTuple):
    """What a step reads and writes, for each unit."""

    teacher_values: Values  # σ*(λ*_r).
    values: Values  # σ(λ_j).
    slopes: Values  # σ′(λ_j).
    layer: Values  # a_j. It is not read unless the step is `layered`.
    pushes: Values


class Step(NamedTuple):
    # (units, ζ, learning rate, p, k, the target's table, numbers). It writes one sample's pushes,
    # and returns E.
    find_pushes: Callable[[Units, Value, float, int, int, Array, Numbers], Value]
    # (gains, units, E, p, numbers). It adds one sample's share to the second layer's gains.
    add_gains: Callable[[Values, Units, Value, int, Numbers], None]
    # (gains, units, the schedule's factor, p, numbers). It trains the layer with them.
    apply_gains: Callable[[Values, Units, float, int, Numbers], None]
    # (units, E, the schedule's factor, p, numbers). Both of those, for a step of one sample.
    train_layer: Callable[[Units, Value, float, int, Numbers], None]


@inline
def _unchanged(value: Value, context: Any) -> Value:
    return value


def _in_turn(changes: Sequence[Callable[[Value, Any], Value]]) -> Callable[[Value, Any], Value]:
    """One function that applies each of the changes to a value, the first one first."""
    if not changes:
        return _unchanged
    earlier = _in_turn(changes[:-1])
    last = inline(changes[-1])

    @inline
    def change(value: Value, context: Any) -> Value:
        return last(earlier(value, context), context)

    return change


def _of_a_tuple(train: Callable[..., Value]) -> Callable[[Value, Any], Value]:
    train = inline(train)

    def change(a: Value, context: tuple[Value, Value, Numbers]) -> Value:
        residual, value, numbers = context
        return train(a, residual, value, numbers)

    return change


@functools.cache
def compose(algorithm: Algorithm, layered: bool, in_kernels: bool = True) -> Step:
    """The algorithm's step. Unless `layered`, each a_j is 1."""
    rules = algorithm.rules
    label_of = inline(algorithm.label(in_kernels))
    residual_of = inline(algorithm.loss.residual)
    change_residual = _in_turn([rule.residual for rule in rules if rule.residual])
    change_layer = _in_turn([_of_a_tuple(rule.second_layer) for rule in rules if rule.second_layer])
    trained, scheduled = algorithm.trains_second_layer, algorithm.is_scheduled

    @inline
    def find_pushes(
        units: Units, zeta: Value, rate: float, p: int, k: int, table: Array, numbers: Numbers
    ) -> Value:
        total = units.values[0] * units.layer[0] if layered else units.values[0]
        for j in range(1, p):
            total = total + (units.values[j] * units.layer[j] if layered else units.values[j])
        label = label_of(units.teacher_values, zeta, k, table, numbers)
        residual = change_residual(
            residual_of(label, total * numbers.readout, zeta, numbers), numbers
        )
        residual = where(absolute(residual) < _LEAST_RESIDUAL, 0.0, residual)
        scaled = residual * rate
        for j in range(p):
            slope = units.slopes[j] * units.layer[j] if layered else units.slopes[j]
            units.pushes[j] = scaled * slope
        return residual

    @inline
    def add_gains(gains: Values, units: Units, residual: Value, p: int, numbers: Numbers) -> None:
        if trained:
            for j in range(p):
                gains[j] = change_layer(gains[j], (residual, units.values[j], numbers))

    @inline
    def apply_gains(gains: Values, units: Units, factor: float, p: int, numbers: Numbers) -> None:
        if trained:
            for j in range(p):
                units.layer[j] = units.layer[j] * numbers.layer_mix + gains[j] * factor

    @inline
    def train_layer(units: Units, residual: Value, factor: float, p: int, numbers: Numbers) -> None:
        if trained:
            for j in range(p):
                kept = units.layer[j] * numbers.layer_mix
                changed = change_layer(kept, (residual, units.values[j], numbers))
                units.layer[j] = kept + (changed - kept) * factor if scheduled else changed

    return Step(find_pushes, add_gains, apply_gains, train_layer)
