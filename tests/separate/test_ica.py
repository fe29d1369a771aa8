import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import headwater as hw
from tests.support import matched


@pytest.mark.parametrize("seed", range(3))
def test_recovers_heavy_and_flat_sources_in_few_steps(seed):
    truth, observed, _ = hw.datasets.linear(random_state=seed)
    model = hw.ICA(random_state=seed).fit(observed)
    assert matched(model.transform(observed), truth).mean() > 0.999
    assert model.converged_
    assert model.n_iter_ < 60


@pytest.mark.parametrize("tol", [1e-6, 1e-11])
def test_the_likelihood_equations_hold(mixed, tol):
    from scipy.optimize import brentq

    sources = hw.ICA(tol=tol, random_state=0).fit_transform(mixed.observed)
    for k, s in enumerate(sources.T):
        sign = np.sign(np.mean(s**4) - 3)

        def score(c, s=s, sign=sign):
            return c * s + sign * np.tanh(c * s)

        scale = brentq(lambda c, s=s: np.mean(score(c) * c * s) - 1, 0.1, 10, xtol=1e-15)
        assert np.abs(np.delete(score(scale) @ sources, k)).max() / len(s) < 2 * tol


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 9))
def test_standard_form_does_not_depend_on_the_start(mixed, seed):
    model = hw.ICA(random_state=seed).fit(mixed.observed)
    sources = model.transform(mixed.observed)
    reference = hw.ICA(random_state=0).fit_transform(mixed.observed)
    np.testing.assert_allclose(sources, reference, atol=1e-3)
    np.testing.assert_allclose(sources.std(axis=0), 1)
    np.testing.assert_allclose(model.inverse_transform(sources), mixed.observed, atol=1e-10)
    np.testing.assert_allclose(model.components_ @ model.mixing_, np.eye(3), atol=1e-10)
    assert (np.diff(model.explained_variance_) <= 0).all()
    assert model.explained_variance_ratio_.sum() == pytest.approx(1, abs=0.05)
    assert (model.mixing_.max(axis=0) == np.abs(model.mixing_).max(axis=0)).all()


def test_the_same_seed_gives_the_same_bits_on_any_threads(monkeypatch):
    x = hw.datasets.linear(random_state=0).observed

    def fit(_):
        return hw.ICA(random_state=3).fit(x).components_

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(fit, range(3)))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert all(np.array_equal(found, fit(0)) for found in together)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f4"),
        lambda x: (x * 1000).astype(np.int16),
        lambda x: (x * 1000 + 30000).astype(np.uint16),
        lambda x: x + 1e10,
        lambda x: (x + 1e4).astype(np.float32),
        lambda x: x * [1e-13, 1, 1e9],
        np.asfortranarray,
        lambda x: x.tolist(),
        lambda x: pd.DataFrame(x, columns=list("abc")).astype({"a": "Float64", "b": "float32"}),
    ],
)
def test_any_numeric_input(mixed, convert):
    sources = hw.ICA(random_state=0).fit_transform(convert(mixed.observed))
    assert matched(sources, mixed.sources).min() > 0.995


def test_read_only_memory_map_in_a_pipeline(mixed, tmp_path):
    np.save(tmp_path / "x.npy", mixed.observed)
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert matched(hw.ICA(random_state=0).fit_transform(x), mixed.sources).min() > 0.995
    pipeline = make_pipeline(StandardScaler(), hw.ICA(2)).set_output(transform="pandas")
    assert list(pipeline.fit_transform(x).columns) == ["ica0", "ica1"]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda x: x[:, 0], "copies.*'a' and 'd'"),
        (lambda x: np.full(len(x), 0.1), "'d' never changes"),
        (lambda x: -x.sum(axis=1), "average reference"),
    ],
)
def test_rank_deficiency_is_explained(mixed, extra, cause):
    x = pd.DataFrame(np.column_stack([mixed.observed, extra(mixed.observed)]), columns=list("abcd"))
    with pytest.warns(hw.HeadwaterWarning, match=f"rank 3.*{cause}.*3 components"):
        model = hw.ICA(random_state=0).fit(x)
    assert matched(model.transform(x), mixed.sources).min() > 0.995
    np.testing.assert_allclose(model.inverse_transform(model.transform(x)), x, atol=1e-9)


def test_remove_keeps_what_the_model_does_not_explain(mixed):
    frame = pd.DataFrame(mixed.observed, columns=list("abc"))
    model = hw.ICA(2, random_state=0).fit(frame)
    pd.testing.assert_frame_equal(model.remove(frame, []), frame)
    after = model.transform(model.remove(frame, 0))
    np.testing.assert_allclose(after, model.transform(frame) * [0, 1], atol=1e-10)
    with pytest.raises(hw.InputError, match="no component 2.*0 to 1"):
        model.remove(frame, [2])


def test_bad_values_are_named_in_the_users_terms(mixed):
    frame = pd.DataFrame(mixed.observed.copy(), np.arange(3000) + 100, ["Fz", "Cz", "Pz"])
    frame.loc[117, "Cz"] = np.inf
    with pytest.raises(hw.InputError, match="infinite.*row 117, column 'Cz'"):
        hw.ICA().fit(frame)
    with pytest.raises(hw.InputError, match="NaN.*row 17, column 1"):
        hw.ICA().fit(np.ma.masked_invalid(frame.to_numpy()))
    with pytest.raises(hw.InputError, match="'Pz' holds"):
        hw.ICA().fit(frame.assign(Pz="x"))


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, np.transpose, "transposed"),
        ({}, lambda x: x[:3], "Too few rows"),
        ({}, np.zeros_like, "constant"),
        ({"n_components": 4}, np.array, "at most 3"),
        ({"n_components": 0.9}, np.array, "whole number"),
        ({"tol": -1}, np.array, "tol is -1"),
    ],
)
def test_refusals(mixed, options, change, message):
    with pytest.raises(hw.InputError, match=message):
        hw.ICA(**options).fit(change(mixed.observed))


def test_short_data_and_non_convergence_warn(mixed):
    with pytest.warns(hw.HeadwaterWarning, match="20 rows are too few"):
        hw.ICA(random_state=0).fit(mixed.observed[:20])
    with pytest.warns(ConvergenceWarning, match=r"reached 0\.\d+.*1e-06.*Raise max_iter") as caught:
        model = hw.ICA(max_iter=2, random_state=0).fit(mixed.observed)
    assert not model.converged_
    assert caught[0].filename == __file__


@pytest.mark.parametrize("seed", range(4))
def test_gaussian_sources_do_not_stop_convergence(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x = np.random.default_rng(seed).normal(size=(5000, 6))
        assert hw.ICA(random_state=seed).fit(x).converged_
