import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import headwater as hw

SHEAR = np.array([[1.0, 1.0], [0.0, 1.0]])


def shear(s):
    return jnp.asarray(SHEAR) @ s


@pytest.mark.slow
@pytest.mark.parametrize(("gamma", "known"), [(1, 0.091161), (10, 0.339215), (100, 0.346499)])
def test_the_shear_decoder_has_its_known_gaps(rng, gamma, known):
    x = rng.normal(size=(200, 2))
    found = hw.measure.elbo_gap(shear, x, precision=gamma**2)
    exact = multivariate_normal(cov=SHEAR @ SHEAR.T + np.eye(2) / gamma**2).logpdf(x)
    np.testing.assert_allclose(exact - found.elbo.pointwise, known, atol=2e-6)
    assert found.gap.value == pytest.approx(known, abs=0.003)
    assert found.gap.interval[0] < known < found.gap.interval[1]
    np.testing.assert_allclose(found.contrast.pointwise, np.log(2) / 2)
    np.testing.assert_allclose(found.variance, found.predicted_variance, rtol=1e-3)
    np.testing.assert_allclose(found.offset, 0, atol=1e-4)


@pytest.mark.slow
def test_a_nonlinear_orthogonal_decoder_into_more_channels_leaves_no_gap(rng):
    sources = rng.uniform(-1, 1, (50, 2))
    x = np.column_stack([np.cos(sources[:, 0]), np.sin(sources[:, 0]), 2 * sources[:, 1]])

    def cylinder(s):
        return jnp.array([jnp.cos(s[0]), jnp.sin(s[0]), 2 * s[1]])

    found = hw.measure.elbo_gap(cylinder, x, precision=1e4, prior="uniform", sources=0 * sources)
    assert found.gap.value == pytest.approx(0, abs=0.003)
    # Uniform over a surface of area 12 * 2, times the noise's density across it.
    assert found.log_likelihood.value == pytest.approx(
        np.log(100 / 24 / np.sqrt(2 * np.pi)), abs=0.005
    )


@pytest.mark.slow
def test_rows_that_the_search_misses_are_warned_of():
    with pytest.warns(hw.HeadwaterWarning) as said:
        hw.measure.elbo_gap(lambda s: s**3, [[1.0, 8.0]], precision=1e4, sources=[[0.0, 0.0]])
    assert "sources=" in str(said[0].message)


def test_what_has_no_elbo_is_refused():
    with pytest.raises(hw.InputError, match="Only a fitted hw.VAE"):
        hw.measure.elbo_gap(hw.WAE(), [[0.0, 1.0]])
    with pytest.raises(hw.InputError, match="precision is None"):
        hw.measure.elbo_gap(shear, [[0.0, 1.0]])
