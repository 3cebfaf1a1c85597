"""The names of a case's ODEs, predictions and distances, in the cache and in a store.

An array's path there is "group/name", such as "runs/distance_Q". A *block* is a named part of the
state: Q, M or a variable. The true ODE is called "full". Every other ODE, such as a limit or a
control, adds its own name as a suffix.
"""

# The groups of predicted fluctuations. A case has none of them, the first, or both.
PREDICTIONS = ("prediction", "prediction_no_feedback")


def _suffix(ode: str) -> str:
    return "" if ode == "full" else f"_{ode}"


def ode_group(ode: str) -> str:
    return f"ode{_suffix(ode)}"


def distance(block: str, ode: str) -> str:
    """Return the name of the runs' distance from this ODE, in one block at each record."""
    return f"distance_{block}{_suffix(ode)}"


def stated_error(block: str) -> str:
    """Return the name of the ODE's own numerical error in a block. Q and M share one."""
    return "overlap_error" if block in ("Q", "M") else f"{block}_error"


def peak(block: str) -> str:
    """Return the name of the runs' largest distance from the true ODE between two records."""
    return f"peak_{block}"
