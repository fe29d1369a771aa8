"""Encoders whose aggregate posterior is known."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from headwater.core.arrays import Array
from headwater.core.validation import RandomState, check_count, check_positive, generator

_INPUTS = 20  # as in the paper


class Encoded(NamedTuple):
    """The posteriors of some rows, and the truth about their population.

    Attributes
    ----------
    mean, logvar : (n, d) arrays
        Each row's Gaussian posterior.
    true_mean : (d,) array
    true_cov : (d, d) array
        The moments of the population's aggregate posterior.
    kl : float
        Its KL divergence from N(0, I), in nats.
    """

    mean: Array
    logvar: Array
    true_mean: Array
    true_cov: Array
    kl: float


def linear_encoder(
    d: int = 4,
    n: int = 500,
    *,
    shift: float = 1.0,
    noise: float = 0.5,
    random_state: RandomState = None,
) -> Encoded:
    """The linear encoder of Rubenstein et al. (2019), whose aggregate posterior is Gaussian.

    Parameters
    ----------
    d, n : int
        The numbers of dimensions (at most 20) and of rows.
    shift : float
        How far it is moved from N(0, I).
    noise : float
        Each posterior's standard deviation.
    random_state : int or Generator, optional

    Returns
    -------
    Encoded
    """
    rng = generator(random_state)
    d = check_count("d", d, most=_INPUTS)
    noise = check_positive("noise", noise)
    tilt = rng.normal(size=(d, _INPUTS))
    direction = rng.normal(size=d)
    weights = 0.5 * np.eye(d, _INPUTS) + shift * tilt / np.linalg.norm(tilt)
    bias = shift * direction / np.linalg.norm(direction)
    mean = rng.normal(size=(check_count("n", n), _INPUTS)) @ weights.T + bias
    cov = weights @ weights.T + noise**2 * np.eye(d)
    kl = (np.trace(cov) + bias @ bias - d - np.linalg.slogdet(cov)[1]) / 2
    return Encoded(mean, np.full_like(mean, 2 * np.log(noise)), bias, cov, float(kl))


def clustered_encoder(
    d: int = 4,
    n: int = 2_000,
    *,
    noise: float = 0.2,
    spread: float = 0.2,
    clusters: int = 8,
    random_state: RandomState = None,
) -> Encoded:
    """Posteriors in tight clusters, far from any Gaussian.

    Parameters
    ----------
    d, n : int
        The numbers of dimensions and of rows.
    noise : float
        Each posterior's standard deviation.
    spread : float
        The standard deviation of the means within a cluster.
    clusters : int
    random_state : int or Generator, optional

    Returns
    -------
    Encoded
        Its `kl` is good to about 0.01.
    """
    rng = generator(random_state)
    d = check_count("d", d)
    noise = check_positive("noise", noise)
    centres = rng.normal(size=(check_count("clusters", clusters), d))

    def draw(size: int, scale: float) -> Array:
        return centres[rng.integers(clusters, size=size)] + scale * rng.normal(size=(size, d))

    mean = draw(check_count("n", n), spread)
    scale = float(np.hypot(noise, spread))
    z = draw(100_000, scale)
    distance = cdist(centres, z, "sqeuclidean")
    log_q = logsumexp(-distance / (2 * scale**2), axis=0) - np.log(clusters) - d * np.log(scale)
    cov = np.atleast_2d(np.cov(centres.T, bias=True)) + scale**2 * np.eye(d)
    kl = float((log_q + (z**2).sum(axis=1) / 2).mean())
    return Encoded(mean, np.full_like(mean, 2 * np.log(noise)), centres.mean(axis=0), cov, kl)
