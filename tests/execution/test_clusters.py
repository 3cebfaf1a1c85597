"""Every way to run gives the numbers that one machine gives."""

import collections
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import distributed
import pytest

import sgdlimit as sl
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.execution.cluster.connect import connect

from helpers import (
    assert_same_results,
    batches,
    job_log,
    run,
    snakemake,
    snakemake_command,
    wait_for,
)

pytestmark = pytest.mark.slow

TARGET = "results/s/claims.json"
CAPTURE = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


Scheduler = collections.namedtuple("Scheduler", "file add_worker processes")


@pytest.fixture
def scheduler(tmp_path):
    """A scheduler's file, a function that gives it a worker, and the processes of both."""
    file, started = tmp_path / "scheduler.json", []
    shared = ["--scheduler-file", file, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]

    def launch(role, *options, before=()):
        command = [*before, sys.executable, "-m", "dask", role, "--no-dashboard", *shared, *options]
        started.append(subprocess.Popen(command, cwd=tmp_path))

    launch("scheduler", "--port", "0")
    wait_for(lambda: file.exists() and "address" in file.read_text())
    yield Scheduler(
        file,
        lambda *before: launch("worker", "--no-nanny", "--nthreads", "1", before=before),
        started,
    )
    for process in started:
        process.kill()
        process.wait()


def test_an_existing_scheduler_gives_the_same_results(scheduler, folder, undisturbed):
    file, add_worker, _ = scheduler
    add_worker()
    work = folder(cluster={"kind": "scheduler", "scheduler_file": str(file)})
    snakemake(work, "--cores", "1", TARGET)
    assert_same_results(work / "results/s", undisturbed / "results/s")


def test_workers_without_the_shared_cache_fail_early(scheduler, folder, require):
    require("unshare", namespaces=True)
    file, add_worker, _ = scheduler
    address = re.search(r"tcp://[\d.:]+", file.read_text())[0]
    (cache := (work := folder(cluster={"kind": "scheduler", "address": address})) / "cache").mkdir()
    add_worker("unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0"; exec "$@"', cache)
    done = snakemake(work, "--cores", "1", TARGET, check=False)
    assert done.returncode
    assert "workers need the cache on a shared file system" in done.stdout


def under_way(scheduler, folder):
    scheduler.add_worker()
    cluster = {"kind": "scheduler", "scheduler_file": str(scheduler.file)}
    work = folder(cluster=cluster | {"checkpoint_seconds": 0.1})
    process = subprocess.Popen(snakemake_command(work, "--cores", "1", TARGET), **CAPTURE)
    wait_for(lambda: process.poll() is not None or list(work.glob("cache/*/*.checkpoint.npz")))
    return work, process


@pytest.mark.parametrize("change", [r"NUMERICS = 99", r"\g<0>  # Edited."])
def test_a_worker_that_joins_late_is_checked(change, scheduler, folder, tmp_path):
    package = shutil.copytree(Path(sl.__file__).parent, tmp_path / "other/sgdlimit")
    for file in package.rglob("*.py"):
        file.write_text(re.sub(r"(?m)^NUMERICS = \d+", change, file.read_text()))
    work, process = under_way(scheduler, folder)
    scheduler.processes[1].kill()
    finished = batches(work)
    scheduler.add_worker("env", f"PYTHONPATH={package.parent}")
    output = process.communicate(timeout=120)[0]
    assert process.returncode
    assert re.search("a worker has .* other numbers: tcp://", output)
    assert batches(work) == finished


@pytest.mark.cluster
def test_a_wait_for_workers_explains_itself_and_ends_with_the_scheduler(scheduler, folder):
    work, process = under_way(scheduler, folder)
    scheduler.processes[1].kill()
    waiting = r"no progress for \d+ s: waiting for a worker"
    wait_for(lambda: re.search(waiting, job_log(work, "simulate-1of1")))
    scheduler.processes[0].kill()
    output = process.communicate(timeout=200)[0]
    assert process.returncode
    assert re.search("simulate failed: RuntimeError: the Dask scheduler", output)


def test_a_scheduler_file_with_no_address_is_refused(tmp_path):
    (file := tmp_path / "scheduler.json").touch()
    settings = ClusterSettings(kind="scheduler", scheduler_file=str(file))
    with pytest.raises(ValueError, match="holds no address"), connect(settings, 1, 0, tmp_path):
        pass


@pytest.mark.cluster
def test_a_task_that_kills_its_workers_ends_the_run(tmp_path):
    script = """
import os, pathlib, time
from sgdlimit.execution.cluster.connect import connect
from sgdlimit.execution.cluster.execute import Task, execute
from sgdlimit.config.cluster import ClusterSettings
import dask
dask.config.set({"distributed.scheduler.allowed-failures": 1000})
with connect(ClusterSettings(), 1, 0, pathlib.Path()) as pool:
    execute([Task(lambda report: time.sleep(2) or os._exit(1), (), 1, "a hog")], pool)
"""
    output = run([sys.executable, "-c", script], cwd=tmp_path, check=False).stdout
    assert "workers were lost up to 5 times in a row while running a hog" in output


@pytest.mark.cluster
@pytest.mark.parametrize(("limit", "workers"), [("-Sn", 24), ("-n", 12)])
def test_many_workers_under_a_low_limit_on_open_files(limit, workers, tmp_path):
    script = """
import pathlib
from sgdlimit import machine
from sgdlimit.execution.cluster.connect import connect
from sgdlimit.config.cluster import ClusterSettings
machine.cores = lambda: 24
with connect(ClusterSettings(), 24, -4e8, pathlib.Path()) as pool:
    print("answers:", len(pool.client.run(abs, -1)))
"""
    command = ["bash", "-c", f'ulimit {limit} 256; exec "$@"', "bash", sys.executable, "-c", script]
    output = run(command, cwd=tmp_path).stdout
    assert f"answers: {workers}\n" in output
    assert ("raise 'ulimit -Hn'" in output) == (workers < 24)


def test_our_cluster_refuses_a_client_without_its_keys_and_serves_no_page(tmp_path):
    with connect(ClusterSettings(), 1, 0, tmp_path) as pool:
        client = pool.client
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
