"""Multi-set canonical correlation for views with few rows, regularised by cross-validation.

The weights maximise the covariance between views. Against that stand each view's own variance, and
three penalties: on the weights' size, on the noise that they let through, and on how much they
differ between views with the same channels.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.optimize import isotonic_regression
from scipy.sparse.linalg import lobpcg

from headwater.core.arrays import Array
from headwater.core.progress import progress
from headwater.separate._multiview.evoked import Trials
from headwater.separate.views import View, ViewStack

_FOLDS, _JUDGED, _MOST_WIDTH, _SOLVED_IN_FULL = 4, 5, 2048, 300
_GAP = 8  # the rows are cut into so many parts, and one is left out on either side of a fold
_DOUBT = 1.5
_GRID = {
    "tie": (0.0, 0.03, 0.3, 3.0, 30.0, 300.0),
    "noise": (0.0, 1.0, 3.0, 10.0),
    "ridge": (0.001, 0.01, 0.03, 0.1, 0.3, 3.0),
}


class Penalties(NamedTuple):
    """In units of a view's mean variance, and for the noise, of its covariance."""

    ridge: float = 0.03
    noise: float = 0.0
    tie: float = 0.0


@dataclass(frozen=True)
class Regularised:
    weights: list[Array]  # for each view, (components, channels)
    sharing: Array  # each component's mean correlation between two views, on held-out data
    penalties: Penalties


def _channels(views: Sequence[View]) -> list[Array] | None:
    """Each view's channels as numbers, equal where they are the same channel; None if none are."""
    names = [view.observed.names for view in views]
    if all(names):
        known = {
            name: k for k, name in enumerate(dict.fromkeys(n for own in names for n in own or ()))
        }
        found = [np.array([known[name] for name in own or ()]) for own in names]
        return found if len(known) < sum(map(len, found)) else None
    same = len({view.shape for view in views}) == 1
    return [np.arange(view.values.shape[1]) for view in views] if same else None


def _bases(views: Sequence[View], count: int) -> tuple[list[Array], Array | None]:
    """For each view, the directions searched, (channels, directions); and the tie's matrix."""
    most, channels = max(_MOST_WIDTH // len(views), count), _channels(views)
    spreads = [np.atleast_2d(np.cov(view.values.T)) for view in views]
    scales = [np.sqrt(np.trace(own) / len(own)) for own in spreads]
    if channels and all(np.array_equal(own, channels[0]) for own in channels):
        spreads = [np.tensordot(np.power(scales, -2), spreads, 1)] * len(views)
    axes = [np.linalg.eigh(own)[1][:, -most:] for own in spreads]
    bases = [own / scale for own, scale in zip(axes, scales, strict=True)]
    if channels is None:
        return bases, None
    users = np.bincount(np.concatenate(channels))
    placed = np.hstack([np.eye(len(users))[:, c] @ a for c, a in zip(channels, axes, strict=True)])
    return bases, np.eye(placed.shape[1]) - placed.T @ (placed / users[:, None])


class _Problem:
    """The views' covariances in some of the data."""

    def __init__(self, each: list[Array], noise: list[Array] | None, tie: Array | None) -> None:
        joined = np.hstack(each)
        self.own = scipy.linalg.block_diag(*(part.T @ part / len(part) for part in each))
        self.between = joined.T @ joined / len(joined) - self.own
        self.noise = 0.0 if noise is None else scipy.linalg.block_diag(*noise)
        self.tie = 0.0 if tie is None else tie
        self.ends = np.cumsum([part.shape[1] for part in each])[:-1]

    def weights(self, penalties: Penalties, count: int, roughly: bool = False) -> list[Array]:
        width = len(self.own)
        cost = self.own + penalties.noise * self.noise + penalties.tie * self.tie
        cost[np.diag_indices(width)] += penalties.ridge
        if not roughly or width <= max(_SOLVED_IN_FULL, 10 * count):
            found = scipy.linalg.eigh(
                self.between, cost, subset_by_index=(width - count, width - 1)
            )
        else:
            root = scipy.linalg.cholesky(cost.astype(np.float32), check_finite=False)
            inverse = scipy.linalg.lapack.strtri(root)[0]
            between = self.between.astype(np.float32)
            start = np.random.default_rng(0).standard_normal((width, count + 3), np.float32)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of convergence
                values, vectors = lobpcg(
                    lambda x: inverse.T @ (between @ (inverse @ x)), start, tol=1e-3, maxiter=12
                )
            found = values, inverse @ vectors
        return np.split(found[1][:, np.argsort(-found[0])[:count]], self.ends)


def _splits(
    views: Sequence[View], trials: Sequence[Trials] | None, bases: list[Array], tie: Array | None
) -> Iterator[tuple[_Problem, list[Array]]]:
    """What to fit and what to test on: first all the data, then by folds of trials or of time.

    Slow noise carries a chance fit from one stretch of time to the next. So folds of time are
    followed by the same folds of views that are shifted apart, to measure that.
    """

    def projected(each: Sequence[Array]) -> list[Array]:
        return [(own - own.mean(axis=0)) @ basis for own, basis in zip(each, bases, strict=True)]

    def of_trials(each: Sequence[Trials]) -> _Problem:
        noise = [basis.T @ own.noise() @ basis for own, basis in zip(each, bases, strict=True)]
        return _Problem(projected([own.average() for own in each]), noise, tie)

    if trials and (folds := min(_FOLDS, *(own.fewest for own in trials))) > 1:
        yield of_trials(trials), []
        for k in range(folds):
            unseen = projected([own.fold(k, folds, True).average() for own in trials])
            yield of_trials([own.fold(k, folds, False) for own in trials]), unseen
        return
    whole = [
        v.spread(own, 0.0)
        for v, own in zip(views, projected([v.values for v in views]), strict=True)
    ]
    yield _Problem(whole, None, tie), []
    rows = np.arange(count := len(whole[0]))
    shifted = [np.roll(x, k * count // len(whole), axis=0) for k, x in enumerate(whole)]
    for each in (whole, shifted):
        for fold in np.array_split(rows, _FOLDS):
            seen = (rows < fold[0] - count // _GAP) | (rows > fold[-1] + count // _GAP)
            yield _Problem([x[seen] for x in each], None, tie), [x[fold] for x in each]


def _sharing(
    folds: Sequence[tuple[_Problem, list[Array]]], penalties: Penalties, count: int
) -> Array:
    """The folds' components are joined end to end, since a sign common to all views is harmless."""
    parts = []
    for problem, unseen in folds:
        weights = problem.weights(penalties, count, roughly=True)
        joined = np.vstack(weights)
        scale = np.sqrt((joined * (problem.own @ joined)).sum(axis=0).clip(1e-300))
        parts.append([(x @ w / scale).T for x, w in zip(unseen, weights, strict=True)])
    values = np.concatenate(parts, axis=2)
    return ViewStack(values, np.ones(values.shape[::2], bool)).sharing()


def fit_regularised(
    views: Sequence[View], trials: Sequence[Trials] | None, count: int, known: Penalties | None
) -> Regularised:
    """The penalties are chosen one at a time, twice over, unless they are `known`."""
    bases, tie = _bases(views, count)
    (whole, _), *folds = _splits(views, trials, bases, tie)

    @cache
    def held_out(penalties: Penalties, count: int) -> tuple[Array, Array]:
        """With it comes what chance gives."""
        real, shifted = folds[:_FOLDS], folds[_FOLDS:]
        chance = _sharing(shifted, penalties, count) if shifted else np.zeros(count)
        return _sharing(real, penalties, count), chance.clip(0)

    def merit(penalties: Penalties) -> float:
        advance()
        real, chance = held_out(penalties, min(count, _JUDGED))
        return float(real.mean() + real.max() - chance.mean() - chance.max())

    # Folds of time give a rough figure, the more so with few views, and must win clearly.
    best, doubt = known or Penalties(), _DOUBT / (len(views) - 1) * (len(folds) > _FOLDS)
    usable = {"tie": tie is not None, "noise": np.any(whole.noise), "ridge": True}
    with progress("Cross-validating") as advance:
        for name in [name for name in (*_GRID, "tie") if usable[name] and known is None]:
            rival = max((best._replace(**{name: value}) for value in _GRID[name]), key=merit)
            best = rival if merit(rival) > merit(best) + doubt else best
    weights = [(basis @ w).T for basis, w in zip(bases, whole.weights(best, count), strict=True)]
    real, chance = (np.zeros(count),) * 2 if known else held_out(best, count)
    sharing = isotonic_regression(real, increasing=False).x  # neighbours swap places between folds
    return Regularised(weights, sharing - chance[:_JUDGED].mean(), best)
