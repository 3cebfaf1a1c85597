"""A case: one model, start and dimension, run for several seeds and recorded at given steps."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sgdlimit import activations, checks, starts
from sgdlimit.model import Array, Model, describe, variants

# Part of every cache key. Raise it with any change to the numbers that a case gives, so that no
# result of the old code is reused; tests/test_numerics.py fails until you do.
NUMERICS = 1

ENGINES = ("auto", "overlaps", "weights")
DEVICES = ("cpu", "cuda")
PREDICTIONS = ("prediction", "prediction_no_feedback")  # A case has none, the first, or both.
_WIDEST_ON_GPU = 80  # p+k. Each thread holds a whole run.


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def _rounded(data: Any) -> Any:
    """Floats to 12 digits, so that γ = 0.3 and γ = 3 × 0.1 name the same stream."""
    return json.loads(json.dumps(data), parse_float=lambda text: f"{float(text):.12g}")


def suffix(ode: str) -> str:
    """What the names of an ODE's group and distances end in."""
    return "" if ode == "full" else f"_{ode}"


def pick_engine(engine: str, model: Model, d: int) -> str:
    """Where it is valid, the chain costs about as much as the weights at d = p+k, or far less."""
    n, engine = model.p + model.k, checks.choice("engine", engine, ENGINES)
    if model.inputs != "gaussian":
        if engine == "overlaps":
            raise ValueError(
                f"engine 'overlaps' needs Gaussian inputs, not {model.inputs!r}; use 'weights'"
            )
        return "weights"
    if engine == "overlaps" and d < n:
        raise ValueError(f"engine 'overlaps' needs d ≥ p+k = {n}, not d = {d}; use 'weights'")
    if engine == "auto":
        return "overlaps" if d >= n else "weights"
    return engine


def nearest_steps(t: Array, dt: float) -> tuple[int, ...]:
    last = float(t[-1])
    if last / dt > 2**62:
        raise ValueError(f"t = {last:g} is {last / dt:.2g} steps of δt = {dt:.2g}: too many")
    return tuple(np.rint(t / dt).astype(np.int64).tolist())


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """Seeds 0 to `seeds`-1 are held against each of `odes`; the first `keep` keep Q and M.

    `predictions` name the laws of the fluctuations that are stored beside the ODEs.
    `labels` tell a study what the case is for, and have no effect on its numbers.
    """

    model: Model
    start: starts.AnyStart
    d: int
    steps: tuple[int, ...]
    engine: str = "auto"
    device: str = "cpu"
    seeds: int = 1
    keep: int = 1
    odes: tuple[str, ...] = ("full",)
    predictions: tuple[str, ...] = ()
    labels: dict[str, float | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vars(self).update(start=starts.checked(self.start, self.model, self.d))
        if self.model.weight_decay >= self.d:
            raise ValueError(
                f"weight_decay must be below d = {self.d}, or a step erases the weights"
            )
        vars(self).update(engine=pick_engine(self.engine, self.model, self.d))
        vars(self).update(device=checks.choice("device", self.device, DEVICES))
        if self.device == "cuda":
            self._check_for_gpu()

    def _check_for_gpu(self) -> None:
        model = self.model
        if self.engine != "overlaps":
            raise ValueError(
                "device 'cuda' runs only the engine 'overlaps': Gaussian inputs, and d ≥ p+k"
            )
        if not isinstance(model.activation, str) or not isinstance(model.teacher, str):
            raise ValueError("device 'cuda' runs only the built-in activations")
        if model.p + model.k > _WIDEST_ON_GPU:
            raise ValueError(f"device 'cuda' takes p+k up to {_WIDEST_ON_GPU}")

    @property
    def dt(self) -> float:
        return self.model.dt(self.d)

    @property
    def shares_odes(self) -> bool:
        """Whether all of its seeds have the same ODEs. With a random start, they do not."""
        return bool(self.odes) and not starts.is_random(self.start)

    @property
    def time(self) -> Array:
        return np.asarray(np.array(self.steps) * self.dt)

    def diverged_at(self, risk: Array) -> Array:
        """For each run, the first recorded time at which it had diverged, or NaN."""
        return np.where(np.isnan(risk[:, -1]), self.time[np.isnan(risk).argmax(axis=1)], np.nan)

    @property
    def outside_theorem(self) -> str:
        """What the theorem's hypotheses do not cover here, if anything."""
        model, reasons = self.model, list(variants(self.model))
        if model.activation not in activations.LIPSCHITZ:
            reasons.append("σ is not known to be Lipschitz")
        if isinstance(self.start, starts.Overlaps) and self.start.a is not None:
            reasons.append("the start has a second layer")
        return ", ".join(f"{x} is set" if x.isidentifier() else x for x in reasons)

    @cached_property
    def _physics(self) -> dict[str, Any]:
        start = starts.describe(self.start)
        return {"model": describe(self.model), "start": start, "d": self.d}

    @cached_property
    def _stream(self) -> str:
        return digest(_rounded(self._physics))

    def stream(self, seed: int) -> str:
        """Names a run's randomness. Recording it at other times shows the same run."""
        return f"{self._stream}/{seed}"

    def first_overlaps(self, seed: int) -> starts.Overlaps:
        if starts.is_random(self.start):
            return starts.resolve(self.start, self.model, self.d, self.stream(seed))
        return self._shared_overlaps

    @cached_property
    def _shared_overlaps(self) -> starts.Overlaps:
        return starts.resolve(self.start, self.model)

    def _key(self, predictions: tuple[str, ...]) -> str:
        engine = self.engine if self.device == "cpu" else f"{self.engine} on {self.device}"
        return digest([NUMERICS, self._physics, engine, self.steps, self.odes + predictions])

    @cached_property
    def key(self) -> str:
        """Names all that the case's runs, ODEs and predictions depend on."""
        return self._key(self.predictions)

    @cached_property
    def keys_of_its_runs(self) -> list[str]:
        """Its own key, and those of the cases that differ from it only in what they predict."""
        others = (PREDICTIONS[:count] for count in range(len(PREDICTIONS) + 1))
        return [self.key, *(self._key(each) for each in others if each != self.predictions)]

    @property
    def name(self) -> str:
        """The case's group in a store."""
        tag = digest([self.key, self.labels])[:8]
        return f"p{self.model.p}_g{self.model.gamma_eff:.4g}_d{self.d}_{tag}".replace("+", "")

    def __str__(self) -> str:
        model = self.model
        return f"d={self.d}, p={model.p}, k={model.k}, gamma={model.gamma:g}, noise={model.noise:g}"

    def describe(self) -> dict[str, Any]:
        """The case as plain data; `from_description` is the inverse."""
        rest = "steps", "engine", "device", "seeds", "keep", "odes", "predictions", "labels"
        return self._physics | {name: getattr(self, name) for name in rest}

    @classmethod
    def from_description(cls, data: dict[str, Any]) -> "Case":
        objects: dict[str, Any] = {
            "model": Model(**data["model"]),
            "start": starts.from_description(data["start"]),
            "steps": tuple(data["steps"]),
            "odes": tuple(data["odes"]),
            "predictions": tuple(data.get("predictions", ())),
        }
        return cls(**data | objects)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_description, (self.describe(),)  # Without the cached p×p matrices.
