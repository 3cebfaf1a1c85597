"""The GPU's kernels against the CPU's.

With a GPU, `pytest tests/engines/test_cuda.py` is the whole check. Without one, the tests that need
it run again in numba's simulator, the same source runs compiled for the host, and with the extra
`cuda` it is compiled for sm_90.
"""

import importlib.util
import os
import sys
import types

import numba
import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit import runs
from sgdlimit.problem import starts
from sgdlimit.runs.case import Case
from sgdlimit.execution.cluster.connect import connect
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.kernels import overlaps
from sgdlimit.engines.cuda import chain, runtime
from sgdlimit.engines.cuda.scalars import Port
from sgdlimit.simd.random import generator_states
from sgdlimit.kernels.rates import rates

from helpers import assert_same_mean, run, snakemake, write_config

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
try:
    HAS_GPU = bool(runtime())
except ValueError:
    HAS_GPU = False

LAYERED = {"gamma_second": 0.7, "weight_decay": 0.1, "teacher_second": [1.5, -0.7]}
VARIANTS = [{}, {"activation": "relu", "teacher_activation": "tanh"} | LAYERED]


def model(**variant):
    return sl.Model(p=3, k=2, gamma=2, noise=0.1, **variant)


# The simulator's integers are NumPy's, which warn when a generator's words wrap as they should.
@pytest.mark.filterwarnings("ignore:overflow encountered")
class OnDevice:
    @pytest.mark.parametrize("variant", VARIANTS)
    @pytest.mark.parametrize(("start", "d"), [("fixed", 5), ("fixed", 6), ("random", 10**6)])
    def test_the_same_draws_give_the_same_runs(self, variant, start, d):
        options = {"d": d, "t": model().dt(d) * np.array([0, 3, 25]), "seeds": [9, 2, 4]}
        gpu = sl.simulate(model(**variant), start, device="cuda", **options)
        for name, expected in sl.simulate(model(**variant), start, **options).items():
            np.testing.assert_allclose(gpu[name], expected, rtol=0, atol=1e-9)
        assert gpu.device == "cuda"
        assert sl.rebuild(gpu).identical(gpu)

    @pytest.mark.parametrize("gamma", [2, 1e5])
    def test_errors_reduced_on_the_device_and_checkpoints(self, gamma, monkeypatch):
        fields = {
            "model": sl.Model(p=3, k=2, gamma=gamma, noise=1),
            "start": sl.Start("span", P=[[1, 0.3], [0.3, 2]]),
        }
        fields |= {"d": 6, "steps": (0, 1, 9), "odes": ("full", "frozen")}
        gpu, solutions = Case(**fields, device="cuda"), runs.solve_odes(Case(**fields))
        monkeypatch.setattr(runs, "_CALL_SECONDS", 1e-5)
        monkeypatch.delattr(chain.CudaChain, "advance")
        batch = runs.Batch(gpu, range(7), False, solutions)
        while not batch.finished:
            batch.advance()
            saved, batch = batch.checkpoint(), runs.Batch(gpu, range(7), False, solutions)
            batch.restore(saved)
        for name, expected in runs.run(Case(**fields), range(7), False, solutions).items():
            np.testing.assert_allclose(batch.results[name], expected, rtol=1e-6, atol=1e-7)
        assert np.isnan(batch.results["runs/risk"]).any() == (gamma > 2)

    def test_the_workflow(self, tmp_path):
        study = {"kind": "sweep", "d": 8, "p": 2, "gamma": 2, "seeds": 10, "keep": 1}
        write_config(tmp_path, {"s": study | {"device": "cuda"}})
        assert (
            "on 1 workers" in snakemake(tmp_path, "-c2", "results/s/cases.csv").stdout
            or not SIMULATED
        )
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
        assert "9 passed" in run(command, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}).stdout

    def test_asking_for_a_gpu_without_one_is_an_error():
        with pytest.raises(ValueError, match="no GPU that numba can use"):
            sl.simulate(model(), d=10, t=1, device="cuda")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_host_build_of_the_gpus_step_has_the_same_runs_and_law(variant):
    m, d, seeds, layered = model(**variant), 7, 4000, bool(variant)
    port = Port(numba.njit)
    step, record = port(overlaps.stepper(m.activation, m.teacher, layered)), port(overlaps.record)

    @numba.njit
    def train(own, words, labels, rate):
        weights, z, rows = (own, own[4:], own[10:], own[16:]), np.zeros(8), np.zeros(18)
        work = np.zeros(3), np.zeros(3), np.zeros(3), np.zeros(5), z, z[2:]
        rng = words[0], words[1], words[2], words[3]
        for _ in range(40):
            rng = step(rng, weights, work, 3, 2, labels, rate, d - 5.0)
        record(weights, rows, 3, 2, layered)
        return rows[: 3 * (5 + layered)].reshape(3, -1)[:, :3]

    case = Case(model=m, start=sl.Start("fixed"), d=d, steps=(40,))
    a, factor = starts.second_layer(case.start, m), starts.factor(case.first_overlaps(0))
    (first,), words = (
        overlaps.packed(m, factor[None], a, 1),
        generator_states(map(case.identity.stream, range(seeds))),
    )
    Q = np.array([train(first.copy(), each, m.teacher_layer, rates(m, d)) for each in words])
    options = {"d": d, "t": case.time, "seeds": seeds}
    np.testing.assert_allclose(Q, sl.simulate(m, **options).Q[:, 0], rtol=0, atol=1e-9)
    assert_same_mean(Q, sl.simulate(m, **options, engine="weights").Q.values[:, 0])


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs the extra cuda")
@pytest.mark.parametrize(
    "variant", [("erf", "erf", False), ("relu", "tanh", True), ("hermite3", "square", False)]
)
def test_the_kernels_compile_for_sm_90(variant, monkeypatch):
    from numba import cuda

    hopper = types.SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: hopper)
    real, rate = numba.float64, numba.typeof(rates(model(), 9))
    signatures = {
        chain.advance_kernel(*variant, 8, 4): (
            real[:, ::1],
            numba.uint64[:, ::1],
            numba.int64[::1],
            real[:, :, ::1],
            real[::1],
            rate,
            real,
        ),
        chain.reduce_kernel("erf", 8, 4): (
            real[:, :, ::1],
            real[:, :, ::1],
            real[:, ::1],
            real[:, :, ::1],
        ),
    }
    for kernel, signature in signatures.items():
        ptx = cuda.compile_ptx(kernel, signature, cc=(9, 0))[0]
        assert ".target sm_90" in ptx
        assert "fma.rn.f64" in ptx
        assert "f32" not in ptx


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"engine": "weights"}, "only the engine 'overlaps'"),
        ({"inputs": "uniform"}, {}, "only the engine 'overlaps'"),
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
