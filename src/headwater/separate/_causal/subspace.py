"""How many variables lie behind the channels, in which subspace, and with how much noise."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri
from sklearn.utils.extmath import randomized_svd

from headwater.core.arrays import Array
from headwater.core.errors import warn
from headwater.core.stats.whitening import whiten
from headwater.separate._causal.moments import LEVEL, TOLERANCE, ConditionMoments, fewest_rows
from headwater.separate._flows.frames import Frame, channel_frame
from headwater.separate._flows.reduction import Reduction
from headwater.separate.selection import component_count, warn_of_glitch

MOST_VARIABLES = 128  # and the most channels for which each one's noise is estimated
_MOST_COUNTED = 64  # variables in more channels than that
_FACTOR_STEPS = 12
_FAINT = 0.2  # of the next direction's variance, if that is under this share of a channel's
_CLEAR = 2.0  # a direction with this many times the variance of noise is a variable's


class Subspace(NamedTuple):
    entry: Frame
    noise: Array  # its covariance in the subspace; 0 if no channel is spare to show it
    seen: int  # how many variables the data seem to hold


def _factors(covariance: Array, count: int, noise: Array) -> tuple[Array, Array, Array]:
    """Factor analysis from this start.

    It gives each channel's noise and, in its units, the spare variances and every direction.
    """
    for _ in range(_FACTOR_STEPS):
        strengths, axes = np.linalg.eigh(covariance / np.sqrt(np.outer(noise, noise)))
        matrix = axes.T / np.sqrt(noise)
        spare = axes[:, :-count] ** 2 + 1e-300
        change = spare @ strengths[:-count] / spare.sum(axis=1)
        if np.abs(change - 1).max() < 0.01:
            break
        noise = noise * change
    return noise, strengths[:-count], matrix[::-1]


def _differences(rest: ConditionMoments) -> Array:
    """Whether some condition differs from the control in these directions' variances; and means."""
    variances = rest.covariances.diagonal(axis1=1, axis2=2)
    ratios = variances / variances[0]
    shifts = (rest.means - rest.means[0]) ** 2 / variances[0]
    nats = np.sum([ratios - 1 - np.log(ratios), shifts], axis=2) / 2
    return (nats > rest.chance(rest.width) + TOLERANCE) @ (rest.rows >= fewest_rows(1))


def _by_factors(channels: ConditionMoments) -> tuple[Array, float, int]:
    """Rows for every direction, strongest first; the noise's variance in each; and the count.

    That is the fewest factors that leave only noise: uncorrelated between the channels, and as
    large under every condition. With too few channels to test the first, what is left must be
    faint and unmoved. Only variation within conditions counts, so a batch's offset is no variable.
    """
    covariance = np.average(channels.covariances, axis=0, weights=channels.rows)
    width = channels.width
    variances, axes = np.linalg.eigh(covariance)
    # What the other channels cannot predict of one is at least its noise (Guttman, 1954).
    noise = 1 / np.linalg.inv(covariance).diagonal()
    strengths = np.linalg.eigvalsh(covariance / np.sqrt(np.outer(noise, noise)))
    uneven = None  # the fewest factors that leave noise, though its size differs by condition
    for count in range(max((strengths > _CLEAR).sum(), 1), width):
        spare = width - count
        is_testable = spare**2 > width + count  # Ledermann's bound
        if is_testable:
            noise, left, matrix = _factors(covariance, count, noise)
            by_chance = chdtri(spare * (spare + 1) / 2, LEVEL) / (2 * channels.rows.sum())
            is_noise = (left - 1 - np.log(left)).sum() / 2 < by_chance + TOLERANCE
        else:
            left = variances[:spare]
            matrix = axes.T[::-1]
            is_noise = left.max() < _FAINT * min(variances[spare], _FAINT)
        spreads_differ, means_differ = _differences(channels.through(matrix[count:]))
        if is_noise and not spreads_differ and (is_testable or not means_differ):
            if means_differ:
                warn(
                    f"The conditions also shift the channels in ways that none of the {count} "
                    "variables does, as batches do. Correct for that if you can: the part of such "
                    "a shift that lies along the variables counts as a change in them."
                )
            return matrix, left.mean(), count
        # If the means differ too, it may be a variable that shows in one channel only.
        if is_noise and is_testable and not (means_differ or uneven):
            uneven = matrix, left.mean(), count
    if uneven:
        warn(
            f"Beyond {uneven[2]} variables the channels hold only noise, but its size differs "
            "between the conditions. Look for outliers, and for a change in the sensors."
        )
    return uneven or (axes.T[::-1], 0.0, width)


def _of_many_channels(standard: Array, asked: int | None) -> tuple[Array, float, int]:
    """The same by principal components, for noise of one level."""
    rows, width = standard.shape
    tried = min(max(asked or 0, _MOST_COUNTED), rows - 1)
    _, strengths, axes = randomized_svd(standard, tried, random_state=0)
    variances = strengths**2 / rows
    noise = max((standard.var(axis=0).sum() - variances.sum()) / (width - tried), 1e-8)
    edge = noise * (1 + np.sqrt(width / rows)) ** 2  # of Marchenko and Pastur's distribution
    return axes, noise, max(int((variances > _CLEAR * edge).sum()), 1)


def linear_subspace(
    data: Array,
    label: Array,
    standard: Array,
    blank: Reduction,
    asked: int | None,
    names: list[str],
) -> Subspace:
    """`standard` is the data as `blank` standardises them."""
    scale = blank.scale
    if data.shape[1] > MOST_VARIABLES:
        matrix, level, seen = _of_many_channels(standard, asked)
        forward = matrix[: asked or seen] / np.where(scale > 0, scale, np.inf)
    else:
        white = whiten(data)
        warn_of_glitch(data, white, names)
        # Without a number, a low rank is no fault: it is how data without noise look.
        asked = component_count(asked, white, names) if asked else None
        independent = channel_frame(white)
        matrix, level, seen = _by_factors(ConditionMoments.of(independent.apply(data), label))
        forward = matrix[: asked or seen] @ independent.forward
    codes = standard @ (forward * scale).T
    backward = np.linalg.solve(codes.T @ codes, codes.T @ standard).T * scale[:, None]
    # A direction that is all noise would have nothing left.
    noise = level * np.eye(len(forward)) * (len(forward) <= seen)
    return Subspace(Frame(blank.centre, forward, backward), noise, seen)
