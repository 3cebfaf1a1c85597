"""Wherever a run is killed, the next one recovers, loses nothing and leaves nothing behind."""

import contextlib
import io
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import sgdlimit as sl
from sgdlimit.execution import recovery, snakemake_internals
from sgdlimit.execution.jobs import JOBS_MODULE, SNAKEMAKE_PID, Job, publish
from sgdlimit.storage import checksums, files, publishing
from sgdlimit.storage.manifest import Manifest, Part

from helpers import BIN, ROOT, run, snakemake_command

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "open"}
LISTENERS = []


def audit(event, arguments):
    if LISTENERS and event in CHANGES and (event != "open" or arguments[2] & os.O_CREAT):
        listener = LISTENERS.pop()  # Its own operations do not count.
        try:
            listener(event, arguments[0])
        finally:
            LISTENERS.append(listener)


sys.addaudithook(audit)


@contextlib.contextmanager
def before_each_file_operation(listener):
    LISTENERS.append(listener)
    try:
        yield
    finally:
        LISTENERS.pop()


def states_after_a_kill(action, top):
    """Copies of the folder, as a kill would leave it at each file operation of the action."""
    states = []

    def copy():
        states.append(shutil.copytree(top, f"{top}-{len(states)}", symlinks=True))
        return Path(states[-1])

    def listener(event, path):
        copy()
        if event == "open":
            (copy() / Path(path).relative_to(top)).write_text("half")

    with before_each_file_operation(listener):
        action(top)
    return [*map(Path, states), top]


def visible(top):
    """Every file and folder under `results`, but for the folders of work."""
    paths = (x for x in (top / "results").rglob("*") if ".work" not in x.parts)
    return {str(x.relative_to(top)): x.is_file() and x.read_text() for x in paths}


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def prepare(top, version):
    """Make a version's new results. One figure has a name that no other version has."""
    new = top / f"results/s/.work/{version}/new"
    shutil.rmtree(new, ignore_errors=True)
    write(new / publishing.STORE, {"zarr.json": "[]", "case/c.0": version})
    checksums.write(new / publishing.STORE)
    names = {"tables": ["cases.csv", "claims.json"], "figures": ["figures/a", f"figures/{version}"]}
    write(new, dict.fromkeys(itertools.chain(*names.values()), version))
    digest = files.checksum(version.encode())
    Manifest(new, {x: Part({}, version, dict.fromkeys(names[x], digest)) for x in names}).write()


def publishing_job(version):
    def job(top):
        new = top / f"results/s/.work/{version}/new"
        publish.publish(Job("publish", [new], top / "results/s/figures", None))

    return job


USERS_FILES = {
    "trajectories.zarr/notes/one": "my first note",
    "trajectories.zarr/two": "my second note",
    "figures/mine": "my figure",
    "cases.csv": "my edit",
}


def about_to_publish(top):
    prepare(top, "old")
    publishing_job("old")(top)
    write(top / "results/s", USERS_FILES)
    prepare(top, "new")
    return top


def assert_published(top, version):
    """The folder holds the version's files, each of the user's files once, and nothing else."""
    folder = top / "results/s"
    manifest = Manifest.read(folder)
    assert not manifest.incoming
    assert {manifest.verified_part(name).code for name in ("tables", "figures")} == {version}
    assert (folder / publishing.STORE / "case/c.0").read_text() == version
    expected = [*USERS_FILES.values(), *[version] * 5]
    texts = {name: text for name, text in visible(top).items() if text}
    others = {Path(name).name for name, text in texts.items() if text not in expected}
    assert others == {".manifest.json", ".sha256sums", "zarr.json"}
    assert sorted(text for text in texts.values() if text in expected) == sorted(expected)
    assert {x.name for x in folder.glob(".*")} == {".manifest.json", ".work"}
    assert [x.name for x in folder.glob(".work/*")] == [version]


@pytest.mark.parametrize("version", ["new", "old", "third"])  # The config may be edited again.
def test_a_kill_at_each_step_of_publishing(version, tmp_path):
    states = states_after_a_kill(publishing_job("new"), about_to_publish(tmp_path / "work"))
    assert len(states) > 40
    for top in states:
        recovery.tidy(top)
        folder = top / "results/s"
        assert (folder / publishing.STORE / "case/c.0").read_text() in ("old", "new")
        assert (folder / "claims.json").read_text() in ("old", "new")
        assert {x.name for x in top.rglob(".*")} == {".manifest.json", ".sha256sums", ".work"}
        prepare(top, version)
        publishing_job(version)(top)
        assert_published(top, version)


def test_a_second_kill_while_the_first_is_cleared_up(tmp_path):
    states = states_after_a_kill(publishing_job("new"), about_to_publish(tmp_path / "work"))
    without_a_store = [x for x in states if not (x / "results/s" / publishing.STORE).exists()]
    (first,) = without_a_store
    for top in states_after_a_kill(recovery.tidy, first):
        prepare(top, "third")
        publishing_job("third")(top)
        assert_published(top, "third")


def test_publishing_that_fails_at_any_step_can_be_tried_again(tmp_path):
    """Snakemake retries a job with the input that its first attempt left."""
    for failing in itertools.count():
        top, steps = about_to_publish(tmp_path / str(failing)), itertools.count()

        def listener(event, path, failing=failing, steps=steps):
            if next(steps) == failing:
                raise OSError("the disk is full")

        with before_each_file_operation(listener), contextlib.suppress(OSError):
            publishing_job("new")(top)
        assert (top / "results/s" / publishing.STORE).exists()
        publishing_job("new")(top)
        assert_published(top, "new")
        if next(steps) <= failing:
            break
    assert failing > 30


def test_a_kill_at_each_step_of_writing_the_settings(tmp_path, monkeypatch):
    def job(top):
        monkeypatch.setattr(sys, "stdin", io.StringIO('{"numerics": 2}\n"config"\n'))
        publish.settings(Job("settings", [], top / "results/s/settings.json", None))

    page = f"{publish.REPORT_TITLE}<body>\n"
    write(tmp_path / "work/results", {"report.html": page, "s/settings.json": '{"numerics": 1}'})
    *states, finished = states_after_a_kill(job, tmp_path / "work")
    assert len(states) > 8
    assert "out of date" in visible(finished)["results/report.html"]
    for top in states:
        recovery.tidy(top)
        assert visible(top).keys() <= visible(finished).keys()
        job(top)
        assert visible(top) == visible(finished)


@pytest.fixture
def locked(tmp_path, monkeypatch):
    """Leave a lock, an unfinished file and a run's record, and say whether a new run clears up."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {".snakemake/locks/0.input.lock": "x", "results/.report.html.partial": "x"})

    def is_cleared(host, pid, began, text=""):
        write(tmp_path, {f".snakemake/sgdlimit-runs/{host}@{pid}@{began:.0f}": text})
        recovery.begin_run(Path())
        has_tidied = not any(tmp_path.glob("results/.*"))
        assert has_tidied != snakemake_internals.is_locked()
        return has_tidied

    return is_cleared


def test_the_lock_of_a_live_run_stays(locked):
    parent = psutil.Process().parent()
    assert not locked(socket.gethostname(), parent.pid, parent.create_time())


def test_the_lock_stays_if_another_run_begins_while_jobs_are_awaited(locked, monkeypatch):
    def begin_another_run(attributes):
        Path(f".snakemake/sgdlimit-runs/another-host@1@{parent.create_time():.0f}").touch()
        return []

    parent = psutil.Process().parent()
    monkeypatch.setattr(psutil, "process_iter", begin_another_run)
    assert not locked(socket.gethostname(), parent.pid, parent.create_time() - 1000)


def test_a_process_that_reuses_a_dead_runs_pid_is_not_that_run(locked):
    parent = psutil.Process().parent()
    assert locked(socket.gethostname(), parent.pid, parent.create_time() - 100)


@pytest.mark.parametrize(("host", "text"), [("elsewhere", ""), (socket.gethostname(), "queued")])
def test_a_run_whose_jobs_cannot_be_seen_counts_until_its_lock_is_removed(host, text, locked):
    assert not locked(host, 2**30, 0, text)
    snakemake_internals.unlock()
    assert locked(host, 2**30, 0, text)


def test_a_dead_runs_jobs_are_waited_for(locked, tmp_path):
    script = "import time; time.sleep(0.5); open('ended', 'w')"
    with subprocess.Popen([sys.executable, "-c", script, JOBS_MODULE]):
        assert locked(socket.gethostname(), 2**30, 0)
        assert (tmp_path / "ended").exists()


@pytest.mark.slow
def test_a_job_ends_if_snakemake_died_before_it_began(tmp_path):
    command = [sys.executable, "-m", JOBS_MODULE, "settings", "--output=o", "--events=e"]
    environment = os.environ | {SNAKEMAKE_PID: str(2**30)}
    options = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **options) as job:
        assert job.wait(60)
        assert "was interrupted" in job.stderr.read()


KILLER = """
import os, re, sys

def audit(event, arguments):
    if re.search(os.environ["KILL_AT"], f"{event} {arguments!r}" if event in EVENTS else ""):
        os.killpg(0, 9)

EVENTS = "os.rename", "os.remove", "os.rmdir", "os.utime"
sys.addaudithook(audit)
"""


@pytest.mark.slow
def test_real_kills_one_after_another(finished_copy, tmp_path):
    """Each command recovers from the kill before it, and is itself killed at a later step."""
    work, folder = finished_copy, finished_copy / "results/s"
    config = json.loads((work / "config.yaml").read_text())
    config["studies"]["s"]["seeds"] = 9
    write(work, {"config.yaml": json.dumps(config), "results/s/figures/mine.txt": "mine"})
    (folder / "figures/a broken link").symlink_to("nowhere")
    before = {x.name for x in [*folder.iterdir(), *folder.glob("figures/*")]}
    write(tmp_path, {"site/sitecustomize.py": KILLER})
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT / "src")])
    direct = snakemake_command(work, "--cores", "1")
    for command, step in [
        ([BIN / "sgdlimit", "run"], r"os.rename \('[^']*/tables/trajectories.zarr'"),
        (direct, r"os.utime .*results/s/figures"),  # Snakemake ends the job publish_figures.
        ([BIN / "sgdlimit", "resume"], r"os.rename .*\.report.html.partial"),
    ]:
        environment = os.environ | {"PYTHONPATH": path, "KILL_AT": step}
        killed = run(command, cwd=work, env=environment, check=False, start_new_session=True)
        assert killed.returncode == -9, killed.stdout
    run([BIN / "sgdlimit", "run"], cwd=work)

    assert set(sl.summary(folder).seeds.values) == {9}
    assert "OUT OF DATE" not in run([BIN / "sgdlimit", "claims"], cwd=work).stdout
    assert "out of date" not in (work / "results/report.html").read_text()
    assert {x.name for x in [*folder.iterdir(), *folder.glob("figures/*")]} == before
    assert (folder / "figures/mine.txt").read_text() == "mine"
    assert {x.name for x in folder.parent.iterdir()} == {"s", "report.html"}
    assert [x.name for x in folder.glob(".work/*/*")] == ["runs-1of1.json"]
    for name in "backups", "locks", "incomplete", "sgdlimit-runs":
        assert not list(work.glob(f".snakemake/{name}/*"))


FAILING = """
from pathlib import Path
from sgdlimit.execution import snakemake_internals

snakemake_internals.update_in_place({Path("ours")})

rule:
    output: update("ours"), update("theirs")
    shell: "ls .snakemake/backups > listed; echo new | tee {output}; false"
"""


@pytest.mark.slow
def test_snakemake_backs_up_and_restores_only_other_workflows_outputs(tmp_path):
    write(tmp_path, {"Snakefile": FAILING, "ours": "old\n", "theirs": "old\n"})
    assert run([BIN / "snakemake", "-c1", "-F"], cwd=tmp_path, check=False).returncode
    texts = [(tmp_path / name).read_text() for name in ("listed", "ours", "theirs")]
    assert texts == ["theirs\n", "new\n", "old\n"]
