"""A composite likelihood: a weighted mean of three, each with one model of every source.

In the first a source has a density of its own, in the second a variance in each block of rows
(Pham and Cardoso, 2001), and in the third a variance in each band (Pham, 2001). Any one that tells
two sources apart identifies them.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft, stats

from headwater.core.arrays import Array
from headwater.core.parallel import run_ranges
from headwater.kernels.ica import BLOCK, KNOTS, ROUNDING, scores
from headwater.separate._linear.descent import Point

# With more weight on the spectrum, EEG components recur more and look less like dipoles.
SHAPE, LOUDNESS, SPECTRUM = 0.42, 0.42, 0.16
_BANDS, _QUIETEST = 16, 0.02  # the second is a floor on variances, which are about 1
_PART_CELLS, _MOST_ROWS_FOR_DENSITY, _RIDGE, _LEAST_SQUARE = 2**16, 2**15, 30.0, 0.01
# A few made-up values join each source's own. Without them the density could rise again on a side
# where there are no data, and the fit would run off to there.
_BROAD, _OF_BROAD = stats.norm.ppf((np.arange(64) + 0.5) / 64, scale=4).astype(np.float32), 1e-4


@dataclass(frozen=True)
class Densities:
    """-log p(y) = linear y + square y² / 2 + the hyperbolas of `kernels.scores`."""

    linear: Array
    square: Array
    hyperbolas: Array  # (sources, knots)

    @classmethod
    def of(cls, y: Array, knots: int) -> "Densities":
        """By score matching (Hyvärinen, 2005), which for these is least squares."""
        y, fitted = y[:, :: -(-y.shape[1] // _MOST_ROWS_FOR_DENSITY)], []
        ridge = np.diag([0, 0, 1, *[_RIDGE] * (knots - 1)]) / y.shape[1] + 1e-9 * np.eye(knots + 2)
        shares = np.r_[np.full(y.shape[1], 1 / y.shape[1]), np.full(len(_BROAD), _OF_BROAD)]
        for own in np.hstack([y, np.tile(_BROAD, (len(y), 1))]):
            offsets = own - np.array(KNOTS[:knots], np.float32)[:, None]
            inverse = 1 / np.sqrt(offsets**2 + np.float32(ROUNDING))
            basis = np.vstack([np.ones_like(own), own, offsets * inverse], dtype=float)
            slopes = np.r_[0, 1, ROUNDING * (inverse * inverse * inverse) @ shares]
            gram = (basis * shares) @ basis.T + ridge
            weights = np.linalg.solve(gram, slopes)
            if weights[1] < _LEAST_SQUARE:  # or the density might have no integral
                free, weights[1] = np.arange(len(gram)) != 1, _LEAST_SQUARE
                wanted = slopes - _LEAST_SQUARE * gram[1]
                weights[free] = np.linalg.solve(gram[free][:, free], wanted[free])
            fitted.append(weights)
        table = np.array(fitted)
        return cls(table[:, 0], table[:, 1], table[:, 2:])


class Likelihood:
    """Of white (directions, rows), in time order."""

    def __init__(self, z: Array) -> None:
        d = len(z)
        z = z[:, np.arange(max(z.shape[1] // BLOCK, 1) * BLOCK) % z.shape[1]]
        self.z, self.rows, self.mean = z, z.shape[1], z.mean(axis=1, dtype=float)
        step = max(_PART_CELLS // d // BLOCK, 16) * BLOCK
        self.parts = [z[:, at : at + step].copy() for at in range(0, self.rows, step)]
        bands = np.array_split(
            fft.dct(z, norm="ortho"), np.clip(self.rows // (8 * d), 1, _BANDS), 1
        )
        sums = np.array([band @ band.T for band in bands], float)
        powers = np.einsum("bii->b", sums) + 1e-30
        # Bands that the filter has faded out count for as little as is left of them.
        self.bands, self.shares = d * sums / powers[:, None, None], powers / powers.sum()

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
        found, single = dict[int, tuple[float, Array, Array]](), unmixing.astype(np.float32)

        def work(first: int, last: int) -> None:
            found.update(
                {k: self._part(self.parts[k], single, densities) for k in range(first, last)}
            )

        run_ranges(work, len(self.parts))
        in_order = zip(*(found[k] for k in sorted(found)), strict=True)
        loss, gradient, hessian = (np.sum(own, axis=0, dtype=float) / self.rows for own in in_order)
        linear, means = SHAPE * densities.linear, unmixing @ self.mean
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
