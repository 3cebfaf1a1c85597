"""The learning algorithm, put together from its parts. This is its only definition.

Whatever the parts, a step changes each student's weights as

    w_j ← mix · w_j + push_j · x √d

An engine finds the units' values, calls `find_pushes` and `train_layer`, and applies that form. The
theory calls the same two functions on arrays of sampled fields. Parts are inlined when a kernel is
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
    # (units, ζ, p, k, the target's table, numbers). It writes the pushes, and returns E.
    find_pushes: Callable[[Units, Value, int, int, Array, Numbers], Value]
    # (units, E, p, numbers). It updates the second layer.
    train_layer: Callable[[Units, Value, int, Numbers], None]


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
def compose(algorithm: Algorithm, layered: bool) -> Step:
    """The algorithm's step. Unless `layered`, each a_j is 1."""
    rules = algorithm.rules
    label_of = inline(algorithm.target.label)
    residual_of = inline(algorithm.loss.residual)
    change_residual = _in_turn([rule.residual for rule in rules if rule.residual])
    change_layer = _in_turn([_of_a_tuple(rule.second_layer) for rule in rules if rule.second_layer])
    trained = algorithm.trains_second_layer

    @inline
    def find_pushes(
        units: Units, zeta: Value, p: int, k: int, table: Array, numbers: Numbers
    ) -> Value:
        total = units.values[0] * units.layer[0] if layered else units.values[0]
        for j in range(1, p):
            total = total + (units.values[j] * units.layer[j] if layered else units.values[j])
        label = label_of(units.teacher_values, k, table, numbers)
        residual = change_residual(residual_of(label, total * (1 / p), zeta, numbers), numbers)
        residual = where(absolute(residual) < _LEAST_RESIDUAL, 0.0, residual)
        scaled = residual * numbers.learning_rate
        for j in range(p):
            slope = units.slopes[j] * units.layer[j] if layered else units.slopes[j]
            units.pushes[j] = scaled * slope
        return residual

    @inline
    def train_layer(units: Units, residual: Value, p: int, numbers: Numbers) -> None:
        if trained:
            for j in range(p):
                kept = units.layer[j] * numbers.mix
                units.layer[j] = change_layer(kept, (residual, units.values[j], numbers))

    return Step(find_pushes, train_layer)
