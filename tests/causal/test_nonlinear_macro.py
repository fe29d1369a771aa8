"""Nonlinear and discrete macro variables."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

import headwater as hw
from headwater.causal import learn_macro, read_model
from tests.causal.macro_problems import bars, experiments

pytestmark = pytest.mark.slow
# Groups of these sizes recur, so that one compiled training step serves several tests.
LAST = {"target": "y", "held_out": ["shift -0.3"]}


def test_the_coarsest_variable_is_learned_and_a_line_is_inadequate():
    data = experiments(lambda t, e: np.cos(t.a - t.b) * (3 + t.c) + 0.2 * e, 0)
    groups, rows = {"angle": ["a", "b"], "light": ["c"]}, data["shift -0.3"]
    fit = learn_macro(data, groups, form="nonlinear", **LAST)
    assert spearmanr(fit.transform(rows)[:, 0], np.cos(rows.a - rows.b))[0] > 0.98
    assert (fit.adequate, fit.linear_adequate) == (True, False)
    assert "The linear form is inadequate" in " ".join(str(fit).split())
    angle, light, _ = fit.transform(rows)[0]
    drawn = fit.to_sem().do(angle=angle, light=light).sample(2000, random_state=0)
    assert drawn.y.mean() == pytest.approx(fit.predict(rows)[0], abs=0.03)
    with pytest.warns(hw.HeadwaterWarning) as given:
        assert not learn_macro(data, groups, **LAST).adequate
    assert any("linear form is inadequate" in str(w.message) for w in given)


def test_an_intervention_that_acts_on_the_target_is_missed():
    data = experiments(lambda t, e: t.a + 0.3 * e, 0, count=200)
    data["shift -0.3"]["y"] += 1
    with pytest.warns(hw.HeadwaterWarning, match="missed by"):
        fit = learn_macro(data, {"u": ["a", "b"], "v": ["c"]}, form="nonlinear", **LAST)
    assert (fit.adequate, fit.linear_adequate) == (False, True)


def test_one_variable_a_group_can_be_too_few():
    data = experiments(lambda t, e: t.a * t.c + t.b * t.c**2 + 0.1 * e, 0)
    with pytest.warns(hw.HeadwaterWarning, match="too coarse"):
        learn_macro(data, {"u": ["a", "b"], "v": ["c"]}, form="nonlinear", **LAST)


def test_states_are_learned_from_pixels():
    rng = np.random.default_rng(0)
    data = {str(p): bars(1000, rng, (p, 1 - p), side=6)[0] for p in (0.5, 0.3, 0.8)}
    fit = learn_macro(data, {"bar": "image"}, target="y", form="discrete", held_out=["0.8"])
    fresh, truth = bars(500, rng, side=6)
    assert fit.states == {"bar": 2}
    assert (fit.transform(fresh)[:, 0] == truth).mean() > 0.9
    assert fit.to_sem().do(bar=1).distribution("y").marginal("y")[1] == pytest.approx(0.8, abs=0.06)
    assert hw.plot.macro_variables(fit, fresh).axes[0].images


def test_states_that_differ_only_in_spread_by_the_command(run):
    table = experiments(lambda t, e: np.where(t.a > t.b, 3, 0.3) * e, 0, 1500, [0])["shift 0"]
    table.to_csv("t.csv", index=False)
    flags = "--form discrete --target y --columns a,b --out m.toml --report r.html --json"
    found = json.loads(run("coarsen", "t.csv", *flags.split()).stdout)
    assert found["states"] == {"cause": 2}
    assert any("only a regression" in note for note in found["warnings"])
    assert "data:image/png" in Path("r.html").read_text(encoding="utf-8")
    assert set(read_model("m.toml").variables) == {"cause", "y"}
