"""What a step of SGD asks of the place where a run's weights live, which is its *geometry*.

The step in `step.py` never touches a vector of R^d. It asks for the fields of a sample's L new
inputs, and then for multiples of those inputs and of the rows to be added to each student. A
geometry may do that in R^d itself, in a triangular frame, in a frame for each *band* (a set of the
input's coordinates that share one variance, its *eigenvalue*), or within a block of steps.

A *row* is a unit's weights or a student's velocity, over √d. Here w_j and v_j are such rows, so √d
enters no method. There are p students and k teachers. Q has the products of the students' rows, M
their products with the teachers', and P those of the teachers'. In *weighted* overlaps, each band's
part is multiplied by its eigenvalue. The methods write a kernel's code while `step.advance` is
traced. A *flat* state has the weighted Q and M, and any other *blocks*, end to end.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from sgdlimit.engines.stops import Entry, each_entry_of_state
from sgdlimit.kernels.linear_algebra import dot
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Repeated,
    Value,
    Vector,
    fma,
    local,
    loop,
    several_at_a_time,
    where,
)
from sgdlimit.kernels.random import Generator
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.language.reduction import Overlap
from sgdlimit.problem.state import Layout


class Variant(NamedTuple):
    """All that a kernel is compiled for. Models that differ only in other things share a kernel."""

    geometry: type["Geometry"]
    graph: Graph  # The model's equations.
    layout: Layout  # Where each block lies in a recorded state.
    batch: int
    inputs: str  # The law of an input's coordinates.
    has_momentum: bool
    has_spectrum: bool  # Without one, a single band has all the coordinates.
    is_spherical: bool  # If true, each student is rescaled to the length √d after every step.
    is_checked: bool  # If true, the kernel measures the runs' distance from an ODE.


def reads_input_products(graph: Graph) -> bool:
    """Return whether a step reads the inner products of its inputs, such as an input's length."""
    return any(symbol.name in graph.exact_step.reads for symbol in graph.input_products)


def overlaps_read(graph: Graph) -> list[Overlap]:
    """Return each block or entry of the overlaps that a step reads."""
    return [read for x, read in graph.overlaps.items() if x.name in graph.exact_step.reads]


class Sample(NamedTuple):
    """What a step sees of a sample's inputs. A unit's *field* is its row times an input."""

    student_fields: Buffer  # Over (input, student), row by row.
    teacher_fields: Buffer  # Over (input, teacher), row by row.
    label_noise: Value  # A standard normal that is independent of the inputs.
    input_products: Vector | None  # Their L × L inner products, if the step reads any.


class AlongTeachers(NamedTuple):
    """A step along the teachers, in which student j gains amounts[i, j] times combination i."""

    amounts: Buffer  # Over (combination, student).
    combinations: Buffer  # Over (combination, teacher).


class Merge(NamedTuple):
    """The vector x = c·g + sᵀW*, which is made of a sample's one input g and the teachers' rows."""

    input_factor: Operand  # The number c.
    combination: Buffer  # The vector s.


class AlongStudents(NamedTuple):
    """A step along the students, in which student j gains matrix[j, l] times each student l."""

    matrix: Buffer  # Over (student, student), or only the diagonal if the rest is 0.

    @property
    def is_diagonal(self) -> bool:
        return len(self.matrix.shape) == 1

    def times(self, column: Buffer) -> Buffer:
        """Return one coordinate of each student's step, from that coordinate of the students."""
        p = self.matrix.length
        assert isinstance(p, int)
        product = local("along_students", p)
        for j in loop(p):
            row = self.matrix[j]
            product[j] = row * column[j] if self.is_diagonal else dot(row, column, p)
        return product


class Geometry(ABC):
    """The rows of one group of runs. Its engine passes the `arrays`, which hold every group.

    A step calls `begin_step`, then `draw_inputs` and `add_inputs` for each sample, and then `move`.
    From the first draw until `move`, the rows may be read only by `add_overlaps`. One sample and
    no momentum need no velocities.
    """

    # If true, each lane of the processor's vectors holds a run. If not, a group is one run, and the
    # lanes share out its work.
    lanes_are_runs: ClassVar[bool]

    def __init__(
        self, variant: Variant, generator: Generator, d: Value, group: Index, *arrays: Any
    ) -> None:
        self.variant = variant
        self.generator = generator
        self.d = d
        self.p, self.k = variant.graph.p, variant.graph.k
        self.input_count = variant.graph.exact_step.input_count
        self.needs_input_products = reads_input_products(variant.graph)

    def new_array(self, name: str, size: int) -> Buffer:
        """Return a local array that has so many numbers for each of the group's runs."""
        return local(name, size, is_wide=self.lanes_are_runs)

    def begin_step(self, momentum: Operand) -> None:  # noqa: B027
        """Set v_j ← momentum·v_j."""

    @abstractmethod
    def draw_inputs(self, merge: Merge | None) -> Sample:
        """Draw a sample's inputs, which have the mean 0, and return what the step sees of them.

        With a `merge`, x takes the place of g in the students' fields and in `add_inputs`.
        """

    @abstractmethod
    def add_inputs(
        self, coefficients: Buffer, along_teachers: AlongTeachers | None, sample: Index
    ) -> None:
        """Add to v_j coefficients[i, j] times each input i of the latest sample, and any step along
        the teachers. `sample` is the sample's number in the batch."""

    @abstractmethod
    def move(
        self, retained: Vector | None, along_students: AlongStudents | None, factor: Operand
    ) -> None:
        """Add any step along the students to v, and then set w_j ← retained_j·w_j + factor·v_j. If
        `retained` is None, it is all ones."""

    @abstractmethod
    def squared_lengths(self) -> Buffer:
        """Return each student's |w_j|², with no eigenvalues, in an array that may be changed."""

    @abstractmethod
    def overlap(self, block: str, i: Index, j: Index, is_weighted: bool) -> Value:
        """Return the entry (i, j) of the `block` Q, M or P. In Q and P, j is at most i."""

    def overlaps(self, read: Overlap) -> Vector:
        """Return one entry of the overlaps, or a whole block row by row."""
        block, is_weighted, entry = read
        if entry:
            return Repeated(self.overlap(block, *entry, is_weighted))
        rows, columns = {"Q": (self.p, self.p), "M": (self.p, self.k), "P": (self.k, self.k)}[block]
        flat = self.new_array(block, rows * columns)
        matrix = flat.reshape(rows, columns)
        for i in loop(rows):
            for j in loop(columns if block == "M" else i + 1):
                matrix[i, j] = product = self.overlap(block, i, j, is_weighted)
                if block != "M":
                    matrix[j, i] = product
        return flat

    @abstractmethod
    def add_overlaps(self, out: Buffer, block: str, combination: Buffer) -> None:
        """Add to `out` the unweighted `block` Q or M, times a `combination` of its columns. It is
        called only between `draw_inputs` and `add_inputs`."""

    @abstractmethod
    def scale_weights(self, factors: Vector) -> None:
        """Set w_j ← factors_j·w_j."""

    def end_step(self) -> None:  # noqa: B027
        """Finish a step. A geometry may break out of the loop over steps here."""

    @abstractmethod
    def record(self, out: Buffer) -> None:
        """Write the overlaps into a flat state in the variant's layout, which may end after M."""

    def each_overlap(self) -> Iterator[Entry]:
        """Loop over the entries of the weighted M and of the weighted Q's upper triangle."""
        state = self.new_array("checked", self.p * (self.p + self.k))
        self.record(state)
        return each_entry_of_state(state, self.p, self.k)

    def save(self) -> None:  # noqa: B027
        """Bring the engine's arrays up to date, after the last step."""

    def split_state(self, flat: Buffer) -> dict[str, Buffer]:
        """Split a flat state into its blocks, leaving out any that lie past its end."""
        offsets, shapes = self.variant.layout.offsets, self.variant.layout.shapes
        names = (name for name in shapes if offsets[name] < flat.length)
        return {name: flat[offsets[name] :].reshape(*shapes[name]) for name in names}

    def record_band(
        self,
        out: Buffer,
        band: Index,
        eigenvalue: Operand,
        rows: Buffer,
        multiply: Callable[[Buffer, list[Buffer]], list[Value]],
    ) -> None:
        """Add one band's overlaps, times its eigenvalue, to Q and M in the flat state `out`.

        Band 0 overwrites what was there. `rows` are the band's, with the teachers first, and
        `multiply(row, others)` returns the inner products of one row with some others.
        """
        k = self.k
        blocks = self.split_state(out)
        products = self.new_array("products", k + self.p)

        def add(name: str, index: tuple[Index, Index], entry: Value) -> None:
            so_far = where(band > 0, blocks[name][index], 0) if self.variant.has_spectrum else 0
            blocks[name][index] = fma(entry, eigenvalue, so_far)
            if f"{name}_band" in blocks:  # The layout keeps each band's own overlaps too.
                blocks[f"{name}_band"][band][index] = entry

        for j in loop(self.p):
            for others in several_at_a_time(0, k + j + 1):
                with_others = multiply(rows[k + j], [rows[i] for i in others])
                for row, product in zip(others, with_others, strict=True):
                    products[row] = product
            for r in loop(k):
                add("M", (j, r), products[r])
            for l in loop(j):
                add("Q", (j, l), products[k + l])
                add("Q", (l, j), products[k + l])
            add("Q", (j, j), products[k + j])
