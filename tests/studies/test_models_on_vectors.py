"""Studies of models that are written on d-vectors: their controls, claims, figures and methods."""

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.analysis.result import Result
from sgdlimit.figures import model_text
from sgdlimit.studies import step_structure
from sgdlimit.studies.general import fluctuations
from sgdlimit.studies.general.rate.exponent_of_d import fault_of, wrong_odes

import random_models
from helpers import run_case, run_study

SPIKED = "x = 1.5*normal()*W_star[0] + input()\n"
SANGER = SPIKED + "dW = gamma*(outer(h, x) - tril(outer(h, h)) @ W)\ngap = x - h @ W\n"
SANGER += "risk = gap @ gap - x @ x"
AVERAGED = "f = sigma(h[0]); dW = [-gamma*grad(loss, W)[0], 2*(W[0] - W[1])]"
GRADIENT = "dW = -gamma*grad(loss, W)"
POOLED = "x = input(3)"
# These two never move along an input. The first has noise all the same, and the second has none.
RANDOM_PULL = "dW = gamma*2*uniform()*(W_star[0] - W); risk = mean(norm2)"
STEADY_PULL = "dW = gamma*(W_star[0] - W); risk = mean(norm2)"
SIZES = {"p": 2, "k": 1}
SMALL = SIZES | {"kind": "sweep", "gamma": 0.25, "d": 50, "seeds": 3, "records": 3}


def model_of(lines, **keys):
    return sl.Model(**SIZES | {"gamma": 0.5, "equations": lines} | keys)


@pytest.mark.parametrize(
    ("lines", "scales"),
    [
        (SANGER, True),
        (POOLED, True),
        (RANDOM_PULL, True),
        ("loss = (y - f)^2/2 + sum(norm2)", True),
        (AVERAGED.replace("2*", "2*gamma*"), True),
        (AVERAGED, False),
        (GRADIENT + " - W", False),
        (GRADIENT + " - gamma^2*W", False),
        ("x = gamma*W_star[0] + input()", False),
        (GRADIENT + "/(1 + alpha)", False),
    ],
)
def test_whether_the_whole_step_is_proportional_to_gamma(lines, scales):
    assert step_structure.scales_with_gamma(model_of(lines)) == scales


@pytest.mark.parametrize(
    ("lines", "odes", "doubled"),
    [
        (GRADIENT, ["no_variance", "doubled"], "γ"),
        (POOLED, ["no_variance", "doubled"], "dw"),
        (SANGER, ["no_variance", "doubled"], "dW"),
        (AVERAGED, ["no_variance", "doubled"], "dW"),
        (RANDOM_PULL, ["frozen", "doubled"], "dW"),
    ],
)
def test_the_controls_fit_the_step(lines, odes, doubled):
    model = model_of(lines)
    assert (wrong_odes(model), fault_of("doubled", model)) == (odes, f"with {doubled} doubled")


def test_the_gradient_in_w_gets_the_sizes_of_the_default_step():
    default, written = (
        studies.parse({"kind": "rate"} | SIZES | keys) for keys in ({}, {"equations": GRADIENT})
    )
    assert (written.gamma_eff, written.dt) == (default.gamma_eff, default.dt)


def rate_claims(lines, **keys):
    sizes = {"gamma_eff": [1 / 64, 1 / 16], "dt": [2**-8, 2**-10, 2**-12], "records": 5}
    return random_models.claims(SIZES | sizes | {"equations": lines} | keys)


@pytest.mark.slow
def test_a_step_along_no_input_has_the_rate_and_refuted_controls():
    claims = rate_claims(RANDOM_PULL, seeds=2048)
    assert claims.verdict["exponent_d"] == claims.verdict["exponent_gamma_small"] == "confirmed"
    controls = claims.verdict[claims.control.astype(bool)].to_dict()
    assert controls == {"control_frozen": "refuted", "control_doubled": "refuted"}


@pytest.mark.slow
def test_a_step_with_no_noise_gets_a_bound_and_no_claim_on_gamma():
    claims = rate_claims(STEADY_PULL, seeds=4)
    rate = claims.loc["exponent_d"]
    assert (rate.verdict, rate.bound) == ("confirmed", "upper")
    assert rate.estimate == pytest.approx(-1, abs=0.01)
    assert not claims.index.str.contains("gamma").any()


@pytest.mark.slow
def test_a_fault_that_the_sphere_undoes_is_no_control():
    lines = "dW = gamma*(W + normal()*W_star[0]); risk = M[0, 0]"
    claims = rate_claims(lines, spherical=True, gamma_eff=1 / 4, seeds=64)
    assert "exponent_d" in claims.index
    assert not claims.control.any()


def test_a_model_with_no_noise_has_no_fluctuations_to_study():
    with pytest.raises(ValueError, match="it has no fluctuations"):
        _ = studies.parse({"kind": "fluctuations", "equations": STEADY_PULL} | SIZES).cases


def test_fluctuations_of_a_step_along_the_students_get_stable_rates_and_shorter_steps():
    default, sanger = (
        studies.parse({"kind": "fluctuations"} | SIZES | keys)
        for keys in ({}, {"equations": SANGER})
    )
    assert (default.gamma_eff, sanger.gamma_eff) == ((1 / 16, 1, 16), (1 / 64,))
    assert max(sanger.bias_dt) < min(default.bias_dt)
    assert min(case.d for case in sanger.cases) >= 3


@pytest.mark.slow
def test_an_entry_whose_noise_dies_away_does_not_refute_the_predicted_deviations():
    keys = {"kind": "fluctuations", "equations": SANGER, "records": 5, "seeds": 2048}
    case = studies.parse(SIZES | keys | {"replicate": 1}).cases[0]
    result = Result(case, run_case(case, range(case.seeds)))
    ratios = fluctuations._std_ratios(result)  # The first entry is Q[0, 0].
    assert np.isnan(ratios[1:, 0]).all()
    standard_error = 1 / np.sqrt(2 * case.seeds)
    np.testing.assert_allclose([ratios[0, 0], *ratios[:, 1:].flat], 1, atol=4 * standard_error)


def charts_of(**keys):
    study = studies.parse(SMALL | keys)
    results = run_study(study)
    return {chart.name: chart for chart in study.charts(results)}, results


def test_a_negative_risk_and_a_matrix_measure_are_drawn():
    charts, (result,) = charts_of(equations=SANGER + "\nC = outer(h, h)", measures=["C"])
    assert result.ode("risk").max() < 0
    assert charts["risk"].panels[0].log == ""
    (panel,) = charts["measures"].panels
    bands = {series.label: series.y for series in panel.series if series.style == "band"}
    assert [*bands] == ["C[0,0]", "C[0,1]", "C[1,0]", "C[1,1]"]
    Q, M = result.kept("Q").mean(axis=0), result.kept("M")
    expected = Q[:, 0, 1] + 1.5**2 * (M[..., 0, 0] * M[..., 1, 0]).mean(axis=0)
    np.testing.assert_allclose(bands["C[0,1]"], expected, atol=2e-3)


def test_a_figure_of_several_curves_has_a_panel_for_each_case():
    figure = {"of": ["total_length", "M"], "against": "alpha", "label": "size", "log": "y"}
    charts, results = charts_of(
        d=[50, 100], observables={"total_length": "trace(Q)"}, figure=figure
    )
    assert [panel.title for panel in charts["figure"].panels] == ["d = 50", "d = 100"]
    panel, result = charts["figure"].panels[1], results[1]
    assert (panel.x, panel.y, panel.log) == ("samples per dimension α", "size", "y")
    curves = {series.label: series for series in panel.series}
    np.testing.assert_allclose(curves["M[1,0]"].x, result.case.alpha)
    np.testing.assert_allclose(curves["M[1,0]"].y, result.kept("M")[..., 1, 0].mean(axis=0))
    ode_lengths = np.trace(result.ode("Q"), axis1=1, axis2=2)
    np.testing.assert_allclose(curves["total length, ODE"].y, ode_lengths)


def test_a_figure_of_one_curve_compares_the_cases_and_survives_the_store():
    study = sl.sweep(**SMALL | {"d": [50, 100], "figure": "risk", "progress": False})
    (ax,) = sl.plot(study, "figure")
    assert [text.get_text() for text in ax.get_legend().texts][:2] == ["d = 50", "d = 100"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"figure": "loss"}, "cannot draw 'loss', which is not among risk, Q, M"),
        ({"figure": "Q", "keep": 0}, "needs keep to be at least 1"),
        ({"figure": {"label": "size"}}, "needs `of`"),
        ({"figure": {"of": "Q", "against": "d"}}, "against"),
        ({"figure": "Q", "kind": "passage", "below": 0.1}, "needs stop: false"),
    ],
)
def test_a_figure_that_cannot_be_drawn_is_refused(keys, cause):
    with pytest.raises(ValueError, match=cause):
        _ = studies.parse(SMALL | keys).cases


@pytest.mark.parametrize(
    ("lines", "present", "absent"),
    [
        (
            SANGER,
            ["each input() is a fresh vector", "h is x @ W.T", "adds dW/d to W"],
            ["dw", "z is"],
        ),
        (POOLED, ["adds dw.T @ x/d to W", "z is x @ W_star.T"], ["dW", "which is a fresh vector"]),
        (GRADIENT, ["x is the sample's input", "adds dW/d to W"], ["input()"]),
        ("x = 2*h; W = 0.5; f = W*mean(sigma(x))", ["adds dw·x/√d"], ["W_star", "x @"]),
    ],
)
def test_the_methods_give_the_meaning_that_the_names_have(lines, present, absent):
    text = " ".join(model_text.sentences([model_of(lines)]))
    assert [words for words in present if words not in text] == []
    assert [words for words in absent if words in text] == []
