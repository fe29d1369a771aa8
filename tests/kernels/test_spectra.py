import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headwater.kernels import bins
from headwater.kernels.stft import impulse_responses, istft, stft
from headwater.separate._convolutive.clustering import aligning, reordered
from headwater.separate._convolutive.filters import convolved
from headwater.separate.spectrograms import nearby

SEEDS = st.integers(0, 2**31).map(np.random.default_rng)


def planes(rng, channels, frames=64):
    return rng.normal(size=(3, channels, 2, frames)).astype(np.float32)


def whole(x):
    return x[:, :, 0] + 1j * x[:, :, 1].astype(float)


def matrices(rng, *shape):
    return rng.normal(size=(3, *shape)) + 1j * rng.normal(size=(3, *shape))


@given(SEEDS, st.integers(1, 900), st.sampled_from([8, 20, 64, 256]))
def test_the_transform_inverts_at_any_length(rng, samples, frame):
    x = rng.normal(size=(2, samples))
    np.testing.assert_allclose(istft(stft(x, frame), samples), x, atol=1e-5)


@given(SEEDS, st.integers(1, 6))
def test_products_match_numpy(rng, d):
    x, w, weights = planes(rng, d), matrices(rng, 2, d), rng.random((3, 2, 64))
    np.testing.assert_allclose(whole(bins.filtered(w, x)), w @ whole(x), atol=1e-4)
    expected = np.einsum("fkt,fit,fjt->fkij", weights, whole(x), whole(x).conj())
    np.testing.assert_allclose(bins.covariances(x, weights), expected, atol=1e-3)


@given(SEEDS, st.integers(1, 4), st.sampled_from([(0,), (-1, 0, 2), (3, 4)]))
def test_regression_recovers_a_filter(rng, d, lags):
    x, w = planes(rng, d), matrices(rng, 2, d * len(lags))
    np.testing.assert_allclose(bins.regression(x, bins.filtered(w, x, lags), lags), w, atol=2e-3)


@given(SEEDS, st.integers(2, 5))
def test_iterative_projection_never_lowers_the_likelihood(rng, d):
    x, w, weights = planes(rng, d), matrices(rng, d, d), rng.random((3, d, 64)) + 0.1

    def loss():
        fit = (weights * np.abs(w @ whole(x)) ** 2).mean(axis=2).sum(axis=1)
        return fit - 2 * np.linalg.slogdet(w)[1]

    before, powers = loss(), bins.project(w, x, weights)
    assert (loss() < before).all()
    np.testing.assert_allclose(powers, np.abs(w @ whole(x)) ** 2, atol=1e-3)


@given(SEEDS, st.integers(2, 4))
def test_the_wiener_filter_matches_numpy(rng, d):
    x, roots, variances = planes(rng, d), matrices(rng, 5, d, d), rng.random((3, 5, 64)) + 0.1
    shapes = roots @ roots.conj().mT
    inverse = np.linalg.inv(np.einsum("fkt,fkij->ftij", variances, shapes))
    y = np.einsum("ftij,fjt->fit", inverse, whole(x))
    outer = np.einsum("fit,fjt->ftij", y, y.conj())
    observed, expected = (np.einsum("fkij,ftji->fkt", shapes, m).real for m in (outer, inverse))
    solved, ratio, slope = bins.wiener(x, shapes, variances)
    np.testing.assert_allclose(whole(solved), y, atol=1e-4)
    np.testing.assert_allclose(ratio, observed / expected, atol=1e-4)
    wanted = np.einsum("fkt,ftij->fkij", variances, outer - inverse)
    np.testing.assert_allclose(slope, wanted, atol=1e-3)


@given(SEEDS, st.integers(2, 4))
def test_assignment_is_the_angular_gaussian_posterior(rng, d):
    x, roots, prior = planes(rng, d), matrices(rng, 2, d, 3 * d), rng.random((3, 2, 64)) + 0.1
    shapes = roots @ roots.conj().swapaxes(2, 3)
    q = np.einsum("fit,fkij,fjt->fkt", whole(x).conj(), np.linalg.inv(shapes), whole(x)).real
    odds = prior / np.linalg.det(shapes).real[..., None] / q**d
    masks = bins.assign(x, shapes, prior)[0]
    np.testing.assert_allclose(masks, odds / odds.sum(axis=1, keepdims=True), atol=1e-3)


def test_a_gain_for_each_bin_is_a_filter(rng):
    x, delay = rng.normal(size=(1, 3000)), np.exp(-2j * np.pi * np.arange(129) * 3 / 256)
    made = convolved(impulse_responses(delay[:, None, None], bins.NOW, 256), x)
    np.testing.assert_allclose(made[:, 3:], x[:, :-3], atol=0.01)


@given(SEEDS, st.integers(1, 300), st.integers(0, 20))
def test_convolution_and_running_means_match_numpy(rng, samples, reach):
    x, taps = rng.normal(size=(1, samples)), rng.normal(size=(1, 1, 2 * reach + 1))
    full = np.convolve(x[0], taps[0, 0])[reach : reach + samples]
    np.testing.assert_allclose(convolved(taps, x)[0], full, atol=1e-9)
    mean = np.convolve(np.pad(x[0], reach, "symmetric"), np.ones(2 * reach + 1), "valid")
    np.testing.assert_allclose(nearby(x[0], reach), mean / (2 * reach + 1), atol=1e-9)


def test_alignment_follows_activity_that_reverses_across_the_spectrum(rng):
    turn = np.linspace(0, 0.9 * np.pi, 400)[:, None, None]
    low, high = rng.normal(size=(2, 3, 150))
    masks = np.cos(turn) * low + np.sin(turn) * high + 0.5 * rng.normal(size=(400, 3, 150))
    shuffled = rng.permuted(np.tile(np.arange(3), (400, 1)), axis=1)
    found = reordered(shuffled, aligning(reordered(masks, shuffled), 400))
    assert (found == found[0]).all()
