"""Find the rank of the data, and the linear map that makes them white."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from headwater.core.arrays import Array, column_means, every, extremes, walk

# Data that were once float32 carry its rounding whatever their type is now.
_FLOOR = 1e-6
# Subtracting a large common signal in float32 leaves more than that, but in a known direction.
_REFERENCE_FLOOR = 1e-3
GRID_SAMPLE = 4096  # rows enough to see how the values were rounded
_WIDE = 100  # the number of channels from which QR is slow enough to avoid
_LEAST_EIGENVALUE = 1e-6  # of a correlation matrix whose Cholesky factor keeps ten digits


def whitener(covariance: Array, floor: float | Array = 1e-12, *, drop: bool = False) -> Array:
    """W such that `Wᴴ @ covariance @ W` is the identity, so that `X @ W` is white.

    The columns are the principal directions, weakest first. A direction with less than `floor`
    times the greatest variance is scaled as if it had that much, or with `drop` is left out.
    Without `drop`, this also takes a stack of matrices, and a floor for each of shape (..., 1).
    For a user's channels call `whiten`, which finds their rank from their rounding.
    """
    variances, axes = np.linalg.eigh(covariance)
    least = np.maximum(floor * variances[..., -1:], np.finfo(variances.dtype).tiny)
    scaled = axes / np.sqrt(np.maximum(variances, least))[..., None, :]
    return scaled[:, variances > least] if drop else scaled


@dataclass(frozen=True)
class Whitening:
    """`(X - mean) @ forward.T` is white, strongest direction first; `backward` undoes it."""

    mean: Array
    scale: Array  # each channel's standard deviation; 0 for a dead one
    forward: Array  # (rank, channels)
    backward: Array  # (channels, rank)
    redundant: Array  # (directions lost, channels): sums of standardised channels that vanish
    average_referenced: bool
    peak_share: Array  # the share of each channel's variance that its most extreme value holds

    @property
    def rank(self) -> int:
        return int((self.scale > 0).sum()) - len(self.redundant)

    def leading(self, count: int) -> "Whitening":
        return replace(self, forward=self.forward[:count], backward=self.backward[:, :count])

    def standard_form(self, rotation: Array) -> tuple[Array, Array]:
        """The unmixing and the mixing of sources that are `rotation` times the whitened data.

        The sources have unit variance, are ordered by the variance that they explain, and are
        signed so that each one's largest channel weight is positive.
        """
        rotation = rotation / np.linalg.norm(rotation, axis=1, keepdims=True)
        mixing = self.backward @ np.linalg.inv(rotation)
        order = np.argsort(-np.linalg.norm(mixing, axis=0), kind="stable")
        sign = np.sign(mixing[np.abs(mixing).argmax(axis=0), np.arange(len(rotation))])
        return (sign[:, None] * rotation @ self.forward)[order], (mixing * sign)[:, order]

    def ordered_by(self, scale: Array) -> "Whitening":
        """With the principal directions of the channels over `scale`, not the standardised ones."""
        axes, strength, _ = np.linalg.svd(self.backward / scale[:, None], full_matrices=False)
        return replace(
            self, forward=(axes / strength).T / scale, backward=axes * strength * scale[:, None]
        )


def _cholesky_triangle(data: Array, mean: Array) -> Array | None:
    """The same R from the covariance, eight times sooner, if the data can spare the digits."""
    gram = np.zeros((data.shape[1],) * 2)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in walk(data):
            centred = data[rows] - mean
            gram += centred.T @ centred
    scale = np.sqrt(np.diag(gram))
    if not 1e-100 < scale.min() <= scale.max() < 1e100:
        return None
    gram /= scale * scale[:, None]
    if np.linalg.eigvalsh(gram)[0] < _LEAST_EIGENVALUE:
        return None
    return np.linalg.cholesky(gram).T * scale


def centred_triangle(data: Array, mean: Array) -> Array:
    """R of the centred data's QR. A covariance matrix would square away half of the digits."""
    columns = data.shape[1]
    quick = _cholesky_triangle(data, mean) if _WIDE <= columns < len(data) else None
    if quick is not None:
        return quick
    triangle = np.zeros((columns, columns))
    for rows in walk(data):
        stacked = np.empty((columns + rows.stop - rows.start, columns), order="F")
        stacked[:columns] = triangle
        np.subtract(data[rows], mean, out=stacked[columns:])
        triangle = scipy.linalg.qr(stacked, mode="raw", overwrite_a=True, check_finite=False)[1]
    return triangle


def _floating_step(sample: Array, base: int, lengths: range) -> Array:
    """Each column's root mean square step, if its values have so few significant digits; or 0."""
    size = np.abs(sample)
    exponent = np.floor(np.log(np.where(size > 0, size, 1.0)) / np.log(base) + 1e-7)
    leading = size / float(base) ** exponent
    step = np.zeros(sample.shape[1])
    for digits in reversed(lengths):
        whole = leading * base ** (digits - 1)
        # The slack is what storing such a value in float32 adds.
        fits = (np.abs(whole - np.round(whole)) <= 2e-7 * whole).all(axis=0)
        steps = (size > 0)[:, fits] * float(base) ** (exponent[:, fits] + 1 - digits)
        step[fits] = np.hypot.reduce(steps, axis=0) / np.sqrt(len(sample))
    return step


def _rounding(data: Array, mean: Array, scale: Array) -> Array:
    """A bound on each channel's rounding noise, as a fraction of its standard deviation."""
    eps = float(np.finfo(data.dtype if data.dtype.kind == "f" else np.float64).eps)
    sample = np.sort(every(data, max(len(data) // GRID_SAMPLE, 1)).astype(np.float64), axis=0)
    gaps = np.diff(sample, axis=0)
    fixed = np.where(gaps > 0, gaps, np.inf).min(axis=0)
    some = sample[:: -(-len(sample) // 256)]
    decimal = _floating_step(some, 10, range(3, 8))
    binary = _floating_step(some, 2, range(8, 12))
    step = np.stack([fixed, decimal, binary]) / scale
    # Rounding to integers, fixed decimals, significant digits or half precision adds noise of
    # step / √12. A coarse grid is not rounding, but the signal's own levels.
    grid = 1.25 * np.where(step < 0.1, step, 0.0).max(axis=0) / np.sqrt(12) * (step[0] < 0.1)
    return np.maximum(np.maximum(grid, eps * np.hypot(mean / scale, 1.0)), _FLOOR)


def whiten(data: Array) -> Whitening:
    """Whiten finite data that have more rows than columns.

    Channels are standardised first, so their units decide neither the rank nor the directions.
    A direction counts if it varies by more than the rounding of the channels that make it up.
    """
    mean = column_means(data)
    low, high = extremes(data)
    return whitening_from(data, len(data), mean, low, high, centred_triangle(data, mean))


def whitening_from(
    data: Array, rows: int, mean: Array, low: Array, high: Array, triangle: Array
) -> Whitening:
    """The same from summaries of all `rows` rows. `data` need only be a sample of them."""
    columns = data.shape[1]
    live = high - low > 4 * np.finfo(np.float64).eps * np.abs(mean)
    triangle = triangle[:, live] / np.sqrt(rows)
    span = (high - low)[live]
    scale = np.zeros(columns)
    scale[live] = np.linalg.norm(triangle / span, axis=0) * span
    divisor = np.where(live, scale, 1.0)

    _, strength, basis = np.linalg.svd(triangle / scale[live], full_matrices=False)
    directions = np.zeros((len(basis), columns))
    directions[:, live] = basis
    noise = np.linalg.norm(directions * _rounding(data, mean, divisor), axis=1)
    channel_sum = scale / max(np.linalg.norm(scale), np.finfo(np.float64).tiny)
    along_sum = directions @ channel_sum
    kept = (strength > noise) & ~((np.abs(along_sum) > 0.9999) & (strength < _REFERENCE_FLOOR))
    return Whitening(
        mean=mean,
        scale=scale,
        forward=directions[kept] / strength[kept, None] / divisor,
        backward=(directions[kept] * strength[kept, None] * scale).T,
        redundant=directions[~kept],
        average_referenced=bool(np.linalg.norm(along_sum[~kept]) > 0.999),
        peak_share=live * (np.maximum(high - mean, mean - low) / divisor) ** 2 / rows,
    )
