"""The exact engines on steps that have several inputs, or that move a student along other rows.

The reference takes the graph's step DᵀG + AR on real d-vectors, in NumPy. An engine is followed on
the *same draws*: a copy of its generator gives the numbers that it is about to use, and those are
turned into inputs in R^d. The chain is also compared with the engine `weights` in law.
"""

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit import engines
from sgdlimit.costs import memory
from sgdlimit.engines import combinations
from sgdlimit.engines.chain import frames
from sgdlimit.engines.geometry import reads_input_products
from sgdlimit.engines.protocol import Setup, band_sizes
from sgdlimit.engines.rewriting import kernel_step
from sgdlimit.kernels.lanes import aligned_zeros
from sgdlimit.problem import schedules, starts
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import bands, in_dimension
from sgdlimit.runs.case import Case

import against_plain
from helpers import assert_same_mean, weights

SHIFTED = "x = (arange/k + 0.2*v[0]) @ W_star + 0.7*input(); v(0) = [1, 2]; dv = z[0]*[1, -1]; "
STEPS = {
    "attention": "x = input(2); y0 = softmax(z @ z.T); f = softmax(h @ h.T); "
    "loss = sum((y0 - f)^2)/2; risk = loss",
    "many inputs": "x = input(11)",
    "two sources": "u = input(); x = outer([1, -1], W_star[1]) + input(2); "
    "loss = (y - f)^2 + sum(tanh(W @ u))*f/4 + 0.1*sum(norm2^2)",
    "Sanger": SHIFTED + "dW = gamma*(outer(tanh(h), x) - tril(outer(tanh(h), tanh(h))) @ W)",
    "autoencoder": SHIFTED + "gap = x - sigma(h) @ W; loss = gap @ gap/4; risk = gap @ gap - x @ x",
    "mixture": SHIFTED + "dw = -gamma*grad(loss, h)*(2 - xx/3); decay = 0.1*norm2",
    "along itself": "dW = -gamma*grad(loss, W) - diag(0.3*norm2 + tanh(h)) @ W "
    "+ tanh(W @ W_star.T + outer(h, z)) @ W_star; decay = 0.2",
    "products with Q": "dw = gamma*tanh(W @ W.T @ tanh(h) + W @ W_star.T @ z)",
    "whitened": "x = input(3); B(0) = eye(3); dB = xx - B; "
    "dW = -gamma*(inv(xx + B) @ grad(loss, h)).T @ x - 0.2*tanh(Q + M @ P @ M.T) @ W",
}
BANDS = {"values": [0.4, 1.8], "shares": [1 / 3, 2 / 3]}
EVERYTHING = {"batch": 2, "momentum": 0.5, "schedule": "1/(1 + alpha)", "spectrum": BANDS}
CASES = [
    ("attention", {"schedule": "1/(1 + alpha)"}, 6),
    ("attention", {"spectrum": BANDS, "spherical": True}, 30),
    ("many inputs", {"momentum": 0.5}, 9),
    ("two sources", EVERYTHING | {"p": 9}, 45),
    ("Sanger", {"momentum": 0.5, "spherical": True}, 7),
    ("autoencoder", {"schedule": "1/(1 + alpha)"}, 40),
    ("autoencoder", {"batch": 5, "spectrum": BANDS}, 24),
    ("mixture", {"k": 9, "spherical": True}, 40),
    ("mixture", EVERYTHING | {"k": 4}, 33),
    ("along itself", {"schedule": "1/(1 + alpha)"}, 20),
    ("along itself", {"p": 1, "momentum": 0.5, "spectrum": BANDS}, 18),
    ("products with Q", {}, 9),
    ("whitened", {}, 8),
    ("whitened", EVERYTHING, 30),
]
# Most of the time goes in compiling, so the quick tests take every other case.
MARKED_CASES = [
    pytest.param(*case, marks=[pytest.mark.exhaustive] * (i % 2 == 0))
    for i, case in enumerate(CASES)
]


def model_for(name, d=None, **options):
    keys = {"p": 4, "k": 2, "gamma": 0.5} | options
    lines = STEPS[name].replace("arange", str(list(range(1, keys["k"] + 1))))
    noise = 0 if name in ("attention", "Sanger", "autoencoder", "products with Q") else 0.1
    model = sl.Model(equations=lines, noise=noise, **keys)
    return in_dimension(model, d) if d else model


def start_runs(engine, model, d, runs=1, shape="generic"):
    start, _ = against_plain.start_of(model, *weights(model.p, model.k, d, shape))
    variables = starts.initial_variables(start, model)
    streams = [f"{engine}/{run}" for run in range(runs)]
    setup = Setup(model, d, streams, [starts.resolve(start, model)], variables)
    return engines.choose(engine, "cpu", model, d).start(setup)


def advance(runs, model, d, steps, first=0):
    alpha = (first + np.arange(steps)) * model.batch / d
    clock = schedules.inputs_of_steps(model, alpha) if model.schedule else np.empty(0)
    return runs.advance(np.array([steps]), clock)[:, 0]


class Reference:
    """SGD on the `rows`, which are the teachers', the students' and the velocities, over √d."""

    def __init__(self, model, rows, variables):
        self.model, self.graph, self.d = model, graph_of(model), rows.shape[1]
        self.teachers, self.students, self.velocities = np.split(rows, [model.k, model.k + model.p])
        self.roots = np.repeat(np.sqrt(bands(model).eigenvalues), band_sizes(model, self.d))
        self.variables = variables

    def overlaps(self, weights):
        W, T = self.students * weights, self.teachers * weights
        return {"Q": W @ W.T, "M": W @ T.T, "P": T @ T.T}

    def evaluate(self, formulas, normals, zeta):
        """Return the formulas' values, for the inputs that have these standard normals."""
        graph, G, fresh = self.graph, normals * self.roots, self.graph.exact_step.inputs
        state = self.overlaps(self.roots)
        state |= {f"{name}_band": block[None] for name, block in self.overlaps(1).items()}
        known = inputs.parameters(self.model) | inputs.state_values(graph, state)
        sample = (
            inputs.ArrayInputs(graph, known | {"zeta": np.full((1, 1), zeta)})
            .with_variables({name: x.reshape(-1, 1) for name, x in self.variables.items()})
            .with_dimension(np.full((1, 1), 1 / self.d))
            .with_input_products(fresh, (G @ G.T).reshape(-1, 1) / self.d)
            .with_fields(fresh, *((G @ x.T).reshape(-1, 1) for x in (self.students, self.teachers)))
        )
        values = zip(sample.evaluate(formulas), formulas, strict=True)
        return [np.broadcast_to(value[:, 0], formula.size) for value, formula in values]

    def coefficients(self, normals, zetas):
        """Return the rows of D for all the inputs of a batch."""
        D = [
            self.evaluate([self.graph.exact_step.dw], *x) for x in zip(normals, zetas, strict=True)
        ]
        return np.reshape(D, (-1, self.model.p))

    def step(self, normals, zetas, factor):
        model, step, W = self.model, self.graph.exact_step, self.students

        def mean(formula, rows):
            values = [self.evaluate([formula], *x)[0] for x in zip(normals, zetas, strict=True)]
            return np.mean(values, axis=0).reshape(rows, -1) / self.d

        G = np.reshape(normals, (-1, self.d)) * self.roots
        change = self.coefficients(normals, zetas).T @ G / (model.batch * self.d)
        change += mean(step.along_self, model.p) * W if step.along_self else 0
        change += mean(step.along_students, model.p) @ W if step.along_students else 0
        change += mean(step.along_teachers, model.p) @ self.teachers if step.along_teachers else 0
        retained = 1 - mean(step.decay, step.decay.size) if step.decay else 1
        changes = {name: mean(line, 1)[0] for name, line in step.changes.items()}
        self.variables = {name: x + changes[name] for name, x in self.variables.items()}
        self.velocities = change + (model.momentum * self.velocities if model.momentum else 0)
        self.students = retained * W + factor * self.velocities
        if model.spherical:
            self.students /= np.linalg.norm(self.students, axis=1, keepdims=True)

    def flat_state(self):
        blocks = self.overlaps(self.roots)
        return np.concatenate([blocks["Q"], blocks["M"], *self.variables.values()], axis=None)


def _variables(model, saved):
    changes = graph_of(model).exact_step.changes
    return {name: saved["variables"][0].copy() for name in changes}  # There is one at most.


def _next_step_of_weights(model, d, saved):
    """Return the reference at a run's state, and the inputs and label noises that it draws next."""
    rows, draws = saved["state"][0], against_plain.Draws(saved)
    x = aligned_zeros(model.batch, graph_of(model).exact_step.input_count, rows.shape[1])
    zetas = np.zeros((model.batch, 1))
    for sample, i in np.ndindex(x.shape[:2]):
        draws.fill_input(x[sample, i], d, zetas[sample])
    reference = Reference(
        model, rows.reshape(len(rows), -1)[:, :d].copy(), _variables(model, saved)
    )
    return reference, x.reshape(*x.shape[:2], -1)[:, :, :d], zetas[:, 0]


def _next_step_of_triangle(model, d, saved):
    p, k, n = model.p, model.k, model.p + model.k
    state, rows, (column, row) = saved["state"][0], np.zeros((n, d)), np.triu_indices(p)
    rows[:, :k], rows[k + row, k + column] = state[: n * k].reshape(n, k), state[n * k :]
    draws = against_plain.Draws(saved)
    z = draws.normals(n + 2)
    x = np.r_[z[:n], draws.chi(z[n + 1], d - n), np.zeros(d)][:d]
    return Reference(model, rows, _variables(model, saved)), x[None, None], [z[n]]


def _next_step_of_frames(model, d, saved):
    """Lay each frame along its band's first axes. The frames must not shrink within the step."""
    graph, draws, used = graph_of(model), against_plain.Draws(saved), saved["columns"][0]
    count, sizes, capacities = (
        graph.exact_step.input_count,
        band_sizes(model, d),
        frames.capacities(model, d),
    )
    firsts = np.cumsum(sizes) - sizes

    def axes(counts):
        return np.concatenate(
            [first + np.arange(n) for first, n in zip(firsts, counts, strict=True)]
        )

    stored = np.split(saved["state"][0].reshape(capacities.sum(), -1), np.cumsum(capacities)[:-1])
    rows = np.zeros((stored[0].shape[1], d))
    rows[:, axes(used)] = np.vstack([frame[:n] for frame, n in zip(stored, used, strict=True)]).T
    reference = Reference(model, rows, _variables(model, saved))
    x, zetas = np.zeros((model.batch, count, d)), np.zeros(model.batch)
    for sample in range(model.batch):
        drawn = draws.normals(count * used.sum() + 1)
        x[sample][:, axes(used)], zetas[sample] = drawn[:-1].reshape(-1, count).T, drawn[-1]

    total = model.batch * count
    rank, along = min(total, model.p), np.eye(total)
    if total > model.p:  # Only the inputs' parts along the updates count.
        q, r = np.linalg.qr(reference.coefficients(x, zetas))
        along = q * np.sign(r.diagonal())
    for first, outside in zip(firsts + used, sizes - used, strict=True):
        for c in range(min(rank, outside)):
            column = draws.normals(rank - c)
            column[0] = draws.chi(column[0], outside - c)
            x[:, :, first + c] = (along[:, c:] @ column).reshape(-1, count)
    return reference, x, zetas


def assert_follows_reference(engine, model, d, tolerance):
    runs = start_runs(engine, model, d)
    advance(runs, model, d, steps=0)
    for step in range(12):
        saved = runs.save()
        chain = _next_step_of_frames if "columns" in saved else _next_step_of_triangle
        reference, x, zetas = (chain if engine == "overlaps" else _next_step_of_weights)(
            model, d, saved
        )
        reference.step(x, zetas, 1 / (1 + step * model.batch / d) if model.schedule else 1)
        actual = advance(runs, model, d, steps=1, first=step)[0]
        np.testing.assert_allclose(actual, reference.flat_state(), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("name", "options", "d"), MARKED_CASES)
def test_the_engines_follow_the_reference_on_the_same_draws(name, options, d):
    model = model_for(name, d, **options)
    assert_follows_reference("weights", model, d, tolerance=1e-12)
    # Frames of whole inputs may shrink within a step, so only their law is checked.
    is_triangular = name == "mixture" and model.batch == 1
    if is_triangular or not reads_input_products(graph_of(model)):
        # Cholesky's algorithm keeps half of the digits of updates that are nearly parallel.
        has_gram_matrix = model.batch * graph_of(model).exact_step.input_count > model.p
        assert_follows_reference("overlaps", model, d, 1e-6 if has_gram_matrix else 1e-12)


@pytest.mark.parametrize(("name", "options", "d"), MARKED_CASES)
def test_the_chain_has_the_law_of_the_weights(name, options, d):
    model = model_for(name, d, **options)
    shape = "twins" if model.p > 1 and d % 2 == 0 else "generic"
    chain, literal = (
        advance(start_runs(engine, model, d, 6000, shape), model, d, steps=7)
        for engine in ("overlaps", "weights")
    )
    assert_same_mean(chain, literal)
    centre = literal.mean(axis=0)
    assert_same_mean(np.abs(chain - centre), np.abs(literal - centre))


@pytest.mark.parametrize(("name", "options"), [("mixture", {"k": 3}), ("along itself", {})])
def test_blocks_have_the_law_of_the_weights(name, options):
    model, d = model_for(name, **options), 60
    blocks, literal = (
        advance(start_runs(engine, model, d, runs), model, d, steps=80)
        for engine, runs in [("blocks", 600), ("weights", 3000)]
    )
    assert_same_mean(blocks, literal)


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
@pytest.mark.parametrize(("name", "options", "d"), [CASES[5], CASES[7]])
def test_a_run_does_not_depend_on_its_pauses(engine, name, options, d):
    model = model_for(name, d, **options)
    paused, resumed, whole = (start_runs(engine, model, d) for _ in range(3))
    advance(paused, model, d, steps=7)
    resumed.load(paused.save())
    expected = advance(whole, model, d, steps=30)
    np.testing.assert_array_equal(advance(resumed, model, d, steps=23, first=7), expected)


def test_a_run_that_diverges_does_not_spoil_the_next():
    lines = "v(0) = step(normal()); dW = -gamma*grad(loss, W) + (1000*v*M) @ W_star"
    model = sl.Model(p=1, k=2, gamma=0.5, equations=lines)
    runs = sl.simulate(model, d=100, alpha=[10], seeds=8, engine="weights")
    is_healthy = runs.v.values.reshape(8, -1)[:, 0] == 0
    assert (is_healthy[1:] & ~is_healthy[:-1]).any()
    np.testing.assert_array_equal(np.isfinite(runs.Q.values).reshape(8, -1)[:, -1], is_healthy)


def test_the_memory_of_a_record_counts_a_variable_that_no_step_changes():
    def record_bytes(lines):
        model = sl.Model(p=2, k=2, gamma=1, equations=lines)
        return memory.overlap_bytes(Case(model=model, start="fixed", d=100, steps=(0,), odes=()))

    lines = "B(0) = normal(10, 10); dw = -gamma*grad(loss, h)*mean(B)"
    assert record_bytes(lines) - record_bytes(None) == 8 * 100


def test_the_carried_overlaps_stay_true_where_their_errors_would_grow():
    """The step along the student itself is cancelled by that along its input, but only in the
    weights. A rounding error in M would grow by the factor exp(α/2)."""
    lines = "dW = W/2 - 0.8*outer(h, x) + W_star; v(0) = 0; dv = M[0, 0]"
    model, d = sl.Model(p=1, k=1, gamma=1, equations=lines), 64
    runs = start_runs("weights", model, d)
    _, M, before = advance(runs, model, d, steps=200 * d + 3)[0]
    assert (advance(runs, model, d, steps=1)[0, 2] - before) * d == pytest.approx(M, abs=1e-9)


@pytest.mark.parametrize("d", [10**9, 10**12])
def test_a_huge_dimension_keeps_the_digits_of_a_step(d):
    """Over a few steps, the overlaps move by terms in 1/d, whose law then hardly depends on d."""
    model = model_for("whitened")
    start, _ = against_plain.start_of(model, *weights(4, 2, 8))
    variables, first = starts.initial_variables(start, model), starts.resolve(start, model)

    def moves(d):
        setup = Setup(model, d, list(map(str, range(4000))), [first], variables)
        states = engines.Chain().start(setup).advance(np.array([0, 5]), np.empty(0))
        return (states[:, 1] - states[:, 0])[:, :24] * d

    assert_same_mean(moves(d), moves(10**6))
    assert moves(d).std(axis=0) == pytest.approx(moves(10**6).std(axis=0), rel=0.05)


@pytest.mark.parametrize(("p", "k"), [(5, 4), (3, 1), (1, 3), (1, 1)])
@pytest.mark.parametrize(
    "lines",
    [
        "",
        "scale = 0.5",
        "scale = uniform(); dw = -gamma*grad(loss, h)*xx",
        "scale = 2; loss = (y - f)^2 + sum(norm2)",
        "scale = 1 + uniform()*zeta; dw = -gamma*grad(loss, h)*xx + h",
    ],
)
def test_the_step_of_a_mixture_is_seen_to_lie_along_one_vector(lines, p, k):
    model = sl.Model(p=p, k=k, gamma=1, equations=f"shift = normal(k); {lines}")
    assert combinations.merged_step(graph_of(model), has_spectrum=False)


@pytest.mark.parametrize(
    ("lines", "is_merged"),
    [
        (
            "x = tanh(M[0] + Q[1] @ M) @ W_star + input()/(1 + norm2[0]); dW = outer(tanh(h), x)",
            True,
        ),
        ("x = [1, -2] @ W_star + input(); dw = tanh(W @ x + W @ W_star.T @ z)", True),
        ("g = input(); x = [1, -2] @ W_star + g; dW = outer(tanh(W @ x + W @ g), x)", False),
        ("g = input(); x = [1, -2] @ W_star + g; dW = outer(tanh(W @ x), x + g)", False),
        ("g = input(); x = [1, -2] @ W_star + g; dW = outer(tanh(W @ x), x + W_star[0])", False),
        ("g = input(); x = tanh(W_star @ g) @ W_star + g", False),
        ("g = input(); x = [1, -2] @ W_star + g @ g/d*g", False),
        ("x = [1, zeta] @ W_star + input()", False),
        ("x = input(); dW = outer(tanh(h + M @ [1, -2]), x + [1, -2] @ W_star)", None),
    ],
)
@pytest.mark.slow
def test_an_input_is_merged_with_the_teachers_only_where_that_changes_nothing(lines, is_merged):
    """In the last case M is weighted by any spectrum, and is then not the mean of the fields."""
    for spectrum in [None] if is_merged is not None else [None, BANDS]:
        model = in_dimension(sl.Model(p=3, k=2, gamma=0.5, equations=lines, spectrum=spectrum), 18)
        merged = combinations.merged_step(graph_of(model), has_spectrum=bool(spectrum))
        assert bool(merged) == (not spectrum if is_merged is None else is_merged)
        for engine in "weights", "overlaps":
            assert_follows_reference(engine, model, 18, tolerance=1e-12)


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        ("dW = outer(h, x) + outer(h*h, z @ W_star)", 1),
        ("dW = outer(2*h + norm2, x) + outer(h + norm2, z @ W_star)", 1),
        ("x = normal(2, k) @ W_star + input(2)", 2),
        ("dW = tanh(M) @ W_star + outer(h, x)", 4),
    ],
)
def test_other_steps_along_the_teachers_take_few_combinations(lines, count):
    step = kernel_step(graph_of(sl.Model(p=5, k=4, gamma=1, equations=lines)))
    factors = combinations.factors(step, 5, 4)
    assert factors.combinations.size == count * 4


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("x = input(2)", "several inputs in a sample"),
        ("dW = outer(h, x) - roll(eye(p), 1) @ W", "one student along another"),
        ("dw = h*sum(Q)", "reads Q as an array"),
    ],
)
def test_blocks_refuse_what_they_cannot_run_and_auto_passes_them_over(lines, cause, monkeypatch):
    monkeypatch.setattr("sgdlimit.engines.blocks._MIN_STUDENTS_FOR_AUTO", 1)
    model = sl.Model(p=3, k=2, gamma=1, equations=lines)
    with pytest.raises(ValueError, match=cause):
        engines.choose("blocks", "cpu", model, 100)
    assert engines.choose("auto", "cpu", model, 100).name == "overlaps"
    assert engines.choose("auto", "cpu", model, 4).name == "weights"


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_costs_grow_with_the_inputs_and_with_the_mixing_of_students(engine):
    def costs(lines):
        model = sl.Model(p=32, k=2, gamma=1, batch=2, equations=lines)
        backend = engines.choose(engine, "cpu", model, 1000)
        return np.array([backend.step_seconds(model, 1000), backend.state_bytes(model, 1000)])

    assert (costs("x = input(64)") > [20, 2] * costs(None)).all()
    assert costs("dW = outer(h, x) - tanh(Q) @ W")[0] > 2 * costs(None)[0]
