"""Holding the closed form of a line's mean against plain samples of that line.

`literal.py` computes the line m as it was typed, on arrays whose last axis is the sample. The lines
may read the fields of two students and two teachers, ζ, draws of single numbers, and the two
entries of a variable b. Fields and draws lie on a binary grid, so that a form which is 0 in every
sample is exactly 0.

`python tests/against_samples.py FIRST STOP` checks the random lines of these numbers.
"""

import collections
import functools
import itertools
import re
import sys

import numpy as np

import sgdlimit as sl
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.theory.means.closed_forms.evaluation import closed_means
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.closed_forms.factors import covariance_name
from sgdlimit.theory.means.closed_forms.moments import Averaging
from sgdlimit.theory.means.closed_forms.terms import Polynomial

import literal
from first_steps import OTHER_KEYS
from helpers import SIGMAS

UNITS = 4
_NUDGE = 1e-200  # Its square underflows, and so breaks no tie.
SHAPES = "full", "rank 2", "rank 1", "learnt", "opposite", "twins", "zero"
_DRAWS = {
    "g": "normal()",
    "u": "uniform()",
    "kept": "bernoulli(0.75)",
    "flip": "(1 - 2*(uniform() < b[1]))",
    "coin": "bernoulli(0.25 + b[0]*step(z[0]))",
    "probit": "(2*bernoulli((1 + sigma(z[1]))/2) - 1)",
    "group": "categorical([1, 2, 1 + b[0]^2]) @ [-1, 0, 2]",
}


def _on_grid(x, steps):
    return np.round(np.asarray(x) * steps) / steps


def loadings_of(shape, rng):
    """Return a factor of the fields' covariance. Every shape but the first is singular."""
    rows = _on_grid(0.5 * rng.standard_normal((UNITS, UNITS)), 64)
    match shape:
        case "rank 2" | "rank 1":
            rows[:, int(shape[-1]) :] = 0
        case "learnt":
            rows[:2] = rows[2:]
        case "opposite":
            rows[:2] = -rows[2], 2 * rows[2]
        case "twins":
            rows[1] = rows[0]
        case "zero":
            rows[:2] = 0
    return rows


class ClosedLine:
    """The closed forms of the mean of the line m, and of its mean slope in each field of the first
    input. `means` is None unless the rules reach all of these."""

    def __init__(self, lines, has_slopes=True, **keys):
        self.lines, self._has_slopes = lines, has_slopes
        rest = "b(0) = [1, 1]; db = -b; dw = -gamma*h; risk = sum(z*z)"
        self._model = sl.Model(
            p=2, k=2, gamma=1, equations=f"{lines}; {rest}", measures=["m"], **keys
        )
        self.means = closed_means(Expansion(graph_of(self._model)), self._derivation)

    def _derivation(self, expansion):
        averaging, entries = (
            Averaging(expansion.factors),
            expansion.entries(expansion.graph.line("m")),
        )
        if not entries[0].is_reached:
            return None
        if self._has_slopes:
            slopes = averaging.slopes(entries[0], expansion.input_of(0))
            entries += [slopes.get(unit, Polynomial()) for unit in range(UNITS)]
        return list(map(averaging.mean, entries))

    def __call__(self, omega, b=(0, 0)):
        """Return the mean of m and of m times each field, and then their errors."""
        state = {"b": np.reshape(b, (2, 1)) + 0.0, covariance_name(): np.reshape(omega, (-1, 1))}
        values, errors = (x[:, 0] for x in self.means(inputs.constants(self._model) | state))
        if self._has_slopes:
            values[1:], errors[1:] = values[1:] @ omega, errors[1:] @ np.abs(omega)
        return values, errors


@functools.cache
def _numbers(law, place, count):
    rng = np.random.default_rng([place, len(law), count])
    return _on_grid(getattr(rng, law)(size=count), 2**30)


def samples(lines, loadings, b, count):
    """Return m and m times each field of the first input, over (result, sample). A line
    `m = grad(e, b)[0]` is computed by a complex step."""
    places = itertools.count()

    def draw(line, law, shape):
        numbers = _numbers(law, next(places), count)
        return numbers[:, None] if shape == (1,) else numbers  # That is a categorical draw's shape.

    normals = np.array([draw("x", "normal", ()) for _ in range(2 * UNITS)])
    fields = loadings @ normals.reshape(2, UNITS, count)
    rows = slice(2) if "input(2)" in lines else 0
    given = {"h": fields[rows, :2], "z": fields[rows, 2:], "zeta": draw("y", "normal", ())}
    is_slope = "grad(e, b)[0]" in lines
    given["b"] = np.array(b) + (np.array([1j * _NUDGE, 0]) if is_slope else 0.0)
    sample = literal.Sample(literal.Lines(lines), given, draw)
    m = np.imag(sample["e"]) / _NUDGE if is_slope else sample["m"]
    return m * np.vstack([np.ones(count), fields[0]])


def check(line, rng, count=2**14, shapes=SHAPES):
    """Assert that a `ClosedLine` agrees with samples, at a random state of each shape."""
    for shape in shapes:
        loadings, b = loadings_of(shape, rng), rng.choice([0, 0, 1, -0.5, 0.75, -1.25], size=2)
        # The solver's overlaps are singular only up to rounding.
        rounding = rng.uniform(-1e-16, 1e-16, (UNITS, UNITS))
        values, errors = line(loadings @ loadings.T * (1 + (rounding + rounding.T)), b)
        drawn = samples(line.lines, loadings, b, count)[: len(values)]
        # The last part allows for events so rare that the samples have few of them or none.
        allowed = SIGMAS * drawn.std(1) / np.sqrt(count) + 10 * (1 + np.abs(drawn).max()) / count
        message = f"{line.lines} at {shape}, b = {b}: {values}, {drawn.mean(1)} in samples"
        assert (np.abs(values - drawn.mean(1)) <= allowed).all(), message
        assert (errors <= 1e-3 * (1 + np.abs(values).max())).all(), f"{message}, errors {errors}"


class RandomLine:
    """Random lines of the kinds that the rules reach, unless they leave too many signs. A line has
    few linear forms, so that its factors often depend on each other."""

    _FUNCTIONS = (
        *("U", "U", "U^2", "sign(U)", "sign(U)", "step(U)", "relu(U)", "abs(U)", "(U >= 0)"),
        *("sigma(U)", "sigma(U)", "erf(U)", "exp(-U^2/2)", "exp(U/4)", "max(U, V)", "min(U, V)"),
        *("max(U, b[0]*U)", "min(max(U, -1), 1)", "(abs(U) < 0.5)", "(U*V > 0)", "sign(U^3)"),
        *("where(U < V, U, 2)", "relu(1 - sign(U)*V)", "tanh(sign(U) + D)", "D", "D", "U*D"),
        *("sign(sign(U) + sign(V))", "sigma(U*D + V)", "step(D*U - b[1])", "1/(2 + step(U))"),
    )

    def __init__(self, number):
        self._rng = np.random.RandomState([number, 40])
        self._has_two_inputs = self._rng.rand() < 0.2
        places = ["0, 0", "0, 1", "1, 0"] if self._has_two_inputs else "01"
        self._fields = [f"{name}[{place}]" for name in "hz" for place in places]
        self._has_means = self._rng.rand() < 0.5
        self._draws = {x: y for x, y in _DRAWS.items() if not self._has_two_inputs or "z" not in y}
        self._forms = [self._form() for _ in range(self._rng.randint(2, 5))]

    def _choice(self, options):
        return options[self._rng.randint(len(options))]

    def _form(self):
        text = self._choice(self._fields)
        for _ in range(self._choice([0, 0, 1, 1, 2])):
            factor = self._choice(["+", "-", "-", "+ 0.5*", "- 2*", "+ b[0]*"])
            text += f" {factor} {self._choice([*self._fields, 'zeta', 'g'])}"
        if self._has_means:
            text += self._choice(["", " + b[0]", " - b[1]", " - 0.5"])
        return f"({self._choice(['', '', '-', 'b[1]*'])}({text}))"

    def _factor(self):
        text = self._choice(self._FUNCTIONS)
        for letter, options in ("U", self._forms), ("V", self._forms), ("D", [*self._draws][1:]):
            text = text.replace(letter, self._choice(options))
        return text

    def _formula(self, most_factors):
        """Return a sum of one or two products."""
        lengths = self._rng.randint(1, most_factors + 1, size=self._choice([1, 1, 2]))
        return " - ".join("*".join(self._factor() for _ in range(length)) for length in lengths)

    def _with_draws(self, lines):
        """Return the lines, after a line for each draw that they read."""
        names = re.findall(r"\w+", lines)
        draws = [f"{name} = {draw}" for name, draw in self._draws.items() if name in names]
        return "; ".join([*["x = input(2)"] * self._has_two_inputs, *draws, lines])

    def keys(self):
        """Return the keys of a model whose step, variable and measure are such formulas."""
        steps = [self._formula(2), self._factor()]
        dw = f"[[{steps[0]}, {steps[1]}], [{self._factor()}, 0]]"
        dw = dw if self._has_two_inputs else f"[{steps[0]}, {steps[1]}]"
        lines = f"dw = gamma*{dw}; b(0) = [1, 1]; db = [{self._formula(2)}, -b[1]]"
        lines += f"; risk = {self._formula(3)}"
        if not self._has_two_inputs and self._rng.rand() < 0.25:
            lines += self._choice(["; shift = [2*bernoulli(0.25) - 1, 0]", "; shift = normal(2)"])
        keys = {x: y for x, y in OTHER_KEYS.items() if self._rng.rand() < 0.2}
        return {"p": 2, "k": 2, "gamma": 0.7, "equations": self._with_draws(lines)} | keys

    def lines(self):
        """Return lines that end in the line m."""
        formula = self._formula(4)
        is_slope = "b[0]" in formula and self._rng.rand() < 0.4
        return self._with_draws(
            f"e = {formula}; m = grad(e, b)[0]" if is_slope else f"m = {formula}"
        )


def check_random_line(number, count=2**14):
    """Check a random line if it is closed, and return whether it is."""
    line = ClosedLine(RandomLine(number).lines())
    if line.means:
        check(line, np.random.default_rng(number), count)
    return line.means is not None


if __name__ == "__main__":
    counts = collections.Counter()
    for number in range(*map(int, sys.argv[1:])):
        try:
            counts["agrees" if check_random_line(number, 2**16) else "not closed"] += 1
        except Exception as error:
            counts[type(error).__name__] += 1
            print(f"{number}: {error!r}"[:900], flush=True)
    print(dict(counts))
