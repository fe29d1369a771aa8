import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import headwater as hw
from headwater.measure import Mixture, curve, divergence, gaussian_divergence
from headwater.measure._generators import make_generator

quiet = pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")

GRID = np.linspace(-12, 12, 48_001)
Q = Mixture([[-1.0], [0.5], [1.5]], std=[[0.5], [0.9], [0.6]], weights=[1, 2, 1])
DENSITY = stats.norm.pdf(GRID[:, None], [-1, 0.5, 1.5], [0.5, 0.9, 0.6]) @ [0.25, 0.5, 0.25]


def beta(b):
    return lambda x: ((1 + x**b) ** (1 / b) - 2 ** (1 / b - 1) * (1 + x)) / (1 - 1 / b)


def js(x):
    return (x * np.log(x) + (1 + x) * np.log(2 / (1 + x))) / 2


def triangular(x):
    return (x - 1) ** 2 / (x + 1) + 3 * (x - 1)


CASES = {
    "kl": ({"f": "kl"}, lambda x: x * np.log(x)),
    "tv": ({"f": "tv"}, lambda x: np.abs(x - 1) / 2),
    "chi2": ({"f": "chi2"}, lambda x: (x - 1) ** 2),
    "hellinger": ({"f": "hellinger"}, lambda x: (np.sqrt(x) - 1) ** 2),
    "js": ({"f": "js"}, js),
    "alpha": ({"f": "alpha", "alpha": -0.4}, lambda x: 4 / (1 - 0.16) * (1 - x**0.3)),
    "beta 0.7": ({"f": "beta", "beta": 0.7}, beta(0.7)),
    "beta 1": ({"f": "beta", "beta": 1}, lambda x: 2 * js(x)),
    "beta 3": ({"f": "beta", "beta": 3}, beta(3)),
    "own": ({"f": triangular}, triangular),
}


def quadrature(f, prior):
    return np.trapezoid(f(DENSITY / prior) * prior, GRID)


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("proposal", ["auto", "mixture", "prior", "blend"])
@pytest.mark.parametrize("case", CASES)
def test_against_quadrature(case, proposal):
    options, f = CASES[case]
    options = options | {"proposal": proposal, "n_samples": 100_000, "population": False}
    found, true = divergence(Q, random_state=0, **options), quadrature(f, stats.norm.pdf(GRID))
    assert abs(found.value - true) < 4 * found.stderr < 0.15 * true


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (Mixture([[0.3]], cov=[[2.0]]), stats.norm(0.3, 2**0.5).pdf),
        (Mixture([[-1], [1]], std=1.2), lambda z: stats.norm.pdf([z - 1, z + 1], 0, 1.2).mean(0)),
        (stats.laplace(), stats.laplace.pdf),
        (stats.multivariate_normal([0], [[2]]), stats.norm(0, 2**0.5).pdf),
        (lambda z: stats.logistic.logpdf(z[:, 0]), stats.logistic.pdf),
    ],
)
@pytest.mark.parametrize("case", ["kl", "hellinger", "chi2"])
def test_any_prior(prior, density, case):
    found = divergence(Q, case, prior=prior, population=False, random_state=0)
    assert abs(found.value - quadrature(CASES[case][1], density(GRID))) < 4 * found.stderr < 0.1


@pytest.mark.slow
def test_a_pytorch_prior():
    torch = pytest.importorskip("torch")
    prior = torch.distributions.Laplace(0.0, 1.0)
    found = divergence(Q, "js", prior=prior, population=False, random_state=0)
    assert abs(found.value - quadrature(js, stats.laplace.pdf(GRID))) < 4 * found.stderr


@pytest.mark.parametrize(
    ("f", "value"), [("kl", 0.143841), ("chi2", 1 / 3), ("hellinger", 0.068148), ("js", 0.033822)]
)
def test_generators_on_two_coins(f, value):
    terms = make_generator(f, None, None).term(np.log([0.5, 0.5]), np.log([0.25, 0.75]))
    assert terms.sum() == pytest.approx(value, abs=1e-6)


@pytest.mark.slow
@given(st.sampled_from(list(CASES)), st.floats(-6, 6).filter(lambda r: abs(r) > 0.01))
def test_each_slope_is_its_generators_derivative(case, log_ratio):
    options = {"alpha": None, "beta": None} | CASES[case][0]
    f, around = make_generator(**options), log_ratio + np.array([-1e-4, 1e-4])
    numeric = np.diff(f.term(around, np.zeros(2))) / np.diff(np.exp(around))
    np.testing.assert_allclose(f.slope(np.array([log_ratio])), numeric, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("mean", "var", "values"),
    [(1, 1, (0.5, np.e - 1, 0.235006)), (0.5, 0.8, (0.136572, 0.257021, 0.074243))],
)
def test_closed_forms(mean, var, values):
    found = [
        gaussian_divergence(Mixture([[mean]], var=var), f).value
        for f in ("kl", "chi2", "hellinger")
    ]
    assert found == pytest.approx(values, abs=1e-6)


@given(st.integers(0, 999), st.sampled_from(["kl", "chi2", "hellinger"]))
def test_closed_forms_do_not_change_under_a_linear_map(seed, f):
    rng = np.random.default_rng(seed)
    mean, var, a = rng.normal(size=(1, 3)), rng.uniform(0.2, 1.5, 3), rng.normal(size=(3, 3))
    moved = Mixture(mean @ a.T + 1, cov=a * var @ a.T)
    found = gaussian_divergence(moved, f, prior=Mixture(np.ones((1, 3)), cov=a @ a.T))
    assert found.value == pytest.approx(
        gaussian_divergence(Mixture(mean, var=var), f).value, rel=1e-5
    )


@pytest.mark.slow
def test_far_apart_distributions_keep_their_digits():
    q = Mixture([[np.sqrt(4000)]], std=1)
    found = {f: divergence(q, f, random_state=0) for f in ("kl", "chi2", "hellinger", "tv", "js")}
    assert found["kl"].value == pytest.approx(2000, abs=3)
    assert found["chi2"].log_value == pytest.approx(4000, abs=0.01)
    assert found["hellinger"].log_gap == pytest.approx(np.log(2) - 500, abs=0.01)
    assert [found[f].value for f in ("hellinger", "tv", "js")] == pytest.approx([2, 1, np.log(2)])
    assert "exp(4000.0)" in str(found["chi2"])
    assert json.loads(json.dumps(found["chi2"].to_dict(), allow_nan=False))["value"] is None


@pytest.mark.parametrize(
    ("q", "options", "message"),
    [
        (Mixture([[0.0]], var=2.5), {"f": "chi2"}, "infinite.*twice"),
        (Q, {"prior": stats.uniform(-1, 2)}, "infinite.*prior has none"),
        (Mixture([[6.0]], var=1), {"proposal": "prior"}, "miss part of q"),
        (Mixture([[3.0]], var=1), {"f": "chi2", "proposal": "mixture"}, "variance may be infinite"),
        (Mixture([[40.0]], var=1), {"f": lambda x: x * np.log(x)}, "no longer evaluated"),
    ],
)
def test_unsafe_estimates_warn_and_give_no_upper_limit(q, options, message):
    with pytest.warns(hw.HeadwaterWarning, match=message):
        assert divergence(q, population=False, random_state=0, **options).interval[1] == np.inf


def encoded(seed, problem=hw.datasets.linear_encoder, **options):
    code = problem(random_state=seed, **options)
    return Mixture(code.mean, logvar=code.logvar), code


@pytest.mark.slow
@pytest.mark.parametrize(("d", "noise"), [(1, 0.5), (4, 0.05)])
def test_intervals_cover_the_population(d, noise):
    covered = dict.fromkeys(["kl", "hellinger", "chi2"], 0)
    for seed in range(20):
        q, code = encoded(seed, d=d, noise=noise)
        found = hw.measure.latent_space(
            q, list(covered), n_samples=1000, random_state=seed
        ).estimates
        for f in covered:
            true = gaussian_divergence(Mixture(code.true_mean[None], cov=code.true_cov), f).value
            covered[f] += found[f].interval[0] <= true <= found[f].interval[1]
    assert min(covered.values()) >= 18


@pytest.fixture
def _without_lower_limits(monkeypatch):
    """They take most of the time, and neither the value nor its error depends on them."""
    monkeypatch.setattr("headwater.measure._divergence._lower_limit", lambda *_: 0.0)


@pytest.mark.slow
@quiet
@pytest.mark.usefixtures("_without_lower_limits")
@pytest.mark.parametrize("f", ["kl", "js", "tv"])
@pytest.mark.parametrize(("rows", "draws"), [(100, 4000), (3000, 400)])
def test_the_standard_error_is_the_spread_over_data_and_draws(rng, f, rows, draws):
    found = [
        divergence(
            Mixture(rng.normal(1, 0.8, (rows, 1)), std=0.5), f, n_samples=draws, random_state=k
        )
        for k in range(60)
    ]
    assert np.std([e.value for e in found]) == pytest.approx(
        np.mean([e.stderr for e in found]), rel=0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize("problem", [hw.datasets.linear_encoder, hw.datasets.clustered_encoder])
def test_the_lower_limit_stays_useful_without_overlap(problem):
    q, code = encoded(0, problem, d=16, n=2000, noise=0.1)
    with pytest.warns(hw.HeadwaterWarning, match="barely overlap"):
        found = divergence(q, random_state=0)
    assert code.kl - 0.7 < found.interval[0] < code.kl < found.value - 2


@pytest.mark.slow
@quiet
@pytest.mark.usefixtures("_without_lower_limits")
def test_weights_that_follow_the_values_widen_the_error(rng):
    rows = rng.normal(size=(100, 1000, 1))
    mixtures = (Mixture(0.8 * x, std=0.6, weights=np.exp(0.7 * x[:, 0])) for x in rows)
    found = [divergence(q, n_samples=4000, random_state=rng) for q in mixtures]
    spread = np.std([e.value for e in found])
    assert np.mean([e.stderr for e in found]) == pytest.approx(spread, rel=0.2)


@pytest.mark.slow
def test_pytorch_priors_of_every_shape():
    torch = pytest.importorskip("torch")
    laws, q = torch.distributions, Mixture([[0.5, 0.0]], std=1)
    normal = laws.Normal(torch.zeros(2), torch.ones(2))
    flow = laws.TransformedDistribution(normal, [laws.AffineTransform(0.0, 1.0)])
    for prior in (laws.Independent(normal, 1), normal.log_prob, flow):
        assert divergence(q, prior=prior, random_state=0).value == pytest.approx(0.125, abs=0.02)
    assert 0 < divergence(q, "js", prior=laws.Uniform(-2.0, 2.0), random_state=0).value < 0.3


@pytest.mark.slow
def test_sampling_until_a_target():
    found = divergence(Q, population=False, target_stderr=0.001, random_state=0)
    assert found.stderr <= 0.001 < divergence(Q, population=False, random_state=0).stderr
    with pytest.warns(hw.HeadwaterWarning, match="Encode more rows"):
        divergence(encoded(0)[0], target_stderr=1e-4, random_state=0)


@pytest.mark.slow
def test_the_curve_falls_towards_the_truth():
    q, code = encoded(0, d=8, n=2000)
    found = curve(q, sizes=[10, 100, 2000], random_state=0)
    values = [estimate.value for estimate in found.estimates]
    assert values[0] > values[1] > values[2] == pytest.approx(code.kl, abs=0.15)
    assert list(hw.plot.curve(found).axes[0].lines[0].get_ydata()) == values


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"f": "helinger"}, "Did you mean 'hellinger'"),
        ({"f": "alpha", "alpha": 1}, "between -1 and 1"),
        ({"beta": 2}, "goes with"),
        ({"f": lambda x: x**2 - 2 * x}, r"f\(1\) is -1"),
        ({"f": np.log}, "convex"),
        ({"prior": Mixture([[0, 0]], std=1)}, "2 dimensions"),
        ({"prior": lambda z: z.sum()}, "one number a point"),
        ({"prior": stats.norm.logpdf, "proposal": "blend"}, "no sample"),
        ({"prior": lambda z: -(z**2).sum(1) / 2}, "normalising constant"),
        ({"n_samples": 10**9}, "limit"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(hw.InputError, match=message):
        divergence(Q, **options)
