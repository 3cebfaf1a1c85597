"""An observable is a user's formula in Q, M, P, each band's overlaps and the variables, which gives
one number for a state."""

import functools
import re
from collections.abc import Iterable, Mapping

import numpy as np

from sgdlimit import checks
from sgdlimit.problem import model as models
from sgdlimit.problem import starts
from sgdlimit.problem.formulas import matrices, printing, syntax
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import BAND_BLOCKS, Array, Arrays

MAX_OBSERVABLES = 100  # In a study or a call.
_BAND_NAMES = [block.name for block in BAND_BLOCKS]


@functools.lru_cache(maxsize=256)
def _parsed(typed: str, variables: tuple[str, ...]) -> Formula:
    names = tuple(dict.fromkeys(["Q", "M", "P", "a", *_BAND_NAMES, *variables]))
    return syntax.parse("the observable", typed, names, syntax.MATRICES)


def canonical_text(value: object, variables: Iterable[str] = ()) -> str:
    typed = checks.instance("an observable", value, str, "a formula, such as trace(Q) or M[0,0]")
    return printing.as_text(_parsed(typed, tuple(variables)))


def read_bands(formulas: Mapping[str, str]) -> bool:
    """Return whether any of these observables, in their one spelling, reads a band's overlaps."""
    words = (word for formula in formulas.values() for word in re.findall(r"\w+", formula))
    return any(word in _BAND_NAMES for word in words)


def kept_bands(model: Model, asked: object, formulas: Mapping[str, str]) -> bool:
    """Return whether results with these observables are to hold each band's overlaps."""
    return models.should_keep_bands(model, asked) or (
        model.spectrum is not None and read_bands(formulas)
    )


def evaluate(formula: str, model: Model, P: Array, state: Arrays) -> Array:
    """The observable, over the leading axes of the state's blocks. It is infinite for a state that
    has diverged."""
    leading, variables = state["M"].shape[:-2], tuple(graph_of(model).first_values)
    values = {"P": P[None], "a": np.ones((1, model.p))}
    for name in state.keys() & {"Q", "M", *_BAND_NAMES, *variables}:
        values[name] = state[name].reshape(-1, *state[name].shape[len(leading) :])
    parsed = _parsed(formula, variables)
    if lacking := sorted(parsed.symbols - values.keys() & set(_BAND_NAMES)):
        raise ValueError(f"{lacking[0]} needs a model with a spectrum, and states with its bands")
    found = matrices.evaluate(parsed, values)
    if found.ndim > 1:
        raise ValueError("it must give one number; take an entry, or a sum, mean, max or trace")
    return np.where(np.isfinite(values["Q"][:, 0, 0]), found, np.inf).reshape(leading)


def check(formula: str, model: Model) -> None:
    """Refuse one that does not fit the model's sizes."""
    p, k = model.p, model.k
    state = {"Q": np.broadcast_to(0.0, (p, p)), "M": np.broadcast_to(0.0, (p, k))}
    state |= starts.initial_variables(starts.Start("fixed"), model)
    if model.spectrum is not None:
        count = len(models.bands(model).shares)
        state |= {f"{x}_band": np.broadcast_to(0.0, (count, *state[x].shape)) for x in "QM"}
    try:
        evaluate(formula, model, np.eye(k), state)
    except ValueError as error:
        raise ValueError(f"the observable {formula}, at p = {p} and k = {k}: {error}") from None
