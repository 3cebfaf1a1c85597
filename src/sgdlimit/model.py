"""The teacher-student model and its time scale."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sgdlimit import activations, checks
from sgdlimit.activations import AnyActivation

Array: TypeAlias = NDArray[Any]
# Arrays by their path in a store, such as "sgd/Q", "runs/risk" or "ode/M".
Arrays: TypeAlias = dict[str, Array]

# A run, or an ODE, has diverged once an overlap is larger than this, or is not a number.
DIVERGED = 1e8

INPUTS = ("gaussian", "rademacher", "uniform")


@dataclass(frozen=True, kw_only=True)
class Model:
    """A student with `p` units learns from a teacher with `k`, by SGD on ½E² at rate `gamma`.

    `noise` is the variance Δ of the noise on the labels. `activation` names σ, or is an
    `Activation`; "erf" is erf(x/√2). The teacher has the same, or `teacher_activation`.

    With a second layer, the outputs are (1/p) Σ a_j σ(λ_j) and (1/k) Σ `teacher_second`_r σ(λ*_r).
    A step adds (`gamma_second`/p) E σ(λ_j)/d to a_j, and takes `weight_decay`/d of every trained
    weight away. The coordinates of the `inputs` are "gaussian", "rademacher" or "uniform".
    """

    p: int
    k: int
    gamma: float
    noise: float = 0.0
    activation: AnyActivation = "erf"
    teacher_activation: AnyActivation | None = None
    gamma_second: float = 0.0
    weight_decay: float = 0.0
    teacher_second: Sequence[float] | None = None
    inputs: str = "gaussian"

    def __post_init__(self) -> None:
        canonical: dict[str, Any] = {
            "p": checks.whole("p", self.p),
            "k": checks.whole("k", self.k),
            "gamma": checks.real("gamma", self.gamma, 1e-100),
            "noise": checks.real("noise", self.noise, 0),
            "activation": activations.checked("activation", self.activation),
            "gamma_second": checks.real("gamma_second", self.gamma_second, 0),
            "weight_decay": checks.real("weight_decay", self.weight_decay, 0),
            "inputs": checks.choice("inputs", self.inputs, INPUTS),
        }
        if self.teacher_activation is not None:
            teacher = activations.checked("teacher_activation", self.teacher_activation)
            canonical["teacher_activation"] = (
                None if teacher == canonical["activation"] else teacher
            )
        if self.teacher_second is not None:
            layer = checks.finite_array("teacher_second", self.teacher_second, 1)
            checks.real("teacher_second", np.abs(layer).max(), 0)
            if len(layer) != self.k:
                raise ValueError(f"teacher_second has {len(layer)} values, but k = {self.k}")
            canonical["teacher_second"] = tuple(layer.tolist())
        vars(self).update(canonical)

    @property
    def teacher(self) -> AnyActivation:
        """The teacher's activation."""
        return self.teacher_activation or self.activation

    @property
    def teacher_layer(self) -> Array:
        """The teacher's second layer."""
        return np.array(self.teacher_second or [1.0] * self.k)

    @property
    def gamma_eff(self) -> float:
        """The effective learning rate g = γ/p."""
        return self.gamma / self.p

    def dt(self, d: int) -> float:
        """The time δt = max(g, g²)/d that one step takes in dimension `d`."""
        return max(self.gamma_eff, self.gamma_eff**2) / checks.whole("d", d)


def variants(model: Model) -> dict[str, Any]:
    """The fields after `activation` that are not at their defaults."""
    values = ((field, getattr(model, field.name)) for field in fields(model)[5:])
    return {field.name: value for field, value in values if value != field.default}


def describe(model: Model) -> dict[str, Any]:
    """The model's keywords as plain data."""
    given = {field.name: getattr(model, field.name) for field in fields(model)[:5]} | variants(
        model
    )
    return {key: activations.describe(x) if "activation" in key else x for key, x in given.items()}
