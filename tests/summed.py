"""Evaluating the system that a derived ODE prints, as its reader would: by its sums, its named
parts, its moments' definitions and the laws that it states."""

import functools
import itertools
import math
import re

import mpmath
import numpy as np
import sympy
from printed import SCRAMBLES, computed, numbers_at, random_start, values_and_errors
from scipy.stats import norm, qmc
from sympy.core.function import AppliedUndef

from sgdlimit.problem.activations import evaluation
from sgdlimit.theory.derivation.latex.indices import DistinctCount, Mean, name_of
from sgdlimit.theory.derivation.latex.moments import Moment

from helpers import SIGMAS

COLUMNS, POINTS = 96, 2**10  # The independent numbers in a sample, and the samples in a scramble.
FUNCTIONS = {
    "step": lambda x: np.heaviside(x, 0),
    "max": lambda *x: functools.reduce(np.maximum, x),
    "min": lambda *x: functools.reduce(np.minimum, x),
}


@functools.cache
def _sobol_normals():
    points = [qmc.Sobol(COLUMNS, seed=100 + seed).random(POINTS) for seed in range(SCRAMBLES)]
    return norm.ppf(np.moveaxis(np.array(points), -1, 0).clip(1e-12))


class Reader:
    """The values of a system's expressions at one state.

    Each random symbol is made from independent standard normals. A mean that is left takes those
    from Sobol' points. A moment's arguments take them from 0 and the unit vectors, which gives
    their means and their loadings.
    """

    def __init__(self, system, model, start, numbers):
        self.system, self.model, self.numbers = system, model, numbers
        self.parts = {}
        for left, right, _ in system.parts:
            self.parts.setdefault(name_of(left), []).append((getattr(left, "indices", ()), right))
        self.functions = {x.left.func: x for x in system.functions + system.moments if x.left.args}
        self.slot_parts = {x.left: x.right for x in system.functions + system.moments}
        self.eigenvalues = model.spectrum.values if model.spectrum else [1]
        Q, M, P = (x if model.spectrum else x[None] for x in (start.Q, start.M, start.P))
        self.roots = np.linalg.cholesky(np.block([[Q, M], [M.swapaxes(1, 2), P]]))
        self.columns = {}
        self.normals = {"sampled": _sobol_normals(), "basis": np.eye(COLUMNS, COLUMNS + 1, 1)}
        self.value = functools.cache(self._value)
        self.compiled = functools.cache(self._compile)

    def _normal(self, points, *name):
        return self.normals[points][self.columns.setdefault(name, len(self.columns))]

    def _random(self, name, subscripts, points):
        family, source, chance = self.system.laws[name]
        if family != "field":
            normal = self._normal(points, source, *subscripts)
            if family == "bernoulli":
                return 1.0 * (norm.cdf(normal) < self.value(chance, (), points))
            return normal if family == "normal" else norm.cdf(normal)
        p, k = self.model.p, self.model.k
        bands = [subscripts.pop(0)] if "band" in name else range(len(self.roots))
        row = subscripts.pop(0) if self.system.notation.has_several_inputs else 0
        unit = sum(subscripts) + p * name.startswith("z")
        return sum(
            self.eigenvalues[n] ** 0.5 * self.roots[n, unit, i] * self._normal(points, row, n, i)
            for n, i in itertools.product(bands, range(p + k))
        )

    def key(self, name, subscripts):
        """Return an entry's name in the ODE, which keeps the subscripts of single units."""
        name, subscripts = name.replace("^{(band)}", "_band"), list(subscripts)
        is_overlap = name.removesuffix("_band") in ("Q", "M", "P")
        name = re.sub(r"\\(overline|mathrm)\{|\}", "", name.replace(r"\Delta", "noise"))
        if is_overlap:
            kinds = {"Q": ["student"] * 2, "M": ["student", "teacher"], "P": ["teacher"] * 2}
            kinds = ["band"] * ("band" in name) + kinds[name[0]]
        elif self.system.notation.is_free(name):
            return name
        else:
            kinds = self.system.notation.kinds(name)
        is_single = [kind in ("student", "teacher") and self.count(kind) == 1 for kind in kinds]
        return f"{name}{[0 if x else subscripts.pop(0) for x in is_single] or ''}"

    def count(self, kind):
        return self.system.notation.counts[kind]

    def _leaf(self, leaf, letters, points):
        name = name_of(leaf)
        subscripts = [int(dict(letters).get(x, x)) for x in getattr(leaf, "indices", ())]
        if name in self.system.laws:
            return self._random(name, subscripts, points)
        for own, right in self.parts.get(name, ()):
            if all(x == n or not x.is_Integer for x, n in zip(own, subscripts, strict=True)):
                return self.value(right, tuple(zip(own, subscripts, strict=True)), points)
        if name == r"\lambda":
            return self.eigenvalues[subscripts[0]]
        if name == r"\rho":
            shares = self.model.spectrum.shares
            return shares[subscripts[0]] / sum(shares)
        return self.numbers[self.key(name, subscripts)]

    def _written_out(self, expression):
        while parts := expression.free_symbols & self.slot_parts.keys():
            expression = expression.xreplace({x: self.slot_parts[x] for x in parts})
        return expression

    def _compile(self, moment):
        right = self._written_out(self.functions[moment].right)
        symbols = sorted(right.free_symbols, key=str)
        plain = sympy.symbols(f"x:{len(symbols)}")
        renamed = right.xreplace(dict(zip(symbols, plain, strict=True)))
        return symbols, sympy.lambdify(plain, renamed, "mpmath", docstring_limit=0)

    def _moment(self, call, letters):
        """Return a closed moment. Each variable gets a tiny noise of its own, for the limit."""
        forms = [self.value(x, letters, "basis") for x in call.args]
        symbols, closed_form = self.compiled(call.func)
        with mpmath.workdps(80):
            loadings = [(x[1:] - x[0])[: len(self.columns)].tolist() for x in forms]
            values = []
            for symbol in symbols:
                slots = [int(digit) - 1 for digit in symbol.name if digit.isdigit()]
                if len(slots) == 1:
                    values.append(mpmath.mpf(forms[slots[0]][0]))
                else:
                    noise = mpmath.mpf(1e-15) * (slots[0] == slots[1])
                    values.append(mpmath.fdot(*(loadings[a] for a in slots)) + noise)
            assert call.has_means or not any(form[0] for form in forms)
            return float(mpmath.re(closed_form(*values)))

    def _value(self, x, letters, points):
        def value(part):
            return self.value(part, letters, points)

        if x.is_number:
            return float(x)
        if x in dict(letters):
            return dict(letters)[x]
        if isinstance(x, sympy.Indexed | sympy.Symbol):
            return self._leaf(x, letters, points)
        if isinstance(x, sympy.Sum):
            ranges = (range(low, high + 1) for _, low, high in x.limits)
            return sum(
                self.value(x.function, (*letters, *zip(x.variables, values, strict=True)), points)
                for values in itertools.product(*ranges)
            )
        if isinstance(x, Mean):
            return np.mean(self.value(x.args[0], letters, "sampled"), axis=-1, keepdims=True)
        if isinstance(x, Moment) and not isinstance(self.functions[x.func].right, Mean):
            return self._moment(x, letters)
        if x.func in self.functions:
            left, right, _ = self.functions[x.func]
            return value(
                self._written_out(right).xreplace(dict(zip(left.args, x.args, strict=True)))
            )
        if isinstance(x, sympy.Piecewise):
            choices = [value(choice) for choice, _ in x.args]
            conditions = [c == True or c.func(value(c.lhs - c.rhs), 0) == True for _, c in x.args]  # noqa: E712
            return choices[conditions.index(True)]
        return _apply(x, [*map(value, x.args)], self.model)

    def entries(self):
        """Yield the name of each entry that the system gives, with its value in each scramble."""
        for left, right, _ in self.system.rates + self.system.measures:
            leaf = left.args[0] if left.is_Function else left
            subscripts = getattr(leaf, "indices", ())
            own = [x for x in subscripts if x in self.system.letters]
            for values in itertools.product(
                *(range(self.count(self.system.letters[x])) for x in own)
            ):
                letters = tuple(zip(own, values, strict=True))
                key = self.key(name_of(leaf), [int(dict(letters).get(x, x)) for x in subscripts])
                with np.errstate(all="ignore"):
                    yield key, self.value(right, letters, None)


def _apply(call, arguments, model):
    name = call.func.__name__
    if name in ("Add", "Mul", "Pow"):
        return {"Add": sum, "Mul": math.prod, "Pow": lambda x: np.power(*x)}[name](arguments)
    if name in ("KroneckerDelta", "DistinctCount"):
        return (
            len({*arguments}) if isinstance(call, DistinctCount) else float(len({*arguments}) == 1)
        )
    if name in FUNCTIONS:
        return FUNCTIONS[name](*arguments)
    if name.rstrip("'") == "sigma":
        return evaluation.on_array(model.activation, *arguments, order=name.count("'"))
    symbols = sympy.symbols(f"x:{len(arguments)}", real=True)
    function = call.func
    if isinstance(call, AppliedUndef):
        function = getattr(sympy, {"abs": "Abs"}.get(name, name.replace("arc", "a")))
    return computed(function(*symbols), dict(zip(map(str, symbols), arguments, strict=True)))


def assert_system_is_true(ode, system):
    """Hold each equation of a system against the ODE's own entries, at a random state."""
    start = random_start(ode.model)
    numbers = numbers_at(ode, start, alpha=0.3)
    expected = values_and_errors(ode, numbers)
    given = dict(Reader(system, ode.model, start, numbers).entries())
    is_implied = {key for key in ode if ode.model.spectrum and key[:2] in ("Q[", "M[")}
    assert expected.keys() - is_implied <= given.keys()
    for key in expected.keys() & given.keys():
        value, error = expected[key]
        error = math.hypot(error, np.std(given[key]) / math.sqrt(SCRAMBLES - 1))
        allowed = 1e-6 * (1 + abs(value)) + 2 * SIGMAS * error
        assert abs(np.mean(given[key]) - value) <= allowed, (
            key,
            np.mean(given[key]),
            value,
            allowed,
        )
