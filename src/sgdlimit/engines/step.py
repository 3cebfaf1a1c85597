"""One step of SGD, and the loop that takes steps and records them, for every exact engine.

The model's graph gives each sample's dw, decay and dv. With the means of those over a batch, the
momentum β and the schedule's factor s, a step is

    v_j ← β v_j + mean(dw_j x)/√d
    w_j ← (1 − mean(decay_j)/d) w_j + s v_j, and on the sphere it is then rescaled to the length √d
    each variable gains mean(dv)/d
"""

import math
from typing import Any, TypeAlias

from sgdlimit.engines.geometry import Geometry, Mixture, Variant
from sgdlimit.engines.stops import CHECK, RECORD, raise_peaks
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.kernels.linear_algebra import copy
from sgdlimit.kernels.primitives import (
    Buffer,
    Operand,
    Value,
    Variable,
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
from sgdlimit.problem.formulas.algebra import call
from sgdlimit.problem.formulas.lowering import Repeated, Vector, compute
from sgdlimit.problem.formulas.tree import Formula, Symbol

_RATE = Symbol("1/(batch·d)")
_Known: TypeAlias = dict[Formula, Vector]
# A floor far below rounding. It stops a noiseless run from decaying into subnormal numbers, which
# are a hundred times slower.
_LEAST_UPDATE = 1e-80


def _flushed(dw: Value) -> Value:
    return where(abs(dw) < _LEAST_UPDATE, 0, dw)


class _Learner:
    """A group of runs: their geometry and their variables. `parameters` follow one another in the
    graph's order, and `stored_variables` in the layout's."""

    def __init__(
        self, geometry: Geometry, momentum: Value, parameters: Buffer, stored_variables: Buffer
    ) -> None:
        variant = geometry.variant
        self._geometry, self._graph, self._batch = geometry, variant.graph, variant.batch
        self._momentum: Operand = momentum if variant.has_momentum else 0.0
        self._rate = 1 / (variant.batch * geometry.d)

        self._known: _Known = {_RATE: Repeated(self._rate)}
        for name, size in self._graph.parameters.items():
            self._known[Symbol(name, size)] = parameter = local(name, size, is_wide=False)
            copy(parameters, parameter, size)
            parameters = parameters[size:]

        self._variables, self._stored = {}, {}
        for name, shape in variant.layout.variables:
            size = math.prod(shape)
            self._known[Symbol(name, size)] = self._variables[name] = self._new_vector(name, size)
            self._stored[name], stored_variables = stored_variables, stored_variables[size:]
            copy(self._stored[name], self._variables[name], size)
        for name, first in self._graph.first_values.items():
            if name not in self._variables:  # Nothing changes it, so the runs do not hold it.
                (self._known[Symbol(name, first.size)],) = self._compute([first], {})

    def _new_vector(self, name: str, size: int) -> Buffer:
        return local(name, size, is_wide=self._geometry.lanes_are_runs)

    def _compute(self, formulas: list[Formula], known: _Known) -> list[Vector]:
        functions = {**self._graph.kernel_functions, "flushed": _flushed}
        return compute(formulas, self._known | known, functions, not self._geometry.lanes_are_runs)

    def _draw(self, law: str, size: int) -> Buffer:
        """Where the lanes are not runs, each draw gives a group of entries."""
        generator, lanes_are_runs = self._geometry.generator, self._geometry.lanes_are_runs
        count = size if lanes_are_runs else math.ceil(size / WIDTH)
        entries = self._new_vector("drawn", (count + 1) * (1 if lanes_are_runs else WIDTH))
        wide = entries if lanes_are_runs else entries.reshape(count + 1, WIDTH).in_lanes()
        if law == "normal":
            generator.fill_with_normals(wide, count)
        else:
            for i in loop(count):
                wide[i] = uniform(generator.bits())
        return entries.reshape(size)

    def _new_sample(self, known: _Known) -> _Known:
        """What is known once its draws and its input have been made."""
        graph, geometry = self._graph, self._geometry
        known = known | {x: self._draw(graph.draws[x], x.size) for x in graph.draws_in(graph.step)}
        of_input = [graph.scale, graph.shift] if graph.shift else [graph.scale]
        if any(graph.label_noise.name in each.symbols for each in of_input):
            known[graph.label_noise] = self._draw("normal", 1)
        scale, *shift = self._compute(of_input, known)
        sample = geometry.draw_input(Mixture(shift[0] if shift else None, scale[0]))
        if sample.squared_length is not None:
            known[graph.input_length] = Repeated(sample.squared_length * (1 / geometry.d))
        known.setdefault(graph.label_noise, Repeated(sample.label_noise))
        known[graph.student_fields] = sample.student_fields
        known[graph.teacher_fields] = sample.teacher_fields
        return known

    def _before_the_step(self, times: Buffer) -> _Known:
        """What its lines read of the time and of the weights."""
        graph, geometry = self._graph, self._geometry
        known: _Known = {Symbol("schedule"): Repeated(1.0)}
        known |= {Symbol(name): Repeated(times[i]) for i, name in enumerate(graph.time_inputs)}
        for symbol, entry in graph.overlaps.items():
            if symbol.name in graph.step_reads:
                known[symbol] = Repeated(geometry.overlap(*entry))
        if "norm2" in graph.step_reads:
            known[Symbol("norm2", graph.p)] = geometry.squared_lengths()
        return known

    def take_step(self, times: Buffer) -> None:
        """`times` has the step's value of each of the graph's `of_time`."""
        geometry, graph, known = self._geometry, self._graph, self._before_the_step(times)
        coefficients = call("*", call("flushed", graph.dw), _RATE)
        # The lines that are summed over the batch, and applied after it.
        summed = graph.changes | ({"decay": graph.line("decay")} if "decay" in graph else {})
        sums = {name: self._new_vector(f"sum_{name}", line.size) for name, line in summed.items()}

        geometry.scale_velocities(self._momentum)
        for name, total in sums.items():
            for i in loop(summed[name].size):
                total[i] = 0
        for sample in loop(self._batch):
            of_input, *terms = self._compute(
                [coefficients, *summed.values()], self._new_sample(known)
            )
            geometry.add_input(of_input, sample)
            for total, term in zip(sums.values(), terms, strict=True):
                for i in loop(total.length):
                    total[i] += term[i]

        retained = self._retained(sums["decay"]) if "decay" in sums else None
        geometry.move(retained, known[Symbol("schedule")][0])
        if geometry.variant.is_spherical:
            factors = geometry.squared_lengths()
            for j in loop(graph.p):
                factors[j] = inverse_root(factors[j])
            geometry.scale_weights(factors)
        for name in graph.changes:
            variable = self._variables[name]
            for i in loop(variable.length):
                variable[i] = fma(sums[name][i], self._rate, variable[i])
        geometry.end_step()

    def _retained(self, decays: Buffer) -> Vector:
        """The share of each student that is left, from the sum of the batch's decays."""
        for j in loop(decays.length):
            decays[j] = 1 - decays[j] * self._rate
        return Repeated(decays[0]) if decays.length == 1 else decays

    def record(self, out: Buffer) -> None:
        self._geometry.record(out)
        for name, variable in self._variables.items():
            copy(variable, out[self._geometry.variant.layout.offsets[name] :], variable.length)

    def save(self) -> None:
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
    step_times: Buffer,
    out: Buffer,
    peaks: Buffer,
    generators: Buffer,
    variables: Buffer,
    *arrays: Any,
) -> None:
    """Take each gap's steps in turn, and then its action. `checking.Stops` describes those."""
    lanes_are_runs = variant.geometry.lanes_are_runs
    step_times = step_times.reshape(step_times.length, len(variant.graph.time_inputs))
    if lanes_are_runs:
        out, peaks, variables = out.in_lanes(), peaks.in_lanes(), variables.in_lanes()
    for group in each_group(generators.length):
        generator = Generator(generators.in_lanes()[group])
        geometry = variant.geometry(variant, generator, d, group, *arrays)
        learner = _Learner(geometry, momentum, parameters, variables[group])
        steps, checks, records = (Variable(name, 0) for name in ("steps", "checks", "records"))
        for stop in loop(gaps.length):
            for _ in loop(gaps[stop]):
                learner.take_step(step_times[steps.value])
                steps.value += 1
            with when(equal(actions[stop], RECORD)):
                learner.record(out[group, records.value].reshape(variant.layout.size))
                records.value += 1
            if variant.is_checked:
                with when(equal(actions[stop], CHECK)):
                    state = local("checked", geometry.p * (geometry.p + geometry.k), lanes_are_runs)
                    geometry.record(state)
                    places = kind, Q_between, Q_own, M_places.reshape(geometry.p, geometry.k)
                    raise_peaks(
                        peaks[group, records.value], state, references[checks.value], places
                    )
                    checks.value += 1
        learner.save()
