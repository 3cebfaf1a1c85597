"""A key and the line that it stands for are treated alike, where a call fails or rewrites one."""

import pytest

import sgdlimit as sl

SMALL = {"p": 1, "k": 1, "gamma": 1}


@pytest.mark.parametrize("keys", [{"target": "sqrt(4 + z1)"}, {"equations": "y0 = sqrt(4 + z1)"}])
def test_a_label_that_has_no_value_for_a_rare_sample_is_refused(keys):
    with pytest.raises(ValueError, match=r"the line y0 = .* has no finite value in a run"):
        sl.simulate(sl.Model(**SMALL, **keys), d=10**4, alpha=30)


def test_optimize_replaces_a_schedule_line_as_it_does_the_key():
    def best(**keys):
        model = sl.Model(**SMALL, noise=0.5, activation="linear", **keys)
        return sl.optimize(model, alpha=2, over={"schedule": (0, 2)}, pieces=2)

    from_key = best(schedule="1/(1 + alpha)", equations="decay = 0.1")
    assert best(equations="schedule = 1/(1 + alpha); decay = 0.1") == from_key
