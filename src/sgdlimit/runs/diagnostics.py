"""Reasons not to trust a number.

The API warns of a stated error that is large, and refuses a number that could be wrong by more than
its stated error. Either makes a claim inconclusive. Each function gives its reason, or "" if there
is none.
"""

from collections.abc import Callable

import numpy as np

from sgdlimit.problem import starts
from sgdlimit.problem.keys import spectrum
from sgdlimit.problem.language import graph
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts import soundness
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.theory import time_scales
from sgdlimit.theory.means import recognition

# The error of an ODE, a drift or a fixed point is large past this share of its size, or of 1.
LARGE_ERROR = 1e-3
_LARGE_RISK_ERROR = 1e-6  # The same limit for a run's risk between two networks.
_LARGE_STEP_ERROR = 1e-2
LARGE_SHARE = 1 / 20  # The most that a numerical error may be, over the quantity measured.
_LONG_STEP = 4  # Times the longest δt of the limit, at which that is a few percent off.
_ROUNDING = np.finfo(float).eps / 2


def _size(values: Array | float) -> float:
    """The largest of them and 1. Those after a divergence do not count."""
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=1.0))


def large_error(what: str, error: float, values: Array | float, most: float = LARGE_ERROR) -> str:
    if error <= most * _size(values):
        return ""
    return f"the numerical error of {what} may be as large as {error:.2g}"


def rough_risk(model: Model, error: float, risks: Array) -> str:
    most = _LARGE_RISK_ERROR if recognition.has_network_risk(model) else LARGE_ERROR
    return large_error("the risk", error, risks, most)


def rough_steps(step_error: float) -> str:
    if step_error <= _LARGE_STEP_ERROR:
        return ""
    return f"the diffusion's step leaves a mean error of {step_error:.2g}; lower diffusion_step"


def large_ode_error(solver_error: float, measured_error: float) -> str:
    if solver_error > LARGE_SHARE * measured_error:
        return "the ODE's own error is over a twentieth of the error that was measured; raise dt"
    return ""


def rounding(case: Case) -> str:
    """After n steps, SGD is about δt·√n from its ODE. Rounding adds ε·√n at random, and it drops
    the share ε/δt of the steps that are too small for it, which adds up to n·ε²/δt."""
    steps = case.steps[-1]
    if steps == 0 or case.dt > 1e-6 or not case.backend.is_exact:
        return ""
    lengths = [case.teacher_overlaps, case.first_overlaps(0).Q]
    ratio = _ROUNDING * max(map(_size, lengths)) / case.dt
    share = ratio + np.sqrt(steps) * ratio * min(ratio, 1)
    if share * np.sqrt(case.model.batch) <= LARGE_SHARE:
        return ""
    return (
        f"a step of δt = {case.dt:.2g} is so near the rounding of the overlaps that rounding may "
        "be a large part of the distance from the ODE; lower d, or use the engine 'diffusion'"
    )


def long_steps(model: Model, d: int, horizon: float, approximation: str) -> str:
    """Why δt is too long for an approximation that is made for small steps."""
    most = _LONG_STEP * time_scales.longest_dt(model, horizon)
    if model.dt(d) <= most:
        return ""
    advice = f"raise d to {d * model.dt(d) / most:.3g}"
    if spectrum.is_power_law(model.spectrum):
        advice = "lower gamma, since a power law's largest eigenvalue grows with d"
    return (
        f"{approximation} holds only for small steps, which for this model means δt up to "
        f"{most:.2g}, not {model.dt(d):.2g}; {advice}"
    )


def reason_not_to_run(case: Case) -> str:
    """Why its runs should not even be made."""
    if case.backend.is_exact:
        return rounding(case) if case.odes else ""
    reason = long_steps(case.model, case.d, case.time[-1], "the diffusion")
    return reason and f"{reason}, or use an exact engine"


def parted_students(case: Case, kept_Q: Callable[[], Array]) -> str:
    if case.has_random_start or not graph.treats_students_alike(graph_of(case.model)):
        return ""
    variables = starts.initial_variables(case.start, case.model)
    pairs = soundness.identical_students(case.first_overlaps(0).Q, variables)
    if pairs.any() and soundness.is_any_pair_apart(kept_Q(), pairs):
        return (
            "students that start identical stay so under SGD, but rounding has parted them; start "
            "them slightly apart, or stop sooner"
        )
    return ""
