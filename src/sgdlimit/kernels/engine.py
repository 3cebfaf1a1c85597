"""What the CPU's engines share."""

from abc import ABC, abstractmethod

import numpy as np

from sgdlimit.model import Array, Arrays


class CpuEngine(ABC):
    """Runs of SGD, one for each stream, from the factors of their Ω⁰ (teachers first) and any
    second layer a. `state` and the generators' `words` are all that changes."""

    state: Array
    words: Array

    @abstractmethod
    def _run(self, gaps: Array, records: int) -> Array:
        """Take each gap's steps in turn, and record after the first `records` of them."""

    def advance(self, gaps: Array) -> Array:
        """[Q M a] after each gap's steps, over (run, gap, row, column)."""
        return self._run(gaps, len(gaps))

    def skip(self, steps: int) -> None:
        """With no record, which for a wide student costs as much as hundreds of steps."""
        self._run(np.array([steps]), 0)

    def save(self) -> Arrays:
        return {"state": self.state, "words": self.words}

    def load(self, saved: Arrays) -> None:
        self.state[...], self.words[...] = saved["state"], saved["words"]
