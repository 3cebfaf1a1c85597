"""The engine `blocks`, and wide runs that store nothing of the size of Q."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit import engines
from sgdlimit.engines.blocks import runs as block_runs
from sgdlimit.engines.protocol import Setup
from sgdlimit.engines.stops import Stops
from sgdlimit.kernels.random import generators_in_lanes
from sgdlimit.problem import starts
from sgdlimit.problem.starts.gram_matrices import pivoted_factor
from sgdlimit.runs.case import Case

import plain
from against_plain import start_of
from helpers import assert_mean, assert_same_mean, run_case, run_with_stops, weights

EVERYTHING = {"weight_decay": 2, "gamma_second": 1, "spherical": True, "schedule": "1/(1 + alpha)"}


@pytest.mark.parametrize(
    ("p", "d", "shape", "options"),
    [
        (3, 200, "generic", {}),
        (3, 6, "generic", {}),
        (5, 3, "generic", {}),
        (5, 30, "span", {}),
        (4, 30, "twins", {}),
        (3, 9, "zero", {}),
        (400, 900, "generic", {}),
        (3, 3, "generic", EVERYTHING),
    ],
)
def test_blocks_follow_reference_sgd_on_the_same_draws(p, d, shape, options, monkeypatch):
    model = sl.Model(p=p, k=2, gamma=0.8 * p, noise=0.1, **options)
    student, teacher = weights(p, 2, d, shape)
    start, student = start_of(model, student, teacher)
    variables = starts.initial_variables(start, model)
    learner, queue, seen = plain.Learner(model, student, teacher, **variables), [], {}
    factor, draw_inputs = block_runs.factor, block_runs.draw_inputs

    def recording_factor(*arguments):
        seen["factor"], is_triangular = factor(*arguments)
        return seen["factor"], is_triangular

    def recording_inputs(*arguments):
        """Queue the inputs in R^d, in the frame where the reference's weights are the factor."""
        inside, outside, zeta = draw_inputs(*arguments)
        rows = np.vstack([learner.student, learner.teacher])
        left, _, right = np.linalg.svd(seen["factor"].T @ rows)
        x = inside @ left @ right[: len(left)] + outside @ right[len(left) :][: outside.shape[1]]
        queue[:] = zip(x, zeta, strict=True)
        return inside, outside, zeta

    monkeypatch.setattr(block_runs, "factor", recording_factor)
    monkeypatch.setattr(block_runs, "draw_inputs", recording_inputs)
    setup = Setup(model, d, ["a stream"], [starts.resolve(start, model)], variables)
    runs = engines.choose("blocks", "cpu", model, d).start(setup)
    for step in range(220):
        factors = np.array([plain.schedule(model, step / d)], float)
        runs.visit(Stops.passing(1), factors)
        x, zeta = queue.pop(0)
        learner.step(x[None], np.array([zeta]))
        if step % 20 == 3 or step == 63:
            state = setup.layout.unpack(runs.advance(np.array([0]), factors)[0, 0])
            for name, block in state.items():
                np.testing.assert_allclose(block, learner.state()[name], rtol=0, atol=2e-6)


@pytest.mark.parametrize("d", [3, 5, 40])
def test_the_inputs_have_the_law_of_normal_ones(d):
    generator, grams = generators_in_lanes(["a stream"])[0], []
    for _ in range(3000):
        inside, outside, _ = block_runs.draw_inputs(generator, 4, 3, d)
        grams.append(inside @ inside.T + outside @ outside.T)
    assert_mean(np.array(grams), d * np.eye(4))
    assert_mean((grams - d * np.eye(4)) ** 2, d * (1 + np.eye(4)))


def test_blocks_have_the_law_of_the_chain():
    model, options = sl.Model(p=3, k=2, gamma=4, noise=0.2), {"d": 20, "alpha": 5, "seeds": 1500}
    blocks, chain = (
        sl.simulate(model, "span", engine=x, **options) for x in ("blocks", "overlaps")
    )
    for name in "Q", "M":
        assert_same_mean(blocks[name].values, chain[name].values)
        assert_same_mean(blocks[name].values ** 2, chain[name].values ** 2)


def test_a_seed_gives_the_same_run_whatever_the_other_seeds_records_and_pauses(monkeypatch):
    model = sl.Model(p=3, k=2, gamma=2, noise=0.1)
    case = Case(model=model, start="random", d=9, steps=(0, 7, 64, 150), engine="blocks", odes=())
    together = run_case(case, [5, 2])
    alone = sl.simulate(model, "random", d=9, alpha=150 / 9, seeds=[2], engine="blocks")
    np.testing.assert_array_equal(alone.Q[0, 0], together["sgd/Q"][1, -1])
    monkeypatch.setattr("sgdlimit.runs.batch.CALL_SECONDS", 2e-4)
    stopped, stops = run_with_stops(case, [5, 2], kept=True)
    assert stops > 4
    np.testing.assert_equal(stopped, together)


def test_a_run_that_blows_up_has_diverged():
    model = sl.Model(p=2, k=1, gamma=1e40, activation="linear", noise=1)
    assert sl.simulate(model, d=4, alpha=[1, 100], engine="blocks").diverged.all()


@given(n=st.integers(1, 9), d=st.integers(1, 12), seed=st.integers(0, 99))
def test_a_pivoted_factor_is_accurate_in_each_row(n, d, seed):
    numbers = np.random.default_rng(seed)
    lengths = numbers.choice([0, 1e-30, 1, 1e3], n)
    rows = numbers.standard_normal((n, d)) * lengths[:, None]
    factor = pivoted_factor(np.tril(rows @ rows.T), d)
    assert factor.shape[1] == min(d, np.count_nonzero(lengths))
    assert (np.abs(factor @ factor.T - rows @ rows.T) <= 1e-10 * np.outer(lengths, lengths)).all()


def test_auto_takes_blocks_for_wide_students_whatever_the_seeds():
    def chosen(p, d, **options):
        return engines.choose("auto", "cpu", sl.Model(p=p, k=4, gamma=1, **options), d).name

    assert [chosen(256, 9999), chosen(512, 9999), chosen(512, 99)] == [
        "overlaps",
        "blocks",
        "weights",
    ]
    assert chosen(512, 9999, momentum=0.5) == "overlaps"
    with pytest.raises(ValueError, match="cannot run batch or a spectrum"):
        sl.simulate(
            sl.Model(p=2, k=1, gamma=1, batch=2, spectrum=[1, 2]), d=9, t=1, engine="blocks"
        )


@pytest.mark.parametrize(("p", "start"), [(1, "fixed"), (5, "fixed"), (23, "fixed"), (4, "span")])
def test_keeping_nothing_gives_the_same_errors_from_a_compact_ode(p, start):
    settings = {"d": 60, "p": p, "gamma_eff": 1, "seeds": 3, "records": 4, "start": start}
    settings |= {"observables": {"size": "sum(Q)"}, "progress": False}
    small, whole = (sl.dataset(sl.sweep(**settings, keep=keep)) for keep in (0, 1))
    assert not {"Q", "Q_ode"} & set(small)
    assert small.sizes["student_kind"] == (min(p, 2) if start == "fixed" else p)
    for name in "distance_Q", "distance_M", "risk_ode", "size_ode", "solver_error_ode":
        np.testing.assert_array_equal(small[name], whole[name])
