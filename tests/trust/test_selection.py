import numpy as np
import pytest

import headwater as hw
from headwater.separate.conditions import Conditions
from headwater.trust._checks.conditional import given_conditions, given_past
from tests.support import matched


@pytest.mark.slow
def test_a_nonlinear_mixture_moves_up_and_the_choice_is_saved(tmp_path):
    truth, x, _ = hw.datasets.moebius(2, 3000, near_pole=True, random_state=0)
    model = hw.AutoICA(random_state=0).fit(x)
    assert (model.method_, model.best_estimator_.mixing_kind_) == ("ima", "conformal")
    assert model.audit_.verdicts == ["supported"] * 2
    assert matched(model.transform(x), truth).min() > 0.999
    hw.save(model, tmp_path / "m.hw")
    loaded = hw.load(tmp_path / "m.hw")
    np.testing.assert_array_equal(loaded.transform(x), model.transform(x))
    assert loaded.explanation_ == model.explanation_
    assert "Linear ICA: the audit supports 0 of 2" in loaded.explanation_


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (
            hw.datasets.linear(4, 5000, gaussians=2, random_state=0).observed,
            "nothing else was tried",
        ),
        (hw.datasets.curvilinear(2, 900, random_state=0).observed, "need 1,000"),
        (hw.datasets.linear(17, 2000, gaussians=2, random_state=0).observed, "at most 16"),
    ],
)
def test_no_flow_is_tried_where_none_could_help(x, reason):
    model = hw.AutoICA(random_state=0).fit(x)
    assert isinstance(model.best_estimator_, hw.ICA)
    assert reason in model.explanation_


@pytest.mark.slow
def test_dependence_is_judged_given_the_auxiliary_variable(rng):
    u = np.repeat(np.arange(10), 600)
    x = (rng.laplace(size=(6000, 2)) * np.exp(u / 4)[:, None]) @ [[1, 0.5], [0.2, 1]]
    model = hw.ICA(random_state=0).fit(x[order := rng.permutation(6000)])
    assert hw.audit(model, x[order]).verdicts == ["dependent"] * 2
    assert hw.audit(model, x[order], u[order]).verdicts == ["supported"] * 2
    assert (
        hw.audit(model, x[order], u[order] + rng.uniform(size=6000) / 9).verdicts
        == ["supported"] * 2
    )


def dependence_links(dependence):
    return dependence.links(hw.Criteria())


@pytest.mark.slow
def test_what_the_time_budget_skips_is_said():
    x = hw.datasets.moebius(2, 3000, near_pole=True, random_state=0).observed
    model = hw.AutoICA(time_budget=0, random_state=0).fit(x)
    assert model.method_ == "linear"
    assert "skipped: Conformal IMA, Post-nonlinear ICA and Free-form IMA" in model.explanation_


def test_dependence_that_cancels_between_labels_or_hides_in_the_past_is_seen(rng):
    a, b = rng.normal(size=(2, 8000))
    label = np.arange(8000) // 1000
    crossed = np.column_stack([a, b + 0.5 * (-1) ** label * a])
    given = Conditions(label, np.empty((8000, 0)))
    assert dependence_links(given_conditions(crossed, given, 0.05, rng)).any()
    assert not dependence_links(given_conditions(np.column_stack([a, b]), given, 0.05, rng)).any()
    slow = hw.datasets.autocorrelated(2, 8000, random_state=0).sources
    rows = np.arange(1, 8000)
    assert not dependence_links(given_past(slow, rows, 1, 0.05, rng)).any()
    assert dependence_links(given_past(slow @ [[1, 1], [-1, 1]], rows, 1, 0.05, rng)).any()
