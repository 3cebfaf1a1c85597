"""The hashes that name a case's random numbers, its results in the cache, and its group in a store.

A case is one model, start and dimension. It has:

- a *stream* for each seed, which names that run's random numbers;
- a *family*, which it shares with the cases that make the very same runs;
- a *key*, under which the cache holds its results;
- a *name*, which is its group in a store.

Only the fields of `Identity` and two version numbers enter those hashes. No estimated cost does.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sgdlimit.runs.names import PREDICTIONS

# Part of every cache key. Raise it with any change to the numbers that a case gives, so that no
# result of the old code is reused; tests/runs/test_numerics.py fails until you do.
NUMERICS = 10
_NAMING_VERSION = 1  # Part of the name of each case in a store, so it never changes.


def digest(data: object) -> str:
    """Return a hash of data that JSON can hold, as 32 hexadecimal digits."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def _round_floats(data: Any) -> Any:
    """Round every float to 12 digits, so that γ = 0.3 and γ = 3 × 0.1 name the same stream."""
    return json.loads(json.dumps(data), parse_float=lambda text: f"{float(text):.12g}")


@dataclass(frozen=True, kw_only=True)
class Identity:
    """A case as JSON data, which `Case.identity` builds. A setting at its default is left out."""

    problem: dict[str, Any]  # The model, the start, d and any replicate, which name the streams.
    engine: str  # With the device, if that is not the CPU.
    run_settings: dict[str, Any]  # These change how the runs go, or what their states hold.
    measure_settings: dict[str, Any]  # These change only what is measured of the runs.
    steps: tuple[int, ...]
    odes: tuple[str, ...]
    predictions: tuple[str, ...]
    is_compact: bool  # True if no whole Q is stored.
    labels: dict[str, float | str]
    short_name: str  # The readable part of `name`.
    # The case's `ode_target`, or (). It changes only the ODEs' last digits, and so not `name`.
    ode_target: tuple[float, ...] = ()

    @property
    def settings(self) -> dict[str, Any]:
        return self.run_settings | self.measure_settings

    @cached_property
    def _stream_prefix(self) -> str:
        # The model's `measures` say only what is recorded, so they must not change a run.
        model = {key: value for key, value in self.problem["model"].items() if key != "measures"}
        return digest(_round_floats(self.problem | {"model": model}))

    def stream(self, seed: int) -> str:
        """Return the name of a run's random numbers. It does not depend on the recorded times."""
        return f"{self._stream_prefix}/{seed}"

    @cached_property
    def family(self) -> str:
        """The hash shared by cases that have the same runs, but record or measure them apart."""
        return digest([NUMERICS, self.problem, self.engine, self.run_settings, *self.ode_target])

    def _recipe(self, predictions: tuple[str, ...]) -> str:
        """Return a hash of what the case asks for, which does not depend on `NUMERICS`."""
        fields = [_NAMING_VERSION, self.problem, self.engine, self.steps, self.odes + predictions]
        if self.settings:
            fields.append(self.settings)
        return digest([*fields, "compact"] if self.is_compact else fields)

    def _key(self, predictions: tuple[str, ...]) -> str:
        return digest([NUMERICS, self._recipe(predictions), *self.ode_target])

    @cached_property
    def key(self) -> str:
        """The hash of all that the case's runs, ODEs and predictions depend on."""
        return self._key(self.predictions)

    @cached_property
    def ode_key(self) -> str:
        """The key of the ODEs that the seeds share.

        No random number enters those, so every replicate of a study uses the key of replicate 0.
        """
        if "replicate" not in self.problem:
            return self.key
        problem = {name: value for name, value in self.problem.items() if name != "replicate"}
        return replace(self, problem=problem).key

    @cached_property
    def run_keys(self) -> list[str]:
        """The keys under which the cache may hold the case's runs.

        They are its own key, and then those of the cases that differ only in their predictions.
        """
        # A case has no prediction, the first, or both.
        choices = (PREDICTIONS[:count] for count in range(len(PREDICTIONS) + 1))
        others = [self._key(choice) for choice in choices if choice != self.predictions]
        return [self.key, *others]

    @cached_property
    def name(self) -> str:
        """The name of the case's group in a store, such as "p2_g1_d16_33e8748e"."""
        tag = digest([self._recipe(self.predictions), self.labels])[:8]
        return f"{self.short_name}_{tag}"
