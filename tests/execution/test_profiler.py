"""Dask's profiler, which can deadlock Python 3.11, is off on a user's own workers."""

import collections
import sys
import time

import dask
import distributed
import pytest

import sgdlimit as sl
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.execution.cluster.connect import connect

pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only 3.11 deadlocks")


@pytest.mark.parametrize("way", ["sweep", "scheduler"])
def test_no_frames_are_sampled_on_present_or_later_workers(way, monkeypatch, tmp_path):
    samples = []

    def count_samples_during_a_task_on_each_worker():
        samples.clear()
        for worker in client.nthreads():
            client.submit(time.sleep, 0.2, workers=[worker], pure=False).result()
        return len(samples)

    frames = collections.defaultdict(lambda: None)  # Real ones could deadlock this test.
    monkeypatch.setattr(sys, "_current_frames", lambda: samples.append(1) or frames)
    with (
        dask.config.set({"distributed.worker.profile.enabled": True}),
        distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client,
    ):
        assert count_samples_during_a_task_on_each_worker() > 0
        if way == "sweep":
            sl.sweep(d=8, p=1, k=1, gamma=1, seeds=2, client=client, progress=False)
        else:
            settings = ClusterSettings(kind="scheduler", address=client.scheduler.address)
            with connect(settings, 1, 0, tmp_path):
                pass
        client.cluster.scale(2)
        client.wait_for_workers(2)
        assert count_samples_during_a_task_on_each_worker() == 0
