"""The law of SGD's distance from its ODE, predicted with no run of SGD.

Let Ω be a run's overlaps, Ω̄ the ODE's, and δt the time of one step. As δt → 0, the scaled deviation
X = (Ω − Ω̄)/√δt tends to the Gaussian process dX = Dψ X dt + Σ^½ dB, whose short transitions
`linearisation.py` gives. It estimates Σ twice, and so they give two estimates of X's covariance. A
run's *error* is its largest |X| in any overlap at any time, and its law comes from sampled paths.
"""

from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.primitives import Buffer, loop, where
from sgdlimit.problem import starts
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.drift.entries import Entries
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.sobol import symmetric_root
from sgdlimit.theory.noise.linearisation import Linearisation, transitions
from sgdlimit.theory.solving.paths import OVERSHOOT
from sgdlimit.theory.solving.trajectory import states_at

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
# The steps in time change a standard deviation by up to about 1e-6 of the largest. Both estimates
# share that error, so their gap does not show it.
_MIN_RELATIVE_ERROR = 1e-5


class Sample(NamedTuple):
    """What sampled paths of X show. The `moments` are:

    - at each time, `<block>_std` and `risk_std`; `distance_mean`, the mean of the largest |X| then;
      `running_error_mean`, the mean error so far; and `error_shortfall`, which times √δt is how far
      SGD's mean error falls short of that, because its steps are discrete;
    - `error_mean` up to the last time, with its standard error `error_se`;
    - `std_relative_error`, the numerical error of the overlaps' standard deviations. It is 1 if
      the step is random and yet no sampled point showed any noise.
    """

    moments: Arrays
    errors: Array  # Each path's largest |X| up to the last time, with its rise between transitions.
    errors_at_records: Array  # Each path's largest |X| at the given times alone.


def _standard_deviations(variances: Array) -> Array:
    """Return standard deviations, from two estimates of the variances along axis 1."""
    return np.asarray(np.sqrt(variances.mean(axis=1).clip(0)))


def _relative_error(variances: Array) -> float:
    """Return half of the largest gap between the standard deviations of the two estimates along
    axis 1, over the largest standard deviation. It is 0 only if all the variances are."""
    first, second = np.sqrt(variances.clip(0)).swapaxes(0, 1)
    if not (largest := max(first.max(), second.max())):
        return 0.0
    return max(float(np.abs(first - second).max() / 2 / largest), _MIN_RELATIVE_ERROR)


def _may_hide_noise(model: Model) -> bool:
    """Return whether only rare samples might move the weights, as only a long run of luck wins a
    reward. All of the points can then miss the noise. In a factored step, they cannot."""
    graph = graph_of(model)
    step = graph.step
    parts = filter(None, (step.dw, step.decay, *step.along_rows.values()))
    is_random = any(part.symbols & graph.random_inputs - {"xx"} for part in parts)
    return is_random and not recognition.has_factored_step(model)


def _variances_of_totals(entries: Entries, covariances: Array) -> Array:
    """Return the variances of a state's sums over the bands of the inputs' spectrum."""
    return entries.totals(entries.totals(covariances).swapaxes(-1, -2)).diagonal(axis1=-2, axis2=-1)


@Kernel
def _raise_errors(
    X: Buffer, rises: Buffer, entry_volatilities: Buffer, errors: Buffer, volatilities: Buffer
) -> None:
    """Raise each path's error to its highest peak, and note the volatility of that peak's entry.

    X is over (entry, path), and a peak is |X| plus the entry's rise.
    """
    for entry in loop(rises.length):
        row, rise, volatility = X[entry], rises[entry], entry_volatilities[entry]
        for path in loop(errors.length):
            peak = abs(row[path]) + rise
            is_higher = peak > errors[path]
            errors[path] = where(is_higher, peak, errors[path])
            volatilities[path] = where(is_higher, volatility, volatilities[path])


def sample_paths(
    model: Model, start: Overlaps, t: Array, paths: int, feedback: bool = True
) -> Sample:
    """Sample so many paths of X, and return their moments at the times `t`. Without `feedback`, Dψ
    is left out. That is wrong, and serves as a control."""
    linear = Linearisation(model, start)
    entries, size = linear.drift.entries, len(linear.drift.start)
    overlaps = slice(entries.per_band)  # Where Q and M are, once a state's bands are added up.
    times = np.unique(t)
    ode_states = states_at(linear.drift, times).values
    generator = np.random.default_rng(1)

    # Each has X and then a transition's normals, so that one product from it fills the other's X.
    present, following = np.zeros((2, 2 * size, paths))
    covariances = np.zeros((2, size, size))  # Two estimates.
    # A path's volatility is √Σ at the entry and the time of its highest peak.
    errors, errors_at_records, volatilities = np.zeros((3, paths))
    variances = np.zeros((len(times), 2, len(entries.totals(linear.drift.start))))
    risk_variances = np.zeros((len(times), 2))
    distance_mean, running_error_mean, shortfall = np.zeros((3, len(times)))
    begin = 0.0
    for end, A, W in transitions(linear, times, feedback):
        covariances = A @ covariances @ A.swapaxes(1, 2) + W
        noise = W.mean(axis=0)
        generator.standard_normal(out=present[size:])
        np.matmul(np.hstack([A[0], symmetric_root(noise)]), present, out=following[:size])
        present, following = following, present
        X = np.ascontiguousarray(entries.totals(present[:size].T).T[overlaps])
        spreads = np.sqrt(_variances_of_totals(entries, noise).clip(0))[overlaps]
        rises = OVERSHOOT * spreads  # X rises about this far between the transitions.
        _raise_errors(X, rises, spreads / np.sqrt(end - begin), errors, volatilities)
        begin = end
        record = np.searchsorted(times, end)
        if times[record] == end:
            gradient = linear.risk_gradient(ode_states[record], end)
            variances[record] = _variances_of_totals(entries, covariances)
            risk_variances[record] = covariances @ gradient @ gradient
            largest_distances = np.maximum(np.abs(X.max(axis=0)), np.abs(X.min(axis=0)))
            distance_mean[record] = largest_distances.mean()
            errors_at_records = np.maximum(errors_at_records, largest_distances)
            running_error_mean[record] = errors.mean()
            shortfall[record] = OVERSHOOT * volatilities.mean()

    relative_error = _relative_error(variances[..., overlaps])
    if times[-1] > 0 and not variances[..., overlaps].any() and _may_hide_noise(model):
        relative_error = 1.0
    records = np.searchsorted(times, t)
    deviations = entries.unpack_totals(_standard_deviations(variances)[records])
    for name, values in starts.initial_variables(start, model).items():  # X has no constants.
        deviations.setdefault(name, np.zeros((len(t), *values.shape)))
    moments = {f"{name}_std": block for name, block in deviations.items()} | {
        "risk_std": _standard_deviations(risk_variances)[records],
        "distance_mean": distance_mean[records],
        "running_error_mean": running_error_mean[records],
        "error_shortfall": shortfall[records],
        "error_mean": np.asarray(errors.mean()),
        "error_se": np.asarray(errors.std(ddof=1) / np.sqrt(paths)),
        "std_relative_error": np.asarray(relative_error),
    }
    return Sample(moments, errors, errors_at_records)


def predict(model: Model, start: Overlaps, t: Array, paths: int, feedback: bool = True) -> Arrays:
    """Return the moments of `sample_paths`, with the `QUANTILES` of the error."""
    moments, errors, _ = sample_paths(model, start, t, paths, feedback)
    quantiles = {"quantile": np.array(QUANTILES), "error_quantile": np.quantile(errors, QUANTILES)}
    return moments | quantiles
