"""Which axes come back on other rows, and which of them are loud together."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import squareform
from scipy.stats import binom

from headwater.core.arrays import Array, cross_correlation, standardise
from headwater.core.errors import silenced
from headwater.core.parallel import fan_out
from headwater.separate import ICA

_MOST_ROWS, _MOST_STEPS = 100_000, 300
_LOUD_SHARE, _LEAST_LIFT, _FALSE_LINKS = 0.01, 5.0, 0.01


def _some(sources: Array, rng: np.random.Generator) -> Array:
    return standardise(sources[np.sort(rng.permutation(len(sources))[:_MOST_ROWS])])


def recurrence(sources: Array, rng: np.random.Generator) -> Array:
    """For each axis, how well fits to two disjoint halves of the rows agree on it and with it.

    The halves are fitted from random rotations of the sources. Repeated rows stay in one half.
    """
    y = _some(sources, rng)
    (rows, d), covariance = y.shape, y.T @ y / len(y)
    kinds = np.unique(y[:, :4], axis=0, return_inverse=True)[1].ravel()
    splits = 2 if d >= 100 else 5  # among few axes, chance agreement is common
    sides = [rng.permutation(kinds.max() + 1)[kinds] % 2 for _ in range(splits)]
    halves = [side == k for side in sides for k in range(2)]
    if min(half.sum() for half in halves) <= d + 1:
        return np.zeros(d)

    def refit(task: tuple[Array, int]) -> Array:
        """Its unmixing of the sources, a row for each of them; 0 for one without a match."""
        with silenced():
            tol = "auto" if d >= 100 else 0.05 / rows**0.5
            model = ICA(tol=tol, max_iter=_MOST_STEPS, random_state=task[1]).fit(y[task[0]])
        found = model.components_
        found = found / np.sqrt((found @ covariance * found).sum(axis=1, keepdims=True))
        own, match = linear_sum_assignment(-np.abs(covariance @ found.T))
        matched = np.zeros((d, d))
        matched[own] = found[match]
        return matched

    tasks = list(zip(halves, rng.integers(2**31, size=len(halves)).tolist(), strict=True))
    refits, scores = fan_out(refit, tasks, "Refitting"), []
    for a, b in zip(refits[::2], refits[1::2], strict=True):
        pairs = ((a, b), (a, np.eye(d)), (b, np.eye(d)))
        scores.append(np.min([np.abs((p @ covariance * q).sum(axis=1)) for p, q in pairs], axis=0))
    return np.minimum(np.mean(scores, axis=0), 1.0)


def related(sources: Array, rng: np.random.Generator) -> list[tuple[int, ...]]:
    """Groups of axes whose loudest rows coincide, beyond what a row's overall size explains."""
    size = np.abs(_some(sources, rng))
    (rows, d), typical = size.shape, np.median(size, axis=1, keepdims=True)
    if d < 2:
        return []
    if d >= 20:  # with fewer, a row's size cannot be told from a group's
        size /= np.maximum(typical, 1e-12)
    loud = size > np.quantile(size, 1 - _LOUD_SHARE, axis=0)
    count, overlap = _LOUD_SHARE * rows, cross_correlation(loud, loud)
    chance = binom.isf(_FALSE_LINKS / d**2, int(count) + 1, _LOUD_SHARE) + 1
    least = max(chance / count, _LEAST_LIFT * _LOUD_SHARE) - _LOUD_SHARE
    tree = linkage(squareform(1 - overlap, checks=False), "average")
    member = fcluster(tree, 1 - least, "distance")
    groups = (np.flatnonzero(member == k) for k in np.unique(member))
    return [tuple(group.tolist()) for group in groups if len(group) > 1]
