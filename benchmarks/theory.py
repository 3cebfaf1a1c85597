"""The theory beside that of an earlier commit, side by side on one core. Run it in a clone.

python benchmarks/theory.py [COMMIT]
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

import sgdlimit as sl

ROOT = Path(__file__).parents[1]
ROUNDS = 3


def model(p=8, **changes):
    return sl.Model(p=p, k=4, gamma=p, noise=1e-3, **changes)


def times(horizon, share):
    return np.linspace(0, share * horizon, 65)


# Each takes the share of its work to do. A small share warms it up.
WORK = {
    "relu's ODE to t=100": lambda share: sl.integrate(
        model(activation="relu"), t=times(100, share)
    ),
    "the same from `span`": lambda share: sl.integrate(
        model(activation="relu"), "span", t=times(100, share)
    ),
    "1024 tanh runs with 65 records, d=10³": lambda share: sl.simulate(
        model(activation="tanh"), d=1000, t=times(2, 1), seeds=max(1, int(1024 * share))
    ),
    "tanh's ODE to t=100, from `span`": lambda share: sl.integrate(
        model(activation="tanh"), "span", t=times(100, share)
    ),
    "erf's ODE to t=10⁵, from `span`": lambda share: sl.integrate(
        model(), "span", t=times(1e5, share)
    ),
    "the gradient flow at p=128 to t=20, from `span`": lambda share: sl.integrate(
        model(128), "span", t=times(20, share), limit="gradient_flow"
    ),
}


def measure(name):
    WORK[name](1e-3)
    began = time.process_time()
    result = WORK[name](1)
    seconds = time.process_time() - began
    error = result.get("solver_error", result.get("risk_error", np.array(np.nan))).max()
    print(json.dumps([seconds, float(error), result.risk.values.ravel().tolist()]))


def measured(source, name):
    command = [sys.executable, __file__, "--measure", name]
    environment = os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, env=environment, check=True, capture_output=True)
    return json.loads(done.stdout)


def compare(commit, scratch):
    subprocess.run(["git", "archive", "-o", scratch / "old.tar", commit], cwd=ROOT, check=True)
    with tarfile.open(scratch / "old.tar") as archive:
        archive.extractall(scratch, filter="data")
    print(f"| p=8, k=4 | now | times as fast as {commit} | stated error | its own | gap in risk |")
    print("|---|---|---|---|---|---|")
    for name in WORK:
        rounds = [[measured(x / "src", name) for x in (ROOT, scratch)] for _ in range(ROUNDS)]
        now, before = np.median([[seconds for seconds, _, _ in both] for both in rounds], axis=0)
        (_, error, risk), (_, old_error, old_risk) = rounds[0]
        gap = np.abs(np.subtract(risk, old_risk)).max()
        cells = f"{now:.2g} s | {before / now:.2g} | {error:.0e} | {old_error:.0e} | {gap:.0e}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", nargs="?", default="8ba9400")
    parser.add_argument("--measure", choices=WORK, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments.commit, Path(folder))
