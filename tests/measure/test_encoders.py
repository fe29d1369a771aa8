import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import headwater as hw
from headwater.kernels.mixture import condense
from headwater.measure import Mixture, divergence, rates

pytestmark = pytest.mark.filterwarnings("ignore:.*(rely on the interval|is rough|dominate|ceiling)")
FEW = {"n_samples": 2000, "random_state": 0}


def located(law, mean, **options):
    def log_prob(z):
        return law.logpdf(z[:, None] - mean)

    def sample(rows, rng):
        return mean[rows] + law.rvs(size=mean[rows].shape, random_state=rng)

    return Mixture.from_functions(log_prob, sample, len(mean), **options)


@pytest.fixture(scope="module")
def laws():
    return pytest.importorskip("torch").distributions


def tensor(values):
    return pytest.importorskip("torch").tensor(values)


@pytest.mark.parametrize("f", ["kl", "tv", "hellinger"])
def test_a_laplace_mixture_agrees_with_quadrature(f):
    mean, law, weights = np.array([[-1.0], [0.5]]), stats.laplace(scale=0.4), [0.3, 0.7]
    z = np.linspace(-15, 15, 30001)
    q, p = law.pdf(z[:, None] - mean[:, 0]) @ weights, stats.norm.pdf(z)
    terms = {"kl": q * np.log(q / p), "tv": abs(q - p) / 2, "hellinger": (q**0.5 - p**0.5) ** 2}
    found = divergence(located(law, mean, weights=weights), f, population=False, random_state=0)
    assert found.value == pytest.approx(integrate.trapezoid(terms[f], z), abs=4 * found.stderr)
    assert found.stderr < 0.02


@pytest.mark.parametrize(
    ("f", "true"), [("js", 0.75 * math.log(4 / 3)), ("tv", 0.5), ("kl", math.log(2))]
)
def test_posteriors_of_bounded_support(f, true):
    q = located(stats.uniform(0, 0.5), np.array([[0.0], [0.5]]))
    found = divergence(q, f, prior=stats.uniform(0, 2), population=False, **FEW)
    assert found.value == pytest.approx(true, abs=0.02)


@pytest.mark.slow
def test_functions_give_what_the_kernels_give(rng):
    mean, points = rng.normal(size=(200, 3)), rng.normal(size=(50, 3))
    general, fast = located(stats.norm(scale=0.5), mean), Mixture(mean, std=0.5)
    for method in ("log_prob", "marginal_log_prob"):
        found, true = (getattr(q, method)(points, leave_out=range(50)) for q in (general, fast))
        np.testing.assert_allclose(found, true, atol=1e-4)
    split, known = (hw.measure.kl_split(q, **FEW) for q in (general, fast))
    assert split.total_correlation.value == pytest.approx(known.total_correlation.value, abs=0.06)
    assert hw.measure.curve(general, sizes=[20, 200], **FEW).estimates[1].value > 0


def test_tails_that_no_draw_reaches_make_it_infinite(rng):
    mean = rng.normal(size=(50, 2))
    with pytest.warns(hw.HeadwaterWarning, match="tails are too heavy"):
        assert divergence(located(stats.laplace(scale=0.1), mean), "chi2", **FEW).value == math.inf
    with pytest.warns(hw.HeadwaterWarning, match="tails are too heavy"):
        assert divergence(located(stats.t(2, scale=0.1), mean), **FEW).value == math.inf
    assert divergence(located(stats.t(5, scale=0.1), mean), **FEW).value < 5


def test_a_forgotten_constant_is_noticed(rng):
    mean = rng.normal(size=(20, 2))
    with pytest.warns(hw.HeadwaterWarning, match=r"density is (5\.|6\.|7\.)"):
        Mixture.from_functions(
            lambda z: -((z[:, None] - mean) ** 2).sum(2) / 2,
            lambda rows, rng: rng.normal(mean[rows]),
            20,
        )
    with pytest.raises(hw.InputError, match=r"has shape \(2,\).*\(2, 20\)"):
        Mixture.from_functions(lambda z: z.sum(1), lambda rows, rng: rng.normal(mean[rows]), 20)


@pytest.mark.parametrize("one_hot", [False, True])
def test_categories_against_the_uniform_prior(laws, rng, one_hot):
    chances = rng.dirichlet([0.5, 0.2, 0.1], (300, 2))
    q = (laws.OneHotCategorical if one_hot else laws.Categorical)(tensor(chances))
    joint = chances[:, 0].T @ chances[:, 1] / 300
    found = divergence(q, **FEW)
    assert found.value == pytest.approx(stats.entropy(joint.ravel(), np.ones(9)), abs=0.06)
    assert found.interval[0] < 2 * stats.entropy([5, 2, 1], np.ones(3)) < found.interval[1]
    information = special.entr(joint).sum() - special.entr(chances).sum() / 300
    assert hw.measure.mutual_information(q, **FEW).value == pytest.approx(information, abs=0.06)
    with pytest.raises(hw.InputError, match="prior is continuous and the posteriors are discrete"):
        divergence(q, prior=stats.norm())


@pytest.mark.slow
def test_a_flow_leaves_the_divergence_as_it_is(laws):
    code = hw.datasets.linear_encoder(2, 300, random_state=0)

    def bent(mean, std):
        base = laws.Independent(laws.Normal(tensor(mean), std), 1)
        return laws.TransformedDistribution(base, [laws.ExpTransform(), laws.AffineTransform(1, 2)])

    found = divergence(bent(code.mean, 0.5), prior=bent(np.zeros(2), 1.0), **FEW)
    plain = divergence(laws.Normal(tensor(code.mean), 0.5), **FEW)
    assert found.value == pytest.approx(plain.value, abs=0.08)
    assert found.interval[0] < code.kl < found.interval[1]
    outside = Mixture.from_distribution(bent(code.mean, 0.5)).log_prob([[0.5, 2], [2, 2]])
    assert outside[0] == -np.inf < outside[1]
    with pytest.raises(hw.InputError, match="only a joint"):
        hw.measure.total_correlation(bent(code.mean, 0.5))


def test_no_gaussian_is_fitted_on_a_simplex(laws, rng):
    q = laws.Dirichlet(tensor(1 + 200 * rng.dirichlet(np.ones(4), 100)))
    with pytest.raises(hw.InputError, match="lie on a surface"):
        divergence(q)
    assert divergence(q, prior=laws.Dirichlet(tensor(np.ones(4))), **FEW).interval[0] < 0.1


@pytest.mark.parametrize(
    ("var", "bias", "spread"),
    [(0.8, "holds", "holds"), (1.5, "fails", "holds"), (2.1, "fails", "fails")],
)
def test_the_conditions_of_the_rates(rng, var, bias, spread):
    found = rates(Mixture(rng.uniform(-0.5, 0.5, (500, 1)), var=var), "chi2")
    assert (found.bias_condition, found.concentration_condition) == (bias, spread)
    assert found.bias == ("N^(-1)" if bias == "holds" else None)


def test_the_constants_of_the_rates_and_their_doubts(rng):
    z = np.linspace(-20, 20, 4001)
    fourth = integrate.trapezoid(
        np.exp(4 * stats.norm.logpdf(z, 0.5, 0.9) - 3 * stats.norm.logpdf(z)), z
    )
    assert rates(Mixture([[0.5]], std=0.9)).log_fourth_moment == pytest.approx(math.log(fourth))
    unbounded = rates(Mixture(rng.normal(size=(2000, 2)), std=0.5))
    assert unbounded.bias_condition == unbounded.concentration_condition == "doubtful"
    laplace = located(stats.laplace(scale=1.5), rng.uniform(size=(20, 2)))
    found = rates(laplace, prior=stats.laplace())  # 4 / 1.5 < 3, but 2 / 1.5 > 1
    assert (found.bias_condition, found.concentration_condition) == ("fails", "holds")


@given(st.floats(-3, 0), st.floats(0, 6), st.integers(0, 999))
def test_condensing_keeps_the_density(low, span, seed):
    rng = np.random.default_rng(seed)
    mean, std = rng.normal(size=4000), np.exp(rng.uniform(low, low + span, 4000))
    weights, z = rng.dirichlet(np.full(4000, 0.1)), rng.uniform(-4, 4, (30, 1))
    centres, widths, masses = condense(mean, std, weights)
    assert len(masses) < 2000
    found, true = (
        stats.norm.pdf(z, centres, widths) @ masses,
        stats.norm.pdf(z, mean, std) @ weights,
    )
    np.testing.assert_allclose(found, true, rtol=3e-5, atol=1e-10)


def test_condensed_marginals_are_exact_far_out(rng):
    mean, std = rng.normal(size=(3000, 1)), rng.uniform(0.1, 0.3, (3000, 1))
    z = np.linspace(-12, 12, 200)[:, None]
    true = special.logsumexp(stats.norm.logpdf(z, mean.T, std.T), axis=1) - math.log(3000)
    found = Mixture(mean, std=std).marginal_log_prob(z)[:, 0]
    np.testing.assert_allclose(found, true, atol=1e-4, rtol=1e-5)


@pytest.mark.slow
def test_few_controlled_draws_are_as_precise_as_many(rng):
    q = Mixture(rng.normal(size=(4000, 64)), logvar=rng.uniform(-6, 0, (4000, 64)))
    few = hw.measure.total_correlation(q, random_state=0)
    many = hw.measure.kl_split(q, random_state=0).total_correlation
    assert few.n_samples == 500
    assert few.value == pytest.approx(many.value, abs=0.05)
    assert few.interval[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_the_loss_allows_for_the_size_of_the_data_set(rng, library):
    convert = pytest.importorskip(library).asarray
    measure = hw.measure.total_correlation_loss
    if library != "torch":
        measure = pytest.importorskip("jax").jit(measure, static_argnames="dataset_size")
    mean = rng.normal(size=(20, 32, 1)) + 0.5 * rng.normal(size=(20, 32, 4))
    truth = -np.linalg.slogdet((np.ones((4, 4)) + 0.29 * np.eye(4)) / 1.29)[1] / 2
    logvar = convert(np.full((32, 4), np.log(0.04)))

    def loss(**options):
        batches = zip(mean, rng.normal(size=mean.shape), strict=True)
        return np.mean([float(measure(convert(m), logvar, noise=e, **options)) for m, e in batches])

    assert abs(loss(dataset_size=50_000) - truth) < (loss() - truth) / 3
    with pytest.raises(hw.InputError, match="dataset_size is 8.*at least 32"):
        loss(dataset_size=8)


@pytest.mark.slow
def test_wasserstein_brackets_the_closed_form(rng):
    pytest.importorskip("ot")
    x, y = rng.normal(size=(600, 2)), 2 * rng.normal(size=(500, 2)) + [3, 0]
    found, truth = hw.measure.wasserstein(1e6 * x, 1e6 * y, random_state=0), 1e6 * math.sqrt(11)
    assert found.value == pytest.approx(truth, rel=0.06)
    assert 0.8 * truth < found.interval[0] < truth < found.interval[1]
    line = hw.measure.wasserstein(x[:, 0], y[:, 0], p=1).value
    assert line == pytest.approx(stats.wasserstein_distance(x[:, 0], y[:, 0]))
    same = hw.measure.wasserstein(*rng.normal(size=(2, 300, 20)), random_state=0)
    assert same.interval[0] == 0
    assert same.value == pytest.approx(same.floor, rel=0.1)
    assert "largely bias" in same.notes[0]


def test_the_bound_from_reconstruction_and_latent_divergence(rng):
    x = rng.normal(size=(1000, 2)) * [3, 1] + [1.5, 0]
    q = Mixture(x / [3, 1], std=0.1)
    with pytest.warns(hw.HeadwaterWarning, match="steepest slope seen is 3"):
        found = hw.measure.wasserstein_bound(x, q, lambda z: z * [3, 1], random_state=0)
    assert found.reconstruction == pytest.approx(0.1 * math.sqrt(10), rel=0.06)
    assert 1.5 < found.value < 3.2


def test_a_saturating_transform_is_named():
    torch = pytest.importorskip("torch")
    laws, means = torch.distributions, torch.linspace(-1, 1, 100)[:, None]

    def squashed(size):
        return laws.TransformedDistribution(laws.Normal(size * means, 0.6), laws.TanhTransform(1))

    assert hw.measure.mutual_information(squashed(1), n_samples=200, random_state=0).value > 0
    with pytest.raises(hw.InputError, match="Pass their base_dist"):
        hw.measure.mutual_information(squashed(12))
