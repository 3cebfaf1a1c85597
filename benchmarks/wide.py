"""Wide students and huge dimensions, on one core: `blocks`, the mean field and the diffusion.

python benchmarks/wide.py [blocks] [flows] [diffusion]
"""

import os
import sys
import time

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

import sgdlimit as sl
from sgdlimit.engines.blocks.geometry import block_length
from sgdlimit.engines.stops import Stops
from sgdlimit.runs import batch
from sgdlimit.runs.case import Case

ROUNDS = 3
NO_SCHEDULE = np.empty(0)


def timed(work, *arguments, **options):
    """Return the CPU seconds of one call, and its result."""
    began = time.process_time()
    result = work(*arguments, **options)
    return time.process_time() - began, result


def model(p):
    return sl.Model(p=p, k=4, gamma=p, noise=1e-3)


def blocks():
    """Print the time of a step of the engine `blocks`, beside that of `overlaps`.

    Start-up is timed apart, and nothing is recorded. `blocks` takes a whole number of its blocks.
    """
    print(
        "| p | `blocks` | times as fast as one seed of `overlaps` | as a seed of eight | start-up |"
    )
    sl.simulate(model(2), d=100, t=1, engine="blocks")
    for p in 256, 512, 1024, 2048:
        chain = Case(model=model(p), start="fixed", d=10**5, steps=(10**9,), engine="overlaps")
        eight_seeds = batch.engine_setup(chain, range(8))
        one_seed = batch.engine_setup(chain, range(1))
        in_blocks = Case(model=model(p), start="fixed", d=10**5, steps=(10**9,), engine="blocks")
        blocks_steps = block_length(in_blocks.model) * max(1, 1024 // p)
        chain_steps = 10**8 // p**2
        contenders = [
            (in_blocks.backend.start(one_seed), blocks_steps, 1),
            (chain.backend.start(one_seed), chain_steps, 1),
            (chain.backend.start(eight_seeds), chain_steps, 8),
        ]
        rounds = [
            [
                timed(runs.visit, Stops.passing(steps), NO_SCHEDULE)[0] / steps / seeds
                for runs, steps, seeds in contenders
            ]
            for _ in range(ROUNDS + 1)
        ]
        blocks_step, one_seed_step, eight_seed_step = np.median(rounds[1:], axis=0)
        start_up, _ = timed(sl.simulate, model(p), d=10**5, alpha=1e-5, engine="blocks")
        ratios = f"{one_seed_step / blocks_step:.1f} | {eight_seed_step / blocks_step:.1f}"
        print(f"| {p} | {blocks_step * 1e6:.0f} µs | {ratios} | {start_up:.2f} s |", flush=True)


def flows():
    """Print the times and the errors of the two ODEs that serve thousands of students."""
    p, t = 2000, np.linspace(0, 10, 11)
    sl.integrate(model(2), t=1, limit="mean_field")
    for limit, d in ("mean_field", 10**6), ("gradient_flow", 20):
        seconds, ode = timed(sl.integrate, model(p), "random", t=t, limit=limit, d=d, seeds=1)
        error = ode.solver_error.item()
        print(f"{limit} at p={p} and d={d}, to t=10: {seconds:.0f} s, with an error of {error:.0e}")


def diffusion():
    """Print the time of 1000 escapes from a plateau, at a dimension that no run could reach."""
    pair, options = sl.Model(p=2, k=2, gamma=2), {"below": 0.003, "engine": "diffusion"}
    sl.first_passage(pair, "random", d=100, horizon=1, **options)
    seconds, runs = timed(
        sl.first_passage, pair, "random", d=10**15, horizon=1000, seeds=1000, **options
    )
    print(
        f"{runs.crossed.sum().item()} escapes at d=1e15: {seconds:.1f} s, at a median time of "
        f"{runs.passage_time.median():.1f}, with a mean step_error of {runs.step_error.mean():.0e}"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("blocks", "flows", "diffusion"):
        {"blocks": blocks, "flows": flows, "diffusion": diffusion}[name]()
