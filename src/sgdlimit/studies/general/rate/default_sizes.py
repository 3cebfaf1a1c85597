"""The learning rates and the steps that a `rate` study takes where its config names none."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from sgdlimit import engines
from sgdlimit.problem.formulas import lines
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands, in_dimension
from sgdlimit.theory import time_scales
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.step_means import step_integrand

USUAL_GAMMA_EFF = [4.0**i for i in range(-4, 5)]
USUAL_DT = [4.0**-i for i in range(4, 9)]
_FEWEST_STEPS = 512
_LEAST_RANGE = 16  # From the longest δt to the shortest.
_MORE_SEEDS = 16  # A shorter δt is added only if the budget has room for this many times the seeds.
_NEARLY_GAUSSIAN = 64  # The d from which the fields of any inputs are.
_DEARER = 16  # The most that further values of γ_eff may multiply the cost of a run by.
_MOST_SAMPLES = 16  # In a step, for the usual shortest δt to be affordable.
# The ODE of a sampled step with jumps has an error of up to about 1e-4. Runs are about √(δt/batch)
# from it, which is twenty times that error at this δt/batch.
_LEAST_DT_WITH_JUMPS = 4.0**-9

Horizon = Callable[[Model], float]


def _longest_dt(model: Model, horizon: float) -> float:
    longest = min(time_scales.longest_dt(model, horizon), horizon / _FEWEST_STEPS)
    if model.inputs != "gaussian":
        longest = min(longest, model.dt(_NEARLY_GAUSSIAN))
    return longest if model.spectrum is None else min(longest, _dt_that_fits(model))


def _dt_that_fits(model: Model) -> float:
    """The longest at which each band has p+k coordinates."""
    return model.dt(1) * float(bands(model).shares.min()) / (model.p + model.k)


def _reaches_small_steps(model: Model) -> bool:
    """Whether runs at the usual shortest δt are cheap, and far from their ODE beside its error."""
    is_cheap = model.inputs == "gaussian" and model.batch <= _MOST_SAMPLES
    return is_cheap and recognition.has_factored_step(model)


def _ode_is_accurate_enough(model: Model, dt: float) -> bool:
    """Whether runs at this δt should be far from their ODE beside that ODE's own error."""
    has_sampled_jumps = not recognition.has_factored_step(model) and step_integrand(model).has_jumps
    return not has_sampled_jumps or dt / model.batch >= _LEAST_DT_WITH_JUMPS


def _run_seconds(model: Model, horizon: float, dt: float) -> float:
    """One run at this δt, by the fixed estimates."""
    d = round(model.dt(1) / dt)
    if d > 2**53:
        return math.inf
    fitted = in_dimension(model, d)
    return horizon / dt * engines.choose("auto", "cpu", fitted, d).step_seconds(fitted, d)


def steps(models: Sequence[Model], horizon_of: Horizon, seconds: float) -> list[float]:
    """Values of δt, by factors of 4, that are small enough for all of the models.

    They are longer than that only if a run would otherwise take over these `seconds`.
    """
    longest = time_scales.floor_to_power_of_4(min(_longest_dt(x, horizon_of(x)) for x in models))
    fitting = time_scales.floor_to_power_of_4(min(map(_dt_that_fits, models)))
    shortest = min(longest, fitting) / _LEAST_RANGE
    if all(map(_reaches_small_steps, models)):
        shortest = min(shortest, USUAL_DT[-1])
    # A fourth value of δt makes the fit of the limit about five times as cheap in seeds.
    fourth = min(longest, fitting) / _LEAST_RANGE / 4
    if all(
        _run_seconds(model, horizon_of(model), fourth) < seconds / _MORE_SEEDS
        and _ode_is_accurate_enough(model, fourth)
        for model in models
    ):
        shortest = min(shortest, fourth)
    coarsest = min(USUAL_DT[0], fitting, *(horizon_of(x) / _FEWEST_STEPS for x in models))
    while 4 * shortest * _LEAST_RANGE <= coarsest and any(
        _run_seconds(model, horizon_of(model), shortest) > seconds for model in models
    ):
        shortest *= 4
    longest = max(longest, shortest * _LEAST_RANGE)
    return [longest / 4**i for i in range(round(math.log(longest / shortest, 4)) + 1)]


def is_sgd_on_a_network(model: Model) -> bool:
    """Return whether the model's lines are SGD at the rate γ on a two-layer network.

    The labels, the loss and the schedule may be any, and so may a decay that no sample changes. The
    only variable that may change is the second layer a.
    """
    graph = graph_of(model)
    gradient_step = lines.read("dw = -gamma*grad(loss, h)")["dw"].formula
    lines_with_gamma = [name for name, line in graph.lines.items() if "gamma" in line.symbols]
    return (
        graph.lines["dw"] == gradient_step
        and lines_with_gamma == ["dw"]
        and graph.changes.keys() <= {"a"}
        and not graph.is_mixture
        and not ("decay" in graph and graph.line("decay").symbols & graph.random_inputs)
        and recognition.network_weights(graph, "f") is not None
    )


def _is_stable(model: Model, horizon: float) -> bool:
    """Whether the variance term is too weak to blow the weights up."""
    rate = model.gamma_eff * time_scales.gain(model, horizon)
    power = time_scales.power_of_growth(model, horizon)
    if model.gamma_eff > 1 and not is_sgd_on_a_network(model):
        return False  # The estimates below do not say what another algorithm does there.
    if power == 1:
        return rate <= 1 or time_scales.speed(model, horizon) * horizon <= 4
    return power == 0 or rate <= 1 / 4


def _cost(models: Sequence[Model], horizon_of: Horizon) -> float:
    """Of the dearest run, if they all share their values of δt."""
    dt = min(_longest_dt(model, horizon_of(model)) for model in models)
    return max(
        horizon_of(x) / dt * (1 if x.inputs == "gaussian" else max(x.dt(1) / dt, 64))
        for x in models
    )


def learning_rates(at_one: Sequence[Model], horizon_of: Horizon) -> list[float]:
    """Values of γ_eff, by factors of 4, for models that are given at γ_eff = 1.

    They are the usual ones that are stable, and that need no far smaller steps than the rest do.
    """
    stable: dict[float, list[Model]] = {}
    g = USUAL_GAMMA_EFF[-1]
    while g >= USUAL_GAMMA_EFF[0] or (len(stable) < 3 and g > 1e-20):
        models = [replace(model, gamma=model.gamma * g) for model in at_one]
        if all(_is_stable(model, horizon_of(model)) for model in models):
            stable[g] = models
        g /= 4
    costs = {g: _cost(models, horizon_of) for g, models in stable.items()}
    most = _DEARER * min(costs.values(), default=0)
    chosen: list[float] = []
    for g in sorted(stable, key=lambda g: abs(math.log(g))):
        if _cost([model for each in (*chosen, g) for model in stable[each]], horizon_of) <= most:
            chosen.append(g)
    return sorted(chosen) or USUAL_GAMMA_EFF
