import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import fftconvolve, lfilter

import headwater as hw
from headwater.core.arrays import cross_correlation, standardise
from headwater.trust._checks.noise import gaussian_part
from headwater.trust._checks.patches import energy, patches
from headwater.trust._checks.surrogates import Excess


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
    return np.abs(cross_correlation(model.transform(x), truth)).max(axis=1), hw.audit(model, x)


@settings(max_examples=25)
@given(
    st.floats(0.01, 0.9), st.sampled_from(["uniform", "laplace", "exponential"]), st.integers(0, 99)
)
def test_the_gaussian_part_is_an_upper_limit(share, law, seed):
    rng = np.random.default_rng(seed)
    source = standardise(getattr(rng, law)(size=(20_000, 1)))
    noisy = np.sqrt(1 - share) * source + np.sqrt(share) * rng.normal(size=source.shape)
    assert gaussian_part(source, 0.05)[0] < 0.25
    assert gaussian_part(standardise(noisy), 0.05)[0] > share


def test_patches_hold_the_variance(rng):
    x = rng.normal(size=(50_000, 2)) * [1, 3]
    np.testing.assert_allclose(energy(patches(x)).sum(axis=(0, 1)), [1, 9], rtol=0.03)


@pytest.mark.parametrize("freedom", [1, 5, 50])
def test_chance_passes_its_own_limit_about_as_often_as_alpha(freedom, rng):
    draws = rng.chisquare(freedom, (17, 20_000))
    assert Excess.of(draws[0], draws[1:], 0.01).above(0).mean() < 0.015
    assert Excess.of(draws[0] + 5 * freedom + 20, draws[1:], 0.01).above(0).mean() > 0.95


def test_clean_talkers_are_pure(rng):
    truth = talkers(3, rng)
    _, result = audited(truth, truth @ rng.normal(size=(3, 3)))
    assert (result.verdicts, result.n_sources) == (["supported"] * 3, None)
    assert result.purity_lower.min() > 0.85


@pytest.mark.slow
def test_an_extra_talker_is_found_and_counted(rng):
    truth = talkers(4, rng)
    accuracy, result = audited(truth, truth @ [[1, 0, 0.1], [0, 1, 0], [0.1, 0, 1], [0, 0.2, 0.9]])
    blend = result.findings[accuracy.argmin()]
    assert accuracy.min() < 0.9
    assert (blend.verdict != "supported", blend.cause, result.n_sources) == (True, "blend", 4)
    assert "more sources than channels" in blend.meaning
    assert result.verdicts[accuracy.argmax()] == "supported"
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


def test_a_gaussian_part_lowers_only_the_limit(rng):
    truth = rng.uniform(-1, 1, (20_000, 2))
    accuracy, result = audited(truth, truth + [0, 0.4] * rng.normal(size=truth.shape))
    noisy = result.findings[accuracy.argmin()]
    assert noisy.verdict == "supported"
    assert noisy.purity_lower < accuracy.min() < 0.9 < 0.95 < result.purity_lower.max()
    assert "either the source's own or noise" in noisy.meaning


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
    assert result.purity_lower[0] < 0.55


def test_noise_that_a_model_leaves_out_is_not_counted_against_it(rng):
    truth = np.column_stack([lfilter([1], [1, -a], rng.normal(size=10_000)) for a in (0.9, 0.2)])
    x = truth @ rng.normal(size=(2, 6)) + 0.05 * rng.normal(size=(10_000, 6))
    result = hw.audit(hw.SOBI(2).fit(x), x)
    assert (result.verdicts, result.n_sources) == (["supported"] * 2, None)


@pytest.mark.parametrize("kind", [np.float64, np.float16])
def test_sources_with_two_levels_are_pure(kind, rng):
    truth = np.column_stack([rng.choice([-1.0, 1], (3000, 2)), rng.laplace(size=3000)])
    result = audited(truth, (200 * truth @ rng.normal(size=(3, 3))).astype(kind))[1]
    assert result.verdicts == ["supported"] * 3
    assert result.purity.min() > 0.98
