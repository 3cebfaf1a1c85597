"""An observable is a user's formula in Q, M, P and a, which gives one number for a state."""

import functools

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.formulas import matrices, syntax, text
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays


@functools.lru_cache(maxsize=256)
def _parsed(typed: str) -> Formula:
    return syntax.parse("the observable", typed, ("Q", "M", "P", "a"), syntax.MATRICES)


def spelling(value: object) -> str:
    typed = checks.instance("an observable", value, str, "a formula, such as trace(Q) or M[0,0]")
    return text.written(_parsed(typed))


def evaluate(formula: str, P: Array, state: Arrays) -> Array:
    """The observable, over the leading axes of the state's blocks. It is infinite for a state that
    has diverged."""
    *leading, p, k = state["M"].shape
    values = {
        "Q": state["Q"].reshape(-1, p, p),
        "M": state["M"].reshape(-1, p, k),
        "P": P[None],
        "a": state.get("a", np.ones(p)).reshape(-1, p),
    }
    found = matrices.evaluate(_parsed(formula), values)
    if found.ndim > 1:
        raise ValueError("it must give one number; take an entry, or a sum, mean, max or trace")
    return np.where(np.isfinite(values["Q"][:, 0, 0]), found, np.inf).reshape(leading)


def check(formula: str, model: Model) -> None:
    """Refuse one that does not fit the model's sizes."""
    p, k = model.p, model.k
    state = {"Q": np.broadcast_to(0.0, (p, p)), "M": np.broadcast_to(0.0, (p, k))}
    try:
        evaluate(formula, np.eye(k), state)
    except ValueError as error:
        raise ValueError(f"the observable {formula}, at p = {p} and k = {k}: {error}") from None
