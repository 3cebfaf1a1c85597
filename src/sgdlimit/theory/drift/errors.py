"""The numerical error of the drift ψ at one state."""

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import Drift


def largest_error(drift: Drift, state: Array, t: float = 0) -> float:
    """Return the largest error of any entry of ψ."""
    return float(drift.entry_errors(state, t).max())
