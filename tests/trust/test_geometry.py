"""What the audit asks of models that rely on orthogonal columns."""

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.base import BaseEstimator

import headwater as hw
from headwater.core.result import LimitCheck
from headwater.core.validation import as_observed
from headwater.separate._flows.orthogonality import low_contrast
from headwater.separate.contract import Assumptions, Premise
from headwater.trust._checks.corners import corners


@pytest.mark.parametrize(("rows", "memory"), [(100, 0), (100, 0.9), (5000, 0), (5000, 0.99)])
@pytest.mark.parametrize("seed", range(5))
def test_independent_sources_fill_their_corners(seed, rows, memory):
    rng = np.random.default_rng(seed)
    sources = lfilter([1], [1, -memory], rng.uniform(size=(rows, 3)), axis=0)
    sources[:, 2] = sources[:, 2] > np.median(sources[:, 2])
    assert corners(sources, hw.Criteria(alpha=0.01), rng).check.passed


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_a_cut_corner_shows(signs, rng):
    sources = rng.uniform(size=(5000, 3))
    cut = sources[sources[:, 0] + sources[:, 2] > 0.15] * [signs[0], 1, signs[1]]
    assert corners(sources, hw.Criteria(), rng).check.passed
    assert not corners(cut, hw.Criteria(), rng).check.passed


def test_a_flow_of_two_sources_has_the_strictest_limit():
    assert not low_contrast(0.009, 2, hw.Criteria(), free_form=True).check.passed
    assert low_contrast(0.009, 3, hw.Criteria(), free_form=True).check.passed
    assert low_contrast(0.009, 2, hw.Criteria()).check.passed


class Given(BaseEstimator):
    """Its sources are the channels, and its refits agree."""

    n_components_ = 4

    def __init__(self, pinned):
        self.pinned = pinned

    def __sklearn_is_fitted__(self):
        return True

    def fit(self, X):
        return self

    def assumptions(self, criteria=None):
        blurred = Premise(LimitCheck.at_most("units without hard edges", 2, 1), "Blurred.", "")
        return Assumptions(
            frozenset({"geometry"}), "monotone", pinned=self.pinned, premises=(blurred,)
        )

    def read(self, X):
        return as_observed(X)

    def unmixed(self, run):
        return run

    def contribution(self, run, components):
        raise NotImplementedError

    def refit(self, data, side, seed):
        return self


@pytest.mark.parametrize(
    ("pinned", "supported"), [((0, 1), [0, 1]), ((0, 1, 2), [0, 1]), ((0,), []), ((0, 2), [])]
)
def test_pinned_units_do_not_fall_with_a_tangled_pair(pinned, supported, rng):
    x = rng.uniform(-1, 1, size=(5000, 4))
    x[:, 3] += x[:, 2] ** 2
    result = hw.audit(Given(pinned), x, n_splits=2)
    assert [k for k, verdict in enumerate(result.verdicts) if verdict == "supported"] == supported
    assert np.flatnonzero(result.purity_lower).tolist() == supported
