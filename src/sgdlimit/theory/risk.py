"""The risk R = E[(f − f̂)²], with no ½ and no noise term."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem import algorithm
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory import quadrature
from sgdlimit.theory.averages import correlation
from sgdlimit.theory.samples import sample_gaps


class _Network(NamedTuple):
    activation: AnyActivation
    variances: Array
    layer: Array | None


def risk(model: Model, P: Array, state: Arrays) -> Array:
    """Over the leading axes of the state's blocks."""
    return np.asarray(np.maximum(signed_risk(model, P, state), 0))


def signed_risk(model: Model, P: Array, state: Arrays) -> Array:
    """The risk's formula, which is smooth. Rounding can take it below 0."""
    of = algorithm.of(model)
    if not of.target.is_network:
        return _sampled_risk(model, P, state)
    student = _Network(of.student, np.diagonal(state["Q"], axis1=-2, axis2=-1), state.get("a"))
    teacher = _Network(of.teacher, P.diagonal(), algorithm.target_table(model))
    return np.asarray(
        _mean_product(student, student, state["Q"])
        - 2 * _mean_product(student, teacher, state["M"])
        + _mean_product(teacher, teacher, P)
    )


def _mean_product(first: _Network, second: _Network, covariance: Array) -> Array:
    """The mean of the product of two networks' outputs."""
    terms = correlation(
        first.activation, second.activation, covariance, first.variances, second.variances
    )
    if first.layer is not None and second.layer is not None:
        terms = terms * first.layer[..., None] * second.layer[..., None, :]
    # One contiguous axis, so that the order of the sum does not depend on the leading axes.
    in_a_row = np.ascontiguousarray(terms).reshape(*terms.shape[:-2], -1)
    return np.asarray(in_a_row.mean(axis=-1))


def _sampled_risk(model: Model, P: Array, state: Arrays) -> Array:
    risks = np.empty(state["Q"].shape[:-2])
    for index in np.ndindex(risks.shape):
        Q, M = state["Q"][index], state["M"][index]
        fields, _ = quadrature.fields_and_noise(np.block([[Q, M], [M.T, P]]), rule=0)
        a = state["a"][index] if "a" in state else None
        risks[index] = np.mean(sample_gaps(model, fields, a) ** 2)
    return risks
