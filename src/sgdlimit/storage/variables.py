"""Every variable's dimensions and meaning, by its exact name."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.formulas.lines import NAME_PATTERN
from sgdlimit.problem.keys import OPTIONS
from sgdlimit.problem.language.equations import LOSS_MEASURES, graph_of, measure_names
from sgdlimit.problem.language.graph import measure_dims, variable_dims
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import BAND_BLOCKS, BLOCKS, OVERLAPS, SECOND_LAYER, Block, M, Q
from sgdlimit.runs import names
from sgdlimit.theory import odes

if TYPE_CHECKING:
    import xarray as xr


class Variable(NamedTuple):
    dimensions: tuple[str, ...]
    meaning: str


_SEED = ("seed",)
_TIME = ("time",)
_SEED_AND_TIME = ("seed", "time")

_COORDINATES = {
    "seed": Variable(_SEED, "seed number"),
    "time": Variable(_TIME, "time t"),
    "step": Variable(_TIME, "SGD steps ν"),
    "alpha": Variable(_TIME, "samples per dimension α"),
    "band_eigenvalue": Variable(("band",), "eigenvalue of the inputs' covariance"),
    "band_share": Variable(("band",), "share of the coordinates"),
    "quantile": Variable(("quantile",), "probability"),
}
_OF_RUNS = {
    "risk": Variable(_SEED_AND_TIME, "risk R"),
    "risk_ode": Variable(_SEED_AND_TIME, "risk R, for the ODE"),
    "error": Variable(_SEED, "largest entry of |Ω - ODE's Ω| at any step"),
    "diverged": Variable(_SEED, "whether the run diverged"),
    "diverged_at": Variable(
        _SEED, "time of divergence, or NaN; for SGD, the first record after it"
    ),
    "solver_error": Variable(_SEED, "estimate, from above, of the theory's numerical error"),
    "overlap_error": Variable(_SEED, "estimate, from above, of the numerical error of Q and M"),
    "risk_error": Variable(_SEED, "estimate, from above, of the risk's numerical error"),
    "P": Variable(("teacher", "teacher2"), "teacher-teacher overlaps P"),
    "P_band": Variable(
        ("band", "teacher", "teacher2"), "each band's teacher-teacher overlaps W*_nᵀW*_n/d"
    ),
    "Q_own": Variable(("time", "student_kind"), "Q_jj for each kind of student"),
    "Q_between": Variable(
        ("time", "student_kind", "student_kind2"), "Q_jl for two students of these kinds"
    ),
    "kind": Variable(("student",), "each student's kind"),
    "step_error": Variable(_SEED, "estimate of the error of the diffusion's step, in any entry"),
    "W": Variable(("seed", "input", "student"), "student's weights W at the last time"),
    "W_teacher": Variable(("seed", "input", "teacher"), "teacher's weights W*"),
    "passage_step": Variable(_SEED, "first step at the level, or infinity if there was none"),
    "passage_time": Variable(_SEED, "time t of that step"),
    "passage_alpha": Variable(_SEED, "samples per dimension α up to that step"),
    "crossed": Variable(_SEED, "whether the run reached the level"),
}
_OF_PREDICTIONS = {
    "risk_std": Variable(_TIME, "standard deviation of the risk, over √δt"),
    "distance_mean": Variable(_TIME, "C(t): mean of the largest entry of |Ω - ODE's Ω|, over √δt"),
    "running_error_mean": Variable(_TIME, "mean error up to each time, over √δt"),
    "error_mean": Variable((), "mean error, over √δt"),
    "error_shortfall": Variable(_TIME, "how far finite steps lower running_error_mean, over √δt"),
    "error_se": Variable((), "standard error of error_mean, from sampling paths"),
    "error_quantile": Variable(("quantile",), "quantiles of the error, over √δt"),
    "std_relative_error": Variable(
        (), "quadrature's error in Q_std and M_std, over their largest value"
    ),
    "eigenvalue": Variable(("mode",), "eigenvalues of Dψ"),
    "eigenvalue_error": Variable((), "estimate, from above, of the eigenvalues' numerical error"),
}


# No study holds these, so its observables may have their names.
_OF_CALLS = {
    "point": Variable(("point",), "number of the fixed point"),
    "error_predicted": Variable(_SEED, "predicted mean of the error"),
    "error_ratio": Variable((), "mean error, over the predicted one"),
    "error_ratio_se": Variable((), "predicted standard error of error_ratio"),
    "bias_p_value": Variable(
        (), "chance that a mean of true runs is at least this far from the ODE"
    ),
    "agrees": Variable((), "whether the runs' overlaps and variables are as predicted"),
    "Q_spread": Variable(_SEED_AND_TIME + Q.dimensions, "predicted standard deviation of Q"),
    "M_spread": Variable(_SEED_AND_TIME + M.dimensions, "predicted standard deviation of M"),
    "risk_spread": Variable(_SEED_AND_TIME, "predicted standard deviation of the risk"),
    "eigenvalue_alpha": Variable(("mode",), "eigenvalues of Dψ, per unit of α"),
    "unstable": Variable((), "number of eigenvalues with a positive real part"),
    "reached": Variable((), "whether runs from the start sit here"),
}


def _of_block(block: Block) -> dict[str, Variable]:
    name, dimensions, meaning = block.name, block.dimensions, block.meaning
    return {
        name: Variable(_SEED_AND_TIME + dimensions, meaning),
        f"{name}_ode": Variable(_SEED_AND_TIME + dimensions, f"{meaning}, for the ODE"),
        f"{name}_std": Variable(_TIME + dimensions, f"standard deviation of {name}, over √δt"),
    }


def _distances(name: str) -> dict[str, Variable]:
    """The arrays that hold a block's distance from each ODE."""
    meaning = f"largest entry of |{name} - ODE's {name}|"
    return {
        names.distance(name, ode): Variable(
            _SEED_AND_TIME, meaning if ode == "full" else f"{meaning}, for the ODE {ode}"
        )
        for ode in odes.NAMES
    }


def _variable_tests(name: str) -> dict[str, Variable]:
    """The arrays with which one of a model's variables is held against its ODE."""
    return _distances(name) | {
        f"{name}_error": Variable(_SEED, f"estimate, from above, of the numerical error of {name}"),
        f"{name}_misfit": Variable((), f"distance of {name} from the ODE, over the most allowed"),
    }


def _of_measure(name: str, meaning: str, entries: tuple[str, ...] = ()) -> dict[str, Variable]:
    return {
        name: Variable(_SEED_AND_TIME + entries, meaning),
        f"{name}_ode": Variable(_SEED_AND_TIME + entries, f"{meaning}, for the ODE"),
        f"{name}_error": Variable(_SEED, f"estimate, from above, of the numerical error of {name}"),
    }


def _of_states() -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for block in *BLOCKS, *BAND_BLOCKS:
        found |= _of_block(block)
    for name, meaning in LOSS_MEASURES.items():
        found |= _of_measure(name, meaning)
    for name in OVERLAPS:
        meaning = f"largest entry of |{name} - ODE's {name}| at the checks since the record before"
        found[names.peak(name)] = Variable(_SEED_AND_TIME, meaning)
        found |= _distances(name)
    return found | _variable_tests(SECOND_LAYER.name)


_VARIABLES = _COORDINATES | _OF_RUNS | _OF_PREDICTIONS | _of_states()

# The columns of cases.csv and claims.json whose names do not say enough.
_COLUMNS = {
    "d": "input dimension d",
    "p": "student units p",
    "k": "teacher units k",
    "gamma": "learning rate γ",
    "gamma_eff": "effective learning rate γ_eff",
    "noise": "variance Δ of the labels' noise",
    "dt": "time δt of one step",
    "confidence": "level of the interval",
    "low": "lower end of the interval",
    "high": "upper end of the interval",
}
_OTHERS: tuple[str, ...] = (
    "activation",
    "start",
    "engine",
    "device",
    "outside_theorem",
    "role",
    "replicate",
    "approximation",
    "case",
    "record",
)
_OTHERS += ("nominal_time", "P_teachers")


_OTHERS += ("provenance", "ode", "horizon", "steps", "seeds", "quadrature_error")
_DIMENSIONS = [each for variable in _VARIABLES.values() for each in variable.dimensions]
_TAKEN = {*_VARIABLES, *_COLUMNS, *OPTIONS, *_DIMENSIONS, *_OTHERS} - {"confidence", "low", "high"}
_TAKEN_FORMS = r".*_(ode|prediction|rule|value|entry)(_.*)?|late_.*_(mean|se)|error_.*(mean|se|dt)"


def _own_variables(model: Model) -> dict[str, dict[str, Variable]]:
    """For each variable and each measure of a user's own, the arrays that it gives."""
    graph, found = graph_of(model), {}
    for name in sorted(graph.first_values.keys() - {"a"}):
        found[name] = _of_block(Block(name, variable_dims(graph, name), f"variable {name}"))
        found[name] |= _variable_tests(name)
    for name in measure_names(model)[1:]:
        if name not in LOSS_MEASURES or measure_dims(graph, name):
            found[name] = _of_measure(name, f"mean of {name}", measure_dims(graph, name))
    return found


def describe(
    name: str,
    axis_count: int,
    model: Model | None = None,
    observables: Mapping[str, str] | None = None,
) -> Variable:
    """A variable with fewer axes lacks the first of its dimensions: an ODE has no seed."""
    found = _VARIABLES.get(name) or _OF_CALLS.get(name)
    if observables and name in observables:
        found = Variable(_SEED_AND_TIME, observables[name])
    elif observables and (formula := observables.get(name.removesuffix("_ode"))):
        found = Variable(_SEED_AND_TIME, f"{formula}, for the ODE")
    if model and (model.equations or model.measures):
        found = next((each[name] for each in _own_variables(model).values() if name in each), found)
    assert found is not None, name
    return found._replace(dimensions=found.dimensions[len(found.dimensions) - axis_count :])


def _refuse_taken(
    groups: Iterable[Collection[str]], spell: Callable[[str], str], besides: Collection[str] = ()
) -> None:
    """The first of each group is a user's name, and the rest come with it."""
    taken = set(map(spell, [*_TAKEN, *besides]))
    for name, *others in groups:
        clashes = [x for x in (name, *others) if spell(x) in taken and not (x == "loss" and others)]
        if clashes or re.fullmatch(_TAKEN_FORMS, spell(name)):
            in_a_store = ", in any letter case, since some disks ignore case in a store's folders"
            case = in_a_store if spell is str.lower else ""
            raise ValueError(
                f"results use the name {[*clashes, name][0]} themselves{case}; choose another"
            )
        taken.update(map(spell, (name, *others)))


def _users_names(model: Model, observables: Collection[str]) -> list[Collection[str]]:
    alone = ([name] for name in (*(model.parameters or ()), *observables))
    return [*_own_variables(model).values(), *alone]


def check_model_names(
    model: Model, observables: Collection[str] | None = None, is_grid: bool = False
) -> None:
    """Refuse a user's names that results could not keep.

    A store, which gives its `observables`, may be on a file system that ignores letter case. A
    parameter has a folder there only if the store `is_grid`.
    """
    if not (model.equations or model.measures):
        return
    groups = _users_names(model, observables or ())
    _refuse_taken(groups, str, _OF_CALLS)
    if observables is not None:
        parameters = [] if is_grid else [[name] for name in model.parameters or ()]
        _refuse_taken([x for x in groups if x not in parameters], str.lower, _OF_CALLS)


def check_names_in_a_call(model: Model, observables: Collection[str]) -> None:
    check_observable_names(list(observables))
    _refuse_taken(_users_names(model, observables), str, _OF_CALLS)


def check_observable_names(new: Sequence[object]) -> None:
    """Refuse observables' names that are not safe in a store, a table or a Dataset."""
    for name in new:
        if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)):
            raise ValueError(
                f"{checks.short_repr(name)} is not a name: use up to 40 letters, digits and _, and "
                "begin with a letter"
            )
    _refuse_taken([[str(name)] for name in new], str.lower)


def column_meaning(name: str) -> str:
    """A column's long name."""
    if name in _COLUMNS:
        return _COLUMNS[name]
    if name.endswith("_se"):
        name = name.removesuffix("_se") + "'s standard error"
    return name.replace("_", " ")


def netcdf_attributes(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """netCDF has no true and false among its attributes, so they are 1 and 0."""
    return {key: int(x) if isinstance(x, bool) else x for key, x in values.items()}


def dataset(
    arrays: Mapping[str, Any],
    attrs: Mapping[str, Any],
    model: Model | None = None,
    observables: Mapping[str, str] | None = None,
) -> "xr.Dataset":
    import xarray as xr

    variables = {}
    for name, values in arrays.items():
        dimensions, meaning = describe(name, np.ndim(values), model, observables)
        variables[name] = xr.Variable(dimensions, values, {"long_name": meaning})
    coords = {name: variables.pop(name) for name in _COORDINATES if name in variables}
    result = xr.Dataset(variables, coords, netcdf_attributes(attrs))
    if "time" in result.indexes and not result.indexes["time"].is_unique:
        from sgdlimit.storage.repeated_times import RepeatedTimes

        return result.drop_indexes("time").set_xindex("time", RepeatedTimes)
    return result
