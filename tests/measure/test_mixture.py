import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headwater as hw
from headwater.measure import Mixture


def reference(points, mean, cov, weights, own=None, marginal=False):
    offset = points[:, None] - mean
    if marginal:
        var = np.einsum("kii->ki", cov)
        terms = -(offset**2 / var + np.log(2 * np.pi * var)) / 2
    else:
        root = np.linalg.cholesky(cov)
        white = np.linalg.solve(root, offset[..., None])[..., 0]
        scale = np.log(2 * np.pi * np.einsum("kii->ki", root) ** 2)
        terms = -(white**2 + scale).sum(axis=2, keepdims=True) / 2
    weights = np.tile(weights, (len(points), 1))
    if own is not None:
        weights[np.arange(len(points)), own] = 0
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights / weights.sum(axis=1, keepdims=True))
    terms += log_weights[:, :, None]
    top = terms.max(axis=1)
    found = top + np.log(np.exp(np.maximum(terms - top[:, None], -700)).sum(axis=1))
    return found if marginal else found[:, 0]


def check_against_float64(backend, n, d, low, span, offset, full, seed):
    rng = np.random.default_rng(seed)
    mean, logvar = rng.normal(size=(n, d)) + offset, rng.uniform(low, min(low + span, 10), (n, d))
    root = np.exp(logvar / 2)[:, :, None] * np.eye(d)
    if full:
        root = root @ (np.eye(d) + np.tril(rng.normal(size=(n, d, d)), -1) / d)
    cov, weights = root @ root.transpose(0, 2, 1), rng.exponential(size=n)
    weights[2::5] = 0
    spread = {"cov": cov} if full else {"logvar": logvar}
    q = Mixture(mean, weights=weights, backend=backend, **spread)
    own = rng.integers(n, size=21)
    distance = np.resize([1, 1, 3, 10, 1e4], (21, 1))
    points = mean[own] + distance * (root[own] @ rng.normal(size=(21, d, 1)))[..., 0]
    for left in (None, own):
        for marginal, evaluate in enumerate((q.log_prob, q.marginal_log_prob)):
            true = reference(points, mean, cov, weights, left, marginal)
            error = np.abs(evaluate(points, leave_out=left) - true)
            assert (error <= np.maximum(1e-3, 1e-5 * np.abs(true))).all()


SPREADS = {
    "low": st.floats(-30, 10),
    "span": st.sampled_from([0.1, 4, 40]),
    "offset": st.sampled_from([0, 1e4]),
    "full": st.booleans(),
    "seed": st.integers(0, 999),
}


@pytest.mark.slow
@settings(max_examples=200)
@given(n=st.integers(2, 80), d=st.sampled_from([1, 2, 5, 24]), **SPREADS)
def test_kernels_agree_with_float64(**case):
    check_against_float64("numba", **case)


@pytest.mark.slow
@given(**SPREADS)
def test_jax_agrees_with_float64(**case):
    check_against_float64("jax", 20, 3, **case)
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
@given(st.integers(1500, 3000), st.floats(-5, 2), st.sampled_from([0.1, 3, 8]), st.integers(0, 999))
def test_condensed_marginals_agree_with_float64(n, low, span, seed):
    rng = np.random.default_rng(seed)
    mean, var = rng.standard_t(5, (n, 1)), np.exp(rng.uniform(low, low + span, (n, 1)))
    weights, points = np.exp(3 * rng.normal(size=n)), rng.uniform(-12, 12, (100, 1))
    for own in (None, rng.integers(n, size=100)):
        found = Mixture(mean, var=var, weights=weights).marginal_log_prob(points, leave_out=own)
        true = reference(points, mean, var[:, :, None], weights, own, marginal=True)
        assert (np.abs(found - true) <= np.maximum(1e-3, 1e-5 * np.abs(true))).all()


def test_float32_is_used_only_where_it_is_safe(rng):
    mean = rng.normal(size=(100, 64)) + 1e6
    assert Mixture(mean, logvar=-4.0)._parts.precision == np.float32
    assert Mixture(mean, logvar=-14.0)._parts.precision == np.float64
    far = Mixture([[0.0]], std=1.0)
    assert far.log_prob([[1e30]])[0] == pytest.approx(-5e59)
    assert far.marginal_log_prob([[1e30]])[0, 0] == pytest.approx(-5e59)


def test_no_points_by_components_matrix_is_held(rng):
    q, points = Mixture(rng.normal(size=(5000, 2)), std=0.1), rng.normal(size=(5000, 2))
    q.marginal_log_prob(points[:1]), q.log_prob(points[:1])
    tracemalloc.start()
    q.marginal_log_prob(points), q.log_prob(points)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 5000 / 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["logvar", "std", "var", "cov"])
@pytest.mark.parametrize("method", ["log_prob", "marginal_log_prob"])
def test_gradients_match_finite_differences(rng, kind, method):
    mean, points = rng.normal(size=(4, 2)), rng.normal(size=(3, 2))
    spread = np.array([[1.0, 0.3], [0.3, 0.7]]) if kind == "cov" else rng.uniform(0.5, 1, (4, 2))

    def total(t):
        q = Mixture(mean * t, weights=jnp.arange(4.0) + t, **{kind: spread * t**2})
        return getattr(q, method)(points + t, leave_out=[0, 1, 3]).sum()

    slope = (total(1.004) - total(0.996)) / 0.008
    assert jax.jit(jax.grad(total))(1.0) == pytest.approx(slope, rel=5e-3)


def test_tensors_that_need_gradients(rng):
    torch = pytest.importorskip("torch")
    mean = torch.randn(5, 2, requires_grad=True)
    q = Mixture(mean * 2, logvar=torch.zeros(5, 2, dtype=torch.bfloat16))
    np.testing.assert_allclose(q.mean, 2 * mean.detach().numpy())
    assert q.log_prob(mean).shape == (5,)


def test_samples_have_the_mixtures_moments():
    cov = np.array([[2.0, 1], [1, 1]])
    z = Mixture([[0, 0], [4, 0]], cov=cov, weights=[3, 1]).sample(50_000, random_state=0)
    np.testing.assert_allclose(z.mean(axis=0), [1, 0], atol=0.04)
    np.testing.assert_allclose(np.cov(z.T), cov + np.diag([3, 0]), atol=0.1)


@pytest.mark.parametrize(
    ("mean", "options", "message"),
    [
        (np.zeros((3, 2)), {}, "none was given"),
        (np.zeros((3, 2)), {"std": 1, "var": 1}, "std and var were"),
        (np.zeros(3), {"std": 1}, r"mean\[None\]"),
        (np.zeros((3, 2)), {"var": np.ones((2, 3))}, r"var has shape \(2, 3\)"),
        (np.zeros((3, 2)), {"var": [1, -2]}, r"var\[1\] is -2.*logvar"),
        ([[0, 0], [0, np.nan]], {"std": 1}, r"NaN.*mean\[1, 1\]"),
        (np.zeros((3, 2)), {"logvar": 1e4}, "±600"),
        (np.zeros((3, 2)), {"cov": [[1, 0], [1, 1]]}, "not symmetric"),
        (np.zeros((3, 2)), {"cov": [[1, 2], [2, 1]]}, "eigenvalue -1"),
        (np.zeros((3, 2)), {"std": 1, "weights": [1, -1, 1]}, r"weights\[1\] is -1"),
    ],
)
def test_refusals(mean, options, message):
    with pytest.raises(hw.InputError, match=message):
        Mixture(mean, **options)


def test_the_spread_is_keyword_only_and_points_are_checked():
    with pytest.raises(TypeError):
        Mixture([[0.0]], [[1.0]])
    q = Mixture([[0.0, 0.0]], std=1)
    with pytest.raises(hw.InputError, match=r"\(points, 2\)"):
        q.log_prob(np.zeros((4, 3)))
    with pytest.raises(hw.InputError, match="leaves no mixture"):
        q.log_prob([[0, 0]], leave_out=[0])


def test_a_gpu_is_used_or_its_absence_reported():
    if jax.default_backend() == "gpu":
        check_against_float64("gpu", 20, 3, -2, 4, 0, False, 0)
    else:
        with pytest.raises(hw.InputError, match="no GPU"):
            Mixture([[0.0]], std=1, backend="gpu")
