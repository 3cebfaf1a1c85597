"""How long the theory takes on the reference machine of `costs`. No key or result depends on it."""

from sgdlimit.problem.formulas.tree import Call, nodes
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.schedules import stage_count
from sgdlimit.theory import sizes
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.quadrature import points
from sgdlimit.theory.means.quadrature.integrand import integrand_for
from sgdlimit.theory.means.step_means import default_point_count, step_integrand
from sgdlimit.theory.odes import term_weights

_SECONDS_AN_OPERATION = 5e-11
_POINTS_FOR_JUMPS = 8  # A measure that jumps is sampled again, at about this many times the points.
REFINEMENT_SECONDS = 5  # For a sampled ODE. It may take from none to four times this.


def drift_seconds(model: Model, p: int, ode: str) -> float:
    """One ψ, for `p` of the model's students."""
    closed = recognition.has_closed_risk(model)
    if ode == "mean_field":  # It takes no symmetry, and no product of two large matrices.
        return 2e-4 + 1e-8 * model.p**2 * (1 if closed else 10)
    n, pairs = p + model.k, p * (p + 1) / 2
    if not recognition.has_factored_step(model):
        operations = step_integrand(model).operations
        return (
            5e-4
            + _SECONDS_AN_OPERATION * points.SCRAMBLES * default_point_count(model) * operations
        )
    learning = (1e-4 if closed else 1e-3) + n * n * (5e-8 + 1e-10 * n)
    if not term_weights(model, ode).variance:
        return learning
    if recognition.has_factored_erf_step(model):
        return 9e-5 + 1.5e-10 * (p * n) ** 2
    if recognition.has_closed_drift(model):
        is_cubic = "hermite3" in (model.activation, teacher_activation(model))
        return (1e-3 if is_cubic else 2e-4) + 1e-9 * (p * n) ** 2
    if closed:
        return learning + 2e-4 + pairs * n * n * (1.5e-7 + 3e-9 * n)
    on_a_lattice = 3e-5 * pairs * n
    return learning + 2e-3 + (on_a_lattice if on_a_lattice < 0.1 else 5e-4 * n)


def measures_seconds(model: Model) -> float:
    """The risk and any other measures, at one state."""
    units = model.p + model.k
    if (model.equations or model.measures) and not recognition.has_network_risk(model):
        lines = tuple(map(graph_of(model).line, measure_names(model)))
        operations = integrand_for(graph_of(model), lines).operations
        asked = nodes(map(graph_of(model).line, ["risk", *(model.measures or ())]))
        has_jumps = any(isinstance(x, Call) and x.name in ("step", "sign") for x in asked)
        count = risk.DEFAULT_POINT_COUNT * (_POINTS_FOR_JUMPS if has_jumps else 1)
        return _SECONDS_AN_OPERATION * points.SCRAMBLES * count * operations
    if model.loss == "logistic":  # They are sampled, unless the output is normal.
        return 5e-5 if model.activation == "linear" else 4e-5 * model.p * (1 + units / 20)
    of_pairs = 1.4e-8 * model.p * units
    return of_pairs if recognition.has_closed_risk(model) else of_pairs + 1.5e-6 * units


def prediction_seconds(model: Model, records: int, horizon: float) -> float:
    """The law of the fluctuations."""
    n, paths = sizes.entry_count(model), sizes.prediction_paths(model, records, horizon)
    transition = 5e-4 + 1.5e-9 * n**3 + paths * n * (2e-8 + 1e-10 * n)
    node = 5e-3 + n * (3e-4 + 2 * drift_seconds(model, model.p, "full")) + 2e-6 * n * n
    # A transition is also short beside the time of any decay.
    steps = sizes.prediction_steps(
        model, records, horizon
    ) + 32 * horizon * model.weight_decay / model.dt(1)
    nodes = (
        16 + 8 * (horizon * sizes.fastest_band_rate(model)) ** 0.5 + 5 * stage_count(model, horizon)
    )
    return float(steps * transition + nodes * node)
