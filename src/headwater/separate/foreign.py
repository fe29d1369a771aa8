"""Any fitted scikit-learn transformer, as a separator."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import default_rng
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from headwater.core.arrays import Array, cross_correlation, take
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, silenced
from headwater.core.shards import gathered, is_sharded
from headwater.core.validation import Data, Observed
from headwater.separate._linear.base import sharded_observed
from headwater.separate._linear.ica import ICA, refit_tolerance
from headwater.separate._linear.sobi import SOBI, USUAL_LAGS
from headwater.separate.base import DEFAULT_CRITERIA
from headwater.separate.contract import Assumptions, Separator
from headwater.separate.runs import as_runs


@dataclass(frozen=True)
class Foreign:
    """It is taken to be linear. Its refits are followed by ICA, or by SOBI if it uses time.

    Principal components recur, and blends of many sources are nearly independent. Only a search
    for better directions shows that they are not sources.
    """

    model: Any
    types: pd.Series | None  # of the columns, if it takes a DataFrame: a pipeline may rely on them
    n_components_: int = 0
    uses_time: bool = False
    follower: Separator | None = None

    def read(self, X: Data) -> Observed:
        if is_sharded(X):
            return sharded_observed(X)
        return as_runs(X, getattr(self.model, "feature_names_in_", None))

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        notes = (
            f"Each refit was followed by {'SOBI' if self.uses_time else 'linear ICA'}, so a "
            "component that a linear recombination would improve counts as ambiguous.",
        )
        if self.uses_time:
            return Assumptions(frozenset({"time"}), lags=USUAL_LAGS, notes=notes)
        return Assumptions(frozenset({"shape"}), notes=notes)

    def _table(self, rows: Array) -> Array | pd.DataFrame:
        if self.types is None:
            return rows
        return pd.DataFrame(rows, columns=self.types.index).astype(self.types)

    def unmixed(self, run: Array) -> Array:
        sources = np.asarray(self.model.transform(self._table(run)), dtype=np.float64)
        return sources if self.follower is None else self.follower.unmixed(sources)

    def contribution(self, run: Array, components: list[int]) -> Array:
        sources = self.unmixed(run)
        sources = sources - sources.mean(axis=0)
        patterns = np.linalg.lstsq(sources, run - run.mean(axis=0))[0]
        return sources[:, components] @ patterns[components]

    def _fitted(self, rows: Array, side: pd.DataFrame | None, seed: int) -> "Foreign":
        seeds = {name: seed for name in self.model.get_params() if name.endswith("random_state")}
        target = [] if side is None else [side.squeeze(axis=1)]
        model = clone(self.model).set_params(**seeds).fit(self._table(rows), *target)
        return replace(self, model=model)

    def refit(self, data: Observed, side: pd.DataFrame | None, seed: int) -> "Foreign":
        if not np.ptp(data.values, axis=0).any():
            raise InputError("Every channel is constant.")
        plain = self._fitted(data.values, side, seed)
        tol = refit_tolerance(data)
        follower = SOBI(tol=tol) if self.uses_time else ICA(tol=tol, random_state=seed)
        follower.fit(Observed(plain.unmixed(data.values), None, starts=data.starts))
        return replace(plain, follower=follower, n_components_=follower.n_components_)

    def probed(self, data: Observed, side: pd.DataFrame | None, picks: Array) -> "Foreign":
        """Find out on these rows whether it uses time: if so, shuffling them changes the fit.

        A component that the faintest noise changes too, as where a fit does not converge, or that
        has no autocorrelation, says nothing.
        """
        rng = default_rng(0)
        rows = take(data.values, picks).astype(np.float64)
        faint = 1e-9 * rows * rng.random(rows.shape)  # away from 0, so whole numbers stay
        ordered = np.arange(len(rows))
        shuffled = rng.permutation(len(rows))
        fits = []
        for values, order in ((rows, ordered), (rows + faint, ordered), (rows, shuffled)):
            auxiliary = None if side is None else side.iloc[picks[order]]
            try:
                with silenced():
                    fits.append(self._fitted(values[order], auxiliary, 0).unmixed(rows))
            except ValueError:  # these rows alone cannot be fitted
                return self
        steady, kept = (np.abs(cross_correlation(fits[0], x)).max(axis=1) for x in fits[1:])
        persistence = np.abs(np.diag(cross_correlation(fits[0][1:], fits[0][:-1]))).max()
        changed = ((steady > 0.9999) & (kept < 0.99)).any()
        return replace(self, uses_time=bool(changed and persistence > 0.1))


def _is_opaque(step: Any) -> bool:
    """Whether a pipeline's step needs an audit of its own, which a linear model's does not."""
    if hasattr(step, "best_estimator_"):
        return True
    if not isinstance(step, Separator):
        return False
    assumed = step.assumptions()
    return assumed.trained or assumed.identified_by != {"shape"}


def as_separator(model: Any, X: Data) -> tuple[Any, Observed]:
    """A fitted model under the contract, and the rows of `X` that reach it.

    Of a search it is the model chosen, and of a pipeline a last step that needs its own refits.
    """
    try:
        check_is_fitted(model)
    except (NotFittedError, TypeError) as error:
        raise InputError(f"A fitted estimator is needed, before the data. {error}") from None
    for k, (name, step) in enumerate(model.steps if isinstance(model, Pipeline) else ()):
        if _is_opaque(step):
            if k < len(model) - 1:
                raise InputError(
                    f"The step {name!r} has to be the pipeline's last. Pass the pipeline as far "
                    f"as that, as in hw.audit(pipeline[:{k + 1}], X)."
                )
            return as_separator(step, model[:k].transform(gathered(X)) if k else X)
    if hasattr(model, "best_estimator_"):
        return as_separator(model.best_estimator_, X)
    if isinstance(model, Separator):
        stays_sharded = is_sharded(X) and not _is_opaque(model)
        return model, sharded_observed(X) if stays_sharded else model.read(X)
    if not hasattr(model, "transform"):
        raise InputError(
            f"A {type(model).__name__} has no transform, and so no sources. For a generator, pass "
            "its samples to hw.measure.compare_samples."
        )
    foreign = Foreign(model, X.dtypes if isinstance(X, pd.DataFrame) else None)
    data = foreign.read(X)
    if foreign.types is None and data.names and hasattr(model, "feature_names_in_"):
        foreign = replace(foreign, types=pd.Series(np.dtype(float), data.names))
    first = np.arange(2) if data.usable is None else np.flatnonzero(data.usable)[:2]
    return replace(foreign, n_components_=foreign.unmixed(take(data.values, first)).shape[1]), data
