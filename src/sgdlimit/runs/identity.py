"""What names a case's random streams, its results in the cache, and its group in a store.

Every field of each is listed here. Nothing that is estimated enters them.
"""

import hashlib
import json
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sgdlimit.problem import model, starts
from sgdlimit.runs.names import PREDICTIONS

if TYPE_CHECKING:
    from sgdlimit.runs.case import Case

# Part of every cache key. Raise it with any change to the numbers that a case gives, so that no
# result of the old code is reused; tests/runs/test_numerics.py fails until you do.
NUMERICS = 2
_NAMING = 1  # Part of the name of each case in a store, so it never changes.


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def _rounded(data: Any) -> Any:
    """Floats to 12 digits, so that γ = 0.3 and γ = 3 × 0.1 name the same stream."""
    return json.loads(json.dumps(data), parse_float=lambda text: f"{float(text):.12g}")


class Identity:
    def __init__(self, case: "Case") -> None:
        self._case = case
        self.problem: dict[str, Any] = {
            "model": model.describe(case.model),
            "start": starts.describe(case.start),
            "d": case.d,
        }
        if case.replicate:
            self.problem["replicate"] = case.replicate
        self.recording: dict[str, Any] = {"bands": True} if case.bands else {}
        if case.passage:
            self.recording["passage"] = asdict(case.passage)
        if case.diffusion_step:
            self.recording["diffusion_step"] = case.diffusion_step
        self._course = dict(self.recording)
        if case.observables:
            self.recording["observables"] = case.observables
        if case.prediction_paths:
            self.recording["prediction_paths"] = case.prediction_paths

    @cached_property
    def _streams(self) -> str:
        return digest(_rounded(self.problem))

    def stream(self, seed: int) -> str:
        """Names a run's randomness. Recording it at other times shows the same run."""
        return f"{self._streams}/{seed}"

    @property
    def _engine(self) -> str:
        case = self._case
        return case.engine if case.device == "cpu" else f"{case.engine} on {case.device}"

    @cached_property
    def family(self) -> str:
        """Cases of one family have the same runs, which they record and measure in other ways."""
        return digest([NUMERICS, self.problem, self._engine, self._course])

    def _recipe(self, predictions: tuple[str, ...]) -> str:
        """Names what the case asks for, whichever version of the numerics computes it."""
        case = self._case
        fields = [_NAMING, self.problem, self._engine, case.steps, case.odes + predictions]
        if self.recording:
            fields.append(self.recording)
        return digest([*fields, "compact"] if case.is_compact else fields)

    def _key(self, predictions: tuple[str, ...]) -> str:
        return digest([NUMERICS, self._recipe(predictions)])

    @cached_property
    def key(self) -> str:
        """Names all that the case's runs, ODEs and predictions depend on."""
        return self._key(self._case.predictions)

    @cached_property
    def keys_of_its_runs(self) -> list[str]:
        """Its own key, and those of the cases that differ from it only in what they predict."""
        possible = (PREDICTIONS[:count] for count in range(len(PREDICTIONS) + 1))
        others = [self._key(each) for each in possible if each != self._case.predictions]
        return [self.key, *others]

    @cached_property
    def name(self) -> str:
        """The case's group in a store."""
        case = self._case
        tag = digest([self._recipe(case.predictions), case.labels])[:8]
        return f"p{case.model.p}_g{case.model.gamma_eff:.4g}_d{case.d}_{tag}".replace("+", "")
