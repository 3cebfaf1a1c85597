"""The learning rates and step times that a `rate` study takes where its config gives none.

The theorem holds in the limit of small steps, so δt, the time of one step, must be short beside
everything that the model does. But a run takes horizon/δt steps, and must fit the study's budget.
The effective learning rates γ_eff must not make the weights blow up. All of this is judged from
rough scales of the model's equations, or *lines*, and from fixed estimates of cost, with no run.

A model has p students, k teachers and inputs of dimension d. `model.dt(1)` is δt·d. A *band* is a
group of the input's coordinates that share a variance. The ODE needs the mean of a step, which has
to be *sampled* unless it comes from a closed form or from averages of the activations.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from sgdlimit import engines
from sgdlimit.problem.language.equations import measure_names
from sgdlimit.problem.model import Model, bands, in_dimension
from sgdlimit.studies.cases import MAX_DIMENSION
from sgdlimit.studies.step_structure import is_sgd_on_a_network
from sgdlimit.theory import time_scales
from sgdlimit.theory.means.measures import methods
from sgdlimit.theory.means.recognition import LabelMeasure
from sgdlimit.theory.means.step_means import is_sampled, step_integrand

USUAL_GAMMA_EFF = [4.0**i for i in range(-4, 5)]
USUAL_DT = [4.0**-i for i in range(4, 9)]
_MIN_GAMMA_EFF = 1e-20  # The search for stable learning rates gives up here.
_MIN_STEPS = 512  # The fewest steps of a run.
_MIN_DT_RATIO = 16  # The least ratio of the longest δt to the shortest.
_SEED_HEADROOM = 16  # A shorter δt is added only if the budget allows this many times the seeds.
_NEARLY_GAUSSIAN_D = 64  # From this d on, the fields are nearly Gaussian for any law of the inputs.
_MAX_COST_RATIO = 16  # The most that further values of γ_eff may multiply the cost of a run by.
_MAX_CHEAP_BATCH = 16  # The largest batch at which the usual shortest δt is affordable.
# The ODE of a sampled step with jumps has an error of up to about 1e-4. Runs are about √(δt/batch)
# from it, which is twenty times that error at this δt/batch.
_MIN_DT_WITH_JUMPS = 4.0**-9

HorizonOf = Callable[[Model], float]  # It gives the time t at which a model's runs stop.


def _longest_dt(model: Model, horizon: float) -> float:
    """Return the longest δt at which the limit of small steps should describe this model's runs."""
    longest = min(time_scales.longest_dt(model, horizon), horizon / _MIN_STEPS)
    if model.inputs != "gaussian":
        longest = min(longest, model.dt(_NEARLY_GAUSSIAN_D))
    return longest if model.spectrum is None else min(longest, _longest_dt_for_bands(model))


def _longest_dt_for_bands(model: Model) -> float:
    """Return the longest δt whose d gives each band p+k coordinates."""
    return model.dt(1) * float(bands(model).shares.min()) / (model.p + model.k)


def _suits_the_usual_shortest_dt(model: Model) -> bool:
    """Return whether runs at the usual shortest δt are cheap, and their ODE needs no sampling, so
    that its own error is far below theirs."""
    is_cheap = model.inputs == "gaussian" and model.batch <= _MAX_CHEAP_BATCH
    return is_cheap and not is_sampled(model)


def _ode_is_accurate_enough(model: Model, dt: float) -> bool:
    """Return whether the ODE's own error should be far below that of runs at this δt."""
    has_sampled_jumps = is_sampled(model) and step_integrand(model).has_jumps
    return not has_sampled_jumps or dt / model.batch >= _MIN_DT_WITH_JUMPS


def has_costly_records(model: Model) -> bool:
    """Return whether the risk or another measure needs samples, or the series of a label."""
    chosen = (methods.method_for(model, name) for name in measure_names(model))
    return methods.has_sampled_measures(model) or any(isinstance(x, LabelMeasure) for x in chosen)


def _run_seconds(model: Model, horizon: float, dt: float) -> float:
    """Return the CPU seconds of one run at this δt, by the engines' fixed estimates."""
    d = round(model.dt(1) / dt)
    if d > MAX_DIMENSION:
        return math.inf
    model_at_d = in_dimension(model, d)
    return horizon / dt * engines.choose("auto", "cpu", model_at_d, d).step_seconds(model_at_d, d)


def step_times(
    models: Sequence[Model], horizon_of: HorizonOf, max_run_seconds: float
) -> list[float]:
    """Return at least three falling values of δt, a factor of 4 apart, that are short enough for
    all of the models. The longest may give d < p+k, and the study then leaves those cases out.

    They are made longer, within limits, only if a run would otherwise take over `max_run_seconds`.
    """
    longest = time_scales.floor_to_power_of_4(
        min(_longest_dt(model, horizon_of(model)) for model in models)
    )
    longest_for_bands = time_scales.floor_to_power_of_4(min(map(_longest_dt_for_bands, models)))
    third = min(longest, longest_for_bands) / _MIN_DT_RATIO
    shortest = third
    if all(map(_suits_the_usual_shortest_dt, models)):
        shortest = min(shortest, USUAL_DT[-1])
    # A fourth value of δt makes the fit of the limit about five times as cheap in seeds.
    fourth = third / 4
    if all(
        _run_seconds(model, horizon_of(model), fourth) < max_run_seconds / _SEED_HEADROOM
        and _ode_is_accurate_enough(model, fourth)
        for model in models
    ):
        shortest = min(shortest, fourth)
    # While a run is over budget, lengthen the steps, as long as three values still fit below this.
    coarsest = min(
        USUAL_DT[0], longest_for_bands, *(horizon_of(model) / _MIN_STEPS for model in models)
    )
    while 4 * shortest * _MIN_DT_RATIO <= coarsest and any(
        _run_seconds(model, horizon_of(model), shortest) > max_run_seconds for model in models
    ):
        shortest *= 4
    longest = max(longest, shortest * _MIN_DT_RATIO)
    return [longest / 4**i for i in range(round(math.log(longest / shortest, 4)) + 1)]


def _is_stable(model: Model, horizon: float) -> bool:
    """Return whether the steps' own noise should be too weak to blow the weights up before the
    horizon. Above γ_eff = 1, only SGD on a network can count as stable."""
    # `gain` is how strongly a step acts, and `speed` how fast the ODE moves, beside vanilla SGD's.
    rate = model.gamma_eff * time_scales.gain(model, horizon)
    power = time_scales.power_of_growth(model, horizon)
    if model.gamma_eff > 1 and not is_sgd_on_a_network(model):
        return False  # The estimates below do not say what another algorithm does there.
    # The step is bounded at the power 0, grows as the fields w·x/√d do at 1, and faster at 2. The
    # limits 1, 4 and 1/4 are rough.
    if power == 1:
        return rate <= 1 or time_scales.speed(model, horizon) * horizon <= 4
    return power == 0 or rate <= 1 / 4


def _largest_run_cost(models: Sequence[Model], horizon_of: HorizonOf) -> float:
    """Return the relative cost of the costliest run, if the models share their longest δt. With
    inputs that are not Gaussian, a step's cost grows with d."""
    dt = min(_longest_dt(model, horizon_of(model)) for model in models)
    return max(
        horizon_of(model) / dt * (1 if model.inputs == "gaussian" else model.dt(1) / dt)
        for model in models
    )


def learning_rates(unit_rate_models: Sequence[Model], horizon_of: HorizonOf) -> list[float]:
    """Return rising values of γ_eff, all powers of 4, for models that are given at γ_eff = 1.

    They are the usual ones at which every model is stable, and smaller ones if those are fewer than
    three. Going outwards from 1, a value is left out if it needs far shorter steps than the rest.
    If none is stable, all the usual ones are returned.
    """
    stable_models: dict[float, list[Model]] = {}
    g = USUAL_GAMMA_EFF[-1]
    while g >= USUAL_GAMMA_EFF[0] or (len(stable_models) < 3 and g > _MIN_GAMMA_EFF):
        models = [replace(model, gamma=model.gamma * g) for model in unit_rate_models]
        if all(_is_stable(model, horizon_of(model)) for model in models):
            stable_models[g] = models
        g /= 4
    costs = {g: _largest_run_cost(models, horizon_of) for g, models in stable_models.items()}
    max_cost = _MAX_COST_RATIO * min(costs.values(), default=0)
    chosen: list[float] = []
    for g in sorted(stable_models, key=lambda g: abs(math.log(g))):
        models = [model for rate in (*chosen, g) for model in stable_models[rate]]
        if _largest_run_cost(models, horizon_of) <= max_cost:
            chosen.append(g)
    return sorted(chosen) or USUAL_GAMMA_EFF
