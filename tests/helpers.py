"""What several test files share: statistical checks, running cases, and running the workflow."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.analysis.result import Result
from sgdlimit.runs import solutions
from sgdlimit.runs.batch import Batch

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
SIGMAS = 4.5  # Standard errors. A right result fails one comparison in 150,000.


def assert_same_mean(first, second):
    """Assert that two samples, along their first axes, have means within `SIGMAS`."""
    se = np.sqrt(first.var(0, ddof=1) / len(first) + second.var(0, ddof=1) / len(second))
    assert (np.abs(first.mean(0) - second.mean(0)) <= SIGMAS * se + 1e-12).all()


def assert_mean(sample, expected):
    se = sample.std(0, ddof=1) / np.sqrt(len(sample))
    assert (np.abs(sample.mean(0) - expected) <= SIGMAS * se + 1e-12).all()


def weights(p, k, d, shape="generic", seed=0):
    """Return students' and teachers' weights. Every `shape` but the default has a singular Ω."""
    rng = np.random.default_rng(seed)
    student, teacher = rng.standard_normal((p, d)), rng.standard_normal((k, d))
    if shape == "span":
        student = rng.standard_normal((p, k)) @ teacher / np.sqrt(k)
    if shape == "twins":
        student[1], teacher[-1] = student[0], teacher[0]
    if shape == "zero":
        student[:] = 0
    return student, teacher


def run_case(case, seeds, kept=True):
    """Return the seeds' results and the ODEs that they share, by their paths."""
    shared = solutions.solve_shared(case)
    return Batch(case, seeds, kept, shared).run() | shared


def run_with_stops(case, seeds, kept):
    """Return the results of a batch that is made again from a checkpoint after each call of its
    kernel, and how often that was."""
    shared, saved, stops = solutions.solve_shared(case), None, 0
    while True:
        batch = Batch(case, seeds, kept, shared)
        if saved:
            batch.restore(saved)
        try:
            return batch.run(Mock(side_effect=[None, InterruptedError])), stops
        except InterruptedError:
            saved, stops = batch.checkpoint(), stops + 1


def run_study(study):
    """Return a study's results, as NumPy arrays that a test may change."""
    return [Result(case, run_case(case, range(case.seeds))) for case in study.cases]


def identities(settings):
    """Return the name of seed 0's random stream in each case of a study, by the case's name."""
    cases = studies.parse({"kind": "sweep"} | settings).cases
    return {case.identity.name: case.identity.stream(0) for case in cases}


def altered(results, change):
    """Return the results with `change(case, path, values)` applied to every array."""
    return [
        Result(r.case, {path: change(r.case, path, values) for path, values in r.arrays.items()})
        for r in results
    ]


def verdicts(study, results):
    with np.errstate(all="ignore"):
        return {claim.name: claim.verdict for claim in study.claims(results)}


def snakemake_command(folder, *arguments):
    return [BIN / "snakemake", "-s", ROOT / "Snakefile", "--directory", folder, *arguments]


def run(command, check=True, **options):
    """Run a program. Its `stdout` is all that a terminal would show."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=400, **options
    )
    assert not check or done.returncode == 0, done.stdout
    return done


def snakemake(folder, *arguments, **options):
    return run(snakemake_command(folder, *arguments), **options)


def package_copy(folder):
    """Copy the package, and return the copy's folder and an environment that imports it."""
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(sl.__file__).parent, folder / "sgdlimit", ignore=ignored)
    return package, os.environ | {"PYTHONPATH": str(folder)}


def write_config(folder, studies, **rest):
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps({"studies": studies} | rest))
    return folder


def assert_same_results(first, second):
    """Assert that two studies' folders hold the same stores and tables, bit for bit."""
    assert sl.load(first).equals(sl.load(second))
    for name in "cases.csv", "claims.json":
        assert (first / name).read_bytes() == (second / name).read_bytes()


def wait_for(condition, seconds=180):
    """Return the first true value that `condition()` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def batches(folder):
    """Return when each finished batch in a working folder's cache was written, by its file."""
    files = (file for file in folder.glob("cache/*/[0-9]*.npz") if "checkpoint" not in file.name)
    return {file: file.stat().st_mtime_ns for file in files}


def running_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]


def in_this_process(folder, name, settings, monkeypatch):
    """Run a study's jobs up to its published tables, with no Snakemake and no cluster.

    Return its results' folder, and the steps that each run took, summed over the runs.
    """
    from sgdlimit.config import canonical
    from sgdlimit.execution.events import Sender
    from sgdlimit.execution.jobs import Job, assemble, compute, publish

    request = folder / "results" / name / "settings.json"
    (work := request.parent / ".work/0").mkdir(parents=True, exist_ok=True)
    shutil.rmtree(work / "tables", ignore_errors=True)
    request.write_text(json.dumps(canonical.settings(studies.parse({"kind": "sweep"} | settings))))
    site = json.dumps({"cache": str(folder / "cache")})
    with monkeypatch.context() as patch:
        patch.setattr(compute, "QUICK_SECONDS", np.inf)
        steps = counted_steps(patch)
        for job, inputs, output in [
            (compute.integrate, [request], work / "odes.json"),
            (compute.simulate, [request], work / "runs.json"),
            (assemble.aggregate, [request, work / "runs.json"], work / "tables"),
            (publish.publish, [work / "tables"], request.with_name("claims.json")),
        ]:
            job(Job(job.__name__, inputs, output, Sender(job.__name__, work / "events"), site))
    return request.parent, sum(steps)


def counted_steps(monkeypatch):
    """Return a list that gains the steps that each batch takes, summed over its runs."""
    steps, run_batch = [], Batch.run

    def step_reached(batch):
        return int(batch.checkpoint()["progress"][0])

    def counting(batch, *arguments):
        before = step_reached(batch)
        results = run_batch(batch, *arguments)
        steps.append((step_reached(batch) - before) * len(results["runs/risk"]))
        return results

    monkeypatch.setattr(Batch, "run", counting)
    return steps


def job_log(folder, name):
    """Return what the named job of the study s has logged so far."""
    return "".join(file.read_text() for file in folder.glob(f"logs/s/*/{name}.log"))
