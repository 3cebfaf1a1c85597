"""Choosing a study's cases by the values of their parameters."""

import contextlib
import json
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.problem import activations, starts
from sgdlimit.problem.activations import Activation
from sgdlimit.problem.keys import OPTIONS, spectrum, tables
from sgdlimit.problem.keys.options import (
    Boolean,
    Eigenvalues,
    Equations,
    FormulaOf,
    OtherActivation,
    PerTeacher,
)
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.runs.description import with_defaults

_MOST_VALUES = 100_000


def _is_a_row(key: str) -> bool:
    return isinstance(OPTIONS.get(key), PerTeacher)


def _is_an_activation(key: str) -> bool:
    return key == "activation" or isinstance(OPTIONS.get(key), OtherActivation)


def _alternatives(key: str, wanted: Any) -> list[Any]:
    """The one value, or each of several, in the form that a case lists it in."""
    values = checks.as_list(key, wanted, _MOST_VALUES)
    is_a_list = _is_a_row(key) or isinstance(OPTIONS.get(key), Eigenvalues)
    if isinstance(wanted, Mapping):
        values = [wanted]
    if is_a_list and values and all(isinstance(x, numbers.Real) for x in values):
        values = [values]
    if not values:
        raise ValueError(f"{key} must hold at least one value")
    return [value if key == "start" else _as_listed(key, value) for value in values]


def _as_listed(key: str, value: Any) -> Any:
    if isinstance(value, Activation):
        return str(value)
    if tables.is_a_table(value):
        return str(tables.as_schedule(value))
    option = OPTIONS.get(key)
    if isinstance(option, Eigenvalues) and not isinstance(value, str | None):
        return str(spectrum.as_spectrum(value))
    if isinstance(option, Boolean) and value is not None:
        return checks.flag(key, value.item() if getattr(value, "shape", None) == () else value)
    with contextlib.suppress(ValueError):  # A formula has one spelling.
        if isinstance(value, str) and _is_an_activation(key):
            return activations.canonical(key, value)
        if isinstance(option, FormulaOf | Equations):
            return option.canonical(value)
    if value is None or isinstance(value, str):
        return value
    if _is_a_row(key):
        return str(tuple(checks.finite_array(key, value, 1).tolist()))
    if getattr(value, "shape", None) == ():  # One value of NumPy's, or of xarray's.
        value = value.item()
    return value if isinstance(value, str) else checks.real(key, value, -1e300, 1e300)


def _equal(have: Any, want: Any) -> bool:
    if isinstance(have, float) and isinstance(want, float):
        return math.isclose(have, want, rel_tol=1e-9)
    if isinstance(have, str) and isinstance(want, str):
        return have.casefold() == want.casefold()
    return bool(have == want)


def _equal_in_single_precision(have: Any, want: Any) -> bool:
    """Whether one of them is the other, rounded to a float32."""
    if not (isinstance(have, float) and isinstance(want, float)):
        return False
    with np.errstate(over="ignore"):
        return float(np.float32(have)) == want or float(np.float32(want)) == have


def _start(wanted: Any, there: Collection[str]) -> Any:
    """A study that sweeps the start lists it by its label, and any other by its name."""
    if not isinstance(wanted, starts.Start | Overlaps):
        return _as_listed("start", wanted)
    if len(there) > 1 or starts.label(wanted) in there:
        return starts.label(wanted)
    return wanted.name if isinstance(wanted, starts.Start) else "given"


def matching_cases(attrs: Mapping[Any, Any], wanted: Mapping[str, Any]) -> list[str]:
    """The cases whose parameters have the wanted values, or one of a list of them.

    None is wanted of a case that does not set the parameter.
    """
    listed: dict[str, dict[str, Any]] = json.loads(attrs["cases"])
    cases = {name: with_defaults(case) for name, case in listed.items()}
    known = list(dict.fromkeys(key for case in cases.values() for key in case))
    for given, values in wanted.items():
        key = checks.choice("parameter", given, known)
        chosen = set()
        for want in _alternatives(key, values):
            if key == "start":
                want = _start(want, {case["start"] for case in listed.values()})
            if want is None:
                found = [name for name in cases if key not in listed[name]]
            else:
                found = [name for name, case in cases.items() if _equal(case.get(key), want)]
            found = found or [
                name for name, x in cases.items() if _equal_in_single_precision(x.get(key), want)
            ]
            if not found:
                there = sorted({case[key] for case in cases.values() if case.get(key) is not None})
                shown = f"{want:.12g}" if isinstance(want, float) else checks.short_repr(want)
                raise ValueError(f"no case has {key} = {shown}; those left have {there}")
            chosen.update(found)
        cases = {name: case for name, case in cases.items() if name in chosen}
    return list(cases)
