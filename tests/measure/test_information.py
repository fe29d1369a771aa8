from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import headwater as hw
from headwater import measure
from headwater.measure import Mixture
from headwater.measure import _information as information
from headwater.measure._mixture.monte_carlo import MonteCarlo
from headwater.measure._mixture.priors import PriorDensity

quiet = pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")


def test_two_points_through_unit_noise():
    q = Mixture([[-1.0], [1.0]], std=1)
    options = {"population": False, "target_stderr": 0.001, "random_state": 0}
    assert measure.mutual_information(q, **options).value == pytest.approx(0.336831, abs=0.004)
    assert measure.entropy(q, **options).value == pytest.approx(0.336831 + 1.418939, abs=0.004)


def test_a_single_correlated_gaussian():
    found = measure.total_correlation(Mixture([[0, 0]], cov=[[1, 0.8], [0.8, 1]]), random_state=0)
    assert abs(found.value + np.log(0.36) / 2) < 4 * found.stderr < 0.04


@pytest.mark.slow
@pytest.mark.parametrize(("d", "noise", "width"), [(3, 0.5, 0.4), (6, 0.05, np.inf)])
def test_intervals_cover_a_gaussian_population(d, noise, width):
    covered = np.zeros(4)
    for seed in range(25):
        code = hw.datasets.linear_encoder(d, noise=noise, random_state=seed)
        q, var = Mixture(code.mean, logvar=code.logvar), np.diag(code.true_cov)
        by_dimension = partial(information.measure_dimension_wise_kl, prior=PriorDensity(q, None))
        log_det = np.linalg.slogdet(code.true_cov)[1]
        truths = {
            information.measure_entropy: (log_det + d * np.log(2 * np.pi * np.e)) / 2,
            information.measure_mutual_information: log_det / 2 - d * np.log(noise),
            information.measure_total_correlation: (np.log(var).sum() - log_det) / 2,
            by_dimension: (var + code.true_mean**2 - 1 - np.log(var)).sum() / 2,
        }
        mc = MonteCarlo(q, 1000, True, seed)  # the draws that each would make for itself
        for k, (estimator, truth) in enumerate(truths.items()):
            low, high = estimator(mc).interval
            covered[k] += low <= truth <= high < low + width
    assert (covered >= 22).all()


@pytest.mark.slow
@quiet
@given(st.integers(1, 60), st.integers(1, 4), st.integers(0, 999))
def test_the_split_adds_up_to_the_closed_form(n, d, seed):
    rng = np.random.default_rng(seed)
    mean, logvar, weights = rng.normal(size=(n, d)), rng.uniform(-6, 1, (n, d)), rng.random(n)
    split = measure.kl_split(
        Mixture(mean, logvar=logvar, weights=weights), n_samples=200, random_state=0
    )
    exact = np.average((mean**2 + np.exp(logvar) - 1 - logvar).sum(axis=1) / 2, weights=weights)
    parts = split.mutual_information, split.total_correlation, split.dimension_wise_kl
    assert split.total.value == pytest.approx(exact)
    assert sum(part.value for part in parts) == pytest.approx(exact)
    assert sum(e.value for e in parts[2].dimensions) == pytest.approx(parts[2].value, abs=1e-4)


def test_the_splits_standard_error_is_the_scatter_of_its_values():
    q = Mixture([[1.0, -2.0]], cov=[[0.5, 0.1], [0.1, 0.5]])
    parts = [
        measure.kl_split(q, n_samples=200, random_state=k).dimension_wise_kl for k in range(40)
    ]
    scatter = np.std([part.value for part in parts])
    assert np.mean([part.stderr for part in parts]) == pytest.approx(scatter, rel=0.3)


@quiet
def test_the_split_under_other_priors(rng):
    q = Mixture(rng.normal(size=(200, 2)), std=0.5)
    total, *parts = vars(measure.kl_split(q, prior=stats.laplace(), random_state=0)).values()
    assert sum(part.value for part in parts) == pytest.approx(total.value)
    with pytest.raises(hw.InputError, match="independent coordinates"):
        measure.kl_split(q, prior=Mixture([[0, 0]], cov=[[1, 0.5], [0.5, 1]]))


@pytest.mark.slow
def test_the_ceiling_and_lack_of_overlap_are_put_in_words(rng):
    q = Mixture(rng.normal(size=(500, 16)), std=0.05)
    with pytest.warns(hw.HeadwaterWarning, match="barely overlap|ceiling"):
        found, correlation = measure.mutual_information(q), measure.total_correlation(q)
    assert found.value == pytest.approx(np.log(500))
    assert "ceiling of log N = 6.21" in str(found)
    assert correlation.interval[0] == 0


def test_active_units(rng):
    found = measure.active_units(Mixture(rng.normal(size=(400, 4)) * [1, 0.5, 0.1, 0.01], std=1))
    assert found.interval == (2, 3)
    assert found.dimensions[1].value == pytest.approx(0.25, rel=0.2)
