"""The fit of `AdaptiveICA`, by a composite likelihood: a weighted mean of three.

In the first a source has a density of its own, in the second a variance in each block of rows
(Pham and Cardoso, 2001), and in the third a variance in each band (Pham, 2001). Any one that tells
two sources apart identifies them.

The fit learns from rows whose glitches are scaled down and whose spectrum is flattened. Scaling a
row, or filtering all the channels alike, leaves the mixing as it was.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import fft, signal, stats

from headwater.core.arrays import Array
from headwater.core.parallel import map_on_threads
from headwater.core.stats.whitening import whitener
from headwater.kernels.ica import BLOCK, KNOTS, ROUNDING, scores
from headwater.separate._linear.descent import Descent, Point

# The weights of the three likelihoods. With more on the spectrum, EEG components recur more and
# look less like dipoles.
SHAPE = 0.42
LOUDNESS = 0.42
SPECTRUM = 0.16
_BANDS = 16
_QUIETEST = 0.02  # a floor on variances, which are about 1
_PART_CELLS = 2**16  # values that a thread takes at once, which fit in its cache

_MOST_ROWS_FOR_DENSITY = 2**15
_RIDGE = 30.0  # in rows: how firmly the outer knots' weights are held to 0
_LEAST_SQUARE = 0.01  # the least weight of y² in -log p
# A few made-up values join each source's own. Without them the density could rise again on a side
# where there are no data, and the fit would run off to there.
_BROAD = stats.norm.ppf((np.arange(64) + 0.5) / 64, scale=4).astype(np.float32)
_OF_BROAD = 1e-4  # the weight of each

# Knots and tolerance. Rich densities at the start would fit the blends that they were learnt from.
_ROUGH = ((1, 3e-2), (1, 1e-2))
_FINE = ((1, 3e-3), (len(KNOTS), 2e-3))
_LEAST_EVIDENCE = 3.0  # rows times `_contrast`: thirty times what chance gives
_NO_LOSS = 0.8  # the share of that evidence that halving the rate must keep
_KEPT = 0.25  # and of the variance in every direction
_FEWEST_ROWS_HALVED = 4096
_MOST_ROWS_TURNED = 8192  # on which pairs are tested for being blends
_MOST_ROUNDS = 8  # of turning and descending
_NO_GAIN = 1.01  # a round that raises the contrast by less is the last

_FRAME = 256  # rows, for the spectrum that is flattened
_FEWEST_FRAMES = 16
_GLITCH = 2.5  # times the ninth decile of the rows' lengths
_WEAK = 0.05  # the share of the power in the frequencies that are too weak to raise


def _sphering(rows: Array) -> Array:
    """The symmetric whitener, which turns the rows least."""
    white = whitener((rows @ rows.T).astype(float) / rows.shape[1], 1e-7)
    return white @ (white / np.linalg.norm(white, axis=0)).T


def tamed(z: Array) -> tuple[Array, Array, float]:
    """White rows of which none is far longer than the rest; that whitening; and the share shrunk.

    Long rows are cut to a limit. The longest hundredth fall further, the longer they were,
    and are left out once little remains.
    """
    forward = np.eye(len(z))
    weights = np.ones(z.shape[1], np.float32)
    for _ in range(8):  # a large glitch hides the smaller ones
        z = z - (z @ weights**2 / (weights @ weights))[:, None]
        sphering = _sphering(z * weights)
        z = sphering.astype(np.float32) @ z
        forward = sphering @ forward
        lengths = np.sqrt(np.einsum("it,it->t", z, z)) + 1e-12
        usual, rare = np.quantile(lengths, [0.9, 0.99])
        limit = max(_GLITCH * usual, rare / 10)
        before = weights
        weights = np.minimum(limit / lengths, 1) * np.minimum(max(limit, rare) / lengths, 1) ** 2
        weights = weights.astype(np.float32)
        if np.abs(np.log(weights / before)).max() < 0.3:
            break
    kept = lengths * before > limit / 10 * (before < 1)
    return (z * before)[:, kept], forward, float((before < 0.5).mean())


def _flattening(z: Array) -> tuple[Array, int]:
    """A filter that levels the strong frequencies and fades out the weak, which are mostly noise.

    With it comes the step between rows of its output that are about independent.
    """
    frame = min(_FRAME, z.shape[1] // _FEWEST_FRAMES // 2 * 2)
    if frame < 8:
        return np.ones(1), 1
    power = signal.welch(z, nperseg=frame, noverlap=0, detrend=False)[1].mean(axis=0, dtype=float)
    power[[0, -1]] *= 2
    levels = np.sort(power)
    levels = np.minimum(levels, levels[-4])  # or drift would leave every other frequency weak
    floor = levels[np.searchsorted(np.cumsum(levels), _WEAK * levels.sum())]
    gain = np.sqrt(power) / (power + floor)
    taps = np.fft.fftshift(np.fft.irfft(gain / gain.max())) * signal.get_window("hann", frame)
    left = gain**2 * power
    return taps[1:], max(int(len(left) * (left**2).sum() / left.sum() ** 2), 1)


def innovations(z: Array) -> tuple[Array, Array]:
    """Of (directions, rows) in time order: filtered white rows, and the map from z to them."""
    taps, step = _flattening(z)
    step = max(min(step, z.shape[1] // (30 * len(z) ** 2)), 1)
    z = signal.oaconvolve(z, np.array([taps], np.float32), "same", axes=1)[:, ::step]
    return tamed(z)[:2]


def _moments(source: Array, knots: int) -> Array:
    """Sums of the products of the scores' basis functions; in the last row, of their slopes."""
    offsets = source - np.array(KNOTS[:knots], np.float32)[:, None]
    inverse = 1 / np.sqrt(offsets * offsets + np.float32(ROUNDING))
    basis = np.vstack([np.ones_like(source), source, offsets * inverse])
    slopes = ROUNDING * np.vecdot(inverse * inverse, inverse)
    return np.vstack([np.vecdot(basis[:, None], basis), [0, len(source), *slopes]], dtype=float)


class Densities:
    """-log p(y) = linear y + square y² / 2 + the hyperbolas of `kernels.ica.scores`."""

    def __init__(self, y: Array, knots: int) -> None:
        """By score matching (Hyvärinen, 2005), which for these is least squares."""
        y = y[:, :: -(-y.shape[1] // _MOST_ROWS_FOR_DENSITY)]
        ridge = np.diag([0, 0, 1, *[_RIDGE] * (knots - 1)]) / y.shape[1] + 1e-9 * np.eye(knots + 2)
        moments = np.array([_moments(source, knots) for source in y]) / y.shape[1]
        moments += _OF_BROAD * _moments(_BROAD, knots)
        inverse = np.linalg.inv(moments[:, :-1] + ridge)
        table = np.vecdot(inverse, moments[:, -1:])
        # With too little weight on y² the density might have no integral, so that is held.
        table += np.maximum(_LEAST_SQUARE - table[:, 1:2], 0) * inverse[:, 1] / inverse[:, 1, 1:2]
        self.linear = table[:, 0]
        self.square = table[:, 1]
        self.hyperbolas = table[:, 2:]  # (sources, knots)


class CompositeLikelihood:
    """Of white (directions, rows), in time order."""

    def __init__(self, z: Array) -> None:
        d = len(z)
        z = z[:, np.arange(max(z.shape[1] // BLOCK, 1) * BLOCK) % z.shape[1]]
        self.z = z
        self.rows = z.shape[1]
        self.mean = z.mean(axis=1, dtype=float)
        step = max(_PART_CELLS // d // BLOCK, 16) * BLOCK
        self.parts = [z[:, at : at + step].copy() for at in range(0, self.rows, step)]
        bands = np.array_split(
            fft.dct(z, norm="ortho"), np.clip(self.rows // (8 * d), 1, _BANDS), 1
        )
        sums = np.array([band @ band.T for band in bands], float)
        powers = np.einsum("bii->b", sums) + 1e-30
        # Bands that the filter has faded out count for as little as is left of them.
        self.bands = d * sums / powers[:, None, None]
        self.shares = powers / powers.sum()

    def _part(self, z: Array, unmixing: Array, densities: Densities) -> tuple[float, Array, Array]:
        y = unmixing @ z
        squares = y * y
        variances = squares.reshape(len(y), -1, BLOCK) @ np.full(BLOCK, 1 / BLOCK, np.float32)
        gains = LOUDNESS / (variances + _QUIETEST) + SHAPE * densities.square[:, None]
        sums, score, slope = scores(y, SHAPE * densities.hyperbolas, gains)
        loud = LOUDNESS * np.log(variances + _QUIETEST).sum(dtype=float)
        square = SHAPE * densities.square @ variances.sum(axis=1, dtype=float)
        return sums.sum() + BLOCK * (loud + square) / 2, score @ y.T, slope @ squares.T

    def __call__(self, densities: Densities, unmixing: Array) -> Point:
        sums = partial(self._part, unmixing=unmixing.astype(np.float32), densities=densities)
        in_order = zip(*map_on_threads(sums, self.parts), strict=True)
        loss, gradient, hessian = (
            np.sum(terms, axis=0, dtype=float) / self.rows for terms in in_order
        )
        linear = SHAPE * densities.linear
        means = unmixing @ self.mean
        in_bands = unmixing @ self.bands @ unmixing.T
        powers = np.einsum("bii->bi", in_bands) + _QUIETEST
        weights = SPECTRUM * self.shares[:, None] / powers
        loss += linear @ means + SPECTRUM * self.shares @ np.log(powers).sum(axis=1) / 2
        gradient += np.outer(linear, means) + np.einsum("bi,bij->ij", weights, in_bands)
        return Point(
            unmixing,
            loss - np.linalg.slogdet(unmixing)[1],
            gradient - np.eye(len(means)),
            hessian + weights.T @ powers,
        )


def _unit_rows(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def _contrast(y: Array) -> Array:
    """How far each centred source is from Gaussian. By chance that is about 0.1 over the rows."""
    size = np.sqrt(2 / np.pi * y.shape[1] * np.einsum("it,it->i", y, y)) + 1e-20
    return (np.abs(y).sum(axis=1) / size - 1) ** 2


def _unblended(unmixing: Array, z: Array) -> Array:
    """Turn pairs that lie half-way between a heavy-tailed and a flat source, as fits can."""
    unmixing = _unit_rows(unmixing)
    y = unmixing.astype(np.float32) @ z[:, :: -(-z.shape[1] // _MOST_ROWS_TURNED)]
    contrasts = _contrast(y)
    for i in range(len(y) - 1):
        later = y[i + 1 :]
        gains = (
            _contrast(y[i] + later)
            + _contrast(y[i] - later)
            - 3 * (contrasts[i] + contrasts[i + 1 :])
        )
        if gains.max() * y.shape[1] > _LEAST_EVIDENCE:
            pair = [i, i + 1 + gains.argmax()]
            turn = np.array([[1, 1], [1, -1]]) / np.sqrt(2)
            y[pair] = turn @ y[pair]
            unmixing[pair] = turn @ unmixing[pair]
            contrasts[pair] = _contrast(y[pair])
    return unmixing


@dataclass
class Stages:
    """Choose a sampling rate on rough fits, then refine the sources and their densities."""

    tol: float
    max_iter: int
    advance: Callable[[], None]
    steps: int = 0

    def _descend(
        self, likelihood: CompositeLikelihood, unmixing: Array, knots: int, goal: float
    ) -> Point:
        """Learn the densities, and then the unmixing."""
        unmixing = _unit_rows(unmixing)
        at = partial(likelihood, Densities(unmixing.astype(np.float32) @ likelihood.z, knots))
        descent = Descent(at(unmixing))
        while self.steps < self.max_iter and descent.point.short_of(max(goal, self.tol)):
            self.steps += 1
            self.advance()
            if not descent.step(at):
                break
        return descent.point

    def _rough(self, z: Array, start: Array) -> tuple[CompositeLikelihood, Array, Array]:
        """The likelihood at the best rate, the map from z to its rows, and their unmixing.

        Where sampling is so fast that the upper octaves are mostly noise, they hide the sources.
        So the rate is halved for as long as that costs little of the evidence for them.
        """
        needed = -np.inf
        while True:
            rows, forward = innovations(z)
            likelihood = CompositeLikelihood(rows)
            unmixing = start @ np.linalg.pinv(forward)
            for knots, goal in _ROUGH:
                unmixing = self._descend(likelihood, unmixing, knots, goal).unmixing
            evidence = z.shape[1] * np.median(_contrast(unmixing.astype(np.float32) @ rows))
            if evidence < needed:
                break
            best = (likelihood, forward, unmixing)
            start = unmixing @ forward
            before = z @ z.T / z.shape[1]
            if z.shape[1] < max(20 * len(z) ** 2, _FEWEST_ROWS_HALVED):
                break
            z = signal.resample_poly(z, 1, 2, axis=1)
            # White noise keeps half. Far less means a source up there, such as a hum or a muscle.
            kept = np.linalg.eigvals(np.linalg.pinv(before) @ (z @ z.T / z.shape[1])).real
            if kept.min() < _KEPT:
                break
            needed = max(_NO_LOSS * evidence, _LEAST_EVIDENCE)
        return best

    def fit(self, z: Array, start: Array) -> tuple[Array, float]:
        """The unmixing of white (directions, rows) in time order, and its largest gradient."""
        likelihood, forward, unmixing = self._rough(z, start)
        reached = _contrast(unmixing.astype(np.float32) @ likelihood.z).sum()
        for knots, goal in _FINE:
            for _ in range(_MOST_ROUNDS):  # a blend looks Gaussian, and so parts slowly
                turned = _unblended(unmixing, likelihood.z)
                unmixing = self._descend(likelihood, turned, knots, goal).unmixing
                before = reached
                reached = _contrast(unmixing.astype(np.float32) @ likelihood.z).sum()
                if reached < _NO_GAIN * before:
                    break
        point = self._descend(likelihood, unmixing, len(KNOTS), 0)
        return point.unmixing @ forward, point.size
