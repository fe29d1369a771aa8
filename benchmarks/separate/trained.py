"""Problems for nonlinear models and VAEs, on which `calibration` tests the audit.

They have two or three sources and short training, so that each can have several draws.
"""

from functools import partial

import numpy as np
from scipy.signal import lfilter
from scipy.stats import zscore

import headwater as hw
from headwater import datasets
from headwater.datasets._networks import smooth_mixing


def network(d, law, random_state):
    """Mixing that nothing here can identify."""
    rng = np.random.default_rng(random_state)
    sources = getattr(rng, law)(size=(6000, d))
    return sources, smooth_mixing(sources, 3, rng), None


def equal_spectra(random_state):
    rng = np.random.default_rng(random_state)
    sources = zscore(lfilter([1], [1, -0.7], rng.normal(size=(6000, 2)), axis=0))
    return sources, smooth_mixing(sources, 3, rng), None


def with_noise(problem, level, random_state):
    sources, x, u = problem(random_state=random_state)
    noise = np.random.default_rng(random_state + 1).normal(size=x.shape)
    return sources, x + level * x.std() * noise, u


def two_views(random_state):
    drawn = datasets.two_views(2, 6000, both_noisy=True, random_state=random_state)
    return drawn.sources, drawn.views


def gaussian_views(random_state):
    rng = np.random.default_rng(random_state)
    sources = rng.normal(size=(6000, 2))
    corrupted = [sources + 0.5 * rng.normal(size=sources.shape) for _ in range(2)]
    return sources, [smooth_mixing(view, 3, rng) for view in corrupted]


def shifted(random_state):
    """Gaussian sources whose means, and nothing else, follow a label."""
    rng = np.random.default_rng(random_state)
    label = rng.integers(8, size=6000)
    sources = rng.normal(size=(6000, 2)) + rng.normal(size=(8, 2))[label]
    return sources, sources @ rng.normal(size=(2, 2)), label


def case(problem, kind, **settings):
    """A draw from a seed, and a model for so many sources."""
    settings = {"n_init": 2, "max_iter": 1200, **settings}
    return lambda seed: problem(random_state=seed), partial(kind, **settings)


MOEBIUS = partial(datasets.moebius, 2, 5000, near_pole=True)
IN_TIME = partial(datasets.autocorrelated, 2, 6000)
SEGMENTS = partial(datasets.segments, 2, 12, 500)
VAE = {"kind": hw.VAE, "width": 16, "n_init": 1}
TRAINED = {
    "IMA, conformal": case(MOEBIUS, hw.IMA, mixing="conformal"),
    "IMA, curvilinear": case(partial(datasets.curvilinear, 2, 5000), hw.IMA),
    "post-nonlinear": case(partial(datasets.post_nonlinear, 2, 5000), hw.PostNonlinearICA),
    "auxiliary": case(SEGMENTS, hw.AuxiliaryICA),
    "temporal": case(IN_TIME, hw.TemporalICA),
    "two views": case(two_views, hw.MultiViewICA),
    "temporal, equal spectra": case(equal_spectra, hw.TemporalICA),
    "two Gaussian views": case(gaussian_views, hw.MultiViewICA),
    "post-nonlinear, wrong model": case(MOEBIUS, hw.PostNonlinearICA),
    "IMA, wrong model": case(partial(network, 2, "uniform"), hw.IMA),
    "temporal, noise": case(partial(with_noise, IN_TIME, 0.3), hw.TemporalICA),
    "auxiliary, noise": case(partial(with_noise, SEGMENTS, 0.3), hw.AuxiliaryICA),
    "VAE": case(partial(datasets.moebius, 3, 6000), prior="uniform", **VAE),
    "VAE, noise": case(partial(with_noise, MOEBIUS, 0.4), prior="uniform", **VAE),
    "VAE, wrong model": case(partial(network, 2, "uniform"), prior="uniform", **VAE),
    "VAE, shifted means": case(shifted, prior="conditional", **VAE),
}
