"""One step of SGD, and the kernel that takes steps and records them, for every exact engine.

A model's *graph* holds its equations, and reduces them to the formulas of a step. A sample has L
inputs, which are the rows of G. The rows of R are the students' weights w_j and the teachers', over
√d. For each sample the formulas give the matrices D and A, and a decay for each student. A
*variable* is anything else that is learnt, such as a bias, and has a formula dv. With the students'
velocities v_j, the momentum β, the schedule's factor s, and means over the batch, a step is

    v_j ← β v_j + mean(DᵀG + AR)_j/√d
    w_j ← (1 − mean(decay_j)/d) w_j + s v_j, and on the sphere it is then rescaled to the length √d
    each variable gains mean(dv)/d

A `Geometry` holds the weights and draws the inputs, and it is all that differs between engines.
This code is traced: running it writes a kernel, as `sgdlimit.kernels` describes.
"""

import math
from collections.abc import Set
from typing import Any

from sgdlimit.engines import combinations
from sgdlimit.engines.geometry import AlongStudents, AlongTeachers, Geometry, Merge, Variant
from sgdlimit.engines.rewriting import kernel_step
from sgdlimit.engines.stops import CHECK, RECORD, raise_peaks
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.kernels.linear_algebra import copy, scale
from sgdlimit.kernels.primitives import (
    Buffer,
    Operand,
    Repeated,
    Value,
    Variable,
    Vector,
    each_group,
    equal,
    fma,
    local,
    loop,
    when,
    where,
)
from sgdlimit.kernels.random import Generator, uniform
from sgdlimit.kernels.special import inverse_root
from sgdlimit.problem.formulas.algebra import ONE, call
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, symbols_in
from sgdlimit.problem.language.inputs import KernelInputs, draws_label_noise_first

# The factor on a sample's dv. D and A take the same one, since a geometry holds w/√d and v/√d.
_STEP_SIZE = Symbol("1/(batch·d)")
# A smaller update is taken as 0, which is lost in rounding unless the weights are nearly as small.
# It stops a noiseless run from decaying into subnormal numbers, which are a hundred times slower.
_MIN_UPDATE = 1e-80


def _flush_to_zero(update: Value) -> Value:
    return where(abs(update) < _MIN_UPDATE, 0, update)


def _as_update(coefficients: Formula) -> Formula:
    """Return the multiples of some vectors that one sample adds to the velocities' rows."""
    return call("*", call("flush", coefficients), _STEP_SIZE)  # "flush" is `_flush_to_zero`.


class _StepFormulas:
    """The formulas that a kernel computes for each sample.

    `matrices` has D, and then the factors of any step along the teachers, each with its number of
    columns. Those that are `summed` over the batch are applied after it. The geometry finds the
    `products`, and the rest of the formulas read the symbols that are `wanted`. The step is
    `merged` if it can be, as `combinations.py` describes.
    """

    def __init__(self, variant: Variant) -> None:
        graph = variant.graph
        self.merged = merged = combinations.merged_step(graph, variant.has_spectrum)
        step = merged.step if merged else kernel_step(graph)
        self.matrices = [(_as_update(step.dw), graph.p)]
        if factors := combinations.factors(step, graph.p, graph.k):
            amounts = _as_update(factors.amounts)
            self.matrices += [(amounts, graph.p), (factors.combinations, graph.k)]
        self.summed = {f"d{name}": change for name, change in step.changes.items()}
        if step.decay:
            self.summed["the decay"] = step.decay
        if along_students := step.along_self or step.along_students:
            self.summed["the students"] = _as_update(along_students)
        self.all = [*self.summed.values(), *(formula for formula, _ in self.matrices)]
        self.products = combinations.products(self.all, graph, variant.batch, variant.has_spectrum)
        roots = [*self.all, *(product.combinations for product in self.products)]
        self.wanted = {x.name for x in symbols_in(roots, {x.node for x in self.products})}
        if merged:
            self.wanted |= merged.input_factor.symbols | merged.combination.symbols

    def arrays_of_only(self, names: Set[str]) -> list[Formula]:
        """Return the largest parts of the formulas that are arrays, and read only these symbols."""
        calls = (node for node in nodes(self.all) if isinstance(node, Call))
        parts = [*self.all, *(x for node in calls if node.symbols - names for x in node.operands)]
        return [x for x in dict.fromkeys(parts) if x.size > 1 and x.symbols <= names]


class Learner:
    """A group of runs that step together: their geometry, and working copies of their variables.
    `parameters` lie end to end in the graph's order, and `stored_variables` in the layout's."""

    def __init__(
        self, geometry: Geometry, momentum: Value, parameters: Buffer, stored_variables: Buffer
    ) -> None:
        variant = geometry.variant
        self._geometry = geometry
        self._graph = variant.graph
        self._formulas = _StepFormulas(variant)
        self._momentum: Operand = momentum if variant.has_momentum else 0.0
        self._step_size = 1 / (variant.batch * geometry.d)

        constants: dict[str, Vector] = {_STEP_SIZE.name: Repeated(self._step_size)}
        for symbol, read in self._graph.overlaps.items():
            if read.block == "P" and symbol.name in self._formulas.wanted:
                constants[symbol.name] = geometry.overlaps(read)
        for name, size in self._graph.parameters.items():
            constants[name] = parameter = local(name, size, is_wide=False)
            copy(parameters, parameter, size)
            parameters = parameters[size:]

        self._variables, self._stored = {}, {}
        for name, shape in variant.layout.variables:
            size = math.prod(shape)
            self._variables[name] = geometry.new_array(name, size)
            self._stored[name] = stored_variables
            stored_variables = stored_variables[size:]
            copy(self._stored[name], self._variables[name], size)

        inputs = KernelInputs(self._graph, not geometry.lanes_are_runs, {"flush": _flush_to_zero})
        inputs = inputs.with_values(constants).with_dimension(Repeated(1 / geometry.d))
        inputs = inputs.with_variables(self._variables)
        # An array that no step changes, such as a mask, is computed once.
        fixed = self._formulas.arrays_of_only(inputs.values.keys() - self._graph.exact_step.changes)
        self._inputs = inputs.with_computed(dict(zip(fixed, inputs.evaluate(fixed), strict=True)))

    def _zeros(self, name: str, size: int) -> Buffer:
        array = self._geometry.new_array(name, size)
        copy(Repeated(0.0), array, size)
        return array

    def _as_matrix(self, vector: Vector, size: int, columns: int) -> Buffer:
        """Return a formula's value, which has `size` entries, as a matrix."""
        if isinstance(vector, Repeated):
            array = self._geometry.new_array("repeated", size)
            copy(vector, array, size)
            vector = array
        return vector.reshape(size // columns, columns)

    def _draw(self, law: str, size: int) -> Vector:
        """Return `size` new draws of this law for each run. Where a group is one run, each call of
        the generator gives an entry in every lane."""
        generator, lanes_are_runs = self._geometry.generator, self._geometry.lanes_are_runs
        count = size if lanes_are_runs else math.ceil(size / WIDTH)
        # Normals are drawn in pairs, so there is room for one more.
        entries = self._geometry.new_array("drawn", (count + 1) * (1 if lanes_are_runs else WIDTH))
        wide = entries if lanes_are_runs else entries.reshape(count + 1, WIDTH).in_lanes()
        if law == "normal":
            generator.fill_with_normals(wide, count)
        else:
            for i in loop(count):
                wide[i] = uniform(generator.bits())
        return entries.reshape(size)

    def _step_inputs(self, clock: Buffer) -> KernelInputs:
        """Return the graph's inputs that are the same for all of a step's samples."""
        wanted = self._formulas.wanted - self._inputs.values.keys()
        graph, geometry = self._graph, self._geometry
        times = {name: Repeated(clock[i]) for i, name in enumerate(graph.time_inputs)}
        return self._inputs.with_clock(times).with_weights(
            geometry.overlaps, geometry.squared_lengths, wanted
        )

    def _with_new_sample(self, inputs: KernelInputs) -> KernelInputs:
        """Draw a sample, and return the graph's inputs with its draws and its fields added.

        A *field* is a unit's weights times an input, over √d. The label's noise ζ is usually drawn
        along with the inputs. The order of the draws is part of what a seed's run is.
        """
        graph, geometry, step = self._graph, self._geometry, self._graph.exact_step
        inputs = inputs.with_draws(graph.draws_in(step.formulas), self._draw)
        if draws_noise_first := draws_label_noise_first(graph):
            inputs = inputs.with_draws([graph.label_noise], self._draw)
        merge = None
        if merged := self._formulas.merged:
            c, s = inputs.evaluate([merged.input_factor, merged.combination])
            inputs = inputs.with_computed({merged.input_factor: c, merged.combination: s})
            input_factor = 1 if merged.input_factor == ONE else c[0]
            merge = Merge(input_factor, self._as_matrix(s, graph.k, graph.k)[0])
        sample = geometry.draw_inputs(merge)
        if not draws_noise_first:
            inputs = inputs.with_values({graph.label_noise.name: Repeated(sample.label_noise)})
        if sample.input_products is not None:
            size = step.input_count**2
            products = self._as_matrix(sample.input_products, size, size).flat()
            scale(products, 1 / geometry.d, size)
            inputs = inputs.with_input_products(step.inputs, products)
        return inputs.with_fields(step.inputs, sample.student_fields, sample.teacher_fields)

    def _with_products(self, inputs: KernelInputs) -> KernelInputs:
        """Return the inputs with the values of the formulas' `products`, and of their factors."""
        p = self._graph.p
        for node, factor, block in self._formulas.products:
            (entries,) = inputs.evaluate([factor])
            rows = self._as_matrix(entries, factor.size, p if block == "Q" else self._graph.k)
            products = self._zeros("products", node.size)
            for i in loop(rows.length):
                self._geometry.add_overlaps(products.reshape(rows.length, p)[i], block, rows[i])
            inputs = inputs.with_computed({factor: entries, node: products})
        return inputs

    def _add_batch(self, inputs: KernelInputs) -> dict[str, Buffer]:
        """Add each sample's step along its inputs and the teachers to the velocities, and return
        the batch's sums of the step's other formulas."""
        geometry, formulas = self._geometry, self._formulas
        sums = {name: self._zeros("sum", line.size) for name, line in formulas.summed.items()}
        for sample in loop(geometry.variant.batch):
            sample_inputs = self._with_products(self._with_new_sample(inputs))
            values = dict(zip(formulas.all, sample_inputs.evaluate(formulas.all), strict=True))
            D, *factors = (self._as_matrix(values[x], x.size, n) for x, n in formulas.matrices)
            geometry.add_inputs(D, AlongTeachers(*factors) if factors else None, sample)
            for name, total in sums.items():
                for i in loop(total.length):
                    total[i] += values[formulas.summed[name]][i]
        return sums

    def take_step(self, clock: Buffer) -> None:
        """Take one step. `clock` has the step's value of each of the graph's `time_inputs`."""
        graph, geometry = self._graph, self._geometry
        geometry.begin_step(self._momentum)
        inputs = self._step_inputs(clock)
        sums = self._add_batch(inputs)
        self._move(sums.get("the decay"), sums.get("the students"), inputs.values["schedule"][0])
        if geometry.variant.is_spherical:
            factors = geometry.squared_lengths()
            for j in loop(graph.p):
                factors[j] = inverse_root(factors[j])
            geometry.scale_weights(factors)
        for name in graph.exact_step.changes:
            variable = self._variables[name]
            for i in loop(variable.length):
                variable[i] = fma(sums[f"d{name}"][i], self._step_size, variable[i])
        geometry.end_step()  # The engine `blocks` counts its steps here, and may end its block.

    def _move(self, decays: Buffer | None, A: Buffer | None, schedule: Operand) -> None:
        """Move the weights, given the sum of the batch's decays and the students' part of A, which
        has the step's size in it. Both may be overwritten."""
        p, geometry = self._graph.p, self._geometry
        retained: Vector | None = None
        if decays is not None:
            for j in loop(decays.length):
                decays[j] = 1 - decays[j] * self._step_size
            retained = Repeated(decays[0]) if decays.length == 1 else decays
        if A is None:
            geometry.move(retained, None, schedule)
        elif self._graph.exact_step.along_students:
            geometry.move(retained, AlongStudents(A.reshape(p, p)), schedule)
        elif geometry.variant.has_momentum:
            geometry.move(retained, AlongStudents(A), schedule)
        else:  # A student's step along itself only scales it, as a decay does.
            for j in loop(p):
                A[j] = fma(A[j], schedule, 1.0 if retained is None else retained[j])
            geometry.move(A, None, schedule)

    def record(self, out: Buffer) -> None:
        """Write the overlaps and the variables into a flat state."""
        self._geometry.record(out)
        for name, variable in self._variables.items():
            copy(variable, out[self._geometry.variant.layout.offsets[name] :], variable.length)

    def save(self) -> None:
        """Write every working copy back to the kernel's arguments, for its next call."""
        self._geometry.save()
        self._geometry.generator.save()
        for name, variable in self._variables.items():
            copy(variable, self._stored[name], variable.length)


def advance(
    variant: Variant,
    d: Value,
    momentum: Value,
    parameters: Buffer,
    gaps: Buffer,
    actions: Buffer,
    references: Buffer,
    kind: Buffer,
    Q_between: Buffer,
    Q_own: Buffer,
    M_places: Buffer,
    time_inputs: Buffer,
    out: Buffer,
    peaks: Buffer,
    generators: Buffer,
    variables: Buffer,
    *arrays: Any,
) -> None:
    """Take every group of runs through the stops: each gap's steps, and then that stop's action.

    A record writes the state to `out`. A check raises the `peaks` to the distance from the ODE,
    whose distinct entries are in `references`. Their places are `Q_between[kind[j], kind[l]]`,
    `Q_own[kind[j]]` and `M_places[j, r]`. `time_inputs` has what each step reads of the time, such
    as s. `generators`, `variables` and the geometry's `arrays` hold the runs between calls.
    """
    lanes_are_runs = variant.geometry.lanes_are_runs
    time_inputs = time_inputs.reshape(time_inputs.length, len(variant.graph.time_inputs))
    if lanes_are_runs:
        out, peaks, variables = out.in_lanes(), peaks.in_lanes(), variables.in_lanes()
    for group in each_group(generators.length):
        generator = Generator(generators.in_lanes()[group])
        geometry = variant.geometry(variant, generator, d, group, *arrays)
        learner = Learner(geometry, momentum, parameters, variables[group])
        steps, checks, records = (Variable(name, 0) for name in ("steps", "checks", "records"))
        for stop in loop(gaps.length):
            for _ in loop(gaps[stop]):
                learner.take_step(time_inputs[steps.value])
                steps.value += 1
            with when(equal(actions[stop], RECORD)):
                learner.record(out[group, records.value].reshape(variant.layout.size))
                records.value += 1
            if variant.is_checked:
                with when(equal(actions[stop], CHECK)):
                    places = kind, Q_between, Q_own, M_places.reshape(geometry.p, geometry.k)
                    entries, ode = geometry.each_overlap(), references[checks.value]
                    raise_peaks(peaks[group, records.value], entries, ode, places)
                    checks.value += 1
        learner.save()
