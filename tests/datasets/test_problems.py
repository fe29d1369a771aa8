import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv
from scipy.spatial.distance import pdist

import headwater as hw


@pytest.mark.parametrize(
    "name",
    ["linear", "signals", "moebius", "curvilinear", "post_nonlinear", "segments", "autocorrelated"],
)
def test_a_seed_fixes_the_draw(name):
    first, again, other = (getattr(hw.datasets, name)(random_state=seed) for seed in (0, 0, 1))
    assert first.sources.shape == first.observed.shape
    assert np.array_equal(first.observed, again.observed)
    assert not np.array_equal(first.observed, other.observed)


def test_moebius_keeps_cross_ratios():
    problem = hw.datasets.moebius(3, 4, near_pole=True, random_state=0)
    s, x = pdist(problem.sources), pdist(problem.observed)
    assert x[0] * x[5] / (x[1] * x[4]) == pytest.approx(s[0] * s[5] / (s[1] * s[4]))


def test_a_sprite_has_the_centre_area_and_colour_of_its_sources():
    sources, images, _ = hw.datasets.sprites(50, size=20, random_state=0)
    lit, places = images.max(axis=3), (np.arange(20) + 0.5) / 20
    area = lit.sum(axis=(1, 2))
    np.testing.assert_allclose(area, (20 * sources[:, 2]) ** 2, rtol=1e-5)
    centres = np.column_stack([lit.sum(axis=1) @ places, lit.sum(axis=2) @ places]) / area[:, None]
    np.testing.assert_allclose(centres, sources[:, :2], atol=0.005)
    hues = rgb_to_hsv(images.max(axis=(1, 2)))[:, 0]
    np.testing.assert_allclose(hues, sources[:, 3], atol=1e-5)
