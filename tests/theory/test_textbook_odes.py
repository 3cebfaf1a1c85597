"""The printed ODEs of classic models, against their textbook forms as they are written out here.

Each result is restated in this package's symbols, so none is a quotation of its source. Each
rate is in α, and a teacher's squared length P is free unless a test says otherwise.
"""

import itertools

import numpy as np
import pytest
import sympy
from sympy import acos, asin, pi, sqrt

import sgdlimit as sl


def symbol(name):
    return sympy.Symbol(name, real=True)


Q, M, P, gamma, noise = map(symbol, ["Q[0, 0]", "M[0, 0]", "P[0, 0]", "gamma", "noise"])
ERROR_RATE = acos(M / sqrt(Q * P)) / pi  # The share of inputs on which the two signs differ.


def assert_same(ode, textbook):
    """Assert that a closed ODE has just these keys, and that SymPy finds each difference 0."""
    assert ode.is_closed
    assert set(ode) == set(textbook)
    positive = {x: sympy.Dummy(positive=True) for x in (Q, P)}
    for key, expected in textbook.items():
        difference = (ode[key] - expected).replace(acos, lambda x: pi / 2 - asin(x))
        assert sympy.simplify(difference.xreplace(positive).expand()) == 0, key


def test_the_linear_student():
    """Least mean squares, as in Werfel, Xie and Seung, Neural Computation 17 (2005)."""
    risk = Q - 2 * M + P
    textbook = {
        "M[0, 0]": gamma * (P - M),
        "Q[0, 0]": 2 * gamma * (M - Q) + gamma**2 * (risk + noise),
        "risk": risk,
    }
    assert_same(sl.derive(sl.Model(p=1, k=1, gamma=0.5, noise=0.1, activation="linear")), textbook)


def _rule(lines):
    return sl.derive(sl.Model(p=1, k=1, gamma=0.5, equations=f"{lines}; risk = step(-h*z)"))


def test_hebbs_rule():
    """Engel and Van den Broeck, Statistical Mechanics of Learning (2001), chapter 9."""
    textbook = {
        "M[0, 0]": gamma * sqrt(2 * P / pi),
        "Q[0, 0]": 2 * gamma * sqrt(2 / pi) * M / sqrt(P) + gamma**2,
        "risk": ERROR_RATE,
    }
    assert_same(_rule("dw = gamma*sign(z)"), textbook)


@pytest.mark.parametrize(
    "lines",
    [
        "dw = gamma*sign(z)*step(-h*z)",
        "dw = gamma*(sign(z) - sign(h))/2",
        "y0 = sign(z); dw = where(y*h <= 0, gamma*y, 0)",
        "y0 = sign(z); loss = max(0, -y*h)",
    ],
)
def test_the_perceptrons_rule(lines):
    """Engel and Van den Broeck, chapter 9, and Biehl and Riegler, Europhysics Letters 28 (1994)."""
    textbook = {
        "M[0, 0]": gamma * (sqrt(P) - M / sqrt(Q)) / sqrt(2 * pi),
        "Q[0, 0]": gamma * sqrt(2 / pi) * (M / sqrt(P) - sqrt(Q)) + gamma**2 * ERROR_RATE,
        "risk": ERROR_RATE,
    }
    assert_same(_rule(lines), textbook)


def _one_spike(step, **keys):
    lines = f"x = sqrt(omega)*normal()*W_star[0] + input(); {step}; risk = h^2"
    return sl.derive(
        sl.Model(p=1, k=1, gamma=0.5, equations=lines, parameters={"omega": 2}, **keys)
    )


def test_ojas_rule():
    """Oja's step, Journal of Mathematical Biology 15 (1982), on inputs with one spike of the
    strength ω. Its averaged form is dw = Cw − (wᵀCw)w, for the inputs' covariance C."""
    omega = symbol("omega")
    variance = Q + omega * M**2
    textbook = {
        "M[0, 0]": gamma * M * (1 + omega * P - variance),
        "Q[0, 0]": 2 * gamma * variance * (1 - Q) + gamma**2 * variance,
        "risk": variance,
    }
    assert_same(_one_spike("dW = gamma*(outer(h, x) - h^2*W)"), textbook)


def test_ojas_rule_with_a_normalised_student():
    """Wang and Lu, Online learning for sparse PCA in high dimensions (2016), with P = 1."""
    omega, ode = symbol("omega"), _one_spike("dw = gamma*h", spherical=True)
    textbook = gamma * M * (omega - gamma / 2) - gamma * omega * (1 + gamma / 2) * M**3
    assert (ode["M[0, 0]"].subs(P, 1) - textbook).expand() == 0
    assert ode["Q[0, 0]"] == 0


def test_one_erf_unit():
    """Biehl and Schwarze, Journal of Physics A 28 (1995), with P = 1."""
    bracket = (1 + Q - M**2) / sqrt(2 + 2 * Q - M**2) - M / sqrt(1 + 2 * Q)
    rate = sl.derive(sl.Model(p=1, k=1, gamma=1))["M[0, 0]"].subs(P, 1)
    assert sympy.simplify(rate - 2 * gamma / pi * bracket / (1 + Q)) == 0


def _i2(C):
    return 2 / np.pi * np.arcsin(C[0, 1] / np.sqrt((1 + C[0, 0]) * (1 + C[1, 1])))


def _j2(C):
    return 2 / np.pi / np.sqrt((1 + C[0, 0]) * (1 + C[1, 1]) - C[0, 1] ** 2)


def _i3(C):
    lambda3 = (1 + C[0, 0]) * (1 + C[2, 2]) - C[0, 2] ** 2
    top = C[1, 2] * (1 + C[0, 0]) - C[0, 1] * C[0, 2]
    return 2 / np.pi * top / (np.sqrt(lambda3) * (1 + C[0, 0]))


def _i4(C):
    lambda4 = (1 + C[0, 0]) * (1 + C[1, 1]) - C[0, 1] ** 2
    lambda0 = (
        lambda4 * C[2, 3]
        - C[1, 2] * C[1, 3] * (1 + C[0, 0])
        - C[0, 2] * C[0, 3] * (1 + C[1, 1])
        + C[0, 1] * (C[0, 2] * C[1, 3] + C[0, 3] * C[1, 2])
    )
    lambda1, lambda2 = (
        lambda4 * (1 + C[n, n])
        - C[1, n] ** 2 * (1 + C[0, 0])
        - C[0, n] ** 2 * (1 + C[1, 1])
        + 2 * C[0, 1] * C[0, n] * C[1, n]
        for n in (2, 3)
    )
    return 4 / np.pi**2 * np.arcsin(lambda0 / np.sqrt(lambda1 * lambda2)) / np.sqrt(lambda4)


def _saad_and_solla(omega, p, eta, label_variance):
    """Return the rates and the risk of a committee that sums its units. Their generalisation error
    is half of this risk."""
    units = range(len(omega))
    side = [-1 if unit < p else 1 for unit in units]

    def at(integral, *indices):
        return integral(omega[np.ix_(indices, indices)])

    def over_pairs(integral, *first):
        pairs = itertools.product(units, units)
        return sum(side[a] * side[b] * at(integral, *first, a, b) for a, b in pairs)

    def learning(j, b):
        return eta * sum(side[a] * at(_i3, j, b, a) for a in units)

    rates = {f"M[{j}, {b - p}]": learning(j, b) for j in range(p) for b in units[p:]}
    for j, l in itertools.combinations_with_replacement(range(p), 2):
        variance = over_pairs(_i4, j, l) + label_variance * at(_j2, j, l)
        rates[f"Q[{j}, {l}]"] = learning(j, l) + learning(l, j) + eta**2 * variance
    return rates | {"risk": over_pairs(_i2)}


@pytest.mark.parametrize(("p", "k"), [(1, 1), (2, 2), (3, 2)])
def test_saad_and_sollas_committee(p, k):
    """Saad and Solla, Physical Review E 52 (1995), with the term J₂ for a noisy label."""
    ode = sl.derive(sl.Model(p=p, k=k, gamma=1, noise=0.1, readout="sum"))
    assert ode.is_closed
    rng = np.random.default_rng(0)
    for rank in p + k, p + k, 1:
        rows, (eta, label_variance) = rng.standard_normal((p + k, rank)), rng.uniform(size=2)
        omega = rows @ rows.T
        numbers = {gamma: sympy.Float(eta), noise: sympy.Float(label_variance)}
        for name, block in zip("QMP", (omega[:p, :p], omega[:p, p:], omega[p:, p:]), strict=True):
            entries = np.ndenumerate(block)
            numbers |= {symbol(f"{name}{list(index)}"): sympy.Float(x) for index, x in entries}
        printed = {key: float(expression.xreplace(numbers)) for key, expression in ode.items()}
        assert printed == pytest.approx(_saad_and_solla(omega, p, eta, label_variance), abs=1e-12)
