"""`check(max_error=...)`: "within" needs a whole ω, and "beyond" a sure gap."""

import math

import numpy as np
import pytest
from scipy import stats

import headwater as hw
from headwater.causal import SEM, Transformation, check, read_problem
from tests.causal.random_problems import nonlinear_pair
from tests.causal.test_check import CASES

N = "normal(0, 1)"


def pair(micro, macro, allowed=("do()",), omega=None, root=N, **ranges):
    models = (SEM({"X": root, "Y": y}, None, allowed, ranges=ranges) for y in (micro, macro))
    return Transformation(*models, {"X": "X", "Y": "Y"}, omega)


def answers(problem, *limits, **options):
    results = [check(problem, max_error=limit, **options) for limit in limits]
    assert {result.verdict for result in results} == {check(problem, **options).verdict}
    return [result.within for result in results]


def test_an_exact_pair_is_within_any_error_and_an_inexact_one_stays_inexact():
    assert answers(pair(f"X + {N}", f"X - {N}"), 0) == [True]
    result = check(pair(N, "normal(0, 1.00000001)"), max_error=1)
    assert (result.verdict, result.within) == ("not exact", True)
    assert result.summary.startswith("Not exact. The error")
    assert answers(pair(N, "normal(0, 1.00000001)"), 0) == [False]
    assert check(pair(N, N)).within is None
    with pytest.raises(hw.InputError, match="max_error is -1"):
        check(pair(N, N), max_error=-1)


def test_total_variation_is_known_exactly():
    problem = pair("bernoulli(0.5)", "bernoulli(0.6)", ["do()", "do(X=1)"], root="bernoulli(0.5)")
    assert answers(problem, 0.0999, 0.1) == [False, True]


def test_a_bounded_family_is_judged_at_its_worst_member_and_an_endless_one_has_none():
    equations = f"2*X + {N}", f"2.1*X + {N}", ["do(X=a)"]
    bounded = pair(*equations, a={"min": -5, "max": 3})
    assert answers(bounded, 0.49, 0.5) == [False, True]
    result = check(bounded, max_error=1)
    assert result.error_range == pytest.approx((0.5, 0.5))
    assert result.omega == {"do(X=a)": "do(X=a)"}
    assert answers(pair(*equations), 1e9) == [False]
    assert answers(pair(f"X + {N}", f"X + 0.1 + {N}", ["do(X=a)"]), 0.09, 0.11) == [False, True]


@pytest.mark.parametrize(
    ("micro", "macro", "distributions"),
    [
        ("laplace(0, 1)", "laplace(0.1, 1.2)", (stats.laplace(), stats.laplace(0.1, 1.2))),
        ("exponential(1)", "normal(1, 1)", (stats.expon(), stats.norm(1))),
        ("uniform(0, 1)", "exponential(0.5)", (stats.uniform(), stats.expon(0, 0.5))),
    ],
)
def test_the_range_holds_the_true_wasserstein_distance(micro, macro, distributions):
    shares = (np.arange(100_000) + 0.5) / 100_000
    truth = math.sqrt(np.mean(np.subtract(*(d.ppf(shares) for d in distributions)) ** 2))
    low, high = check(pair(micro, macro), max_error=truth / 2).error_range
    assert low - 1e-3 <= truth <= high + 1e-3


def test_equal_moments_are_not_taken_for_a_small_error():
    result = check(pair("exponential(1)", "normal(1, 1)"), max_error=0.01)
    assert (result.worst.error, result.within) == (pytest.approx(0, abs=1e-7), None)
    assert answers(pair("cauchy(0, 1)", "cauchy(0, 1.01)"), 100) == [None]


def test_small_errors_are_not_enough_without_an_omega_that_keeps_the_order():
    result = check(read_problem(CASES / "observation_looks_intervened.toml"), max_error=1e-6)
    assert (result.worst.error, result.within) == (0, None)
    assert "keeps the order" in result.summary
    micro = SEM({"X": N})
    unreached = Transformation(micro, micro.allowing(["do()", "do(X=1)"]), {"X": "X"})
    assert answers(unreached, 10) == [None]


def test_a_given_omega_is_the_one_that_is_measured():
    omega = {"do()": "do()", "do(X=a)": "do(X=a + 0.3)"}
    assert answers(pair(N, N, ["do()", "do(X=a)"], omega), 0.29, 0.31) == [False, True]


@pytest.mark.slow
def test_samples_bound_single_interventions_but_never_a_family():
    shifted = pair(f"tanh(X) + {N}", f"tanh(X) + 0.5 + {N}", ["do(X=1)"])
    truth = 2 * stats.norm.cdf(0.25) - 1
    assert answers(shifted, truth - 0.1, truth, truth + 0.1, n_samples=5000) == [False, None, True]
    result = check(nonlinear_pair(), max_error=0.5, n_samples=2000)
    assert (result.verdict, result.within) == ("undecided", None)
