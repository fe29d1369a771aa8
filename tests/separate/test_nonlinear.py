"""The single-view nonlinear estimators, at two sources so that they share compiled code."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import rankdata
from sklearn.base import clone
from sklearn.decomposition import PCA

import headwater as hw
from headwater.datasets._networks import smooth_mixing
from headwater.nets.flows import losses
from headwater.separate.conditions import Coding
from headwater.separate.contract import unmet
from headwater.trust import examine
from tests.support import matched

pytestmark = pytest.mark.slow

QUICK = {"n_init": 2, "max_iter": 1200, "random_state": 0}
CASES = {
    "conformal": (
        hw.IMA(mixing="conformal", **QUICK),
        hw.datasets.moebius(2, 3000, near_pole=True, random_state=0),
    ),
    "flow": (
        hw.IMA(max_iter=1500, random_state=0),
        hw.datasets.curvilinear(2, 5000, random_state=0),
    ),
    "post-nonlinear": (
        hw.PostNonlinearICA(**QUICK),
        hw.datasets.post_nonlinear(2, 5000, random_state=3),
    ),
    "auxiliary": (
        hw.AuxiliaryICA(max_iter=3000, random_state=0),
        hw.datasets.segments(2, 12, 500, random_state=0),
    ),
    "temporal": (hw.TemporalICA(**QUICK), hw.datasets.autocorrelated(2, 6000, random_state=0)),
}
FITTED = {}


def accuracy(found, truth):
    return matched(rankdata(found, axis=0), rankdata(truth, axis=0)).min()


def fitted(name):
    estimator, problem = CASES[name]
    if name not in FITTED:
        FITTED[name] = clone(estimator).fit(problem.observed, problem.auxiliary)
    return FITTED[name], *problem


@pytest.mark.parametrize("name", CASES)
def test_it_finds_what_linear_ica_misses(name):
    model, truth, x, _ = fitted(name)
    sources = model.transform(x)
    linear = accuracy(hw.ICA(random_state=0).fit_transform(x), truth)
    assert linear < 0.98 < accuracy(sources, truth)
    assert model.mixing_kind_ == (name if name in ("conformal", "post-nonlinear") else "flow")
    assert model.gain_ > 3 * model.gain_stderr_
    np.testing.assert_allclose(
        [sources.mean(axis=0), sources.std(axis=0)], [[0, 0], [1, 1]], atol=1e-9
    )
    np.testing.assert_allclose(model.inverse_transform(sources), x, atol=1e-7)
    np.testing.assert_allclose(model.transform(model.remove(x, 0)), sources * [0, 1], atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_it_saves_and_loads(name, tmp_path):
    model, _, x, u = fitted(name)
    hw.save(model, tmp_path / "m.hw")
    loaded = hw.load(tmp_path / "m.hw")
    np.testing.assert_array_equal(loaded.transform(x), model.transform(x))
    assert loaded.score(x, u) == model.score(x, u)
    assert loaded.get_params() == model.get_params()


@pytest.mark.parametrize("name", CASES)
def test_a_refit_on_half_of_the_rows_finds_the_same_sources(name):
    model, _, x, u = fitted(name)
    rows = np.flatnonzero(np.arange(len(x)) // 100 % 2)
    again = model.refit(model.read(x).take(rows), None if u is None else u[rows], 1)
    assert again.mixing_kind_ == model.mixing_kind_
    assert accuracy(again.transform(x), model.transform(x)) > 0.97
    assert unmet(model.assumptions().premises) is None


@pytest.mark.parametrize("name", ["conformal", "flow", "post-nonlinear"])
def test_the_score_is_a_normalised_density(name):
    model, _, x, _ = fitted(name)
    low, high = x.min(axis=0) - x.std(axis=0), x.max(axis=0) + x.std(axis=0)
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 500).T)).reshape(2, -1).T
    log = model._entry.logdet - losses(
        model._objective(), model._params, {"x": model._entry.apply(grid).T}
    )
    assert np.exp(log).mean() * np.prod(high - low) == pytest.approx(1, abs=0.03)
    assert model.score(grid[:99]) == pytest.approx(log[:99].mean())


def test_the_contrast_is_that_of_the_users_coordinates():
    model, _, x, _ = fitted("flow")
    s, step = model.transform(x[:50]), 1e-6
    columns = [(model.inverse_transform(s + step * e) - x[:50]) / step for e in np.eye(2)]
    lengths = np.log(np.linalg.norm(columns, axis=2)).sum(axis=0)
    expected = lengths - np.linalg.slogdet(np.stack(columns, axis=2))[1]
    np.testing.assert_allclose(hw.measure.ima_contrast(model, s).pointwise, expected, atol=1e-4)
    assert model.contrast_ < 0.02


def test_a_seed_fixes_the_fit_whatever_the_scale_and_offset():
    model, truth, x, _ = fitted("conformal")
    np.testing.assert_array_equal(clone(model).fit_transform(x), model.transform(x))
    assert accuracy(clone(model).fit_transform(1e-6 * x + 5), truth) > 0.999


def test_more_channels_than_sources(rng):
    _, truth, x, _ = fitted("conformal")
    wide = x @ np.linalg.qr(rng.normal(size=(4, 2)))[0].T
    model = clone(CASES["conformal"][0]).set_params(n_components=2).fit(wide)
    assert accuracy(model.transform(wide), truth) > 0.999
    np.testing.assert_allclose(model.inverse_transform(model.transform(wide)), wide, atol=1e-9)


def test_many_curved_sensors_are_straightened_and_straight_ones_left_alone(rng, tmp_path):
    truth = rng.uniform(-1, 1, (2000, 2))
    straight = truth @ rng.normal(size=(2, 34)) + 0.02 * rng.normal(size=(2000, 34))
    x = np.exp(straight)
    model = hw.PostNonlinearICA(2, n_init=2, max_iter=500, random_state=0).fit(x)
    assert accuracy(hw.ICA(2, random_state=0).fit_transform(x), truth) < 0.99
    assert accuracy(model.transform(x), truth) > 0.995
    assert np.median(matched(model.straighten(x), straight)) > 0.99
    hw.save(model, tmp_path / "m.hw")
    assert hw.load(tmp_path / "m.hw").score(x) == model.score(x)
    # The best Gaussian of this rank has a likelihood that is known in closed form.
    linear = clone(model).fit(straight)
    assert (linear.mixing_kind_, linear.gain_) == ("linear", 0)
    assert linear.score(straight) > PCA(2).fit(straight).score(straight) - 0.5


def test_linear_mixing_can_be_asked_for_and_heavy_tails_get_a_learned_distribution(rng):
    _, _, x, u = fitted("auxiliary")
    assert hw.AuxiliaryICA(mixing="linear", **QUICK).fit(x, u).mixing_kind_ == "linear"
    assert fitted("auxiliary")[0]._law == "normal"
    truth = rng.standard_t(3, x.shape) * rng.uniform(0.3, 3, (12, 2))[u]
    model = hw.AuxiliaryICA(**QUICK).fit(truth @ [[1, 0.5], [-0.3, 1]], u)
    assert (model.mixing_kind_, model._law) == ("linear", "learned")


def test_linear_data_stay_linear(rng):
    truth = hw.datasets.linear(2, 4000, random_state=0).sources
    x = truth @ [[1, 0.8], [0.1, 1]]
    model = hw.IMA(**QUICK).fit(x)
    assert model.mixing_kind_ == "linear"
    assert accuracy(model.transform(x), truth) > 0.998


def test_ima_warns_of_units():
    x = CASES["conformal"][1].observed * [1, 1000]
    with pytest.warns(hw.HeadwaterWarning) as caught:
        hw.IMA(mixing="conformal", max_iter=1).fit(x)
    assert "different units" in str(caught[0].message)


def test_an_unpenalised_flow_is_not_identified_and_its_refits_disagree(rng):
    x = smooth_mixing(rng.normal(size=(4000, 2)), 3, rng)
    model = hw.IMA(strength=0, mixing="flow", **QUICK).fit(x)
    assert "Without the IMA penalty" in unmet(model.assumptions().premises).meaning
    refits = [model.refit(model.read(x), None, seed).transform(x) for seed in (1, 2)]
    assert min(accuracy(sources, model.transform(x)) for sources in refits) < 0.95


def test_two_sources_without_edges_are_not_identified_by_orthogonal_columns(rng):
    x = smooth_mixing(rng.laplace(size=(4000, 2)), 3, rng)
    with pytest.warns(hw.HeadwaterWarning, match="hard edges"):
        hw.IMA(mixing="flow", **QUICK).fit(x)


def test_sensor_curves_do_not_pass_for_other_mixing():
    x = CASES["conformal"][1].observed
    assert not examine(hw.PostNonlinearICA(**QUICK).fit(x), x).hopeful


def test_real_covariates_and_the_contrastive_objective(rng):
    u = rng.uniform(-1, 1, (8000, 2))
    truth = rng.normal(size=u.shape) * np.exp(1.3 * u) + u[:, ::-1]
    x = smooth_mixing(truth, 2, rng)
    model = hw.AuxiliaryICA(objective="contrastive", **QUICK).fit(x, u=u)
    assert accuracy(model.transform(x), truth) > 0.97
    assert not hasattr(model, "score")


def test_labels_of_any_type_and_new_ones():
    model, _, x, u = fitted("auxiliary")
    assert model.score(x, u.astype(float)) == model.score(x, pd.Series(u)) > model.score(x, u[::-1])
    named = clone(model).set_params(max_iter=1).fit(x, [f"run {k}" for k in u])
    with pytest.raises(hw.InputError, match="never saw the label 'nap'"):
        named.score(x[:2], ["run 1", "nap"])
    with pytest.raises(hw.InputError, match=r"audit\(model, X, u\)"):
        hw.audit(model, x)


def test_an_auxiliary_variable_that_changes_nothing_warns(rng):
    _, _, x, u = fitted("auxiliary")
    with pytest.warns(hw.HeadwaterWarning, match="varies too little"):
        hw.AuxiliaryICA(**QUICK).fit(x, rng.permutation(u))


def test_recordings_do_not_run_into_each_other(rng):
    model, _, x, _ = fitted("temporal")
    parts = [x[:100], x[3000:3100]]
    assert model.score(parts) == pytest.approx(np.mean([model.score(part) for part in parts]))
    np.testing.assert_array_equal(model.transform(parts), model.transform(np.vstack(parts)))
    with pytest.warns(hw.HeadwaterWarning, match="hardly depend on their past"):
        clone(model).set_params(max_iter=50).fit(rng.permutation(x))


def test_time_tells_gaussian_sources_apart_and_stays_linear(rng):
    truth = np.column_stack([lfilter([1], [1, -a], rng.normal(size=6000)) for a in (0.9, 0.3)])
    x = truth @ [[1, 0.5], [-0.3, 1]]
    model = hw.TemporalICA(**QUICK).fit(x)
    assert model.mixing_kind_ == "linear"
    assert accuracy(model.transform(x), truth) > 0.99


ROWS = np.random.default_rng(0).normal(size=(600, 2))


@pytest.mark.parametrize(
    ("estimator", "arguments", "message"),
    [
        (hw.IMA(mixing="moebius"), (ROWS,), "'linear', 'conformal' and 'flow'"),
        (hw.IMA(strength=-1), (ROWS,), "at least 0"),
        (hw.IMA(), (np.random.default_rng(0).normal(size=(100, 40)),), "at most 32 components"),
        (hw.AuxiliaryICA(), (ROWS,), "auxiliary variable u"),
        (hw.AuxiliaryICA(), (ROWS, np.ones(600)), "same in every row"),
        (hw.AuxiliaryICA(), (ROWS, np.arange(5)), "u has 5 rows"),
        (hw.AuxiliaryICA(), (ROWS, np.where(np.arange(600) == 9, np.nan, 1)), "at row 9"),
        (hw.AuxiliaryICA(), (ROWS, np.arange(600).astype(str)), "600 different labels"),
        (hw.TemporalICA(lags=99), (ROWS,), "limit is 16"),
        (hw.TemporalICA(), ([ROWS, ROWS[:, :1]],), "same channels"),
    ],
)
def test_bad_input(estimator, arguments, message):
    with pytest.raises(hw.InputError, match=message):
        estimator.fit(*arguments)


def test_clipping_warns():
    with pytest.warns(hw.HeadwaterWarning, match="lowest or its highest"):
        hw.PostNonlinearICA(max_iter=1).fit(ROWS.clip(max=1))


def test_many_combinations_of_whole_numbers_are_covariates(rng):
    table = pd.DataFrame({"a": rng.integers(50, size=3000), "b": rng.integers(50, size=3000)})
    assert Coding.of(table[["a"]]).labelled == [True]
    assert Coding.of(table.assign(c=["x", "y"] * 1500)).labelled == [False, False, True]
