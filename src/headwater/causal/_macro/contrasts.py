"""How two interventions differ in an effect, where its causes are the same."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.spatial import KDTree

from headwater.causal._macro.experiments import FEWEST_ROWS
from headwater.core.arrays import Array

_CALIPER = 0.25
_ROUNDS = 6
_MOST_ROWS = 20_000


class EffectDifference(NamedTuple):
    aspect: str
    gap: float  # the first intervention's less the second's
    stderr: float
    rows: int


def _matches(first: Array, second: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Pairs of rows that are each other's nearest, and near; no row is used twice."""
    both = np.vstack([first, second])
    reach = np.sqrt(np.minimum(first.var(axis=0), second.var(axis=0)))
    reach = np.maximum(reach, 1e-9 * np.abs(both).max(axis=0) + 1e-300)
    points = (both - both.mean(axis=0)) / reach + 1e-3 * rng.random(both.shape)  # breaks ties
    left = [rng.permutation(len(part))[:_MOST_ROWS] for part in (first, second)]
    left[1] += len(first)
    found, limit = [np.empty((2, 0), np.intp)], _CALIPER * np.sqrt(both.shape[1])
    for _ in range(_ROUNDS):
        ours, theirs = points[left[0]], points[left[1]]
        distance, there = KDTree(theirs).query(ours, distance_upper_bound=limit)
        back = np.append(KDTree(ours).query(theirs, distance_upper_bound=limit)[1], -1)
        mutual = np.isfinite(distance) & (back[there] == np.arange(len(ours)))
        found.append(np.array([left[0][mutual], left[1][there[mutual]]]))
        left = [left[0][~mutual], np.delete(left[1], there[mutual])]
        if not (mutual.any() and len(left[0]) and len(left[1])):
            break
    pairs = np.hstack(found)
    return pairs[0], pairs[1] - len(first)


def _mean_gap(aspect: str, differences: Array) -> EffectDifference:
    stderr = differences.std(ddof=1) / np.sqrt(len(differences))
    return EffectDifference(aspect, float(differences.mean()), float(stderr), len(differences))


def at_equal_causes(
    causes: Sequence[Array], effects: Sequence[Array], names: Sequence[str], seed: int
) -> Iterator[EffectDifference]:
    """The gap in the mean, then in parts of the causes' range, then in the spread."""
    rows = _matches(causes[0], causes[1], np.random.default_rng(seed))
    if (count := len(rows[0])) < FEWEST_ROWS:
        return
    x, y = ([part[at] for part, at in zip(parts, rows, strict=True)] for parts in (causes, effects))
    centre, scale = x[0].mean(axis=0), x[0].std(axis=0)
    scale = np.where(scale > 1e-9 * np.abs(centre), scale, np.inf)
    powers = range(1, 4 if count > 30 * len(names) else 2)
    bases = [np.hstack([((part - centre) / scale) ** k for k in powers]) for part in x]
    bases = [np.c_[np.ones(count), basis] for basis in bases]
    curves = [np.linalg.lstsq(basis, part)[0] for basis, part in zip(bases, y, strict=True)]
    # Matched rows are close and not equal, so allow for the step between them.
    differences = y[0] - y[1] - (bases[0] - bases[1]) @ (curves[0] + curves[1]) / 2
    yield _mean_gap("mean", differences)
    for name, column in zip(names, (x[0] + x[1]).T, strict=True):
        low, high = np.quantile(column, [1 / 3, 2 / 3])
        parts = {"low": column <= low, "high": column >= high}
        for word, part in (parts | {"middling": (column > low) & (column < high)}).items():
            if 3 * FEWEST_ROWS <= part.sum() < count:
                yield _mean_gap(f"mean at {word} {name}", differences[part])
    residuals = [y[k] - bases[k] @ curves[k] for k in range(2)]
    # The second term averages 0. It adds the error of the centre, which skewed noise passes on.
    spreads = [np.abs(left) - np.sign(left).mean() * left for left in residuals]
    yield _mean_gap("spread", spreads[0] - spreads[1])


def alike(first: Array, second: Array) -> bool:
    """Whether two samples of the causes are shown to have nearly one distribution."""
    sizes = np.abs(np.vstack([first, second])).max(axis=0) + 1e-300
    for a, b in zip((first / sizes).round(9).T, (second / sizes).round(9).T, strict=True):
        if np.ptp(np.r_[a, b]) == 0:
            continue
        test = stats.ks_2samp(a, b, method="asymp")
        if min(len(a), len(b)) < 100 or test.pvalue < 0.01:
            return False
    return True
