"""A reference for the drift and the risk, where all weights lie in one plane.

The Gaussian means are then in two dimensions, and are taken in polar coordinates, by Gauss and
Legendre's rule on panels. This shares no method with sgdlimit.
"""

import itertools

import numpy as np

import plain

# Where the tested activations jump, bend, or change on a scale of their own.
FEATURES = np.array([0.3, 0.7, -1, 1, -2.5, 2.5, -5, 5, -10, 10, -20, 20, -40, 40])
BREAKS = 0, 0.3, 0.7, -1  # Their jumps and kinks alone.
NODES, WEIGHTS = np.polynomial.legendre.leggauss(14)


def on_panels(edges):
    """Return the nodes and the weights between all these edges, along the last axis."""
    low, high = edges[..., :-1, None], edges[..., 1:, None]
    shape = *edges.shape[:-1], -1
    half = (high - low) / 2
    return (low + half * (NODES + 1)).reshape(shape), (half * WEIGHTS).reshape(shape)


def angle_edges(rows):
    """Return the panels' edges in the angle. They crowd towards each field's zero, and include each
    angle at which two fields are both at a break."""
    near = np.pi * 2.0 ** -np.arange(1, 17)
    zeros = np.arctan2(rows[:, 0], -rows[:, 1])
    edges = [*np.add.outer(zeros, [0, *near, *-near]).ravel(), *np.linspace(0, np.pi, 13)]
    for pair in itertools.combinations(rows, 2):
        for breaks in itertools.product(BREAKS, repeat=2):
            x, y = np.linalg.pinv(np.array(pair)) @ breaks
            edges.append(np.arctan2(y, x))
    half = np.unique(np.mod(edges, np.pi))
    return np.concatenate([half, half + np.pi, [2 * np.pi]])


def drift_and_risk(model, rows):
    """Return dQ/dt, dM/dt and the risk. Each unit's weights are a row of two, students first."""
    p, g = model.p, model.gamma / model.p
    angle, angle_weights = on_panels(angle_edges(rows))
    slopes = np.transpose([np.cos(angle), np.sin(angle)]) @ rows.T
    with np.errstate(divide="ignore"):
        crossings = (FEATURES / slopes[..., None]).reshape(len(angle), -1).clip(0, 10)
    even = np.tile([0, 1.5, 3, 5, 7.5, 10], (len(angle), 1))
    radius, radius_weights = on_panels(np.sort(np.hstack([crossings, even])))
    weights = (
        angle_weights[:, None] * radius_weights * radius * np.exp(-(radius**2) / 2) / (2 * np.pi)
    )
    used = weights > 0
    fields, weights = (radius[..., None] * slopes[:, None])[used], weights[used]

    value, slope = (f(fields[:, :p]) for f in plain.ACTIVATIONS[model.activation])
    gap = plain.label(model, fields[:, p:], zeta=0) - value.mean(axis=1)
    learning = g * (slope.T * gap * weights) @ fields
    variance = g * g * (slope.T * (gap**2 + model.noise) * weights) @ slope
    scale = max(g, g * g)
    return (
        (learning[:, :p] + learning[:, :p].T + variance) / scale,
        learning[:, p:] / scale,
        weights @ gap**2,
    )
