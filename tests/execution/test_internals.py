"""Each use of Snakemake's and Dask's private parts does what we take it to do."""

import asyncio
import json
import sys
import threading

import distributed
import pytest

from sgdlimit.execution import snakemake_internals
from sgdlimit.execution.cluster import dask_internals

from helpers import BIN, run

SNAKEFILE = """
import json
from sgdlimit.execution.snakemake_internals import Invocation

CALL = Invocation(workflow)
names = [name for name in dir(CALL) if not name.startswith("_") and name != "rerun_incomplete"]

def showing(wildcards):
    print("FOUND", json.dumps({name: getattr(CALL, name) for name in names}, default=str))
    return []

rule make:
    input: showing
    output: touch("made")
"""


def dry_run(folder, *arguments):
    (folder / "Snakefile").write_text(SNAKEFILE)
    said = run([BIN / "snakemake", "--dry-run", *arguments], cwd=folder).stdout
    return json.loads(said.split("FOUND")[1].splitlines()[0]), said


@pytest.mark.slow
def test_an_invocation_says_how_snakemake_was_called(tmp_path):
    (tmp_path / "made").touch()
    default, said = dry_run(tmp_path, "--cores", "1")
    assert "Nothing to be done" in said
    assert default == {
        "snakefile_folder": str(tmp_path),
        "is_module": False,
        "prefix": ".",
        "config_files": [],
        "config_overrides": {},
        "uses_conda": False,
        "is_main_process": True,
        "forces_jobs": False,
        "queues_jobs": False,
        "max_threads": None,
        "resource_overrides": {},
    }

    (tmp_path / "c.yaml").write_text("a: 1")
    flags = "--configfile c.yaml --config key=1 --jobs 2 --max-threads 3 --executor slurm"
    invocation, _ = dry_run(tmp_path, *flags.split(), "--set-resources", "make:gres=gpu:2")
    assert invocation == default | {
        "resource_overrides": {"make:gres": "gpu:2"},
        "config_files": [str(tmp_path / "c.yaml")],
        "config_overrides": {"key": 1},
        "queues_jobs": True,
        "max_threads": 3,
    }

    (tmp_path / "outer.smk").write_text(
        'module m:\n    snakefile: "Snakefile"\n    prefix: "inner"\nuse rule * from m\n'
    )
    invocation, _ = dry_run(tmp_path, "-s", "outer.smk", "--forceall", "-c1", "inner/made")
    assert invocation == default | {"is_module": True, "prefix": "inner", "forces_jobs": True}


def test_a_profile_is_found_by_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not snakemake_internals.has_profile("of-this-site")
    (tmp_path / "of-this-site").mkdir()
    (tmp_path / "of-this-site/config.yaml").write_text("jobs: 3")
    assert snakemake_internals.has_profile("of-this-site")


@pytest.mark.parametrize(("lines", "lacks"), [("retries: 1", True), ("cores: 3", False)])
def test_a_profile_may_set_the_cores(lines, lacks, tmp_path):
    (tmp_path / "config.yaml").write_text(lines)
    assert snakemake_internals.lacks_cores(["--profile", str(tmp_path)]) == lacks
    assert not snakemake_internals.lacks_cores(["--profile", str(tmp_path), "-j2"])


SIGTERM_UNDER_THE_LOCK = """
import faulthandler, inspect, signal, threading
from snakemake.scheduling.job_scheduler import JobScheduler
from sgdlimit.execution import snakemake_internals

assert "signal.signal(signal.SIGTERM, self.exit_gracefully)" in inspect.getsource(JobScheduler)
snakemake_internals.handle_sigterm_in_a_thread()
scheduler = JobScheduler.__new__(JobScheduler)
scheduler._lock, scheduler._open_jobs = threading.Lock(), threading.Semaphore(0)
scheduler._user_kill = None
signal.signal(signal.SIGTERM, scheduler.exit_gracefully)
faulthandler.dump_traceback_later(60, exit=True)  # This ends a deadlock.
with scheduler._lock:
    signal.raise_signal(signal.SIGTERM)
    assert scheduler._user_kill is None
scheduler._open_jobs.acquire()
assert scheduler._user_kill == "graceful"
"""


def test_sigterm_ends_a_scheduler_that_holds_its_own_lock():
    run([sys.executable, "-c", SIGTERM_UNDER_THE_LOCK])


STARTED, ANSWERS, CANCELLED = threading.Event(), [], threading.Event()


def wait_to_be_cancelled():
    is_cancelled = dask_internals.cancellation_check(distributed.get_worker())
    ANSWERS.append(is_cancelled())
    STARTED.set()
    for _ in range(3000):
        if is_cancelled():
            CANCELLED.set()
        if CANCELLED.wait(0.01):
            return


def test_a_running_task_sees_that_it_was_cancelled():
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        task = client.submit(wait_to_be_cancelled)
        assert STARTED.wait(30)
        task.cancel()
        assert CANCELLED.wait(30)
    assert ANSWERS == [False]


def test_a_job_is_made_with_its_clusters_options():
    async def script():
        options = {"cores": 3, "memory": "1GB", "queue": "long", "asynchronous": True}
        scheduler = {"dashboard_address": None, "host": "127.0.0.1"}
        async with dask_internals.jobqueue().SLURMCluster(
            **options, scheduler_options=scheduler
        ) as cluster:
            job = dask_internals.new_job(cluster, "seventh", dask_internals.job_options(cluster))
            assert (job.name, job.job_id) == ("seventh", None)
            return cluster.scheduler.address, job.job_script()

    address, text = asyncio.run(script())
    for part in address, "--cpus-per-task=3", "-p long", "--name seventh":
        assert part in text


def test_the_key_files_of_a_cluster_can_be_deleted(tmp_path):
    async def counts():
        options = {"cores": 1, "memory": "1GB", "security": True, "asynchronous": True}
        scheduler = {"dashboard_address": None, "host": "127.0.0.1"}
        async with dask_internals.jobqueue().SLURMCluster(
            **options, shared_temp_directory=str(tmp_path), scheduler_options=scheduler
        ) as cluster:
            before = len(list(tmp_path.iterdir()))
            dask_internals.delete_key_files(cluster)
            return before, len(list(tmp_path.iterdir()))

    assert asyncio.run(counts()) == (3, 0)


def test_dask_jobqueue_leaves_ctrl_c_alone():
    script = (
        "import signal; from sgdlimit.execution.cluster import dask_internals;"
        "signal.signal(signal.SIGINT, print); dask_internals.jobqueue();"
        "assert signal.getsignal(signal.SIGINT) is print"
    )
    run([sys.executable, "-c", script])
