"""The means of a step from the closed forms of `closed_step.py`, at one state or at many.

A `ClosedStep` gives each of its *parts* as a flat array. Here they get the shapes and the units
that `step_protocol.py` defines.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from sgdlimit.problem.keys import update_unit
from sgdlimit.problem.language import equations, inputs
from sgdlimit.problem.language.graph import MEAN_EIGENVALUE
from sgdlimit.problem.model import Model, mean_eigenvalue
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means.averages.protocol import GAP_MARGIN, Accuracy, Bounded
from sgdlimit.theory.means.closed_step import ClosedStep, Part, variance_entry
from sgdlimit.theory.means.step_protocol import StepMeans
from sgdlimit.theory.symmetry import Reduction


def _as_step_means(
    model: Model, pairs: Array, omegas: Array, means: Mapping[Part, Bounded]
) -> StepMeans:
    """Return the means of a step's parts as `StepMeans` whose last axis is the state. Each of the
    `means` and its error is over (entry, state), as a `ClosedStep` gives them."""
    step, unit, count = equations.graph_of(model).step, update_unit(model), omegas.shape[-1]
    H, H_error = (np.reshape(x, (model.p, -1, count)) / unit for x in means["learning"])
    learning = Bounded(H, np.einsum("jcs,cbs->jbs", H_error, np.abs(omegas)).max(axis=(0, 1)))
    variance = Bounded(np.zeros((len(pairs), count)), np.zeros(count))
    if "variance" in means:
        V, V_error = (np.asarray(x) / unit**2 for x in means["variance"])
        variance = Bounded(V[variance_entry(*pairs.T)], V_error.max(axis=0))
    changes = {
        name: Bounded(means[change].value, np.max(means[change].error, axis=0))
        for name, change in step.changes.items()
    }
    decay = means[step.decay].value if step.decay else None
    along_rows = {name: means[part].value / unit for name, part in step.along_rows.items()}
    return StepMeans(learning, variance, decay, changes, along_rows)


def _without_state_axis(means: StepMeans) -> StepMeans:
    """Return means at a single state without their last axis, which has the length 1."""

    def only(mean: Bounded) -> Bounded:
        return Bounded(mean.value[..., 0], np.asarray(mean.error).item())

    return StepMeans(
        only(means.learning),
        only(means.variance),
        None if means.decay is None else means.decay[:, 0],
        {name: only(change) for name, change in means.changes.items()},
        {name: part[:, 0] for name, part in means.along_rows.items()},
    )


def fixed_inputs(model: Model) -> Arrays:
    """Return the model's constants, as closed forms read them. They include each variable's first
    value, which a caller replaces if its state has that variable."""
    return inputs.constants(model) | {MEAN_EIGENVALUE.name: np.full((1, 1), mean_eigenvalue(model))}


class ClosedAverager:
    """The means of a step whose parts all have closed forms.

    `pairs` has a row (j, l) for each entry of the variance term that is wanted. The states and the
    results have only the students that the `reduction` keeps to stand for others like them.
    """

    def __init__(self, model: Model, step: ClosedStep, reduction: Reduction, pairs: Array) -> None:
        self._model, self._step, self._reduction = model, step, reduction
        self._pairs = np.sort(reduction.students[pairs], axis=1)[:, ::-1]
        self._keeps_all = np.array_equal(reduction.students, np.arange(model.p))
        self._fixed_inputs = fixed_inputs(model)
        # A sign's mean loses up to half of its digits where the overlaps are singular.
        self.accuracy: Accuracy = "bounded" if step.has_signs else "exact"
        self.perturbations = (1,) if step.has_signs else ()

    def error_from(self, gaps: Sequence[float]) -> float:
        return (1 if self.accuracy == "exact" else GAP_MARGIN) * max(gaps, default=0.0)

    def at_states(self, omegas: Array, known: Arrays) -> StepMeans:
        """Return the means at many states, with the state as the last axis of every array and of
        every error. `omegas` is over (unit, unit, state), and `known` is over (entry, state)."""
        if self._keeps_all:
            return self._for_all_students(omegas, known)
        reduction, variables = self._reduction, equations.graph_of(self._model).first_values
        places = reduction.representatives(np.arange(self._model.p))
        known = {name: x[places] if name in variables else x for name, x in known.items()}
        means = self._for_all_students(reduction.whole_omegas(omegas), known)

        def kept(values: Array) -> Array:
            return values[reduction.students] if len(values) > 1 else values

        H = reduction.stand_ins().T @ kept(means.learning.value)
        return StepMeans(
            Bounded(H, means.learning.error),
            means.variance,
            None if means.decay is None else kept(means.decay),
            {name: Bounded(kept(x.value), x.error) for name, x in means.changes.items()},
            {name: kept(part) for name, part in means.along_rows.items()},
        )

    def _for_all_students(self, omegas: Array, known: Arrays) -> StepMeans:
        means = self._step(omegas, self._fixed_inputs | known)
        return _as_step_means(self._model, self._pairs, omegas, means)

    def __call__(self, omega: Array, known: Arrays) -> StepMeans:
        return _without_state_axis(self.at_states(omega[..., None], known))
