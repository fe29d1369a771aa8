"""Fewer sources than channels. The fits are few and small, since each shape is compiled."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal, rankdata

import headwater as hw
from headwater.core.stats.whitening import whiten
from headwater.separate._flows.reduction import is_flat
from headwater.separate._multiview.encoding import distinct_components, local_rank
from headwater.separate.contract import right_count
from headwater.separate.views import ViewStack
from headwater.trust import examine
from tests.support import matched

TRUTH, X, U = hw.datasets.sensors(2, 8, 10, 300, random_state=1)


def accuracy(found, truth):
    return matched(rankdata(found, axis=0), rankdata(truth, axis=0)).min()


@pytest.mark.slow
def test_sources_on_a_curved_surface(tmp_path, rng):
    model = hw.AuxiliaryICA(n_init=2, max_iter=2000, random_state=0).fit(X, U)
    sources = model.transform(X)
    assert model.n_components_ == 2
    assert accuracy(hw.ICA(2, random_state=0).fit_transform(X), TRUTH) < 0.95
    assert accuracy(sources, TRUTH) > 0.98
    assert (model.inverse_transform(sources) - X).std() < 0.08
    assert np.median(np.abs(model.transform(model.remove(X, 0)) - sources * [0, 1])) < 0.05

    hw.save(model, tmp_path / "m.hw")
    loaded = hw.load(tmp_path / "m.hw")
    np.testing.assert_array_equal(loaded.transform(X), sources)
    gaussian = multivariate_normal(X.mean(axis=0), np.cov(X.T)).logpdf(X).mean()
    assert loaded.score(X, U) == model.score(X, U) > gaussian + 3

    # The weaker noise leaves one source at 0.90, and the other at 0.81.
    for deviation, most_usable in ((0.7, 1), (1.0, 0)):
        noisy = X + deviation * rng.normal(size=X.shape)
        assert accuracy(model.transform(noisy), TRUTH) < 0.9
        assert examine(model, noisy, U).hopeful <= most_usable


@pytest.mark.parametrize(("fitted", "cause"), [(2, "reduction"), (4, "noise")])
def test_a_wrong_count_has_its_cause(fitted, cause):
    assert right_count(3, 3).check.passed
    assert not right_count(3, fitted).check.passed
    assert right_count(3, fitted).cause == cause


def test_only_a_curved_or_unevenly_noisy_surface_needs_networks(rng):
    flat, noise = TRUTH @ rng.normal(size=(2, 8)), rng.normal(size=X.shape)
    cases = (flat + 0.5 * noise, flat + noise * np.geomspace(0.1, 2, 8), X)
    assert [is_flat(x, whiten(x), 2) for x in cases] == [True, False, False]


def test_functions_of_shared_sources_are_not_counted_again(rng):
    a, b = rng.uniform(-1, 1, (2, 3000))
    values = np.array([[a, b, a + b, a * b + b, rng.normal(size=3000)] for _ in "ab"])
    values[1, 4] = rng.normal(size=3000)
    stack = ViewStack(values + 0.02 * rng.normal(size=values.shape), np.ones((2, 3000), bool))
    assert len(distinct_components(stack, rng)) == 2
    assert local_rank(stack.of_components(np.arange(4)), rng) == 2


@pytest.mark.slow
def test_views_with_sources_of_their_own(tmp_path, rng):
    truth, own = rng.normal(size=(2, 3000, 2))
    seen = [
        truth * rng.lognormal(0, 0.2, truth.shape) + 0.2 * rng.laplace(size=truth.shape)
        for _ in "abc"
    ]
    seen[2][:, 1] = own[:, 0]  # the third view lacks the second source
    latent = [np.column_stack([each, rng.normal(size=3000)]) for each in seen]
    views = [np.arcsinh(each @ np.linalg.qr(rng.normal(size=(3, 3)))[0]) for each in latent]
    views[0][:100] = np.nan
    model = hw.MultiViewICA(n_init=1, max_iter=1000, random_state=0).fit(views)
    assert (model.n_components_, model.n_private_) == (2, [1, 1, 2])
    assert model.shared_by_.sum(axis=1).tolist() == [2, 2, 1]
    found, lacking = model.transform(views), int(model.shared_by_[2].argmin())
    assert accuracy(found[1], seen[1]) > 0.98
    assert not found[2][:, lacking].any()
    np.testing.assert_array_equal(model.remove(views, lacking)[2], views[2])
    np.testing.assert_allclose(model.shared_response([None, views[1], None]), found[1], atol=1e-9)
    left = model.remove(views, [0, 1])[1]
    missed = np.linalg.lstsq(left - left.mean(axis=0), latent[1][:, 2])[1][0] / 3000
    assert missed < 0.1  # the private source stays in
    assert left.var(axis=0).sum() < 0.6 * views[1].var(axis=0).sum()

    hw.save(model, tmp_path / "m.hw")
    loaded = hw.load(tmp_path / "m.hw")
    np.testing.assert_array_equal(loaded.transform(views), found)
    assert loaded.assumptions() == model.assumptions()
    assert examine(loaded, views).hopeful == 2


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (hw.datasets.sprite_views(50, size=8, random_state=0).views, "at least 300"),
        ([np.zeros((400, 8, 8)), X[:400]], "Every image of view 0"),
        ([X[:400], np.zeros((400, 8, 8, 8))], "In view 1: Each sample has shape"),
    ],
)
def test_bad_images(views, message):
    with pytest.raises(hw.InputError, match=message):
        hw.MultiViewICA().fit(views)


@pytest.mark.slow
def test_a_rotation_keeps_the_distribution_of_dependent_sources(rng):
    cov = np.array([[1, 0.8], [0.8, 2]])
    sources = rng.multivariate_normal([0, 0], cov, 4000)
    wrong = hw.datasets.rotated_darmois(sources, 0.8, cov=cov)
    np.testing.assert_allclose(np.cov(wrong.sources.T), cov, atol=0.1)
    assert np.corrcoef(wrong.sources[:, 0], sources[:, 0])[0, 1] == pytest.approx(np.cos(0.8), 0.05)
    np.testing.assert_allclose(wrong.mixing(wrong.sources[0]), sources[0], atol=1e-3)
