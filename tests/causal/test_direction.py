import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import headwater as hw
from benchmarks.causal.pairs import draw_pair
from headwater.causal import direction
from headwater.measure.independence import entropy, hsic, negentropy, negentropy_gradient

METHODS = ("auto", "additive", "location-scale", "post-nonlinear", "igci")


def test_the_independence_test_holds_its_level_and_sees_more_than_means(rng):
    first, second = rng.exponential(size=(300, 60)), rng.poisson(1, size=(300, 60))
    p_values = hsic(first, second).p_value
    assert (p_values < 0.05).mean() == pytest.approx(0.05, abs=0.012)
    assert (p_values < 0.005).mean() == pytest.approx(0.005, abs=0.004)
    x = rng.normal(size=(500, 1))
    assert hsic(x, x * rng.normal(size=(500, 1))).p_value[0, 0] < 1e-6


@pytest.mark.parametrize("distribution", [stats.norm(3, 2), stats.uniform(0, 5), stats.gamma(3)])
def test_entropy_matches_the_closed_form(distribution):
    assert entropy(distribution.rvs(20_000, random_state=0)) == pytest.approx(
        distribution.entropy(), abs=0.02
    )


def test_negentropy_and_its_gradient(rng):
    assert negentropy(stats.zscore(rng.normal(size=50_000))) == pytest.approx(0, abs=1e-3)
    # Two blurred points far apart have the entropy of the blur, and one bit.
    assert negentropy(np.tile([-1.0, 1.0], 50)) == pytest.approx(np.log(1.09 / 0.36) / 2, abs=0.01)
    values = np.sort(stats.zscore(rng.exponential(size=40)))
    numeric = optimize.approx_fprime(values, negentropy)
    np.testing.assert_allclose(negentropy_gradient(values)[1:], numeric[1:], atol=1e-5)


@pytest.mark.slow
@settings(max_examples=5, deadline=None)
@given(st.integers(10**6, 10**7), st.sampled_from(METHODS))
def test_swapping_negates_the_score_and_units_and_row_order_do_not_matter(seed, method):
    x, y = (column[:200] for column in draw_pair(seed)[1:])
    forward, backward = direction(x, y, method), direction(y, x, method)
    assert forward.score == -backward.score
    assert (forward.verdict == "undecided") == (backward.verdict == "undecided")
    moved = direction(7 - 1e6 * x[::-1], 1e-9 * y[::-1], method)
    assert moved.score == pytest.approx(forward.score, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "cause", "effect"),
    [
        ("additive", "uniform(-2, 2)", "x + uniform(-2, 2)"),
        ("additive", "normal(0, 1)", "x + x**3 + normal(0, 1)"),
        ("location-scale", "normal(0, 1)", "sin(2*x) + (0.1 + sigmoid(2*x))*normal(0, 1)"),
        ("post-nonlinear", "uniform(-2, 2)", "exp(0.5*(x**2 + x + uniform(-1, 1)))"),
    ],
)
def test_each_method_and_the_default_decide_that_methods_own_model(method, cause, effect):
    data = hw.causal.SEM({"x": cause, "y": effect}).sample(1500, random_state=0)
    assert direction(data.x, data.y, method).verdict == "x causes y"
    assert direction(data.y, data.x).verdict == "y causes x"


def test_without_noise_only_igci_decides(rng):
    x = rng.uniform(size=3000)
    result = direction(x, np.exp(3 * x), "igci")
    assert result.verdict == "x causes y"
    # Minus the mean log slope, once both are scaled to [0, 1].
    assert result.score == pytest.approx(np.log(np.expm1(3) / 3) - 1.5, abs=0.03)
    default = direction(x, np.exp(3 * x))
    assert (default.verdict, default.score > 0) == ("undecided", True)


@pytest.mark.parametrize("method", METHODS)
def test_a_linear_gaussian_pair_is_undecided(method, rng):
    for rows, slope in ((100, 3), (1000, 0.5)):
        x = rng.normal(size=rows)
        assert direction(x, slope * x + rng.normal(size=rows), method).verdict == "undecided"


def test_a_curved_sensor_on_a_gaussian_pair_decides_nothing(rng):
    x, noise = rng.normal(size=(2, 1000))
    assert "curved sensor" in direction(x, np.tanh(0.7 * (x + noise))).reason
    assert "codes for missing" in direction(x, np.where(noise > 2, -999, x + noise)).reason


def test_other_pairs_that_cannot_be_told(rng):
    x = rng.uniform(size=400)
    for y, reason in (
        (rng.exponential(size=400), "no dependence"),
        (3 * x + 1, "exact linear"),
        (x + rng.normal(0, 0.3, 400) > 0.5, "only 2 values"),
        (np.maximum(x + rng.normal(0, 0.3, 400), 0.3), "floor or ceiling"),
    ):
        result = direction(x, y)
        assert result.verdict == "undecided"
        assert reason in result.reason
        assert abs(result.score) <= 1
    assert direction(x, x).score == 0


@pytest.mark.slow
def test_the_default_is_mostly_right_on_varied_pairs():
    results = [direction(*(c[:500] for c in draw_pair(k)[1:])) for k in range(200_000, 200_022)]
    assert np.mean([result.score > 0 for result in results]) > 0.65
    assert sum(result.verdict == "y causes x" for result in results) <= 1


def test_long_pairs_are_thinned_and_bad_ones_refused(rng):
    x = rng.uniform(size=20_000)
    result = direction(x[:, None], x + rng.uniform(size=20_000))
    assert (result.rows, result.verdict) == (5000, "x causes y")
    for args, message in (
        ((x, x[1:]), "20,000 values and y has 19,999"),
        ((x[:9], x[:9]), "at least 30"),
        ((x, np.ones_like(x)), "y is constant"),
        ((x.reshape(-1, 2), x), "one column"),
        ((x, np.where(x > 0.5, np.nan, x)), "missing value"),
        ((pd.Series(x), pd.Series(x)[::-1]), "different indexes"),
        ((x, x, "aditive"), "Did you mean 'additive'"),
    ):
        with pytest.raises(hw.InputError, match=message):
            direction(*args)


def test_unrelated_time_series_are_undecided_and_sorted_rows_are_not(rng):
    for _ in range(4):
        assert direction(*rng.normal(size=(2, 600)).cumsum(axis=1)).verdict == "undecided"
    x = rng.normal(size=600)
    y = x**3 + rng.uniform(-2, 2, 600)
    for order in (x.argsort(), y.argsort(), x.round().argsort()):
        assert direction(x[order], y[order]).verdict == "x causes y"


@pytest.mark.slow
def test_an_effect_that_is_rounded_or_coded_as_missing_is_not_called_the_cause(rng):
    for _ in range(4):
        x, noise = rng.normal(size=(2, 600))
        for y in (np.round(x + 0.2 * noise), (x + noise) * (rng.random(600) > 0.15)):
            assert direction(x, y).verdict == "undecided"
