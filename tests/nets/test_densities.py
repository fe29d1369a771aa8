import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

from headwater.nets.densities import Conditioned, GivenPast, Normal, Plateaus, WithNoise
from headwater.nets.views import PairedMixture, Shared
from headwater.separate._multiview import linear
from headwater.separate.views import PooledViews, ViewStack

GRID = np.linspace(-150, 150, 60_001)
DENSITIES = {
    "normal": Normal(),
    "plateaus": Plateaus(),
    "with noise": WithNoise(Plateaus(), 1),
    "conditioned": Conditioned(Plateaus(2), labels=3, covariates=2),
    "autoregressive": GivenPast(Normal(), lags=2),
}


def shaken(params, rng):
    return jax.tree.map(lambda value: value + 0.25 * rng.normal(size=value.shape), params)


@pytest.mark.slow
@pytest.mark.parametrize("name", DENSITIES)
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6))
def test_a_density_integrates_to_one(name, seed):
    density, rng, ones = DENSITIES[name], np.random.default_rng(seed), np.ones(len(GRID))
    context = {
        "label": ones.astype(int),
        "covariates": rng.normal(size=(2, 1)) * ones,
        "past": rng.normal(size=(2, 2, 1)) * ones,
    }
    params = shaken(density.init(2, rng), rng)
    log = jax.jit(density.log_prob)(params, np.stack([GRID, GRID]), context)
    np.testing.assert_allclose(np.trapezoid(np.exp(log), GRID), 1, atol=2e-3)


@pytest.mark.slow
def test_a_sharp_plateau_is_uniform_and_stays_finite_far_away(rng):
    params = {name: np.zeros((1, 1, 1)) for name in ("weight", "centre", "width")}
    params["blur"] = np.full((1, 1, 1), -20.0)
    y = np.array([[0.0, 0.97, 1.03, 1e6]])
    log = np.asarray(jax.jit(Plateaus(1).log_prob)(params, y, {}))[0]
    np.testing.assert_allclose(log[:2], -np.log(2), atol=1e-4)
    assert -1e10 < log[3] < log[2] < -10
    slope = jax.jit(jax.grad(lambda v: Plateaus(1).log_prob(params, v, {}).sum()))(y)
    assert np.isfinite(slope).all()


@pytest.mark.slow
@pytest.mark.parametrize("density", [PairedMixture(3), Shared(3)], ids=["paired", "shared"])
def test_a_missing_view_is_integrated_out(density, rng):
    params, axis = shaken(density.init(2, 1, rng), rng), np.linspace(-10, 10, 301)
    y = np.stack(np.meshgrid(axis, axis, indexing="ij")).reshape(2, 1, -1)

    def at(present):
        log = jax.jit(density.log_prob)(params, y, {"present": np.outer(present, np.ones(301**2))})
        return np.exp(log).reshape(301, 301)

    joint = at([1, 1])
    assert np.trapezoid(np.trapezoid(joint, axis), axis) == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(np.trapezoid(joint, axis, axis=1), at([1, 0])[:, 0], atol=1e-4)
    np.testing.assert_allclose(np.trapezoid(joint, axis, axis=0), at([0, 1])[0], atol=1e-4)


@pytest.fixture
def stack(rng):
    present = rng.uniform(size=(3, 40)) < 0.7
    present[0] |= ~present.any(axis=0)
    return ViewStack(rng.normal(size=(3, 2, 40)) * present[:, None], present)


def test_numpy_and_jax_agree_on_the_shared_density(stack, rng):
    params = shaken(Shared(linear.MIXTURE_SIZE).init(3, 2, rng), rng)
    ours = linear.log_density(params["law"], linear.noise_of(params["noise"]), stack)
    theirs = jax.jit(Shared(linear.MIXTURE_SIZE).log_prob)(
        params, stack.values, {"present": stack.present}
    )
    np.testing.assert_allclose(ours, theirs.sum(axis=0), rtol=1e-4)


@pytest.mark.parametrize("anchored", [False, True])
def test_the_linear_loss_has_the_right_gradient(anchored, stack, rng):
    anchor = PooledViews(rng.normal(size=(2, 40)), rng.uniform(1, 2, (2, 40)))
    loss = linear._Loss(stack, anchor if anchored else None)
    point = (np.eye(2) + 0.2 * rng.normal(size=(3, 2, 2)), rng.uniform(0.5, 1, (3, 2)))
    leaves, tree = jax.tree.flatten((*point, shaken(linear.first_mixture(2, rng), rng)))
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def at(vector):
        parts = zip(np.split(vector, ends), leaves, strict=True)
        return loss(*tree.unflatten([part.reshape(leaf.shape) for part, leaf in parts]))

    vector = np.concatenate([leaf.ravel() for leaf in leaves])
    written = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(at(vector)[1:])])
    np.testing.assert_allclose(written, approx_fprime(vector, lambda v: at(v)[0]), atol=1e-4)
