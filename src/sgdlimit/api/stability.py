"""The states at which a model's ODE stands still."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.api import notices
from sgdlimit.api.arguments import GivenStart, checked_start, ode_name, shared_start
from sgdlimit.costs import refusals
from sgdlimit.problem import starts
from sgdlimit.problem.keys import OPTIONS, gamma_from_gamma_eff
from sgdlimit.problem.keys.options import Number
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts import AnyStart
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.runs import description, diagnostics
from sgdlimit.storage import variables
from sgdlimit.theory import sizes
from sgdlimit.theory.means import risk
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.stability import fixed_points as theory
from sgdlimit.theory.stability.branches import Branches
from sgdlimit.theory.stability.portraits import Portrait

_MOST_ENTRIES = 2500
_MOST_VALUES = 1000
_MOST_GUESSES = 10**5
_REAL_KEYS = (
    "gamma",
    "gamma_eff",
    "noise",
    *(x for x in OPTIONS if isinstance(OPTIONS[x], Number)),
)


def _require_few_entries(model: Model) -> None:
    if (entries := sizes.entry_count(model)) > _MOST_ENTRIES:
        raise ValueError(f"Q and M have {entries:,} entries; the limit is {_MOST_ENTRIES:,}")


def _arrays(model: Model, start: Overlaps, ode: str, point: theory.FixedPoint) -> dict[str, Any]:
    measured = risk.measures(model, risk.teacher_overlaps(model, start), point.blocks)
    error = max(point.error, *(float(np.max(each.error)) for each in measured.values()))
    found: dict[str, Any] = point.blocks | {name: each.value for name, each in measured.items()}
    return found | {
        "eigenvalue": point.eigenvalues,
        "eigenvalue_alpha": point.eigenvalues * term_weights(model, ode).time_of_alpha,
        "unstable": point.unstable,
        "solver_error": error,
        "eigenvalue_error": point.eigenvalue_error,
    }


def _diagnostics(point: Arrays) -> list[str]:
    return [
        diagnostics.large_error("the fixed point", float(point["solver_error"]), point["Q"]),
        diagnostics.large_error(
            "the eigenvalues",
            float(point["eigenvalue_error"]),
            point["eigenvalue"],
            diagnostics.LARGE_SHARE,
        ),
    ]


def fixed_point(
    model: Model, guess: GivenStart = "plateau", *, limit: str | None = None
) -> xr.Dataset:
    """Find one state at which the ODE stands still, and how stable it is.

    From a guess, it finds the point that Newton's method leads to, which may be a saddle. If that
    fails, it finds the point at which the ODE from the guess comes to rest.

    "plateau" is the textbook's saddle, on which all students are the same vector, or else a saddle
    at M = 0. Runs from a random start sit there only as γ_eff → 0. At a larger rate their students
    keep directions of their own, and `fixed_points` marks the point where they do sit.

    Parameters
    ----------
    model
        It must have no schedule.
    guess
        A start to search from, or "plateau", which has P = I.
    limit
        As in `drift`.

    Returns
    -------
    xarray.Dataset
        Its `Q`, `M` and `risk`, and each `eigenvalue` of Dψ there, by falling real part. Those are
        rates in t, and `eigenvalue_alpha` has them in α. `unstable` counts the growing ones.
        `solver_error` and `eigenvalue_error` cover the numerical errors.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> saddle = sl.fixed_point(sl.Model(p=2, k=2, gamma=2))
    >>> round(saddle.eigenvalue[0].item().real, 4)
    0.0343
    """
    is_plateau, ode = checks.known_spelling(guess, ["plateau"]), ode_name(limit, of_overlaps=True)
    start = checked_start(model, "random") if is_plateau else shared_start(model, guess)
    _require_few_entries(model)
    at = starts.at_infinite_d(start, model)
    found = theory.find_plateau(model, ode) if is_plateau else theory.find_near(model, at, ode)
    if found is None:
        where = "with identical students" if is_plateau else "near this guess, or along its ODE"
        raise ValueError(f"found no fixed point {where}; sl.fixed_points searches for all")
    if is_plateau and not found.unstable:
        notices.warn("this model has no plateau: its symmetric fixed point is stable")
    arrays = _arrays(model, at, ode, found)
    notices.warn(*_diagnostics(arrays))
    return variables.dataset(arrays | {"P": at.P}, description.model_parameters(model), model)


def _key_and_values(model: Model, over: Any) -> tuple[str, Array]:
    if not isinstance(over, Mapping) or len(over) != 1:
        raise ValueError("over must give the values of one key, as in {'gamma': [1, 2, 3]}")
    ((name, given),) = over.items()
    known = [*(model.parameters or ()), *_REAL_KEYS]
    key = checks.choice("key to follow the points along", name, known)
    values = checks.finite_array(f"the values of {key}", given, 1, _MOST_VALUES)
    if len(np.unique(values)) < len(values):
        raise ValueError(f"the values of {key} have one twice")
    return key, values


def _with_value(model: Model, key: str, value: float) -> Model:
    if key == "gamma_eff":
        return dataclasses.replace(model, gamma=gamma_from_gamma_eff(model, value, model.p))
    changes: dict[str, Any] = {key: value}
    if key not in _REAL_KEYS:
        changes = {"parameters": {**model.parameters, key: value}}
    return dataclasses.replace(model, **changes)


def _portraits(
    model_at: Callable[[float], Model], values: Array, start: AnyStart, ode: str
) -> Branches:
    """If one of the models holds the second layer in its state, they all do."""
    models = [model_at(value) for value in values]
    if len({"a" in starts.initial_variables(start, model) for model in models}) > 1:
        start = starts.from_description(starts.describe(start) | {"a": [1] * models[0].p})
    first = starts.at_infinite_d(start, models[0])
    return Branches(lambda value: Portrait(model_at(value), first, ode), sorted(values.tolist()))


def _table(branches: Branches, ode: str) -> tuple[Arrays, Arrays]:
    """Arrays over (point, the key's sorted values, …), and one point's own."""
    cells: dict[tuple[int, int], dict[str, Any]] = {}
    for number, branch in enumerate(branches.point_indices):
        for place, index in branch.items():
            portrait = branches.portraits[place]
            arrays = _arrays(portrait.drift.model, portrait.start, ode, portrait.points[index])
            cells[number, place] = arrays | {"reached": branches.reached[place] == index}
    if not cells:
        raise ValueError("found no fixed point: the ODE of this model may never stand still")
    notices.warn(
        max((reason for cell in cells.values() for reason in _diagnostics(cell)), key=bool)
    )
    largest = max(cells.values(), key=lambda cell: len(cell["eigenvalue"]))
    leading = len(branches.point_indices), len(branches.portraits)
    table: Arrays = {}
    for name, example in largest.items():
        missing = False if name == "reached" else np.nan * np.asarray(example).flat[0]
        table[name] = np.full((*leading, *np.shape(example)), missing)
        for where, cell in cells.items():
            entries: Any = *where, *map(slice, np.shape(cell[name]))
            table[name][entries] = cell[name]
    return table, largest


def fixed_points(
    model: Model,
    start: GivenStart = "random",
    *,
    over: Mapping[str, ArrayLike] | None = None,
    limit: str | None = None,
    guesses: int = 100,
) -> xr.Dataset:
    """Search for the distinct states at which the ODE stands still, with their stability.

    Points that a symmetry of the model turns into each other count as one, and so does a continuum
    of points with one risk. It is a search from many guesses, so it can miss a point.

    Parameters
    ----------
    model
        It must have no schedule.
    start
        It gives P, and the runs whose point is marked. A random one is taken at d = ∞.
    over
        The values of one real key or parameter, along which each point is followed.
    limit
        As in `drift`.
    guesses
        The least number that a search tries. It goes on while it still finds new points.

    Returns
    -------
    xarray.Dataset
        What `fixed_point` gives, over `point`, by rising risk. `reached` marks the point at which
        runs from the start first sit, for a time that grows with d. With `over`, that key is a
        dimension too. A point keeps its index along it, and is NaN where it does not exist. The
        order is then that of the key's least value at which each exists, and of the risk there.
        `born_at` and `ends_at` give the values at which it meets another point, and `born_from` and
        `ends_on` name that point.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> points = sl.fixed_points(sl.Model(p=2, k=2, gamma=1.5, readout="sum"))
    >>> plateau = points.sel(point=points.reached)
    >>> round(plateau.risk.item(), 4), plateau.unstable.item()
    (0.0693, 1)
    """
    start, ode = checked_start(model, start), ode_name(limit, of_overlaps=True)
    key, values = _key_and_values(model, {"noise": model.noise} if over is None else over)
    guesses = checks.integer("guesses", guesses, maximum=_MOST_GUESSES)
    _require_few_entries(model)
    refusals.require_search(model, guesses, len(values))
    branches = _portraits(lambda value: _with_value(model, key, value), values, start, ode)
    with notices.progress("search") as report:
        if not branches.search(guesses, report):
            notices.warn("the search was still finding new points when it ended; raise guesses")
    table, example = _table(branches, ode)
    if None in branches.reached:
        some = "" if over is None else f" for some values of {key}"
        notices.warn(f"the ODE from the start does not come to rest{some}, so no point is marked")

    first, *others = (description.model_parameters(x.drift.model) for x in branches.portraits)
    attrs = {x: y for x, y in first.items() if all(other.get(x) == y for other in others)}
    found = variables.dataset({"P": starts.teacher_overlaps(start, model)}, attrs, model)
    for name, array in table.items():
        dimensions, meaning = variables.describe(name, np.ndim(example[name]), model)
        in_order = array[:, values.argsort().argsort()]
        found[name] = ("point", key, *dimensions), in_order, {"long_name": meaning}
    found = found.assign_coords(point=np.arange(len(branches.point_indices)))
    if over is None:
        return found.squeeze(key).assign(unstable=found.unstable.squeeze(key).astype(int))
    found = found.assign_coords(branches.ends())
    return found.assign_coords({key: (key, values, {"long_name": variables.column_meaning(key)})})
