import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import rbf_kernel

import headwater as hw
from headwater.measure import classifier_divergence, mmd


@given(st.integers(4, 30), st.integers(4, 30), st.integers(0, 999))
def test_mmd_is_the_unbiased_statistic(m, n, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(m, 2)), rng.normal(1, size=(n, 2))
    within = sum((rbf_kernel(z, gamma=0.125).sum() - k) / (k * k - k) for z, k in ((x, m), (y, n)))
    expected = within - 2 * rbf_kernel(x, y, gamma=0.125).mean()
    assert mmd(x + 1e6, y + 1e6, bandwidth=2, n_permutations=3).value == pytest.approx(
        expected, abs=1e-8
    )


@pytest.mark.slow
def test_the_permutation_test_has_its_level_and_power(rng):
    def p_values(shift):
        draws = ((rng.normal(shift, size=(60, 2)), rng.normal(size=(40, 2))) for _ in range(200))
        return np.array([mmd(x, y, n_permutations=99, random_state=rng).p_value for x, y in draws])

    assert 0.01 <= (p_values(0) <= 0.05).mean() <= 0.1
    assert (p_values(0.7) <= 0.05).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("f", "true"), [("kl", 0.5), ("hellinger", 0.235006), ("tv", 0.382925)])
def test_the_classifier_bound_is_close_from_below(rng, f, true):
    found = classifier_divergence(
        rng.normal(1, size=3000), rng.normal(size=6000), f, random_state=0
    )
    assert 0.6 * true < found.interval[0] < true
    assert found.value == pytest.approx(true, abs=0.06)
    np.testing.assert_allclose(found.log_ratio([-0.5, 0.5, 1.5]), [-1, 0, 1], atol=0.2)


@pytest.mark.slow
def test_equal_and_disjoint_samples(rng):
    x, y = rng.normal(size=(2, 500, 8))
    assert classifier_divergence(x, y, random_state=0).interval == (0, np.inf)
    with pytest.warns(hw.HeadwaterWarning, match="capped"):
        assert 2 < classifier_divergence(x + 20, y, random_state=0).value < np.log(500)


def matched_distance(x, y, p=2):
    cost = cdist(x, y) ** p
    return cost[linear_sum_assignment(cost)].mean() ** (1 / p)


@pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
@given(st.integers(0, 15), st.integers(1, 20), st.sampled_from([1, 2, 6]), st.integers(1, 2))
def test_far_rows_in_both_samples_pair_off_exactly(digits, count, p, repeats):
    pytest.importorskip("ot")
    x, y = np.random.default_rng(digits).normal([[[0]], [[2]]], size=(2, 40, 2))
    expected = matched_distance(x[count:], y[count:], p) * (1 - count / 40) ** (1 / p)
    x[:count] = y[:count] = 1e3 * 10.0**digits
    result = hw.measure.wasserstein(x, np.tile(y, (repeats, 1)), p=p, random_state=0)
    assert result.value == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_thinning_keeps_far_rows_at_their_share(seed):
    pytest.importorskip("ot")
    x, y = np.random.default_rng(seed).normal([[[0]], [[2]]], size=(2, 400, 1))
    x[0] = y[0] = 99_999_999
    with pytest.warns(hw.HeadwaterWarning) as raised:
        both, one = (hw.measure.wasserstein(x, z, max_rows=200, random_state=0) for z in (y, y[1:]))
    assert both.value == pytest.approx(2, abs=0.3)
    assert one.value == pytest.approx(99_999_999 / 20, rel=1e-4)
    assert "1 row of the first sample and 0 of the second lie far" in str(raised[-1].message)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
@pytest.mark.parametrize("use", ["decoder", "method", "prior", "posterior", "loss"])
def test_every_measure_runs_a_network_as_at_inference_and_leaves_it_alone(rng, use):
    torch = pytest.importorskip("torch")
    nn, m, mean = torch.nn, hw.measure, rng.normal(size=(50, 2))
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))
    q, few = m.Mixture(mean, std=0.5), {"n_samples": 100, "random_state": 0}

    def log_density(z):
        return -network(torch.as_tensor(z).float()).square() / 2 - 3

    def sample(rows, _):
        return network(torch.tensor(mean[rows]).float()) + torch.randn(len(rows), 2)

    measure = {
        "decoder": lambda: m.wasserstein_bound(mean, q, network, random_state=0),
        "method": lambda: m.wasserstein_bound(mean, q, network.forward, random_state=0),
        "prior": lambda: m.divergence(q, prior=log_density, **few),
        "posterior": lambda: m.entropy(
            m.Mixture.from_functions(lambda z: log_density(z)[:, [0] * 50], sample, 50), **few
        ),
        "loss": lambda: m.divergence_loss(
            *torch.tensor(np.stack([mean, mean])), prior=log_density, noise=mean
        ).detach(),
    }[use]
    before, state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    value = float(measure())
    assert network.training
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    network.eval()
    torch.rand(1)
    assert float(measure()) == value
