"""The three kinds of part that a step is made of. docs/architecture.md says how to add one.

A part's functions run in both engines, on the GPU and in the theory. A `Value` is thus one number,
eight lanes or a NumPy array, and they may use arithmetic and `sgdlimit.simd.elementwise` on it.
`numbers` holds each `Number` option by its name, and the fields that `numbers.py` lists.
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.options import Option
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.problem.update import Update
from sgdlimit.simd.elementwise import Value

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

Numbers: TypeAlias = Any  # A named tuple, whose fields depend on which parts there are.
Values: TypeAlias = Any  # A `Value` for each unit, by its index.


@dataclass(frozen=True, kw_only=True)
class Part:
    options: Sequence[Option] = ()
    in_theorem: bool = False  # Whether the theorem still holds where its options are set.
    continuous: bool = True  # If its functions jump, Dψ is taken over wider steps.
    # Raises `ValueError` if the model cannot be run in this dimension.
    check: Callable[["Model", int], None] | None = None
    # Raises `ValueError` if the model's options make no sense together.
    check_model: Callable[["Model"], None] | None = None

    def is_set(self, model: Any) -> bool:
        return any(getattr(model, option.name) != option.default for option in self.options)


def _fields_as_they_are(model: "Model") -> AnyActivation:
    return "linear"


def _no_table(model: "Model") -> Sequence[float]:
    return [1.0] * model.k


@dataclass(frozen=True, kw_only=True)
class Target(Part):
    """Gives the noiseless label. It takes the network's place once one of its options is set."""

    # (values, ζ, k, table, numbers), where `values` are the teachers' fields through `activation`.
    label: Callable[[Values, Value, int, Array, Numbers], Value] | None = None
    formula: Callable[["Model"], Formula] | None = None  # It may stand in place of `label`.
    activation: Callable[["Model"], AnyActivation] = _fields_as_they_are
    table: Callable[["Model"], Sequence[float]] = _no_table
    is_network: bool = False  # Whether the label is the readout of table[r]·values[r].


@dataclass(frozen=True, kw_only=True)
class Measure:
    """The mean of `alone` + label·`times_label`, which are formulas in the student's output x."""

    name: str
    meaning: str
    alone: str
    times_label: str


@dataclass(frozen=True, kw_only=True)
class Loss(Part):
    """Gives the residual E, which is minus the loss's derivative in the student's output."""

    # (label, output, zeta, numbers). The label is noiseless, and ζ is a standard normal.
    residual: Callable[[Value, Value, Value, Numbers], Value]
    output_weight: float | None = None  # If E is the noisy label minus this times the output.
    prediction: str = "x"  # What the risk holds against the label, as a formula in the output.
    measures: tuple[Measure, ...] = ()  # Results hold these beside the risk.
    labels: tuple[float, float] | None = None  # The least and the largest that it takes.


@dataclass(frozen=True, kw_only=True)
class Rule(Part):
    """Changes the update, once one of its options is set. Rules act in the order of their names."""

    # (E, numbers): what to use in place of E.
    residual: Callable[[Value, Numbers], Value] | None = None
    # (model, update): the `Update` with this rule's numbers in it. It reads only its own options.
    update: Callable[["Model", Update], Update] | None = None
    # (model): the factor on the learning rates, as a formula in alpha and t.
    schedule: Callable[["Model"], Formula] | None = None
    # (a_j, E, σ(λ_j), numbers): a_j plus what one step adds to it, which is of order 1/d.
    second_layer: Callable[[Value, Value, Value, Numbers], Value] | None = None
    # (E[E σ(λ_j)], numbers): the mean of what that adds at d = 1. Without it, that is sampled.
    second_layer_drift: Callable[[Array, Numbers], Array] | None = None
    # (rates, state): the blocks' rates of change, once this rule has acted. It must be linear in
    # them. Q and M have a first axis for the bands, and may have further axes at the end.
    rates: Callable[[Arrays, Arrays], Arrays] | None = None
    # (overlaps, whether the user gave them): the start to use in their place. With a spectrum,
    # they have a band axis.
    start: Callable[[Overlaps, bool], Overlaps] | None = None


def discover(package: str) -> dict[str, Any]:
    """The `PART` of each file in the package, by the file's name."""
    files = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return {file.name: importlib.import_module(f"{package}.{file.name}").PART for file in files}
