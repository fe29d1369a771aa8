"""Which of several views' components are shared, by which views, and how noisily."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from headwater.core.arrays import Array, standardise
from headwater.core.stats.marginals import normal_scores
from headwater.separate.views import CHANCE, ViewStack

LEAST_SHARING = 0.1
_BUMPS, _PLACES, _NEIGHBOURS, _THIN = 60, 200, 100, 0.12


def shared_by(stack: ViewStack, least: float = LEAST_SHARING) -> Array:
    """(views, d): whether each view's component agrees with another's, beyond chance."""
    apart = 1 - np.eye(len(stack.present))
    best = (stack.correlations() * apart).max(axis=2).T
    return best > np.maximum(CHANCE / np.sqrt(stack.effective_rows()), least)


def loadings(stack: ViewStack, sees: Array) -> Array:
    """(views, d): each component's correlation with its source, by a one-factor fit."""
    together = stack.present.astype(np.float64) @ stack.present.T > 2
    pairs = sees.T[:, :, None] * sees.T[:, None] * together * (1 - np.eye(len(sees)))
    correlations, found = stack.correlations() * pairs, np.full((*sees.T.shape, 1), 0.7)
    for _ in range(200):
        step = correlations @ found / np.maximum(pairs @ found**2, 1e-12)
        found = ((found + step) / 2).clip(0.05, 0.9995)
    return found[..., 0].T


def _unexplained(y: Array, by: list[int], rng: np.random.Generator) -> Array:
    """What smooth functions of the columns `by` leave of all the columns."""
    if not by:
        return y
    inputs, count = y[:, by], min(_BUMPS * len(by), len(y) // 20)
    first, second = np.triu_indices(len(by))
    distances = cdist(inputs, inputs[rng.choice(len(y), count, replace=False)], "sqeuclidean")
    basis = np.hstack([inputs, inputs[:, first] * inputs[:, second], np.exp(-distances / len(by))])
    basis = standardise(basis)
    gram = basis.T @ basis + 1e-6 * len(y) * np.eye(basis.shape[1])
    return y - basis @ np.linalg.solve(gram, basis.T @ y)


def distinct_components(stack: ViewStack, rng: np.random.Generator) -> list[int]:
    """Those that are shared, less those that are only functions of others.

    Each in turn is the one with the most covariance between two views that the earlier ones leave.
    """
    d, chosen = stack.values.shape[1], list[int]()
    scores = [
        standardise(normal_scores(own.T[rows]))
        for own, rows in zip(stack.values, stack.present, strict=True)
    ]
    present = stack.present.astype(np.float64)
    overlap, apart = np.maximum(present @ present.T, 1), 1 - np.eye(len(present))
    least = np.maximum(CHANCE / np.sqrt(stack.effective_rows()), LEAST_SHARING)
    while len(chosen) < d:
        left = np.zeros((d, *present.shape))
        for view, own in enumerate(scores):
            left[:, view, stack.present[view]] = _unexplained(own, chosen, rng).T
        common = (left @ left.swapaxes(1, 2) / overlap * apart).max(axis=(1, 2))
        if not (common > least).any():
            break
        chosen.append(int(np.where(common > least, common, 0).argmax()))
    return chosen


def local_rank(stack: ViewStack, rng: np.random.Generator) -> int:
    """In how many directions two views move together, among rows that are close in the first.

    Views that share sources with little noise fold them into all the components on offer.
    """
    overlap = np.triu(stack.present.astype(np.float64) @ stack.present.T, 1)
    pair = list(np.unravel_index(overlap.argmax(), overlap.shape))
    a, b = (standardise(own.T[stack.present[pair].all(axis=0)]) for own in stack.values[pair])
    if len(a) < 10 * _NEIGHBOURS:
        return a.shape[1]
    near = KDTree(a).query(a[rng.integers(len(a), size=_PLACES)], _NEIGHBOURS)[1]
    cross = (a[near] - a[near].mean(axis=1, keepdims=True)).swapaxes(1, 2) @ b[near]
    strengths = np.linalg.svd(cross, compute_uv=False)
    return int((np.median(strengths / strengths[:, :1], axis=0) > _THIN).sum())
