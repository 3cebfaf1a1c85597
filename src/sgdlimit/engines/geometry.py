"""A geometry is where a run's rows live: in a triangular frame, in a frame for each band, in R^d,
or in a block of steps. A row is a unit's weights w/√d, or a student's velocity.

Its methods are called while `step.advance` is traced, so they write the kernel's code.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from sgdlimit.kernels.control import Index, loop
from sgdlimit.kernels.memory import Buffer
from sgdlimit.kernels.random import Generator
from sgdlimit.kernels.values import Operand, Value, fma
from sgdlimit.problem.formulas.in_kernels import Vector
from sgdlimit.problem.graph import Graph
from sgdlimit.problem.state import Layout


class Variant(NamedTuple):
    """All that a kernel is compiled for. Models that differ in anything else share it."""

    geometry: type["Geometry"]
    graph: Graph
    layout: Layout  # Of a record.
    batch: int
    inputs: str
    has_momentum: bool
    has_schedule: bool
    has_spectrum: bool
    is_spherical: bool


class Sample(NamedTuple):
    student_fields: Buffer
    teacher_fields: Buffer
    label_noise: Value


class Geometry(ABC):
    """For one group of runs. `arrays` are those that its engine passes, each for every group.

    A step calls `scale_velocities`, then `draw_input` and `add_input` for each sample, and then
    `move`. A geometry that takes one sample a step and no momentum need not store its velocities.
    """

    # Whether each lane holds a run. If not, a group is one run, and the lanes share out its work.
    lanes_are_runs: ClassVar[bool]

    def __init__(
        self, variant: Variant, generator: Generator, d: Value, group: Index, *arrays: Any
    ) -> None:
        self.variant, self.generator, self.d = variant, generator, d
        self.p, self.k = variant.graph.p, variant.graph.k

    def scale_velocities(self, factor: Operand) -> None:  # noqa: B027
        """v_j ← factor·v_j."""

    @abstractmethod
    def draw_input(self) -> Sample:
        """A new input x, of which the step sees only the fields."""

    @abstractmethod
    def add_input(self, coefficients: Vector, sample: Index) -> None:
        """v_j ← v_j + coefficients_j·x, for the input that was just drawn."""

    @abstractmethod
    def move(self, retained: Vector | None, factor: Operand) -> None:
        """w_j ← retained_j·w_j + factor·v_j. None stands for ones."""

    @abstractmethod
    def squared_lengths(self) -> Buffer:
        """|w_j|²/d, in an array that the caller may change."""

    @abstractmethod
    def scale_weights(self, factors: Vector) -> None:
        """w_j ← factors_j·w_j."""

    def end_step(self) -> None:  # noqa: B027
        """It may leave the loop over steps."""

    @abstractmethod
    def record(self, out: Buffer) -> None:
        """Write the overlaps into a flat state of zeros, in the variant's layout."""

    def save(self) -> None:  # noqa: B027
        """Bring its arrays up to date, after the last step."""

    def blocks(self, flat: Buffer) -> dict[str, Buffer]:
        layout = self.variant.layout
        return {x: flat[layout.offsets[x] :].reshape(*layout.shapes[x]) for x in layout.shapes}

    def record_band(
        self,
        out: Buffer,
        band: Index,
        eigenvalue: Operand,
        product: Callable[[Index, Index], Value],
    ) -> None:
        """Add a band's share, from the `product` of any two rows there. The teachers' are first."""
        blocks, k = self.blocks(out), self.k
        Q, M = blocks["Q"], blocks["M"]
        for j in loop(self.p):
            for l in loop(j + 1):
                entry = product(k + j, k + l)
                Q[j, l] = Q[l, j] = fma(entry, eigenvalue, Q[j, l])
                if "Q_band" in blocks:
                    blocks["Q_band"][band, j, l] = blocks["Q_band"][band, l, j] = entry
            for r in loop(k):
                entry = product(k + j, r)
                M[j, r] = fma(entry, eigenvalue, M[j, r])
                if "M_band" in blocks:
                    blocks["M_band"][band, j, r] = entry
