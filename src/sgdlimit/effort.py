"""A fixed measure of how hard a drift or a prediction is, in which 1 is about a second.

It decides how many paths a prediction samples, and which cases of a `rate` study get one. So it is
part of what results and keys are, and is never tuned. Estimates of time belong in `cost`.
"""

from sgdlimit.model import Model


def is_sampled(model: Model) -> bool:
    """Whether ψ comes from quadrature."""
    pair = {model.activation, model.teacher}
    return pair != {"erf"} and not pair <= {"linear", "square", "hermite3"}


def entries(model: Model) -> int:
    """The distinct entries of Q and M."""
    return model.p * (model.p + 1) // 2 + model.p * model.k


def prediction_paths(model: Model, records: int) -> int:
    return min(max(int(1e8 / (entries(model) * records)), 2048), 2**15)


def of_drift(model: Model, p: int) -> float:
    """One ψ, for `p` of the model's students."""
    n = p + model.k
    if is_sampled(model):
        return 4e-4 * n * (p * p / 4 if model.activation == "relu" else 1)
    if model.activation == "erf":
        return 9e-5 + 1.5e-10 * (p * n) ** 2
    return (1e-3 if "hermite3" in (model.activation, model.teacher) else 2e-4) + 1e-9 * (p * n) ** 2


def of_prediction(model: Model, records: int, horizon: float) -> float:
    n = entries(model)
    step = 5e-4 + 1.5e-9 * n**3 + prediction_paths(model, records) * n * (2e-8 + 1e-10 * n)
    node = 5e-3 + n * (3e-4 + 2 * of_drift(model, model.p)) + 2e-6 * n * n
    return float((records + 16 + 4 * horizon) * step + (16 + 8 * horizon**0.5) * node)
