"""Every way to run gives the numbers that one machine gives."""

import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import distributed
import psutil
import pytest

from sgdlimit.cluster.connect import connect
from sgdlimit.cluster.settings import ClusterSettings

from helpers import BIN, ROOT, assert_same_results, batches, run, running_in, snakemake, wait_for

pytestmark = pytest.mark.slow

TARGET = "results/s/claims.json"
CAPTURE = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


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
        outer = subprocess.Popen([*private, ROOT / "tests/workflow/slurm.sh", home])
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
    assert len(list(work.glob("logs/s/simulate-*"))) > 1
    asked = run([*slurm, "scontrol", "show", "jobs"]).stdout
    assert re.search(r"TimeLimit=00:1\d:00(?s:.*?)MinMemoryNode=1\d{3}M", asked)
    assert_same_results(work / "results/s", undisturbed / "results/s")


def test_dask_jobqueue_replaces_a_cancelled_worker(slurm, folder, undisturbed):
    options = {"scheduler_options": {"host": "127.0.0.1"}, "walltime": "00:20:00"}
    work = folder(
        cluster={"kind": "slurm", "workers": 2, "options": options, "checkpoint_seconds": 0.1}
    )
    cancelled = cancel_a_job_under_way(slurm, work, process := start(slurm, work, "run"))
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    assert "Traceback" not in output
    assert not list(work.glob("cache/keys-*/*"))
    assert len(queue(slurm, "--states=all")) > len(cancelled) == 2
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


@pytest.fixture
def scheduler(tmp_path):
    """A scheduler's file, and a function that gives it a worker."""
    file, started = tmp_path / "scheduler.json", []
    shared = ["--scheduler-file", file, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]

    def launch(role, *options, before=()):
        command = [*before, sys.executable, "-m", "dask", role, "--no-dashboard", *shared, *options]
        started.append(subprocess.Popen(command, cwd=tmp_path))

    launch("scheduler", "--port", "0")
    wait_for(lambda: file.exists() and "address" in file.read_text())
    yield file, lambda *before: launch("worker", "--no-nanny", "--nthreads", "2", before=before)
    for process in started:
        process.kill()
        process.wait()


def test_an_existing_scheduler(scheduler, folder, undisturbed):
    file, add_worker = scheduler
    add_worker()
    work = folder(cluster={"kind": "scheduler", "scheduler_file": str(file)})
    snakemake(work, "--cores", "1", TARGET)
    assert_same_results(work / "results/s", undisturbed / "results/s")


def test_workers_without_the_shared_cache_fail_early(scheduler, folder, require):
    require("unshare", namespaces=True)
    file, add_worker = scheduler
    address = re.search(r"tcp://[\d.:]+", file.read_text())[0]
    (cache := (work := folder(cluster={"kind": "scheduler", "address": address})) / "cache").mkdir()
    add_worker("unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0"; exec "$@"', cache)
    done = snakemake(work, "--cores", "1", TARGET, check=False)
    assert done.returncode
    assert "workers need the cache on a shared file system" in done.stdout


def test_our_cluster_refuses_a_client_without_its_keys_and_serves_no_page(tmp_path):
    with connect(ClusterSettings(), 1, 0, tmp_path) as client:
        assert client.submit(abs, -1).result() == 1
        address = client.scheduler.address
        assert address.startswith("tls://127.0.0.1:")
        with pytest.raises(OSError):  # noqa: PT011
            distributed.Client(address.replace("tls", "tcp"), timeout=2)
        with pytest.raises(distributed.comm.core.FatalCommClosedError):
            distributed.Client(address, security=distributed.Security.temporary(), timeout=2)
        port = client.cluster.scheduler.http_server.port
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError, match="404"):
            direct.open(f"http://127.0.0.1:{port}/health")
