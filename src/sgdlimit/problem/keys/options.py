"""The kinds of value that a model's options take."""

import dataclasses
import functools
import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.problem import activations
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas import lines, printing, syntax
from sgdlimit.problem.keys import spectrum, tables
from sgdlimit.problem.keys.tables import Schedule


@dataclass(frozen=True)
class Option(ABC):
    """An option at its default is left out of cache keys, so adding one changes no earlier run."""

    meaning: str
    default: Any = None
    _: KW_ONLY
    name: str = ""  # The name of its field in `Keys`.

    @abstractmethod
    def canonical(self, value: object, k: int = 0, activation: AnyActivation = "") -> Any:
        """The value in canonical form, for a model with this k and this student's activation."""

    def described(self, value: Any) -> Any:
        """The value as plain data."""
        return value

    def implied(self, k: int, activation: str) -> Any:
        """The value that the default stands for."""
        return self.default


def refuse_table(key: str, value: object) -> None:
    if tables.is_a_table(value):
        advice = {
            "gamma": "give it as the schedule, which is a factor on gamma",
            "noise": "make it a parameter delta, with the line y = y0 + sqrt(delta)*zeta",
        }.get(key, "make it a parameter, which a line of equations reads")
        raise ValueError(f"{key} is one number; for a Schedule, {advice}")


@dataclass(frozen=True, kw_only=True)
class Number(Option):
    """A real number. Equations can read it by its name."""

    least: float = 0
    most: float = 1e100

    def canonical(self, value: object, k: int = 0, activation: AnyActivation = "") -> float:
        refuse_table(self.name, value)
        return checks.real(self.name, value, self.least, self.most)


@dataclass(frozen=True, kw_only=True)
class Integer(Option):
    most: int

    def canonical(self, value: object, k: int = 0, activation: AnyActivation = "") -> int:
        return checks.integer(self.name, value, maximum=self.most)


@dataclass(frozen=True, kw_only=True)
class Boolean(Option):
    def canonical(self, value: object, k: int = 0, activation: AnyActivation = "") -> bool:
        return checks.flag(self.name, value)


@functools.lru_cache(maxsize=256)
def _spelling(name: str, typed: str, symbols: tuple[str, ...]) -> str:
    return printing.as_text(syntax.parse(name, typed, symbols))


@dataclass(frozen=True, kw_only=True)
class FormulaOf(Option):
    """A formula in these symbols. A model holds its one spelling."""

    symbols: tuple[str, ...]

    def canonical(
        self, value: object, k: int = 0, activation: AnyActivation = ""
    ) -> str | Schedule:
        if isinstance(value, numbers.Real):
            value = repr(checks.real(self.name, value, -1e100))
        typed = checks.instance(self.name, value, str, f"a formula in {' or '.join(self.symbols)}")
        return _spelling(self.name, typed, self.known_symbols(typed))

    def known_symbols(self, typed: str) -> tuple[str, ...]:
        return self.symbols


def _described(value: Any) -> Any:
    return tables.describe(value) if isinstance(value, Schedule) else value


@dataclass(frozen=True, kw_only=True)
class FormulaOrTable(FormulaOf):
    """A factor that is never negative."""

    def canonical(
        self, value: object, k: int = 0, activation: AnyActivation = ""
    ) -> str | Schedule:
        if not tables.is_a_table(value):
            return super().canonical(value, k, activation)
        table = tables.as_schedule(value)
        checks.real(f"each value of the {self.name}", table.value.min(), 0)
        return table

    def described(self, value: Any) -> Any:
        return _described(value)


@dataclass(frozen=True, kw_only=True)
class FormulaOfTeachers(FormulaOf):
    """A formula in these symbols, and in the teachers' fields z1, z2 and so on."""

    def known_symbols(self, typed: str) -> tuple[str, ...]:
        fields = re.findall(r"z_?([1-9][0-9]{0,8})", syntax.normalize_characters(typed.lower()))
        return tuple(dict.fromkeys([*self.symbols, *(f"z{number}" for number in fields)]))


@dataclass(frozen=True, kw_only=True)
class Eigenvalues(Option):
    def canonical(
        self, value: object, k: int = 0, activation: AnyActivation = ""
    ) -> spectrum.Spectrum:
        return spectrum.as_spectrum(value)

    def described(self, value: Any) -> Any:
        return spectrum.describe(value)


@dataclass(frozen=True, kw_only=True)
class Choice(Option):
    known: tuple[str, ...]

    def canonical(self, value: object, k: int = 0, activation: AnyActivation = "") -> str:
        return checks.choice(self.name, value, self.known)


@dataclass(frozen=True, kw_only=True)
class PerTeacher(Option):
    """A number for each teacher, by default 1."""

    def canonical(
        self, value: object, k: int = 0, activation: AnyActivation = ""
    ) -> tuple[float, ...]:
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

    def canonical(
        self, value: object, k: int = 0, activation: AnyActivation = ""
    ) -> AnyActivation | None:
        other = activations.canonical(self.name, value)
        return None if other == activation else other

    def described(self, value: Any) -> Any:
        return activations.describe(value)

    def implied(self, k: int, activation: str) -> str:
        return activation


@dataclass(frozen=True, kw_only=True)
class Equations(Option):
    """Lines of equations, or their file. A model holds their one spelling."""

    def canonical(self, value: object, k: int = 0, activation: AnyActivation = "") -> str | None:
        return lines.canonical_text(lines.load_text(value)) or None


def _name(what: str, value: object) -> str:
    name = syntax.normalize_characters(value).strip() if isinstance(value, str) else ""
    if not re.fullmatch(lines.NAME_PATTERN, name):
        raise ValueError(
            f"{checks.short_repr(value)} is not a name for {what}: use up to 40 letters, digits and _, "
            "and begin with a letter"
        )
    return name


class FrozenNumbers(Mapping[str, float | Schedule]):
    def __init__(self, numbers: Mapping[str, float | Schedule]) -> None:
        self._numbers = dict(sorted(numbers.items()))

    def __getitem__(self, name: str) -> float | Schedule:
        return self._numbers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __hash__(self) -> int:
        return hash(tuple(self._numbers.items()))

    def __repr__(self) -> str:
        return repr(self._numbers)


@dataclass(frozen=True, kw_only=True)
class NamedNumbers(Option):
    def names(self, value: object) -> dict[str, Any]:
        """The values, as yet unchecked, by their checked names."""
        if not isinstance(value, Mapping) or len(value) > lines.MAX_LINES:
            raise ValueError(f"{self.name} must map up to {lines.MAX_LINES} names to numbers")
        found = {_name("a parameter", name): each for name, each in value.items()}
        if len(found) < len(value):
            raise ValueError(f"{self.name} has one name twice")
        return found

    def canonical(
        self, value: object, k: int = 0, activation: AnyActivation = ""
    ) -> FrozenNumbers | None:
        found: dict[str, float | Schedule] = {
            name: tables.as_schedule(x) if tables.is_a_table(x) else checks.real(name, x, -1e100)
            for name, x in self.names(value).items()
        }
        return FrozenNumbers(found) or None

    def described(self, value: Any) -> Any:
        return {name: _described(each) for name, each in value.items()}


@dataclass(frozen=True, kw_only=True)
class LineNames(Option):
    def canonical(
        self, value: object, k: int = 0, activation: AnyActivation = ""
    ) -> tuple[str, ...] | None:
        names = {_name("a measure", x) for x in checks.as_list(self.name, value, lines.MAX_LINES)}
        return tuple(sorted(names - {"risk"})) or None

    def described(self, value: Any) -> Any:
        return list(value)


def option_field(option: Option) -> Any:
    return dataclasses.field(default=option.default, metadata={"option": option})
