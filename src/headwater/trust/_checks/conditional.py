"""Dependence among sources once an auxiliary variable, or their own past, is allowed for.

The allowance is fitted here afresh, so that it owes nothing to the model under audit.
"""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from headwater.core.arrays import Array, standardise
from headwater.core.stats.marginals import ranked
from headwater.separate.conditions import Conditions
from headwater.trust._checks.dependence import Dependence, measure_dependence, per_pair
from headwater.trust._checks.surrogates import Excess

# In nats: a correlation of 0.27, as the pooled statistic allows.
_BACKGROUND = 0.038


def _features(inputs: Array, count: int, rng: np.random.Generator) -> Array:
    """An orthonormal basis of smooth functions of the inputs: lines, and bumps in their ranks."""
    ranks = ranked(inputs)
    count = max(min(count, len(inputs) // 50), 1)
    distances = cdist(ranks, ranks[rng.choice(len(ranks), count, replace=False)], "sqeuclidean")
    reach = 4 * inputs.shape[1] / count ** (1 / inputs.shape[1])
    columns = np.column_stack(
        [np.ones(len(inputs)), standardise(inputs), np.exp(-distances / reach)]
    )
    values, vectors = np.linalg.eigh(columns.T @ columns)
    kept = values > 1e-10 * values[-1]
    return columns @ (vectors[:, kept] / np.sqrt(values[kept]))


def _residual(values: Array, basis: Array) -> Array:
    """What is left of the columns when their location and scale follow the basis."""
    left = standardise(values - basis @ (basis.T @ values))
    for _ in range(8):
        size = np.abs(left) / (np.abs(left).mean(axis=0) + 1e-300)
        left = left / np.exp(np.clip(basis @ (basis.T @ (size - 1)), -1, 1))
    return standardise(left)


def _groups(label: Array) -> list[Array]:
    order = np.argsort(label, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(label[order])) + 1)


def within_labels(values: Array, label: Array) -> Array:
    """Standardised for each label on its own."""
    out = np.empty_like(values)
    for rows in _groups(label):
        out[rows] = standardise(values[rows])
    return out


def less_location(values: Array, given: Conditions, rng: np.random.Generator) -> Array:
    """Without the part of their mean that the auxiliary variable sets."""
    left = values.copy()
    for rows in _groups(given.label):
        left[rows] -= values[rows].mean(axis=0)
    if given.covariates.shape[1]:
        basis = _features(given.covariates, 64, rng)
        left -= basis @ (basis.T @ left)
    return standardise(left)


def _label_correlation(
    values: Array, groups: list[Array], alpha: float, rng: np.random.Generator
) -> Excess:
    """Correlations whose sign differs between labels cancel when the labels are pooled."""
    each = [ranked(values[rows]) for rows in groups if len(rows) >= 20]

    def information(shift: float) -> Array:
        total = np.zeros((values.shape[1],) * 2)
        for own in each:
            r = own.T @ np.roll(own, int(shift * len(own)), axis=0) / len(own)
            total += len(own) * np.maximum(-np.log1p(-0.99 * r**2) / 2 - _BACKGROUND, 0)
        return (total + total.T) / (2 * len(values)) * (1 - np.eye(len(total)))

    return Excess.of(
        information(0),
        [information(s) for s in rng.uniform(0.1, 0.9, 16)],
        per_pair(alpha, values.shape[1]),
    )


def given_conditions(
    sources: Array, given: Conditions, alpha: float, rng: np.random.Generator
) -> Dependence:
    left, groups = within_labels(sources, given.label), _groups(given.label)
    if given.covariates.shape[1]:
        basis = _features(given.covariates, 64, rng)
        left = within_labels(_residual(left, basis), given.label)
    pooled = measure_dependence(left, alpha, rng)
    return replace(pooled, pairs=pooled.pairs.worse(_label_correlation(left, groups, alpha, rng)))


def given_past(
    sources: Array, rows: Array, lags: int, alpha: float, rng: np.random.Generator
) -> Dependence:
    """Independent processes have independent values and independent innovations: check both."""
    innovations = []
    for source in sources.T:
        basis = _features(source[rows[:, None] - np.arange(1, lags + 1)], 12, rng)
        innovations.append(_residual(source[rows, None], basis))
    plain = measure_dependence(standardise(sources[rows]), alpha, rng)
    new = measure_dependence(np.hstack(innovations), alpha, rng)
    return Dependence(
        plain.pairs.worse(new.pairs),
        plain.predictable.worse(new.predictable),
        np.maximum(plain.predictors, new.predictors),
    )
