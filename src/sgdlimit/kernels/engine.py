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
    def advance(self, gaps: Array) -> Array:
        """Take each gap's steps in turn. Returns [Q M a] after each: (run, gap, row, column)."""

    def skip(self, steps: int) -> None:
        self.advance(np.array([steps]))

    def save(self) -> Arrays:
        return {"state": self.state, "words": self.words}

    def load(self, saved: Arrays) -> None:
        self.state[...], self.words[...] = saved["state"], saved["words"]
