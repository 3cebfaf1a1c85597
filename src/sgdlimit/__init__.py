"""Check that one-pass SGD on a teacher-student two-layer network follows its ODE.

The names in `__all__` are the whole public API. Each is imported at its first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sgdlimit.activations import Activation
    from sgdlimit.api import compare, drift, integrate, simulate
    from sgdlimit.model import Model
    from sgdlimit.notebook import load, rebuild, refit, select, summary, sweep
    from sgdlimit.plotting import heatmaps, overlay, plot
    from sgdlimit.prediction import fixed_point, fluctuations, required_dimension
    from sgdlimit.starts import Overlaps, Start

__all__ = [
    "Activation",
    "Model",
    "Overlaps",
    "Start",
    "compare",
    "drift",
    "fixed_point",
    "fluctuations",
    "heatmaps",
    "integrate",
    "load",
    "overlay",
    "plot",
    "rebuild",
    "refit",
    "required_dimension",
    "select",
    "simulate",
    "summary",
    "sweep",
]
__version__ = "0.1.0"

_HOMES = {
    "activations": ("Activation",),
    "model": ("Model",),
    "starts": ("Overlaps", "Start"),
    "api": ("compare", "drift", "integrate", "simulate"),
    "notebook": ("load", "rebuild", "refit", "select", "summary", "sweep"),
    "prediction": ("fixed_point", "fluctuations", "required_dimension"),
    "plotting": ("heatmaps", "overlay", "plot"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
