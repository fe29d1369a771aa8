"""What several views of the same sources must be like to identify them."""

from itertools import pairwise

import numpy as np

from headwater.core.arrays import Array, standardise
from headwater.core.errors import listing
from headwater.core.stats.marginals import normal_scores
from headwater.separate.views import PooledViews, ViewStack

_BINS = 8
# Correlations this small are within what an imperfect fit leaves.
_SLACK = 0.03
# docs/multi-view.md says what each of these measures.
CONDITION_LIMITS = {
    "variance_ratio": 100.0,
    "residual_mean": 0.1,
    "residual_correlation": 0.1,
    "residual_trend": 0.15,
    "residual_spread": 0.15,
}


def _beyond(values: Array, chance: float) -> float:
    return float(np.sqrt(np.maximum(np.nanmax(values) - chance, 0.0)))


def additivity(stack: ViewStack, noise: Array) -> dict[str, float]:
    """How far the views are from `shared response + noise of their own`, at worst."""
    stack = stack.take(stack.present.all(axis=0))
    seen, count = PooledViews.of(stack, noise), stack.present.shape[1]
    residual = stack.values - seen.mean
    spread = residual.std(axis=2, keepdims=True) + 1e-12
    standard = (residual - residual.mean(axis=2, keepdims=True)) / spread
    # Taking away their own mean correlates the residuals, by this much.
    implied = np.eye(len(noise)) * noise.T[..., None] ** 2 - 1 / seen.precision[:, :1, None]
    own = np.sqrt(np.einsum("dvv->dv", implied))
    each = standard.swapaxes(0, 1)
    excess = each @ each.swapaxes(1, 2) / count - implied / (own[..., None] * own[:, None])
    bins = np.array_split(np.argsort(seen.mean, axis=1), _BINS, axis=1)
    parts = [np.take_along_axis(standard, rows[None], axis=2) for rows in bins]
    means, sizes = (np.array([f(part, axis=2) for part in parts]) for f in (np.mean, np.std))
    variances = stack.values.var(axis=2)
    return {
        "variance_ratio": float((variances.max(axis=0) / variances.min(axis=0)).max()),
        "residual_mean": _beyond((residual.mean(axis=2) / spread[..., 0]) ** 2, 9 / count),
        "residual_correlation": _beyond(excess**2, 12 / count),
        "residual_trend": _beyond((means**2).mean(axis=0), 3 * _BINS / count),
        "residual_spread": _beyond(np.log(sizes + 1e-12).var(axis=0), 3 * _BINS / count),
    }


def _additivity_note(conditions: dict[str, float]) -> str:
    failed = [
        f"{name.replace('_', ' ')} {conditions[name]:.2f}, limit {limit:g}"
        for name, limit in CONDITION_LIMITS.items()
        if conditions[name] > limit
    ]
    if not failed:
        return (
            "Each view is the shared response plus noise of its own, as far as can be checked, so "
            "that response is the source up to scale and shift."
        )
    return (
        "The views are not quite the shared response plus noise of their own "
        f"({'; '.join(failed)}). The response may be a distorted source, or hold noise "
        "that some views share."
    )


def departure(a: Array, b: Array) -> Array:
    """How far each pair of columns is from Gaussian, whatever map each has been through.

    If it is Gaussian, the sum and the difference of its normal scores are Gaussian and independent.
    """
    a, b = normal_scores(a), normal_scores(b)
    total, gap = standardise(a + b), standardise(a - b)
    size = standardise(np.abs(gap))
    signs = [(size * standardise(x)).mean(axis=0) for x in (total, np.abs(total))]
    tails = 2 * (np.abs(gap).mean(axis=0) - np.sqrt(2 / np.pi))
    return np.abs([*signs, tails]).max(axis=0)


def twins(stack: ViewStack) -> Array:
    """[i, j]: whether the two are jointly Gaussian over the views, and equally correlated.

    Any rotation of such twins fits alike, and a nonlinear model's few refits can agree by luck.
    """
    d = stack.values.shape[1]
    gaussian, limit = np.ones(d, bool), _SLACK + 2 / np.sqrt(stack.present.sum(axis=1).min())
    for k in range(d):
        pairs = pairwise(np.flatnonzero(stack.seen[:, k]))
        found = [
            departure(stack.values[a, k, rows, None], stack.values[b, k, rows, None])
            for a, b in pairs
            if (rows := stack.present[a] & stack.present[b]).sum() > 20
        ]
        gaussian[k] = not found or np.mean(found) < limit
    profile = stack.correlations().reshape(d, -1)
    alike = np.abs(profile[:, None] - profile).max(axis=2) < limit
    return alike & np.outer(gaussian, gaussian)


def view_conditions(
    stack: ViewStack, noise: Array, linear: bool, rng: np.random.Generator
) -> tuple[dict[str, float], list[str]]:
    """How well the theorems' conditions hold, as numbers and in words."""
    if not stack.seen.all():
        which = [
            f"{k} by views {listing(np.flatnonzero(own))}" for k, own in enumerate(stack.seen.T)
        ]
        return {}, [
            f"Not every view has every source. Component {'; '.join(which)}.".replace(
                " by", " is shared by", 1
            )
        ]
    complete = stack.take(stack.present.all(axis=0)).values
    if len(complete) > 2:
        if complete.shape[2] < 50 * _BINS:
            return {}, []
        conditions = additivity(stack, noise)
        return conditions, [_additivity_note(conditions)]
    notes = [
        "Two views do not fix each other's scale or distortion, so the noise levels are rough, "
        "and the shared response is a source only up to a monotone map."
    ]
    if linear or complete.shape[2] < 1000:
        return {}, notes
    from headwater.measure import distinct_views  # slow to import

    both = [distinct_views(a.T, b.T, random_state=rng) for a, b in (complete, complete[::-1])]
    worst = min(both, key=lambda found: (found.rank, -found.failing))
    if worst.verdict == "holds":
        notes.append(
            "The views are sufficiently distinct in both directions: the rows show rank "
            f"{worst.rank} of {worst.needed} throughout."
        )
    else:
        notes.append(f"For the sources of view {both.index(worst)}: {worst}")
    return {"distinct_rank": worst.rank, "distinct_rank_needed": worst.needed}, notes
