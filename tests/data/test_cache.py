import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sgdlimit import planning, studies
from sgdlimit.cluster import tasks
from sgdlimit.data import cache
from sgdlimit.data.cache import Shelf, Span


def sweep(**settings):
    return studies.parse({"kind": "sweep", "d": 32, "gamma": 1} | settings).cases


SPANS = st.builds(
    lambda a, n, kept: Span(a, a + n, kept), st.integers(0, 30), st.integers(1, 12), st.booleans()
)


@given(held=st.sets(SPANS, max_size=6), wanted=SPANS)
def test_only_seeds_that_no_file_holds_are_missing(tmp_path_factory, held, wanted):
    folder, (case,) = tmp_path_factory.mktemp("cache"), sweep()
    for span in held:
        cache.write(folder / case.key / span.file, {})
    parts = list(Shelf(folder, case).cover(wanted))
    assert [s for part, _ in parts for s in range(*part[:2])] == list(range(*wanted[:2]))
    there = {s for span in held if span.kept >= wanted.kept for s in range(*span[:2])}
    for part, file in parts:
        seeds = set(range(*part[:2]))
        assert seeds <= set(range(*file[:2])) & there if file else not seeds & there


def test_a_changed_byte_is_noticed(tmp_path):
    cache.write(file := tmp_path / "0-8.npz", {"runs/risk": np.arange(10_000.0)})
    assert cache.read(file)["runs/risk"][-1] == 9999
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert cache.read(file) is None


def test_a_stopped_batch_goes_on_from_its_checkpoint(tmp_path):
    (case,), span, seen = sweep(d=10**6, horizon=1), Span(0, 8, True), []

    def stop_late(fraction):
        if fraction > 0.5:
            raise TimeoutError

    with np.testing.assert_raises(TimeoutError):
        tasks.simulate(stop_late, case, tmp_path / "stopped", span, 0)
    tasks.simulate(seen.append, case, tmp_path / "stopped", span, 0)
    tasks.simulate(tasks.silent, case, tmp_path / "whole", span, 1e9)
    assert seen[0] > 0.5
    np.testing.assert_equal(*(cache.read(tmp_path / x / span.file) for x in ("stopped", "whole")))
    assert not list(tmp_path.glob("*/*checkpoint*"))


def test_jobs_share_every_seed_once_and_cost_alike():
    cases = sweep(d=[100, 10**4, 10**6], seeds=1001, keep=3)
    jobs = planning.jobs(cases, 0.02)
    assert len(jobs) > 3
    assert max(job.seconds for job in jobs) < 1.1 * min(job.seconds for job in jobs)
    for case in cases:
        spans = [span for job in jobs for of, span in job.batches if of is case]
        assert sorted(s for span in spans for s in range(*span[:2])) == list(range(1001))
