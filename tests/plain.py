"""The model in plain NumPy, sharing no code with sgdlimit. The fast paths are held against it."""

import numpy as np
from scipy.special import erf


def sigma(x):
    return erf(x / np.sqrt(2))


def slope(x):
    return np.sqrt(2 / np.pi) * np.exp(-x * x / 2)


def sgd_step(model, student, teacher, x, zeta):
    """The students' weights, of shape (..., p, d), after one step on the input x."""
    d = x.shape[-1]
    fields, targets = (np.einsum("...jd,...d->...j", w, x) / np.sqrt(d) for w in (student, teacher))
    residual = sigma(targets).mean(-1) + np.sqrt(model.noise) * zeta - sigma(fields).mean(-1)
    push = model.gamma / model.p * residual[..., None] * slope(fields)
    return student + push[..., None] * x[..., None, :] / np.sqrt(d)


def overlaps(student, teacher):
    d = student.shape[-1]
    return student @ student.swapaxes(-1, -2) / d, student @ teacher.T / d, teacher @ teacher.T / d


def step_rates(model, omega, normals):
    """(Ω' - Ω)/δt at d = ∞, as (Q's, M's), for each row of p+k+1 normals."""
    p, g = model.p, model.gamma / model.p
    values, vectors = np.linalg.eigh(omega)
    fields = normals[:, :-1] @ (vectors * np.sqrt(values.clip(0))).T
    residual = sigma(fields[:, p:]).mean(1) - sigma(fields[:, :p]).mean(1)
    a = g * (residual + np.sqrt(model.noise) * normals[:, -1])[:, None] * slope(fields[:, :p])
    pull = a[:, :, None] * fields[:, None, :]
    Q = pull[:, :, :p] + pull[:, :, :p].swapaxes(1, 2) + a[:, :, None] * a[:, None, :]
    return Q / max(g, g * g), pull[:, :, p:] / max(g, g * g)


def drift(model, omega):
    """The closed form of ψ, entry by entry."""
    p, g, n = model.p, model.gamma / model.p, len(omega)
    c, s = np.r_[np.full(p, -1 / p), np.full(n - p, 1 / (n - p))], 1 + omega.diagonal()
    pull, variance = np.zeros((p, n)), np.zeros((p, p))
    for j in range(p):
        for b in range(n):
            terms = (omega[b] - omega[j, b] * omega[j] / s[j]) / np.sqrt(s[j] * s - omega[j] ** 2)
            pull[j, b] = 2 / np.pi * c @ terms
        for l in range(p):
            pair = np.eye(2) + omega[np.ix_([j, l], [j, l])]
            C = omega - omega[:, [j, l]] @ np.linalg.solve(pair, omega[[j, l]])
            angles = np.arcsin(C / np.sqrt(np.outer(1 + C.diagonal(), 1 + C.diagonal())))
            mean = model.noise + 2 / np.pi * c @ angles @ c
            variance[j, l] = 2 / (np.pi * np.sqrt(np.linalg.det(pair))) * mean
    scale = max(g, g * g)
    return (g * (pull[:, :p] + pull[:, :p].T) + g * g * variance) / scale, g * pull[:, p:] / scale
