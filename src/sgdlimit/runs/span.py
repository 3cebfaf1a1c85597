"""Consecutive seeds of a case."""

from typing import NamedTuple


class Span(NamedTuple):
    """Seeds `first` to `stop`-1, and whether their states are kept."""

    first: int
    stop: int
    kept: bool

    @property
    def seeds(self) -> range:
        return range(self.first, self.stop)
