"""The teacher-student model and its time scale."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, TypeVar

from sgdlimit import checks
from sgdlimit.problem import activations, spectrum
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.catalogue import LOSSES, OPTIONS, PARTS, RULES
from sgdlimit.problem.update import Update

T = TypeVar("T")


def _with_a_field_for_each_option(cls: type[T]) -> type[T]:
    for option in OPTIONS.values():
        cls.__annotations__[option.name] = Any
        setattr(cls, option.name, option.default)
    return cls


@dataclasses.dataclass(frozen=True, kw_only=True)
@_with_a_field_for_each_option
class Model:
    """A student that learns from a teacher, by one-pass SGD on ½E², where E is the residual.

    It is frozen, and takes only keywords. The manual's pages on variants and tasks have each
    option in full.

    Parameters
    ----------
    p, k
        The student's and the teacher's numbers of units.
    gamma
        The learning rate γ.
    noise
        The variance Δ of the noise on the labels.
    activation, teacher_activation
        σ, as a name, a formula in x or an `Activation`. "erf" is erf(x/√2). By default the teacher
        has the student's.
    gamma_second, teacher_second
        The learning rate of the student's second layer, and the teacher's second layer.
    weight_decay
        Each step takes this, over d, of the weights away.
    inputs, spectrum
        "gaussian", "rademacher" or "uniform" coordinates, and their `Spectrum`.
    target, loss
        A formula for the label, in z1 to zk and zeta; and "square", "correlation" or "logistic".
    batch, momentum
        The samples in a step, and β in v ← βv + (the step).
    readout
        A network's output is the "mean" of its n units, their "sum", or with "sqrt" that over √n.
    schedule
        A factor on the learning rates, as a formula in alpha or t.
    spherical
        Whether each student is rescaled to the length √d after each step.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=4, k=2, gamma=1, activation="x^2 - 1", batch=2)
    >>> model.gamma_eff, model.dt(1000)
    (0.125, 0.00025)
    """

    p: int
    k: int
    gamma: float
    noise: float = 0.0
    activation: AnyActivation = "erf"

    if TYPE_CHECKING:  # A type checker cannot see the options' fields.

        def __init__(
            self,
            *,
            p: int,
            k: int,
            gamma: float,
            noise: float = ...,
            activation: AnyActivation = ...,
            **options: Any,
        ) -> None: ...

        def __getattr__(self, option: str) -> Any: ...

    def __post_init__(self) -> None:
        checks.set_frozen(
            self,
            p=checks.whole("p", self.p),
            k=checks.whole("k", self.k),
            gamma=checks.real("gamma", self.gamma, 0),
            noise=checks.real("noise", self.noise, 0),
            activation=activations.checked("activation", self.activation),
        )
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value is not option.default:
                checks.set_frozen(self, **{name: option.checked(value, self.k, self.activation)})
        if self.gamma:
            checks.real("gamma", self.gamma, 1e-100)
        elif not update(self).second_gamma:
            raise ValueError("gamma must be above 0, unless gamma_second trains the second layer")
        checks.real("gamma_eff", self.gamma_eff, 1e-130, 1e130)
        for part in PARTS:
            if part.check_model and (part.is_set(self) or part is LOSSES[self.loss]):
                part.check_model(self)
        from sgdlimit.problem import soundness  # It needs this module.

        soundness.check_model(self)

    @functools.cached_property
    def gamma_eff(self) -> float:
        """The effective learning rate g is γ/p, or in general cγ/(b(1 − β)), for the readout's
        factor c, the batch b and the momentum β. If γ is 0, `gamma_second` takes its place."""
        form = update(self)
        return form.effective_rate(self.gamma or form.second_gamma, self.p)

    def dt(self, d: int) -> float:
        """The time δt = b·max(g, g²)/d that one step takes in dimension `d`."""
        return update(self).samples * time_of_alpha(self) / checks.whole("d", d)


def update_of(options: Any) -> Update:
    """For anything that has the model's options as attributes."""
    form = Update()
    for rule in RULES.values():
        if rule.update and rule.is_set(options):
            form = rule.update(options, form)
    return form


@functools.lru_cache(maxsize=1024)
def update(model: Model) -> Update:
    return update_of(model)


def bands(model: Model) -> spectrum.Bands:
    return spectrum.bands(model.spectrum)


def kept_bands(model: Model, asked: object) -> bool:
    """Whether results are to hold each band's overlaps."""
    if (kept := checks.flag("bands", asked)) and model.spectrum is None:
        raise ValueError("bands keeps each band of a spectrum, and the model has none")
    return kept


def in_dimension(model: Model, d: int) -> Model:
    """The model with the bands that its spectrum has in this dimension."""
    if model.spectrum is None or model.spectrum.d == d:
        return model
    changes: dict[str, Any] = {"spectrum": model.spectrum.at(d)}
    return dataclasses.replace(model, **changes)


def time_of_alpha(model: Model) -> float:
    """The time t that d samples take."""
    return max(model.gamma_eff, model.gamma_eff**2)


def variants(model: Model) -> dict[str, Any]:
    """The options that are not at their defaults."""
    values = {name: getattr(model, name) for name in OPTIONS}
    return {name: value for name, value in values.items() if value != OPTIONS[name].default}


def describe(model: Model) -> dict[str, Any]:
    """The model's keywords as plain data. They are all that its keys and streams depend on."""
    description = {
        "p": model.p,
        "k": model.k,
        "gamma": model.gamma,
        "noise": model.noise,
        "activation": activations.describe(model.activation),
    }
    for name, value in variants(model).items():
        description[name] = OPTIONS[name].described(value)
    return description
