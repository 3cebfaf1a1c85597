"""The GPU's kernels against the CPU's.

With a GPU, `pytest tests/engines/test_cuda.py` is the whole check. Without one, the tests that need
it run again in numba's simulator, the same source runs compiled for the host, and with the extra
`cuda` it is compiled for sm_90.
"""

import importlib.util
import os
import re
import sys
import types
from pathlib import Path

import numba
import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.engines.chain import kernel as chain
from sgdlimit.engines.chain.runs import first_states, places
from sgdlimit.engines.cuda import devices
from sgdlimit.engines.cuda.scalars import Port
from sgdlimit.execution.cluster.connect import connect
from sgdlimit.problem import activations, algorithm, numbers, schedules
from sgdlimit.problem.step import Units
from sgdlimit.runs import batch, solutions
from sgdlimit.runs.case import Case
from sgdlimit.simd.random import generator_states

from helpers import assert_same_mean, run, run_with_stops, snakemake, write_config

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
try:
    HAS_GPU = bool(devices.runtime())
except ValueError:
    HAS_GPU = False

LAYERED = {"gamma_second": 0.7, "weight_decay": 0.1, "teacher_second": [1.5, -0.7]}
FORMULA = "max(sin(x), x^2/8) + log(1 + exp(x)) - abs(x)^1.5/9 + hermite(2, erf(x))"
VARIANTS = [
    {},
    {"activation": "relu", "teacher_activation": "tanh"} | LAYERED,
    {"activation": FORMULA, "teacher_activation": "sign"},
    {"spherical": True, "schedule": "1/(1 + alpha)", "readout": "sqrt", "gamma_second": 0.7},
    {"loss": "logistic", "target": "step(z1 + 0.3*zeta)", "noise": 0},
]


def model(**variant):
    return sl.Model(**{"p": 3, "k": 2, "gamma": 2, "noise": 0.1} | variant)


# The simulator's integers are NumPy's, which warn when a generator's words wrap as they should.
@pytest.mark.filterwarnings("ignore:overflow encountered")
class OnDevice:
    @pytest.mark.parametrize("variant", VARIANTS)
    @pytest.mark.parametrize(("start", "d"), [("fixed", 5), ("fixed", 6), ("random", 10**6)])
    def test_the_same_draws_give_the_same_runs(self, variant, start, d):
        options = {"d": d, "t": model(**variant).dt(d) * np.array([0, 3, 25]), "seeds": [9, 2, 4]}
        gpu = sl.simulate(model(**variant), start, device="cuda", **options)
        for name, expected in sl.simulate(model(**variant), start, **options).items():
            np.testing.assert_allclose(gpu[name], expected, rtol=0, atol=1e-9)
        assert gpu.device == "cuda"
        assert sl.rebuild(gpu).identical(gpu)

    def test_a_state_that_is_too_large_for_registers(self):
        options = {"d": 20, "alpha": [0, 0.5], "seeds": 2}
        gpu, cpu = (
            sl.simulate(model(p=14, **LAYERED), device=x, **options) for x in ("cuda", "cpu")
        )
        np.testing.assert_allclose(gpu.Q, cpu.Q, rtol=0, atol=1e-9)

    @pytest.mark.parametrize("gamma", [2, 1e5])
    def test_errors_reduced_on_the_device_and_checkpoints(self, gamma, monkeypatch):
        fields = {
            "model": sl.Model(p=3, k=2, gamma=gamma, noise=1),
            "start": sl.Start("span", P=[[1, 0.3], [0.3, 2]]),
        }
        fields |= {"d": 6, "steps": (0, 1, 9), "odes": ("full", "frozen")}
        cpu = Case(**fields)
        on_cpu = batch.Batch(cpu, range(7), False, solutions.shared(cpu)).run()
        monkeypatch.setattr(batch, "_CALL_SECONDS", 1e-5)
        monkeypatch.delattr("sgdlimit.engines.cuda.runs.CudaRuns.advance")
        found, stops = run_with_stops(Case(**fields, device="cuda"), range(7), kept=False)
        assert stops > 0
        for name, expected in on_cpu.items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-6, atol=1e-7)
        assert np.isinf(found["runs/risk"]).any() == (gamma > 2)

    def test_the_workflow(self, tmp_path):
        study = {"kind": "sweep", "d": 8, "p": 2, "gamma": 2, "seeds": 10, "keep": 1}
        write_config(tmp_path, {"s": study | {"device": "cuda"}})
        said = snakemake(tmp_path, "-c2", "results/s/cases.csv").stdout
        assert f"on {min(len(devices.visible()), 2)} workers" in said
        found, expected = sl.summary(sl.load(tmp_path / "results/s")), sl.summary(sl.sweep(**study))
        assert found.device.item() == "cuda"
        assert found.error_mean.item() == pytest.approx(expected.error_mean.item(), abs=1e-9)


if HAS_GPU:

    class TestOnDevice(OnDevice):
        @pytest.mark.skipif(SIMULATED, reason="the simulator is too slow")
        def test_the_law_is_that_of_the_weights_engine(self):
            options = {"d": 6, "t": 3, "seeds": 50_000}
            gpu, cpu = (
                sl.simulate(model(), "span", **options, **x)
                for x in ({"device": "cuda"}, {"engine": "weights"})
            )
            assert_same_mean(gpu.Q.values, cpu.Q.values)
            assert_same_mean(gpu.M.values**2, cpu.M.values**2)

else:

    @pytest.mark.slow
    def test_in_the_simulator():
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestOnDevice"]
        assert "19 passed" in run(command, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}).stdout

    def test_asking_for_a_gpu_without_one_is_an_error():
        with pytest.raises(ValueError, match="no GPU that numba can use"):
            sl.simulate(model(), d=10, t=1, device="cuda")


@pytest.mark.parametrize("variant", VARIANTS[:2])
def test_a_host_build_of_the_gpus_step_has_the_same_runs_and_law(variant):
    m, d, seeds = model(**variant), 7, 4000
    case = Case(model=m, start=sl.Start("fixed"), d=d, steps=(40,))
    setup = batch.setup(case, range(seeds))
    port = Port(numba.njit)
    step, record = port(chain.stepper(algorithm.of(m), setup.layered)), port(chain.record)

    @numba.njit
    def train(state, words, factors, at, table, constants):
        z, fields, slopes = np.zeros(8), np.zeros(5), np.zeros(3)
        factor = chain.Factor(state, state[at.A :], state[at.B :])
        units = Units(fields, fields[2:], slopes, state[at.layer :], slopes)
        work = chain.Work(np.zeros(3), np.zeros(3), fields, z, z[2:])
        rng = words[0], words[1], words[2], words[3]
        for scheduled in factors:
            rng = step(rng, factor, units, work, scheduled, 3, 2, table, constants)
        Q = np.zeros(9)
        record(factor, Q, np.zeros(6), 3, 2)
        return Q.reshape(3, 3)

    factors = schedules.factors(m, np.arange(40) / d)
    constants = factors, places(setup), algorithm.target_table(m), numbers.for_step(m, d)
    each_run = zip(first_states(setup), generator_states(setup.streams), strict=True)
    Q = np.array([train(state.copy(), words, *constants) for state, words in each_run])
    options = {"d": d, "t": case.time, "seeds": seeds}
    np.testing.assert_allclose(Q, sl.simulate(m, **options).Q[:, 0], rtol=0, atol=1e-9)
    assert_same_mean(Q, sl.simulate(m, **options, engine="weights").Q.values[:, 0])


def local_memory(ptx, folder):
    """The bytes of a thread's stack frame, and of its spills, as ptxas reports them."""
    (folder / "kernel.ptx").write_text(ptx)
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    ptxas = next(file for each in folders for file in Path(each).glob("*/bin/ptxas"))
    said = run([ptxas, "-arch=sm_90", "-v", "kernel.ptx"], cwd=folder).stdout
    print(said)
    found = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", said)
    return np.array(found, int).max(axis=0)


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs the extra cuda")
@pytest.mark.parametrize(
    "variant",
    [
        *VARIANTS,
        {"activation": "hermite3", "teacher_activation": "square"},
        {"p": 8, "k": 4},
        {"p": 14},
    ],
)
def test_the_kernels_compile_for_sm_90(variant, monkeypatch, tmp_path):
    from numba import cuda

    from sgdlimit.engines.cuda.kernel import advance_kernel, measure_kernel

    hopper = types.SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: hopper)
    m = model(**variant)
    setup = batch.setup(Case(model=m, start=sl.Start("fixed"), d=99, steps=(1,)), [0])
    advance = advance_kernel(algorithm.of(m), setup.layered, m.p, m.k, places(setup))
    correlation = activations.find("erf").closed_forms.lane_correlation
    measure = measure_kernel(correlation, m.p, m.k, m.p**2)
    row, matrix, cube = numba.float64[::1], numba.float64[:, ::1], numba.float64[:, :, ::1]
    constants = numba.typeof(numbers.for_step(m, 9))
    signatures = {
        advance: (matrix, numba.uint64[:, ::1], numba.int64[::1], row, cube, row, constants),
        measure: (cube, cube, matrix, matrix, matrix, cube, cube),
    }
    for kernel, signature in signatures.items():
        ptx = cuda.compile_ptx(kernel, signature, cc=(9, 0))[0]
        assert ".target sm_90" in ptx
        assert "fma.rn.f64" in ptx
        assert "f32" not in ptx
        if kernel is advance and m.p <= 8:
            assert ".local" not in ptx
            frame, spills = local_memory(ptx, tmp_path)
            print(f"p = {m.p}: {frame} bytes of local memory, and {spills} of spills")
            assert frame <= spills + 16  # A frame is rounded up.


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"engine": "weights"}, "only the engine 'overlaps'"),
        ({"inputs": "uniform"}, {}, "only the engine 'overlaps'"),
        ({"batch": 2, "spherical": True}, {}, "cannot run batch;"),
        ({"momentum": 0.5}, {}, "cannot run momentum;"),
        ({"p": 100}, {}, "up to 80"),
        ({"activation": {"source": ""}}, {}, "only the built-in activations"),
    ],
)
def test_what_a_gpu_cannot_run_is_refused(changes, options, message):
    with pytest.raises(ValueError, match=message):
        sl.simulate(
            sl.Model(**{"p": 2, "k": 2, "gamma": 1} | changes), d=200, t=1, device="cuda", **options
        )


@pytest.mark.slow
def test_each_worker_sees_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("sgdlimit.machine.cores", lambda: 8)
    with connect(ClusterSettings(), 8, 0, tmp_path, gpus=["3", "5"]) as pool:
        assert sorted(pool.client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["3", "5"]
