"""The law of X = (Ω - Ω̄)/√δt as δt → 0: dX = Dψ X dt + Σ^½ dB. No SGD run enters it."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.drift.entries import Entries
from sgdlimit.theory.means.sobol import symmetric_root
from sgdlimit.theory.noise.linearisation import Linearisation, transitions
from sgdlimit.theory.solving.paths import OVERSHOOT
from sgdlimit.theory.solving.trajectory import states_at

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95, 0.99)


class Sample(NamedTuple):
    moments: Arrays  # X's standard deviations and mean distances, at each of the times.
    errors: Array  # Each path's largest |X| at any time up to the last.
    errors_at_records: Array  # The same at the given times alone.


def _deviation(variances: Array) -> Array:
    """The standard deviations, from the two replicates' variances along axis 1."""
    return np.asarray(np.sqrt(variances.mean(axis=1).clip(0)))


def _disagreement(variances: Array) -> float:
    """Half of the two replicates' largest gap in a standard deviation, over the largest of
    those."""
    first, second = np.sqrt(variances.clip(0)).swapaxes(0, 1)
    largest = max(first.max(), second.max())
    return np.abs(first - second).max() / 2 / (largest or 1)  # type: ignore[no-any-return]


def _covariance_of_totals(entries: Entries, covariance: Array) -> Array:
    return entries.totals(entries.totals(covariance).swapaxes(-1, -2))


def sample_paths(
    model: Model, start: Overlaps, t: Array, paths: int, feedback: bool = True
) -> Sample:
    """Without `feedback`, Dψ is left out, which is wrong."""
    linear = Linearisation(model, start)
    entries, size = linear.drift.entries, len(linear.drift.start)
    overlaps = slice(entries.in_a_band)
    times = np.unique(t)
    means = states_at(linear.drift, times).values
    generator = np.random.default_rng(1)

    X = np.zeros((size, paths))
    covariances = np.zeros((2, size, size))  # From each replicate.
    # A speed is the noise √Σ of the entry that made the error.
    errors, errors_at_records, speeds = np.zeros((3, paths))
    last_end, each_path = 0.0, np.arange(paths)
    variances = np.zeros((len(times), 2, len(entries.totals(linear.drift.start))))
    risk_variances = np.zeros((len(times), 2))
    distance_mean = np.zeros(len(times))
    running_error_mean, shortfall = np.zeros((2, len(times)))
    for end, A, W in transitions(linear, times, feedback):
        covariances = A @ covariances @ A.swapaxes(1, 2) + W
        noise = W.mean(axis=0)
        X = A[0] @ X + symmetric_root(noise) @ generator.standard_normal(X.shape)
        totals = entries.totals(X.T)[:, overlaps]
        spreads = np.sqrt(_covariance_of_totals(entries, noise).diagonal().clip(0))[overlaps]
        peaks = np.abs(totals) + OVERSHOOT * spreads
        largest = peaks.argmax(axis=1)
        is_new = peaks[each_path, largest] > errors
        errors[is_new] = peaks[each_path, largest][is_new]
        speeds[is_new] = spreads[largest[is_new]] / np.sqrt(end - last_end)
        last_end = end
        record = np.searchsorted(times, end)
        if times[record] == end:
            gradient = linear.risk_gradient(means[record], end)
            of_totals = _covariance_of_totals(entries, covariances)
            variances[record] = of_totals.diagonal(axis1=1, axis2=2)
            risk_variances[record] = covariances @ gradient @ gradient
            distances = np.abs(totals).max(axis=1)
            distance_mean[record] = distances.mean()
            errors_at_records = np.maximum(errors_at_records, distances)
            running_error_mean[record] = errors.mean()
            shortfall[record] = OVERSHOOT * speeds.mean()

    asked = np.searchsorted(times, t)
    deviations = entries.unpack_totals(_deviation(variances)[asked])
    moments = {f"{name}_std": block for name, block in deviations.items()}
    moments["risk_std"] = _deviation(risk_variances)[asked]
    moments["distance_mean"] = distance_mean[asked]
    moments["running_error_mean"] = running_error_mean[asked]
    moments["error_shortfall"] = shortfall[asked]
    moments["error_mean"] = np.asarray(errors.mean())
    moments["error_se"] = np.asarray(errors.std(ddof=1) / np.sqrt(paths))
    moments["std_relative_error"] = np.asarray(_disagreement(variances[..., overlaps]))
    return Sample(moments, errors, errors_at_records)


def predict(model: Model, start: Overlaps, t: Array, paths: int, feedback: bool = True) -> Arrays:
    moments, errors, _ = sample_paths(model, start, t, paths, feedback)
    quantiles = {"quantile": np.array(QUANTILES), "error_quantile": np.quantile(errors, QUANTILES)}
    return moments | quantiles
