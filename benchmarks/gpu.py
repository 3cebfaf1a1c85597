"""The GPU beside one core of its host, through the public API, and then the exponent of d on it.

python benchmarks/gpu.py
"""

import os
import time
from collections.abc import Callable

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

import sgdlimit as sl

D = 10**6
CPU_SEEDS = 64
# Each row has the model's keys, any passage to watch for, the GPU's seeds and their steps. No run
# meets the level of a passage, so all take every step.
ROWS = [
    ({"p": 4, "k": 2}, {}, 2**17, 200_000),
    ({"p": 8, "k": 4}, {}, 2**17, 150_000),
    ({"p": 8, "k": 4}, {}, 2**10, 100_000),
    ({"p": 16, "k": 4}, {}, 2**15, 20_000),
    ({"p": 64, "k": 4}, {}, 2**13, 3000),
    ({"p": 8, "k": 4, "momentum": 0.9}, {}, 2**14, 10_000),
    ({"p": 4, "k": 2}, {"of": "M", "above": 100}, 2**17, 30_000),
    ({"p": 4, "k": 2}, {"of": "risk", "below": -1}, 2**17, 10_000),
]


def median_seconds(run: Callable[[], object]) -> float:
    timings = []
    for _ in range(3):
        began = time.perf_counter()
        run()
        timings.append(time.perf_counter() - began)
    return float(np.median(timings))  # This leaves out the call that compiles.


def steps_a_second(keys: dict, passage: dict, seeds: int, steps: int, device: str) -> float:
    model = sl.Model(**keys, gamma=keys["p"], noise=0.01)
    function, time_key = (sl.first_passage, "horizon") if passage else (sl.simulate, "t")
    options = {"d": D, time_key: steps * model.dt(D), "seeds": seeds, "device": device}
    return seeds * steps / median_seconds(lambda: function(model, **passage, **options))


def print_speeds() -> None:
    print("| model | seeds | steps | steps a second | over one core |\n|---|---|---|---|---|")
    for keys, passage, seeds, steps in ROWS:
        gpu = steps_a_second(keys, passage, seeds, steps, "cuda")
        cpu = steps_a_second(keys, passage, CPU_SEEDS, steps, "cpu")
        name = ", ".join(f"{key}={value}" for key, value in (keys | passage).items())
        print(f"| {name} | {seeds:,} | {steps:,} | {gpu:.3g} | {gpu / cpu:.0f}× |", flush=True)


def print_exponents() -> None:
    grid = {"gamma_eff": [1 / 16, 1, 16], "dt": [2**-16, 2**-14, 2**-12]}
    began = time.perf_counter()
    study = sl.sweep(kind="rate", **grid, seeds=10**5, device="cuda")
    print(f"The study took {time.perf_counter() - began:.0f} s.", flush=True)
    print(sl.refit(study)[["estimate", "low", "high", "verdict"]].to_pandas())


if __name__ == "__main__":
    import cupy

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    print_speeds()
    print_exponents()
