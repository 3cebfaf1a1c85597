"""On a real Slurm, in a folder with a space in its name."""

import re
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

import sgdlimit as sl

from helpers import (
    BIN,
    ROOT,
    assert_same_results,
    batches,
    job_log,
    run,
    running_in,
    wait_for,
    write_config,
)

pytestmark = [pytest.mark.slow, pytest.mark.cluster]

TARGET = "results/s/claims.json"
CAPTURE = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
HOST = {"scheduler_options": {"host": "127.0.0.1"}}


@pytest.fixture
def slurm(require):
    """What to put before a command to run it on a private Slurm's login node."""
    require("slurmctld", "slurmd", "munged", "sbatch", "ip", "nsenter", "unshare", namespaces=True)
    with tempfile.TemporaryDirectory() as home:  # A socket's path must be short.
        private = [
            "unshare",
            "--net",
            "--mount",
            "--uts",
            "--pid",
            "--mount-proc",
            "--kill-child",
            "sh",
        ]
        outer = subprocess.Popen([*private, ROOT / "tests/execution/slurm.sh", home])
        try:
            wait_for(Path(home, "started").exists, 30)
            (inner,) = psutil.Process(outer.pid).children()
            enter = ["nsenter", "--net", "--mount", "--uts", "--pid", f"--target={inner.pid}"]
            wait_for(lambda: "idle" in run([*enter, "sinfo"], check=False).stdout, 60)
            yield enter
        finally:
            outer.kill()
            outer.wait()


def start(slurm, work, *arguments):
    command = [*slurm, "env", "--chdir", work, BIN / "sgdlimit", *arguments, "--", TARGET]
    return subprocess.Popen(command, **CAPTURE)


def queue(slurm, *options):
    return run([*slurm, "squeue", "--noheader", "--format=%i", *options]).stdout.split()


def cancel_a_job_under_way(slurm, work, process):
    wait_for(lambda: process.poll() is not None or list(work.glob("cache/*/*.checkpoint.npz")))
    assert process.poll() is None, process.communicate()[0]
    run([*slurm, "scancel", *(cancelled := queue(slurm))])
    return cancelled


def test_the_slurm_executor_and_scancel(slurm, folder, undisturbed):
    work = folder(cluster={"job_cpu_hours": 0.001, "checkpoint_seconds": 0.1})
    flags = [
        "--profile",
        "slurm",
        "--max-threads",
        "1",
        "--retries",
        "0",
        "--slurm-status-command",
        "squeue",
    ]
    flags += [
        "--slurm-init-seconds-before-status-checks",
        "1",
        "--seconds-between-status-checks",
        "1",
    ]
    cancel_a_job_under_way(slurm, work, process := start(slurm, work, "run", *flags))
    output = process.communicate(timeout=400)[0]
    assert process.returncode
    assert "CANCELLED" in output
    assert not (work / "results/s/trajectories.zarr").exists()
    wait_for(lambda: not running_in(work))
    finished, process = batches(work), start(slurm, work, "resume", *flags)
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    assert finished.items() <= batches(work).items()
    assert len(list(work.glob("logs/s/*/simulate-*.log"))) > 1
    asked = run([*slurm, "scontrol", "show", "jobs"]).stdout
    assert re.search(r"TimeLimit=00:1\d:00(?s:.*?)MinMemoryNode=1\d{3}M", asked)
    assert_same_results(work / "results/s", undisturbed / "results/s")


@pytest.mark.parametrize("size", [1, 2])
def test_dask_jobqueue_replaces_cancelled_jobs(size, slurm, folder, undisturbed):
    options = {"scheduler_options": {"host": "127.0.0.1"}, "walltime": "00:20:00"}
    work = folder(
        cluster={
            "kind": "slurm",
            "workers": 2,
            "workers_per_job": size,
            "options": options,
            "checkpoint_seconds": 0.1,
        }
    )
    cancelled = cancel_a_job_under_way(slurm, work, process := start(slurm, work, "run"))
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    assert "Traceback" not in output
    assert not list(work.glob("cache/keys-*/*"))
    assert len(queue(slurm, "--states=all")) > len(cancelled) == 2 // size
    assert all(
        "tls://" in log.read_text() for log in work.glob(f"logs/workers/*-{cancelled[0]}.err")
    )
    wait_for(lambda: not queue(slurm) and not running_in(work))
    assert_same_results(work / "results/s", undisturbed / "results/s")


def test_a_refusal_by_the_batch_system_reaches_the_terminal(slurm, folder):
    options = {"scheduler_options": {"host": "127.0.0.1"}, "queue": "nowhere"}
    process = start(slurm, folder(cluster={"kind": "slurm", "options": options}), "run")
    output = process.communicate(timeout=120)[0]
    assert "invalid partition specified: nowhere" in output
    assert "Traceback" not in output
    assert process.returncode


def jobs(slurm):
    return run([*slurm, "scontrol", "show", "jobs", "--oneliner"]).stdout.splitlines()


def test_the_executor_with_no_profile_of_ours_asks_for_what_a_node_has(slurm, tmp_path):
    """The study could use ten cores. It is then run again, over its old results."""
    flags = ["--executor", "slurm", "--jobs", "10", "--slurm-status-command", "squeue"]
    flags += ["--slurm-init-seconds-before-status-checks", "1"]
    flags += ["--seconds-between-status-checks", "1"]
    study = {"kind": "rate", "p": 2, "gamma_eff": 1, "d": [64, 1024], "records": 5, "seeds": "auto"}
    write_config(work := tmp_path / "Zoë's work", {"s": study | {"seeds": 2}})
    run([BIN / "sgdlimit", "run", TARGET], cwd=work)
    process = start(slurm, write_config(work, {"s": study}), "run", *flags)
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    assert any(re.search(r"NumNodes=1 NumCPUs=4 .*MinMemoryNode=2\d{3}M", x) for x in jobs(slurm))
    assert sl.load(work / "results/s").equals(sl.sweep(**study, progress=False))


def test_a_study_that_adds_seeds_keeps_its_place_in_the_queue(slurm, tmp_path):
    study = {"kind": "rate", "p": 2, "gamma_eff": 1, "d": [64, 2**21], "records": 5}
    study |= {"seeds": "auto", "first_seeds": 32, "budget_minutes": 0.3}
    cluster = {"kind": "slurm", "workers": 1, "options": HOST}
    process = start(slurm, work := write_config(tmp_path, {"s": study}, cluster=cluster), "run")
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    assert job_log(work, "simulate-1of1").count("runs are new") > 1
    assert len(jobs(slurm)) == 1


def test_kill_cancels_the_executors_jobs(slurm, folder):
    flags = ["--profile=slurm", "--max-threads", "1", "--slurm-status-command", "squeue"]
    flags += ["--slurm-init-seconds-before-status-checks", "1"]
    flags += ["--seconds-between-status-checks", "1"]
    process = start(slurm, work := folder(cluster={"checkpoint_seconds": 0.1}), "run", *flags)
    wait_for(lambda: process.poll() is not None or list(work.glob("cache/*/*.checkpoint.npz")))
    (snakemake,) = psutil.Process(process.pid).children()
    snakemake.terminate()
    process.communicate(timeout=120)
    wait_for(lambda: not queue(slurm) and not running_in(work))
    assert "JobState=CANCELLED" in jobs(slurm)[-1]


def test_jobs_of_several_workers_expire_and_are_replaced(slurm, folder, undisturbed, tmp_path):
    """The first job's workers are frozen as they begin, so the study outlasts its minute."""
    site = tmp_path / "dask"
    site.mkdir()
    (site / "jobqueue.yaml").write_text("""
jobqueue:
  slurm:
    walltime: "00:01:00"
    job-script-prologue: ["echo the prologue of the site >&2"]
    worker-extra-args: ["--resources", "site=1"]
    scheduler-options: {host: 127.0.0.1}
""")
    cluster = {"kind": "slurm", "workers": 2, "workers_per_job": 2, "checkpoint_seconds": 0.1}
    work = folder(cluster=cluster)
    process = start([*slurm, "env", f"DASK_CONFIG={site}"], work, "run")
    wait_for(lambda: process.poll() is not None or list(work.glob("cache/*/*.checkpoint.npz")))
    assert process.poll() is None, process.communicate()[0]
    script = run([*slurm, "scontrol", "write", "batch_script", *queue(slurm), "-"]).stdout
    run([*slurm, "scancel", "--full", "--signal=STOP", *queue(slurm)])
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    assert "--resources site=1" in script
    assert "JobState=TIMEOUT" in jobs(slurm)[0]
    assert "job 1 ended; submitting another" in output
    assert "the prologue of the site" in (work / "logs/workers/dask-worker-2.err").read_text()
    assert_same_results(work / "results/s", undisturbed / "results/s")


def test_jobs_that_die_before_they_connect_end_the_run_with_their_log(slurm, folder):
    options = HOST | {"job_script_prologue": ["echo no module of that name >&2; exit 1"]}
    process = start(
        slurm, folder(cluster={"kind": "slurm", "workers": 1, "options": options}), "run"
    )
    output = process.communicate(timeout=300)[0]
    assert process.returncode
    assert "job 4 ended before a worker connected. That is 4 in a row" in output
    assert "dask-worker-4.err:\nno module of that name" in output
    assert len(jobs(slurm)) == 4


def test_a_job_that_waits_in_the_queue_says_why(slurm, folder):
    options = HOST | {"job_extra_directives": "--hold"}
    work = folder(cluster={"kind": "slurm", "workers": 1, "options": options})
    process = start(slurm, work, "run")
    wait_for(lambda: "1 × PENDING JobHeld" in job_log(work, "simulate-1of1"))
    run([*slurm, "scancel", "1"])
    wait_for(lambda: "job 1 ended before a worker connected" in job_log(work, "simulate-1of1"), 120)
    (snakemake,) = psutil.Process(process.pid).children()
    snakemake.terminate()
    process.communicate(timeout=120)
    wait_for(lambda: not queue(slurm) and not running_in(work))
