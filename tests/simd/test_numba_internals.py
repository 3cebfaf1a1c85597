"""The disk cache of compiled kernels, which rests on numba's private parts."""

import os
import subprocess
import sys

import numpy as np
import pytest

from sgdlimit.simd.compiler import kernel

from helpers import package_copy, run

RISK = """
import sgdlimit as sl
from sgdlimit.engines.chain.runs import compiled
from sgdlimit.problem import algorithm
model = sl.Model(p=2, k=1, gamma=1, noise=0.1)
risk = sl.simulate(model, d=50, t=1).risk.item()
print(risk, sum(compiled(algorithm.of(model), False, 8).stats.cache_hits.values()))
"""


def test_kernels_do_without_reference_counts():
    def allocate():
        return np.zeros(3)

    with pytest.raises(Exception, match=r"NRT|Only accept returning of array passed"):
        kernel(allocate, object())()


def risk_and_hits(environment):
    risk, hits = run([sys.executable, "-c", RISK], env=environment).stdout.split()
    return float(risk), int(hits)


@pytest.mark.slow
def test_processes_share_a_compile_cache_that_is_never_stale_or_damaged(tmp_path):
    package, environment = package_copy(tmp_path)
    command = [sys.executable, "-c", RISK]
    together = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(3)
    ]
    (risk,) = {float(process.communicate()[0].split()[0]) for process in together}
    assert risk_and_hits(environment) == (risk, 1)
    for pattern in "*advance*.nbc", "*advance*.nbi":
        for file in package.rglob(pattern):
            data = bytearray(file.read_bytes())
            data[len(data) // 2] ^= 1
            file.write_bytes(data if pattern.endswith("c") else data[:20])
        assert risk_and_hits(environment) == (risk, 0)
    helper = package / "simd/special.py"
    helper.write_text(helper.read_text().replace("x * x * -0.5", "x * x * -0.6"))
    assert risk_and_hits(environment)[0] != risk


@pytest.mark.slow
def test_nowhere_to_cache_on_a_processor_with_no_wide_vectors(tmp_path):
    package, environment = package_copy(tmp_path)
    for module in list(package.rglob("__init__.py")):
        (module.parent / "__pycache__").touch()
    blocked = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(package / "py.typed"))
    risk, _ = risk_and_hits(environment | blocked | {"NUMBA_CPU_NAME": "generic"})
    assert risk == pytest.approx(risk_and_hits(os.environ)[0], rel=1e-12)
    assert not list(package.rglob("*.nbi"))
