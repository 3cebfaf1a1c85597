"""The teacher-student model, and what the rest of the package asks about one.

A model is defined by *lines*, each of which is one equation, such as `f = mean(sigma(h))`. Its
arguments, called *keys*, choose the default lines, and the user may add or replace any. `graph_of`
joins them all into the *graph* that defines an SGD step. The base class holds the keys.

A model has no dimension d, except that its *spectrum*, the eigenvalues of the inputs' covariance,
may have been rounded to one. A *band* is the set of coordinates that share one eigenvalue.
"""

import dataclasses
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.problem import activations, schedules
from sgdlimit.problem.formulas import algebra, lines
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol
from sgdlimit.problem.keys import OPTIONS, ModelKeys, spectrum
from sgdlimit.problem.language import inputs, listing, probes, validation
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.language.graph import Graph


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model(ModelKeys):
    """A student that learns from a teacher, by one-pass SGD, by default on half the squared error.

    It is frozen, and takes only keywords. The manual's page on a model's keys has each
    option in full.

    Parameters
    ----------
    p, k
        The student's and the teacher's numbers of units.
    gamma
        The learning rate γ. The ODE's time is set by `gamma_eff`, which by default is γ/p.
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
        The samples in a step, and β in v ← βv + (the step) and w ← w + schedule·v.
    readout
        A network's output is the "mean" of its n units, their "sum", or with "sqrt" that over √n.
    schedule
        A factor on the learning rates, as a formula in alpha or t, or as a `Schedule`.
    spherical
        Whether each student is rescaled to the length √d after each step.
    equations
        Your own lines, or the path of their text file. Each replaces the default line of its name,
        or adds a name. `describe` lists the result, and the manual's page on equations has the
        language.
    parameters, measures
        Numbers or Schedules that the lines read, by their names; and the lines whose means results
        also hold.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=4, k=2, gamma=1, activation="x^2 - 1", batch=2)
    >>> model.gamma_eff, model.dt(1000)
    (0.125, 0.00025)
    """

    def __post_init__(self) -> None:
        # The text is kept as typed, for errors to quote, before the base class makes it canonical.
        typed = "" if self.equations is None else lines.load_text(self.equations)
        checks.set_frozen(self, equations=typed or None)
        super().__post_init__()
        if self.gamma:
            checks.positive("gamma", self.gamma)
        elif not self.gamma_second:
            raise ValueError("gamma must be above 0, unless gamma_second trains the second layer")
        # γ_eff uses gamma_second if γ is 0. Its square must neither overflow nor underflow.
        checks.real("gamma_eff", self.gamma_eff, minimum=1e-130, maximum=1e130)
        if self.momentum and not self.gamma:
            raise ValueError("momentum acts on the first layer, which gamma = 0 freezes")
        validation.check_model(self, typed)
        schedules.factors(self, alpha=np.zeros(1))  # This refuses a schedule that starts below 0.

    def describe(self) -> str:
        """List every line of equations that is in force, with the default ones.

        Returns
        -------
        str
            Each line comes after those that it reads. A notebook shows them typeset.

        Examples
        --------
        >>> import sgdlimit as sl
        >>> print(sl.Model(p=1, k=1, gamma=0.5, equations="f = h[0]; y0 = z1").describe())
        # p = 1, k = 1, gamma = 0.5, noise = 0
        y0 = z1
        y = y0 + sqrt(noise)*zeta
        f = h[0]
        loss = (y - f)^2/2
        dw = -gamma*grad(loss, h)
        risk = (y0 - f)^2
        """
        return listing.listing(self)


def _constant_decays(graph: Graph) -> list[Formula]:
    """Return the rates, in the parameters alone, at which a step shrinks either layer.

    The first layer's is the line `decay`, or else the first such term that it adds. The second
    layer's is the c of a term −c·a in the line `da`, which changes that layer.
    """
    rates = []
    if "decay" in graph:
        decay = graph.line("decay")
        terms = decay.operands if isinstance(decay, Call) and decay.name == "+" else ()
        for term in decay, *terms:
            if term.symbols <= graph.parameters.keys():
                rates.append(term)
                break
    if (da := graph.step.changes.get("a")) is not None and algebra.is_short(da):
        coefficients = algebra.summands(da, da.symbols - graph.parameters.keys())
        if (slope := coefficients.get((Symbol("a", da.size),))) is not None:
            rates.append(algebra.negative(slope))
    return rates


def check_dimension(model: Model, d: int) -> None:
    """Refuse a dimension at which one step's weight decay would take all of a weight away."""
    if rates := _constant_decays(graph_of(model)):
        largest = max(map(np.max, probes.evaluate(model, rates, inputs.parameters(model))))
        if largest >= d:
            name = "weight_decay" if largest == model.weight_decay else f"a decay of {largest:g}"
            raise ValueError(f"{name} must be below d = {d}, or a step erases the weights")


def bands(model: Model) -> spectrum.Bands:
    """Return the bands of the model's spectrum, or else one band of the eigenvalue 1."""
    return spectrum.bands(model.spectrum)


def mean_eigenvalue(model: Model) -> float:
    """Return the variance of an input's coordinate, averaged over the coordinates."""
    return float(bands(model).eigenvalues @ bands(model).shares)


def measures_need_bands(model: Model) -> bool:
    """Return whether the risk, or another line whose mean is recorded, needs each band's overlaps.

    The overlaps Q and M are inner products of the weights, with each band weighted by its
    eigenvalue. A student's squared length `norm2`, and the fields of an input that is shifted along
    the teachers, involve the unweighted ones, which only the bands can give.
    """
    if model.spectrum is None:
        return False
    graph = graph_of(model)
    unweighted = {x.name for x, overlap in graph.overlaps.items() if not overlap.is_weighted}
    return any(graph.line(name).symbols & {"norm2", *unweighted} for name in measure_names(model))


def should_keep_bands(model: Model, asked: object) -> bool:
    """Return whether results are to hold each band's overlaps: if the user `asked` for them with
    `bands`, or if a measure needs them."""
    if (is_asked := checks.flag("bands", asked)) and model.spectrum is None:
        raise ValueError("bands keeps each band of a spectrum, and the model has none")
    return is_asked or measures_need_bands(model)


def in_dimension(model: Model, d: int) -> Model:
    """Return the model with the bands that its spectrum has in dimension d."""
    if model.spectrum is None or model.spectrum.d == d:
        return model
    return dataclasses.replace(model, spectrum=model.spectrum.at(d))


def changed_options(model: Model) -> dict[str, Any]:
    """Return the keys after `activation` that are not at their defaults, with their values."""
    values = {name: getattr(model, name) for name in OPTIONS}
    return {name: value for name, value in values.items() if value != OPTIONS[name].default}


def describe(model: Model) -> dict[str, Any]:
    """Return the model's keywords as plain data. Cache keys and random streams depend on the model
    through this alone, so its form must not change."""
    description = {
        "p": model.p,
        "k": model.k,
        "gamma": model.gamma,
        "noise": model.noise,
        "activation": activations.describe(model.activation),
    }
    for name, value in changed_options(model).items():
        description[name] = OPTIONS[name].describe(value)
    return description


def reasons_outside_theorem(model: Model) -> list[str]:
    """Return a phrase for each of the model's keys that the convergence theorem does not cover."""
    reasons = [
        "the model has its own equations" if name == "equations" else f"{name} is set"
        for name in changed_options(model)
        if name not in ("parameters", "measures")
    ]
    if model.activation not in activations.LIPSCHITZ:
        reasons.append("σ is not known to be Lipschitz")
    return reasons
