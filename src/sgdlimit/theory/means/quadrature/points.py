"""Scrambled Sobol' points that suit a model's label, in `SETS` independent sets.

They cope far better with a jump across one of their first axes than with a slanting one. So the
teachers' normals and ζ are turned, until the label's first forms lie along those axes.
"""

import functools

import numpy as np

from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.problem.formulas import printing
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.language import inputs
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import recognition, sobol
from sgdlimit.theory.means.quadrature.integrand import Integrand
from sgdlimit.theory.means.tasks import terms

SCRAMBLES = 8
MAX_CACHED_NUMBERS = 2**19  # The numbers in a set that is kept for later calls.
_FIRST_SCRAMBLE = 100


def _is_smooth(term: terms.Term) -> bool:
    return not any(jump in printing.as_text(term.function) for jump in ("sign", "step"))


def _axes(label: Formula, P: Array, count: int) -> Array:
    """Orthonormal columns, over so many of the teachers' normals and then ζ."""
    k = len(P)
    forms = np.vstack([term.forms for term in sorted(terms.split(label, k), key=_is_smooth)])
    forms[:, :k] = forms[:, :k] @ sobol.symmetric_root(P)
    q, r = np.linalg.qr(np.vstack([forms[:, :count], np.eye(count)]).T)
    return np.asarray(q * np.copysign(1, r.diagonal()))


def widened_variance(dimensions: int) -> float:
    """Return the variance with which each normal of a point is drawn."""
    return 1 + 4 / dimensions**2


def _normals(dimensions: int, number: int, count: int) -> tuple[Array, Array]:
    """Over (point, coordinate), with each point's probability. They are drawn too wide, so that the
    weighted integrand dies away at the edges of the unit cube. That makes the error smaller."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    inputs.check_sampled_dimensions(dimensions)
    normals = qmc.Sobol(dimensions, rng=np.random.default_rng(_FIRST_SCRAMBLE + number)).random(
        count
    )
    ndtri(np.add(normals, 2.0**-31, out=normals), out=normals)
    variance = widened_variance(dimensions)
    probability = np.exp((1 - variance) / 2 * np.einsum("ic,ic->i", normals, normals))
    normals *= np.sqrt(variance)
    return normals, probability / probability.sum()


def _made(of: Integrand, P: bytes, number: int, count: int) -> Array:
    graph, (p, k) = of.graph, (of.graph.p, of.graph.k)
    normals, probability = _normals(of.dimensions, number, count)
    first = k + (graph.label_noise in of.draws)  # These have the most even coordinates.
    if label := recognition.label_formula(graph):
        normals[:, :first] = (
            normals[:, :first] @ _axes(label, np.frombuffer(P).reshape(k, k), first).T
        )
    order = [
        *range(k),
        *range(first, first + p),
        *range(k, first),
        *range(first + p, of.dimensions),
    ]
    found = aligned_zeros(count // WIDTH, of.dimensions + 1)
    found[:, np.argsort(order)] = normals.reshape(-1, WIDTH, of.dimensions).swapaxes(1, 2)
    found[:, -1] = probability.reshape(-1, WIDTH)
    return found


cached_scramble = functools.lru_cache(maxsize=4 * SCRAMBLES)(_made)


def scramble(of: Integrand, P: Array, number: int, count: int) -> Array:
    """Over (group, coordinate, lane). A point has a standard normal for each teacher, each student
    and each draw, and then its probability. `count` is a power of 2."""
    make = cached_scramble if count * of.dimensions <= MAX_CACHED_NUMBERS else _made
    return make(of, P.tobytes(), number, count)
