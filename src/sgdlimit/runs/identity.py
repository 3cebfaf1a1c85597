"""What names a case's random streams, its results in the cache, and its group in a store.

Every field of each is listed here. Nothing that is estimated enters them.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sgdlimit.runs.names import PREDICTIONS

# Part of every cache key. Raise it with any change to the numbers that a case gives, so that no
# result of the old code is reused; tests/runs/test_numerics.py fails until you do.
NUMERICS = 6
_NAMING = 1  # Part of the name of each case in a store, so it never changes.


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def _rounded(data: Any) -> Any:
    """Floats to 12 digits, so that γ = 0.3 and γ = 3 × 0.1 name the same stream."""
    return json.loads(json.dumps(data), parse_float=lambda text: f"{float(text):.12g}")


@dataclass(frozen=True, kw_only=True)
class Identity:
    """A case as plain data. A setting at its default is left out."""

    problem: dict[str, Any]  # The model, the start, d and any replicate, which name the streams.
    engine: str
    course: dict[str, Any]  # What changes how the runs go, or what their states hold.
    measuring: dict[str, Any]  # What only changes what is measured of them.
    steps: tuple[int, ...]
    odes: tuple[str, ...]
    predictions: tuple[str, ...]
    is_compact: bool
    labels: dict[str, float | str]
    short_name: str

    @property
    def recording(self) -> dict[str, Any]:
        return self.course | self.measuring

    @cached_property
    def _streams(self) -> str:
        """Listing a measure does not change a run."""
        model = {key: value for key, value in self.problem["model"].items() if key != "measures"}
        return digest(_rounded(self.problem | {"model": model}))

    def stream(self, seed: int) -> str:
        """Names a run's randomness. Recording it at other times shows the same run."""
        return f"{self._streams}/{seed}"

    @cached_property
    def family(self) -> str:
        """Cases of one family have the same runs, which they record and measure in other ways."""
        return digest([NUMERICS, self.problem, self.engine, self.course])

    def _recipe(self, predictions: tuple[str, ...]) -> str:
        """Names what the case asks for, whichever version of the numerics computes it."""
        fields = [_NAMING, self.problem, self.engine, self.steps, self.odes + predictions]
        if self.recording:
            fields.append(self.recording)
        return digest([*fields, "compact"] if self.is_compact else fields)

    def _key(self, predictions: tuple[str, ...]) -> str:
        return digest([NUMERICS, self._recipe(predictions)])

    @cached_property
    def key(self) -> str:
        """Names all that the case's runs, ODEs and predictions depend on."""
        return self._key(self.predictions)

    @cached_property
    def ode_key(self) -> str:
        """That of replicate 0. No random stream enters ODEs that the seeds share."""
        if "replicate" not in self.problem:
            return self.key
        problem = {name: value for name, value in self.problem.items() if name != "replicate"}
        return replace(self, problem=problem).key

    @cached_property
    def run_keys(self) -> list[str]:
        """Its own key, and those of the cases that differ from it only in what they predict."""
        possible = (PREDICTIONS[:count] for count in range(len(PREDICTIONS) + 1))
        others = [self._key(each) for each in possible if each != self.predictions]
        return [self.key, *others]

    @cached_property
    def name(self) -> str:
        """The case's group in a store."""
        tag = digest([self._recipe(self.predictions), self.labels])[:8]
        return f"{self.short_name}_{tag}"
