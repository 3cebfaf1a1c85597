"""How long work takes."""

import numpy as np

from sgdlimit.costs import memory
from sgdlimit.problem import algorithm, numbers, starts
from sgdlimit.problem.model import Model
from sgdlimit.runs.case import Case
from sgdlimit.theory import effort
from sgdlimit.theory.odes import term_weights

_SECONDS_PER_EFFORT = 1.0
_SECONDS_A_SEED = 2e-6  # To start it.
# Writing, reading and summing up: for each case in a store, and for each byte.
_SECONDS_A_STORED_CASE = 0.2
_SECONDS_A_STORED_BYTE = 1.5e-8
_LONGEST_IMPLICIT_TIME = 1e11  # Past it, rounding keeps the steps short.
_MOST_DENSE_ENTRIES = 2500  # With more, the solver has no implicit steps but for decay.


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
        nanoseconds += 8e5 * units
    elif not effort.has_closed_risk(model):  # It is a series.
        nanoseconds += 1500 * units
    return 1e-9 * nanoseconds + case.backend.record_seconds(model, case.d)


def distinct_students(model: Model, start: starts.AnyStart) -> int:
    """How many students the ODE follows. From the fixed start, the rest follow by symmetry."""
    fixed = isinstance(start, starts.Start) and start.name == "fixed"
    if fixed and algorithm.of(model).is_plain:
        return min(model.p, 4 * model.k)
    return model.p


def _unscaled_rate(model: Model) -> float:
    rate = algorithm.decay_rate(model)
    for rule in algorithm.of(model).rules:
        if rule.second_layer_drift:
            rate += float(rule.second_layer_drift(np.ones(()), numbers.for_theory(model)))
    return rate


def _of_drift(model: Model, p: int, ode: str) -> float:
    """One ψ, for `p` of the model's students."""
    n, pairs = p + model.k, p * (p + 1) / 2
    if not algorithm.of(model).is_plain:
        return 5e-4 * n
    closed = effort.has_closed_risk(model)
    learning = (1e-4 if closed else 1e-3) + n * n * (5e-8 + 1e-10 * n)
    if not term_weights(model, ode).variance:
        return learning
    if not effort.is_sampled(model):
        return _SECONDS_PER_EFFORT * effort.of_drift(model, p)
    if closed:
        return learning + 2e-4 + pairs * n * n * (1.5e-7 + 3e-9 * n)
    on_a_lattice = 3e-5 * pairs * n
    return learning + 2e-3 + (on_a_lattice if on_a_lattice < 0.1 else 5e-4 * n)


def of_solution(model: Model, distinct: int, records: int, horizon: float, ode: str) -> float:
    """One ODE, in which `distinct` students stand for all."""
    entries = distinct * (distinct + 1) // 2 + distinct * model.k
    drift = _of_drift(model, distinct, ode)
    accurate = (180 + 150 * min(horizon, 1e4) ** 0.4) * drift
    # Explicit steps must also be short enough to be stable, unless implicit ones take over.
    stable = horizon * (min(1, 1 / model.gamma_eff) + 4 * _unscaled_rate(model) / model.dt(1))
    implicit = (
        2000 + 40 * entries + max(horizon - _LONGEST_IMPLICIT_TIME, 0)
    ) * drift + 5e-9 * entries**3
    if entries > _MOST_DENSE_ENTRIES:
        implicit = 2e4 * drift if algorithm.decay_rate(model) > model.dt(1) else np.inf
    return float(accurate + min(stable * drift, implicit) + 2e-8 * records * model.p**2)


def of_odes(case: Case) -> float:
    """All the ODEs and predictions of one start."""
    model, records = case.model, len(case.steps)
    horizon = case.steps[-1] * case.dt
    distinct = distinct_students(model, case.start)
    total = sum((of_solution(model, distinct, records, horizon, ode) for ode in case.odes), 0.0)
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
