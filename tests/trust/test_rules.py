"""Each rule has a case that it alone decides: only its check fails, and the control passes."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.base import BaseEstimator

import headwater as hw
from headwater.core.result import LimitCheck
from headwater.separate._flows.ima import low_contrast
from headwater.separate.contract import Assumptions, Premise
from headwater.separate.runs import as_runs
from headwater.separate.views import ViewStack
from headwater.trust import _views, examine
from headwater.trust._evidence import _corners
from headwater.trust._purity import lost_in_reduction

N = 10_000
BY_SHAPE = Assumptions(frozenset({"shape"}))


@dataclass(frozen=True)
class Given(BaseEstimator):
    """Takes the channels for the sources. Its refits find them mixed by `refitted`."""

    n_components_: int
    assumed: Assumptions = BY_SHAPE
    refitted: object = None
    matrix: object = None

    def __sklearn_is_fitted__(self):
        return True

    def fit(self, X):
        return self

    def read(self, X):
        return as_runs(X)

    def assumptions(self, criteria=None):
        return self.assumed

    def unmixed(self, run):
        return run if self.matrix is None else run @ self.matrix.T

    def contribution(self, run, components):
        return run * np.isin(range(self.n_components_), components)

    def refit(self, data, side, seed):
        return replace(self, matrix=self.refitted)


def audited(x, *cues, u=None, **assumed):
    assumptions = Assumptions(frozenset(cues or {"shape"}), **assumed)
    return hw.audit(Given(x.shape[1], assumptions), x, u, n_splits=2)


def failed(finding):
    return {check.name for check in finding.checks if not check.passed}


def leaking(d, share):
    """Component 0 takes this share of its variance from each of the others."""
    matrix = np.eye(d)
    matrix[0] = np.sqrt([1 - (d - 1) * share, *[share] * (d - 1)])
    return matrix


def stability(rng):
    return rng.laplace(size=(N, 12)), leaking(12, 0.015)


def leakage(rng):
    return rng.laplace(size=(N, 2)), leaking(2, 0.07)


def persistence(rng):
    x = rng.laplace(size=(N, 2))
    x[:, 0] += np.where(np.arange(N) < N / 2, 0.65, -0.65) * x[:, 1]
    return x, None


def gaussian(rng):
    return rng.normal(size=(N, 2)), None


def concentration(rng):
    x = rng.laplace(size=(N, 2))
    x[250:, 0] *= 0.01
    return x, None


def dependence(rng):
    """A round cloud with heavy tails, which no rotation changes."""
    return rng.normal(size=(N, 2)) * np.where(rng.random((N, 1)) < 0.5, 1, 5), None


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
    loud = np.repeat(rng.integers(3, size=4 * N // 500), 500)[:, None] == np.arange(3)
    a, b, c = (rng.normal(size=(4 * N, 3)) * loud).T
    return np.column_stack([a + 0.8 * c, b + 0.8 * c - 0.64 * a]), None


ANY_DEPENDENCE = {"dependence": 1, "predictability": 1}
# The checks that fail, the cause, the criteria that pass them, and any that the case needs.
RULES = {
    stability: ({"stability"}, "unstable", {"stability": 0.9}, {}),
    leakage: ({"leakage"}, "unstable", {"leakage": 0.1}, {}),
    persistence: (
        {"persistence"},
        "changing mixing",
        {"persistence": 0.7},
        {"purity": 0.5, **ANY_DEPENDENCE},
    ),
    gaussian: ({"indistinguishable partners"}, "indistinguishable", None, {}),
    concentration: ({"concentration"}, "brief", {"concentration": 1}, {}),
    dependence: ({"dependence", "dependent partners"}, "dependence", {"dependence": 1}, {}),
    predictability: (
        {"predictability", "dependent partners"},
        "dependence",
        {"predictability": 1},
        {},
    ),
    delay: ({"delay"}, "delays", {"delay": 1}, {}),
    purity: ({"purity"}, "blend", {"purity": 0.3}, ANY_DEPENDENCE),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RULES, ids=lambda case: case.__name__)
def test_one_rule_decides(case, rng):
    (x, refitted), (names, cause, relaxed, base) = case(rng), RULES[case]
    model = Given(x.shape[1], refitted=refitted)
    finding = hw.audit(model, x, n_splits=2, criteria=hw.Criteria(**base)).findings[0]
    assert failed(finding) == names
    assert (finding.usable, finding.cause, finding.purity_lower) == (False, cause, 0)
    if relaxed is None:
        x[:, 0] = rng.laplace(size=N)
    criteria = hw.Criteria(**base | (relaxed or {}))
    control = hw.audit(model, x, n_splits=2, criteria=criteria)
    assert (control.findings[0].usable, control.criteria) == (True, criteria)


def test_the_lower_limit_alone_parts_supported_from_plausible(rng):
    x = rng.uniform(-1, 1, (N, 2)) + 0.12 * rng.normal(size=(N, 2))
    lower = audited(x).purity_lower[0]
    for purity, verdict in ((lower - 0.001, "supported"), (lower + 0.001, "plausible")):
        result = hw.audit(Given(2), x, n_splits=2, criteria=hw.Criteria(purity=purity))
        assert (result.verdicts[0], result.findings[0].cause) == (verdict, None)


@pytest.mark.parametrize("given", [{"purity": 1.5}, {"leakage": -1}, {"alpha": 0}, {"delay": "a"}])
def test_criteria_are_checked(given):
    with pytest.raises(hw.InputError, match=next(iter(given))):
        hw.Criteria(**given)


@pytest.mark.slow
def test_cheap_models_get_more_splits(rng):
    x = rng.laplace(size=(1000, 2))
    trained = Given(2, replace(BY_SHAPE, trained=True))
    counts = [
        hw.audit(m, x, n_splits=n).n_splits for m in (Given(2), trained) for n in (None, "full")
    ]
    assert counts == [8, 32, 2, 4]


def test_sources_that_merely_grow_loud_together_are_not_blends(rng):
    x = rng.laplace(size=(N, 2)) * np.where(rng.random((N, 1)) < 0.5, 1, 5)
    assert audited(x).verdicts == ["plausible"] * 2
    assert audited(x, up_to="monotone").verdicts == ["dependent"] * 2


def test_one_travelling_source_among_several_is_no_echo(rng):
    x = np.hstack([delay(rng)[0], rng.laplace(size=(N, 3))])
    assert audited(x).verdicts[:2] == ["plausible"] * 2


def test_a_model_may_say_that_its_sources_depend_on_each_other(rng):
    x = rng.uniform(-1, 1, (N, 2))
    x[:, 1] += 2 * x[:, 0] ** 2
    assert audited(x).verdicts == ["dependent"] * 2
    assert audited(x, independent=False).verdicts == ["plausible"] * 2


def test_dependence_is_judged_given_the_conditions(rng):
    label = rng.integers(4, size=N)
    x = rng.laplace(size=(N, 2)) + 4 * np.c_[label, label**2]
    assert "dependent" in audited(x).verdicts
    for u in (label, label + 0.01 * rng.random(N)):
        assert audited(x, "auxiliary", u=u).usable == [0, 1]


def test_correlations_that_cancel_between_labels_count(rng):
    label, x = rng.integers(2, size=N), rng.laplace(size=(N, 2))
    x[:, 1] += np.where(label, 0.5, -0.5) * x[:, 0]
    assert audited(x, "auxiliary", u=label).verdicts == ["dependent"] * 2


@pytest.mark.slow
def test_a_temporal_models_innovations_must_be_independent_too(rng):
    steps = rng.uniform(-1, 1, (N, 2))
    tied = steps + np.c_[np.zeros(N), 2 * steps[:, 0] ** 2 - 2 / 3]
    for innovations, dependent in ((steps, False), (tied, True)):
        x = lfilter([1], [1, -0.98], innovations, axis=0)
        result = audited(x, "time", up_to="monotone", lags=(1,), trained=True)
        assert ("dependent" in result.verdicts) == dependent


def test_equal_spectra_cannot_be_told_apart_by_time(rng):
    x = np.column_stack([lfilter([1], [1, -a], rng.laplace(size=N)) for a in (0.5, 0.5, 0.1)])
    causes = [finding.cause for finding in audited(x, "time", lags=(1, 2, 3)).findings]
    assert causes == ["indistinguishable", "indistinguishable", None]


@pytest.mark.parametrize(
    ("pinned", "usable"), [((0, 1), [0, 1]), ((0, 1, 2), [0, 1]), ((0,), []), ((0, 2), [])]
)
def test_pinned_units_do_not_fall_with_a_tangled_pair(pinned, usable, rng):
    x = rng.uniform(-1, 1, size=(3000, 4))
    x[:, 3] += x[:, 2] ** 2
    blurred = Premise(LimitCheck.at_most("units without hard edges", 2, 1), "Blurred.", "")
    result = audited(x, "geometry", up_to="monotone", pinned=pinned, premises=(blurred,))
    assert result.usable == np.flatnonzero(result.purity_lower).tolist() == usable


@pytest.mark.parametrize(("rows", "pole"), [(100, 0), (100, 0.9), (5000, 0), (5000, 0.99)])
def test_independent_sources_fill_their_corners(rows, pole, rng):
    for _ in range(3):
        sources = lfilter([1], [1, -pole], rng.uniform(size=(rows, 3)), axis=0)
        sources[:, 2] = sources[:, 2] > np.median(sources[:, 2])
        assert _corners(sources, hw.Criteria(alpha=0.01), rng).check.passed


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_a_cut_corner_shows(signs, rng):
    sources = rng.uniform(size=(5000, 3))
    cut = sources[sources[:, 0] + sources[:, 2] > 0.15] * [signs[0], 1, signs[1]]
    assert failed(audited(cut, "geometry", up_to="monotone").findings[1]) == {"corners", "purity"}


@pytest.mark.slow
def test_a_restricted_model_must_leave_a_flow_nothing_to_find(rng):
    x = rng.normal(size=(4000, 2))
    x = np.column_stack([x[:, 0] ** 3, (x[:, 1] + 0.22 * x[:, 0]) ** 3])
    model = Given(2, Assumptions(frozenset({"shape"}), "monotone"))
    assert examine(model, x).objection is None
    restricted = replace(model, assumed=replace(model.assumed, restricted=True))
    assert "A flow finds" in examine(restricted, x).objection


def test_a_flow_of_two_sources_has_the_strictest_limit():
    assert not low_contrast(0.009, 2, hw.Criteria(), free_form=True).check.passed
    assert low_contrast(0.009, 3, hw.Criteria(), free_form=True).check.passed
    assert low_contrast(0.009, 2, hw.Criteria()).check.passed


@pytest.mark.parametrize("structured", [False, True])
def test_a_reduction_loses_to_noise_or_to_what_it_leaves_out(structured, rng):
    mixing = np.linalg.qr(rng.normal(size=(12, 3)))[0].T
    sources = rng.normal(size=(N, 3)) * [1, 0.3, 0.7 * structured]
    x = sources @ mixing + (0.01 if structured else 0.2) * rng.normal(size=(N, 12))
    kept = mixing[:2]
    noise, lost = lost_in_reduction(lambda rows: rows @ kept.T, x, x @ kept.T @ kept, rng)
    if structured:
        assert lost[1] > 0.1 > noise[1]
    else:
        np.testing.assert_allclose(noise, [0.04 / 1.04, 0.04 / 0.13], rtol=0.35)


def stack(sources, levels, rng, mixing=np.eye(2)):  # noqa: B008
    views = [(sources + level * rng.normal(size=sources.shape)) @ mixing for level in levels]
    return ViewStack(np.swapaxes(views, 1, 2), np.ones((len(views), len(sources)), bool))


def test_views_tell_gaussian_sources_apart_only_by_noise_of_their_own(rng):
    sources, unequal = rng.normal(size=(N, 2)), np.array([[0.2, 0.8], [0.9, 0.3], [0.5, 0.2]])
    assert _views.jointly_gaussian(stack(sources, unequal, rng)).all()
    assert not _views.jointly_gaussian(stack(sources**3, unequal, rng)).any()
    assert not _views.seen_alike(stack(sources, unequal, rng))[0, 1]
    assert _views.seen_alike(stack(sources, [0.5] * 3, rng))[0, 1]
    assert _views.seen_alike(stack(sources, unequal, rng, [[0.96, 0.28], [-0.28, 0.96]]))[0, 1]


def test_the_noise_in_the_views_mean(rng):
    noise, most = _views.noise_of_mean(stack(rng.normal(size=(N, 2)), [1.0] * 4, rng))
    np.testing.assert_allclose([noise, most], 0.2, atol=0.02)
    assert (_views.noise_of_mean(stack(rng.normal(size=(N, 2)), [0, 1.0], rng))[1] > 0.48).all()
