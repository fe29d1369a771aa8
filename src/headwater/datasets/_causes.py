"""Variables that cause each other, behind a mixing, under conditions that each change one."""

from typing import NamedTuple

import numpy as np

from headwater.core.arrays import Array, standardise
from headwater.core.validation import RandomState, check_count, check_positive, generator
from headwater.datasets._networks import smooth_mixing


class Intervened(NamedTuple):
    """Hidden variables and their mixture. Rows are samples.

    Attributes
    ----------
    sources : (rows, d) array
        The truth, with causes before their effects.
    observed : (rows, channels) array
    conditions : (rows,) array
        0 is the control.
    edges : set of (int, int)
        The true graph, as (cause, effect).
    """

    sources: Array
    observed: Array
    conditions: Array
    edges: set[tuple[int, int]]


def latent_causes(
    d: int = 5,
    n_channels: int = 20,
    n: int = 2000,
    *,
    layers: int = 0,
    soft: bool = False,
    untouched: int = 0,
    noise: float = 0.05,
    random_state: RandomState = None,
) -> Intervened:
    """A linear Gaussian causal model, under a control and one condition for each variable.

    Parameters
    ----------
    d, n_channels, n : int
        The numbers of variables, of channels, and of rows in each condition.
    layers : int
        The depth of a network that bends the mixture. With 0 or 1 it stays linear.
    soft : bool
        Whether a condition only changes its variable's noise. By default it also cuts the variable
        off from its causes.
    untouched : int
        How many variables get no condition.
    noise : float
        Its standard deviation; each channel's signal has 1.
    random_state : int or Generator, optional

    Returns
    -------
    Intervened
    """
    check_count("untouched", untouched, 0, check_count("d", d, 2) - 1)
    rng = generator(random_state)
    weights = rng.uniform(0.5, 1, (d, d)) * rng.choice([-1, 1], (d, d))
    weights = np.triu(weights * (rng.random((d, d)) < 3 / d), 1)
    targets = np.array([-1, *rng.permutation(d)[untouched:]])
    conditions = np.repeat(np.arange(len(targets)), check_count("n", n, 2))
    z = rng.normal(size=(len(conditions), d)) * rng.uniform(0.7, 1.3, d)
    for j in range(d):
        is_set = targets[conditions] == j
        level = rng.choice([-1, 1]) * rng.uniform(1, 2)
        z[is_set, j] = rng.normal(level, rng.uniform(0.3, 0.6), is_set.sum())
        z[:, j] += (z @ weights[:, j]) * (soft | ~is_set)
    z = standardise(z)
    x = standardise(z @ rng.normal(size=(d, check_count("n_channels", n_channels, d))))
    x = standardise(smooth_mixing(x, layers, rng)) if layers else x
    x += check_positive("noise", noise, or_zero=True) * rng.normal(size=x.shape)
    return Intervened(z, x, conditions, {(i, j) for i, j in np.argwhere(weights).tolist()})
