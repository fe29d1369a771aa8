"""What several views of the same sources must be like to identify them."""

from itertools import pairwise

import numpy as np
from numpy.random import Generator

from headwater.core.arrays import Array, standardise
from headwater.core.errors import listing
from headwater.core.stats.marginals import normal_scores
from headwater.separate.views import PooledViews, ViewStack

_BINS = 8  # of the shared response, within which the residuals are compared
_SLACK = 0.03  # correlations this small are within what an imperfect fit leaves
# docs/multi-view.md says what each of these measures.
CONDITION_LIMITS = {
    "variance_ratio": 100.0,
    "residual_mean": 0.1,
    "residual_correlation": 0.1,
    "residual_trend": 0.15,
    "residual_spread": 0.15,
}


def noise_of_mean(stack: ViewStack) -> tuple[Array, Array]:
    """The share of noise in the views' mean, by Spearman and Brown's formula, and the most.

    Two views do not show whose the noise is, and at worst it is all in one of them.
    """
    r = stack.sharing().clip(0, 1)
    views = stack.seen.sum(axis=0).clip(2)
    noise = (1 - r) / (1 + (views - 1) * r)
    return noise, np.where(views == 2, 1 - r**2, noise)


def noise_correlations(stack: ViewStack) -> Array:
    """[i, j]: how far two components' departures from the views' mean correlate, in any view.

    Each source is taken to have noise of its own. If the true sources depend on each other, the
    independent components are blends of them, and so share their noises.
    """
    rows = stack.values[..., stack.present.all(axis=0)]
    if rows.shape[2] < 2 or not stack.seen.all():
        return np.zeros((rows.shape[1],) * 2)
    residuals = np.array([standardise(view.T) for view in rows - rows.mean(axis=0)])
    correlations = np.abs(residuals.mT @ residuals).max(axis=0) / rows.shape[2]
    return correlations * (1 - np.eye(rows.shape[1]))


def _beyond(squares: Array, chance: float) -> float:
    return float(np.sqrt(np.maximum(np.nanmax(squares) - chance, 0.0)))


def additivity(stack: ViewStack, noise: Array) -> dict[str, float]:
    """How far complete views are from `shared response + noise of their own`, at worst."""
    pooled = PooledViews.of(stack, noise)
    rows = stack.present.shape[1]
    residual = stack.values - pooled.mean
    mean = residual.mean(axis=2, keepdims=True)
    scale = residual.std(axis=2, keepdims=True) + 1e-12
    standard = (residual - mean) / scale
    # Taking away their own mean correlates the residuals, by this much.
    implied = np.eye(len(noise)) * noise.T[..., None] ** 2 - 1 / pooled.precision[:, :1, None]
    sizes = np.sqrt(np.einsum("dvv->dv", implied))
    each = standard.swapaxes(0, 1)
    excess = each @ each.mT / rows - implied / (sizes[..., None] * sizes[:, None])
    bins = np.array_split(np.argsort(pooled.mean, axis=1), _BINS, axis=1)
    parts = [np.take_along_axis(standard, members[None], axis=2) for members in bins]
    trend = np.mean([part.mean(axis=2) ** 2 for part in parts], axis=0)
    heteroscedasticity = np.var([np.log(part.std(axis=2) + 1e-12) for part in parts], axis=0)
    variances = stack.values.var(axis=2)
    return {
        "variance_ratio": float((variances.max(axis=0) / variances.min(axis=0)).max()),
        "residual_mean": _beyond((mean / scale) ** 2, 9 / rows),
        "residual_correlation": _beyond(excess**2, 12 / rows),
        "residual_trend": _beyond(trend, 3 * _BINS / rows),
        "residual_spread": _beyond(heteroscedasticity, 3 * _BINS / rows),
    }


def _from_gaussian(pair: Array) -> float:
    """How far two columns are from jointly Gaussian, whatever map each has been through.

    If they are, the sum and the difference of their normal scores are Gaussian and independent.
    """
    total, gap = standardise(normal_scores(pair) @ [[1, 1], [1, -1]]).T
    signs = standardise(np.abs(gap)[:, None]).T @ standardise(np.column_stack([total, abs(total)]))
    tails = 2 * (np.abs(gap).mean() - np.sqrt(2 / np.pi))
    return float(max(np.abs(signs).max() / len(pair), abs(tails)))


def _chance(stack: ViewStack) -> float:
    return 2 / np.sqrt(stack.present.sum(axis=1).min())


def jointly_gaussian(stack: ViewStack) -> Array:
    """For each component, whether its estimates in neighbouring views look jointly Gaussian."""
    departures = []
    for values, seen in zip(stack.values.swapaxes(0, 1), stack.seen.T, strict=True):
        pairs = [
            values[[a, b]][:, stack.present[a] & stack.present[b]].T
            for a, b in pairwise(np.flatnonzero(seen))
        ]
        departures.append(np.mean([_from_gaussian(pair) for pair in pairs if len(pair) > 20] or 0))
    return np.array(departures) < _SLACK + _chance(stack)


def seen_alike(stack: ViewStack) -> Array:
    """[i, j]: whether the two are equally correlated between views, or share their noise.

    If they are Gaussian too, the views cannot tell them apart.
    """
    profile = stack.correlations().reshape(stack.values.shape[1], -1)
    alike = np.abs(profile[:, None] - profile).max(axis=2) < _SLACK + _chance(stack)
    return alike | (noise_correlations(stack) > _SLACK + 2 * _chance(stack))


def view_conditions(
    stack: ViewStack, noise: Array, linear: bool, rng: Generator
) -> tuple[dict[str, float], list[str]]:
    """How well the theorems' conditions hold, as numbers and in words."""
    if not stack.seen.all():
        sharers = (
            f"Component {k} is shared by views {listing(np.flatnonzero(views))}."
            for k, views in enumerate(stack.seen.T)
        )
        return {}, [" ".join(["Not every view has every source.", *sharers])]
    complete = stack.take(np.flatnonzero(stack.present.all(axis=0)))
    views, _, rows = complete.values.shape
    if views > 2:
        if rows < 50 * _BINS:
            return {}, []
        conditions = additivity(complete, noise)
        failed = "; ".join(
            f"{name.replace('_', ' ')} {conditions[name]:.2f}, limit {limit:g}"
            for name, limit in CONDITION_LIMITS.items()
            if conditions[name] > limit
        )
        return conditions, [
            f"The views are not quite the shared response plus noise of their own ({failed}). The "
            "response may be a distorted source, or hold noise that some views share."
            if failed
            else "Each view is the shared response plus noise of its own, as far as can be "
            "checked, so that response is the source up to scale and shift."
        ]
    two = (
        "Two views do not fix each other's scale or distortion, so the noise levels are rough, "
        "and the shared response is a source only up to a monotone map."
    )
    if linear or rows < 1000:
        return {}, [two]
    from headwater.measure import distinct_views  # slow to import

    first, second = complete.values.mT
    both = [distinct_views(a, b, random_state=rng) for a, b in ((first, second), (second, first))]
    worst = min(both, key=lambda result: (result.rank, -result.failing))
    note = (
        "The views are sufficiently distinct in both directions: the rows show rank "
        f"{worst.rank} of {worst.needed} throughout."
        if worst.verdict == "holds"
        else f"For the sources of view {both.index(worst)}: {worst}"
    )
    return {"distinct_rank": worst.rank, "distinct_rank_needed": worst.needed}, [two, note]
