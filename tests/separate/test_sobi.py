import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import eigh
from scipy.signal import lfilter
from scipy.stats import ortho_group
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.decomposition import FastICA

import headwater as hw
from headwater.separate._linear.sobi import joint_diagonaliser
from tests.support import matched


def gaussian(memories, rng, n=20_000):
    truth = np.column_stack([lfilter([1], [1, -a], rng.normal(size=n)) for a in memories])
    return truth, truth @ rng.normal(size=(len(memories),) * 2)


@given(st.integers(2, 7), st.integers(0, 999))
def test_matrices_that_commute_are_diagonalised(d, seed):
    rng = np.random.default_rng(seed)
    axes = ortho_group.rvs(d, random_state=rng)
    matrices = (axes * rng.normal(size=(4, 1, d))) @ axes.T
    rotation = joint_diagonaliser(matrices, 1e-10, 100)[0]
    np.testing.assert_allclose(np.abs(rotation @ axes).max(axis=1), 1, atol=1e-9)


def test_distinct_spectra_are_recovered_and_usable(rng):
    truth, x = gaussian([0.9, 0.6, 0.2, -0.4], rng)
    model = hw.SOBI().fit(x)
    assert matched(model.transform(x), truth).min() > 0.99
    assert len(hw.audit(model, x).usable) == 4


@pytest.mark.slow
@pytest.mark.parametrize("lags", [None, 1])
def test_equal_spectra_are_ambiguous(lags, rng):
    truth, x = gaussian([0.9, 0.5, 0.5], rng)
    model = hw.SOBI(lags=lags).fit(x)
    distinct = np.abs(np.corrcoef(model.transform(x).T, truth[:, 0])[-1, :3]).argmax()
    result = hw.audit(model, x)
    assert (list(result.usable), result.verdicts.count("ambiguous")) == ([distinct], 2)
    assert "spectrum" in result.findings[distinct - 1].meaning


@pytest.mark.slow
def test_no_lag_reaches_across_a_join(rng):
    x = gaussian([0.9, 0.2], rng, 3000)[1]
    runs = np.split(x, 1000)
    shuffled = [runs[k] for k in rng.permutation(1000)]
    first, second = (hw.SOBI(lags=2).fit(own).components_ for own in (runs, shuffled))
    np.testing.assert_allclose(first, second, atol=1e-9)
    with pytest.raises(hw.InputError, match="largest lag is 3.*has 3 rows"):
        hw.SOBI(lags=[1, 3]).fit(runs)


@pytest.mark.parametrize("lags", [0, [], [1, -2], 1.5, 10**9])
def test_bad_lags(lags, mixed):
    with pytest.raises(hw.InputError, match="lag"):
        hw.SOBI(lags=lags).fit(mixed.observed)


class OneLag(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        z = X - X.mean(axis=0)
        self.weights_ = eigh(z[1:].T @ z[:-1] + z[:-1].T @ z[1:], z.T @ z)[1]
        return self

    def transform(self, X):
        return X @ self.weights_


@pytest.mark.slow
def test_a_foreign_model_that_uses_time_is_judged_by_it(rng):
    x = gaussian([0.9, 0.6, 0.2, -0.4], rng)[1]
    assert len(hw.audit(OneLag().fit(x), x).usable) == 4
    assert len(hw.plot.sources(OneLag().fit(x), x[:500]).axes[0].lines) == 4
    x = gaussian([0.7, 0.7], rng)[1]
    assert hw.audit(OneLag().fit(x), x).verdicts == ["ambiguous"] * 2


@pytest.mark.slow
def test_auto_finds_it_without_training_a_network(rng):
    model = hw.AutoICA(random_state=0).fit(gaussian([0.9, 0.5, -0.3], rng)[1])
    assert (model.method_, len(model.audit_.usable)) == ("sobi", 3)
    assert "Temporal" not in model.explanation_


def test_long_lags_leave_the_refits_enough_rows(rng):
    x = gaussian([0.9, -0.6], rng, 1500)[1]
    assert len(hw.audit(hw.SOBI(lags=[1, 100]).fit(x), x).usable) == 2


@pytest.mark.slow
def test_auto_centres_each_run_for_it(rng, run):
    truth, x = gaussian([0.9, 0.5, -0.3], rng)
    np.save("a.npy", x[:10_000])
    np.save("b.npy", x[10_000:] + 3)
    run("separate", "a.npy", "b.npy", "--as", "runs", "--no-report", "--out", "out")
    assert matched(hw.load("out/model.hw").transform(x), truth).min() > 0.99


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FastICA did not converge")
def test_a_fit_that_wanders_or_starts_in_silence_is_not_taken_to_use_time(rng):
    truth = np.column_stack([rng.laplace(size=(8000, 2)), gaussian([0.9] * 3, rng, 8000)[0]])
    x = truth @ rng.normal(size=(5, 5))
    for data in (x, np.pad(x[:, :2], ((21_000, 0), (0, 0)))):
        result = hw.audit(FastICA(random_state=0).fit(data), data, n_splits=2)
        assert "followed by linear ICA" in " ".join(result.notes)
