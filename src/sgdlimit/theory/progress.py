"""How long work says how far it has got."""

from collections.abc import Callable
from typing import TypeAlias

# Told the fraction of the work that is done, several times a second. It may raise, to end the work.
Report: TypeAlias = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """A report that goes nowhere."""


def part_of(report: Report, number: int, count: int) -> Report:
    """The report for one of `count` equal parts of the work, which are numbered from 0."""
    return lambda fraction: report((number + fraction) / count)
