"""Telling two distributions apart from samples alone: MMD, and a classifier's bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist, pdist

from headwater.core.arrays import Array, row_blocks
from headwater.core.errors import InputError, listing, warn
from headwater.core.progress import progress
from headwater.core.validation import as_real, as_table, check_count, check_positive, generator
from headwater.measure._divergence.generators import Generator, make_generator
from headwater.measure._estimate import Estimate, with_warnings
from headwater.measure._mixture.draws import Z
from headwater.measure.tables import outlying_cells

_MOST_MMD_ROWS = 50_000
_MOST_PERMUTATION_CELLS = 200_000_000
_FOLDS = 2
_FAR = 1e5  # squared bandwidths from the centre, beyond which an expanded square loses digits


def _in_order_of(x: Any, y: Any, names: tuple[str, str]) -> Any:
    """`y` with its columns as in `x`, if both are DataFrames that name the same ones."""
    if not all(isinstance(own, pd.DataFrame) and own.columns.is_unique for own in (x, y)):
        return y
    if set(x.columns) == set(y.columns):
        return y[x.columns]
    if any(a != b and a in y.columns for a, b in zip(x.columns, y.columns, strict=False)):
        odd = listing(map(repr, x.columns.symmetric_difference(y.columns, sort=False)))
        raise InputError(f"Only one of {names[0]} and {names[1]} has {odd}. Name them alike.")
    return y


def _flat(name: str, sample: Any, fewest: int) -> Array:
    values = as_real(name, sample)
    return as_table(name, values.reshape(len(values), -1) if values.ndim > 2 else values, fewest)


def two_samples(
    x: Any, y: Any, fewest: int, names: tuple[str, str] = ("x", "y")
) -> tuple[Array, Array]:
    x, y = _flat(names[0], x, fewest), _flat(names[1], _in_order_of(x, y, names), fewest)
    if x.shape[1] != y.shape[1]:
        raise InputError(
            f"{names[0]} has {x.shape[1]} columns and {names[1]} has {y.shape[1]}; they must match."
        )
    return x, y


def _clipper(points: Array) -> Callable[[Array], Array]:
    """Pull each column's outliers in to the range of the rest, and centre it."""
    outliers, centre = outlying_cells(points), np.median(points, axis=0)
    rest = np.where(outliers, centre, points)
    low = np.where((outliers & (points < centre)).any(axis=0), rest.min(axis=0), -np.inf)
    high = np.where((outliers & (points > centre)).any(axis=0), rest.max(axis=0), np.inf)
    return lambda z: np.clip(z, low, high) - centre


@dataclass(frozen=True)
class MMDTest:
    """The result of `mmd`.

    Attributes
    ----------
    value, stderr : float
        The unbiased squared MMD, which can fall below 0, and its standard error.
    p_value : float
        Of the permutation test that the two distributions are equal.
    bandwidth : float
        The kernel's, in the units of the samples.
    """

    value: float
    stderr: float
    p_value: float
    bandwidth: float


def mmd(
    x: Any,
    y: Any,
    *,
    bandwidth: float | None = None,
    n_permutations: int = 499,
    random_state: Any = None,
) -> MMDTest:
    """The maximum mean discrepancy between two samples, with a permutation test.

    Parameters
    ----------
    x, y : (rows, d) arrays
        Independent rows, at most 50,000 in all. The columns should share a unit.
    bandwidth : float, optional
        Of the kernel exp(-|a - b|² / 2 bandwidth²); by default the median distance between points.
    n_permutations : int
        The smallest possible p-value is 1 / (n_permutations + 1).
    random_state : int or Generator, optional

    Returns
    -------
    MMDTest
    """
    x, y = two_samples(x, y, fewest=4)
    (m, n), rng = (len(x), len(y)), generator(random_state)
    if m + n > _MOST_MMD_ROWS:
        raise InputError(
            f"There are {m + n:,} rows and the limit is {_MOST_MMD_ROWS:,}. Subsample."
        )
    if check_count("n_permutations", n_permutations) > (most := _MOST_PERMUTATION_CELLS // (m + n)):
        raise InputError(
            f"n_permutations is {n_permutations:,}; the limit for these rows is {most:,}."
        )
    pooled = np.vstack([x, y])
    if bandwidth is None:
        distances = pdist(pooled[rng.permutation(m + n)[:2000]])
        bandwidth = float(np.median(distances[distances > 0])) if distances.any() else 1.0
        spans = np.ptp(_clipper(pooled)(pooled), axis=0)
        if len(unseen := np.flatnonzero((spans > 0) & (spans < bandwidth / 100))):
            warn(
                f"The columns {listing(unseen)} span less than 1% of the bandwidth, so the test is "
                "blind to them. If they have other units, standardise the columns first."
            )
    pooled = (pooled - np.median(pooled, axis=0)) / check_positive("bandwidth", bandwidth)

    # Column 0 marks the rows of x, and each other column a permutation of that.
    marks = rng.permuted(np.tile(np.arange(m + n) < m, (n_permutations + 1, 1)), axis=1).T
    marks[:, 0] = np.arange(m + n) < m
    marks, halves = marks.astype(np.float64), (pooled**2).sum(axis=1) / 2
    inside, to_all, to_x = np.zeros(n_permutations + 1), np.empty(m + n), np.empty(m + n)
    blocks = list(row_blocks(m + n, (m + n) // 8))
    with progress("Comparing", len(blocks)) as advance:
        for rows in blocks:
            exponent = pooled[rows] @ pooled.T - halves[rows, None] - halves
            far = halves[rows] > _FAR
            exponent[far] = -cdist(pooled[rows][far], pooled, "sqeuclidean") / 2
            kernel = np.exp(exponent, out=exponent)
            np.fill_diagonal(kernel[:, rows], 0.0)
            sums = kernel @ marks
            inside += (marks[rows] * sums).sum(axis=0)
            to_all[rows], to_x[rows] = kernel.sum(axis=1), sums[:, 0]
            advance()
    across = to_all @ marks - inside
    outside = to_all.sum() - inside - 2 * across
    values = inside / (m * (m - 1)) + outside / (n * (n - 1)) - 2 * across / (m * n)
    in_x = marks[:, 0]
    witness = to_x / (m - in_x) - (to_all - to_x) / (n - 1 + in_x)
    variance = 4 * (witness[:m].var() / m + witness[m:].var() / n)
    p_value = float(np.mean(values >= values[0] - 1e-9 * np.abs(values).max()))
    return MMDTest(float(values[0]), math.sqrt(max(variance, values[1:].var())), p_value, bandwidth)


@dataclass(frozen=True, kw_only=True)
class ClassifierBound(Estimate):
    """An `Estimate` that is a lower bound on a divergence.

    Attributes
    ----------
    log_ratio : callable
        From (m, d) points to the fitted log q/p, (m,).
    """

    log_ratio: Callable[[Any], Array] = field(repr=False, compare=False)


def _fit_ratio(x: Array, y: Array, rng: np.random.Generator) -> Callable[[Array], Array]:
    """log q/p from whichever classifier has the best loss on rows that it was not fitted on."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import PolynomialFeatures, SplineTransformer, StandardScaler

    points, labels = np.vstack([x, y]), np.repeat([1, 0], [len(x), len(y)])
    held = np.concatenate([np.arange(len(x)), np.arange(len(y))]) % 4 == 0
    features = [[], [SplineTransformer(knots="quantile", extrapolation="constant")]]
    features += [[PolynomialFeatures(2, include_bias=False)]] * (x.shape[1] <= 32)
    models = [
        make_pipeline(StandardScaler(), *steps, LogisticRegression(max_iter=2000))
        for steps in features
    ]
    seed = int(rng.integers(2**31))
    models.append(
        HistGradientBoostingClassifier(early_stopping=len(x) > 50 < len(y), random_state=seed)
    )

    def loss(model: Any) -> float:
        logits = model.fit(points[~held], labels[~held]).decision_function(points[held])
        return float(np.logaddexp(0, np.where(labels[held], -logits, logits)).mean())

    best = min(models, key=loss).fit(points, labels)
    return lambda z: best.decision_function(z) - math.log(len(x) / len(y))


def _trusted_range(f: Generator, x_rows: int, y_rows: int) -> tuple[float, float]:
    """The log-ratios whose terms are small enough for so few rows to average."""
    steps = np.linspace(0, 30, 601)
    low = steps[np.abs(f.slope(-steps)) <= math.sqrt(x_rows)].max()
    high = steps[f.conjugate(steps) * np.exp(steps) <= math.sqrt(y_rows)].max()
    return -float(low), float(high)


class Classified:
    """Each row's log q/p, from a classifier that has not seen it."""

    def __init__(self, x: Array, y: Array, rng: np.random.Generator) -> None:
        self.clipped = _clipper(np.vstack([x, y]))  # no map of both can raise their divergence
        self.orders = rng.permutation(len(x)), rng.permutation(len(y))
        x, y = self.clipped(x[self.orders[0]]), self.clipped(y[self.orders[1]])
        self.at_x, self.at_y, self.ratios, self.like = np.empty(len(x)), np.empty(len(y)), [], x[:1]
        for fold in range(_FOLDS):
            mine = slice(fold, None, _FOLDS)
            ratio = _fit_ratio(np.delete(x, mine, 0), np.delete(y, mine, 0), rng)
            self.at_x[mine], self.at_y[mine] = ratio(x[mine]), ratio(y[mine])
            self.ratios.append(ratio)

    def log_ratio(self, points: Any) -> Array:
        points = self.clipped(two_samples(points, self.like, fewest=1)[0])
        return np.mean([ratio(points) for ratio in self.ratios], axis=0)

    def bound(self, f: Generator) -> ClassifierBound:
        at_x, at_y, m, n = self.at_x, self.at_y, len(self.at_x), len(self.at_y)
        low, high = _trusted_range(f, m, n)
        capped = float((at_x > high).mean()) if f.ceiling == math.inf else 0.0
        at_x, at_y = np.clip(at_x, low, high), np.clip(at_y, low, high)
        gain, cost = f.slope(at_x), f.conjugate(at_y) * np.exp(at_y)
        value = float(gain.mean() - cost.mean())
        stderr = math.sqrt(gain.var() / m + cost.var() / n)
        # Either sample may by chance have no row where the other shows that the terms are extreme.
        unseen = (f.conjugate(at_x) * np.exp(at_x)).max() / n - f.slope(at_y).min() / m
        note = (
            f"The density ratio was capped at {math.exp(high):.3g} for {capped:.0%} of x, since "
            f"{n:,} rows of y cannot vouch for more. The divergence may be far larger."
        )

        return ClassifierBound(
            f"lower bound on {f.name}",
            value,
            (max(value - Z * stderr - 3 * max(float(unseen), 0.0), 0.0), f.ceiling),
            data_stderr=stderr,
            notes=(note,) * (capped > 0.1),
            log_ratio=self.log_ratio,
        )


def classifier_divergence(
    x: Any,
    y: Any,
    f: Any = "kl",
    *,
    alpha: float | None = None,
    beta: float | None = None,
    random_state: Any = None,
) -> ClassifierBound:
    """A lower bound on the f-divergence of q from p, from samples `x` of q and `y` of p.

    A classifier estimates ρ = q/p on half of the rows, and E_q f'(ρ) - E_p f*(f'(ρ)) is averaged
    on the others (Nguyen, Wainwright and Jordan, 2010). Samples give no upper bound, so the
    interval ends at the most that the divergence can be.

    Parameters
    ----------
    x, y : (rows, d) arrays
        At least 40 independent rows each.
    f, alpha, beta
        As for `divergence`.
    random_state : int or Generator, optional

    Returns
    -------
    ClassifierBound
    """
    x, y = two_samples(x, y, fewest=40)
    f, rng = make_generator(f, alpha, beta), generator(random_state)
    return with_warnings(Classified(x, y, rng).bound(f))
