"""Multi-set canonical correlation, regularised by cross-validation. Every fit of views starts here.

Each view's weights predict one response that all share (MAXVAR; Kettenring, 1971). Against the fit
stand three penalties: on the weights' size, on the trial noise that they let through, and on how
much they differ between views with the same channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.optimize import isotonic_regression

from headwater.core.arrays import Array
from headwater.core.progress import progress
from headwater.core.stats.whitening import Whitening, whiten, whitener
from headwater.core.validation import MAX_CHANNELS
from headwater.separate._flows.frames import Frame
from headwater.separate.views import Trials, View, ViewStack

OVERFIT = 0.1  # a fall in correlation on held-out rows, beyond which the fitted rows mislead
_SLIGHT_OVERFIT = 0.01  # below which no penalty is worth searching for
_FOLDS = 4
_JUDGED = 10  # leading components, by which the penalties are chosen
_MOST_ROWS = 20_000  # on which they are chosen
# The problem is solved along its shorter side: the rows, or the directions of all the views.
_MOST_SIDE = 4096
_MIXED_UNITS = 100  # channels whose sizes differ by more than this are standardised
_DOUBT = 1.5  # over the other views' number: the lead that a penalty needs on slow, short views
_GRID = {
    "tie": (0.0, 0.3, 3.0, 30.0, 300.0),
    "noise": (0.0, 1.0, 3.0, 10.0),
    "ridge": (1e-9, 0.003, 0.03, 0.3, 3.0),
}


class Penalties(NamedTuple):
    """In units of a view's mean variance, and for the noise, of its covariance."""

    ridge: float = 0.03
    noise: float = 0.0
    tie: float = 0.0


UNPENALISED = Penalties(ridge=1e-9)


@dataclass(frozen=True)
class Directions:
    """A view's principal directions, strongest first, in channels that are divided by `units`."""

    centre: Array
    units: Array
    axes: Array  # (channels, rank), orthonormal
    strength: Array  # the standard deviation along each
    white: Whitening | None  # None for a view that is wider than it is long, or than the limit

    @classmethod
    def of(cls, values: Array) -> "Directions":
        narrow = values.shape[1] <= min(len(values) - 1, MAX_CHANNELS)
        white = whiten(values) if narrow else None
        centre = values.mean(axis=0, dtype=np.float64)
        root = white.backward if white else (values - centre).T / np.sqrt(len(values))
        scale = np.linalg.norm(root, axis=1) * (values.max(axis=0) > values.min(axis=0))
        mixed = narrow and scale.max() > _MIXED_UNITS * scale[scale > 0].min(initial=np.inf)
        units = np.where(mixed & (scale > 0), scale, 1.0)
        axes, strength, _ = np.linalg.svd(root / units[:, None], full_matrices=False)
        rank = white.rank if white else int((strength > 1e-6 * strength[0]).sum() * scale.any())
        return cls(centre, units, axes[:, :rank], strength[:rank], white)

    @property
    def rank(self) -> int:
        return len(self.strength)

    def leading(self, count: int) -> "Directions":
        return replace(self, axes=self.axes[:, :count], strength=self.strength[:count])

    def frame(self, weights: Array) -> Frame:
        """To the components that have these `weights`, (components, rank), on the white data."""
        forward = weights / self.strength @ self.axes.T / self.units
        backward = self.axes @ (self.strength[:, None] * np.linalg.pinv(weights))
        return Frame(self.centre, forward, backward * self.units[:, None])

    @property
    def typical(self) -> float:
        """A channel's root mean variance."""
        return float(np.sqrt((self.strength**2).sum() / len(self.axes)))

    def coordinates(self, values: Array) -> Array:
        """Of centred rows along the axes, in the units of the penalties."""
        return values @ (self.axes / self.units[:, None] / self.typical)


def unit_rows(weights: Array) -> Array:
    """Rows of length 1 that are far from dependent, even where a view shares nothing."""
    weights = weights / np.maximum(np.linalg.norm(weights, axis=1, keepdims=True), 1e-12)
    left, strength, right = np.linalg.svd(weights, full_matrices=False)
    weights = left * np.maximum(strength, 0.05) @ right
    return weights / np.linalg.norm(weights, axis=1, keepdims=True)


def _ties(views: Sequence[View], directions: Sequence[Directions]) -> list[Array] | None:
    """For each view, how its directions add to the mean weights; None if no channels are common.

    Channels are the same if their names are, or without names, if the views have one shape.
    """
    if all(view.observed.names for view in views):
        labels = [np.array(view.observed.names) for view in views]
    elif len({view.shape for view in views}) == 1:
        labels = [np.arange(view.values.shape[1]) for view in views]
    else:
        return None
    channels, users = np.unique(np.concatenate(labels), return_counts=True)
    if users.max() == 1 or len(channels) > MAX_CHANNELS:
        return None
    spread = np.diag(users**-0.5)
    pairs = zip(labels, directions, strict=True)
    return [spread[:, np.searchsorted(channels, names)] @ view.axes for names, view in pairs]


def _leading_axes(features: Array, count: int) -> Array:
    """The leading right singular vectors, from whichever Gram matrix is smaller."""
    is_wide = len(features) < features.shape[1]
    gram = features @ features.T if is_wide else features.T @ features
    wanted = (max(len(gram) - count, 0), len(gram) - 1)
    vectors = scipy.linalg.eigh(gram, subset_by_index=wanted, check_finite=False)[1][:, ::-1]
    vectors = np.pad(vectors, ((0, 0), (0, count - vectors.shape[1])))
    return features.T @ vectors if is_wide else vectors


_Solver = Callable[[Penalties, int], list[Array]]


def _solver(parts: list[Array], noise: list[Array] | None, ties: list[Array] | None) -> _Solver:
    """For views' coordinates in some rows: a function that gives each one's weights.

    Each view is whitened against its penalised covariance, and the leading principal components of
    them all are taken. By Woodbury's identity, the tie adds one more view, of common weights.
    """
    ends = np.cumsum([part.shape[1] for part in parts])
    dtype = np.float32 if ends[-1] > 1024 else np.float64  # large problems are penalised

    @cache
    def diagonalised(weight: float) -> tuple[Array, list[Array], Array, Array | None]:
        """Each view's variances and axes with this much noise, and the rows and ties along them."""
        costs = [part.T @ part / len(part) for part in parts]
        if noise:
            costs = [cost + weight * extra for cost, extra in zip(costs, noise, strict=True)]
        variances, axes = zip(*map(np.linalg.eigh, costs), strict=True)

        def joined(matrices: list[Array]) -> Array:
            return np.hstack(
                [a.astype(dtype) @ b.astype(dtype) for a, b in zip(matrices, axes, strict=True)]
            )

        return (
            np.concatenate(variances).clip(0),
            list(axes),
            joined(parts),
            joined(ties) if ties else None,
        )

    def weights(penalties: Penalties, count: int) -> list[Array]:
        variances, axes, rows, links = diagonalised(penalties.noise)
        scale = ((variances + penalties.ridge + penalties.tie) ** -0.5).astype(dtype)
        features = rows * scale
        if penalties.tie and links is not None:
            links = links * scale
            root = whitener(np.eye(len(links), dtype=links.dtype) / penalties.tie - links @ links.T)
            vectors = _leading_axes(np.hstack([features, features @ links.T @ root]), count)
            vectors = vectors[: ends[-1]] + links.T @ (root @ vectors[ends[-1] :])
        else:
            vectors = _leading_axes(features, count)
        # Each component gets variance 1 in the mean over the views.
        each = list(map(np.matmul, axes, np.split(vectors * scale[:, None], ends[:-1])))
        variance = (_components(parts, each) ** 2).mean(axis=(0, 2))
        return [matrix / np.sqrt(variance + 1e-30) for matrix in each]

    return weights


class _Fold(NamedTuple):
    solve: _Solver
    unseen: list[Array]  # each view's coordinates
    present: Array


def _components(parts: list[Array], weights: list[Array]) -> Array:
    return np.stack(list(map(np.matmul, parts, weights))).mT


def _held_out(folds: Sequence[_Fold], penalties: Penalties, count: int) -> ViewStack:
    """The folds' components are joined end to end, since a sign common to all views is harmless."""
    values = [_components(fold.unseen, fold.solve(penalties, count)) for fold in folds]
    return ViewStack(np.concatenate(values, axis=2), np.hstack([fold.present for fold in folds]))


def _folds_of_time(
    parts: list[Array], present: Array, ties: list[Array] | None
) -> tuple[list[_Fold], list[_Fold]]:
    """Folds with a gap to either side; and for slow views, the same once they are shifted apart.

    Slow noise carries a chance fit from one stretch of time to the next, which the shifted folds
    measure.
    """
    step = ceil(present.shape[1] / _MOST_ROWS)
    parts = [part[::step] for part in parts]
    present = present[:, ::step]
    count = present.shape[1]
    strongest = ViewStack(np.stack([part[:, :1].T for part in parts]), present)
    reach = 10 * count / strongest.effective_rows()[0]  # ten autocorrelation times
    rows = np.arange(count)
    gap = min(reach, count // 8)

    def folds(parts: list[Array]) -> list[_Fold]:
        made = []
        for unseen in np.array_split(rows, _FOLDS):
            seen = (rows < unseen[0] - gap) | (rows > unseen[-1] + gap)
            solve = _solver([part[seen] for part in parts], None, ties)
            made.append(_Fold(solve, [part[unseen] for part in parts], present[:, unseen]))
        return made

    if reach == gap:
        return folds(parts), []
    apart = [np.roll(part, k * count // len(parts), 0) for k, part in enumerate(parts)]
    return folds(parts), folds(apart)


@dataclass(frozen=True)
class Canonical:
    directions: list[Directions]
    weights: list[Array]  # for each view, (components, rank), on its white data
    fitted: ViewStack  # the components in the rows fitted
    held_out: ViewStack  # and in rows or trials that were not; the same without validation
    sharing: Array  # each component's held-out correlation between two views, less chance
    penalties: Penalties
    needed_penalties: bool  # False if it was found not to overfit without them

    @property
    def overfit(self) -> float:
        return float((self.fitted.sharing() - self.sharing)[:_JUDGED].mean())

    def frames(self, turn: Array) -> list[Frame]:
        """For each view, the map to `turn` times its components, each scaled to variance 1."""
        pairs = zip(self.directions, self.weights, strict=True)
        return [view.frame(unit_rows(turn @ weights)) for view, weights in pairs]


def fit_canonical(
    views: Sequence[View],
    directions: Sequence[Directions],
    count: int,
    trials: Sequence[Trials] = (),
    known: Penalties | None = None,
    validate: bool = True,
) -> Canonical:
    """Unless `known`, the penalties are chosen one at a time, on held-out trials or rows."""
    present = np.stack([view.present for view in views])
    if present.shape[1] > _MOST_SIDE:
        directions = [view.leading(max(_MOST_SIDE // len(views), count)) for view in directions]
    ties = _ties(views, directions)

    def coordinates(tables: Sequence[Array]) -> list[Array]:
        pairs = zip(tables, directions, strict=True)
        return [view.coordinates(table - table.mean(axis=0)) for table, view in pairs]

    def of_trials(subjects: Sequence[Trials]) -> _Solver:
        pairs = zip(subjects, directions, strict=True)
        noise = [view.coordinates(view.coordinates(subject.noise()).T) for subject, view in pairs]
        return _solver(coordinates([subject.average() for subject in subjects]), noise, ties)

    centred = coordinates([view.values for view in views])
    parts = [view.spread(part, 0.0) for view, part in zip(views, centred, strict=True)]
    splits = min(_FOLDS, *(subject.fewest for subject in trials)) if trials else 0
    folds: list[_Fold] = []
    shifted: list[_Fold] = []
    if splits > 1:
        solve = of_trials(trials)
        for k in range(splits):
            unseen = coordinates([subject.fold(k, splits, True).average() for subject in trials])
            seen = [subject.fold(k, splits, False) for subject in trials]
            folds.append(_Fold(of_trials(seen), unseen, present))
    else:
        solve = _solver(parts, None, ties)
        if validate:
            folds, shifted = _folds_of_time(parts, present, ties)

    @cache
    def held_out(penalties: Penalties, count: int) -> tuple[ViewStack, Array]:
        """With it comes the correlation that chance gives."""
        advance()
        chance = _held_out(shifted, penalties, count).sharing() if shifted else np.zeros(count)
        return _held_out(folds, penalties, count), chance.clip(0)

    def merit(penalties: Penalties) -> float:
        stack, chance = held_out(penalties, min(count, _JUDGED))
        sharing = stack.sharing()
        return float(sharing.mean() + sharing.max() - chance.mean() - chance.max())

    def result(penalties: Penalties, needed: bool) -> Canonical:
        weights = solve(penalties, count)
        fitted = ViewStack(_components(parts, weights), present)
        unseen, chance = held_out(penalties, count) if validate else (fitted, np.zeros(count))
        # Neighbouring components swap places between folds.
        falling = isotonic_regression(unseen.sharing(), increasing=False).x
        sharing = falling - chance[:_JUDGED].mean()
        pairs = zip(weights, directions, strict=True)
        on_white = [matrix.T * (view.strength / view.typical) for matrix, view in pairs]
        return Canonical(list(directions), on_white, fitted, unseen, sharing, penalties, needed)

    with progress("Cross-validating") as advance:
        if known:
            return result(known, needed=True)
        widest = max(view.rank for view in directions)
        needed = True
        best = Penalties()
        if not trials and (widest == 1 or present.sum(axis=1).min() > 3 * widest):
            plain = result(UNPENALISED, needed=False)
            needed = plain.overfit > OVERFIT and widest > 1
            if not needed and (count == widest or plain.overfit < _SLIGHT_OVERFIT):
                return plain
            best = max(best, UNPENALISED, key=merit) if not shifted else best
        # One penalty at a time, and the tie once more, since the others move its best value.
        usable = {"tie": ties is not None, "noise": splits > 1, "ridge": True}
        doubt = _DOUBT / (len(views) - 1) if shifted else 0
        for name in [name for name in (*_GRID, "tie") if usable[name]]:
            rival = max((best._replace(**{name: value}) for value in _GRID[name]), key=merit)
            best = rival if merit(rival) > merit(best) + doubt else best
        return result(best, needed)
