"""A case as plain data: to make it again, and to list and select it by its values."""

from collections.abc import Mapping, Sequence
from typing import Any

from sgdlimit.problem import starts
from sgdlimit.problem.keys import OPTIONS
from sgdlimit.problem.model import Model
from sgdlimit.problem.model import describe as describe_model
from sgdlimit.problem.model import reasons_outside_theorem as model_outside_theorem
from sgdlimit.problem.stored import needs_norm2_gradient, stored_model
from sgdlimit.runs.case import Case
from sgdlimit.runs.passage import Passage

APPROXIMATION = "paths of the diffusion limit, which only approximates SGD"
_NORM2_GRADIENT = "norm2_gradient"  # A step of version 0.2 lacked it, and so do those results.


def describe(case: Case) -> dict[str, Any]:
    return (
        case.identity.problem
        | case.identity.recording
        | {
            "steps": case.steps,
            "engine": case.engine,
            "device": case.device,
            "seeds": case.seeds,
            "keep": case.keep,
            "odes": case.odes,
            "predictions": case.predictions,
            "labels": case.labels,
        }
        | ({"looks": case.analyses} if case.analyses > 1 else {})
        | ({_NORM2_GRADIENT: True} if needs_norm2_gradient(case.model) else {})
    )


def described_model(data: Mapping[str, Any]) -> Model:
    """Return the model with which the case of this description was run."""
    return stored_model(data["model"], data.get(_NORM2_GRADIENT, False))


def from_description(data: dict[str, Any]) -> Case:
    objects: dict[str, Any] = {
        "model": described_model(data),
        "start": starts.from_description(data["start"]),
        "steps": tuple(data["steps"]),
        "odes": tuple(data["odes"]),
        "predictions": tuple(data.get("predictions", ())),
        "passage": Passage(**data["passage"]) if "passage" in data else None,
    }
    fields = {"analyses" if key == "looks" else key: value for key, value in data.items()}
    fields.pop(_NORM2_GRADIENT, None)
    return Case(**fields | objects)


def outside_theorem(case: Case) -> str:
    """What the theorem's hypotheses do not cover here, if anything."""
    reasons = model_outside_theorem(case.model)
    if "a" in case.start.variables:
        reasons.append("the start has a second layer")
    return ", ".join(reasons)


def model_parameters(model: Model) -> dict[str, Any]:
    """Its keywords, each as a number or as text."""
    plain: dict[str, Any] = {}
    for name in describe_model(model):
        value = getattr(model, name)
        plain[name] = value if isinstance(value, int | float) else str(value)
    if plain.pop("parameters", None):  # Each is listed as a key is.
        plain |= {x: y if isinstance(y, float) else str(y) for x, y in model.parameters.items()}
    if model.measures:
        plain["measures"] = ", ".join(model.measures)
    plain["gamma_eff"] = model.gamma_eff
    return plain


def with_defaults(listed: Mapping[str, Any]) -> dict[str, Any]:
    """A case's `parameters` have an option only where it is set. This adds the others."""
    defaults = {}
    for name, option in OPTIONS.items():
        implied = option.implied(listed["k"], listed["activation"])
        defaults[name] = str(implied) if isinstance(implied, tuple) else implied
    return defaults | {"replicate": 0} | dict(listed)


def parameter_rows(cases: Sequence[Case]) -> list[dict[str, Any]]:
    """The cases' parameters, in which an option that any of them sets has a value in each."""
    listed = [parameters(case) for case in cases]
    keys = dict.fromkeys(key for each in listed for key in each)
    return [{key: each.get(key) for key in keys} for each in map(with_defaults, listed)]


def parameters(case: Case) -> dict[str, Any]:
    """The plain values by which a case is listed and selected."""
    caveat = {} if case.backend.is_exact else {"approximation": APPROXIMATION}
    replicate = {"replicate": case.replicate} if case.replicate else {}
    return {
        "d": case.d,
        **model_parameters(case.model),
        "dt": case.dt,
        "start": case.start.name if isinstance(case.start, starts.Start) else "given",
        "engine": case.engine,
        "device": case.device,
        "outside_theorem": outside_theorem(case),
        **caveat,
        **replicate,
        **case.labels,
    }
