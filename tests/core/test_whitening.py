import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headwater.core.stats.whitening import whiten, whitener


@given(st.integers(1, 6), st.integers(0, 4), st.integers(0, 999))
def test_rank_and_whiteness_whatever_the_units(rank, extra, seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.integers(-15, 15, rank + extra)
    x = (rng.laplace(size=(300, rank)) @ rng.normal(size=(rank, rank + extra)) + 1e4) * units
    white = whiten(x)
    z = (x - white.mean) @ white.forward.T
    assert white.rank == rank
    np.testing.assert_allclose(z.T @ z / 300, np.eye(rank), atol=1e-7)
    np.testing.assert_allclose((z @ white.backward.T + white.mean) / units, x / units, atol=1e-7)


def rereferenced(x):
    return x - x.mean(axis=1, keepdims=True)


@pytest.mark.parametrize(
    "store",
    [
        rereferenced,
        lambda x: rereferenced(x).astype(np.float32),
        lambda x: rereferenced(x).astype(np.float32).astype(np.float64) * 1e-6,
        lambda x: rereferenced((x + 1000).astype(np.float32)).astype(np.float64) * 1e-6,
        lambda x: (rereferenced(x) + 3000).astype(np.float32),
        lambda x: np.round(rereferenced(x) * 40).astype(np.int16),
        lambda x: np.round(rereferenced(x), 3),
    ],
)
def test_an_average_reference_is_found_through_rounding(rng, store):
    white = whiten(store(rng.laplace(size=(5000, 16)) @ rng.normal(size=(16, 16))))
    assert (white.rank, white.average_referenced) == (15, True)


def test_a_faint_source_and_coarse_levels_are_not_rounding(rng):
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    assert whiten(rng.laplace(size=(2000, 3)) * [1, 1, 2e-5] @ rotation).rank == 3
    assert whiten(rng.integers(2, size=(2000, 2)) @ np.array([[2, 1], [3, 2]])).rank == 2


def test_the_whitener_of_a_covariance_floors_or_drops_what_is_missing():
    roots = np.random.default_rng(0).normal(size=(2, 4, 4, 2)) @ [1, 1j]
    stack = roots @ roots.conj().mT
    matrices = whitener(stack)
    np.testing.assert_allclose(matrices.conj().mT @ stack @ matrices, [np.eye(4)] * 2, atol=1e-9)
    flat = np.diag([4.0, 0.0])
    np.testing.assert_allclose(np.abs(whitener(flat, 0.01)), [[0, 0.5], [5, 0]])
    np.testing.assert_allclose(np.abs(whitener(flat, drop=True)), [[0.5], [0]])
    assert whitener(np.zeros((2, 2)), drop=True).shape == (2, 0)
