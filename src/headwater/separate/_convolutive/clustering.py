"""Spatial clustering: give each time-frequency point to the source from whose direction it came.

At each frequency the directions follow a mixture of complex angular central Gaussians (Ito et al.,
2016). Weights that vary in time, and are shared with nearby frequencies, tie those together.
"""

from functools import partial

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.preprocessing import normalize

from headwater.core.arrays import Array, ArrayFunction
from headwater.kernels import bins
from headwater.kernels.stft import OVERLAP, power, stft
from headwater.separate._convolutive.spectra import Sound, Spectra, directions
from headwater.separate.spectrograms import centred_unit, merged, nearby, shares_of

_FIRST_FRAME = 0.192  # seconds, for the first masks
LONG_FRAME = 0.256  # seconds, for those that earlier estimates guide
_LEAST_WEIGHT = 1e-4  # of a class, so that none is ruled out for good
_BANDS = 96  # in the speech band
_NEAR = 3  # bands to either side that share a class's weight
_FAR = 10  # the same at the start, when single bands are still unreliable
# The first guess compares so many frames, in so many bins, which bounds its time.
_MOST_FRAMES_COMPARED = 512
_MOST_BINS_COMPARED = 768


def _by_frame(masks: Array, heard: int, reach: int = _NEAR, guide: Array | float = 1.0) -> Array:
    """Each class's mean over the frequencies that are within so many bands."""
    width = max(heard // _BANDS, 1)
    bands = merged(masks, width) / width
    shares = nearby(bands, min(reach, len(bands))) + _LEAST_WEIGHT
    return guide * shares.repeat(width, axis=0)[: len(masks)]


def _by_bin(masks: Array) -> Array:
    return np.broadcast_to(masks.mean(axis=2, keepdims=True) + _LEAST_WEIGHT, masks.shape)


def _em(
    points: Array,
    masks: Array,
    distances: Array,
    prior: ArrayFunction,
    steps: int,
    trust: Array | float = 1.0,
) -> tuple[Array, Array]:
    for _ in range(steps):
        shapes = bins.covariances(points, masks * trust / distances)
        masks, distances = bins.assign(points, shapes, prior(masks))
    return masks, distances


def _likeness(points: Array, frames: Array) -> Array:
    """How alike each pair of these frames is in its directions, over all frequencies."""
    some = points[:: -(-len(points) // _MOST_BINS_COMPARED), ..., frames]
    real = some[:, :, 0]
    imaginary = some[:, :, 1]
    # Hermitian x xᴴ keeps its inner products as the sum of its real and imaginary parts.
    outer = real[:, :, None] * (real - imaginary)[:, None]
    outer += imaginary[:, :, None] * (real + imaginary)[:, None]
    features = outer.reshape(-1, len(frames))
    features -= features.mean(axis=1, keepdims=True)
    return (features.T @ features) * (np.abs(frames[:, None] - frames) >= OVERLAP)


def _corners(places: Array, count: int) -> Array:
    """The directions of a simplex's corners: by successive projection, then spherical k-means."""
    rest = np.column_stack([places, np.full(len(places), places.std())])
    picks = []
    for _ in range(count):
        picks.append(np.argmax((rest**2).sum(axis=1)))
        axis = rest[picks[-1]]
        rest = rest - np.outer(rest @ axis, axis) / (axis @ axis + 1e-30)
    corners = places[picks] - places[picks].mean(axis=0)
    for _ in range(10):
        corners = np.eye(count)[(places @ normalize(corners).T).argmax(axis=1)].T @ places
    return normalize(corners)


def _alone(points: Array, count: int) -> Array:
    """(1, count, frames): weights on the frames in which each source seems to be alone.

    The leading eigenvectors of the frames' likeness put them in a simplex, with such frames at its
    corners (Laufer-Goldshtein et al., 2018). So the start is the same at every frequency.
    """
    total = points.shape[3]
    frames = np.arange(0, total, -(-total // _MOST_FRAMES_COMPARED))
    sizes, axes = np.linalg.eigh(_likeness(points, frames))
    places = (axes * np.sqrt(sizes.clip(0)))[:, 1 - count :]
    nearness = places @ _corners(places, count).T
    nearness = nearness.clip(0) ** 2 * (nearness == nearness.max(axis=1, keepdims=True))
    weights = np.full((1, count, total), 1e-3 / total, np.float32)
    weights[0][:, frames] += (nearness / (nearness.sum(axis=0) + 1e-30)).T
    return weights


def _first_masks(spectra: Spectra, count: int) -> Array:
    """Faint points count for little at first, or noise and late echoes would get a class."""
    points = directions(spectra.white)
    shared = partial(_by_frame, heard=spectra.heard)
    sizes = power(spectra.white).sum(axis=1, keepdims=True)
    trust = sizes / (sizes + sizes.mean(axis=2, keepdims=True) + np.float32(1e-20))
    start = _alone(points[: spectra.heard] * np.sqrt(trust[: spectra.heard, :, None]), count)
    state = _em(points, start, np.ones_like(start), np.ones_like, 1, trust)
    state = _em(points, *state, partial(shared, reach=_FAR), 10, trust)
    for weights in (trust, 1.0):
        masks, distances = _em(points, *state, _by_bin, 5, weights)
        order = aligning(masks, spectra.heard)
        state = _em(
            points, reordered(masks, order), reordered(distances, order), shared, 5, weights
        )
    return state[0]


def masked(sound: Sound, count: int, seconds: float = _FIRST_FRAME) -> Array:
    """(sources, samples): what the first masks leave of the first microphone."""
    spectra = sound.spectra(seconds, count)
    return spectra.masked(_first_masks(spectra, count))


def guided(sound: Sound, estimates: Array) -> Array:
    """Better estimates, where there is a microphone for each source.

    The masks' prior is the output of the linear filter that is nearest to the last estimates.
    """
    spectra = sound.spectra(LONG_FRAME, len(estimates))
    points = directions(spectra.white)
    for _ in range(2):
        nearest = bins.regression(spectra.white, stft(estimates, spectra.frame))
        shares = shares_of(power(bins.filtered(nearest, spectra.white)) + 1e-20)
        prior = partial(_by_frame, heard=spectra.heard, guide=np.sqrt(shares))
        estimates = spectra.masked(_em(points, shares, np.ones_like(shares), prior, 3)[0])
    return estimates


def posterior(white: Array, shapes: Array, heard: int) -> Array:
    """The masks of new frames, each of which has its weights fitted alone."""
    points = directions(white)
    prior = np.ones((1, shapes.shape[1], white.shape[3]))
    masks = likelihood = bins.assign(points, shapes, prior)[0]
    for _ in range(5):
        masks = shares_of(_by_frame(masks, heard, guide=likelihood))
    return masks


# The rest puts each frequency's classes in the same order, by when they are active (Sawada et al.,
# 2011).
_NEIGHBOURHOOD = 1 / 50  # of the speech band, which a bin is matched to
_BAND = 1 / 384  # of the speech band, which continues the one before
_FORGETTING = 0.95  # from one band to the next
_SHARPNESS = np.linspace(1.5, 5, 8)  # of the matches, round by round


def _nearly_permutations(scores: Array) -> Array:
    """Sinkhorn's scaling of exp(scores), with the bins last so that each step is one sweep."""
    odds = np.exp(scores - scores.max(axis=2, keepdims=True)).transpose(1, 2, 0) + 1e-12
    odds = np.ascontiguousarray(odds)
    for _ in range(6):
        odds /= odds.sum(axis=0, keepdims=True)
        odds /= odds.sum(axis=1, keepdims=True)
    return odds.transpose(2, 0, 1)


def _in_step(activity: Array, heard: int) -> Array:
    """The order that matches each bin to the mean of its neighbours, and of all those heard.

    Matches are soft at first, so that doubtful bins do not vote each other into a swapped band.
    """
    placed = activity
    reach = max(round(_NEIGHBOURHOOD * heard), 1)
    for sharpness in _SHARPNESS:
        template = (
            nearby(placed, reach) - placed / (2 * reach + 1) + placed[:heard].mean(axis=0) / 2
        )
        scores = template @ activity.mT
        contrast = scores - scores.mean(axis=1, keepdims=True) - scores.mean(axis=2, keepdims=True)
        scale = contrast[:heard].std(axis=(1, 2)).mean() + 1e-12
        placed = _nearly_permutations(float(sharpness / scale) * scores) @ activity
    return np.array([linear_sum_assignment(score, maximize=True)[1] for score in scores])


def _continued(activity: Array, heard: int) -> Array:
    """The order in which each band continues those before it, going outwards from the middle.

    A voice's vowels can alternate with its consonants, so far bands are no guide to each other.
    """
    width = max(round(_BAND * heard), 1)
    bands = merged(activity, width)
    order = np.empty(bands.shape[:2], int)
    middle = heard // width // 3
    for outwards in (range(middle, len(bands)), range(middle, -1, -1)):
        recent = bands[middle]
        for k in outwards:
            order[k] = linear_sum_assignment(recent @ bands[k].T, maximize=True)[1]
            recent = _FORGETTING * recent + bands[k, order[k]]
    return order.repeat(width, axis=0)[: len(activity)]


def aligning(masks: Array, heard: int) -> Array:
    """(bins, classes): which of a bin's classes belongs in each place."""
    activity = centred_unit(masks)
    order = _in_step(activity, heard)
    return reordered(order, _continued(reordered(activity, order), heard))


def reordered(values: Array, order: Array) -> Array:
    return values[np.arange(len(values))[:, None], order]
