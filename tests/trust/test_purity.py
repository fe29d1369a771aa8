import copy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import fftconvolve, lfilter

import headwater as hw
from benchmarks.separate import calibration
from headwater.core.arrays import cross_correlation, standardise
from headwater.trust import _purity
from headwater.trust._dependence import Excess
from headwater.trust._patches import energy, patches
from headwater.trust._purity import gaussian_part, shared_bound


def talkers(count, rng, n=60_000):
    """Resonances that come and go, with pauses."""
    columns = []
    for _ in range(count):
        angles, on = rng.uniform(0.05, 1.2, n // 2000), rng.random(n // 2000) < 0.6
        parts = [lfilter([1], [1, -1.96 * np.cos(a), 0.96], rng.normal(size=2000)) for a in angles]
        columns.append((standardise(np.array(parts).T) * np.hanning(2000)[:, None] * on).T.ravel())
    return standardise(np.column_stack(columns))


def audited(truth, x):
    model = hw.ICA(random_state=0).fit(x)
    return np.abs(cross_correlation(model.transform(x), truth)).max(axis=1), hw.audit(
        model, x, n_splits=2
    )


@settings(max_examples=15)
@given(
    st.floats(0.01, 0.9), st.sampled_from(["uniform", "laplace", "exponential"]), st.integers(0, 99)
)
def test_the_gaussian_part_is_an_upper_limit(share, law, seed):
    rng = np.random.default_rng(seed)
    source = standardise(getattr(rng, law)(size=(20_000, 1)))
    noisy = np.sqrt(1 - share) * source + np.sqrt(share) * rng.normal(size=source.shape)
    assert gaussian_part(source, 0.05)[0] < 0.25
    assert gaussian_part(standardise(noisy), 0.05)[0] > share


def test_a_drift_has_too_few_values_to_show_sharp_edges(rng):
    walks = standardise(rng.normal(size=(20_000, 8)).cumsum(axis=0))
    assert np.median(gaussian_part(walks, 0.05)) > 0.5


@settings(max_examples=15)
@given(st.integers(2, 8), st.integers(0, 99))
def test_the_shared_bound_holds_for_nearly_every_direction_of_the_noise(d, seed):
    rng = np.random.default_rng(seed)
    unmixing, bounds = rng.normal(size=(d, d)), rng.uniform(0.01, 0.5, d)
    shared = shared_bound(bounds, np.stack([unmixing] * 2), rng)
    reach = (rng.normal(size=(4000, d)) @ unmixing) ** 2
    loudest = reach / (reach / bounds).max(axis=1, keepdims=True)  # that the bounds allow
    assert (shared <= bounds + 1e-12).all()
    assert (loudest <= shared + 1e-12).mean(axis=0).min() > 0.97


@pytest.mark.slow
def test_sharp_sources_vouch_for_smooth_ones():
    truth, x, _ = hw.datasets.linear(6, 5000, random_state=3)
    assert audited(truth, x)[1].verdicts == ["supported"] * 6
    assert gaussian_part(truth, 0.05).max() > 1 - 0.9**2


@pytest.fixture(scope="module")
def flawed():
    """Measurements of flawed problems, on seeds that the calibration did not see."""
    names = ["independent draws, noise", "independent draws, extra sources", "drift", "outliers"]
    names += ["other laws, extra source", "correlated noise", "new laws, two extra sources"]
    return pd.concat(
        calibration.measure(name, seed, 2) for name in names for seed in range(500, 507)
    )


@pytest.mark.slow
def test_the_limit_holds_and_wrong_components_are_not_supported(flawed):
    wrong, limited = flawed[flawed.truth < 0.9], flawed[flawed.lower > 0]
    assert len(wrong) > 60
    assert (wrong.verdict == "supported").sum() <= 1
    assert len(limited) > 60
    assert (limited.lower <= limited.truth).mean() >= 0.95
    assert ((flawed.lower >= 0.9) == (flawed.verdict == "supported")).all()


@pytest.mark.slow
def test_the_fit_recovers_a_planted_calibration(rng):
    seen, hidden = rng.uniform(0, 0.04, (2, 400))
    truth = np.sqrt(1 - 2 * seen - 3 * hidden * (rng.random(400) < 0.3))
    signs = {"evidence: a": seen, "sign: a": seen, "sign: b": hidden, "sign: idle": rng.random(400)}
    table = pd.DataFrame({"family": "one", "failed": "", "truth": truth, **signs})
    weights = calibration.calibrated("planted", table)
    assert weights == {"estimate": {"a": 2}, "limit": {"a": 2, "b": 3, "idle": 0}}


def _noisy(rng):
    truth = rng.uniform(-1, 1, (10_000, 2))
    return truth, truth + 0.35 * rng.normal(size=truth.shape)


def _sparse_blend(rng):
    truth = rng.normal(size=(20_000, 3)) * (rng.random((20_000, 3)) < 0.1)
    return truth, truth @ [[1, 0], [0, 1], [0.7, 0.1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sign", "case"), [("room for noise", _noisy), ("loud together", _sparse_blend)]
)
def test_without_its_sign_a_wrong_component_would_be_supported(sign, case, rng, monkeypatch):
    truth, x = case(rng)
    accuracy, result = audited(truth, x)
    assert (accuracy.min() < 0.9, result.verdicts[accuracy.argmin()]) == (True, "plausible")
    weights = copy.deepcopy(_purity.calibration())
    weights["mixing"]["limit"][sign] = 0
    monkeypatch.setattr(_purity, "calibration", lambda: weights)
    assert audited(truth, x)[1].verdicts[accuracy.argmin()] == "supported"


@pytest.mark.slow
def test_the_limit_is_the_calibrated_sum_of_the_signs(flawed):
    weights, limited = _purity.calibration()["mixing"]["limit"], flawed[flawed.lower > 0]
    parts = limited[[f"sign: {name}" for name in weights]].fillna(0) * list(weights.values())
    expected = np.minimum(np.sqrt(1 - parts.sum(axis=1)), limited.purity)
    np.testing.assert_allclose(limited.lower, expected)
    for name in ("room for noise", "loud together", "predicted", "changed", "instability"):
        assert parts[f"sign: {name}"].max() > 0.002


def test_patches_hold_the_variance(rng):
    x = rng.normal(size=(50_000, 2)) * [1, 3]
    np.testing.assert_allclose(energy(patches(x)).sum(axis=(0, 1)), [1, 9], rtol=0.03)


@pytest.mark.parametrize("freedom", [1, 5, 50])
def test_chance_passes_its_own_limit_about_as_often_as_alpha(freedom, rng):
    draws = rng.chisquare(freedom, (17, 20_000))
    assert (Excess.of(draws, 0.01).certain > 0).mean() < 0.015
    draws[0] += 5 * freedom + 20
    assert (Excess.of(draws, 0.01).certain > 0).mean() > 0.95


def test_clean_talkers_are_pure(rng):
    truth = talkers(3, rng)
    _, result = audited(truth, truth @ rng.normal(size=(3, 3)))
    assert (result.verdicts, result.n_sources) == (["supported"] * 3, None)


@pytest.mark.slow
def test_an_extra_talker_is_found_and_counted(rng):
    truth = talkers(4, rng)
    accuracy, result = audited(truth, truth @ [[1, 0, 0.1], [0, 1, 0], [0.1, 0, 1], [0, 0.2, 0.9]])
    blend = result.findings[accuracy.argmin()]
    assert accuracy.min() < 0.9
    assert (blend.usable, blend.cause, result.n_sources) == (False, "blend", 4)
    assert "more sources than channels" in blend.meaning
    assert result.findings[accuracy.argmax()].usable
    assert (result.purity_lower <= accuracy).all()


@pytest.mark.slow
@pytest.mark.parametrize("colour", [0, 0.8])
def test_amplified_sensor_noise_is_named_and_measured(colour, rng):
    truth = talkers(3, rng)
    noise = standardise(lfilter([1], [1, -colour], rng.normal(size=truth.shape), axis=0))
    x = truth @ [[1, 0, 0], [0, 1, 0.1], [0, 0.1, 0.13]] + 0.1 * noise
    accuracy, result = audited(truth, x)
    assert [f.cause for f in result.findings] == [None, None, "noise"]
    np.testing.assert_allclose(result.purity, accuracy, atol=0.06)
    assert (result.purity_lower <= accuracy).all()
    for f in result.findings:
        assert f.purity**2 + f.other_sources + f.noise + f.estimation_error == pytest.approx(1)


def test_noise_that_cannot_be_seen_leaves_a_source_plausible(rng):
    truth = rng.uniform(-1, 1, (20_000, 2))
    accuracy, result = audited(truth, truth + [0, 0.4] * rng.normal(size=truth.shape))
    noisy = result.findings[accuracy.argmin()]
    assert sorted(result.verdicts) == ["plausible", "supported"]
    assert noisy.purity_lower < accuracy.min() < 0.9
    assert f"as low as {noisy.purity_lower:.2f}" in noisy.meaning


@pytest.mark.parametrize("faint", [True, False])
def test_a_component_that_is_only_noise_is_no_source(faint, rng):
    truth = rng.laplace(size=(10_000, 2))
    mixing = [[1, 0.2, 0.3], [0.3, 1, 0.6]] if faint else [[1, 0.2, 0], [0.3, 1, 0]]
    x = truth @ mixing + [0.2, 0.2, 0.2 if faint else 5] * rng.normal(size=(10_000, 3))
    accuracy, result = audited(truth, x)
    noise = result.findings[accuracy.argmin()]
    assert (noise.verdict, noise.cause, result.n_sources) == ("ambiguous", "noise", 2)
    assert noise.purity < 0.3


@pytest.mark.slow
def test_spare_channels_are_counted(rng):
    truth = rng.laplace(size=(10_000, 2))
    x = truth @ rng.normal(size=(2, 5)) + 0.05 * rng.normal(size=(10_000, 5))
    result = audited(truth, x)[1]
    assert result.n_sources == 2
    assert "seem to hold 2 sources" in result.summary


@pytest.mark.slow
def test_echoes_are_named_and_auto_trains_nothing(rng):
    truth = talkers(2, rng)
    responses = rng.normal(size=(2, 2, 400)) * np.exp(-np.arange(400) / 80)
    x = fftconvolve(truth.T[:, None], responses, axes=-1)[..., : len(truth)].sum(axis=0).T
    linear = hw.audit(hw.ICA(random_state=0).fit(x), x)
    assert [f.cause for f in linear.findings] == ["delays"] * 2
    assert "delays" in linear.summary
    model = hw.AutoICA(random_state=0).fit(x)
    assert model.method_ == "convolutive"
    assert "not tried: sources reach the channels with delays" in model.explanation_


def test_a_blend_is_seen_in_what_a_smaller_model_leaves_out(rng):
    truth = talkers(3, rng)
    x = truth @ [[1, 0.8, 0.5], [0.6, 1, 0.9], [0.9, 0.4, 1]]
    result = hw.audit(hw.ICA(1).fit(x), x)
    assert (result.verdicts, result.findings[0].cause) == (["ambiguous"], "blend")


def test_noise_that_a_model_leaves_out_is_not_counted_against_it(rng):
    truth = np.column_stack([lfilter([1], [1, -a], rng.normal(size=10_000)) for a in (0.9, 0.2)])
    x = truth @ rng.normal(size=(2, 6)) + 0.05 * rng.normal(size=(10_000, 6))
    result = hw.audit(hw.SOBI(2).fit(x), x)
    assert (result.usable, result.n_sources) == ([0, 1], None)


@pytest.mark.parametrize("kind", [np.float64, np.float16])
def test_sources_with_two_levels_are_pure(kind, rng):
    truth = np.column_stack([rng.choice([-1.0, 1], (3000, 2)), rng.laplace(size=3000)])
    result = audited(truth, (200 * truth @ rng.normal(size=(3, 3))).astype(kind))[1]
    assert result.verdicts == ["supported"] * 3
    assert result.purity.min() > 0.98
