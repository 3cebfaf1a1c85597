"""The three functions of a printed ODE that SymPy lacks.

`bivariate_normal_cdf` and `four_signs` are means of signs that have no elementary form. They work
with `evalf`, `lambdify`, `diff` and `latex`, and are always computed in double precision. An
`Expectation` is a mean that the rules do not reach, and is never computed.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
from numpy.typing import ArrayLike
from scipy.special import ndtr, owens_t

from sgdlimit.problem.state import Array

# `lambdify` can fail, or take hours, on a Heaviside whose argument has one of these.
_JUMPS = sympy.Heaviside, sympy.Piecewise, sympy.sign
_TINY = 1e-150
# The pairs among four variables. The pair at place 5 − n has the two that are not in pair n.
_PAIRS = list(itertools.combinations(range(4), 2))
_PARALLEL = 1 - 2e-16  # Two variables with so large a correlation are equal or opposite.
# The tanh-sinh rule from 0 to 1, whose nodes crowd towards both ends.
_STEP = 1 / 16
_S = np.arange(-52, 53) * _STEP
_NODES = 1 / (1 + np.exp(-np.pi * np.sinh(_S)))
_WEIGHTS = _STEP * np.pi * np.cosh(_S) * _NODES * _NODES[::-1]


def normal_erf(x: sympy.Expr) -> sympy.Expr:
    """Return erf(x/√2), which is the mean of sign(x + X) for a standard normal X."""
    return sympy.erf(x / sympy.sqrt(2))


def bell(x: sympy.Expr) -> sympy.Expr:
    return sympy.exp(-(x**2) / 2)


def step(x: sympy.Expr) -> sympy.Expr:
    """Return 1 above 0, and else 0."""
    if x.has(*_JUMPS):
        return sympy.Max(0, sympy.sign(x), evaluate=False)
    return sympy.Heaviside(x, 0)


def sign(x: sympy.Expr) -> sympy.Expr:
    """Return a sign that SymPy can differentiate, even where it cannot tell that x is real."""
    if x.is_real or x.has(*_JUMPS):
        return sympy.sign(x)
    return 2 * sympy.Heaviside(x) - 1


def absolute(x: sympy.Expr) -> sympy.Expr:
    """Return an |x| that SymPy can differentiate, even where it cannot tell that x is real."""
    return sympy.Abs(x) if x.is_real or x.is_number else sympy.Max(x, -x, evaluate=False)


def _as_correlation(values: ArrayLike) -> Array:
    """Return floats from −1 to 1, or NaN for any that rounding alone cannot have put outside."""
    rho = np.asarray(values, float)
    return np.where(np.abs(rho) < 1 + 1e-9, rho.clip(-1, 1), np.nan)


class _ComputedInNumpy(sympy.Function):  # type: ignore[misc]
    """A real function whose values come from its `_imp_`, which `lambdify` also looks for."""

    is_real = True

    def _eval_evalf(self, prec: int) -> sympy.Expr | None:
        arguments = [argument.evalf(17) for argument in self.args]
        if not all(argument.is_Number for argument in arguments):
            return None
        return sympy.Float(float(self._imp_(*map(float, arguments))), precision=prec)


class bivariate_normal_cdf(_ComputedInNumpy):
    """Φ₂(h, k; ρ), the chance that X ≤ h and Y ≤ k for standard normals with the correlation ρ."""

    nargs = 3

    @classmethod
    def eval(cls, h: sympy.Expr, k: sympy.Expr, rho: sympy.Expr) -> sympy.Expr | None:
        if rho == 0:
            return (1 + normal_erf(h)) * (1 + normal_erf(k)) / 4
        if h == k == 0:
            return (1 + 2 * sympy.asin(rho) / sympy.pi) / 4
        return None

    @staticmethod
    def _imp_(h: ArrayLike, k: ArrayLike, rho: ArrayLike) -> Any:
        """Compute it with Owen's T function (Owen, 1956)."""
        x, y = (
            np.where(np.abs(v) < _TINY, _TINY, v) for v in (np.asarray(u, float) for u in (h, k))
        )
        r = _as_correlation(rho)
        sine = np.maximum(np.sqrt((1 - r) * (1 + r)), _TINY)
        wedges = owens_t(x, (y - r * x) / x / sine) + owens_t(y, (x - r * y) / y / sine)
        return (ndtr(x) + ndtr(y) - (np.sign(x) != np.sign(y))) / 2 - wedges

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        h, k, rho = self.args
        if argindex == 2:
            h, k = k, h
        sine = sympy.sqrt(1 - rho**2)
        given_h = (k - rho * h) / sine
        if argindex == 3:
            return bell(h) * bell(given_h) / (2 * sympy.pi * sine)
        return bell(h) * (1 + normal_erf(given_h)) / (2 * sympy.sqrt(2 * sympy.pi))

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        h, k, rho = map(printer._print, self.args)
        return rf"\Phi_{{2}}{f'^{{{exp}}}' if exp else ''}\left({h}, {k}; {rho}\right)"


def _partial_covariances(correlations: Sequence[Any], u: int, v: int) -> tuple[Any, Any, Any]:
    """Return the covariance and the two variances of two of four standard normals, given the other
    two, u and v. Each is multiplied by 1 − ρ_uv²."""
    rho = dict(zip(_PAIRS, correlations, strict=True))
    rho |= {(b, a): x for (a, b), x in rho.items()} | {(a, a): 1 for a in range(4)}

    def given_v(a: int, b: int) -> Any:
        return rho[a, b] - rho[a, v] * rho[b, v]

    w, z = sorted({0, 1, 2, 3} - {u, v})
    covariance, *variances = (
        given_v(a, b) * given_v(u, u) - given_v(a, u) * given_v(b, u)
        for a, b in ((w, z), (w, w), (z, z))
    )
    return covariance, variances[0], variances[1]


class four_signs(_ComputedInNumpy):
    """S₄(ρ₁₂, ρ₁₃, ρ₁₄, ρ₂₃, ρ₂₄, ρ₃₄), the mean product of the signs of four centred normals.

    Its slope in ρ_uv is 4/π² times the arcsine of the other two variables' correlation given u and
    v, over √(1 − ρ_uv²) (Plackett, 1954).
    """

    nargs = 6

    @classmethod
    def eval(cls, *correlations: sympy.Expr) -> sympy.Expr | None:
        for rho, other_pair in zip(correlations, correlations[::-1], strict=True):
            if rho in (1, -1):
                return rho * 2 * sympy.asin(other_pair) / sympy.pi
        return None

    @staticmethod
    def _imp_(*correlations: ArrayLike) -> Any:
        """Integrate the slope while the first variable's three correlations grow from 0."""
        rho = [_as_correlation(x)[..., None] for x in np.broadcast_arrays(*correlations)]
        mean = 0.0
        with np.errstate(all="ignore"):
            for v in 1, 2, 3:
                angle = np.arcsin(rho[v - 1])  # On the way, ρ is the sine of a share of this angle.
                share = np.where(angle == 0, _NODES, np.sin(angle * _NODES) / rho[v - 1])
                on_the_way = [*(share * x for x in rho[:3]), *rho[3:]]
                covariance, *variances = _partial_covariances(on_the_way, 0, v)
                sine = np.sqrt(np.maximum(variances[0] * variances[1] - covariance**2, 0))
                mean += (angle * np.arctan2(covariance, sine)) @ _WEIGHTS * 4 / np.pi**2
        for x, other_pair in zip(rho, rho[::-1], strict=True):
            if_parallel = (x * np.arcsin(other_pair) * 2 / np.pi)[..., 0]
            mean = np.where(np.abs(x[..., 0]) >= _PARALLEL, if_parallel, mean)[()]  # type: ignore[assignment]
        return mean

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        covariance, first, second = _partial_covariances(self.args, *_PAIRS[argindex - 1])
        angle = sympy.asin(covariance / sympy.sqrt(first * second))
        return 4 * angle / (sympy.pi**2 * sympy.sqrt(1 - self.args[argindex - 1] ** 2))

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        arguments = ", ".join(map(printer._print, self.args))
        return rf"S_{{4}}{f'^{{{exp}}}' if exp else ''}\left({arguments}\right)"


class Expectation(sympy.Expr):  # type: ignore[misc]
    """The mean of an `integrand`, left unevaluated.

    The `variables` are jointly normal, with the mean 0 and the matrix `covariance`. The `uniforms`
    are independent of all else, and lie between 0 and 1. Neither are among the free symbols.
    """

    is_commutative = True

    def __new__(
        cls, integrand: sympy.Expr, variables: Any, covariance: Any, uniforms: Any = ()
    ) -> Any:
        rows = covariance.tolist() if isinstance(covariance, sympy.MatrixBase) else covariance
        law = variables, (sympy.Tuple(*row) for row in rows), uniforms
        return super().__new__(cls, integrand, *(sympy.Tuple(*part) for part in law))

    @property
    def integrand(self) -> sympy.Expr:
        return self.args[0]

    @property
    def variables(self) -> tuple[sympy.Symbol, ...]:
        return tuple(self.args[1])

    @property
    def covariance(self) -> sympy.ImmutableMatrix:
        return sympy.ImmutableMatrix([list(row) for row in self.args[2]])

    @property
    def uniforms(self) -> tuple[sympy.Symbol, ...]:
        return tuple(self.args[3])

    @property
    def free_symbols(self) -> set[sympy.Symbol]:
        symbols: set[sympy.Symbol] = self.integrand.free_symbols | self.args[2].free_symbols
        return symbols - {*self.variables, *self.uniforms}

    def _eval_subs(self, old: sympy.Expr, new: sympy.Expr) -> "Expectation | None":
        return self if old in (*self.variables, *self.uniforms) else None

    def _latex(self, printer: Any) -> str:
        laws = [rf"{printer._print(x)} \sim U(0, 1)" for x in self.uniforms]
        if self.variables:
            variables, matrix = ", ".join(map(printer._print, self.variables)), self.covariance
            law = rf"\mathcal{{N}}\left(0, {printer._print(matrix)}\right)"
            laws.insert(0, rf"\left({variables}\right) \sim {law}")
        integrand = printer._print(self.integrand)
        return rf"\mathbb{{E}}\left[{integrand} \;\middle|\; {', '.join(laws)}\right]"
