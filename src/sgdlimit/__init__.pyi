from .api.figures import heatmaps, overlay, plot
from .api.models import compare, drift, first_passage, integrate, simulate
from .api.predictions import fixed_point, fluctuations, required_dimension
from .api.studies import load, rebuild, refit, select, summary, sweep
from .problem.activations import Activation
from .problem.model import Model
from .problem.overlaps import Overlaps
from .problem.spectrum import Spectrum
from .problem.starts import Start

__version__: str

__all__ = [
    "Activation",
    "Model",
    "Overlaps",
    "Spectrum",
    "Start",
    "compare",
    "drift",
    "first_passage",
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
