"""Gaussian means in two dimensions, in polar coordinates. It shares no method with sgdlimit."""

import itertools

import numpy as np

import plain

# Where the tested activations jump, bend, or change on a scale of their own.
FEATURES = np.array([0.3, 0.7, -1, 1, -2.5, 2.5, -5, 5, -10, 10, -20, 20, -40, 40])
BREAKS = 0, 0.3, 0.7, -1
NODES, WEIGHTS = np.polynomial.legendre.leggauss(14)


def on_panels(edges):
    low, high = edges[..., :-1, None], edges[..., 1:, None]
    shape = *edges.shape[:-1], -1
    half = (high - low) / 2
    return (low + half * (NODES + 1)).reshape(shape), (half * WEIGHTS).reshape(shape)


def angles(rows):
    """Edges that crowd towards each field's zero, and hold each crossing of two breaks."""
    near = np.pi * 2.0 ** -np.arange(1, 17)
    zeros = np.arctan2(rows[:, 0], -rows[:, 1])
    edges = [*np.add.outer(zeros, [0, *near, *-near]).ravel(), *np.linspace(0, np.pi, 13)]
    for pair in itertools.combinations(rows, 2):
        for levels in itertools.product(BREAKS, repeat=2):
            x, y = np.linalg.pinv(np.array(pair)) @ levels
            edges.append(np.arctan2(y, x))
    half = np.unique(np.mod(edges, np.pi))
    return np.concatenate([half, half + np.pi, [2 * np.pi]])


def drift_and_risk(model, rows):
    """dQ/dt, dM/dt and R, where each unit's weights are a row of two numbers, students first."""
    p, g = model.p, model.gamma / model.p
    angle, of_angle = on_panels(angles(rows))
    slopes = np.transpose([np.cos(angle), np.sin(angle)]) @ rows.T
    with np.errstate(divide="ignore"):
        crossings = (FEATURES / slopes[..., None]).reshape(len(angle), -1).clip(0, 10)
    even = np.tile([0, 1.5, 3, 5, 7.5, 10], (len(angle), 1))
    radius, of_radius = on_panels(np.sort(np.hstack([crossings, even])))
    weights = of_angle[:, None] * of_radius * radius * np.exp(-(radius**2) / 2) / (2 * np.pi)
    used = weights > 0
    fields, weights = (radius[..., None] * slopes[:, None])[used], weights[used]

    value, slope = (f(fields[:, :p]) for f in plain.ACTIVATIONS[model.activation])
    gap = plain.label(model, fields[:, p:], zeta=0) - value.mean(axis=1)
    pull = g * (slope.T * gap * weights) @ fields
    variance = g * g * (slope.T * (gap**2 + model.noise) * weights) @ slope
    scale = max(g, g * g)
    return (pull[:, :p] + pull[:, :p].T + variance) / scale, pull[:, p:] / scale, weights @ gap**2
