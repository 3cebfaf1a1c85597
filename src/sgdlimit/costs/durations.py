"""Estimates of how many seconds a case's work takes, on the reference machine of `costs`.

A *case* is one model, start and dimension d, with p students and k teachers. Its work is to run SGD
for each seed, to measure the runs at the *records* and at the *checks* between them, to solve the
ODEs, and to store the results. The *drift* is an ODE's right side, and an *entry* is one number of
its state. A *measure* is a mean that is recorded, such as the risk. A *band* is a set of the
input's coordinates that share one variance. `case.backend` is the engine that runs SGD.

The coefficients inside the formulas are rough fits to measured times, and are not derived.
"""

import functools

import numpy as np

from sgdlimit.costs import memory
from sgdlimit.engines.protocol import USUAL_DIFFUSION_STEP
from sgdlimit.problem import starts
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.schedules import stage_count
from sgdlimit.runs import supremum
from sgdlimit.runs.case import Case
from sgdlimit.theory import sizes, time_scales, timing
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.step_means import step_method
from sgdlimit.theory.odes import CONTROLS, term_weights

SEED_START_SECONDS = 2e-6
# Writing, reading and summing up results: for each case, and for each byte. The layout "cases"
# stores each case on its own, and "grid" stores them together.
_SECONDS_PER_STORED_CASE = {"cases": 0.06, "grid": 0.008}
_SECONDS_PER_STORED_BYTE = 1.5e-8
_MAX_IMPLICIT_TIME = 1e11  # Past this t, rounding keeps even implicit steps short.
# For a larger state, the solver has implicit steps only for weight decay. This repeats a limit in
# `theory.solving.integrators`, which is slow to import.
_MAX_DENSE_ENTRIES = 2500
# An entry of the drift couples at most this many students, so `theory.symmetry` keeps no more of
# each class of students that are alike.
STUDENTS_PER_CLASS = 4


def step_seconds(case: Case) -> float:
    """Return the time of one step of one seed. If the case times a *passage*, which is when a
    quantity first crosses a level, this includes the test for it."""
    model = case.model
    seconds = case.backend.step_seconds(model, case.d)
    if case.passage:
        test = case.backend.record_seconds(model, case.d) + 1e-8 * model.p * (model.p + model.k)
        if case.passage.watches_measure(model):
            test += timing.measures_seconds(model)
        test /= case.test_speedup
        # An approximate engine is tested once in each of its steps, which covers many of SGD's.
        seconds += test if case.backend.is_exact else test * case.dt / USUAL_DIFFUSION_STEP
    return seconds


def record_seconds(case: Case) -> float:
    """Return the time of one record of one seed: its distances, its measures and its overlaps."""
    model = case.model
    distances = 1e-9 * (250 + 4 * len(case.odes) * model.p * (model.p + model.k))
    return distances + timing.measures_seconds(model) + case.backend.record_seconds(model, case.d)


def check_seconds(case: Case) -> float:
    """Return the time of one check of one seed. From a random start, each has its own ODE."""
    model = case.model
    per_entry = 5e-9 if case.has_random_start else 2e-10 / case.backend.cores_worth(model)
    return case.backend.record_seconds(model, case.d) + per_entry * model.p * (model.p + model.k)


def distinct_students(model: Model, start: starts.AnyStart) -> int:
    """Return how many students the ODE follows. The start "fixed" has k classes of students that
    are alike, and where the model keeps them so, a few of each stand for the rest."""
    is_fixed = isinstance(start, starts.Start) and start.name == "fixed"
    band_sizes = bands(model).sizes
    fits_in_every_band = band_sizes is None or band_sizes.min() >= model.p + model.k
    if is_fixed and fits_in_every_band and recognition.is_reducible(model):
        return min(model.p, STUDENTS_PER_CLASS * model.k)
    return model.p


@functools.lru_cache(maxsize=1024)
def _stiff_rates(model: Model) -> tuple[float, float]:
    """Return the rates of the weights' decay and of a second layer's learning, at the start and in
    a unit of the time t. The first layer's learning rate does not slow them."""
    step = graph_of(model).step
    if not (step.decay or step.along_self or step.along_students or step.changes):
        return 0.0, 0.0
    decay = max(float(np.abs(x).max()) for x in time_scales.weight_decays(model, np.zeros(1)))
    return decay / model.dt(1), time_scales.second_layer_rate(model) / model.p / model.dt(1)


def solution_seconds(model: Model, distinct: int, records: int, horizon: float, ode: str) -> float:
    """Return the time to solve one ODE up to t = `horizon`, if `distinct` students stand for all.

    The solver needs some drifts for accuracy. For stability it needs more: either explicit steps
    that are short enough, or implicit ones, whichever take less time.
    """
    entries = model.p * (model.k + 1) if ode == "mean_field" else sizes.entry_count(model, distinct)
    further_bands = len(bands(model).shares) - 1
    drift = timing.drift_seconds(model, distinct, ode)
    drift += 2e-8 * further_bands * (distinct + model.k) ** 2

    drifts_for_stages = 40 * stage_count(model, horizon)  # For each jump of a tabled value.
    horizon *= sizes.fastest_band_rate(model)
    accuracy = (180 + 150 * min(horizon, 1e4) ** 0.4 + drifts_for_stages) * drift
    # The solution of a sampled step is refined, unless the ODE is a control, which is wrong on
    # purpose.
    has_variance = bool(term_weights(model, ode).variance)
    if ode not in CONTROLS and step_method(graph_of(model), has_variance) == "sampled":
        accuracy += timing.REFINEMENT_SECONDS

    decay, second_layer = _stiff_rates(model)
    first_layer = min(1, 1 / model.gamma_eff)  # γ_eff is the effective learning rate.
    explicit = horizon * (first_layer + 4 * (decay + second_layer)) * drift
    if entries > _MAX_DENSE_ENTRIES:
        implicit = 2e4 * drift if decay > 1 else np.inf
    else:
        implicit_drifts = 2000 + 40 * entries + max(horizon - _MAX_IMPLICIT_TIME, 0)
        implicit = implicit_drifts * drift + 5e-9 * entries**3

    per_record = 2e-8 * model.p**2
    if not recognition.has_network_risk(model):  # The measures are more than a gap of two networks.
        per_record += 6 * timing.measures_seconds(model)
    return float(accuracy + min(explicit, implicit) + records * per_record)


def one_ode_seconds(case: Case, ode: str) -> float:
    """Return the time of one of the case's ODEs, for one start."""
    distinct = distinct_students(case.model, case.start)
    return solution_seconds(case.model, distinct, len(case.steps), case.steps[-1] * case.dt, ode)


def solving_seconds(case: Case) -> float:
    """Return the time of all the case's ODEs, for one start."""
    return sum((one_ode_seconds(case, ode) for ode in case.odes), 0.0)


def predicting_seconds(case: Case) -> float:
    """Return the time of all the case's predicted fluctuations."""
    if not case.predictions:
        return 0.0
    sizes_of_case = len(case.steps), case.steps[-1] * case.dt, case.prediction_paths
    return len(case.predictions) * timing.prediction_seconds(case.model, *sizes_of_case)


def ode_seconds(case: Case) -> float:
    """Return the time of all the case's ODEs and predicted fluctuations, for one start."""
    return solving_seconds(case) + predicting_seconds(case)


def shared_ode_seconds(case: Case) -> float:
    return ode_seconds(case) if case.seeds_share_odes else 0


def checking_seconds(case: Case) -> float:
    """Return the time of all the checks of one run."""
    if not case.is_checked:
        return 0.0
    # Checks grow sparser as a run goes on, so their stride is taken at its middle.
    # `lasting_steps` is the ODE's shortest time scale, in steps.
    steps = case.steps[-1]
    lasting_steps = 1 / case.dt / sizes.fastest_band_rate(case.model)
    check_count: float = steps / supremum.stride(case, steps / 2, lasting_steps).item()
    return check_count * check_seconds(case)


def seed_seconds(case: Case) -> float:
    """Return the time of one run: its steps, its records, its checks and any ODEs of its own."""
    steps = case.steps[-1]
    total = steps * step_seconds(case) + len(case.steps) * record_seconds(case) + SEED_START_SECONDS
    total += checking_seconds(case)
    if case.has_random_start:
        total += ode_seconds(case)
    return total


def run_seconds(case: Case, seeds: int) -> float:
    """Return the time of this many runs, with the steps of the idle ones that fill their group."""
    idle = case.backend.busy_runs(seeds) - seeds
    return seeds * seed_seconds(case) + idle * case.steps[-1] * step_seconds(case)


def storing_seconds(case: Case, layout: str = "cases") -> float:
    size = memory.disk_bytes(case, layout)
    return _SECONDS_PER_STORED_CASE[layout] + _SECONDS_PER_STORED_BYTE * size


def computing_seconds(case: Case) -> float:
    """Return the time of all the case's runs and ODEs."""
    return run_seconds(case, case.seeds) + shared_ode_seconds(case)


def case_seconds(case: Case) -> float:
    return computing_seconds(case) + storing_seconds(case)
