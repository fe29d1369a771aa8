import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headwater.kernels import kernel, simd
from headwater.kernels.histograms import pair_histograms
from headwater.kernels.ica import fill_tiles, ica_sums, make_tiles


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-12)])
@given(
    st.integers(1, 1500), st.integers(1, 11), st.sampled_from([1e-3, 1, 300]), st.integers(0, 99)
)
def test_the_pass_agrees_with_numpy(dtype, tolerance, rows, d, scale, seed):
    rng = np.random.default_rng(seed)
    x, w = rng.laplace(size=(rows, d)) * scale, rng.normal(size=(d, d)) / d
    tiles = make_tiles(rows, d, dtype)
    fill_tiles(tiles, 0, x)
    y = x @ w.T
    t = np.tanh(y)
    log_cosh = np.logaddexp(y, -y) - np.log(2)
    expected = log_cosh.sum(0), (1 - t**2).sum(0), t.T @ y, (1 - t**2).T @ y**2
    for power, found, true in zip((1, 1, 1, 2), ica_sums(tiles, rows, w), expected, strict=True):
        np.testing.assert_allclose(found, true, atol=tolerance * rows * max(scale, 1) ** power * 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp2_is_accurate_and_underflows_to_zero(dtype):
    import numba

    @numba.njit
    def exp2(x):
        for at in range(0, len(x), simd.lanes(x)):
            simd.store(x, at, simd.exp2(simd.load(x, at)))
        return x

    x = np.linspace(-120, 120, 1600).astype(dtype)
    np.testing.assert_allclose(exp2(x.copy()), np.exp2(x), rtol=3 * np.finfo(dtype).eps)
    assert not exp2(np.resize(np.array([-np.inf, -1e30, -2000], dtype), 16)).any()


def test_a_kernel_compiles_where_nothing_can_be_cached():
    def double(x):
        return 2 * x

    double.__code__ = double.__code__.replace(co_filename="nowhere.py")
    assert kernel(double)(4) == 8


def test_pair_histograms(rng):
    codes = rng.integers(4, size=(3, 500)).astype(np.uint8)
    expected = np.histogram2d(codes[1], np.roll(codes[2], 7), bins=4)[0]
    np.testing.assert_array_equal(pair_histograms(codes, 4, shift=7)[2], expected)
