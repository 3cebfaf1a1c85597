from .api.derivation import derive
from .api.figures import branches, heatmaps, overlay, plot
from .api.measures import measure
from .api.odes import drift, integrate
from .api.optimization import optimize
from .api.predictions import fluctuations, required_dimension
from .api.reruns import extend, rebuild
from .api.runs import compare, first_passage, simulate
from .api.stability import fixed_point, fixed_points
from .api.studies import dataset, load, model_of, refit, select, summary, sweep
from .problem.activations import Activation
from .problem.keys.spectrum import Spectrum
from .problem.keys.tables import Schedule
from .problem.model import Model
from .problem.starts import Start
from .problem.starts.overlaps import Overlaps, Weights

__version__: str

__all__ = [
    "Activation",
    "Model",
    "Overlaps",
    "Schedule",
    "Spectrum",
    "Start",
    "Weights",
    "branches",
    "compare",
    "dataset",
    "derive",
    "drift",
    "extend",
    "first_passage",
    "fixed_point",
    "fixed_points",
    "fluctuations",
    "heatmaps",
    "integrate",
    "load",
    "measure",
    "model_of",
    "optimize",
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
