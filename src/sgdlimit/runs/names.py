"""What a case's ODEs, predictions and distances are called in the cache and in a store."""

PREDICTIONS = ("prediction", "prediction_no_feedback")  # A case has none, the first, or both.


def _ending(ode: str) -> str:
    return "" if ode == "full" else f"_{ode}"


def ode_group(ode: str) -> str:
    return f"ode{_ending(ode)}"


def distance(block: str, ode: str) -> str:
    return f"distance_{block}{_ending(ode)}"


def stated_error(block: str) -> str:
    """The name of the ODE's own error in Q, in M or in a variable."""
    return "overlap_error" if block in ("Q", "M") else f"{block}_error"


def peak(block: str) -> str:
    return f"peak_{block}"
