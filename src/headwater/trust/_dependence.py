"""How much components still depend on each other, beyond what chance would give.

Chance is measured on surrogates, in which one component is shifted in time. A shift keeps each
source's own rhythm and silences, which shuffling would not, and so serves time series and
independent rows alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.spatial.distance import cdist, squareform
from scipy.special import stdtrit
from scipy.stats import iqr

from headwater.core.arrays import Array, standardise
from headwater.core.criteria import Criteria
from headwater.core.stats.marginals import ranked, ranks
from headwater.core.stats.whitening import whitener
from headwater.kernels.histograms import pair_histograms
from headwater.separate.conditions import Conditions

SHIFTS = 12  # surrogates for each statistic
# Noise is added before ranking, of so many standard deviations; the most for spiky sources.
_LEAST_DITHER = 0.1
_MOST_DITHER = 0.25
_DITHERED_ROWS = 15_000  # shorter data are repeated, so that the dither's own noise averages out
_MOST_PAIRED = 10**7  # rows times components squared
# Sensor noise makes the quiet backgrounds of well separated sources correlate. This much is
# allowed for, as a squared correlation.
_BACKGROUND = 0.08
# The edges of the histograms' bins. The outer are narrow, as brief events lie in the tails.
_QUANTILES = (0.03, 0.13, 0.3, 0.5, 0.7, 0.87, 0.97)
_COARSE_QUANTILES = (0.15, 0.5, 0.85)
_FEW_ROWS = 1500  # below which the coarse bins are used
_MOST_WITH_PRODUCTS = 16  # components
_CLEARLY = 5  # standard errors


def shifts(rows: int, count: int, rng: Generator) -> Array:
    """0 for the data as they are, and then so many shifts at random places in the middle 80%."""
    spaced = (np.arange(count) + rng.uniform(size=count)) / count
    return np.append(0, np.maximum(rows * (0.1 + 0.8 * spaced), 1).astype(int))


class Excess(NamedTuple):
    """A statistic less its mean under chance, and the size that chance alone could reach."""

    value: Array
    chance: Array

    @classmethod
    def of(cls, statistics: Sequence[Array] | Array, alpha: float) -> "Excess":
        """From its value on the data, followed by its values on the surrogates.

        `alpha` is for one test. The statistics are sums of squares, whose cube roots are close to
        Gaussian (Wilson and Hilferty, 1931).
        """
        roots = np.cbrt(statistics[1:])
        mean = np.mean(statistics[1:], axis=0)
        multiple = -stdtrit(len(roots) - 1, alpha) * np.sqrt(1 + 1 / len(roots))
        reach = (roots.mean(axis=0) + multiple * roots.std(axis=0, ddof=1)) ** 3
        return cls(np.maximum(statistics[0] - mean, 0.0), np.maximum(reach - mean, 0.0))

    @property
    def certain(self) -> Array:
        """The part of the value that chance cannot explain."""
        return np.maximum(self.value - self.chance, 0)

    def limit(self, effect: float) -> Array:
        return np.maximum(effect, self.chance)

    def worse(self, other: "Excess") -> "Excess":
        """Entry by entry, whichever shows more that chance does not explain."""
        return Excess(*np.where(other.certain > self.certain, other, self))


@dataclass(frozen=True)
class Dependence:
    pairs: Excess  # [i, j]: their dependence in nats
    predictable: Excess  # [i]: the share of i's rank variance that all the others explain
    predictors: Array  # [i, j]: the part of that share in which j is involved

    @classmethod
    def of_pairs(cls, nats: Array) -> "Dependence":
        """Where no more is known, and chance is already allowed for."""
        zeros = np.zeros_like(nats)
        return cls(Excess(nats, zeros), Excess(zeros[0], zeros[0]), zeros)

    def links(self, criteria: Criteria) -> Array:
        """[i, j]: whether the two depend on each other materially."""
        main = self.predictors >= 0.4 * self.predictors.max(axis=1, keepdims=True)
        predicted = self.predictable.value > self.predictable.limit(criteria.predictability)
        paired = self.pairs.value > self.pairs.limit(criteria.dependence)
        links = paired | (predicted[:, None] & main)
        return links | links.T


def _dithered_ranks(sources: Array, rng: Generator) -> Array:
    """Ranks from 0 to 1, under noise that hides leaks too small to matter.

    Ranks magnify the quiet background of a spiky or often silent source, where the faintest leak
    from another decides them. So the more of its variance lies outside its bulk, the more noise.
    """
    bulk = iqr(sources, axis=0, scale="normal")
    level = np.maximum(_MOST_DITHER * np.sqrt(np.maximum(1 - bulk**2, 0)), _LEAST_DITHER)
    return (ranks(sources + level * rng.normal(size=sources.shape)) - 0.5) / len(sources)


def _keep_their_axes(sources: Array) -> Array:
    """[i, j]: whether turning the pair by 45° clearly changes the sum of their absolute values.

    If not, as for a ring or a round cloud, they are two coordinates of one source.
    """
    sizes = np.abs(sources.T).astype(np.float32)
    gaps = (np.float32(2**0.5) * np.maximum(size, sizes) - size - sizes for size in sizes)
    return np.array(
        [
            np.abs(gap.mean(axis=1)) * len(sources) ** 0.5 > _CLEARLY * gap.std(axis=1)
            for gap in gaps
        ]
    )


def _information(codes: Array, bins: int, shift: int, distinct: Array) -> Array:
    """½ log(1 + χ²) for every pair, which for Gaussian variables is their mutual information.

    Two parts of χ² are harmless. One changes sign with both variables, as a correlation does, and
    counts only beyond what sensor noise causes. The other changes sign with neither, and so ties
    size to size. It does not count for `distinct` pairs that grow loud together.
    """
    joint = pair_histograms(codes, bins, shift) / codes.shape[1]
    independent = joint.sum(axis=1, keepdims=True) * joint.sum(axis=2, keepdims=True)
    residual = (joint - independent) / np.sqrt(independent)
    odd = residual - residual[:, ::-1]
    even = residual + residual[:, ::-1]
    signs = (odd - odd[:, :, ::-1]) / 4
    sizes = (even + even[:, :, ::-1]) / 4
    total, of_signs, of_sizes = (np.square(x).sum(axis=(1, 2)) for x in (residual, signs, sizes))
    loud_together = distinct & (sizes[:, 0, 0] > 0)
    chi2 = total - np.minimum(of_signs, _BACKGROUND) - of_sizes * loud_together
    return squareform(np.log1p(np.maximum(chi2, 0)) / 2)


def _prediction(scores: Array, offsets: Array, rows: int, alpha: float) -> tuple[Excess, Array]:
    """Regress each component on the others' squares and products.

    Only this shows nonlinear mixing of many sources, in which each pair is nearly independent.
    """
    d = scores.shape[1]
    products = d <= _MOST_WITH_PRODUCTS and rows > 10 * d * d
    i, j = np.triu_indices(d) if products else np.diag_indices(d)
    involves = np.eye(d, dtype=bool)[i] | np.eye(d, dtype=bool)[j]
    features = standardise(scores[:, i] * scores[:, j]).T.astype(np.float32) / len(scores)
    shares = np.array([(features @ np.roll(scores, s, axis=0)) ** 2 * ~involves for s in offsets])
    return Excess.of(shares.sum(axis=1, dtype=float), alpha / d), shares[0].T @ involves


def measure_dependence(sources: Array, strict: bool, alpha: float, rng: Generator) -> Dependence:
    """Of standardised sources in their original order. If `strict`, being loud together counts."""
    d = sources.shape[1]
    if d == 1:
        return Dependence.of_pairs(np.zeros((1, 1)))
    most = max(_MOST_PAIRED // d**2, _DITHERED_ROWS)
    sources = sources[np.sort(rng.permutation(len(sources))[:most])]
    rows = len(sources)
    repeats = max(_DITHERED_ROWS // len(sources), 1)
    quantiles = _dithered_ranks(np.repeat(sources, repeats, axis=0), rng)
    edges = _QUANTILES if rows >= _FEW_ROWS else _COARSE_QUANTILES
    codes = np.ascontiguousarray(np.searchsorted(edges, quantiles.T), np.uint8)
    distinct = _keep_their_axes(sources)[np.triu_indices(d, 1)] & (not strict)
    offsets = shifts(rows, SHIFTS, rng) * repeats
    nats = [_information(codes, len(edges) + 1, shift, distinct) for shift in offsets]
    return Dependence(
        Excess.of(nats, alpha / len(distinct)),
        *_prediction(standardise(quantiles).astype(np.float32), offsets, rows, alpha),
    )


def correlated_within(blocks: Sequence[Array], rng: Generator) -> Array:
    """[shift, i, j]: the share of i's variance that j explains, with a weight for each block.

    A component that is all but silent in a block explains nothing there.
    """
    rows = sum(map(len, blocks))
    shares = []
    for block in blocks:
        energy = np.square(block).sum(axis=0) + 0.1 * len(block)
        offsets = shifts(len(block), SHIFTS, rng)
        shares.append([(np.roll(block, s, axis=0).T @ block) ** 2 / energy for s in offsets])
    return np.sum(shares, axis=0) / rows * (1 - np.eye(blocks[0].shape[1]))


# Dependence given an auxiliary variable, or the sources' own past. The allowance for those is
# fitted here afresh, so that it owes nothing to the model under audit.


def _smooth_basis(inputs: Array, count: int, rng: Generator) -> Array:
    """An orthonormal basis of smooth functions of the inputs: lines, and bumps in their ranks."""
    scores = ranked(inputs)
    rows, width = inputs.shape
    count = max(min(count, rows // 50), 1)
    distances = cdist(scores, scores[rng.choice(rows, count, replace=False)], "sqeuclidean")
    bumps = np.exp(-distances * count ** (1 / width) / (4 * width))
    columns = np.column_stack([np.ones(rows), standardise(inputs), bumps])
    return columns @ whitener(columns.T @ columns, 1e-10, drop=True)


def _residual(values: Array, basis: Array) -> Array:
    """What is left of the columns when their location and scale follow the basis."""
    left = standardise(values - basis @ (basis.T @ values))
    for _ in range(8):
        size = np.abs(left) / (np.abs(left).mean(axis=0) + 1e-300)
        left = left / np.exp(np.clip(basis @ (basis.T @ (size - 1)), -1, 1))
    return standardise(left)


def by_label(label: Array) -> list[Array]:
    """The positions of each label, from the lowest label up."""
    return list(pd.Series(label).groupby(label).indices.values())


def less_location(values: Array, given: Conditions, rng: Generator) -> Array:
    """Without the part of their mean that the auxiliary variable sets."""
    left = values.copy()
    for rows in by_label(given.label):
        left[rows] -= values[rows].mean(axis=0)
    if given.covariates.shape[1]:
        basis = _smooth_basis(given.covariates, 64, rng)
        left -= basis @ (basis.T @ left)
    return standardise(left)


def given_conditions(
    sources: Array, given: Conditions, strict: bool, alpha: float, rng: Generator
) -> Dependence:
    """The dependence that is left once each source's location and scale follow the conditions."""
    left = sources.copy()
    labelled = by_label(given.label)
    for rows in labelled:
        left[rows] = standardise(left[rows])
    if given.covariates.shape[1]:
        left = _residual(left, _smooth_basis(given.covariates, 64, rng))
    pooled = measure_dependence(left, strict, alpha, rng)
    # Correlations whose sign differs between labels cancel when the labels are pooled.
    squared = correlated_within([ranked(left[rows]) for rows in labelled], rng)
    squared = np.maximum(squared + squared.mT, 0) / 2
    within = Excess.of(-np.log1p(-squared) / 2, alpha / left.shape[1] ** 2)
    within = within._replace(value=np.maximum(within.value - _BACKGROUND / 2, 0))
    return replace(pooled, pairs=pooled.pairs.worse(within))


def given_past(
    sources: Array, rows: Array, lags: int, strict: bool, alpha: float, rng: Generator
) -> Dependence:
    """Independent processes have independent values and independent innovations: check both."""
    past = rows[:, None] - np.arange(1, lags + 1)
    innovations = [_residual(s[rows, None], _smooth_basis(s[past], 12, rng)) for s in sources.T]
    values = measure_dependence(standardise(sources[rows]), strict, alpha, rng)
    new = measure_dependence(np.hstack(innovations), strict, alpha, rng)
    return Dependence(
        values.pairs.worse(new.pairs),
        values.predictable.worse(new.predictable),
        np.maximum(values.predictors, new.predictors),
    )
