import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import headwater as hw
from headwater.separate._linear.composite import CompositeLikelihood, Densities
from tests.support import matched

ROWS = 20_000


def shapes(rng):
    return hw.datasets.linear(d=8, random_state=rng).sources


def spectra(rng, poles=(0.9, 0.6, 0.2, -0.5)):
    return np.column_stack([signal.lfilter([1], [1, -a], rng.normal(size=ROWS)) for a in poles])


def loudness(rng):
    return rng.normal(size=(ROWS, 5)) * rng.uniform(0.01, 3, (20, 5)).repeat(ROWS // 20, axis=0)


def mix(sources, rng):
    return sources @ rng.normal(size=(sources.shape[1],) * 2)


@pytest.mark.slow
@pytest.mark.parametrize("draw", [shapes, spectra, loudness])
def test_any_one_cue_is_enough(draw):
    rng = np.random.default_rng(1)
    x = mix(truth := draw(rng), rng)
    model = hw.AdaptiveICA(random_state=0).fit(x)
    assert matched(model.transform(x), truth).min() > 0.99
    assert len(hw.audit(model, x, n_splits=2).usable) == truth.shape[1]


@pytest.mark.slow
def test_sources_with_no_cue_are_ambiguous(rng):
    x = mix(spectra(rng, (0.9, 0.3, 0.3)), rng)
    result = hw.audit(hw.AdaptiveICA(random_state=0).fit(x), x, n_splits=2)
    assert (result.verdicts.count("ambiguous"), len(result.usable)) == (2, 1)


def test_glitches_are_scaled_down(rng):
    x = mix(truth := shapes(rng), rng)
    spoilt = x.copy()
    spoilt[rng.choice(ROWS, 100, replace=False)] += 100 * rng.normal(size=(100, 8))
    spoilt[5, 2] = 1e5
    model = hw.AdaptiveICA(random_state=0).fit(spoilt)
    assert matched(model.transform(x), truth).min() > 0.999
    assert model.glitches_ == pytest.approx(101 / ROWS, rel=0.1)


def test_noise_above_the_sources_band_is_left_out(rng):
    truth = signal.resample_poly(rng.laplace(size=(8000, 4)), 8, 1)
    x = (truth + 1.5 * rng.normal(size=truth.shape)) @ (mixing := rng.normal(size=(4, 4)))
    unmixing = hw.AdaptiveICA(random_state=0).fit(x).components_
    assert matched(truth @ mixing @ unmixing.T, truth).min() > 0.97


@given(st.integers(0, 2**31), st.integers(1, 5), st.integers(40, 700))
def test_the_gradient_is_that_of_the_loss(seed, d, rows):
    rng = np.random.default_rng(seed)
    z = rng.laplace(size=(d, rows)).astype(np.float32)
    unmixing, step = np.eye(d) + 0.1 * rng.normal(size=(d, d)), 2e-3 * rng.normal(size=(d, d))
    likelihood, densities = CompositeLikelihood(z), Densities(z, 5)
    less, at, more = (likelihood(densities, unmixing + k * step @ unmixing) for k in (-1, 0, 1))
    assert (more.loss - less.loss) / 2 == pytest.approx(np.vdot(at.gradient, step), abs=5e-6)


def test_a_model_of_eeg_exports_to_mne(raw):
    model = hw.AdaptiveICA(random_state=0).fit(raw)
    exported = model.to_mne().get_sources(raw).get_data().T
    np.testing.assert_allclose(exported, model.transform(raw), atol=1e-6)
