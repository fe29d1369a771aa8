"""Cross-fitted scores, one a row, whose mean estimates an effect."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize

from headwater.causal._discovery.columns import (
    Column,
    as_label,
)
from headwater.causal.measurements import unit_scale
from headwater.core.arrays import Array
from headwater.core.stats.marginals import normal_scores

FOLDS = 5
# A row has no counterpart in a state whose probability there is under this share of its usual one.
_LEAST_PROPENSITY = 0.05


class Learner:
    """Cross-fitted predictions from some columns: a blend of a line, splines and boosted trees."""

    def __init__(self, x: Array, strata: Array, group: Array, seed: int) -> None:
        from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
        from sklearn.preprocessing import SplineTransformer

        self.seed = seed
        self.x = unit_scale(x)[0]
        self.curves = self.x
        is_number = pd.DataFrame(x).nunique().to_numpy() > 2
        if is_number.any():
            splines = SplineTransformer(6).fit_transform(normal_scores(x[:, is_number]))
            self.curves = np.hstack([self.x, splines])
        is_grouped = group.max() + 1 < len(group)
        folds = StratifiedGroupKFold if is_grouped else StratifiedKFold
        splitter = folds(FOLDS, shuffle=True, random_state=seed)
        self.folds = list(splitter.split(strata, strata, group if is_grouped else None))

    def predict(self, y: Array, among: Array) -> Array:
        """For every row, from the other folds' rows in `among`. Boolean y gives a probability."""
        from sklearn import ensemble, linear_model
        from sklearn.model_selection import cross_val_predict

        if not self.x.any() or not y[among].std():
            return np.full(len(y), y[among].mean())
        is_class = y.dtype == bool
        line = linear_model.RidgeCV(np.logspace(-2, 4, 13))
        boosted = ensemble.HistGradientBoostingRegressor()
        if is_class:
            line = linear_model.LogisticRegression(max_iter=1000)
            boosted = ensemble.HistGradientBoostingClassifier()
        # Few and shallow trees, which need only catch what a sum of curves cannot.
        boosted.set_params(max_iter=50, max_depth=3, learning_rate=0.15, random_state=self.seed)
        folds = [(train[among[train]], test) for train, test in self.folds]
        method = "predict_proba" if is_class else "predict"
        guesses = np.column_stack(
            [
                np.c_[cross_val_predict(model, x, y, cv=folds, method=method)][:, -1]
                for model, x in ((line, self.x), (line, self.curves), (boosted, self.x))
            ]
        )
        # The blend that predicts best, with weights that are positive and sum to 1 (stacking).
        errors = guesses[among] - y[among, None]
        weights = optimize.nnls(
            np.vstack([errors / errors.std(), np.ones(3)]), np.r_[0 * y[among], 1]
        )[0]
        return guesses @ weights / weights.sum()


class RowScores(NamedTuple):
    """An estimate as a mean over the rows, whose scatter gives its error."""

    contrast: tuple[str, str] | None
    values: Array
    overlap: float


def slope_scores(learner: Learner, cause: Array, y: Array) -> list[RowScores]:
    """The slope of what the adjustment leaves of the outcome, on what it leaves of the cause."""
    x, left = (values - learner.predict(values, np.isfinite(y)) for values in (cause, y))
    slope = x @ left / (x @ x)
    return [RowScores(None, slope + x * (left - slope * x) / (x**2).mean(), x.var() / cause.var())]


def contrast_scores(
    learner: Learner, cause: Column, y: Array, compared: Sequence[int], randomised: bool
) -> list[RowScores]:
    """Each state against the first of those compared."""
    means = {}
    covered = {}
    for state in compared:
        has_state = cause.values == state
        propensity = np.full(len(y), has_state.mean())
        if not randomised:
            propensity = learner.predict(has_state, np.isfinite(y))
        least = _LEAST_PROPENSITY * has_state.mean()
        weights = has_state / np.maximum(propensity, least)
        predicted = learner.predict(y, has_state)
        means[state] = predicted + weights / weights.mean() * (y - predicted)
        covered[state] = propensity >= least
    baseline, *others = compared
    labels = [as_label(state) for state in cause.states]
    return [
        RowScores(
            (labels[baseline], labels[state]),
            means[state] - means[baseline],
            (covered[state] & covered[baseline]).mean(),
        )
        for state in others
    ]
