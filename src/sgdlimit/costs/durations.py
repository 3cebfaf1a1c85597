"""How many seconds a case's work takes."""

import numpy as np

from sgdlimit.costs import memory
from sgdlimit.engines.protocol import USUAL_DIFFUSION_STEP
from sgdlimit.problem import starts
from sgdlimit.problem.keys import readout_divisor
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.schedules import stage_count
from sgdlimit.runs import supremum
from sgdlimit.runs.case import Case
from sgdlimit.theory import sizes, timing
from sgdlimit.theory.means import recognition
from sgdlimit.theory.odes import CONTROLS

_SECONDS_A_SEED = 2e-6  # To start it.
# Writing, reading and summing up: for each case in a store, and for each byte.
_SECONDS_A_STORED_CASE = {"cases": 0.06, "grid": 0.008}  # By the layout.
_SECONDS_A_STORED_BYTE = 1.5e-8
_LONGEST_IMPLICIT_TIME = 1e11  # Past it, rounding keeps the steps short.
_MOST_DENSE_ENTRIES = 2500  # With more, the solver has no implicit steps but for decay.


def step_seconds(case: Case) -> float:
    """One step of one seed, and looking at it if a passage is watched for."""
    model = case.model
    seconds = case.backend.step_seconds(model, case.d)
    if case.passage:
        test = case.backend.record_seconds(model, case.d) + 1e-8 * model.p * (model.p + model.k)
        if case.passage.watches_measure(model):
            test += timing.measures_seconds(model)
        seconds += test if case.backend.is_exact else test * case.dt / USUAL_DIFFUSION_STEP
    return seconds


def record_seconds(case: Case) -> float:
    """One record of one seed: its overlaps, its measures and its distances."""
    model = case.model
    of_distances = 1e-9 * (250 + 4 * len(case.odes) * model.p * (model.p + model.k))
    return (
        of_distances + timing.measures_seconds(model) + case.backend.record_seconds(model, case.d)
    )


def _check_seconds(case: Case) -> float:
    model = case.model
    per_entry = 5e-9 if case.has_random_start else 2e-10
    return case.backend.record_seconds(model, case.d) + per_entry * model.p * (model.p + model.k)


def distinct_students(model: Model, start: starts.AnyStart) -> int:
    """How many students the ODE follows. From the fixed start, the rest follow by symmetry."""
    fixed = isinstance(start, starts.Start) and start.name == "fixed"
    sizes = bands(model).sizes
    alike_in_bands = sizes is None or sizes.min() >= model.p + model.k
    if fixed and alike_in_bands and recognition.is_reducible(model):
        return min(model.p, 4 * model.k)
    return model.p


def solution_seconds(model: Model, distinct: int, records: int, horizon: float, ode: str) -> float:
    """One ODE, in which `distinct` students stand for all."""
    band_count = len(bands(model).shares)
    entries = sizes.entry_count(model, distinct)
    if ode == "mean_field":
        entries = model.p * (model.k + 1)
    drift = (
        timing.drift_seconds(model, distinct, ode)
        + 2e-8 * (band_count - 1) * (distinct + model.k) ** 2
    )
    for_stages = 40 * stage_count(model, horizon)
    horizon *= sizes.fastest_band_rate(model)
    accurate = (180 + 150 * min(horizon, 1e4) ** 0.4 + for_stages) * drift
    if not recognition.has_factored_step(model) and ode not in CONTROLS:
        accurate += timing.REFINEMENT_SECONDS
    # Explicit steps must also be short enough to be stable, unless implicit ones take over.
    unscaled_rate = model.weight_decay + model.gamma_second / readout_divisor(model, model.p)
    stable = horizon * (min(1, 1 / model.gamma_eff) + 4 * unscaled_rate / model.dt(1))
    implicit = (
        2000 + 40 * entries + max(horizon - _LONGEST_IMPLICIT_TIME, 0)
    ) * drift + 5e-9 * entries**3
    if entries > _MOST_DENSE_ENTRIES:
        implicit = 2e4 * drift if model.weight_decay > model.dt(1) else np.inf
    of_records = 2e-8 * model.p**2
    if not recognition.has_network_risk(model):
        of_records += 6 * timing.measures_seconds(model)
    return float(accurate + min(stable * drift, implicit) + records * of_records)


def ode_seconds(case: Case) -> float:
    """All the ODEs and predictions of one start."""
    model, records = case.model, len(case.steps)
    horizon = case.steps[-1] * case.dt
    distinct = distinct_students(model, case.start)
    total = sum(
        (solution_seconds(model, distinct, records, horizon, ode) for ode in case.odes), 0.0
    )
    if case.predictions:
        total += len(case.predictions) * timing.prediction_seconds(model, records, horizon)
    return total


def shared_ode_seconds(case: Case) -> float:
    return ode_seconds(case) if case.shares_odes else 0


def seed_seconds(case: Case) -> float:
    total = (
        case.steps[-1] * step_seconds(case)
        + len(case.steps) * record_seconds(case)
        + _SECONDS_A_SEED
    )
    if case.is_checked:
        steps, lasting_steps = case.steps[-1], 1 / case.dt / sizes.fastest_band_rate(case.model)
        total += (
            steps / supremum.stride(case, steps / 2, lasting_steps).item() * _check_seconds(case)
        )
    if case.has_random_start:
        total += ode_seconds(case)
    return total


def run_seconds(case: Case, seeds: int) -> float:
    """This many seeds, with the steps of any lanes that they leave idle."""
    idle = case.backend.busy_runs(seeds) - seeds
    return seeds * seed_seconds(case) + idle * case.steps[-1] * step_seconds(case)


def storing_seconds(case: Case, layout: str = "cases") -> float:
    return _SECONDS_A_STORED_CASE[layout] + _SECONDS_A_STORED_BYTE * memory.disk_bytes(case, layout)


def computing_seconds(case: Case) -> float:
    return run_seconds(case, case.seeds) + shared_ode_seconds(case)


def case_seconds(case: Case) -> float:
    return computing_seconds(case) + storing_seconds(case)
