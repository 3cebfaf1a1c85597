"""The form that every step has. A model's rules choose its numbers.

With u_ij the push of sample i on student j, and s the step's factor on the learning rates:

    v_j ← memory · v_j + γ/(divisor · samples) · Σ_i u_ij x_i/√d
    w_j ← (1 − decay/d) · w_j + s · v_j
    w_j ← w_j · √d/|w_j|,  if `on_sphere`
"""

from collections.abc import Callable
from typing import NamedTuple


class Update(NamedTuple):
    # A layer's output is its sum over this, of its number of units.
    divisor: Callable[[int], float] = float
    samples: int = 1
    memory: float = 0.0
    decay: float = 0.0
    on_sphere: bool = False
    # The second layer's learning rate. It sets the time scale if the first layer's is 0.
    second_gamma: float = 0.0

    @property
    def is_one_input(self) -> bool:
        """Whether a step moves the weights along just one new input."""
        return self.samples == 1 and self.memory == 0

    def effective_rate(self, gamma: float, p: int) -> float:
        """γ_eff. Width, batch and momentum reach the ODE only through it."""
        return gamma / self.divisor(p) / (self.samples * (1 - self.memory))

    def gamma(self, effective_rate: float, p: int) -> float:
        """The inverse of that."""
        return effective_rate * self.divisor(p) * (self.samples * (1 - self.memory))
