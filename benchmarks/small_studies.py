"""Compare the workflow's overhead with another checkout's, by the CPU time of ten tiny studies.

python benchmarks/small_studies.py OTHER_CHECKOUT [ROUNDS]
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TINY = {"kind": "sweep", "d": [32, 64], "p": 2, "noise": 0.01, "seeds": 4}


def cpu_seconds(checkout: Path, count: int) -> float:
    """Return the CPU time that a checkout's workflow takes for so many tiny studies."""
    studies = {f"s{number}": TINY | {"gamma": 1 + number / 10} for number in range(count)}
    command = [sys.executable, "-m", "snakemake", "--cores", "2", "-s", checkout / "Snakefile"]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps({"studies": studies}))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    checkouts = Path(__file__).resolve().parents[1], Path(sys.argv[1]).resolve()
    for checkout in checkouts:  # This compiles the kernels.
        cpu_seconds(checkout, 1)
    ratios = []
    for _ in range(int(sys.argv[2]) if sys.argv[2:] else 3):
        own, other = (cpu_seconds(checkout, 10) for checkout in checkouts)
        ratios.append(own / other)
        print(f"{own:.1f} s against {other:.1f} s")
    print(f"The median ratio is {statistics.median(ratios):.2f}.")
