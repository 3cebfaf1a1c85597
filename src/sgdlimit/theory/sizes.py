"""The sizes of a model's theory. Results depend on them, so none is an estimate of time."""

from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.schedules import stage_count
from sgdlimit.theory.means import recognition

_MOST_RECORDS = 1000
_MOST_STAGES = 100


def entry_count(model: Model, students: int | None = None) -> int:
    """The distinct entries of Q and M in all bands, for so many students or else for all."""
    p = students or model.p
    return len(bands(model).shares) * (p * (p + 1) // 2 + p * model.k)


def fastest_band_rate(model: Model) -> float:
    """How many times as fast as with isotropic inputs the ODE may move."""
    return max(float(bands(model).eigenvalues.max()), 1)


def prediction_steps(model: Model, records: int, horizon: float) -> float:
    """About how many time steps each sampled path of a prediction takes."""
    return records + 16 + 8 * horizon * fastest_band_rate(model) + 4 * stage_count(model, horizon)


def prediction_paths(model: Model, records: int, horizon: float) -> int:
    numbers_in_a_path = entry_count(model) * prediction_steps(model, records, horizon)
    return min(max(int(1.5e8 / numbers_in_a_path), 2048), 2**15)


def is_small_prediction(model: Model, records: int, horizon: float, most_entries: int) -> bool:
    """The limit is for a short horizon and a closed form. It is a quarter of that for quadrature,
    and half once the horizon is 16."""
    most = most_entries / (1 + horizon * fastest_band_rate(model) / 16)
    most /= 1 if recognition.has_closed_drift(model) else 4
    has_few_times = records <= _MOST_RECORDS and stage_count(model, horizon) <= _MOST_STAGES
    return entry_count(model) <= most and has_few_times
