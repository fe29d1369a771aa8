import json

import joblib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from sklearn.decomposition import PCA, FastICA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import headwater as hw
from headwater.core.stats.filtering import beats
from headwater.trust._refits import half_of_blocks, half_of_groups
from tests.support import data_file, matched


def audited(x, **options):
    model = hw.ICA(random_state=0).fit(x)
    return model.transform(x), hw.audit(model, x, n_splits=4, **options)


def mix(sources, rng):
    return sources @ rng.normal(size=(sources.shape[1],) * 2)


@given(st.integers(64, 5000), st.sampled_from([2, 8, 32]), st.integers(0, 9), st.integers(0, 999))
def test_halves_are_disjoint_blocks(rows, blocks, split, seed):
    a, b = (half_of_blocks(rows, blocks, rows, split, half, seed) for half in (0, 1))
    assert len(a) == len(b)
    assert rows - blocks < len({*a, *b}) == 2 * len(a)
    assert (np.diff(a) > 1).sum() <= blocks // 2 + 1


@given(st.lists(st.integers(0, 6), min_size=2), st.integers(0, 999))
def test_a_group_stays_in_one_half(labels, seed):
    groups = np.unique(labels, return_inverse=True)[1]
    a, b = (half_of_groups(groups, len(groups), half, seed) for half in (0, 1))
    assert sorted([*a, *b]) == list(range(len(groups)))
    assert not set(groups[a]) & set(groups[b])
    assert abs(len(set(groups[a])) - len(set(groups[b]))) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("gaussians", range(4))
def test_gaussian_sources_are_ambiguous_as_a_stable_group(gaussians):
    truth, x, _ = hw.datasets.linear(d=6, n=10_000, gaussians=gaussians, random_state=gaussians)
    sources, result = audited(x)
    in_span = np.abs(sources.T @ truth[:, : 6 - gaussians] / len(x)).max(axis=1) < 0.5
    doubted = tuple(np.flatnonzero(in_span)) if gaussians > 1 else ()
    assert result.usable == [k for k in range(6) if k not in doubted]
    assert [(g.members, g.stable) for g in result.groups] == [(doubted, True)] * bool(doubted)
    assert all("Gaussian" in result.findings[k].meaning for k in doubted)
    assert set(result.ranking[6 - len(doubted) :]) == set(doubted)


@pytest.mark.slow
@pytest.mark.parametrize("d", [2, 5, 10])
def test_nonlinear_mixing_is_never_usable(d):
    _, result = audited(hw.datasets.moebius(d, near_pole=True, random_state=d).observed)
    assert not result.usable
    assert result.verdicts.count("dependent") >= d / 2
    assert not any(group.stable for group in result.groups)


@pytest.mark.slow
def test_a_two_dimensional_source_is_a_stable_dependent_group(rng):
    angle = rng.uniform(0, 2 * np.pi, 8000)
    ring = np.column_stack([np.cos(angle), np.sin(angle)]) + 0.1 * rng.normal(size=(8000, 2))
    _, result = audited(mix(np.column_stack([ring, rng.laplace(size=(8000, 2))]), rng))
    (group,) = result.groups
    assert len(result.usable) == 2
    assert group.stable
    assert [result.verdicts[k] for k in group.members] == ["dependent"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_slow_gaussian_processes_are_not_usable(seed):
    rng = np.random.default_rng(seed)
    slow = signal.lfilter([1], [1, -0.98], rng.normal(size=(20_000, 2)), axis=0)
    assert not audited(mix(slow, rng))[1].usable


@pytest.mark.slow
def test_sources_that_fall_silent_are_usable(rng):
    sources = rng.laplace(size=(20_000, 3)) * np.repeat(rng.random((20, 3)) < 0.5, 1000, axis=0)
    padded = np.pad(sources, ((5000, 5000), (0, 0)))
    assert audited(mix(padded, rng))[1].usable == [0, 1, 2]


@pytest.mark.slow
def test_stability_does_not_overstate_accuracy(rng):
    scores, accuracy = [], []
    for _ in range(3):  # one draw's twelve components say little about a correlation
        truth = rng.standard_t(np.linspace(5, 20, 12), size=(3000, 12))
        sources, result = audited(truth)
        scores, accuracy = [*scores, *result.stability], [*accuracy, *matched(sources, truth)]
    assert np.corrcoef(scores, accuracy)[0, 1] > 0.5
    assert np.mean(scores) < np.mean(accuracy)
    assert any("too little data" in finding.meaning for finding in result.findings)


@pytest.mark.slow
def test_it_judges_the_model_it_is_given(mixed):
    model = hw.ICA(random_state=0).fit(mixed.observed)
    turn = np.array([[0.8, 0.6, 0], [-0.6, 0.8, 0], [0, 0, 1]])
    model.components_ = turn @ model.components_
    assert hw.audit(model, mixed.observed).usable == [2]


@pytest.mark.slow
def test_any_estimator_goes_through(mixed, rng):
    pipeline = make_pipeline(StandardScaler(), FastICA(random_state=0)).fit(mixed.observed)
    assert hw.audit(pipeline, mixed.observed, n_splits=4).usable == [0, 1, 2]
    x = rng.uniform(size=(5000, 2)) @ [[2, 1], [1, 2]]
    assert hw.audit(PCA().fit(x), x).verdicts == ["dependent"] * 2


def test_the_result_is_repeatable_data(mixed):
    first, second = (audited(mixed.observed)[1] for _ in range(2))
    assert json.dumps(first.to_dict(), allow_nan=False) == json.dumps(second.to_dict())
    assert str(first).startswith("Of 3 components, ")
    for finding in first.findings:
        assert f"{finding.purity:.2f} (at least " in finding.purity_text
        assert finding.purity_text in str(first)
        assert finding.purity_text in finding.card().points[0]


@pytest.mark.slow
def test_a_notebook_gets_both_figures(mixed):
    assert audited(mixed.observed)[1]._repr_html_().count("<img") == 2


@pytest.mark.slow
def test_it_runs_under_the_multiprocessing_backend(mixed):
    with joblib.parallel_config("multiprocessing", n_jobs=2):
        spread = audited(mixed.observed)[1]
    np.testing.assert_allclose(spread.stability, audited(mixed.observed)[1].stability)


def test_fewer_components_than_dimensions_is_noted(mixed):
    result = hw.audit(hw.ICA(1).fit(mixed.observed), mixed.observed)
    assert "keeps 1 of 3" in result.notes[0]


def test_refusals(mixed):
    with pytest.raises(hw.InputError, match="fitted"):
        hw.audit(hw.ICA(), mixed.observed)
    with pytest.raises(hw.InputError, match="there are 40.*at least 64"):
        hw.audit(hw.ICA().fit(mixed.observed), mixed.observed[:40])
    model, rows = hw.ICA().fit(mixed.observed), len(mixed.observed)
    bad = {"each of the 3,000": [0, 1], "one group": ["a"] * rows, "row 1 is": [0, None] * 1500}
    for message, groups in bad.items():
        with pytest.raises(hw.InputError, match=message):
            hw.audit(model, mixed.observed, groups=groups)


@pytest.mark.parametrize("louder", [True, False])
def test_what_only_one_group_has_does_not_recur(rng, louder):
    subject = rng.integers(6, size=12_000)
    sources = rng.normal(size=(12_000, 6))
    sources[:, 0] = rng.laplace(size=12_000)
    sparse = sources[:, 1] * (rng.random(12_000) < 0.1) * 10**0.5  # of the same variance
    sources[:, 1] = np.where(subject == 0, 5 * sources[:, 1] if louder else sparse, sources[:, 1])
    x = mix(sources, rng)
    estimates, by_blocks = audited(x)
    peculiar = np.abs(estimates.T @ sources[:, 1]).argmax()
    assert by_blocks.findings[peculiar].usable
    by_groups = audited(x, groups=subject.astype(str))[1]
    assert by_groups.findings[peculiar].cause == "unstable"
    assert by_groups.usable == [np.abs(estimates.T @ sources[:, 0]).argmax()]


def test_an_axis_that_is_loud_in_one_group_does_not_recur(rng):
    document, sources = rng.integers(6, size=12_000), rng.normal(size=(12_000, 6))
    sources[:, 0] = rng.laplace(size=12_000)
    sources[document == 0, 1] *= 20
    result = hw.find_axes(x := mix(sources, rng), groups=document)
    common, peculiar = np.abs(result.model.transform(x).T @ sources[:, :2]).argmax(axis=0)
    assert result.audit.usable == [common]
    assert result.axes[peculiar].recurrence < 0.9 < result.axes[common].recurrence


def test_conditions_in_blocks_are_no_change_of_the_mixing(rng):
    u = np.repeat(np.arange(5), 1500)
    x = mix(rng.normal(size=(len(u), 4)) * (1 + 2 * (u[:, None] == np.arange(1, 5))), rng)
    assert audited(x, u=u)[1].usable == audited(x)[1].usable == [0, 1, 2, 3]


@pytest.mark.slow
def test_the_blink_in_a_real_recording_is_usable():
    from benchmarks.common import eeg

    data_file("eeglab")
    model = hw.ICA(random_state=0).fit(x := eeg())
    assert hw.audit(model, x).findings[np.abs(model.mixing_[0]).argmax()].usable


@pytest.mark.slow
def test_the_foetal_heart_is_a_stable_group_apart_from_the_mothers():
    x = np.loadtxt(data_file("foetal_ecg/foetal_ecg.dat"))[:, 1:]
    model = hw.ICA(random_state=0).fit(x)
    counts = [0 if (peaks := beats(s)) is None else len(peaks) for s in model.transform(x).T]
    result = hw.audit(model, x)
    (group,) = [g for g in result.groups if counts.index(22) in g.members]
    assert "stable as a whole" in result.summary
    assert "echo" not in str(result)
    assert group.stable
    assert 14 in counts
    assert 14 not in [counts[k] for k in group.members]


@pytest.mark.slow
def test_blends_from_swapped_leads_are_not_supported(rng):
    verdicts = []
    for _ in range(3):
        truth = rng.laplace(size=(10_000, 4))
        x = mix(truth, rng)
        x[5000:] = x[5000:, [1, 0, 2, 3]]
        sources, result = audited(x)
        # A component may be one pure source in one half and silent in the other: that is no blend.
        pairs = zip(np.split(sources, 2), np.split(truth, 2), strict=True)
        purity = sum(np.abs(s.T @ t / 5000 / t.std(0)).max(axis=1) ** 2 for s, t in pairs) / 2
        verdicts += list(np.array(result.verdicts)[purity < 0.9**2])
    assert len(verdicts) >= 5
    assert "supported" not in verdicts


def test_principal_components_are_not_usable(rng):
    x = mix(rng.laplace(size=(5000, 8)), rng)
    assert not hw.audit(PCA().fit(x), x, n_splits=4).usable


def test_a_glitch_is_named_and_not_supported(mixed):
    x = mixed.observed.copy()
    x[100, 1] = -9999
    with pytest.warns(hw.HeadwaterWarning, match="-9999 in column 1 at row 100"):
        _, result = audited(x)
    assert result.verdicts[0] != "supported"
