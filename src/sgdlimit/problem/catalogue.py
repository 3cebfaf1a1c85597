"""Every part that has a file, and all of their options."""

from sgdlimit.problem.options import Choice, Eigenvalues, Option, OtherActivation
from sgdlimit.problem.parts import Loss, Part, Rule, Target, discover

TARGETS: dict[str, Target] = discover("sgdlimit.problem.targets")
LOSSES: dict[str, Loss] = discover("sgdlimit.problem.losses")
RULES: dict[str, Rule] = discover("sgdlimit.problem.rules")
PARTS: list[Part] = [*TARGETS.values(), *LOSSES.values(), *RULES.values()]

DEFAULT_TARGET = "network"
INPUTS = Choice(
    name="inputs",
    meaning="The inputs' coordinates: `gaussian`, `rademacher` or `uniform`.",
    default="gaussian",
    known=("gaussian", "rademacher", "uniform"),
)
SPECTRUM = Eigenvalues(
    name="spectrum",
    meaning="The eigenvalues of the inputs' covariance: a list of equal bands; a text or .npy "
    "file; `{values: …, shares: …}`; `{exponent: …, teacher_exponent: …, ratio: …}` for a power "
    "law; or `{eigenvalues: …, ratio: …}`.",
)
LOSS = Choice(
    name="loss",
    meaning=f"The loss: {', '.join(f'`{name}`' for name in LOSSES)}.",
    default="square",
    known=tuple(LOSSES),
)

# Released files list these in this order. Any other option follows them.
_FIRST = ("teacher_activation", "gamma_second", "weight_decay", "teacher_second", "inputs")


def _options() -> dict[str, Option]:
    found: dict[str, Option] = {INPUTS.name: INPUTS, LOSS.name: LOSS, SPECTRUM.name: SPECTRUM}
    for part in PARTS:
        for option in part.options:
            if option.name in found:
                raise ValueError(f"two parts have an option named {option.name}")
            found[option.name] = option
    return {name: found[name] for name in _FIRST} | found


OPTIONS = _options()
ACTIVATION_KEYS = (
    "activation",
    *(name for name, option in OPTIONS.items() if isinstance(option, OtherActivation)),
)
