"""E[f(u) g(v)] by quadrature in the plane, on panels that stop wherever f or g jumps or bends.

With independent standard normals z and y, u = norm·z and v = along·z + across·y. The inner integral
is over y. It works at any norm and correlation, at some hundred times the cost of a series.
"""

import math
from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.primitives import (
    Buffer,
    Value,
    Variable,
    any_lane,
    fma,
    loop,
    splat,
    when,
    where,
)
from sgdlimit.kernels.special import exp
from sgdlimit.problem.activations.evaluation import in_kernel
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages.gauss import NODES, WEIGHTS, density, on_panels
from sgdlimit.theory.means.averages.series import NEAR, Factor

ERROR = 1e-10  # The error, as a share of the product of the two functions' root mean squares.
_EDGES = np.array([-NEAR, -4.0, 0.0, 4.0, NEAR])  # The edges that the normal density needs.
_BLURRED_PANEL = 4  # The width of a panel near one of g's knots, over `across`.
_PAIRS_AT_ONCE = 256


class Planes(NamedTuple):
    """The norm of u, and v's parts along and across u, for some pairs of fields."""

    norm: Array
    along: Array
    across: Array


def _clipped(x: Value, low: Value, high: Value) -> Value:
    return where(x > low, where(x < high, x, high), low)


@Kernel
def _inner(
    g: Factor,
    times_y: bool,
    centres: Buffer,
    widths: Buffer,
    knots: Buffer,
    edges: Buffer,
    nodes: Buffer,
    weights: Buffer,
    out: Buffer,
) -> None:
    """The mean over y of g(centre + width·y), or of y times that."""
    for group in loop(out.length):
        centre, width = centres.in_lanes()[group], widths.in_lanes()[group]
        mean = Variable("mean", splat(0))
        for piece in loop(knots.length - 1):
            begin, end = ((knots[piece + side] - centre) / width for side in (0, 1))
            for panel in loop(edges.length - 1):
                low, high = (_clipped(x, edges[panel], edges[panel + 1]) for x in (begin, end))
                half = (high - low) * 0.5
                with when(any_lane(half > 0)):
                    for node in loop(nodes.length):
                        y = fma(half, nodes[node] + 1, low)
                        value = in_kernel(g.activation, fma(width, y, centre), g.form == "slope")
                        term = value * (exp(y * y * -0.5) * half * weights[node])
                        mean.value += where(half > 0, term * y if times_y else term, 0)
        out.in_lanes()[group] = mean.value * (1 / math.sqrt(2 * math.pi))


def _outer_edges(f: Factor, g: Factor, planes: Planes) -> Array:
    """In z, over (pair, edge). The inner mean bends near g's knots, blurred by `across`."""
    norm, along, across = (each[:, None] for each in planes)
    knots = smooth_pieces(g.activation).knots
    width = np.maximum(_BLURRED_PANEL * across, 1e-14)
    nearest = np.rint(knots / width)
    blurred = np.hstack([(nearest + offset) * width for offset in range(-2, 3)])
    with np.errstate(all="ignore"):
        own = np.hstack([smooth_pieces(f.activation).knots / norm, blurred / along])
    own = np.nan_to_num(own).clip(-NEAR, NEAR)
    return np.sort(np.hstack([own, np.tile(_EDGES, (len(own), 1))]))


def _in_lanes(values: Array) -> Array:
    found = aligned_zeros(values.size // WIDTH)
    found.reshape(values.shape)[:] = values
    return found


def _means(f: Factor, g: Factor, planes: Planes, times_y: bool) -> Array:
    edges = _outer_edges(f, g, planes)
    pair, panel = np.nonzero(edges[:, 1:] > edges[:, :-1])
    z, weights = on_panels(edges[pair, panel], edges[pair, panel + 1])
    norm, along, across = (each[pair, None] for each in planes)
    centres = _in_lanes(along * z)
    widths = _in_lanes(np.broadcast_to(across.clip(1e-150), z.shape))
    knots = np.concatenate([[-np.inf], smooth_pieces(g.activation).knots, [np.inf]])
    inner = aligned_zeros(len(centres))
    _inner(g, times_y, centres, widths, knots, _EDGES, NODES, WEIGHTS, inner)
    terms = f.at(norm, z) * inner.reshape(z.shape) * density(z) * weights
    return np.bincount(pair, terms.sum(axis=1), len(edges))


def means(f: Factor, g: Factor, planes: Planes, times_y: bool) -> Array:
    """For each pair: E[f(u) g(v)], or E[f(u) g(v) y]. g must be σ or σ′."""
    found = np.empty(len(planes.norm))
    for first in range(0, len(found), _PAIRS_AT_ONCE):
        some = slice(first, first + _PAIRS_AT_ONCE)
        found[some] = _means(f, g, Planes(*(each[some] for each in planes)), times_y)
    return found
