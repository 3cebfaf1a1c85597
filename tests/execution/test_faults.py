"""After each fault, nothing finished is lost, nothing is left running, and a rerun is identical."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

from helpers import (
    BIN,
    assert_same_results,
    batches,
    run,
    running_in,
    snakemake,
    snakemake_command,
    wait_for,
)

pytestmark = pytest.mark.slow

TARGET = "results/s/claims.json"


def resume(work, undisturbed):
    wait_for(lambda: not running_in(work))
    assert not list(work.glob("results/s/*.zarr")) + list(work.glob("results/s/c*"))
    finished = batches(work)
    run([BIN / "sgdlimit", "resume", TARGET], cwd=work)
    assert finished.items() <= batches(work).items()
    assert_same_results(work / "results/s", undisturbed / "results/s")


def under_way(work):
    """Start Snakemake, and return it once it has finished a batch and checkpointed another."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = snakemake_command(work, "--cores", "1", TARGET)
    process = subprocess.Popen(command, start_new_session=True, **options)
    wait_for(lambda: batches(work) and list(work.glob("cache/*/*.checkpoint.npz")))
    return process


def test_a_killed_worker_is_replaced(folder, undisturbed):
    process = under_way(work := folder(cluster={"checkpoint_seconds": 0.1}))
    family = psutil.Process(process.pid).children(recursive=True)
    (worker,) = [child for child in family if "spawn_main" in " ".join(child.cmdline())]
    listening = [
        c.laddr.ip for child in family for c in child.net_connections() if c.status == "LISTEN"
    ]
    assert set(listening) == {"127.0.0.1"}
    worker.kill()
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    wait_for(lambda: not running_in(work))
    assert_same_results(work / "results/s", undisturbed / "results/s")


@pytest.mark.parametrize("fault", ["kill -9", "kill", "Ctrl-C"])
def test_a_stopped_run_resumes_to_the_same_results(fault, folder, undisturbed):
    process = under_way(work := folder(cluster={"checkpoint_seconds": 0.1}))
    if fault == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.send_signal(signal.SIGTERM if fault == "kill" else signal.SIGKILL)
    output = process.communicate(timeout=300)[0]
    assert "simulate was interrupted" in output
    assert len(batches(work)) < len(batches(undisturbed))
    resume(work, undisturbed)


def nearly_cached(work, undisturbed):
    """Copy the finished cache, and return one of its batches' files."""
    shutil.copytree(undisturbed / "cache", work / "cache", dirs_exist_ok=True)
    return next(work.glob("cache/*/16-64.npz"))


def test_damaged_cache_files_are_computed_again(folder, undisturbed):
    file = nearly_cached(work := folder(), undisturbed)
    os.truncate(file, 1000)
    os.truncate(file.with_name("ode.npz"), 0)
    with file.with_name("0-16-kept.npz").open("r+b") as changed:
        changed.seek(2000)
        changed.write(b"rot")
    assert "64 of 128 runs are new" in snakemake(work, "--cores", "2", TARGET).stdout
    assert_same_results(work / "results/s", undisturbed / "results/s")


def test_a_task_that_raises_is_named_and_the_run_can_be_resumed(folder, undisturbed):
    file = nearly_cached(work := folder(), undisturbed)
    file.unlink()
    file.mkdir()
    done = snakemake(work, "--cores", "2", TARGET, check=False)
    assert done.returncode
    assert "simulate failed: IsADirectoryError" in done.stdout
    assert "while running seeds 16 to 63 of d=1024, p=4" in done.stdout
    file.rmdir()
    resume(work, undisturbed)


@pytest.mark.parametrize("full", ["cache", "results"])
def test_a_full_disk_is_reported_and_the_run_can_be_resumed(
    full, folder, undisturbed, require, tmp_path
):
    require("unshare", namespaces=True)
    file = nearly_cached(work := folder(), undisturbed)
    if full == "cache":
        file.unlink()
    (work / "results").mkdir()
    # The folder is on a small disk while the workflow runs, and gets what was written there.
    script = f"""
        mkdir small; mount -t tmpfs -o size=$(($(du -sk {full} | cut -f1) + 40))k none small
        cp -a {full}/. small; mount --bind small {full}
        "$@"; status=$?
        umount {full}; cp -a small/. {full}; exit $status
    """
    command = ["unshare", "-m", "sh", "-c", script, "sh", *snakemake_command(work, "-c2", TARGET)]
    done = run(command, cwd=work, check=False)
    assert done.returncode
    assert "failed: OSError: [Errno 28] No space left on device" in done.stdout
    resume(work, undisturbed)
