import numpy as np
import pytest

import headwater as hw
from headwater.core.stats.whitening import whiten
from headwater.kernels import ica
from headwater.separate._linear import fitting as wide
from tests.support import matched

pytestmark = pytest.mark.filterwarnings("ignore:.*rows are too few")


@pytest.fixture(scope="module")
def loud_together():
    rng = np.random.default_rng(0)
    sources = rng.laplace(size=(8000, 100)) ** 3 * np.exp(0.5 * rng.normal(size=(8000, 1)))
    return sources, sources @ rng.normal(size=(100, 100))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "jax"])
def test_sources_that_are_loud_together_take_few_passes(loud_together, backend):
    sources, x = loud_together
    model = hw.ICA(backend=backend, random_state=0).fit(x)
    assert matched(model.transform(x), sources).min() > 0.99
    assert model.n_iter_ < 15
    assert "within sampling error" in model.describe()


@pytest.mark.slow
def test_a_given_tolerance_is_kept(loud_together):
    model = hw.ICA(tol=1e-6, random_state=0).fit(loud_together[1])
    assert model.gradient_ < 1e-6
    assert "sampling" not in model.describe()


@pytest.mark.slow
def test_threads_do_not_change_a_wide_fit(loud_together, monkeypatch):
    found = []
    for threads in "12":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        found.append(hw.ICA(random_state=0).fit(loud_together[1]).components_)
    np.testing.assert_array_equal(*found)


@pytest.mark.slow
def test_flat_sources_keep_their_random_start(rng):
    flat, heavy = rng.uniform(-1, 1, (6000, 30)), rng.laplace(size=(6000, 70)) ** 3
    white = np.hstack([flat / flat.std(0), heavy / heavy.std(0)]).astype(np.float32)
    start = np.linalg.qr(rng.normal(size=(100, 100)))[0]
    found, density = wide.head_start(white, start, wide.numpy_step, rng, lambda: None)
    assert found is start
    assert density is None


def test_jax_finds_what_the_kernels_find(mixed):
    ours, theirs = (hw.ICA(backend=b, random_state=0).fit(mixed.observed) for b in ("numba", "jax"))
    assert theirs.gradient_ < 1e-6
    np.testing.assert_allclose(theirs.components_, ours.components_, atol=1e-4)


def test_the_pass_through_blas_agrees_with_the_fused_one(rng, monkeypatch):
    x, unmixing = rng.laplace(size=(2500, 7)), rng.normal(size=(7, 7))
    tiles = ica.make_tiles(*x.shape, np.float64)
    ica.fill_tiles(tiles, 0, x)
    fused = ica.ica_sums(tiles, len(x), unmixing)
    monkeypatch.setattr(ica, "_MOST_FUSED_CHANNELS", 0)
    for found, expected in zip(ica.ica_sums(tiles, len(x), unmixing), fused, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize("faintest", [1e-1, 1e-5, 0])
def test_wide_whitening_keeps_its_digits_and_the_rank(rng, faintest):
    strength = np.append(np.ones(109), faintest)
    x = rng.normal(size=(600, 110)) * strength @ np.linalg.qr(rng.normal(size=(110, 110)))[0]
    white = whiten(x)
    assert white.rank == 110 - (faintest == 0)
    z = (x - white.mean) @ white.forward.T
    np.testing.assert_allclose(z.T @ z / 600, np.eye(white.rank), atol=1e-8)
