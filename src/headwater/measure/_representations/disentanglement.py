"""How cleanly a code's dimensions line up with known factors."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import mutual_info_score

from headwater.core.arrays import Array
from headwater.core.errors import InputError, warn
from headwater.core.parallel import fan_out
from headwater.core.validation import check_count, generator, unwrapped
from headwater.measure.tables import R, outlying_rows, paired, without_outliers

_MOST_LEVELS = 20
_MOST_ROWS = 10_000


def _scored(
    score: Callable[[Array, Array, Array, Array], R],
    figures: Callable[[R], Any],
    codes: Any,
    factors: Any,
    discrete: bool | Sequence[bool] | None,
) -> R:
    """`score(ranks of the codes, factors as numbers, which are discrete, mask of rows)`."""
    worded, factors = np.array(False), unwrapped(factors)
    if np.ndim(factors) in (1, 2) and np.asarray(factors).dtype.kind in "USO":
        frame = pd.DataFrame(factors).infer_objects()
        worded = np.array([kind.kind not in "biuf" for kind in frame.dtypes])
        factors = np.column_stack(
            [
                np.where(c.isna(), np.nan, pd.factorize(c)[0]) if text else c
                for (_, c), text in zip(frame.items(), worded, strict=True)
            ]
        )
    codes, factors = paired(codes, factors, ("codes", "factors"))
    if not (spans := np.ptp(factors, axis=0)).all():
        raise InputError(f"Factor {spans.argmin()} is constant, so nothing can encode it. Drop it.")
    if discrete is not None and np.shape(discrete) not in ((), spans.shape):
        raise InputError(
            f"discrete must be True, False, or one of them for each of {len(spans)} factors."
        )

    ranks = stats.rankdata(codes, "min", axis=0)

    def of(rows: Array) -> R:
        levels = np.array([len(np.unique(column)) for column in factors[rows].T])
        few = levels <= min(_MOST_LEVELS, len(factors) // 2)
        kinds = np.broadcast_to(worded | few if discrete is None else discrete, levels.shape)
        return score(ranks, factors, kinds.astype(bool), rows)

    result, notes = without_outliers(of, outlying_rows(factors), figures)
    for note in notes:
        warn(note)
    return result


def _binned(values: Array, bins: int) -> Array:
    levels, codes = np.unique(values, return_inverse=True)
    if len(levels) <= bins:
        return codes
    return (stats.rankdata(values, "min").astype(int) - 1) * bins // len(values)


def mutual_information_gap(
    codes: Any, factors: Any, *, discrete: bool | Sequence[bool] | None = None, bins: int = 20
) -> float:
    """MIG (Chen et al., 2018): 1 if one dimension alone holds each factor, 0 if none or two do.

    For each factor it is the gap between its two largest mutual informations with a dimension,
    over its entropy.

    Parameters
    ----------
    codes : (rows, dimensions) array
        Only each column's order matters.
    factors : (rows, factors) array or DataFrame
        The true ones, as numbers or text. Rows with outliers that would move the score are left
        out, with a warning.
    discrete : bool, or one for each factor, optional
        By default, text and factors with up to 20 distinct values are discrete.
    bins : int
        Codes and continuous factors are cut into this many equally filled bins.

    Returns
    -------
    float
        The mean over factors.
    """
    check_count("bins", bins, 2)

    def score(codes: Array, factors: Array, is_discrete: Array, rows: Array) -> float:
        binned, gaps = [_binned(column, bins) for column in codes[rows].T], []
        for factor, levels in zip(factors[rows].T, is_discrete, strict=True):
            labels = _binned(factor, len(factor) if levels else bins)
            *_, second, first = sorted([0.0, *(mutual_info_score(labels, code) for code in binned)])
            gaps.append((first - second) / max(stats.entropy(np.bincount(labels)), 1e-12))
        return float(np.mean(gaps))

    return _scored(score, float, codes, factors, discrete)


@dataclass(frozen=True, eq=False)
class DCI:
    """The scores of Eastwood and Williams (2018), each from 0 to 1.

    Attributes
    ----------
    disentanglement : float
        How far each dimension serves one factor.
    completeness : float
        How far each factor needs one dimension; one that the code does not hold counts as 0.
    informativeness : float
        Held-out R², or accuracy beyond that of the commonest class.
    importance : (dimensions, factors) array
        A column sums to that factor's informativeness.
    """

    disentanglement: float
    completeness: float
    informativeness: float
    importance: Array


def _concentration(importance: Array) -> float:
    """1 less each row's entropy as a share of its maximum, weighted by the row's importance."""
    totals = importance.sum(axis=1)
    if not totals.any() or importance.shape[1] == 1:
        return float(totals.any())
    spread = stats.entropy(importance[totals > 0], base=importance.shape[1], axis=1)
    return float(np.average(1 - spread, weights=totals[totals > 0]))


def _forests(
    codes: Array, factors: Array, is_discrete: Array, kept: Array, rng: np.random.Generator
) -> DCI:
    """scikit-learn's trees round to float32 and have absolute tolerances, so give them ranks."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    rng = deepcopy(rng)  # the same split, with and without outliers
    rows, seed = rng.permutation(len(codes))[:_MOST_ROWS], int(rng.integers(2**31))
    held, seen = (part[kept[part]] for part in np.split(rows, [len(rows) // 5]))

    def importances(k: int) -> Array:
        target, baseline = factors[:, k] - factors[kept, k].mean(), 0.0
        target /= target[kept].std() or 1.0
        if is_discrete[k]:
            target = np.unique(factors[:, k], return_inverse=True)[1]
            baseline = float(np.mean(target[held] == np.bincount(target[seen]).argmax()))
        kind = RandomForestClassifier if is_discrete[k] else RandomForestRegressor
        forest = kind(30, min_samples_leaf=5, max_features=1.0, max_samples=0.5, random_state=seed)
        score = forest.fit(codes[seen], target[seen]).score(codes[held], target[held])
        chance = (1.5 if is_discrete[k] else 0.5) / np.sqrt(len(held))
        gain = score - baseline if score - baseline > min(chance, (1 - baseline) / 2) else 0.0
        return forest.feature_importances_ * gain / max(1 - baseline, 1e-12)

    importance = np.column_stack(fan_out(importances, range(factors.shape[1]), "Scoring factors"))
    informativeness = float(importance.sum(axis=0).mean())
    return DCI(
        _concentration(importance),
        _concentration(importance.T) * float(importance.any(axis=0).mean()),
        informativeness,
        importance,
    )


def dci(
    codes: Any,
    factors: Any,
    *,
    discrete: bool | Sequence[bool] | None = None,
    random_state: Any = 0,
) -> DCI:
    """Disentanglement, completeness and informativeness, from a random forest for each factor.

    The forests see 80% of at most 10,000 random rows. Importances are scaled by held-out
    performance, so a factor that the code does not hold counts for nothing.

    Parameters
    ----------
    codes : (rows, dimensions) array
    factors : (rows, factors) array or DataFrame
    discrete : bool, or one for each factor, optional
        All as for `mutual_information_gap`.
    random_state : int or Generator

    Returns
    -------
    DCI
    """
    score = partial(_forests, rng=generator(random_state))
    figures = attrgetter("disentanglement", "completeness", "informativeness")
    return _scored(score, figures, codes, factors, discrete)
