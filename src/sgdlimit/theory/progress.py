"""Callbacks by which a long computation reports how far it has got."""

from collections.abc import Callable
from typing import TypeAlias

# A report is called with the fraction of the work that is done, several times a second. It may
# raise an exception, to end the work.
Report: TypeAlias = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """Do nothing. This is the report to pass when nobody is watching."""


def part_of(report: Report, number: int, count: int) -> Report:
    """Return the report for one of `count` equal parts of the work, which are numbered from 0."""
    return lambda fraction: report((number + fraction) / count)
