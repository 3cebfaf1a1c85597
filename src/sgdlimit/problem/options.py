"""The kinds of option that a part can have. Each is a keyword of `Model` and a config's key."""

import functools
import numbers
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.problem import activations, spectrum
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas import syntax, text
from sgdlimit.problem.formulas.tree import Formula


@dataclass(frozen=True, kw_only=True)
class Option(ABC):
    """An option at its default is left out of keys, so that adding one changes no earlier run."""

    name: str
    meaning: str
    default: Any = None
    shows_second_layer: bool = False  # Whether results hold `a` where this option is set.

    @abstractmethod
    def checked(self, value: object, k: int, activation: AnyActivation) -> Any:
        """The value in canonical form, for a model with this k and this student's activation."""

    def described(self, value: Any) -> Any:
        """The value as plain data."""
        return value

    def implied(self, k: int, activation: str) -> Any:
        """The value that the default stands for."""
        return self.default


@dataclass(frozen=True, kw_only=True)
class Number(Option):
    """A real number. A part's functions find it in `numbers`, under its name."""

    least: float = 0
    most: float = 1e100

    def checked(self, value: object, k: int, activation: AnyActivation) -> float:
        return checks.real(self.name, value, self.least, self.most)


@dataclass(frozen=True, kw_only=True)
class Count(Option):
    most: int

    def checked(self, value: object, k: int, activation: AnyActivation) -> int:
        return checks.whole(self.name, value, most=self.most)


@dataclass(frozen=True, kw_only=True)
class Flag(Option):
    default: bool = False

    def checked(self, value: object, k: int, activation: AnyActivation) -> bool:
        return checks.flag(self.name, value)


@dataclass(frozen=True, kw_only=True)
class FormulaOf(Option):
    """A formula in these variables. A model holds its one spelling."""

    variables: tuple[str, ...]

    def checked(self, value: object, k: int, activation: AnyActivation) -> str:
        if isinstance(value, numbers.Real):
            value = repr(checks.real(self.name, value, -1e100))
        typed = checks.instance(
            self.name, value, str, f"a formula in {' or '.join(self.variables)}"
        )
        return text.written(self.parsed(typed))

    @functools.lru_cache(maxsize=256)  # noqa: B019  Options live as long as the program.
    def parsed(self, typed: str) -> Formula:
        return syntax.parse(self.name, typed, self.variables)


@dataclass(frozen=True, kw_only=True)
class FormulaOfTeachers(FormulaOf):
    """A formula in these variables, and in the teachers' fields z1, z2 and so on."""

    @functools.lru_cache(maxsize=256)  # noqa: B019  Likewise.
    def parsed(self, typed: str) -> Formula:
        fields = re.findall(r"z[1-9][0-9]{0,8}", syntax.plain(typed))
        return syntax.parse(self.name, typed, dict.fromkeys([*self.variables, *fields]))


@dataclass(frozen=True, kw_only=True)
class Eigenvalues(Option):
    def checked(self, value: object, k: int, activation: AnyActivation) -> spectrum.Spectrum:
        return spectrum.checked(value)

    def described(self, value: Any) -> Any:
        return spectrum.describe(value)


@dataclass(frozen=True, kw_only=True)
class Choice(Option):
    known: tuple[str, ...]

    def checked(self, value: object, k: int, activation: AnyActivation) -> str:
        return checks.choice(self.name, value, self.known)


@dataclass(frozen=True, kw_only=True)
class PerTeacher(Option):
    """A number for each teacher, by default 1."""

    def checked(self, value: object, k: int, activation: AnyActivation) -> tuple[float, ...]:
        values = checks.finite_array(self.name, value, 1)
        checks.real(self.name, np.abs(values).max(), 0)
        if len(values) != k:
            raise ValueError(f"{self.name} has {len(values)} values, but k = {k}")
        return tuple(values.tolist())

    def implied(self, k: int, activation: str) -> tuple[float, ...]:
        return (1.0,) * k


@dataclass(frozen=True, kw_only=True)
class OtherActivation(Option):
    """An activation, by default the student's."""

    def checked(self, value: object, k: int, activation: AnyActivation) -> AnyActivation | None:
        other = activations.checked(self.name, value)
        return None if other == activation else other

    def described(self, value: Any) -> Any:
        return activations.describe(value)

    def implied(self, k: int, activation: str) -> str:
        return activation
