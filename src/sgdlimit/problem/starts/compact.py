"""States whose students are of a few *kinds*, within which they are alike. Q is then small.

`kind` is each student's. `Q_own` is Q_jj for each kind, and `Q_between` is Q_jl for two different
students of each pair of kinds. All but `kind` may have leading axes, such as time.
"""

import numpy as np

from sgdlimit.problem.state import Array, Arrays

PARTS = ("Q_between", "Q_own", "kind")


def at(state: Arrays, index: int | slice | Array) -> Arrays:
    """Some of the first leading axis. Any state may be given."""
    return {name: x if name == "kind" else x[index] for name, x in state.items()}


def whole(state: Arrays) -> Arrays:
    """The state with its whole Q. One that has it already is left as it is."""
    if "Q" in state:
        return state
    kind, own = state["kind"], np.arange(len(state["kind"]))
    Q = state["Q_between"].take(kind, axis=-1).take(kind, axis=-2)
    Q[..., own, own] = state["Q_own"][..., kind]
    return {"Q": Q} | {name: x for name, x in state.items() if name not in PARTS}


def distance(Q: Array, state: Arrays) -> Array:
    """The largest entry of |Q − the state's Q|, which is never written out."""
    kind, largest = state["kind"], np.zeros(Q.shape[:-2])
    for each in range(state["Q_own"].shape[-1]):
        rows = np.flatnonzero(kind == each)
        gaps = Q[..., rows, :]
        gaps -= state["Q_between"][..., each : each + 1, :].take(kind, axis=-1)
        gaps[..., np.arange(len(rows)), rows] = Q[..., rows, rows] - state["Q_own"][..., each, None]
        largest = np.maximum(largest, np.abs(gaps, out=gaps).max(axis=(-2, -1)))
    return largest
