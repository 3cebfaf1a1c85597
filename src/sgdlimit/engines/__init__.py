"""The engines, which are the ways to make runs of SGD, and the choice among them.

A model has p student units and k teacher units, whose inputs have the dimension d.

- `weights` is SGD on the weights in R^d, as the algorithm is written.
- `chain`, which users call "overlaps", follows only the weights' inner products. Its runs have
  exactly SGD's probability law, at a cost that does not depend on d. `cuda` is that on a GPU.
- `blocks` has that law too, and does its work in matrix products, which suits wide students.
- `diffusion` is an approximation that covers many steps at once. "auto" never chooses it.

`protocol` says what an engine must do. All but the diffusion share the one step in `step`.
"""

from sgdlimit import checks
from sgdlimit.engines.blocks import Blocks
from sgdlimit.engines.chain import Chain
from sgdlimit.engines.cuda import CudaChain
from sgdlimit.engines.diffusion import Diffusion
from sgdlimit.engines.protocol import Engine
from sgdlimit.engines.weights import OnWeights
from sgdlimit.problem.model import Model

# "auto" takes the first that suits a case and can run it. Where the chain is valid, it costs about
# as much as the weights at d = p+k, or far less.
_ALL_ENGINES: tuple[Engine, ...] = Blocks(), Chain(), OnWeights(), Diffusion(), CudaChain()

ENGINES = ("auto", *dict.fromkeys(engine.name for engine in _ALL_ENGINES))
DEVICES = tuple(dict.fromkeys(engine.device for engine in _ALL_ENGINES))


def choose(name: str, device: str, model: Model, d: int) -> Engine:
    """Return the engine of this name on this device, or for "auto" the first that `suits` the case.
    Raise a `ValueError` that says why, if it cannot run the model in dimension d."""
    name = checks.choice("engine", name, ENGINES)
    device = checks.choice("device", device, DEVICES)
    on_device = [engine for engine in _ALL_ENGINES if engine.device == device]
    refusals = []
    for engine in on_device:
        if name == engine.name or (name == "auto" and engine.suits(model, d)):
            refusal = engine.refusal(model, d)
            if refusal is None:
                return engine
            refusals.append(refusal)
    names = ", ".join(repr(engine.name) for engine in on_device)
    raise ValueError("; ".join(refusals) or f"device {device!r} runs only the engine {names}")
