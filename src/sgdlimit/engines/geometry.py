"""A geometry is where a run's rows live: in a triangular frame, in a frame for each band, in R^d,
or in a block of steps. A row is a unit's weights w/√d, or a student's velocity.

Its methods are called while `step.advance` is traced, so they write the kernel's code.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Value,
    fma,
    local,
    loop,
    several_at_a_time,
    where,
)
from sgdlimit.kernels.random import Generator
from sgdlimit.problem.formulas.lowering import Vector
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.state import Layout


class Variant(NamedTuple):
    """All that a kernel is compiled for. Models that differ in anything else share it."""

    geometry: type["Geometry"]
    graph: Graph
    layout: Layout  # Where each block lies in a record.
    batch: int
    inputs: str
    has_momentum: bool
    has_spectrum: bool
    is_spherical: bool
    is_checked: bool


class Mixture(NamedTuple):
    """An input is x = Σ_r shift_r·(teacher r's row) + scale·g, where g has the mean 0."""

    shift: Vector | None
    scale: Operand


class Sample(NamedTuple):
    student_fields: Buffer
    teacher_fields: Buffer
    label_noise: Value
    squared_length: Value | None  # |x|², if the step reads it.


class Geometry(ABC):
    """The rows of one group of runs. `arrays` are those that its engine passes, each for every
    group.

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
        self.needs_input_length = "xx" in variant.graph.step_reads

    def scale_velocities(self, factor: Operand) -> None:  # noqa: B027
        """v_j ← factor·v_j."""

    @abstractmethod
    def draw_input(self, mixture: Mixture) -> Sample:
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
    def overlap(self, block: str, j: int, other: int) -> Value:
        """Q[j, other] or M[j, other], between two steps."""

    @abstractmethod
    def scale_weights(self, factors: Vector) -> None:
        """w_j ← factors_j·w_j."""

    def end_step(self) -> None:  # noqa: B027
        """It may leave the loop over steps."""

    @abstractmethod
    def record(self, out: Buffer) -> None:
        """Write the overlaps into a flat state in the variant's layout, which may end after M."""

    def save(self) -> None:  # noqa: B027
        """Bring its arrays up to date, after the last step."""

    def blocks(self, flat: Buffer) -> dict[str, Buffer]:
        """Those that it is long enough to hold."""
        offsets, shapes = self.variant.layout.offsets, self.variant.layout.shapes
        held = (name for name in shapes if offsets[name] < flat.length)
        return {name: flat[offsets[name] :].reshape(*shapes[name]) for name in held}

    def record_band(
        self,
        out: Buffer,
        band: Index,
        eigenvalue: Operand,
        rows: Buffer,
        products: Callable[[Buffer, list[Buffer]], list[Value]],
    ) -> None:
        """Add a band's share, from the `products` of one of its rows with some others. The
        teachers' rows are first."""
        blocks, k = self.blocks(out), self.k
        found = local("products", k + self.p, self.lanes_are_runs)

        def add(name: str, index: tuple[Index, Index], entry: Value) -> None:
            so_far = where(band > 0, blocks[name][index], 0) if self.variant.has_spectrum else 0
            blocks[name][index] = fma(entry, eigenvalue, so_far)
            if f"{name}_band" in blocks:
                blocks[f"{name}_band"][band][index] = entry

        for j in loop(self.p):
            for others in several_at_a_time(0, k + j + 1):
                for row, entry in zip(
                    others, products(rows[k + j], [rows[i] for i in others]), strict=True
                ):
                    found[row] = entry
            for r in loop(k):
                add("M", (j, r), found[r])
            for l in loop(j):
                add("Q", (j, l), found[k + l])
                add("Q", (l, j), found[k + l])
            add("Q", (j, j), found[k + j])
