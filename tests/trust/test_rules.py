"""Each rule has a case that it alone decides: only its check fails, and the control passes."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.base import BaseEstimator

import headwater as hw
from headwater.separate.contract import Assumptions
from headwater.separate.runs import as_runs

N = 20_000


@dataclass(frozen=True)
class Given(BaseEstimator):
    """Takes the channels for the sources. Its refits find what `found` makes of their rows."""

    n_components_: int
    found: object = None
    matrix: object = None

    def __sklearn_is_fitted__(self):
        return True

    def fit(self, X):
        return self

    def read(self, X):
        return as_runs(X)

    def assumptions(self, criteria=None):
        return Assumptions(frozenset({"shape"}))

    def unmixed(self, run):
        return run if self.matrix is None else run @ self.matrix.T

    def contribution(self, run, components):
        return run * np.isin(range(self.n_components_), components)

    def refit(self, data, side, seed):
        return replace(self, matrix=self.found and self.found(data))


def leaking(d, share):
    """Component 0 takes this share of its variance from each of the others."""
    matrix = np.eye(d)
    matrix[0] = np.sqrt([1 - (d - 1) * share, *[share] * (d - 1)])
    return matrix


def stability(rng):
    return rng.laplace(size=(N, 12)), lambda data: leaking(12, 0.012)


def leakage(rng):
    return rng.laplace(size=(N, 2)), lambda data: leaking(2, 0.04)


def persistence(rng):
    return rng.laplace(size=(N, 2)), lambda data: leaking(2, 0.3 * (len(data.starts) == 1))


def gaussian(rng):
    return rng.normal(size=(N, 2)), None


def concentration(rng):
    x = rng.laplace(size=(N, 2))
    x[500:, 0] *= 0.01
    return x, None


def dependence(rng):
    x = rng.laplace(size=(N, 2))
    return x * np.where(rng.random((N, 1)) < 0.5, 1, 5), None


def predictability(rng):
    x = rng.uniform(-1, 1, (N, 3))
    x[:, 0] += 0.6 * x[:, 1] * x[:, 2]
    return x, None


def delay(rng):
    x = rng.laplace(size=(N, 2))
    x[:, 1] += 0.5 * lfilter([1, 0, -1], [1], x[:, 0])[np.r_[1:N, 0]]  # a quarter-cycle later
    return x, None


def purity(rng):
    """A third source is in both, with a sign that keeps them uncorrelated overall."""
    loud = np.repeat(rng.integers(3, size=N // 1000), 1000)[:, None] == np.arange(3)
    a, b, c = (rng.normal(size=(N, 3)) * loud).T
    return np.column_stack([a + 0.6 * c, b + 0.6 * c - 0.36 * a]), None


RULES = {
    stability: ({"stability"}, "unstable", {"stability": 0.9}),
    leakage: ({"leakage"}, "unstable", {"leakage": 0.1}),
    persistence: ({"persistence"}, "changing mixing", {"persistence": 0.8}),
    gaussian: ({"indistinguishable partners"}, "indistinguishable", None),
    concentration: ({"concentration"}, "brief", {"concentration": 1}),
    dependence: ({"dependence", "dependent partners"}, "dependence", {"dependence": 1}),
    predictability: ({"predictability", "dependent partners"}, "dependence", {"predictability": 1}),
    delay: ({"delay"}, "delays", {"delay": 1}),
    purity: ({"purity"}, "blend", {"purity": 0}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RULES, ids=lambda case: case.__name__)
def test_one_rule_decides(case, rng):
    (x, found), (names, cause, relaxed) = case(rng), RULES[case]
    base = {"dependence": 1, "predictability": 1} if case is purity else {}  # both fall silent
    model = Given(x.shape[1], found)
    finding = hw.audit(model, x, n_splits=2, criteria=hw.Criteria(**base)).findings[0]
    assert {check.name for check in finding.checks if not check.passed} == names
    assert (finding.verdict != "supported", finding.cause) == (True, cause)
    if relaxed is None:
        x[:, 1] = rng.laplace(size=N)
    criteria = hw.Criteria(**base, **relaxed or {})
    control = hw.audit(model, x, n_splits=2, criteria=criteria)
    assert (control.verdicts[0], control.criteria) == ("supported", criteria)


@pytest.mark.parametrize("given", [{"purity": 1.5}, {"leakage": -1}, {"alpha": 0}, {"delay": "a"}])
def test_criteria_are_checked(given):
    with pytest.raises(hw.InputError, match=next(iter(given))):
        hw.Criteria(**given)


@pytest.mark.slow
def test_refits_stop_once_the_verdicts_are_settled(rng):
    x = rng.laplace(size=(N, 2))
    assert hw.audit(Given(2), x).n_splits == 2
    assert hw.audit(Given(2), x, n_splits="full").n_splits == 32
    assert hw.audit(Given(2, lambda data: leaking(2, 0.018)), x).n_splits > 2
