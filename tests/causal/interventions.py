"""Variations of `hw.datasets.latent_causes`, for its tests and its benchmark."""

import numpy as np
from scipy.special import expit

import headwater as hw
from headwater.core.arrays import standardise
from headwater.datasets._networks import _drawn


def variables(rng, d, n, targets, spreads=None, soft=False, draw=None):
    """The variables, each row's condition, and the edges.

    Each of `targets` is the variables that one condition sets. With `spreads`, a range of standard
    deviations, no mean is shifted. `soft` is the share of its causes' effect that a target keeps.
    """
    draw = draw or rng.standard_normal
    weights = rng.uniform(0.5, 1, (d, d)) * rng.choice([-1, 1], (d, d))
    weights = np.triu(weights * (rng.random((d, d)) < 3 / d), 1)
    conditions = np.repeat(np.arange(len(targets) + 1), n)
    z = draw((len(conditions), d)) * rng.uniform(0.7, 1.3, d)
    for j in range(d):
        setting = [k for k, chosen in enumerate(targets, 1) if j in chosen]
        for k in setting:
            level = 0 if spreads else rng.choice([-1, 1]) * rng.uniform(1, 2)
            z[conditions == k, j] = level + rng.uniform(*(spreads or (0.3, 0.6))) * draw(n)
        z[:, j] += (z @ weights[:, j]) * np.where(np.isin(conditions, setting), soft, 1.0)
    return standardise(z), conditions, {(i, j) for i, j in np.argwhere(weights).tolist()}


def mixture(seed, targets=None, d=5, channels=20, n=2000, noise=0.05, **how):
    """By default each variable has one condition, in order. `noise` may differ by channel."""
    rng = np.random.default_rng(seed)
    targets = [[j] for j in range(d)] if targets is None else targets
    z, conditions, edges = variables(rng, d, n, targets, **how)
    x = standardise(z @ rng.normal(size=(d, channels)))
    return hw.datasets.Intervened(z, x + noise * rng.normal(size=x.shape), conditions, edges)


def sprites(seed, n=2000, size=32):
    """Images of a square whose x, y, side and hue cause each other, in a random order."""
    rng = np.random.default_rng(seed)
    z, conditions, edges = variables(rng, 4, n, [[0], [1], [2], [3]])
    low, high = np.array([0.2, 0.2, 0.15, 0]), np.array([0.8, 0.8, 0.35, 2 / 3])
    images = _drawn(low + (high - low) * expit(z[:, rng.permutation(4)]), size)
    return hw.datasets.Intervened(z, images, conditions, edges)
