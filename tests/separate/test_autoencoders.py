import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kstest, ortho_group
from sklearn.base import clone

import headwater as hw
from headwater.nets.coders import Critic, Dense, Patches
from headwater.nets.densities import FIXED_PRIORS, Plateaus, log_prior
from headwater.separate._autoencoders.objectives import WassersteinLoss, mmd_terms
from headwater.separate.contract import unmet
from headwater.trust import examine

pytestmark = pytest.mark.slow

# One shape and one prior throughout, so that most tests share a compilation.
SMALL = {"prior": "uniform", "width": 16, "n_init": 1, "max_iter": 1200, "random_state": 0}
TRUTH, X, _ = hw.datasets.moebius(3, 6000, random_state=0)
QUICK = SMALL | {"max_iter": 300}


@pytest.fixture(scope="module")
def vae():
    return hw.VAE(3, **SMALL).fit(X)


def unmet_premise(model):
    return unmet(model.assumptions().premises).meaning


def test_a_vae_separates_a_conformal_mixture_and_the_audit_agrees(vae):
    assert hw.measure.mcc(TRUTH, vae.transform(X)) > 0.995
    assert np.abs(vae.inverse_transform(vae.transform(X)) - X).mean() < 0.03 * X.std()
    assert hw.audit(vae, X).usable == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*rely on the interval")
def test_its_posterior_prior_and_samples_agree(vae):
    q = vae.posterior(X[:3000])
    np.testing.assert_allclose(q.mean, vae.transform(X[:3000]))
    assert hw.measure.divergence(q, prior=vae.prior_, random_state=0).interval[0] < 0.1
    assert hw.measure.mmd(vae.sample(500, random_state=0), X[:500], random_state=0).p_value > 0.01


def test_its_elbo_lies_just_under_the_likelihood(vae):
    found = hw.measure.elbo_gap(vae, X[:100], n_draws=64)
    assert 0 < found.gap.value < 0.1
    assert found.elbo.value == pytest.approx(vae.score(X[:100]), abs=0.3)
    assert vae.elbo_ == pytest.approx(vae.score(X), abs=0.1)
    assert np.median(found.variance / found.predicted_variance) == pytest.approx(1, abs=0.1)
    assert found.precision == pytest.approx(vae.precision_)
    assert hw.measure.ima_contrast(vae, vae.transform(X)).value == pytest.approx(vae.contrast_, 0.2)


def test_posterior_variance_falls_as_one_over_the_precision():
    precisions = np.array([1e2, 1e4]) / X.var()
    fits = [hw.VAE(3, precision=p, **SMALL).fit(X) for p in (precisions[0], list(precisions))]
    assert [fit.precision_ for fit in fits] == pytest.approx(precisions)
    low, high = (np.log(np.median(fit.posterior(X).var)) for fit in fits)
    assert (high - low) / np.log(100) == pytest.approx(-1, abs=0.1)


def test_units_do_not_matter():
    plain, scaled = (hw.VAE(3, **QUICK).fit(x) for x in (X, X * 2.0**-60))
    np.testing.assert_allclose(scaled.transform(X * 2.0**-60), plain.transform(X), atol=1e-6)
    assert scaled.elbo_ - plain.elbo_ == pytest.approx(180 * np.log(2))


def test_noise_is_measured_and_spare_units_collapse(rng):
    line = rng.uniform(-1, 1, (4000, 1)) @ ortho_group.rvs(3, random_state=0)[:1]
    x = line + 0.05 * rng.normal(size=line.shape)
    model = hw.VAE(3, beta=1.5, **SMALL).fit(x)
    assert model.n_active_ == 1
    assert model.precision_**-0.5 == pytest.approx(0.05, rel=0.2)
    assert model.assumptions().collapsed == 2
    assert examine(model, x).hopeful == 1


def test_principal_components_of_gaussian_data_are_not_supported():
    x = hw.datasets.linear(3, 4000, gaussians=3, random_state=0).observed
    model = hw.VAE(3, **QUICK).fit(x)
    assert "thin out gradually" in unmet_premise(model)


def test_a_conditional_prior_follows_its_labels(tmp_path, rng):
    truth, x, u = hw.datasets.segments(layers=2, d=3, length=300, random_state=0)
    model = hw.VAE(3, **SMALL | {"prior": "conditional"}).fit(x, u)
    assert hw.measure.mcc(truth, model.transform(x)) > 0.97
    assert model.score(x, u) > model.score(x, u[::-1]) + 1
    hw.save(model, tmp_path / "m.hw")
    loaded = hw.load(tmp_path / "m.hw")
    assert loaded.score(x, u=u) == model.score(x, u)
    np.testing.assert_array_equal(loaded.sample(3, random_state=0), model.sample(3, random_state=0))
    assert unmet(model.assumptions().premises) is None
    shifted = (rng.normal(size=x.shape) + rng.normal(size=(20, 3))[u]) @ rng.normal(size=(3, 3))
    premises = clone(model).set_params(max_iter=300).fit(shifted, u).assumptions().premises
    assert "scales in" in unmet(premises).meaning
    with pytest.raises(hw.InputError, match="needs its auxiliary"):
        hw.audit(model, x)


def test_the_total_correlation_penalty_lowers_it(rng):
    x = np.repeat(rng.uniform(size=(3000, 1)), 3, axis=1) + 0.05 * rng.normal(size=(3000, 3))
    fits = [
        hw.VAE(
            3, beta=0.01, precision=100.0, total_correlation=weight, **SMALL | {"max_iter": 120}
        ).fit(x)
        for weight in (1e-9, 5.0)
    ]
    weak, strong = (
        hw.measure.total_correlation_loss(
            (q := fit.posterior(x[:256])).mean, np.log(q.var), noise=rng.normal(size=(256, 3))
        )
        for fit in fits
    )
    assert strong < weak / 3


@pytest.mark.parametrize("penalty", ["mmd", "adversarial", "ram-mc"])
def test_a_wae_matches_its_prior_and_is_never_supported(penalty, tmp_path):
    steps = {"mmd": 300, "adversarial": 2400, "ram-mc": 600}[penalty]
    model = hw.WAE(3, penalty=penalty, **SMALL | {"max_iter": steps}).fit(X)
    assert model.error_ < 0.1
    codes = model.posterior(X).sample(2000, random_state=0)
    assert max(kstest(z, "uniform", (-(3**0.5), 12**0.5)).statistic for z in codes.T) < 0.08
    hw.save(model, tmp_path / "m.hw")
    np.testing.assert_array_equal(hw.load(tmp_path / "m.hw").transform(X), model.transform(X))
    if penalty == "mmd":
        assert "equally content" in unmet_premise(model)


def test_a_lone_unit_that_misses_much_is_not_supported(rng):
    x = rng.uniform(-1, 1, (4000, 3)) * [1, 0.5, 0.02] @ ortho_group.rvs(3, random_state=0)
    model = hw.VAE(3, precision=6.0, **QUICK).fit(x)
    assert model.n_active_ == 1
    assert "one active unit misses" in unmet_premise(model)


def test_the_mmd_penalty_is_unbiased(rng):
    same = [mmd_terms(*rng.normal(size=(2, 2, 16))).mean() for _ in range(300)]
    assert abs(np.mean(same)) < 3 * np.std(same) / 300**0.5
    assert mmd_terms(rng.normal(2, 1, (2, 16)), rng.normal(size=(2, 16))).mean() > 0.1


@pytest.mark.parametrize(("f", "known"), [("kl", 0.5), ("hellinger", 0.235006), ("tv", 0.382925)])
def test_the_best_critic_attains_the_divergence(f, known, monkeypatch, rng):
    def best(self, scale, z):
        log_ratio = z[0] - 0.5
        return scale * jnp.asarray(
            1e3 * log_ratio if f == "tv" else 5 * np.arctanh(log_ratio.clip(-4.9, 4.9) / 5)
        )

    monkeypatch.setattr(Critic, "score", best)
    objective, noise = (
        WassersteinLoss(Dense(1, 1), FIXED_PRIORS["normal"], "", f, None, None),
        rng.normal(size=(1, 10**5)),
    )
    exact, poor = (objective.bound_terms(scale, noise + 1, noise).mean() for scale in (1, 1e-4))
    assert exact == pytest.approx(known, abs=0.015)
    assert poor < known / 2


@pytest.mark.parametrize("prior", [*FIXED_PRIORS.values(), Plateaus()])
def test_each_prior_samples_from_its_density(prior, rng):
    params, grid = prior.init(1, rng), np.linspace(-15, 15, 30_001)
    mass = np.cumsum(np.exp(log_prior(prior, params, grid[:, None], {}))) / 1000
    assert mass[-1] == pytest.approx(1, abs=1e-4)
    assert (
        kstest(prior.sample(params, 1, 20_000, rng)[0], lambda z: np.interp(z, grid, mass))[1]
        > 0.001
    )


@settings(max_examples=8)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 4), st.booleans())
def test_patches_join_to_the_image_they_were_cut_from(height, width, colours, first):
    coder = Patches((height, width, colours), first, 2)
    x = np.arange(height * width * colours * 2, dtype=np.float32).reshape(-1, 2)
    np.testing.assert_array_equal(jax.jit(lambda x: coder._joined(coder._cut(x)))(x), x)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (hw.VAE(4), X, "at most 3"),
        (hw.VAE(prior="gauss"), X, "choices are"),
        (hw.VAE(precision=1e30), X, "data's own units"),
        (hw.VAE(precision=(1, 2, 3)), X, "first, last"),
        (hw.VAE(prior="conditional"), X, "auxiliary"),
        (hw.VAE(network="image"), X, "needs images"),
        (hw.VAE(), np.ones((2000, 3)), "constant"),
        (hw.VAE(), np.zeros((9, 8, 8, 8)), "up to 4 colours"),
        (hw.VAE(), np.zeros((3, 300, 300)), "at most 65,536"),
        (hw.VAE(), np.full((3, 8, 8), np.nan), "image 0"),
        (hw.VAE(), [np.zeros((8, 8)), np.zeros((9, 8))], "differ in size"),
        (hw.VAE(), np.zeros((0, 8, 8)), "no images"),
        (hw.WAE(penalty="adversarial", f=lambda x: abs(x - 1)), X, "no gradient"),
        (hw.WAE(f="kl"), X, "MMD is no f-divergence"),
        (hw.WAE(penalty="ram-mc", f=lambda x: 1 - x * x), X, "convex"),
    ],
)
def test_bad_input_is_named_and_leaves_no_fit(model, data, message):
    with pytest.raises(hw.InputError, match=message):
        model.fit(data)
    assert not model.__sklearn_is_fitted__()
