"""Compare the CPU time that `sgdlimit plan` predicts with that of a real run on one core.

python benchmarks/plan.py CONFIG [CONFIG ...]

Each CONFIG is a file, or the name of an example. It is planned and run in a new folder, each time
with an empty cache of kernels.
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from sgdlimit.config import examples

COMMAND = [sys.executable, "-c", "from sgdlimit.cli import app; app()"]
SECONDS_BY_UNIT = {"s": 1, "min": 60, "h": 3600}


def timed(folder: Path, *arguments: str | Path) -> tuple[str, float]:
    """Return the output of a subcommand, and the CPU time of all its processes."""
    # Matplotlib's list of fonts would be made anew in the empty cache, so it is given its own.
    fonts = os.environ.get("MPLCONFIGDIR", str(Path.home() / ".cache" / "matplotlib"))
    with tempfile.TemporaryDirectory() as kernels:
        environment = os.environ | {"XDG_CACHE_HOME": kernels, "MPLCONFIGDIR": fonts}
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        output = subprocess.check_output([*COMMAND, *arguments], cwd=folder, env=environment)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return output.decode(), after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(config: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        plan, planning = timed(Path(folder), "plan", "--configfile", config)
        _, real = timed(Path(folder), "run", "--cores", "1", "--configfile", config)
    total = re.search(r"about ([\d,.]+) (\w+) of CPU time", plan)
    assert total is not None
    planned = float(total[1].replace(",", "")) * SECONDS_BY_UNIT[total[2]]
    return f"{planned:8.0f} s {real:8.1f} s {planned / real:6.2f} {planning:8.1f} s"


if __name__ == "__main__":
    print(f"{'config':24}    planned       real  ratio   planning")
    for name in sys.argv[1:]:
        file = examples.by_name().get(name) or Path(name).resolve()
        print(f"{Path(name).stem:24} {compare(file)}", flush=True)
