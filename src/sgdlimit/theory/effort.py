"""A fixed measure of how hard a drift or a prediction is, in which 1 is about a second.

It decides how many paths a prediction samples, and which cases of a `rate` study get one. So it is
part of what results and keys are, and is never tuned. Estimates of time belong in `costs`.
"""

from sgdlimit.problem import activations, algorithm
from sgdlimit.problem.model import Model, bands

_MOST_PREDICTED_ENTRIES = 1000
_MOST_EFFORT_OF_PREDICTION = 3600


def _pair(model: Model) -> set[activations.AnyActivation]:
    return {model.activation, algorithm.of(model).teacher}


def has_sampled_averages(model: Model) -> bool:
    """Whether the activations are other than erf alone, or polynomials."""
    return _pair(model) != {"erf"} and not all(map(activations.is_polynomial, _pair(model)))


def has_closed_risk(model: Model) -> bool:
    closed = not has_sampled_averages(model) or _pair(model) <= {"relu", "linear"}
    return closed and algorithm.of(model).has_network_risk


def of_measures(model: Model) -> float:
    """The risk and any other measures, at one state."""
    of, units = algorithm.of(model), model.p + model.k
    of_pairs = 1.4e-8 * model.p * units
    has_terms = of.target.is_network or of.formula is not None
    if not has_terms or (of.loss.measures and model.activation != "linear"):
        return 4e-5 * model.p * (1 + units / 20)  # They are sampled.
    if of.loss.measures:
        return 5e-5
    return of_pairs if has_closed_risk(model) else of_pairs + 1.5e-6 * units


def is_sampled(model: Model) -> bool:
    """Whether ψ comes from quadrature."""
    return has_sampled_averages(model) or not algorithm.of(model).is_plain


def entries(model: Model) -> int:
    """The distinct entries of Q and M, in all bands."""
    return len(bands(model).shares) * (model.p * (model.p + 1) // 2 + model.p * model.k)


def fastest_band(model: Model) -> float:
    """How many times as fast as with isotropic inputs the ODE may move."""
    return max(float(bands(model).eigenvalues.max()), 1)


def prediction_paths(model: Model, records: int) -> int:
    return min(max(int(1e8 / (entries(model) * records)), 2048), 2**15)


def of_drift(model: Model, p: int) -> float:
    """One ψ, for `p` of the model's students."""
    n = p + model.k
    if is_sampled(model):
        return 4e-4 * n * (p * p / 4 if model.activation == "relu" else 1)
    if model.activation == "erf":
        return 9e-5 + 1.5e-10 * (p * n) ** 2
    cubic = "hermite3" in (model.activation, algorithm.of(model).teacher)
    return (1e-3 if cubic else 2e-4) + 1e-9 * (p * n) ** 2


def _of_transition(model: Model, records: int) -> float:
    n = entries(model)
    return 5e-4 + 1.5e-9 * n**3 + prediction_paths(model, records) * n * (2e-8 + 1e-10 * n)


def of_prediction(model: Model, records: int, horizon: float) -> float:
    n, step = entries(model), _of_transition(model, records)
    horizon *= fastest_band(model)
    node = 5e-3 + n * (3e-4 + 2 * of_drift(model, model.p)) + 2e-6 * n * n
    return float((records + 16 + 4 * horizon) * step + (16 + 8 * horizon**0.5) * node)


def check_prediction(model: Model, records: int, horizon: float) -> None:
    if (n := entries(model)) > _MOST_PREDICTED_ENTRIES:
        raise ValueError(
            f"fluctuations are predicted for at most {_MOST_PREDICTED_ENTRIES} distinct entries of "
            f"Q and M (p = 40 at k = 4) in all bands, and p = {model.p}, k = {model.k} has {n:,}"
        )
    decay = algorithm.decay_rate(model) / model.dt(1)  # A step is short beside its inverse.
    effort = of_prediction(model, records, horizon)
    effort += 8 * decay * horizon * _of_transition(model, records)
    if effort > _MOST_EFFORT_OF_PREDICTION:
        raise ValueError(
            f"predicting fluctuations at {records:,} times up to t = {horizon:g} would take about "
            f"{effort / 3600:.2g} hours, and the limit is one; use fewer times or a lower horizon"
        )
