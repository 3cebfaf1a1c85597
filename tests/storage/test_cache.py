"""The cache: which runs it holds, damage to its files, and checkpoints."""

import errno
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgdlimit import studies
from sgdlimit.costs import durations
from sgdlimit.costs.batches import span_seconds
from sgdlimit.costs.jobs import Jobs
from sgdlimit.execution import pruning, tasks
from sgdlimit.runs import solutions
from sgdlimit.runs.case import Span
from sgdlimit.storage import cache
from sgdlimit.storage.cache_index import CachedCase, CacheIndex


def sweep(**settings):
    return studies.parse({"kind": "sweep", "d": 32, "gamma": 1} | settings).cases


SPANS = st.builds(
    lambda a, n, kept: Span(a, a + n, kept), st.integers(0, 30), st.integers(1, 12), st.booleans()
)


@given(held=st.sets(SPANS, max_size=6), wanted=SPANS)
def test_only_seeds_that_no_file_holds_are_missing(tmp_path_factory, held, wanted):
    folder, (case,) = tmp_path_factory.mktemp("cache"), sweep()
    for span in held:
        cache.write(cache.batch_file(folder / case.identity.key, span), {})
    parts = list(CachedCase(CacheIndex(folder), case).cover(wanted))
    assert [s for part, _ in parts for s in range(*part[:2])] == list(range(*wanted[:2]))
    there = {s for span in held if span.kept >= wanted.kept for s in range(*span[:2])}
    for part, file in parts:
        seeds = set(range(*part[:2]))
        assert seeds <= set(file.span.seeds) & there if file else not seeds & there


ARRAYS = {"runs/risk": np.arange(6.0).reshape(2, 3), "sgd/Q": np.ones(2), "sgd/M": np.arange(2.0)}


def test_no_flipped_bit_changes_what_is_read_or_raises(tmp_path, caplog):
    file = tmp_path / "0-2-kept.npz"
    cache.write(file, ARRAYS)
    whole, refused = file.read_bytes(), 0
    np.testing.assert_equal(cache.read(file), ARRAYS)
    for bit in range(8 * len(whole)):
        data = bytearray(whole)
        data[bit // 8] ^= 1 << bit % 8
        file.write_bytes(data)
        if (arrays := cache.read(file)) is None:
            refused += 1
            assert not file.exists()
        else:  # The bit was in a field that says nothing of the arrays, such as a date.
            np.testing.assert_equal(arrays, ARRAYS)
    assert caplog.text.count(f"{file} is damaged") == refused > 4 * len(whole)


def test_a_file_that_is_cut_or_copied_over_another_is_noticed(tmp_path):
    cache.write(file := tmp_path / "0-2.npz", ARRAYS)
    whole = file.read_bytes()
    (other := tmp_path / "2-4.npz").write_bytes(whole)
    assert cache.read(other) is None
    for length in range(len(whole) - len(f"{tmp_path.name}/0-2.npz")):
        file.write_bytes(whole[:length])
        arrays = cache.read(file)
        assert arrays is None


def test_keys_and_predictions_do_not_depend_on_the_cost_model(monkeypatch):
    def made():
        study = studies.parse({"kind": "rate", "d": [32, 64], "gamma_eff": 1, "p": 1, "records": 3})
        return [case.identity.key for case in study.cases], solutions.solve(study.cases[-1])

    before = made()
    assert "prediction/error_mean" in before[1]
    for name in dir(durations):
        if name.endswith("_seconds"):
            monkeypatch.setattr(durations, name, lambda *_: 100)
    np.testing.assert_equal(made(), before)


def test_a_case_keeps_its_runs_when_a_larger_d_takes_its_prediction(tmp_path):
    before, after = (
        studies.parse({"kind": "rate", "d": d, "gamma_eff": 1}).cases[1]
        for d in ([32, 64], [32, 64, 128])
    )
    assert before.predictions != after.predictions
    cache.write(file := tmp_path / before.identity.key / "0-8-kept.npz", ARRAYS)
    assert [
        bool(held) for _, held in CachedCase(CacheIndex(tmp_path), after).cover(Span(0, 8, True))
    ] == [True]
    assert file not in pruning.unread_files(tmp_path, [after])


def test_a_stopped_batch_goes_on_from_its_checkpoint(tmp_path):
    (case,), span, seen = sweep(d=10**6, horizon=1), Span(0, 8, True), []

    def stop_late(fraction):
        if fraction > 0.5:
            raise TimeoutError

    def simulate(report, name, every):
        odes = cache.Entry(tmp_path / name / cache.ODES)
        tasks.simulate(report, tmp_path, tasks.MissingRuns(case, span, odes), every)

    with np.testing.assert_raises(TimeoutError):
        simulate(stop_late, "stopped", 0)
    simulate(seen.append, "stopped", 0)
    simulate(lambda _: None, "whole", 1e9)
    assert seen[0] > 0.5
    np.testing.assert_equal(
        *(cache.read(cache.batch_file(tmp_path / x, span)) for x in ("stopped", "whole"))
    )
    assert not list(tmp_path.glob("*/*checkpoint*"))


def test_jobs_share_every_seed_once_and_cost_alike():
    cases = sweep(d=[100, 10**4, 10**6], seeds=1001, keep=3)
    plan = Jobs(cases, 0.02)
    jobs = [list(plan.batches(job, plan.count)) for job in range(plan.count)]
    seconds = [sum(span_seconds(*batch) for batch in job) for job in jobs]
    assert len(jobs) > 3
    assert max(seconds) < 1.1 * min(seconds)
    for case in cases:
        spans = [span for job in jobs for of, span in job if of is case]
        assert sorted(s for span in spans for s in range(*span[:2])) == list(range(1001))


def test_a_sound_pack_is_kept_when_the_system_will_not_open_it(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    cache.write_pack(tmp_path, {(path := tmp_path / "key" / cache.ODES): ARRAYS})
    ((_, _, pack),) = cache.packed_files(tmp_path)
    monkeypatch.setattr(zipfile, "ZipFile", refuse)
    with pytest.raises(OSError, match="Too many"):
        cache.Entry(path, pack).read()
    monkeypatch.undo()
    assert cache.Entry(path, pack).read().keys() == ARRAYS.keys()


def test_a_users_file_among_the_packs_is_left_alone(tmp_path):
    (tmp_path / "packs").mkdir()
    (notes := tmp_path / "packs/notes.zip").write_text("This is no archive.")
    assert not list(cache.packed_files(tmp_path))
    assert notes.exists()
