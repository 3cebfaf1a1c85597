"""Which parts a model's step is made of, and what follows from them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sgdlimit.problem import activations, catalogue
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas import labels, text
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.model import Model, update, variants
from sgdlimit.problem.parts import Loss, Part, Rule, Target
from sgdlimit.problem.state import Array
from sgdlimit.problem.update import Update
from sgdlimit.simd.elementwise import Value


@dataclass(frozen=True)
class Algorithm:
    """All that a compiled step depends on. It holds no number, so many models share one."""

    student: AnyActivation
    teacher: AnyActivation
    target_name: str
    formula: Formula | None  # The target's, if it is one.
    loss_name: str
    rule_names: tuple[str, ...]
    decays: bool
    on_sphere: bool

    @property
    def target(self) -> Target:
        return catalogue.TARGETS[self.target_name]

    @property
    def loss(self) -> Loss:
        return catalogue.LOSSES[self.loss_name]

    @property
    def rules(self) -> list[Rule]:
        return [catalogue.RULES[name] for name in self.rule_names]

    @property
    def parts(self) -> list[Part]:
        return [self.target, self.loss, *self.rules]

    @property
    def words(self) -> tuple[AnyActivation | bool, ...]:
        """What names its compiled kernels."""
        formula = text.written(self.formula) if self.formula else ""
        parts = self.target_name, formula, self.loss_name, *self.rule_names
        return self.student, self.teacher, *parts, self.decays, self.on_sphere

    def label(self, in_kernels: bool) -> Callable[..., Value]:
        """The target's function, for compiled code or for NumPy's arrays."""
        if self.formula is None:
            assert self.target.label is not None
            return self.target.label
        return labels.in_kernels(self.formula) if in_kernels else labels.on_arrays(self.formula)

    @property
    def has_network_risk(self) -> bool:
        """Whether the risk is the gap between two networks' outputs, and is the only measure."""
        return self.target.is_network and self.loss.prediction == "x" and not self.loss.measures

    @property
    def is_scheduled(self) -> bool:
        return any(rule.schedule for rule in self.rules)

    @property
    def trains_second_layer(self) -> bool:
        return any(rule.second_layer for rule in self.rules)

    @property
    def is_plain(self) -> bool:
        """Whether E is a weighted sum of activations plus noise, so that every mean of the step
        follows from the activations' Gaussian averages."""
        if any(rule.residual for rule in self.rules):
            return False
        if any(rule.second_layer and not rule.second_layer_drift for rule in self.rules):
            return False
        return self.target.is_network and self.loss.output_weight is not None


@functools.lru_cache(maxsize=1024)
def of(model: Model) -> Algorithm:
    targets = [name for name, target in catalogue.TARGETS.items() if target.is_set(model)]
    if len(targets) > 1:
        options = (option.name for name in targets for option in catalogue.TARGETS[name].options)
        given = " and ".join(name for name in options if name in variants(model))
        raise ValueError(f"{given} belong to two targets, and a model has one")
    name = targets[0] if targets else catalogue.DEFAULT_TARGET
    target, form = catalogue.TARGETS[name], update(model)
    return Algorithm(
        student=model.activation,
        teacher=target.activation(model),
        target_name=name,
        formula=target.formula(model) if target.formula else None,
        loss_name=model.loss,
        rule_names=tuple(name for name, rule in catalogue.RULES.items() if rule.is_set(model)),
        decays=form.decay > 0,
        on_sphere=form.on_sphere,
    )


def check(model: Model, d: int) -> None:
    """Refuse a dimension that one of the model's parts cannot run in."""
    for part in of(model).parts:
        if part.check:
            part.check(model, d)


def target_table(model: Model) -> Array:
    """The numbers that the target's `label` takes. A network's are its second layer."""
    return np.array(of(model).target.table(model), dtype=float)


def decay_rate(model: Model) -> float:
    """A step takes this, over d, of every trained weight away."""
    return update(model).decay


def options_behind(model: Model, changed: Callable[[Update], bool]) -> list[str]:
    """The options whose rules, each alone, give an update that is `changed`."""
    rules = (
        rule for rule in of(model).rules if rule.update and changed(rule.update(model, Update()))
    )
    return [option.name for rule in rules for option in rule.options]


def has_second_layer(model: Model) -> bool:
    """Whether the model's state holds the student's second layer, from any start."""
    shown = any(catalogue.OPTIONS[name].shows_second_layer for name in variants(model))
    return shown or of(model).trains_second_layer


def outside_theorem(model: Model) -> list[str]:
    """What the theorem's hypotheses do not cover in this model."""
    covered = {
        option.name for part in of(model).parts if part.in_theorem for option in part.options
    }
    if of(model).loss.in_theorem:
        covered.add(catalogue.LOSS.name)
    reasons = [f"{name} is set" for name in variants(model) if name not in covered]
    if model.activation not in activations.LIPSCHITZ:
        reasons.append("σ is not known to be Lipschitz")
    return reasons
