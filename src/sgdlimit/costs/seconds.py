"""How long work takes."""

import numpy as np

from sgdlimit.costs import memory
from sgdlimit.problem import algorithm, numbers, starts
from sgdlimit.problem.model import Model
from sgdlimit.runs.case import Case
from sgdlimit.theory import effort

_SECONDS_PER_EFFORT = 1.0
_SECONDS_A_SEED = 2e-6  # To start it.
# Writing, reading and summing up: for each case in a store, and for each byte.
_SECONDS_A_STORED_CASE = 0.2
_SECONDS_A_STORED_BYTE = 1.5e-8


def of_step(case: Case) -> float:
    """One step of one seed."""
    return case.backend.step_seconds(case.model, case.d)


def of_record(case: Case) -> float:
    """One record of one seed: its overlaps, its risk and its distances."""
    model = case.model
    units = model.p + model.k
    nanoseconds = 250.0 + model.p * units * (14 + 4 * len(case.odes))
    of = algorithm.of(model)
    if not of.target.is_network:  # The risk is sampled.
        nanoseconds += 4e5 * units
    elif effort.has_sampled_averages(model) and of.teacher != "relu":  # It is a series.
        nanoseconds += 3e4 * units
    return 1e-9 * nanoseconds + case.backend.record_seconds(model, case.d)


def distinct_students(model: Model, start: starts.AnyStart) -> int:
    """How many students the ODE follows. From the fixed start, the rest follow by symmetry."""
    fixed = isinstance(start, starts.Start) and start.name == "fixed"
    if fixed and not effort.is_sampled(model):
        return min(model.p, 4 * model.k)
    return model.p


def _unscaled_rate(model: Model) -> float:
    rate = algorithm.decay_rate(model)
    for rule in algorithm.of(model).rules:
        if rule.second_layer_drift:
            rate += float(rule.second_layer_drift(np.ones(()), numbers.for_theory(model)))
    return rate


def of_solution(model: Model, distinct: int, records: int, horizon: float) -> float:
    """One ODE, in which `distinct` students stand for all."""
    drifts = 180 + 150 * min(horizon, 1e4) ** 0.4 + horizon * min(1, 1 / model.gamma_eff)
    # Rates that do not scale with γ bound the steps that the solver can take.
    drifts += 4 * horizon * _unscaled_rate(model) / model.dt(1)
    drift = _SECONDS_PER_EFFORT * effort.of_drift(model, distinct)
    return float(drifts * drift + 2e-8 * records * model.p**2)


def of_odes(case: Case) -> float:
    """All the ODEs and predictions of one start."""
    model, records = case.model, len(case.steps)
    horizon = case.steps[-1] * case.dt
    distinct = distinct_students(model, case.start)
    total = len(case.odes) * of_solution(model, distinct, records, horizon)
    if case.predictions:
        predicting = _SECONDS_PER_EFFORT * effort.of_prediction(model, records, horizon)
        total += len(case.predictions) * predicting
    return total


def of_shared_odes(case: Case) -> float:
    return of_odes(case) if case.shares_odes else 0


def of_seed(case: Case) -> float:
    total = case.steps[-1] * of_step(case) + len(case.steps) * of_record(case) + _SECONDS_A_SEED
    if case.has_random_start:
        total += of_odes(case)
    return total


def of_runs(case: Case, seeds: int) -> float:
    """This many seeds, with the steps of any lanes that they leave idle."""
    idle = case.backend.busy_runs(seeds) - seeds
    return seeds * of_seed(case) + idle * case.steps[-1] * of_step(case)


def of_storing(case: Case) -> float:
    return _SECONDS_A_STORED_CASE + _SECONDS_A_STORED_BYTE * memory.on_disk(case)


def of_case(case: Case) -> float:
    return of_runs(case, case.seeds) + of_shared_odes(case) + of_storing(case)
