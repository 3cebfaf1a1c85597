"""A key and the line that it stands for give the same teacher, and the same refusals of a start
and of a dimension."""

import pytest

import sgdlimit as sl
from sgdlimit.problem.language import equations
from sgdlimit.problem.model import check_dimension
from sgdlimit.problem.starts import soundness


def model_with(keywords):
    return sl.Model(**{"p": 1, "k": 1, "gamma": 0.5} | keywords)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, "erf"),
        ({"equations": "y0 = mean(sigma(z))"}, "erf"),
        ({"teacher_activation": "tanh"}, "tanh"),
        ({"target": "z1^2"}, "linear"),
        ({"equations": "y0 = z1^2"}, "linear"),
        ({"target": "z1^2", "equations": "decay = 0.1"}, "linear"),
        ({"target": "z1^2", "equations": "y = y0 + sigma(z1)"}, "erf"),
    ],
)
def test_the_teachers_activation_is_the_one_that_the_lines_apply(keywords, expected):
    assert equations.teacher_activation(model_with(keywords)) == expected


@pytest.mark.parametrize("keywords", [{"target": "exp(z1^2)"}, {"equations": "y0 = exp(z1^2)"}])
def test_a_label_that_overflows_only_at_the_start_is_refused(keywords):
    model = model_with(keywords)
    soundness.check_start(model, sl.Overlaps([[1]], [[0]], [[1]]))
    with pytest.raises(ValueError, match=r"y0 = exp\(z1\^2\) has no finite value at the start"):
        soundness.check_start(model, sl.Overlaps([[1]], [[0]], [[1e4]]))


@pytest.mark.parametrize(
    "keywords",
    [
        {"weight_decay": 20},
        {"equations": "decay = 20"},
        {"equations": "decay = 2*c", "parameters": {"c": 10}},
        {"weight_decay": 20, "equations": "loss = (y - f)^2/2 + sum(norm2)"},
        {"gamma": 0, "gamma_second": 1, "weight_decay": 20},
        {"gamma": 0, "gamma_second": 1, "equations": "da = -gamma_second*grad(loss, a) - 20*a"},
    ],
)
def test_a_decay_that_erases_the_weights_in_one_step_is_refused(keywords):
    model = model_with(keywords)
    check_dimension(model, 21)
    with pytest.raises(ValueError, match="must be below d = 20"):
        check_dimension(model, 20)


@pytest.mark.parametrize("keywords", [{"schedule": "-1"}, {"equations": "schedule = -1"}])
def test_a_negative_schedule_is_refused(keywords):
    with pytest.raises(ValueError, match="finite and not negative"):
        model_with(keywords)
