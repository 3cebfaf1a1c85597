"""The ways to run SGD, a folder each. `protocol` says what an engine must do."""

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
_ALL: tuple[Engine, ...] = Blocks(), Chain(), OnWeights(), Diffusion(), CudaChain()

ENGINES = ("auto", *dict.fromkeys(engine.name for engine in _ALL))
DEVICES = tuple(dict.fromkeys(engine.device for engine in _ALL))


def choose(name: str, device: str, model: Model, d: int) -> Engine:
    """The engine that was asked for, or a `ValueError` that says why it cannot run this."""
    name = checks.choice("engine", name, ENGINES)
    device = checks.choice("device", device, DEVICES)
    on_device = [engine for engine in _ALL if engine.device == device]
    refusals = []
    for engine in on_device:
        if name == engine.name or (name == "auto" and engine.suits(model, d)):
            refusal = engine.refusal(model, d)
            if refusal is None:
                return engine
            refusals.append(refusal)
    others = ", ".join(repr(engine.name) for engine in on_device)
    raise ValueError("; ".join(refusals) or f"device {device!r} runs only the engine {others}")
