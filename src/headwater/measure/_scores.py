"""Scores of two representations of the same rows, or of a code against known factors.

Every linear score follows from the two tables' second moments on each half of the rows.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import stats
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import mutual_info_score

from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError
from headwater.core.parallel import fan_out
from headwater.core.result import Result
from headwater.core.stats.marginals import ranks
from headwater.core.stats.whitening import whitener
from headwater.core.validation import (
    Data,
    RandomState,
    as_real,
    check_choice,
    check_count,
    generator,
)
from headwater.measure._tables import (
    R,
    as_frame,
    outlying_rows,
    paired,
    robust_score,
)

FINE = 1e-6  # directions weaker than this share of the strongest are float32's rounding
COARSE = 2e-3  # and than this, that of half floats
_MOST_LEVELS = 20  # of a factor that counts as discrete
_MOST_ROWS = 10_000  # that the forests see


def _normalised(cross: Array, first: Array, second: Array) -> Array:
    """Covariances over the roots of the variances; 0 where one is constant."""
    size = np.sqrt(np.maximum(first, 0) * np.maximum(second, 0))
    return np.clip(cross / np.where(size > 0, size, np.inf), -1.0, 1.0)


class JointMoments:
    """The second moments of some rows of two tables, the first of which has `width` columns."""

    def __init__(self, rows: Array, width: int) -> None:
        self.count = len(rows)
        self.mean = rows.mean(axis=0)
        centred = (rows - self.mean) * (np.ptp(rows, axis=0) > 0)
        self.scatter = centred.T @ centred
        self.sides = a, b = slice(width), slice(width, None)
        variance = np.diag(self.scatter)
        self.correlation = _normalised(self.scatter[a, b], variance[a, None], variance[b])
        self.whitener = cache(self._whitener)

    def _whitener(self, side: int, floor: float) -> Array:
        return whitener(self.scatter[self.sides[side], self.sides[side]], floor**2, drop=True)


class CrossValidated:
    """What is fitted on one half of the rows and scored on the other; or without `half`, on all."""

    def __init__(self, a: Array, b: Array, half: Array | None) -> None:
        both = standardise(np.hstack([a, b]))
        self.whole = JointMoments(both, a.shape[1])
        self.folds = [(self.whole, self.whole)]
        if half is not None:
            first, second = (JointMoments(both[rows], a.shape[1]) for rows in (half, ~half))
            self.folds = [(first, second), (second, first)]

    def rank(self, side: int, floor: float) -> int:
        return int(self.whole.whitener(side, floor).shape[1])

    def matched_correlations(self) -> Array:
        """For each column of the narrower table, its correlation with its match in the other.

        The match and its sign are chosen on one set of rows and scored on another, so that many
        candidates do not make chance look like agreement.
        """
        wider_first = np.greater(*self.whole.correlation.shape)

        def matched(fit: JointMoments, score: JointMoments) -> Array:
            seen, unseen = (m.correlation.T if wider_first else m.correlation for m in (fit, score))
            pairs = linear_sum_assignment(-np.abs(seen))
            return unseen[pairs] * np.sign(seen[pairs])

        held_out = np.mean([matched(*fold) for fold in self.folds], axis=0)
        # A column so sparse that it is constant in one half can only be matched on all the rows.
        narrow = self.whole.sides[int(wider_first)]
        sparse = np.any([np.diag(fit.scatter)[narrow] == 0 for fit, _ in self.folds], axis=0)
        return np.where(sparse, matched(self.whole, self.whole), held_out)

    def canonical_correlations(self, floor: float = FINE) -> Array:
        a, b = self.whole.sides
        scores = []
        for fit, score in self.folds:
            left = fit.whitener(0, floor)
            right = fit.whitener(1, floor)
            u, _, v = np.linalg.svd(left.T @ fit.scatter[a, b] @ right, full_matrices=False)
            x = left @ u
            y = right @ v.T
            forms = ((x, a, b, y), (x, a, a, x), (y, b, b, y))
            scores.append(
                _normalised(*((p * (score.scatter[i, j] @ q)).sum(axis=0) for p, i, j, q in forms))
            )
        count = min(map(len, scores))
        return np.sort(np.mean([fold[:count] for fold in scores], axis=0))[::-1]

    def affine_r2(self, side: int = 0) -> float:
        """Of the other table from this one."""
        a, b = self.whole.sides[:: -1 if side else 1]
        error = 0.0
        for fit, score in self.folds:
            white = fit.whitener(side, FINE)
            slope = white @ (white.T @ fit.scatter[a, b])
            gap = score.mean - fit.mean
            scatter = score.scatter
            error += np.trace(scatter[b, b]) + score.count * ((gap[b] - gap[a] @ slope) ** 2).sum()
            error += (slope * (scatter[a, a] @ slope - 2 * scatter[a, b])).sum()
        return float(1 - max(error, 0.0) / np.trace(self.whole.scatter[b, b]))


def varying(table: Array) -> Array:
    live = np.ptp(table, axis=0) > 0
    return table if live.all() else table[:, live]


def halves(rows: int, random_state: RandomState) -> Array:
    """A random half of the rows, as a mask."""
    return np.argsort(generator(random_state).permutation(rows)) % 2 == 0


def alignment(a: Array, b: Array, moments: JointMoments) -> float:
    """Debiased linear CKA, given the `moments` of the standardised columns."""
    n = len(a)
    lengths = []
    scales = []
    for table in (a, b):
        squares = np.square((table - table.mean(axis=0)) / np.ptp(table, axis=0).max())
        lengths.append(squares.sum(axis=1))
        scales.append(squares.mean(axis=0))

    def hsic(i: int, j: int) -> float:
        u = lengths[i]
        v = lengths[j]
        cross = scales[i] @ moments.scatter[moments.sides[i], moments.sides[j]] ** 2 @ scales[j]
        return float(cross - n / (n - 2) * u @ v + u.sum() * v.sum() / ((n - 1) * (n - 2)))

    return float(hsic(0, 1) / np.sqrt(max(hsic(0, 0) * hsic(1, 1), 1e-300)))


def _scored(
    score: Callable[[Array, Array, Array | None], R],
    a: Data,
    b: Data,
    held_out: bool = False,
    random_state: RandomState = 0,
) -> R:
    """The score of the columns that vary, with a warning if outliers had to be left out."""
    a, b = paired(a, b)
    half = halves(len(a), random_state)

    def of(rows: Array) -> R:
        return score(varying(a[rows]), varying(b[rows]), half[rows] if held_out else None)

    return robust_score(of, outlying_rows(a, b))


def mcc(
    a: Data,
    b: Data,
    *,
    method: str = "pearson",
    held_out: bool = True,
    random_state: RandomState = 0,
) -> float:
    """The mean correlation under the best one-to-one matching of columns, whatever their signs.

    Parameters
    ----------
    a, b : (rows, columns) arrays
        The same samples, in the same order. Every column of the narrower is matched. Constant
        columns are left out. So are outlying rows that would move the score, with a warning.
    method : "pearson" or "spearman"
    held_out : bool
        Score each half of the rows by what was fitted to the other, and not in sample.
    random_state : int or Generator
        Draws the halves.

    Returns
    -------
    float
        1 if the columns match one to one, and near 0 if they are unrelated.

    Examples
    --------
    >>> import headwater as hw
    >>> sources = hw.datasets.linear(d=3, random_state=0).sources
    >>> round(hw.measure.mcc(sources, -sources[:, ::-1] ** 3, method="spearman"), 6)
    1.0
    """
    by_rank = check_choice("method", method, ("pearson", "spearman")) == "spearman"

    def score(a: Array, b: Array, half: Array | None) -> float:
        if by_rank:
            a = ranks(a)
            b = ranks(b)
        return float(CrossValidated(a, b, half).matched_correlations().mean())

    return _scored(score, a, b, held_out, random_state)


def cca(a: Data, b: Data, *, held_out: bool = True, random_state: RandomState = 0) -> Array:
    """The canonical correlations of two representations.

    Parameters
    ----------
    a, b : (rows, columns) arrays
    held_out, random_state
        All as for `mcc`.

    Returns
    -------
    (directions,) array
        Largest first, and as many as the lower rank. All are 1 if a linear map relates the two.
    """
    return _scored(
        lambda *x: CrossValidated(*x).canonical_correlations(), a, b, held_out, random_state
    )


def linear_r2(a: Data, b: Data, *, held_out: bool = True, random_state: RandomState = 0) -> float:
    """The share of `b`'s variance that an affine map of `a` predicts.

    Parameters
    ----------
    a, b : (rows, columns) arrays
    held_out, random_state
        All as for `mcc`.

    Returns
    -------
    float
        The mean over b's columns: at most 1, and on held-out rows possibly below 0.
    """
    return _scored(lambda *x: CrossValidated(*x).affine_r2(), a, b, held_out, random_state)


def cka(a: Data, b: Data) -> float:
    """Linear centred kernel alignment, from the unbiased estimate of HSIC.

    It weighs columns by their variance, so those of one table must share a unit.

    Parameters
    ----------
    a, b : (rows, columns) arrays
        As for `mcc`.

    Returns
    -------
    float
        1 if the two differ by a rotation and one scale, and near 0 if unrelated, however wide.
    """
    return _scored(lambda a, b, _: alignment(a, b, CrossValidated(a, b, None).whole), a, b)


def amari_distance(unmixing: ArrayLike, mixing: ArrayLike) -> float:
    """How far `unmixing @ mixing` is from a scaled permutation.

    The product's rows are given unit length first, so the estimated sources' units do not matter.

    Parameters
    ----------
    unmixing : (sources, channels) array
        Such as an estimator's `components_`.
    mixing : (channels, sources) array
        The true one, for sources of equal variance.

    Returns
    -------
    float
        0 for a scaled permutation, and at most 1.
    """
    unmixing = as_real("unmixing", unmixing)
    mixing = as_real("mixing", mixing)
    if unmixing.ndim != 2 or unmixing.shape != mixing.shape[::-1]:
        raise InputError(
            f"unmixing has shape {unmixing.shape} and mixing {mixing.shape}, where (sources, "
            "channels) and (channels, sources) are needed."
        )
    gain = np.abs(unmixing @ mixing)
    d = len(unmixing)
    if not (gain.max(axis=0).all() and gain.max(axis=1).all()):
        raise InputError("unmixing @ mixing has a row or column of zeros, so a source is lost.")
    gain /= np.linalg.norm(gain, axis=1, keepdims=True)
    excess = sum((gain.sum(axis) / gain.max(axis) - 1).sum() for axis in (0, 1))
    return float(excess / (2 * d * max(d - 1, 1)))


def numbered_factors(factors: Data) -> tuple[Data, Array]:
    """The factors with each text replaced by a number, and which of them were text."""
    factors = as_frame(np.array(factors) if isinstance(factors, list) else factors)
    if not isinstance(factors, pd.DataFrame):
        return factors, np.array(False)
    frame = factors.infer_objects()
    worded = np.array([kind.kind not in "biuf" for kind in frame.dtypes])
    for k in np.flatnonzero(worded):
        column = frame.iloc[:, k]
        frame.isetitem(k, np.where(column.isna(), np.nan, pd.factorize(column)[0]))
    return frame, worded


def _against_factors(
    score: Callable[[Array, Array, Array, Array], R],
    figures: Callable[[R], ArrayLike],
    codes: Data,
    factors: Data,
    discrete: bool | Sequence[bool] | None,
) -> R:
    """`score(ranks of the codes, factors as numbers, which are discrete, mask of rows)`."""
    factors, worded = numbered_factors(factors)
    codes, factors = paired(codes, factors, ("codes", "factors"))
    spans = np.ptp(factors, axis=0)
    if not spans.all():
        raise InputError(f"Factor {spans.argmin()} is constant, so nothing can encode it. Drop it.")
    if discrete is not None and np.shape(discrete) not in ((), spans.shape):
        raise InputError(
            f"discrete must be True, False, or one of them for each of {len(spans)} factors."
        )

    ranked = ranks(codes)

    def of(rows: Array) -> R:
        levels = np.array([len(np.unique(column)) for column in factors[rows].T])
        few = levels <= min(_MOST_LEVELS, len(factors) // 2)
        kinds = np.broadcast_to(worded | few if discrete is None else discrete, levels.shape)
        return score(ranked, factors, kinds.astype(bool), rows)

    return robust_score(of, outlying_rows(factors), figures)


def _binned(values: Array, bins: int) -> Array:
    levels, codes = np.unique(values, return_inverse=True)
    if len(levels) <= bins:
        return codes
    return (stats.rankdata(values, "min").astype(int) - 1) * bins // len(values)


def mutual_information_gap(
    codes: Data, factors: Data, *, discrete: bool | Sequence[bool] | None = None, bins: int = 20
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
        binned = [_binned(column, bins) for column in codes[rows].T]
        gaps = []
        for factor, levels in zip(factors[rows].T, is_discrete, strict=True):
            labels = _binned(factor, len(factor) if levels else bins)
            *_, second, first = sorted([0.0, *(mutual_info_score(labels, code) for code in binned)])
            gaps.append((first - second) / max(stats.entropy(np.bincount(labels)), 1e-12))
        return float(np.mean(gaps))

    return _against_factors(score, float, codes, factors, discrete)


@dataclass(frozen=True, eq=False)
class DCI(Result):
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

    @property
    def summary(self) -> str:
        """The three scores."""
        return (
            f"Disentanglement is {self.disentanglement:.3f}, completeness {self.completeness:.3f} "
            f"and informativeness {self.informativeness:.3f}, each out of 1."
        )


def _concentration(importance: Array) -> float:
    """1 less each row's entropy as a share of its maximum, weighted by the row's importance."""
    totals = importance.sum(axis=1)
    if not totals.any() or importance.shape[1] == 1:
        return float(totals.any())
    spread = stats.entropy(importance[totals > 0], base=importance.shape[1], axis=1)
    return float(np.average(1 - spread, weights=totals[totals > 0]))


def _forests(codes: Array, factors: Array, is_discrete: Array, kept: Array, rng: Generator) -> DCI:
    """scikit-learn's trees round to float32 and have absolute tolerances, so give them ranks."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    rng = deepcopy(rng)  # the same split, with and without outliers
    rows = rng.permutation(len(codes))[:_MOST_ROWS]
    seed = int(rng.integers(2**31))
    held, seen = (part[kept[part]] for part in np.split(rows, [len(rows) // 5]))

    def importances(k: int) -> Array:
        target = factors[:, k] - factors[kept, k].mean()
        baseline = 0.0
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
    return DCI(
        _concentration(importance),
        _concentration(importance.T) * float(importance.any(axis=0).mean()),
        float(importance.sum(axis=0).mean()),
        importance,
    )


def dci(
    codes: Data,
    factors: Data,
    *,
    discrete: bool | Sequence[bool] | None = None,
    random_state: RandomState = 0,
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
    return _against_factors(score, figures, codes, factors, discrete)
