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


SCHEDULES = {
    None: lambda alpha, t: 1,
    "1/(1 + alpha)": lambda alpha, t: 1 / (1 + alpha),
    "2 - step(t - 0.1)": lambda alpha, t: 2 - (t > 0.1),
}


def readout(model, units):
    return {"mean": 1 / units, "sum": 1, "sqrt": units**-0.5}[model.readout]


def time_of_alpha(model):
    gamma = model.gamma or model.gamma_second
    g = readout(model, model.p) * gamma / (model.batch * (1 - model.momentum))
    return max(g, g * g)


def schedule(model, alpha):
    return SCHEDULES[model.schedule](alpha, alpha * time_of_alpha(model))


def label(model, targets):
    """The noiseless label, from the teachers' fields along the last axis."""
    values = ACTIVATIONS[model.teacher_activation or model.activation][0](targets)
    return (values * (model.teacher_second or 1)).sum(-1) * readout(model, model.k)


def residual(model, label, output, zeta):
    return label + np.sqrt(model.noise) * zeta - output


def gradients(model, fields, targets, a, zeta):
    """Minus the loss's derivative in each student's field and in its a, over c; and f - f̂."""
    value, derivative = (f(fields) for f in ACTIVATIONS[model.activation])
    wanted, output = label(model, targets), (a * value).sum(-1) * readout(model, model.p)
    E = residual(model, wanted, output, zeta)[..., None]
    return E * a * derivative, E * value, wanted - output


class Learner:
    """One-pass SGD. The students' weights have the shape (..., p, d)."""

    def __init__(self, model, student, teacher, a=None):
        self.model, self.student, self.teacher = model, student, teacher
        self.a = np.ones(model.p) if a is None else np.asarray(a)
        self.velocity, self.samples = 0 * student, 0

    def gradients(self, x, zeta):
        """For each of the inputs, which have the shape (..., b, d)."""
        scaled = x / np.sqrt(x.shape[-1])
        fields, targets = scaled @ self.student.swapaxes(-1, -2), scaled @ self.teacher.T
        return gradients(self.model, fields, targets, self.a[..., None, :], zeta)

    def step(self, x, zeta):
        model, d = self.model, x.shape[-1]
        push, of_a, _ = self.gradients(x, zeta)
        c, s = readout(model, model.p), schedule(model, self.samples / d)
        kept = 1 - model.weight_decay / d
        if model.gamma_second:
            self.a = kept * self.a + s * c * model.gamma_second * of_a.mean(-2) / d
        if model.gamma:
            mean_gradient = c * push.swapaxes(-1, -2) @ x / (model.batch * np.sqrt(d))
            self.velocity = model.momentum * self.velocity + model.gamma * mean_gradient
            self.student = kept * self.student + s * self.velocity
        if model.spherical:
            self.student = self.student / np.sqrt((self.student**2).mean(-1, keepdims=True))
        self.samples += model.batch

    def train(self, steps, runs, rng):
        """Many runs at once. Returns their Q, M and a."""
        shape = runs, self.model.batch
        for _ in range(steps):
            self.step(
                rng.standard_normal((*shape, self.teacher.shape[1])), rng.standard_normal(shape)
            )
        return self.state()

    def state(self):
        Q, M, _ = overlaps(self.student, self.teacher)
        return {"Q": Q, "M": M, "a": self.a}


def overlaps(student, teacher):
    d = student.shape[-1]
    return student @ student.swapaxes(-1, -2) / d, student @ teacher.T / d, teacher @ teacher.T / d


def step_rates(model, omega, normals, a=None):
    """The changes of Q, M and a over δt at d = ∞ and t = 0, and (f - f̂)², for each row of p+k+1
    normals. Each is one sample's, as if the whole batch were like it."""
    p, decay = model.p, model.weight_decay / model.batch
    rate = schedule(model, 0) * readout(model, p) / model.batch
    g = rate * model.gamma / (1 - model.momentum)
    a = np.ones(p) if a is None else a
    values, vectors = np.linalg.eigh(omega)
    fields = normals[:, :-1] @ (vectors * np.sqrt(values.clip(0))).T
    push, of_a, gap = gradients(model, fields[:, :p], fields[:, p:], a, normals[:, -1])
    pull = g * push[:, :, None] * fields[:, None, :] - decay * omega[:p] * (model.gamma > 0)
    Q = pull[:, :, :p] + pull[:, :, :p].swapaxes(1, 2) + g * g * push[:, :, None] * push[:, None, :]
    M = pull[:, :, p:]
    if model.spherical:
        half = Q.diagonal(axis1=1, axis2=2)[:, :, None] / 2
        Q, M = Q - (half + half.swapaxes(1, 2)) * omega[:p, :p], M - half * omega[:p, p:]
    of_a = rate * model.gamma_second * of_a - decay * a if model.gamma_second else 0 * of_a
    return *(change / time_of_alpha(model) for change in (Q, M, of_a)), gap**2


def erf_averages(model, omega):
    """The closed forms of E[E σ′(λ_j) λ_b] and E[E² σ′(λ_j) σ′(λ_l)], entry by entry."""
    p, n = model.p, len(omega)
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
    return pull, variance


def drift(model, omega):
    p, g = model.p, model.gamma / model.p
    pull, variance = erf_averages(model, omega)
    scale = max(g, g * g)
    return (g * (pull[:, :p] + pull[:, :p].T) + g * g * variance) / scale, g * pull[:, p:] / scale
