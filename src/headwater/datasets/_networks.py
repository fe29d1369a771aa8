"""Known sources behind networks or pictures, and the labels, views or conditions that show them."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter
from scipy.stats import ortho_group

from headwater.core.arrays import Array, row_blocks, standardise
from headwater.core.validation import RandomState, check_count, check_positive, generator
from headwater.datasets._mixtures import Mixed


class Views(NamedTuple):
    """Several views of the same sources. Rows are samples.

    Attributes
    ----------
    sources : (n, d) array
        The truth.
    corrupted : list of (n, d) arrays
        The sources with each view's noise: the most that one view can reveal. Any sources of the
        view's own come after them.
    views : list of (n, channels) arrays
        Their mixtures, which a method is given.
    """

    sources: Array
    corrupted: list[Array]
    views: list[Array]


def smooth_mixing(x: Array, layers: int, rng: Generator) -> Array:
    """Scaled rotations, with a softened leaky ReLU between each and the next."""
    d = x.shape[1]
    for layer in range(check_count("layers", layers)):
        if layer:
            x = standardise(x)
            x = 0.2 * (x + np.logaddexp(0, 4 * x))
        x = x @ (ortho_group.rvs(d, random_state=rng) * rng.uniform(0.7, 1.3, d))
    return x


def _shape(n: int, d: int) -> tuple[int, int]:
    return check_count("n", n, 2), check_count("d", d, 2)


def segments(
    d: int = 5,
    n_segments: int = 20,
    length: int = 2000,
    *,
    layers: int = 4,
    random_state: RandomState = None,
) -> Mixed:
    """Gaussian sources whose scale changes by segment, as in Khemakhem et al. (2020).

    Parameters
    ----------
    d, n_segments, length : int
        The numbers of sources, of segments, and of rows in each.
    layers : int
        One more than the number of leaky-ReLU layers; 1 leaves the sources unmixed.
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `sources` and `observed` are (n_segments * length, d); `auxiliary` is each row's segment.
    """
    rng = generator(random_state)
    length, d = _shape(length, d)
    segment = np.repeat(np.arange(check_count("n_segments", n_segments)), length)
    scale = rng.uniform(0.01, 3, (n_segments, d))[segment]
    x = sources = rng.normal(size=scale.shape) * scale
    for _ in range(check_count("layers", layers) - 1):
        x = np.maximum(x, 0.2 * x) @ ortho_group.rvs(d, random_state=rng)
    return Mixed(sources, x, segment)


def autocorrelated(
    d: int = 4, n: int = 30_000, *, layers: int = 3, random_state: RandomState = None
) -> Mixed:
    """AR(1) sources with Laplace innovations, through a network.

    Parameters
    ----------
    d, n : int
        The numbers of sources and of rows.
    layers : int
        The depth of the mixing network; 1 is linear.
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `sources` and `observed` are (n, d). Rows are in time order.
    """
    rng = generator(random_state)
    sources = lfilter([1.0], [1.0, -0.7], rng.laplace(size=_shape(n, d)), axis=0)
    return Mixed(sources, smooth_mixing(standardise(sources), layers, rng))


def two_views(
    d: int = 4,
    n: int = 20_000,
    *,
    layers: int = 3,
    both_noisy: bool = False,
    random_state: RandomState = None,
) -> Views:
    """Gaussian sources through two networks. The size of the noise depends on the source.

    Parameters
    ----------
    d, n : int
        The numbers of sources and of rows.
    layers : int
        The depth of the mixing network; 1 is linear.
    both_noisy : bool
        Whether the first view has noise too.
    random_state : int or Generator, optional

    Returns
    -------
    Views
    """
    rng = generator(random_state)
    z = rng.normal(size=_shape(n, d))

    def corrupt() -> Array:
        return z + (0.15 + 0.5 / (1 + np.exp(-2 * z))) * rng.laplace(scale=0.5**0.5, size=z.shape)

    corrupted = [corrupt() if both_noisy else z, corrupt()]
    return Views(z, corrupted, [smooth_mixing(c, layers, rng) for c in corrupted])


def many_views(
    n_views: int = 8,
    d: int = 3,
    n: int = 10_000,
    *,
    noise: float = 0.7,
    layers: int = 2,
    random_state: RandomState = None,
) -> Views:
    """Laplace sources plus Gaussian noise in every view.

    Parameters
    ----------
    n_views : int
    d, n : int
        The numbers of sources and of rows.
    noise : float
        Its standard deviation; the sources' is 1.
    layers : int
        The depth of the mixing network; 1 is linear.
    random_state : int or Generator, optional

    Returns
    -------
    Views
    """
    rng = generator(random_state)
    noise = check_positive("noise", noise)
    z = standardise(rng.laplace(size=_shape(n, d)))
    count = check_count("n_views", n_views, 2)
    corrupted = [z + noise * rng.normal(size=z.shape) for _ in range(count)]
    return Views(z, corrupted, [smooth_mixing(c, layers, rng) for c in corrupted])


def _recorded(x: Array, noise: float, rng: Generator) -> Array:
    """Bent once more and standardised, with white noise."""
    x = standardise(smooth_mixing(x, 2, rng))
    return x + check_positive("noise", noise, or_zero=True) * rng.normal(size=x.shape)


def sensors(
    d: int = 4,
    n_channels: int = 24,
    n_segments: int = 20,
    length: int = 600,
    *,
    noise: float = 0.05,
    random_state: RandomState = None,
) -> Mixed:
    """A few sources of unequal strength, on a curved surface in many noisy channels.

    Each is a Laplace source whose location and scale change by segment.

    Parameters
    ----------
    d, n_channels, n_segments, length : int
        The numbers of sources, of channels, of segments, and of rows in each.
    noise : float
        Its standard deviation; each channel's signal has 1.
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `auxiliary` is each row's segment.
    """
    rng = generator(random_state)
    length, d = _shape(length, d)
    segment = np.repeat(np.arange(check_count("n_segments", n_segments)), length)
    scale = rng.uniform(0.3, 1.6, (n_segments, d))
    shift = rng.uniform(-1, 1, (n_segments, d))
    sources = rng.laplace(scale=0.5**0.5, size=(len(segment), d)) * scale[segment] + shift[segment]
    strengths = np.geomspace(1, 0.3, d)[:, None]
    weights = strengths * rng.normal(size=(d, check_count("n_channels", n_channels, d)))
    lifted = standardise(sources @ weights) + 0.5 * rng.normal(size=n_channels)
    return Mixed(sources, _recorded(lifted.clip(0), noise, rng), segment)


def partial_views(
    shared: int = 3,
    private: int = 2,
    n_channels: int = 10,
    n: int = 10_000,
    *,
    noise: float = 0.05,
    random_state: RandomState = None,
) -> Views:
    """Two noisy views, each of the sources of `two_views` and of Gaussian sources of its own.

    Parameters
    ----------
    shared, private, n_channels, n : int
        The numbers of shared sources, of each view's own sources and channels, and of rows.
    noise : float
        Its standard deviation; each channel's signal has 1.
    random_state : int or Generator, optional

    Returns
    -------
    Views
    """
    rng = generator(random_state)
    private_shape = (n, check_count("private", private, 0))
    both = two_views(check_count("shared", shared, 2), n, both_noisy=True, random_state=rng)
    size = (shared + private, check_count("n_channels", n_channels, shared + private))
    corrupted = [np.hstack([seen, rng.normal(size=private_shape)]) for seen in both.corrupted]
    views = [_recorded(standardise(c @ rng.normal(size=size)), noise, rng) for c in corrupted]
    return Views(both.sources, corrupted, views)


_LARGEST_SIDE = 128


def _factors(n: int, rng: Generator) -> Array:
    return rng.uniform([0.2, 0.2, 0.15, 0.0], [0.8, 0.8, 0.35, 2 / 3], (check_count("n", n, 2), 4))


def _drawn(sources: Array, size: int) -> Array:
    check_count("size", size, 8, _LARGEST_SIDE)
    n = len(sources)
    images = np.empty((n, size, size, 3), np.float32)
    edges = np.arange(size + 1)
    for rows in row_blocks(n, 3 * size**2):
        x, y, side, hue = sources[rows].T[:, :, None]
        centres = np.array([x, y])
        across, down = np.diff(edges.clip(size * (centres - side / 2), size * (centres + side / 2)))
        colour = np.clip(2 - np.abs(6 * hue - [0, 2, 4]), 0, 1)
        images[rows] = down[:, :, None, None] * across[:, None, :, None] * colour[:, None, None]
    return images


def sprites(n: int = 20_000, *, size: int = 32, random_state: RandomState = None) -> Mixed:
    """Images of one square on black.

    The four sources are independent and uniform: the centre's x and y (0.2 to 0.8 of the image),
    the square's side (0.15 to 0.35) and its hue (0 to 2/3 of a turn: red, through green, to blue).
    Each pixel is lit by the share of it that the square covers.

    Parameters
    ----------
    n : int
        The number of images.
    size : int
        Their side, from 8 to 128 pixels.
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `sources` is (n, 4), and `observed` (n, size, size, 3), in float32 from 0 to 1.
    """
    sources = _factors(n, generator(random_state))
    return Mixed(sources, _drawn(sources, size))


def sprite_views(
    n: int = 6000, *, size: int = 32, noise: float = 0.05, random_state: RandomState = None
) -> Views:
    """Two noisy images of one of `sprites`, which share its position and differ in side and hue.

    Parameters
    ----------
    n, size : int
        As for `sprites`.
    noise : float
        The standard deviation of each pixel's noise.
    random_state : int or Generator, optional

    Returns
    -------
    Views
        `sources` holds x and y, and each of `corrupted` holds those, the side and the hue.
    """
    rng = generator(random_state)
    noise = check_positive("noise", noise, or_zero=True)
    first = _factors(n, rng)
    second = _factors(n, rng)
    second[:, :2] = first[:, :2]
    images = [_drawn(view, size) for view in (first, second)]
    noisy = [view + noise * rng.standard_normal(view.shape, np.float32) for view in images]
    return Views(first[:, :2], [first, second], noisy)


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
