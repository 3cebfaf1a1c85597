"""Inputs with a spectrum."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.config import schema
from sgdlimit.problem import starts
from sgdlimit.problem.keys import spectrum

import against_plain
from helpers import ROOT, assert_mean, weights

# Each entry names the public program that computed it.
REFERENCE = json.loads((ROOT / "tests/reference/general.json").read_text())
TWO = sl.Spectrum([0.2, 1.8])
UNEVEN = sl.Spectrum([3, 0.7, 0, 0.4], shares=[1, 3, 2, 14])
# As in test_rules.py, so that the kernels are compiled once.
EVERYTHING = {"gamma_second": 1.5, "weight_decay": 0.3, "teacher_second": [1.5, -0.7]}
EVERYTHING |= {"spherical": True, "readout": "sqrt", "batch": 5, "momentum": 0.6}
EVERYTHING |= {"schedule": "2 - step(t - 0.1)"}
each_option = pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])


def model_with(options):
    return sl.Model(**{"p": 3, "k": 2, "gamma": 2, "noise": 0.1, "spectrum": UNEVEN} | options)


@each_option
@pytest.mark.parametrize(("d", "shape"), [(20, "generic"), (40, "span")])
def test_the_same_draws_give_the_reference_sgd(options, d, shape):
    against_plain.chain_on_the_same_draws(model_with(options), *weights(3, 2, d, shape))
    against_plain.weights_on_the_same_draws(model_with(options), *weights(3, 2, d, shape))


@each_option
def test_the_engines_have_the_law_of_the_reference_sgd(options):
    against_plain.engines_in_law(model_with(options), *weights(3, 2, 20), steps=5, runs=10_000)


@pytest.mark.parametrize(
    "options",
    [
        {},
        EVERYTHING,
        {"activation": "relu", "teacher_activation": "sign"},
        {"activation": "square"},
        {"target": "z1 + z1*z2"},
    ],
)
@pytest.mark.filterwarnings("ignore:the numerical error")
def test_the_drift_and_the_noise_match_the_reference(options):
    model = model_with(options | {"spectrum": sl.Spectrum([2.5, 0.4], [1, 2])})
    start, _ = against_plain.start_of(model, *weights(3, 2, 18))
    against_plain.drift_and_risk(model, start)
    against_plain.step_covariance(model, start)


def test_runs_spread_as_predicted():
    against_plain.predicted_spread(model_with({"spectrum": TWO}), "fixed", t=0.5, d=10_000)


def test_the_ode_against_a_public_program():
    case = REFERENCE["spectrum"]
    model = sl.Model(**case["model"], spectrum=sl.Spectrum(case["spectrum"]))
    found = sl.integrate(model, sl.Overlaps(**case["start"]), alpha=case["alpha"])
    for name in "Q", "M", "risk":
        np.testing.assert_allclose(found[name], case[name], rtol=0, atol=case["tolerance"])


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_the_mean_risk_of_a_linear_student_against_a_public_program(engine):
    case = REFERENCE["linear_exact"]
    d, i = case["d"], np.arange(1.0, case["d"] + 1)
    model = sl.Model(**case["model"], spectrum=d * i ** -case["b"])
    P = (i ** (case["b"] - case["a"]) / d)[:, None, None]
    alpha = np.divide(case["steps"], d)
    runs = sl.simulate(
        model, sl.Overlaps(0 * P, 0 * P, P), d=d, alpha=alpha, seeds=4000, engine=engine
    )
    assert_mean(runs.risk.values, case["risk"])


def test_equal_eigenvalues_are_no_spectrum():
    plain, banded = (
        model_with({"p": 11, "spectrum": x, "spherical": True}) for x in (None, [1, 1])
    )
    assert abs(sl.integrate(banded, t=3).Q - sl.integrate(plain, t=3).Q).max() < 1e-10


def test_symmetry_is_kept_in_each_band():
    model = model_with({"p": 11, "spectrum": TWO})
    fixed = starts.resolve(sl.Start("fixed"), model).parts
    nearly = sl.Overlaps(fixed.Q, fixed.M + 1e-14 * np.arange(11)[:, None], fixed.P)
    found, expected = (sl.integrate(model, x, t=2, bands=True) for x in ("fixed", nearly))
    assert abs(found.Q_band - expected.Q_band).max() < 1e-10


@pytest.mark.parametrize("spherical", [False, True])
def test_a_fixed_point_is_where_the_ode_ends(spherical):
    model = sl.Model(p=1, k=1, gamma=0.5, noise=0.3, spectrum=TWO, spherical=spherical)
    end = sl.integrate(model, t=[300, 1000], bands=True)
    near = sl.integrate(model, t=20, bands=True).squeeze("time")
    found = sl.fixed_point(model, sl.Overlaps(near.Q_band, near.M_band, near.P_band))
    assert found.risk == pytest.approx(end.risk[-1].item(), abs=1e-9)
    assert len(found.eigenvalue) == 4 - spherical
    assert found.eigenvalue.real.max() < -0.01


@given(
    name=st.sampled_from(["fixed", "span"]),
    d=st.integers(5, 40) | st.just(10**12),
    exponents=st.tuples(st.floats(0, 3), st.floats(0, 4)),
    ratio=st.sampled_from([1.3, 2, 10]),
)
def test_named_starts_give_the_same_fields_with_any_spectrum(name, d, exponents, ratio):
    model = model_with({"spectrum": sl.Spectrum.power_law(*exponents, ratio)})
    start = sl.Start(name, P=[[1, 0.3], [0.3, 2]])
    found = sl.simulate(model, start, d=d, t=0, bands=True)
    expected = starts.resolve(start, model_with({"spectrum": None}))
    np.testing.assert_allclose(found.Q[0, 0], expected.Q, atol=1e-10)
    np.testing.assert_allclose(found.M[0, 0], expected.M, atol=1e-10)
    signal = spectrum.bands(model.spectrum.at(d)).signal
    np.testing.assert_allclose(found.P_band[:, 0, 0] * found.band_eigenvalue, signal, atol=1e-12)


def test_a_random_start_is_normal_in_each_band():
    first = sl.simulate(model_with({}), "random", d=20, t=0, seeds=1000, bands=True).squeeze("time")
    assert_mean(first.Q_band.values, UNEVEN.shares[:, None, None] * np.eye(3))
    lengths = first.P_band.values.diagonal(axis1=1, axis2=2)[:, None]
    assert_mean(first.M_band.values**2, lengths / 20)


def test_a_power_law_is_cut_into_bands_that_keep_its_sums():
    d = 100_000
    eigenvalues, signal = (np.arange(1.0, d + 1) ** -exponent for exponent in (1, 2.5))
    found = spectrum.bands(sl.Spectrum.power_law(1, 2.5, ratio=2).at(d))
    firsts = [0, *2 ** np.arange(17)]
    assert found.sizes.tolist() == np.diff([*firsts, d]).tolist()
    means = np.add.reduceat(eigenvalues / eigenvalues.mean(), firsts) / found.sizes
    np.testing.assert_allclose(found.eigenvalues, means, rtol=1e-7)
    np.testing.assert_allclose(
        found.signal, np.add.reduceat(signal / signal.sum(), firsts), rtol=1e-7
    )


def test_finer_bands_tend_to_the_whole_spectrum():
    def risk(ratio):
        law = sl.Spectrum.power_law(1.5, 2, ratio)
        model = sl.Model(p=1, k=1, gamma=0.2, activation="linear", spectrum=law)
        return sl.integrate(model, sl.Overlaps(0, 0), alpha=[1, 3, 10], d=200).risk

    coarse, fine = (abs(risk(ratio) / risk(1) - 1).max() for ratio in (2, 2**0.5))
    assert fine < coarse / 3 < 0.05


@pytest.mark.parametrize(
    "text",
    [
        "0.5\n2\n0.5\n-1e-17\n",
        "\ufeffeigenvalue\r\n2\r\n\r\n5e-1\r\n.5 # again\r\n0",
        "[2, 0.5, 0.5, 0]",
        "2,0.5,0.5,0,\n",
        "# λ\n2\t0.5 0.5  0",
    ],
)
def test_a_list_of_eigenvalues_as_people_save_it(text, tmp_path):
    (tmp_path / "e.txt").write_bytes(text.encode())
    np.save(tmp_path / "e.npy", np.float32([[0], [0.5], [2], [0.5]]))
    expected = sl.Spectrum([2, 0.5, 0], [1, 2, 1])
    assert sl.Spectrum.of_eigenvalues(tmp_path / "e.txt") == expected
    assert model_with({"spectrum": str(tmp_path / "e.npy")}).spectrum == expected
    assert sl.Spectrum.of_eigenvalues(tmp_path / "e.txt", ratio=4) == sl.Spectrum([1, 0], [3, 1])


@pytest.mark.parametrize(
    "text", ["", "0,5\n0,25", "0,5; 0,25", "1 2\n3 4", "1\nnan", "1\n-1", "1\nx"]
)
def test_a_bad_list_is_refused(text, tmp_path):
    (tmp_path / "e.txt").write_text(text)
    with pytest.raises(ValueError, match=r"e\.txt|eigenvalue"):
        sl.Spectrum.of_eigenvalues(tmp_path / "e.txt")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("[1/5, 1.8]", TWO),
        ("{Values: [3, 0.7, 0, 0.4], shares: [1, 3, 2, 14]}", UNEVEN),
        ("{exponent: 3/2, ratio: 4}", sl.Spectrum.power_law(1.5, ratio=4)),
        ("my data.txt", sl.Spectrum([2, 1])),
        ("{eigenvalues: my data.txt, ratio: 2}", sl.Spectrum(1.5)),
    ],
)
def test_a_spectrum_survives_a_config_and_its_store(typed, expected, tmp_path):
    (tmp_path / "my data.txt").write_text("1\n2\n")
    (config := tmp_path / "c.yaml").write_text(
        "studies:\n  s: {kind: sweep, d: 40, p: 3, gamma: 1, horizon: 0.2, records: 3, seeds: 9,\n"
        f"      keep: 2, bands: yes, spectrum: {typed}}}"
    )
    study = schema.load([config]).studies["s"]
    assert (
        studies.parse(json.loads(json.dumps(study.stored_settings()))).stored_settings()
        == study.stored_settings()
    )
    tree = sl.select(sl.sweep(**study.stored_settings(), progress=False), spectrum=expected)
    (case,) = tree.children.values()
    np.testing.assert_array_equal(sl.rebuild(case).Q_band, case["sgd"].Q_band)
    for group in case["sgd"], case["ode"]:
        total = (group.M_band * group.band_eigenvalue).sum("band")
        np.testing.assert_allclose(total, group.M, atol=1e-13)
    assert sl.summary(tree).outside_theorem.item() == "spectrum is set"


BANDED, _ = against_plain.start_of(model_with({"spectrum": TWO}), *weights(3, 2, 12))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sl.Spectrum([1, -1]), "between 0 and"),
        (lambda: sl.Spectrum([0, 0]), "largest value"),
        (lambda: sl.Spectrum([1, 2], [1]), "as many shares"),
        (lambda: sl.Spectrum([1, 2], [1, 0]), "each share"),
        (lambda: sl.Spectrum.power_law(1, ratio=1).at(10**9), "raise ratio"),
        (lambda: model_with({"spectrum": "none.txt"}), "No such file"),
        (lambda: model_with({"spectrum": {"exponent": 1, "shares": 1}}), "a spectrum takes"),
        (lambda: sl.drift(model_with({"spectrum": {"exponent": 1}})), "give d"),
        (lambda: sl.simulate(model_with({}), d=7, t=1), "band 0 has no coordinate"),
        (lambda: sl.simulate(model_with({"spectrum": [1, 0]}), d=8, t=1), "has rank 5"),
        (lambda: sl.simulate(model_with({"spectrum": TWO}), BANDED, d=8, t=1), "rank 5 in band 0"),
        (lambda: sl.drift(model_with({}), BANDED), "2 bands, but the spectrum has 4"),
        (lambda: sl.drift(model_with({"spectrum": None}), BANDED), "has no spectrum"),
        (lambda: sl.drift(model_with({"spectrum": TWO, "spherical": 1}), BANDED), "adding up to 1"),
        (lambda: sl.Overlaps(BANDED.Q, BANDED.M), "need P"),
        (lambda: sl.integrate(model_with({"spectrum": None}), t=1, bands=True), "has none"),
    ],
)
def test_what_makes_no_sense_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
