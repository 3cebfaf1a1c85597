"""What is pinned of the release: calls of the public API, and one working folder.

To pin a release, run this file with that release installed: `python tests/release/calls.py`.
The files that it wrote for an earlier release are never made again.
"""

import inspect
import json
import math
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr
import yaml
from matplotlib.figure import Figure

import sgdlimit as sl

HERE = Path(__file__).parent
RECORDED = HERE / "8ba9400.json"
FOLDER = HERE / "8ba9400.tar.gz"

SCALE = 0.5


def damped(x, power=2):
    return 1 + SCALE * x**power


def sigma(x):
    return x / math.sqrt(damped(x))


def derivative(x):
    return damped(x) ** -1.5


GIVEN = {
    "Q": [[1.0, 0.2, 0.1], [0.2, 0.8, -0.1], [0.1, -0.1, 0.6]],
    "M": [[0.3, 0.1], [-0.2, 0.4], [0.1, 0.0]],
    "P": [[1.0, 0.3], [0.3, 1.5]],
}
LAYERED = {"gamma_second": 0.5, "weight_decay": 0.1, "teacher_second": [1.5, -0.7]}
CHANGES = {
    **{name: {"activation": name} for name in ("erf", "linear", "relu", "tanh")},
    "square": {"activation": "square", "gamma": 0.03},
    "hermite3": {"activation": "hermite3", "gamma": 0.003},
    "own": {"activation": sl.Activation(sigma, derivative)},
    "mismatched": {"teacher_activation": "relu"},
    **{key: {key: value} for key, value in LAYERED.items()},
    "layered": LAYERED,
    "large_gamma": {"gamma": 9.0, "d": 2000},
    "span": {"start": "span"},
    "span_draw": {"start": {"name": "span", "draw": 3}},
    "random": {"start": "random"},
    "fixed_with_P": {"start": {"name": "fixed", "P": GIVEN["P"]}},
    "given": {"start": GIVEN},
    "given_with_a": {"start": GIVEN | {"a": [0.8, -1.1, 1.4]}},
}
BASE = {"p": 3, "k": 2, "gamma": 1.5, "noise": 0.05, "d": 40, "horizon": 0.25}
BASE |= {"records": 3, "seeds": 2}
SWEEPS = {
    f"{name}-{engine}": BASE | changes | {"engine": engine}
    for name, changes in CHANGES.items()
    for engine in ("overlaps", "weights")
}
SWEEPS["rademacher"] = BASE | {"inputs": "rademacher"}
SWEEPS["uniform"] = BASE | {"inputs": "uniform"}
SWEEPS["narrow"] = BASE | {"d": 4, "start": "span"}

RATE = {"kind": "rate", "p": 2, "d": [32, 128], "gamma_eff": 1, "records": 5, "seeds": 12}
CONFIG = """\
studies:
  rate: {kind: rate, p: 2, d: [32, 128], gamma_eff: 1, records: 5, seeds: 12}
  mixed:
    kind: sweep
    description: A random start, a second layer and an activation from a file.
    activation: own.py
    start: random
    gamma_second: 1/2
    p: 2
    k: 1
    d: 20
    gamma: 2*d^-1/4
    horizon: 1/4
    records: 3
    seeds: 2
  wild: {kind: sweep, d: 2, p: 1, k: 1, gamma: 3e4, noise: 1, seeds: 40, keep: 2}
"""


def plain(result):
    """A Dataset or a tree, as each variable's dimensions and values by its path."""
    if isinstance(result, xr.DataTree):
        return {
            f"{node.path}/{name}": variable
            for node in result.subtree
            for name, variable in plain(node.to_dataset(inherit=False)).items()
        }
    found = {}
    for name, variable in result.variables.items():
        values = variable.values
        if np.iscomplexobj(values):
            values = np.stack([values.real, values.imag])
        found[name] = {"dims": list(variable.dims), "values": values.tolist()}
    for name, value in result.attrs.items():
        if name not in ("provenance", "cases"):
            found[f"@{name}"] = {"dims": [], "values": np.asarray(value).tolist()}
    return found


def drawn(draw, panels):
    """The lines and images that `draw` puts on new axes."""
    axes = Figure().subplots(1, panels, squeeze=False)[0]
    draw(axes)
    first = [ax.lines[0].get_ydata() if ax.lines else ax.images[0].get_array() for ax in axes]
    return {
        str(i): {"dims": [], "values": np.asarray(x, float).tolist()} for i, x in enumerate(first)
    }


def calls(folder):
    """A call of each public function, by its name. `folder` is the finished working folder."""
    model = sl.Model(p=3, k=2, gamma=1.5, noise=0.05)
    start = sl.Overlaps(**GIVEN)
    t = [0, 0.001, 0.5, 1]

    def both():
        return sl.compare(model, start, d=50, t=t, seeds=[3, 1], engine="weights", device="cpu")

    def rate():
        return sl.load(folder / "results/rate")

    return {
        "drift": lambda: plain(sl.drift(model, start, limit="gradient_flow")),
        "integrate": lambda: plain(sl.integrate(model, sl.Start("random"), t=t, d=50, seeds=2)),
        "simulate": lambda: plain(sl.simulate(model, "span", d=10**9, t=[0, 1e-7], seeds=9)),
        "compare": lambda: plain(both()),
        "fluctuations": lambda: plain(sl.fluctuations(model, start, t=[0.5, 1])),
        "required_dimension": lambda: plain(
            xr.Dataset({"d": sl.required_dimension(model, horizon=1, error=0.01, probability=0.9)})
        ),
        "fixed_point": lambda: plain(sl.fixed_point(sl.Model(p=2, k=2, gamma=2), "plateau")),
        "sweep": lambda: plain(sl.sweep(**RATE, progress=False, limits={"cases": 5})),
        "load": lambda: plain(sl.load(folder / "results/mixed/trajectories.zarr", d=20)),
        "select": lambda: plain(sl.select(rate(), d=[32], gamma_eff=1)),
        "summary": lambda: plain(sl.summary(rate(), horizon=1)),
        "refit": lambda: plain(sl.refit(rate(), horizon=1)[["estimate", "low", "high", "verdict"]]),
        "rebuild": lambda: plain(sl.rebuild(next(iter(rate().children.values())), seeds=[11])),
        "overlay": lambda: drawn(lambda axes: sl.overlay(both(), x="step", log="", ax=axes[0]), 1),
        "heatmaps": lambda: drawn(lambda axes: sl.heatmaps(both(), axes), 2),
        "plot": lambda: drawn(lambda axes: sl.plot(rate(), "error_vs_d", axes), 1),
    }


def parameters(function):
    """Each parameter's name, kind and default."""
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, repr(each.default)] for each in found]


def record():
    sys.path.insert(0, str(HERE.parent))
    from helpers import ROOT, identities

    shipped = yaml.safe_load((ROOT / "config.yaml").read_text())["studies"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.yaml").write_text(CONFIG)
        (folder / "own.py").write_bytes((ROOT / "examples/softsign.py").read_bytes())
        subprocess.run([Path(sys.executable).with_name("sgdlimit"), "run"], cwd=folder, check=True)
        with tarfile.open(FOLDER, "w:gz") as archive:
            for name in "config.yaml", "own.py", "cache", "results":
                archive.add(folder / name, name)
        recorded = {
            "signatures": {name: parameters(getattr(sl, name)) for name in sl.__all__},
            "identities": {name: identities(each) for name, each in SWEEPS.items()},
            "shipped": {name: [each, identities(each)] for name, each in shipped.items()},
            "sweeps": {name: plain(sl.sweep(**each)) for name, each in SWEEPS.items()},
            "calls": {name: call() for name, call in calls(folder).items()},
            "stores": {x.name: plain(sl.load(x)) for x in sorted(folder.glob("results/*/"))},
        }
    RECORDED.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    record()
