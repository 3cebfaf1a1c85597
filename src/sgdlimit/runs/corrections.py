"""Which results of the first release were wrong.

Its averages failed at jumps and at large norms, and its limits gave decay the wrong weight. Whether
that touched a case shows only in the numbers, so some of them are computed again and compared.
Its checkpoints also had another layout.
"""

import numpy as np

from sgdlimit.problem import algorithm
from sgdlimit.problem.state import BLOCKS, Arrays
from sgdlimit.runs import names
from sgdlimit.runs.case import Case
from sgdlimit.theory import effort
from sgdlimit.theory.risk import risk

_RISK_SHARE = 1e-3  # A risk that is off by more than this share, and this much more, was wrong.
_RISK_SLACK = 1e-8


def may_be_wrong(case: Case) -> bool:
    has_limits = any(ode in ("gradient_flow", "variance") for ode in case.odes)
    if case.is_compact or not case.backend.is_exact:
        return False
    return effort.is_sampled(case.model) or (has_limits and bool(algorithm.of(case.model).rules))


def is_of_first_release(arrays: Arrays) -> bool:
    """For the ODEs or a batch of a case that `may_be_wrong`."""
    if "ode/Q" in arrays:
        return "ode/risk_error" not in arrays
    return "runs/risk_error" not in arrays


def _blocks(arrays: Arrays, group: str) -> Arrays:
    paths = {block.name: f"{group}/{block.name}" for block in BLOCKS}
    return {name: arrays[path] for name, path in paths.items() if path in arrays}


def risks_hold(case: Case, old: Arrays, group: str, path: str) -> bool:
    """Whether the risks at `path` are those of the states in `group`."""
    right = risk(case.model, case.teacher_overlaps, _blocks(old, group)).value
    return bool(np.allclose(old[path], right, _RISK_SHARE, _RISK_SLACK, equal_nan=True))


def odes_hold(case: Case, old: Arrays, new: Arrays) -> bool:
    """Whether each old ODE is within the errors that were stated for it and for the new one."""
    for group in map(names.ode_group, case.odes):
        allowed = 2 * old[f"{group}/solver_error"] + new[f"{group}/solver_error"]
        for name, block in _blocks(new, group).items():
            if not np.allclose(old[f"{group}/{name}"], block, 1e-9, allowed, equal_nan=True):
                return False
        if not risks_hold(case, old, group, f"{group}/risk"):
            return False
    return True


def upgraded_checkpoint(case: Case, old: Arrays) -> Arrays:
    """The first release saved an engine's arrays in the engine's own order, not by run."""
    from sgdlimit.simd.dealing import by_row

    new = old | {"progress": old["position"]}
    for name in "state", "words":
        if case.device == "cuda":
            new[name] = old[name].T
        elif case.engine == "overlaps":
            new[name] = by_row(old[name], len(old["runs/risk"]))
    return new
