"""The model in plain NumPy, sharing no code with sgdlimit. The fast paths are held against it."""

import numpy as np
from scipy.special import erf, expit, ndtr


def sigma(x):
    return erf(x / np.sqrt(2))


def slope(x):
    return np.sqrt(2 / np.pi) * np.exp(-x * x / 2)


ACTIVATIONS = {
    "erf": (sigma, slope),
    "linear": (lambda x: x, np.ones_like),
    "square": (lambda x: x**2, lambda x: 2 * x),
    "hermite3": (lambda x: x**3 - 3 * x, lambda x: 3 * x**2 - 3),
    "relu": (lambda x: x.clip(0), lambda x: 1.0 * (x > 0)),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "hermite2": (lambda x: x**2 - 1, lambda x: 2 * x),
    "hermite4": (lambda x: x**4 - 6 * x**2 + 3, lambda x: 4 * x**3 - 12 * x),
    "sign": (np.sign, np.zeros_like),
    "sigmoid": (expit, lambda x: expit(x) * expit(-x)),
    "softplus": (lambda x: np.logaddexp(0, x), expit),
    "gelu": (lambda x: x * ndtr(x), lambda x: ndtr(x) + x * slope(x) / 2),
    "max(x, 0.2*x)": (lambda x: np.maximum(x, 0.2 * x), lambda x: np.where(x > 0, 1, 0.2)),
    "max(-1, min(x, 0.7))": (lambda x: x.clip(-1, 0.7), lambda x: 1.0 * (x > -1) * (x < 0.7)),
    "x + step(x - 0.3)": (lambda x: x + (x > 0.3), np.ones_like),
    "abs(x)": (np.abs, np.sign),
}


def label(model, targets):
    """The noiseless label, from the teachers' fields along the last axis."""
    values = ACTIVATIONS[model.teacher_activation or model.activation][0](targets)
    return (values * (model.teacher_second or 1)).mean(-1)


def residual(model, label, output, zeta):
    return label + np.sqrt(model.noise) * zeta - output


def gradients(model, fields, targets, a, zeta):
    """Minus the loss's derivative in each student's field and in its a, times p; and f - f̂."""
    value, derivative = (f(fields) for f in ACTIVATIONS[model.activation])
    wanted, output = label(model, targets), (a * value).mean(-1)
    E = residual(model, wanted, output, zeta)[..., None]
    return E * a * derivative, E * value, wanted - output


def layered_step(model, student, a, teacher, x, zeta):
    """The students' weights, of shape (..., p, d), and a, after one step on the input x."""
    d = x.shape[-1]
    fields, targets = (np.einsum("...jd,...d->...j", w, x) / np.sqrt(d) for w in (student, teacher))
    push, of_a, _ = gradients(model, fields, targets, a, zeta)
    if model.gamma_second:
        a = a + (model.gamma_second / model.p * of_a - model.weight_decay * a) / d
    step = model.gamma / model.p * push[..., None] * x[..., None, :] / np.sqrt(d)
    return student + step - model.weight_decay / d * student, a


def sgd_step(model, student, teacher, x, zeta):
    return layered_step(model, student, 1, teacher, x, zeta)[0]


def overlaps(student, teacher):
    d = student.shape[-1]
    return student @ student.swapaxes(-1, -2) / d, student @ teacher.T / d, teacher @ teacher.T / d


def step_rates(model, omega, normals, a=None):
    """The changes of Q, M and a over δt at d = ∞, and (f - f̂)², for each row of p+k+1 normals."""
    p, g, decay = model.p, model.gamma / model.p, model.weight_decay
    a = np.ones(p) if a is None else a
    values, vectors = np.linalg.eigh(omega)
    fields = normals[:, :-1] @ (vectors * np.sqrt(values.clip(0))).T
    push, of_a, gap = gradients(model, fields[:, :p], fields[:, p:], a, normals[:, -1])
    pull = g * push[:, :, None] * fields[:, None, :] - decay * omega[:p]
    Q = pull[:, :, :p] + pull[:, :, :p].swapaxes(1, 2) + g * g * push[:, :, None] * push[:, None, :]
    of_a = model.gamma_second / p * of_a - decay * a if model.gamma_second else 0 * of_a
    changes = Q, pull[:, :, p:], of_a
    return *(change / max(g, g * g) for change in changes), gap**2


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
