"""The GPU's kernels against the CPU's.

With a GPU, `pytest tests/engines/test_cuda.py` is the whole check. Without one, the same tests run
the kernels' source built for the host, by host/cupy.py. With CuPy, it is also compiled for sm_90.
"""

import importlib.util
import os
import re
import sys
import uuid
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from own_models import MODELS

import sgdlimit as sl
from sgdlimit.config import schema
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.execution.cluster.connect import connect
from sgdlimit.kernels import special
from sgdlimit.kernels.gpu import (
    THREADS_A_BLOCK,
    launch,
    load_cupy,
    raw_kernel,
    visible_devices,
    zeros,
)
from sgdlimit.kernels.primitives import each_group, loop
from sgdlimit.runs import batch, solutions
from sgdlimit.runs.case import Case
from sgdlimit.runs.passage import Passage

import random_models
from helpers import ROOT, assert_same_mean, run_case, run_with_stops, snakemake, write_config

HOST = Path(__file__).parent / "host"
try:
    HAS_GPU = bool(load_cupy())
except ValueError:
    HAS_GPU = False

LAYERED = {"gamma_second": 0.7, "weight_decay": 0.1, "teacher_second": [1.5, -0.7]}
FORMULA = "max(sin(x), x^2/8) + log(1 + exp(x)) - abs(x)^1.5/9 + hermite(2, erf(x))"
ATTENTION = "x = input(2); loss = sum((softmax(z @ z.T) - softmax(h @ h.T))^2)/2; risk = loss"
AUTOENCODER = (
    "x = normal(k) @ W_star + input(); gap = x - sigma(h) @ W; loss = gap @ gap/2; "
    "risk = gap @ gap - x @ x"
)
MANY_INPUTS = {"p": 9, "equations": "x = input(64)"}
VARIANTS = [
    {},
    {"activation": "relu", "teacher_activation": "tanh"} | LAYERED,
    {"activation": FORMULA, "teacher_activation": "sign"},
    {"spherical": True, "schedule": "1/(1 + alpha)", "readout": "sqrt", "gamma_second": 0.7},
    {"loss": "logistic", "target": "step(z1 + 0.3*zeta)", "noise": 0},
    {"equations": MODELS["the rest"][2] + "risk = sum(v)", "noise": 0},
    {
        "equations": MODELS["dropout"][2].replace("0.7", "keep") + ";" + MODELS["AdaGrad-Norm"][2],
        "parameters": {"keep": sl.Schedule(alpha=[0, 0.4], value=[0.9, 0.6])},
    },
    {"momentum": 0.6, "weight_decay": 0.1},
    {"batch": 2, "gamma_second": 0.7},
    {"batch": 5, "momentum": 0.5, "spherical": True},
    {"spectrum": [0.5, 1.5], "schedule": "1/(1 + alpha)"},
    {"spectrum": [0.5, 1.5], "batch": 2, "equations": MODELS["AdaGrad-Norm"][2]},
    {"momentum": 0.5, "equations": MODELS["XOR"][2], "noise": 0},
    {"equations": ATTENTION, "noise": 0},
    {"equations": AUTOENCODER, "noise": 0, "gamma": 0.2, "momentum": 0.5},
    {"equations": "x = input(2); dw = -gamma*inv(eye(2) + xx) @ grad(loss, h)", "batch": 2},
]
WIDEST_IN_REGISTERS = [
    {"p": 8, "k": 4} | options
    for options in (
        {},
        {"momentum": 0.9},
        {"batch": 4},
        {"batch": 64, "gamma_second": 1},
        {"spectrum": [0.5, 1.5], "spherical": True},
        {"spectrum": [0.5, 1.5], "equations": MODELS["AdaGrad-Norm"][2]},
    )
]


def model(**variant):
    return sl.Model(**{"p": 3, "k": 2, "gamma": 2, "noise": 0.1} | variant)


def example(name):
    """Return the model and the start of an example's first case."""
    case = schema.load([ROOT / f"examples/{name}.yaml"], {}).studies[name].cases[0]
    return case.model, case.start


def with_long_vector(length):
    return model(p=2, noise=0, equations=f"y = y0 + mean(tanh(normal({length}) * z1))"), "fixed"


EXHAUSTIVE = pytest.mark.exhaustive
EXAMPLES = "attention", "denoising", "gan", "episodes", "sanger", "averaging"
ON_VECTORS = {name: example(name) for name in EXAMPLES} | {
    f"length {length}": with_long_vector(length) for length in (100, 200, 1000)
}


@pytest.fixture
def cupy(monkeypatch):
    """Return CuPy if there is a GPU. If not, install its stand-in, here and in child processes."""
    if not HAS_GPU:
        specification = importlib.util.spec_from_file_location("cupy", HOST / "cupy.py")
        stand_in = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(stand_in)
        monkeypatch.setitem(sys.modules, "cupy", stand_in)
        monkeypatch.setenv("PYTHONPATH", str(HOST), prepend=os.pathsep)
    raw_kernel.cache_clear()
    return load_cupy()


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr("sgdlimit.kernels.gpu.launch", counter := Mock(wraps=launch))
    return counter


@pytest.mark.usefixtures("cupy")
class TestOnDevice:
    @pytest.mark.parametrize("variant", VARIANTS)
    def test_the_same_draws_give_the_same_runs(self, variant):
        smallest_d = 10 if "spectrum" in variant else 5
        for start, d in ("fixed", smallest_d), ("fixed", smallest_d * 6 // 5), ("random", 10**6):
            self.assert_same_runs(variant, start, d)

    def assert_same_runs(self, variant, start, d):
        options = {"d": d, "t": model(**variant).dt(d) * np.array([0, 3, 25]), "seeds": 70}
        gpu = sl.simulate(model(**variant), start, device="cuda", **options)
        for name, expected in sl.simulate(model(**variant), start, **options).items():
            # The host's estimate of a sampled measure's error magnifies the states' rounding.
            rtol = 1e-4 if name.endswith("_error") else 0
            np.testing.assert_allclose(gpu[name], expected, rtol=rtol, atol=1e-9)
        assert gpu.device == "cuda"
        assert sl.rebuild(gpu).identical(gpu)

    @pytest.mark.parametrize(("p", "variant"), [(40, LAYERED), (14, {"momentum": 0.5, "batch": 2})])
    def test_a_state_that_is_too_large_for_registers(self, p, variant):
        options = {"d": 50, "alpha": [0, 0.5], "seeds": 2}
        gpu, cpu = (
            sl.simulate(model(p=p, **variant), device=x, **options) for x in ("cuda", "cpu")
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
        on_cpu = batch.Batch(cpu, range(7), False, solutions.solve_shared(cpu)).run()
        monkeypatch.setattr(batch, "CALL_SECONDS", 1e-5)
        monkeypatch.setattr("sgdlimit.engines.cuda.CudaRuns.advance", None)
        on_gpu, stops = run_with_stops(Case(**fields, device="cuda"), range(7), kept=False)
        assert stops > 0
        for name, expected in on_cpu.items():
            np.testing.assert_allclose(on_gpu[name], expected, rtol=1e-6, atol=1e-7)
        assert np.isinf(on_gpu["runs/risk"]).any() == (gamma > 2)

    @pytest.mark.parametrize(
        ("variant", "has_risk_on_device"),
        [
            (LAYERED | {"momentum": 0.5}, True),
            ({"spectrum": [0.5, 1.5], "batch": 2}, True),
            ({"equations": MODELS["dropout"][2]}, True),
            ({"equations": "risk = 3 * (y - f)^2", "readout": "sqrt"}, True),
            ({"activation": "tanh", "measures": ["loss"]}, False),
            ({"target": "z1 + z1*z2"}, False),
            ({"equations": "y0 = mean(tanh(z))"}, False),
        ],
    )
    def test_the_error_of_every_model_is_reduced_on_the_device(
        self, variant, has_risk_on_device, monkeypatch
    ):
        fields = {"model": model(**variant), "start": "fixed", "d": 40, "steps": (0, 7, 30)}
        shared = solutions.solve_shared(Case(**fields))
        on_cpu = batch.Batch(Case(**fields), range(70), False, shared).run()
        monkeypatch.delattr("sgdlimit.runs.errors.distances")
        monkeypatch.delattr("sgdlimit.engines.protocol.peaks_of_states")
        if has_risk_on_device:
            monkeypatch.delattr("sgdlimit.theory.means.risk.measures")
        on_gpu = batch.Batch(Case(**fields, device="cuda"), range(70), False, shared).run()
        assert on_cpu["runs/peak_Q"][:, 1:].all()
        for name, expected in on_cpu.items():
            np.testing.assert_allclose(on_gpu[name], expected, rtol=0, atol=1e-9)

    @pytest.mark.parametrize(
        "model_name",
        [
            name if name in ("sanger", "length 1000") else pytest.param(name, marks=EXHAUSTIVE)
            for name in ON_VECTORS
        ],
    )
    def test_models_on_vectors(self, model_name):
        own, start = ON_VECTORS[model_name]
        options = {"d": 30, "alpha": [0, 0.5], "seeds": 2}
        gpu, cpu = (sl.simulate(own, start, device=x, **options) for x in ("cuda", "cpu"))
        for name, expected in cpu.items():
            np.testing.assert_allclose(gpu[name], expected, rtol=0, atol=1e-9)

    @pytest.mark.filterwarnings("ignore:the numerical error")
    @pytest.mark.parametrize("on_vectors", [False, True])
    @pytest.mark.parametrize(
        "number", [0, *(pytest.param(n, marks=EXHAUSTIVE) for n in range(1, 12))]
    )
    def test_random_programs(self, number, on_vectors):
        keys = random_models.program(number, on_vectors) | {"inputs": "gaussian"}
        keys.pop("start", None)  # From singular overlaps, rounding may choose another basis.
        keys["gamma"] = keys.pop("gamma_eff")
        own = sl.Model(**keys)
        options = {"d": 210, "alpha": [0, 0.5, 1], "seeds": 3}
        gpu, cpu = (sl.simulate(own, device=x, **options) for x in ("cuda", "cpu"))
        for name in (name for name in cpu if not name.endswith("_error")):
            np.testing.assert_allclose(gpu[name], cpu[name], rtol=1e-9, atol=1e-9)

    @pytest.mark.parametrize(
        ("variant", "test"),
        [
            ({}, {"of": "risk", "below": 0.03}),
            ({"schedule": "1/(1 + alpha)"}, {"of": "M", "above": 0.43, "stop": False}),
            ({"momentum": 0.5}, {"of": "M[1,0]", "above": 0.25}),
            (LAYERED, {"of": "a[1]", "below": 0.5}),
            ({"activation": "square", "gamma": 0.9}, {"of": "M[0,0]", "below": 0}),  # Many diverge.
            ({"activation": "relu"}, {"of": "risk", "below": 0.05}),
        ],
    )
    def test_passages_are_those_of_the_cpu_in_a_few_launches(self, variant, test, launches):
        fields = {"model": model(**variant), "start": "fixed", "d": 30, "steps": (0, 40, 400)}
        fields |= {"odes": (), "passage": Passage(**test)}
        on_cpu = run_case(Case(**fields), range(70))
        on_gpu = run_case(Case(**fields, device="cuda"), range(70))
        assert len(np.unique(on_cpu["runs/passage_step"])) > 5
        for name, expected in on_cpu.items():
            np.testing.assert_allclose(on_gpu[name], expected, rtol=1e-6, atol=1e-9)
        assert launches.call_count <= 2

    def test_a_passage_goes_on_from_checkpoints(self, monkeypatch):
        fields = {"model": model(), "start": "fixed", "d": 30, "steps": (0, 40, 400), "odes": ()}
        fields |= {"passage": Passage(of="risk", below=0.03)}
        on_cpu = run_case(Case(**fields), range(7))
        monkeypatch.setattr(batch, "CALL_SECONDS", 1e-4)
        on_gpu, stops = run_with_stops(Case(**fields, device="cuda"), range(7), kept=True)
        assert stops > 2
        for name, expected in on_cpu.items():
            np.testing.assert_allclose(on_gpu[name], expected, rtol=0, atol=1e-9)

    def test_runs_from_random_starts_are_compared_in_a_few_launches(self, launches):
        fields = {"model": model(), "start": "random", "d": 300, "steps": (0, 900)}
        on_cpu = run_case(Case(**fields), range(2))
        on_gpu = run_case(Case(**fields, device="cuda"), range(2))
        assert on_cpu["runs/peak_Q"][:, 1:].all()
        for name, expected in on_cpu.items():
            np.testing.assert_allclose(on_gpu[name], expected, rtol=0, atol=1e-9)
        assert launches.call_count <= 2

    def test_running_out_of_memory_is_explained(self):
        with pytest.raises(MemoryError, match=r"with [\d.]+ of its [\d.]+ GB free"):
            zeros(2**20, 2**20)

    @pytest.mark.slow
    def test_the_workflow(self, tmp_path):
        study = {"kind": "sweep", "d": 8, "p": 2, "gamma": 2, "seeds": 10, "keep": 1}
        write_config(tmp_path, {"s": study | {"device": "cuda"}})
        output = snakemake(tmp_path, "-c2", "results/s/cases.csv").stdout
        assert f"on {min(len(visible_devices()), 2)} workers" in output
        on_gpu, expected = (
            sl.summary(sl.load(tmp_path / "results/s")),
            sl.summary(sl.sweep(**study)),
        )
        assert on_gpu.device.item() == "cuda"
        assert on_gpu.error_mean.item() == pytest.approx(expected.error_mean.item(), abs=1e-9)

    @pytest.mark.parametrize(
        ("variant", "sizes"),
        [
            ({}, {"d": 6, "t": 3}),
            ({"k": 1, "spectrum": [4, 0.5]}, {"d": 12, "alpha": 1}),
            ({"k": 1, "momentum": 0.6}, {"d": 12, "alpha": 1}),
        ],
    )
    def test_the_law_from_singular_overlaps_is_that_of_the_weights_engine(self, variant, sizes):
        gpu, cpu = (
            sl.simulate(model(**variant), "span", seeds=20_000, **sizes, **x)
            for x in ({"device": "cuda"}, {"engine": "weights"})
        )
        assert_same_mean(gpu.Q.values, cpu.Q.values)
        assert_same_mean(gpu.M.values**2, cpu.M.values**2)


def test_quotients_and_roots_from_the_estimates_of_a_gpu_are_accurate(cupy):
    def kernel(arguments, out):
        for group in each_group(1):
            for i in loop(arguments.length):
                x = arguments.in_lanes()[i]
                values = special.quotient(3, -x), special.root(x), special.inverse_root(x)
                for place, value in enumerate(values):
                    out.in_lanes()[group, place, i] = value

    x = np.r_[0, np.geomspace(1e-290, 1e300, 2**18 - 1)]
    out = cupy.zeros((1, 3, len(x) // THREADS_A_BLOCK, THREADS_A_BLOCK))
    launch(kernel, 1, x.reshape(-1, THREADS_A_BLOCK), out)
    values = cupy.asnumpy(out).reshape(3, -1)
    np.testing.assert_allclose(values[:, 1:], [-3 / x[1:], x[1:] ** 0.5, x[1:] ** -0.5], rtol=5e-16)
    assert values[1, 0] == 0
    assert np.isfinite(values[2, 0])


@pytest.mark.skipif(HAS_GPU, reason="this machine has one")
def test_asking_for_a_gpu_without_one_is_an_error():
    with pytest.raises(ValueError, match="no GPU that CuPy can use"):
        sl.simulate(model(), d=10, t=1, device="cuda")


@pytest.fixture(scope="module")
def nvrtc():
    pytest.importorskip("cupy", reason="needs the extra cuda12 or cuda13")
    module = importlib.import_module("cupy_backends.cuda.libs.nvrtc")
    module.getVersion()  # The first call loads NVRTC, for which it needs CuPy and not its stand-in.
    return module


@pytest.mark.parametrize(
    "variant",
    [
        *VARIANTS,
        {"activation": "hermite3", "teacher_activation": "square"},
        *WIDEST_IN_REGISTERS,
        {"p": 14},
        {"p": 76, "k": 4},
        MANY_INPUTS,
        {"p": 20, "momentum": 0.5},
    ],
)
def test_the_kernels_compile_for_sm_90(variant, nvrtc, cupy, monkeypatch):
    keeps_bands = "spectrum" in variant
    fields = {"model": model(**variant), "start": "fixed", "bands": keeps_bands}
    for ptx, frame, spills in compiled_kernels(fields, nvrtc, cupy, monkeypatch):
        if fields["model"].p <= 8:
            assert ".local" not in ptx
            assert frame <= spills + 16  # A frame is rounded up.


@pytest.mark.parametrize("variant", ON_VECTORS.values(), ids=ON_VECTORS)
def test_models_on_vectors_compile_for_sm_90(variant, nvrtc, cupy, monkeypatch):
    fields = dict(zip(("model", "start"), variant, strict=True))
    assert compiled_kernels(fields | {"odes": ()}, nvrtc, cupy, monkeypatch)


def compiled_kernels(fields, nvrtc, cupy, monkeypatch):
    """Return the PTX of each of a case's kernels, and the bytes of its stack and of its spills."""
    monkeypatch.setattr(cupy, "RawKernel", Mock())
    case = Case(**fields, d=100, steps=(0,), device="cuda")
    batch.Batch(case, [0], case.bands, solutions.solve_shared(case)).run()
    raw_kernel.cache_clear()
    assert cupy.RawKernel.called
    kernels = []
    for call in cupy.RawKernel.call_args_list:
        # With a GPU, NVRTC caches code that it has seen, and then reports nothing about it.
        source = call.args[0].replace(" kernel(", f" kernel_{uuid.uuid4().hex}(")
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        nvrtc.compileProgram(program, ["-arch=sm_90", "--ptxas-options=-v"])
        ptx, log = nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
        print(log)
        assert ".f64" in ptx
        assert ".f32" not in ptx
        sizes = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log).groups()
        kernels.append((ptx, *map(int, sizes)))
    assert max(frame for _, frame, _ in kernels) < 10_000
    return kernels


@pytest.mark.parametrize(
    ("variant", "is_unrolled", "needs_workspace"),
    [
        ((model(p=8, k=4), "fixed"), True, False),
        (with_long_vector(1000), False, True),
        ((model(p=76), "fixed"), False, False),
    ],
)
def test_long_arrays_are_neither_unrolled_nor_on_the_stack(
    variant, is_unrolled, needs_workspace, cupy, monkeypatch
):
    monkeypatch.setattr(cupy, "RawKernel", Mock())
    case = Case(model=variant[0], start="fixed", d=100, steps=(0,), device="cuda")
    case.backend.start(batch.engine_setup(case, [0])).advance(np.zeros(1, int), np.empty(0))
    raw_kernel.cache_clear()
    source = cupy.RawKernel.call_args.args[0]
    on_stack = re.findall(r"double \w+\[(\d+)\] = ", source)
    assert sum(map(int, on_stack)) < 1100
    assert ("= workspace +" in source) == needs_workspace
    turns = re.findall(r"#pragma unroll\n.* < (\d+);", source)
    assert max(map(int, turns)) == 84 if is_unrolled else max(map(int, turns)) < 50


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"engine": "weights"}, "only the engine 'overlaps'"),
        ({"inputs": "uniform"}, {}, "only the engine 'overlaps'"),
        ({"p": 100}, {}, "up to 80"),
        ({"p": 70, "equations": "x = input(128)"}, {}, "up to 32,768 entries"),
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
