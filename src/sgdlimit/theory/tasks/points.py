"""Sobol' points that suit a model's label.

They cope far better with a jump across one of their first axes than with a slanting one. So the
teachers' normals and ζ are turned, until the label's first forms lie along those axes.
"""

import functools

import numpy as np

from sgdlimit.problem.equations import graph_of
from sgdlimit.problem.formulas import text
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory import recognition
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.averages.sampling import Points
from sgdlimit.theory.tasks import terms


def _is_smooth(term: terms.Term) -> bool:
    return not any(jump in text.written(term.function) for jump in ("sign", "step"))


def _axes(formula: Formula, P: Array) -> Array:
    """Orthonormal columns, over the teachers' normals and then any ζ."""
    k = len(P)
    count = k + (terms.NOISE in formula.symbols)
    forms = np.vstack([term.forms for term in sorted(terms.split(formula, k), key=_is_smooth)])
    forms[:, :k] = forms[:, :k] @ sampling.symmetric_root(P)
    q, r = np.linalg.qr(np.vstack([forms[:, :count], np.eye(count)]).T)
    return np.asarray(q * np.copysign(1, r.diagonal()))


@functools.lru_cache(maxsize=16)
def _normals(
    formula: Formula | None, p: int, P: bytes, k: int, replicate: int, count: int
) -> Points:
    if formula is None:
        return sampling.standard(p + k, replicate, count)
    axes = _axes(formula, np.frombuffer(P).reshape(k, k))
    drawn = sampling.standard(p + len(axes), replicate, count)
    turned = axes @ drawn.fields[: len(axes)]
    zeta = turned[k] if len(axes) > k else drawn.zeta
    return Points(np.vstack([turned[:k], drawn.fields[len(axes) :]]), zeta, drawn.probability)


def normals(model: Model, P: Array, replicate: int, count: int) -> Points:
    """Its `fields` are standard normals, the teachers' first."""
    return _normals(
        recognition.label_formula(graph_of(model)), model.p, P.tobytes(), model.k, replicate, count
    )
