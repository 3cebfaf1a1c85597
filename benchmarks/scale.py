"""The real workflow at scale: its time, memory and files, beside the plan's estimate.

python benchmarks/scale.py [NAME ...]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import sgdlimit as sl

SHORT = {"kind": "sweep", "d": 256, "gamma_eff": 1, "noise": 0.01, "records": 33, "keep": 64}
STUDIES = {
    "1e5-runs": SHORT | {"seeds": 10**5},
    "1e6-runs": SHORT | {"seeds": 10**6},
    "2000-cases": SHORT
    | {"d": list(range(100, 200)), "gamma_eff": [(i + 1) / 20 for i in range(20)], "seeds": 8},
}
STUDIES["10000-grid"] = STUDIES["2000-cases"] | {"d": list(range(100, 600)), "layout": "grid"}
SGDLIMIT = Path(sys.executable).with_name("sgdlimit")


def largest_process(parent: psutil.Process) -> int:
    """Return the resident bytes of the largest of a process and its descendants."""
    try:
        return max(p.memory_info().rss for p in [parent, *parent.children(recursive=True)])
    except psutil.NoSuchProcess:
        return 0


def measure(name: str, folder: Path) -> None:
    """Run the named study in a folder, and print its plan, its costs and its time to open."""
    (folder / "config.yaml").write_text(json.dumps({"studies": {"s": STUDIES[name]}}))
    plan = subprocess.run(
        [SGDLIMIT, "plan"], cwd=folder, capture_output=True, text=True, check=True
    )
    before, began, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    with (folder / "output").open("w") as log:
        process = psutil.Popen([SGDLIMIT, "run"], cwd=folder, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, largest_process(process))
            time.sleep(0.2)
    wall, after = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    output = (folder / "output").read_text()
    if process.returncode:
        sys.exit(output)
    paths = [path for top in ("cache", "results") for path in (folder / top).rglob("*")]
    print(f"\n{name}\n{plan.stdout}")
    print(
        f" {wall:.0f} s, {sum(after[:2]) - sum(before[:2]):.0f} s of CPU, largest process "
        f"{peak / 1e9:.2f} GB, {len(paths):,} files and folders, "
        f"{sum(path.stat().st_size for path in paths if path.is_file()) / 1e6:,.0f} MB"
    )
    first = STUDIES[name]["d"]
    one_case = {"d": first[0] if isinstance(first, list) else first, "gamma_eff": 1}
    path = folder / "results/s"
    ways = {
        "one case, with the imports": lambda: sl.load(path, **one_case),
        "one case": lambda: sl.load(path, **one_case),
        "the Dataset": lambda: sl.dataset(path),
        "the Dataset, and reading its errors": lambda: sl.dataset(path).error.load(),
    }
    for label, opening in ways.items():
        began = time.monotonic()
        opening()
        print(f" opening {label}: {time.monotonic() - began:.2f} s", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch))
