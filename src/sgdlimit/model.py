"""The teacher-student model and its time scale."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from sgdlimit import activations, checks

Array: TypeAlias = NDArray[Any]
# Arrays by their path in a store, such as "sgd/Q", "runs/risk" or "ode/M".
Arrays: TypeAlias = dict[str, Array]

# A run, or an ODE, has diverged once an overlap is larger than this, or is not a number.
DIVERGED = 1e8


@dataclass(frozen=True, kw_only=True)
class Model:
    """A student with `p` units learns from a teacher with `k`, by SGD on ½E² at rate `gamma`.

    `noise` is the variance Δ of the noise on the labels. `activation` names σ; "erf" is erf(x/√2).
    """

    p: int
    k: int
    gamma: float
    noise: float = 0.0
    activation: str = "erf"

    def __post_init__(self) -> None:
        canonical = {
            "p": checks.whole("p", self.p),
            "k": checks.whole("k", self.k),
            "gamma": checks.real("gamma", self.gamma, 1e-100),
            "noise": checks.real("noise", self.noise, 0),
            "activation": checks.choice("activation", self.activation, activations.NAMES),
        }
        for name, value in canonical.items():
            object.__setattr__(self, name, value)

    @property
    def gamma_eff(self) -> float:
        """The effective learning rate g = γ/p."""
        return self.gamma / self.p

    def dt(self, d: int) -> float:
        """The time δt = max(g, g²)/d that one step takes in dimension `d`."""
        return max(self.gamma_eff, self.gamma_eff**2) / checks.whole("d", d)
