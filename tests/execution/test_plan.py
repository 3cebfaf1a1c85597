"""Cutting work for many cores, and predicting a run's time from its jobs' own."""

import dataclasses
import json
import re
import shutil
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit.config import canonical, schema
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.costs import batches, durations
from sgdlimit.costs import jobs as schedule
from sgdlimit.costs.forecast import Machine
from sgdlimit.costs.jobs import JobTime, Tasks
from sgdlimit.execution import events
from sgdlimit.execution.cluster.execute import Done, Task
from sgdlimit.execution.jobs import compute
from sgdlimit.execution.plan import StudyPlan
from sgdlimit.runs.case import Case, Span

from helpers import BIN, job_log, run, snakemake, write_config

LONG = {"kind": "sweep", "d": 10**7, "p": 2, "k": 2, "gamma": 2, "seeds": 800}
NO_REPORT = JobTime(0)


def overhead(jobs, extra_workers):
    """Return the time that it takes to launch some jobs, and to start their further workers."""
    return jobs * JobTime(0).seconds(1) + schedule.parallel_seconds((), 1 + extra_workers)


@pytest.mark.parametrize(
    ("cores", "work", "jobs_in_turn"),
    [(1, 41 + 10 + 4, 3), (2, 21 + 10, 2), (4, 11 + 10, 2), (5, 11 + 4, 2), (64, 11 + 4, 2)],
)
def test_a_schedule_that_is_worked_by_hand(cores, work, jobs_in_turn):
    """Up to four cores, the second study waits for the first one's wide job."""
    wide = JobTime(1, (Tasks(work=40, longest=5),), usable_cores=4, priority=2)
    first, second = [[wide], [JobTime(4)]], [[JobTime(10, priority=1)]]
    start_up = schedule.wall_seconds([], NO_REPORT, cores)
    expected = start_up + work + overhead(jobs_in_turn, min(cores, 4) - 1)
    assert schedule.wall_seconds([first, second], NO_REPORT, cores) == pytest.approx(
        expected, 1e-12
    )
    assert schedule.serial_seconds(first) == 5
    assert schedule.critical_path_seconds(first) == pytest.approx(15 + overhead(2, 3), 1e-12)


JOBS = st.builds(
    JobTime,
    st.floats(0, 9),
    st.tuples(st.builds(Tasks, st.floats(10, 99), st.floats(0, 10))),
    st.integers(1, 20),
    st.integers(0, 3),
)
CHAINS = st.lists(st.lists(st.lists(JOBS, min_size=1, max_size=3), min_size=1), min_size=1)


@given(CHAINS, st.integers(1, 64))
def test_no_schedule_beats_the_work_or_the_longest_task(chains, cores):
    seconds = schedule.wall_seconds(chains, NO_REPORT, cores)
    jobs = [job for chain in chains for rule in chain for job in rule]
    assert seconds >= sum(job.serial + job.tasks[0].work for job in jobs) / cores
    assert seconds >= max(job.tasks[0].longest for job in jobs)
    one_after_another = sum(job.seconds(cores) for job in jobs)
    assert seconds <= schedule.wall_seconds([], NO_REPORT, cores) + one_after_another + 1e-9


@given(st.integers(0, 99), st.integers(1, 999), st.floats(0, 200))
def test_the_pieces_of_a_batch_are_whole_groups_that_cover_it(first, seeds, count):
    case = Case(model=sl.Model(p=2, k=2, gamma=1), start="fixed", d=99, steps=(0, 9))
    span = Span(first, first + seeds, kept=False)
    pieces = batches.split_batch(case, span, count)
    assert [seed for piece in pieces for seed in piece.seeds] == list(span.seeds)
    assert all(len(piece.seeds) % 8 == 0 for piece in pieces[:-1])
    assert len(pieces[0].seeds) < seeds / max(count, 1) + 8
    assert batches.split_batch(dataclasses.replace(case, device="cuda"), span, count) == [span]


def test_measured_times_are_used_only_if_the_job_did_the_whole_work(tmp_path, monkeypatch):
    monkeypatch.chdir(write_config(tmp_path, {"s": LONG}))
    study = schema.load([tmp_path / "config.yaml"]).studies["s"]
    (logs := tmp_path / "logs/s" / canonical.version(study)).mkdir(parents=True)
    planned = StudyPlan("s", study, 99, Machine())

    def simulate_job(*log):
        sent = (events.Event(rule="simulate", time=0, **fields) for fields in log)
        lines = (json.dumps(dataclasses.asdict(event)) + "\n" for event in sent)
        (logs / "simulate-1of1.jsonl").write_text("".join(lines))
        return planned.job_chain(priority=0)[0][2][0]

    estimated = simulate_job()
    whole = {"kind": "tasks", "work": 900, "longest": 3, "workers": 3}
    whole["estimate"] = durations.run_seconds(study.cases[0], LONG["seeds"])
    finished = {"kind": "finished", "seconds": 307.2}
    measured = simulate_job(whole, finished)
    assert measured.tasks == (Tasks(900, 3),)
    assert measured.serial == pytest.approx(7)
    assert simulate_job(whole) == estimated
    assert simulate_job(whole | {"estimate": whole["estimate"] / 2}, finished) == estimated


@pytest.mark.slow
def test_the_plan_learns_the_times_of_a_run(tmp_path):
    write_config(tmp_path, {"s": LONG | {"d": 100, "seeds": 8}})

    def plan():
        return run([BIN / "sgdlimit", "plan", "--cores", "64"], cwd=tmp_path).stdout

    assert re.search(r"\ns +estimated .*\n.* --cores 64 would take about \d+ s", plan())
    snakemake(tmp_path, "--cores", "2")
    assert "8 of 8 runs are new" in job_log(tmp_path, "simulate-1of1")
    assert re.search(r"\ns +measured ", plan())
    shutil.rmtree(tmp_path / "results")
    snakemake(tmp_path, "--cores", "2")  # From the cache, which tells nothing of the runs' cost.
    assert re.search(r"\ns +estimated ", plan())


@pytest.mark.parametrize(("seconds", "clusters"), [(1.9, 0), (2.1, 1)])
def test_quick_tasks_start_no_cluster_and_others_share_one(seconds, clusters, monkeypatch):
    request = Mock(cluster=ClusterSettings(), threads=2, study=Mock(analyses=5, device="cpu"))
    monkeypatch.setattr(compute, "execute", lambda tasks, *_: [Done(None, 1)] * len(tasks))
    monkeypatch.setattr(compute.Workers, "connect", connect := Mock())
    connect.return_value.threads.return_value = 2
    with compute.Workers(request, Mock(), "simulate") as pool:
        for _ in range(3):
            pool.run([Task(print, (), seconds, "")] * 2)
    assert connect.call_count == clusters
