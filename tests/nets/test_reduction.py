import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from headwater.nets.algebra import ima_contrast
from headwater.nets.objectives import nonlinear_distortion
from headwater.nets.views import Agreement


def test_the_contrast_on_a_surface_is_that_of_the_whole_mixing(rng):
    tangents, unmixing = rng.normal(size=(50, 7, 3)), np.eye(3) + 0.3 * rng.normal(size=(50, 3, 3))
    mixing = tangents @ np.linalg.inv(unmixing)
    volume = np.linalg.slogdet(mixing.swapaxes(1, 2) @ mixing)[1] / 2
    expected = np.log(np.linalg.norm(mixing, axis=1)).sum(axis=1) - volume
    metric = np.linalg.inv(tangents.swapaxes(1, 2) @ tangents)
    found = jax.jit(ima_contrast)(*(np.moveaxis(m, 0, -1) for m in (unmixing, metric)))
    np.testing.assert_allclose(found, expected, rtol=0.01, atol=2e-3)


@pytest.mark.parametrize("bend", [0.0, 0.3, 2.0])
def test_distortion_is_what_the_best_affine_map_misses(bend, rng):
    y = rng.normal(size=(400, 2))
    x = 5 + (y + bend * y**2) @ rng.normal(size=(2, 3))
    missed = np.linalg.lstsq(np.column_stack([y, np.ones(400)]), x)[1].sum() / 400
    found = jax.jit(nonlinear_distortion)(x.T, y.T).mean()
    assert found == pytest.approx(2 * missed / x.var(axis=0).sum(), abs=1e-4)


def test_uncorrected_agreement_is_infonce_under_gaussian_noise(rng):
    y, present = rng.normal(size=(3, 2, 12)), np.ones((3, 12))
    present[0, :4] = present[1, 2:5] = 0
    params = Agreement().init(3, 2, rng)
    params["outer"] *= 0
    expected = np.zeros(12)
    for view, row in zip(*np.nonzero(present * (present.sum(axis=0) > 1)), strict=True):
        others = [k for k in range(3) if k != view and present[k, row]]
        gaps = y[view] - y[others, :, row].mean(axis=0)[:, None]
        logits = -(gaps**2).sum(axis=0) / (2 + 2 / len(others))
        expected[row] += logsumexp(logits, b=present[view] / present[view].sum()) - logits[row]
    found = jax.jit(Agreement().losses)(params, y * present[:, None], present)
    np.testing.assert_allclose(found, expected / 3, atol=1e-4)
