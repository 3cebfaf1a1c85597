"""What a case costs, on a reference machine (docs/performance.md names it).

The model is fixed, so every machine cuts a study into the same batches and jobs.
"""

from dataclasses import replace

from sgdlimit import effort, machine, starts
from sgdlimit.case import Case
from sgdlimit.model import Model

GROUP = 8  # The overlap chain runs this many seeds for the price of one.
PROCESS_BYTES = 5e8  # An interpreter with the libraries loaded.
_MOST_PREDICTED = 1000
_MOST_HOURS_A_CALL = 500
_SECONDS_PER_EFFORT = 1.0
_BATCH_SECONDS = 4
_BATCH_BYTES = 2**26
# Assumed, not measured: a GPU is worth this many cores once it has this many runs at once.
_GPU_CORES, _GPU_RUNS, _GPU_BATCH_BYTES = 100, 2**14, 2**30


def step_seconds(case: Case) -> float:
    """One step of one seed."""
    model = case.model
    p, k = model.p, model.k
    # A user's σ is called lane by lane.
    own = 2e-8 * (
        p * (not isinstance(model.activation, str)) + k * (not isinstance(model.teacher, str))
    )
    if case.engine == "overlaps":
        beyond_cache = min(1 + p / 600, 2.5) if p > 150 else 1
        step = own + 1e-9 * (4 + 5.5 * (p + k) + 0.18 * p * k + 0.22 * p * p * beyond_cache)
        return step / (_GPU_CORES if case.device == "cuda" else 1)
    size = (p + k) * case.d
    return own + 1e-9 * (90 + 4 * (p + k) + 1.2 * case.d + size * (0.2 if size < 2e5 else 0.6))


def record_seconds(case: Case) -> float:
    """One record of one seed: its overlaps, its risk and its distances."""
    p, n = case.model.p, case.model.p + case.model.k
    product = p**3 / (20 if p < 500 else 6) if case.engine == "overlaps" else p * n * case.d / 8
    series = 3e4 * n if effort.is_sampled(case.model) and case.model.teacher != "relu" else 0
    if case.device == "cuda":  # Only the host's share counts.
        product = 0
    return 1e-9 * (series + 250 + p * n * (14 + 4 * len(case.odes)) + product)


def solution_seconds(model: Model, distinct: int, records: int, horizon: float) -> float:
    """One ODE, in which `distinct` students stand for all."""
    drifts = 180 + 150 * min(horizon, 1e4) ** 0.4 + horizon * min(1, 1 / model.gamma_eff)
    # Rates that do not scale with γ bound the steps that the solver can take.
    drifts += 4 * horizon * (model.weight_decay + model.gamma_second / model.p) / model.dt(1)
    drift = _SECONDS_PER_EFFORT * effort.of_drift(model, distinct)
    return float(drifts * drift + 2e-8 * records * model.p**2)


def distinct_students(model: Model, start: starts.AnyStart) -> int:
    """How many students the ODE follows. From the fixed start, the rest follow by symmetry."""
    fixed = isinstance(start, starts.Start) and start.name == "fixed"
    layered = starts.second_layer(start, replace(model, p=1)) is not None
    if fixed and not layered and not effort.is_sampled(model):
        return min(model.p, 4 * model.k)
    return model.p


def ode_seconds(case: Case) -> float:
    """All the ODEs of one start."""
    model, records, horizon = case.model, len(case.steps), case.steps[-1] * case.dt
    solving = solution_seconds(model, distinct_students(model, case.start), records, horizon)
    predicting = prediction_seconds(model, records, horizon) if case.predictions else 0
    return len(case.odes) * solving + len(case.predictions) * predicting


def prediction_seconds(model: Model, records: int, horizon: float) -> float:
    return _SECONDS_PER_EFFORT * effort.of_prediction(model, records, horizon)


def require(what: str, seconds: float, memory: float) -> None:
    """Refuse, before it starts, a call of the API that this machine could not finish."""
    machine.require_memory(what, memory)
    if seconds > 3600 * _MOST_HOURS_A_CALL:
        raise ValueError(
            f"{what} would take about {seconds / 3600:.2g} hours, and the limit for one call is "
            f"{_MOST_HOURS_A_CALL}"
        )


def check_prediction(model: Model, records: int, horizon: float) -> None:
    if (n := effort.entries(model)) > _MOST_PREDICTED:
        raise ValueError(
            f"fluctuations are predicted for at most {_MOST_PREDICTED} distinct entries of Q and M "
            f"(p = 40 at k = 4), and p = {model.p}, k = {model.k} has {n:,}"
        )
    if (seconds := prediction_seconds(model, records, horizon)) > 3600:
        raise ValueError(
            f"predicting fluctuations at {records:,} times up to t = {horizon:g} would take about "
            f"{seconds / 3600:.2g} hours, and the limit is one; use fewer times or a lower horizon"
        )


def seed_seconds(case: Case) -> float:
    seconds = case.steps[-1] * step_seconds(case) + len(case.steps) * record_seconds(case) + 2e-6
    return seconds + (ode_seconds(case) if starts.is_random(case.start) else 0)


def group(case: Case) -> int:
    return GROUP if case.engine == "overlaps" else 1


def busy_runs(case: Case, seeds: int) -> int:
    """The runs that a step of this many seeds costs as much as."""
    return (
        max(seeds, _GPU_RUNS) if case.device == "cuda" else -(-seeds // group(case)) * group(case)
    )


def seconds(case: Case, seeds: int) -> float:
    idle = busy_runs(case, seeds) - seeds
    return seeds * seed_seconds(case) + idle * case.steps[-1] * step_seconds(case)


def overlap_bytes(case: Case) -> int:
    """Q and M of one run at every record."""
    return 8 * len(case.steps) * case.model.p * (case.model.p + case.model.k)


def result_bytes(case: Case, kept: bool) -> int:
    """What one run leaves."""
    copies = 1 + len(case.odes) * starts.is_random(case.start)
    return 8 * len(case.steps) * (1 + 2 * len(case.odes)) + kept * copies * overlap_bytes(case)


def state_bytes(case: Case) -> int:
    """What the engine holds for one run."""
    n = case.model.p + case.model.k
    return 8 * (n * n if case.engine == "overlaps" else (n + 2) * (case.d + 16))


def batch_size(case: Case, kept: bool) -> int:
    """A power of two of seeds that takes seconds and tens of megabytes, or else one group.

    A GPU takes as many as fill it, or a gigabyte.
    """
    memory = result_bytes(case, kept) + state_bytes(case) + 8 * case.model.p**2
    fits = min(_BATCH_SECONDS / seed_seconds(case), _BATCH_BYTES / memory)
    if case.device == "cuda":
        fits = min(8 * _GPU_RUNS, _GPU_BATCH_BYTES / memory)
    return max(group(case), 1 << max(int(fits).bit_length() - 1, 0))


def batch_bytes(case: Case) -> float:
    """The memory that a batch needs, beyond the interpreter's."""
    run = 3 * state_bytes(case) + 2 * result_bytes(case, case.keep > 0)
    solutions = (len(case.odes) + 3) * overlap_bytes(case)
    record = 6 * group(case) * overlap_bytes(case) / len(case.steps)
    return min(batch_size(case, case.keep > 0), -(-case.seeds // 8) * 8) * run + solutions + record
