"""How much components still depend on each other, beyond what chance would give."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import squareform
from scipy.stats import iqr

from headwater.core.arrays import Array, standardise
from headwater.core.criteria import Criteria
from headwater.core.parallel import run_ranges
from headwater.kernels.histograms import pair_histograms
from headwater.trust._checks.surrogates import Excess, shifts

_SHIFTS = 16
_DITHER = (0.1, 0.25)
# Short recordings are repeated up to this length, so that the dither's own noise averages out.
_DITHERED_ROWS = 15_000
_MOST_PAIRED = 10**7  # rows times components squared
# The χ² of a correlation of 0.27.
_BACKGROUND = 0.08
# The outer bins are narrow, since brief events such as blinks lie in the tails.
_QUANTILES = (0.03, 0.13, 0.3, 0.5, 0.7, 0.87, 0.97)
_FEW_ROWS, _FEW_QUANTILES = 1500, (0.15, 0.5, 0.85)
_MOST_WITH_PRODUCTS = 16


@dataclass(frozen=True)
class Dependence:
    pairs: Excess  # [i, j]: their dependence in nats
    predictable: Excess  # [i]: the share of i's rank variance that all the others explain
    predictors: Array  # [i, j]: how much of that is lost without j

    def links(self, criteria: Criteria) -> Array:
        """[i, j]: whether the two depend on each other materially."""
        main = self.predictors >= 0.4 * self.predictors.max(axis=1, keepdims=True)
        predicted = self.predictable.above(criteria.predictability)
        links = self.pairs.above(criteria.dependence) | (predicted[:, None] & main)
        return links | links.T


def per_pair(alpha: float, d: int) -> float:
    return alpha / max(d * (d - 1) // 2, 1)


def _without_silence(sources: Array) -> Array:
    """Drop stretches where every source is silent, as in padding: they say nothing of mixing."""
    window = 50
    whole = len(sources) // window * window
    spread = sources[:whole].reshape(-1, window, sources.shape[1]).std(axis=1).max(axis=1)
    moving = spread > 0.03
    if moving.mean() < 0.1:  # smooth sources, not silent ones
        return sources
    return sources[np.pad(np.repeat(moving, window), (0, len(sources) - whole), mode="edge")]


def _dithered(sources: Array, rng: np.random.Generator) -> Array:
    """Add noise that hides leaks too small to matter on each source's own scale.

    Ranks magnify the quiet background of a spiky or often silent source, where the faintest leak
    from another decides them. So the more of its variance lies outside its bulk, the more noise.
    """
    bulk = iqr(sources, axis=0, scale="normal")
    least, most = _DITHER
    level = np.maximum(most * np.sqrt(np.maximum(1 - bulk**2, 0)), least)
    return sources + level * rng.normal(size=sources.shape)


def _information(codes: Array, bins: int, shift: int) -> Array:
    """½ log(1 + χ²) for every pair, which for Gaussian variables is their mutual information.

    Sensor noise makes the backgrounds of well separated sources correlate a little, whereas
    nonlinear mixing ties one's value to the size of another. So the part of χ² that changes sign
    with both variables, as a correlation does, counts only beyond an allowance.
    """
    joint = pair_histograms(codes, bins, shift) / codes.shape[1]
    independent = joint.sum(axis=1, keepdims=True) * joint.sum(axis=2, keepdims=True)
    residual = (joint - independent) / np.sqrt(independent)
    odd = residual - residual[:, ::-1]
    correlated = (((odd - odd[:, :, ::-1]) / 4) ** 2).sum(axis=(1, 2))
    chi2 = (residual**2).sum(axis=(1, 2)) - np.minimum(correlated, _BACKGROUND)
    return squareform(np.log1p(chi2) / 2)


def _features(scores: Array, products: bool) -> tuple[Array, Array]:
    """Second-order terms in the rank scores, and which components each one involves."""
    d = scores.shape[1]
    own = np.eye(d, dtype=bool)
    i, j = np.triu_indices(d) if products else np.diag_indices(d)
    return standardise(scores[:, i] * scores[:, j]), own[i] | own[j]


def _prediction(
    scores: Array, offsets: Array, products: bool, alpha: float
) -> tuple[Excess, Array]:
    """Regress each component on the others. Only this shows nonlinear mixing of many sources."""
    rows, d = scores.shape
    features, involves = _features(scores, products)
    inverse = np.linalg.inv(features.T @ features / rows + 1e-6 * np.eye(len(involves)))
    cross = np.stack([features.T @ np.roll(scores, s, axis=0) / rows for s in (0, *offsets)])
    explained, predictors = np.empty((len(cross), d)), np.zeros((d, d))
    for i in range(d):
        own = involves[:, i]
        # The inverse Gram matrix of the features that do not involve i, by a Schur complement.
        others = inverse - inverse[:, own] @ np.linalg.solve(inverse[own][:, own], inverse[own])
        weights = (cross[:, :, i] * ~own) @ others
        explained[:, i] = (weights * cross[:, :, i] * ~own).sum(axis=1)
        for j in np.delete(np.arange(d), i):
            part = involves[:, j] & ~own
            w = weights[0, part]
            predictors[i, j] = w @ np.linalg.solve(others[np.ix_(part, part)], w)
    return Excess.of(explained[0], explained[1:], alpha / d), predictors


def measure_dependence(sources: Array, alpha: float, rng: np.random.Generator) -> Dependence:
    """Both measures, for standardised sources whose rows are in their original order."""
    if sources.shape[1] == 1:
        pairs, single = np.zeros((1, 1)), np.zeros(1)
        return Dependence(Excess(pairs, pairs), Excess(single, single), pairs)
    sources = _without_silence(sources)
    most = max(_MOST_PAIRED // sources.shape[1] ** 2, _DITHERED_ROWS)
    if len(sources) > most:
        sources = sources[np.sort(rng.choice(len(sources), most, replace=False))]
    distinct, d = sources.shape
    repeats = max(_DITHERED_ROWS // distinct, 1)
    rows = distinct * repeats
    dithered = np.ascontiguousarray(_dithered(np.repeat(sources, repeats, axis=0), rng).T)
    ranks = np.empty(dithered.shape)
    np.put_along_axis(ranks, dithered.argsort(axis=1), (np.arange(rows) + 0.5) / rows, axis=1)
    quantiles = _QUANTILES if distinct >= _FEW_ROWS else _FEW_QUANTILES
    codes, bins = np.searchsorted(quantiles, ranks).astype(np.uint8), len(quantiles) + 1
    offsets = shifts(distinct, _SHIFTS, rng) * repeats
    chance = np.empty((_SHIFTS, d, d))

    def shifted(first: int, last: int) -> None:
        chance[first:last] = [_information(codes, bins, shift) for shift in offsets[first:last]]

    run_ranges(shifted, _SHIFTS)
    products = d <= _MOST_WITH_PRODUCTS and distinct > 10 * d * d
    return Dependence(
        Excess.of(_information(codes, bins, 0), chance, per_pair(alpha, d)),
        *_prediction(standardise(ranks.T), offsets, products, alpha),
    )
