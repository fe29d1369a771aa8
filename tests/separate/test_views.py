import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

import headwater as hw
from tests.support import matched

QUICK = {"max_iter": 1200, "random_state": 0}


def linear(**options):
    return hw.MultiViewICA(mixing="linear", random_state=0, **options)


def seen_by(sources, noise, widths, rng):
    corrupted = [sources + own * rng.normal(size=sources.shape) for own in noise]
    pairs = zip(corrupted, widths, strict=True)
    return corrupted, [c @ rng.normal(size=(c.shape[1], width)) + 7 for c, width in pairs]


@pytest.fixture
def study(rng):
    sources = hw.datasets.linear(3, 4000, random_state=0).sources
    noise = np.array([[0.2, 0.2, 1.0], [0.5, 0.5, 0.5], [2.0, 0.4, 0.3], [0.4, 1.5, 0.6]])
    return sources, noise, *seen_by(sources, noise, (3, 5, 4, 3), rng)


def assert_aligned(found, corrupted, least):
    tables = [
        np.abs(
            np.corrcoef(rankdata(y, axis=0).T, rankdata(c, axis=0).T)[: y.shape[1], y.shape[1] :]
        )
        for y, c in zip(found, corrupted, strict=True)
    ]
    match = tables[0].argmax(axis=1)
    assert min(table[np.arange(len(match)), match].min() for table in tables) > least
    return match


@pytest.mark.slow
def test_linear_views_are_aligned_and_weighted_by_their_noise(study):
    sources, noise, corrupted, views = study
    model = linear().fit(views)
    match = assert_aligned(model.transform(views), corrupted, 0.99)
    np.testing.assert_allclose(model.noise_, noise[:, match], rtol=0.15)
    best = (1 + 1 / (noise**-2).sum(axis=0)) ** -0.5
    np.testing.assert_allclose(
        matched(model.shared_response(views), sources), best[match], atol=0.005
    )
    for back, view in zip(model.inverse_transform(model.transform(views)), views, strict=True):
        np.testing.assert_allclose(back, view, atol=1e-8)

    result = hw.audit(model, views)
    assert result.usable == [0, 1, 2]
    loading = (1 + noise[:, match] ** 2) ** -0.5
    expected = (loading.sum(axis=0) ** 2 - (loading**2).sum(axis=0)) / 12
    np.testing.assert_allclose([f.sharing for f in result.findings], expected, atol=0.03)
    assert "as far as can be checked" in " ".join(result.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "usable"),
    [([[0.2, 1], [1, 0.2], [0.5, 0.5]], [0, 1]), ([[0.5, 0.5]] * 3, [])],
)
def test_gaussian_sources_need_different_noise_levels(noise, usable, rng):
    corrupted, views = seen_by(rng.normal(size=(4000, 2)), np.array(noise), (2, 2, 2), rng)
    model = linear().fit(views)
    assert hw.audit(model, views).usable == usable
    if usable:
        assert_aligned(model.transform(views), corrupted, 0.99)


@pytest.mark.slow
def test_a_weak_shared_source_is_found_under_strong_private_ones(rng):
    shared = rng.laplace(size=(3000, 1))
    own = [
        np.hstack([shared + 0.3 * rng.normal(size=(3000, 1)), 9 * rng.laplace(size=(3000, 3))])
        for _ in "abc"
    ]
    views = [x @ rng.normal(size=(4, 4)) for x in own]
    assert matched(linear(n_components=1).fit(views).shared_response(views), shared)[0] > 0.98
    assert hw.audit(linear().fit(views), views).usable == [0]


@pytest.mark.slow
def test_the_conditions_show_noise_that_grows_with_the_source(rng):
    sources = rng.laplace(size=(4000, 2))
    views = [sources + 0.3 * np.abs(sources) * rng.normal(size=sources.shape) for _ in range(4)]
    assert hw.audit(linear().fit(views), views).conditions["residual_spread"] > 0.3


@pytest.mark.slow
def test_missing_rows_and_views(study, rng):
    _, _, corrupted, views = study
    gappy = [np.where(rng.uniform(size=(4000, 1)) < 0.3, np.nan, view) for view in views]
    model = linear().fit(gappy)
    assert_aligned(model.transform(views), corrupted, 0.99)
    gaps = np.array([np.isnan(view[:, 0]) for view in gappy])
    np.testing.assert_array_equal(np.isnan(model.transform(gappy)[1][:, 0]), gaps[1])
    np.testing.assert_array_equal(np.isnan(model.shared_response(gappy)[:, 0]), gaps.all(axis=0))
    alone = model.transform_view(views[1], 1)
    np.testing.assert_allclose(
        model.shared_response([None, views[1], None, None]), alone, atol=1e-9
    )
    assert hw.audit(model, gappy).usable == [0, 1, 2]


@pytest.mark.slow
def test_predicting_a_view_nears_the_best_linear_prediction(study):
    views = study[3]
    predicted = linear().fit(views).predict([views[0], None, views[2], views[3]], view=1)
    others = np.hstack([views[0], views[2], views[3], np.ones((4000, 1))])
    best = others @ np.linalg.lstsq(others, views[1])[0]
    assert ((predicted - views[1]) ** 2).mean() < 1.02 * ((best - views[1]) ** 2).mean()


@pytest.mark.slow
def test_a_new_subject_leaves_the_others_as_they_were(study, tmp_path):
    _, noise, corrupted, views = study
    model = linear().fit(views[:3])
    before = model.transform(views[:3])
    model.add_view(
        [view[:2000] for view in views[:3]], pd.DataFrame(views[3][:2000], columns=[*"abc"])
    )
    hw.save(model, tmp_path / "m.hw")
    loaded = hw.load(tmp_path / "m.hw")
    np.testing.assert_array_equal(loaded.transform(views)[:3], before)
    match = assert_aligned(loaded.transform(views), corrupted, 0.99)
    np.testing.assert_allclose(loaded.noise_[3], noise[3, match], rtol=0.2)
    with pytest.raises(hw.InputError, match="in that order"):
        loaded.transform_view(pd.DataFrame(views[3], columns=[*"cba"]), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"objective": "contrastive", "unmix": "second"}],
    ids=["likelihood", "contrastive"],
)
def test_two_nonlinear_views(options, tmp_path):
    _, corrupted, views = hw.datasets.two_views(2, 6000, both_noisy=True, random_state=0)
    gappy = [views[0].copy(), views[1].copy()]
    gappy[0][:300], gappy[1][200:500] = np.nan, np.nan
    model = hw.MultiViewICA(**options, **QUICK).fit(gappy)
    assert_aligned(model.transform(views), corrupted, 0.98)
    hw.save(model, tmp_path / "m.hw")
    np.testing.assert_array_equal(
        hw.load(tmp_path / "m.hw").transform(gappy), model.transform(gappy)
    )
    np.testing.assert_allclose(model.inverse_transform(model.transform(gappy)), gappy, atol=1e-7)
    assert model.score(views) > linear().fit(views).score(views) + 0.3


@pytest.mark.slow
def test_many_nonlinear_views_give_the_source_up_to_scale():
    sources, corrupted, views = hw.datasets.many_views(4, 2, 5000, random_state=0)
    model = hw.MultiViewICA(**QUICK).fit(views[:3]).add_view(views[:3], views[3])
    best = matched(np.mean(corrupted, axis=0), sources).mean()
    assert matched(model.shared_response(views), sources).mean() > best - 0.005
    np.testing.assert_allclose(model.noise_, 0.7 / np.sqrt(1 + 0.49 / 3), rtol=0.12)


@pytest.mark.slow
def test_linear_views_are_not_given_flows(rng):
    _, views = seen_by(rng.laplace(size=(3000, 2)), np.full((3, 2), 0.5), (2, 2, 2), rng)
    assert hw.MultiViewICA(**QUICK).fit(views).mixing_kind_ == "linear"


A, B = np.random.default_rng(0).laplace(size=(2, 500, 2))


@pytest.mark.parametrize(
    ("views", "options", "message"),
    [
        (A, {}, "list of two or more"),
        ([A], {}, "at least 2"),
        ([A, B[:400]], {}, "500 and 400 rows"),
        ([A, A], {}, "identical"),
        ([A, B, A @ [[1, 2], [3, 4]]], {}, "View 0 and view 2 are identical"),
        (
            [A, np.where(np.arange(1000).reshape(500, 2) == 7, np.nan, B)],
            {},
            "view 1.*row 3, column 1",
        ),
        ([A, 0 * B], {}, "view 1 is constant"),
        ([A, B], {"n_components": 3}, "rank 2"),
        ([A, B], {"unmix": "first"}, "contrastive"),
        ([np.where(A[:, :1] > 0, A, np.nan), np.where(A[:, :1] > 0, np.nan, B)], {}, "in 0 rows"),
    ],
)
def test_bad_views(views, options, message):
    with pytest.raises(hw.InputError, match=message):
        hw.MultiViewICA(**options).fit(views)


@pytest.mark.slow
def test_views_that_share_nothing():
    with pytest.warns(hw.HeadwaterWarning, match="share nothing"):
        model = linear().fit([A, B])
    assert not hw.audit(model, [A, B]).usable


@pytest.mark.slow
def test_the_one_unrelated_view_is_named(study):
    views = [*study[3][:3], np.roll(study[3][3], 5, axis=0)]
    with pytest.warns(hw.HeadwaterWarning, match="View 3, and the rest"):
        linear(n_components=3).fit(views)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
def test_unrelated_slow_views_are_not_supported(rng):
    for _ in range(4):
        views = list(rng.laplace(size=(2, 3000, 1)).cumsum(axis=1))
        assert hw.audit(linear().fit(views), views).verdicts == ["ambiguous"]


@pytest.mark.slow
def test_copies_and_groups_that_never_meet_are_refused(study):
    views = study[3]
    with pytest.raises(hw.InputError, match="View 1 and the new view are identical"):
        linear().fit(views).add_view(views, views[1])
    early = np.arange(4000)[:, None] < 2000
    with pytest.raises(hw.InputError, match="Views 0 and 1 are hardly ever"):
        linear().fit([np.where(early == (k < 2), view, np.nan) for k, view in enumerate(views)])
