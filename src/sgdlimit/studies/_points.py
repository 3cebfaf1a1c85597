"""From the values that a grid's point is written with, to its model and its dimension."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from sgdlimit.problem.keys.keys import OPTIONS, gamma_for
from sgdlimit.problem.model import Model
from sgdlimit.studies._base import dimension
from sgdlimit.values import formulas
from sgdlimit.values.sweeps import PARAMETER, is_numeric, is_whole


class Point(NamedTuple):
    model: Model
    d: int
    start: dict[str, Any]
    labels: dict[str, float | str]  # Each formula, as `<key>_rule`.


def _number(key: str, formula: str, sizes: Mapping[str, int]) -> float:
    value = formulas.at(formula, sizes, -1e100 if key.startswith(PARAMETER) else 0)
    return max(1, round(value)) if is_whole(key) else value


def _sizes(written: Mapping[str, Any]) -> dict[str, int]:
    """p, k and any d. One may be a formula in the others."""
    waiting = {key: written[key] for key in formulas.SIZES if written[key] is not None}
    sizes: dict[str, Any] = {}
    while waiting:
        ready = [key for key, value in waiting.items() if formulas.needs(value) <= sizes.keys()]
        if not ready:
            raise ValueError(f"the formulas for {' and '.join(waiting)} go round in a circle")
        for key in ready:
            value = waiting.pop(key)
            sizes[key] = _number(key, value, sizes) if isinstance(value, str) else value
    return sizes


def resolve(written: Mapping[str, Any]) -> Point:
    """`written` has one value for each of a grid's keys, with None for one that is not given."""
    rules = {key: x for key, x in written.items() if isinstance(x, str) and is_numeric(key)}
    if written["d"] is None and any("d" in formulas.needs(rule) for rule in rules.values()):
        raise ValueError("powers of d need a list of d, not of dt; so does any formula in d")
    sizes = _sizes(written)
    values = {**written, **{key: _number(key, rule, sizes) for key, rule in rules.items()}}
    options: dict[str, Any] = {
        name: values.get(name) for name in ("p", "k", "noise", "activation", *OPTIONS)
    }
    options["parameters"] = {
        x.removeprefix(PARAMETER): y for x, y in values.items() if x.startswith(PARAMETER)
    }
    gamma = values["gamma"]
    if gamma is None:
        gamma = gamma_for(SimpleNamespace(**options), values["gamma_eff"], values["p"])
    model = Model(gamma=gamma, **options)
    if values["dt"] == 0:
        raise ValueError(f"dt must be above 0, and {written['dt']} is not")
    d = values["d"] or dimension(model.batch, model.gamma_eff, values["dt"])
    labels = {
        f"{key.removeprefix(PARAMETER)}_rule": formulas.label(rule) for key, rule in rules.items()
    }
    return Point(model, d, values["start"], {**labels})
