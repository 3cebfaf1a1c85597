"""The plan for taking the mean of some of a model's formulas over a fresh sample.

The formulas come from the model's `Graph`, which holds its parsed equations. One of those may be
dw, the matrix of each student's step along each of the step's fresh inputs. A *part* is any
sub-formula. A sample has each fresh input's fields, the label's noise ζ, and any draws that the
equations make. The *units* are the p students and then the k teachers.

The first few discrete draws are *summed* exactly, over all of their *outcomes*. So is ζ, over the
two values ±1, where that is exact. The fields and every other draw are *sampled*: each is a
coordinate of the `points`. An input or a unit whose fields no formula reads is left out. `sums` and
`rays` compile kernels from this plan.
"""

import collections
import functools
import itertools
import math
from collections.abc import Container, Sequence

import numpy as np

from sgdlimit.problem import activations
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.formulas import arrays, lowering, structural
from sgdlimit.problem.formulas.singularities import BERNOULLI, DISCRETE_DRAWS, JUMPING_OPERATIONS
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, symbols_in
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.state import Array

_MAX_OUTCOMES = 64  # Of all the discrete draws that are summed.
_MAX_CUBIC_DIMENSIONS = 512  # In more, exact points would outnumber the fewest Sobol' points.


def _degrees(
    graph: Graph, parts: Sequence[Formula], unknowns: Container[Formula]
) -> dict[Formula, float]:
    """Return each part's degree as a polynomial in the unknown symbols, which is infinite if it is
    none. Each part must come after its operands."""
    degrees: dict[Formula, float] = {}
    for part in parts:
        inner = (
            [degrees[x] for x in part.operands] if isinstance(part, Call) else [part in unknowns]
        )
        sigma = graph.activation_of(part)
        match part:
            case Call("*" | "@" | "chain"):  # "chain" is the chain rule's product, with 0·∞ = 0.
                degrees[part] = sum(inner)
            case Call("/") if not inner[1]:
                degrees[part] = inner[0]
            case Call("^", (_, power)) if (exponent := arrays.whole_number(power) or 0) > 0:
                degrees[part] = inner[0] * exponent
            case Call(name) if sigma and (coefficients := activations.coefficients(sigma)):
                order = len(coefficients) - 1 - name.count("'")  # A prime marks a derivative.
                degrees[part] = inner[0] * order if order > 0 else 0
            case Call() if not structural.is_linear(part) and any(inner):
                degrees[part] = math.inf
            case _:
                degrees[part] = max(inner)
    return degrees


def _entries_read(results: Sequence[Formula], parts: Sequence[Formula]) -> dict[Formula, Array]:
    """Return, for each part, a mask of the entries on which the results may depend. Each part must
    come after its operands."""
    is_read = {part: np.full(part.size, part in results) for part in parts}
    for part in reversed(parts):
        for operand in part.operands if isinstance(part, Call) else ():
            match part:
                case Call("take" | "index") if operand.size > 1:
                    places = structural.window_of(part).view(np.arange(operand.size)[:, None])
                    is_read[operand][places.ravel()[is_read[part]]] = True
                case Call(name) if name not in structural.OPERATIONS and operand.size == part.size:
                    is_read[operand] |= is_read[part]
                case _:
                    is_read[operand] |= is_read[part].any()
    return is_read


def _uniform_of(draw: Call) -> Symbol:
    """Return the uniform numbers that decide a discrete draw. A categorical one has one for each
    of its rows."""
    return symbols_in([draw.operands[-1]])[0]


def _choices(draw: Call) -> list[Array]:
    """Return the values that each of a discrete draw's independent choices can take, as rows. A
    choice is one entry of a Bernoulli draw, or one one-hot row of a categorical draw."""
    count = _uniform_of(draw).size
    return [
        np.array([[0.0], [1.0]]) if draw.name == BERNOULLI else np.eye(draw.size // count)
    ] * count


def _outcome_count(draw: Call) -> int:
    count = _uniform_of(draw).size
    return int((2 if draw.name == BERNOULLI else draw.size // count) ** count)


def _draws_to_sum(parts: Sequence[Formula]) -> list[Call]:
    """Return the first discrete draws, for as long as their outcomes are few. Two that share their
    uniform numbers are not independent, and are left to be sampled."""
    discrete = [part for part in parts if isinstance(part, Call) and part.name in DISCRETE_DRAWS]
    uses = collections.Counter(map(_uniform_of, discrete))
    summed, outcomes = [], 1
    for draw in discrete:
        if uses[_uniform_of(draw)] == 1 and outcomes * _outcome_count(draw) <= _MAX_OUTCOMES:
            summed.append(draw)
            outcomes *= _outcome_count(draw)
    return summed


class Integrand:
    """Formulas to average entry by entry, together with so many moments of dw.

    With `dw_moments` = 1, the mean of dwᵀλ is also taken, where λ has a row of fields for each
    fresh input. With 2, so is that of dwᵀdw.

    Attributes
    ----------
    inputs, units
        The fresh inputs and the indices of the units whose fields are sampled.
    discrete_draws, summed, outcomes
        The Bernoulli and categorical draws that are summed; those and ζ, if that is summed too; and
        a row of their entries for each outcome.
    draws
        The draws that are sampled, with ζ first.
    state_symbols
        The symbols that no sample changes, whose values come with each state.
    """

    def __init__(self, graph: Graph, formulas: tuple[Formula, ...], dw_moments: int) -> None:
        self.graph, self.formulas, self.dw_moments = graph, formulas, dw_moments
        self.results = [*formulas, graph.step.dw] if dw_moments else [*formulas]
        self.parts = parts = nodes(self.results)
        self.inputs = graph.inputs_in(self.results)
        self.discrete_draws = _draws_to_sum(parts)
        self.units = self._units_read()

        self.summed: list[Formula] = [*self.discrete_draws]
        # A summed draw needs no uniform numbers of its own, but its chances may read other draws.
        unneeded = set(map(_uniform_of, self.discrete_draws))
        self.draws = [draw for draw in graph.draws_in(parts) if draw not in unneeded]
        choices = [choice for draw in self.discrete_draws for choice in _choices(draw)]
        if graph.label_noise in parts:
            if self._is_cubic_in([graph.label_noise]):
                self.summed.append(graph.label_noise)
                choices.append(np.array([[-1.0], [1.0]]))
            else:
                self.draws.insert(0, graph.label_noise)
        self.outcomes = np.array([np.concatenate([[], *x]) for x in itertools.product(*choices)])

        symbols = (part for part in parts if isinstance(part, Symbol))
        self.state_symbols = [x for x in symbols if x.name not in graph.random_inputs]
        self._sample_parts = {part for part in parts if part.symbols & graph.random_inputs}
        self._outcome_parts = set(self.summed)  # Those that differ from one outcome to the next.
        for part in parts:
            if isinstance(part, Call) and not self._outcome_parts.isdisjoint(part.operands):
                self._outcome_parts.add(part)

    def _units_read(self) -> Array:
        """Return the units whose field is read for any input. If there is none, the first teacher
        stands in, so that a point always has a coordinate."""
        # An outcome's probability reads the chances of all of a summed draw's entries.
        graph, is_read = (
            self.graph,
            _entries_read([*self.results, *self.discrete_draws], self.parts),
        )
        units = np.zeros(graph.p + graph.k, bool)
        for fresh in self.inputs:
            for layer, fields in zip(np.split(units, [graph.p]), fresh.fields, strict=True):
                if fields in is_read:
                    layer |= is_read[fields].reshape(fresh.size, -1).any(axis=0)
        return np.flatnonzero(units) if units.any() else np.array([graph.p])

    def _is_cubic_in(self, normals: Container[Formula]) -> bool:
        """Return whether all that is averaged is a polynomial of degree 3 or less in these symbols.
        Any numbers that have a normal's first three moments, such as ±1, then give exact means. So
        a formula may be cubic, but dw, which may be squared, may only be linear."""
        degrees = _degrees(self.graph, self.parts, normals)
        limits = (self.formulas, 3), (self.results[len(self.formulas) :], 1)
        return all(degrees[formula] <= limit for group, limit in limits for formula in group)

    @functools.cached_property
    def is_cubic(self) -> bool:
        """True if the integrand is such a polynomial in all of a point's coordinates, as it is for
        a linear autoencoder. A few points then give its exact mean."""
        has_uniform = any(self.graph.draws.get(draw) == "uniform" for draw in self.draws)
        if has_uniform or self.dimensions > _MAX_CUBIC_DIMENSIONS:
            return False
        fields = (symbol for fresh in self.inputs for symbol in fresh.fields)
        return self._is_cubic_in({*fields, *self.draws})

    @functools.cached_property
    def teachers(self) -> Array:
        """The indices, among the k teachers, of those whose fields are sampled."""
        return np.asarray(self.units[self.units >= self.graph.p] - self.graph.p)

    @functools.cached_property
    def input_count(self) -> int:
        """The number of single inputs for which a point has normals, which is at least 1."""
        return max(sum(fresh.size for fresh in self.inputs), 1)

    @property
    def field_dimensions(self) -> int:
        return self.input_count * len(self.units)

    @functools.cached_property
    def dimensions(self) -> int:
        """The number of a point's coordinates: the fields and the draws that are sampled."""
        return self.field_dimensions + sum(draw.size for draw in self.draws)

    def _inputs_to(self, varying: set[Formula]) -> list[Formula]:
        """Return the operations outside `varying` that are results, or operands of one inside."""
        calls = (part for part in self.parts if isinstance(part, Call) and part in varying)
        operands = (
            operand
            for part in calls
            for operand in (part.operands[:-1] if part in self.discrete_draws else part.operands)
        )
        needed = dict.fromkeys([*self.results, *operands])
        return [part for part in needed if isinstance(part, Call) and part not in varying]

    @functools.cached_property
    def state_parts(self) -> list[Formula]:
        """The parts to compute once for each state, since no sample changes them. Constants are
        left to the compiler."""
        return [
            part for part in self._inputs_to(self._sample_parts) if not arrays.is_constant(part)
        ]

    @functools.cached_property
    def shared_parts(self) -> list[Formula]:
        """The parts to compute once for each point, since no outcome changes them."""
        return self._inputs_to(self._outcome_parts)

    @functools.cached_property
    def operations(self) -> int:
        """About how many arithmetic operations a point takes, with all of its outcomes."""
        p, n = self.graph.p, self.graph.p + self.graph.k
        rows = self.graph.step.input_count if self.dw_moments else 1  # Those of dw.
        once = lowering.cost_in_additions(self._sample_parts - self._outcome_parts)
        once += 3 * n * self.field_dimensions  # Roughly, for making the fields and for dwᵀλ.
        per_outcome = lowering.cost_in_additions(self._outcome_parts) + 4 * n * rows
        if self.dw_moments == 2:
            per_outcome += rows * p * p
        return once + len(self.outcomes) * per_outcome

    def _can_jump(self, part: Formula) -> bool:
        """Return whether this operation can jump. A draw that is summed does not count."""
        if not isinstance(part, Call) or part in self.discrete_draws:
            return False
        sigma = self.graph.activation_of(part)
        order = part.name.count("'")  # Of the derivative.
        if sigma is None:
            return part.name in JUMPING_OPERATIONS
        if order > 1 and isinstance(sigma, str):
            return any(map(self._can_jump, nodes([activations.derivative(sigma, order)])))
        pieces = smooth_pieces(sigma)
        return len(pieces.jumps) > 0 or (order > 0 and len(pieces.slope_jumps) > 0)

    @functools.cached_property
    def _jump_symbols(self) -> list[frozenset[str]]:
        """The symbols that decide where a jump is, for each jump that reads the sample."""
        return [part.symbols for part in self._sample_parts if self._can_jump(part)]

    @property
    def has_jumps(self) -> bool:
        return bool(self._jump_symbols)

    @functools.cached_property
    def constant_symbols(self) -> set[str]:
        """The names of the parameters and of the teachers' overlaps, which no run changes."""
        among_teachers = (x.name for x, read in self.graph.overlaps.items() if read.block == "P")
        return {*self.graph.parameters, *among_teachers}

    @property
    def has_moving_jump(self) -> bool:
        """True if points cross such a jump as the state or the time changes, so that the mean jumps
        a little too. `roughness.is_rough` also finds jumps that no single operation makes."""
        # Of all that is random, only the students' fields follow the state at a given point.
        student_fields = {fresh.student_fields.name for fresh in self.inputs}
        fixed = self.graph.random_inputs - student_fields | self.constant_symbols
        return any(symbols - fixed for symbols in self._jump_symbols)


@functools.lru_cache(maxsize=1024)
def integrand_for(graph: Graph, formulas: tuple[Formula, ...], dw_moments: int = 0) -> Integrand:
    """Return the `Integrand` of these arguments. Equal calls share it, and so its kernel."""
    return Integrand(graph, formulas, dw_moments)
