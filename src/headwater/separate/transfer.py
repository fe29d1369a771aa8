"""Apply a model to channels that were combined otherwise than those it was fitted on.

A new EEG reference or a projector changes the data only along a few directions D over the
channels: all ones for a reference, and its own vectors for a projector. Where D is known, a linear
model carries over, since what lies outside D is as it was. Any other change is refused.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from scipy.linalg import null_space, orth

from headwater.core import eeg
from headwater.core.arrays import Array, standardise, take
from headwater.core.eeg import CANCELLED, projected_out, sum_cancels
from headwater.core.errors import InputError, listing, warn
from headwater.core.validation import Data, Observed

_MOST_ROWS = 4096
_FEWEST_ROWS = 20  # to see that a channel is flat, or that some add up to zero
_FEWEST_ROWS_FOR_RANK = 200  # and five for each component
_LAG = 8  # differences over this many rows keep EEG's rhythms, and lose its drift
_LEAST_CORRELATION = 0.9  # of a carried source with the fitted one; the audit's usual criterion
_SILENT = 0.05  # a source's standard deviation, as a share of the loudest one's
_FLAT = 2e-3  # a channel's change in standard deviation, as a share of the median channel's
_EXPECTED = 0.3  # of a flat channel's fitted standard deviation, due to sources that are active
_MOST_OUTSIDE = 1e-3  # the share of the variance that may lie outside the fitted dimensions
_REMEDY = "Prepare the data as for the fit, or fit a model to them."


def _sampled_rows(data: Observed, lag: int = 0) -> Array:
    """Evenly spread positions of usable rows, each of which has a usable row `lag` later."""
    usable = np.ones(len(data.values), bool) if data.usable is None else data.usable
    rows = np.flatnonzero(usable[: len(usable) - lag] & usable[lag:])
    return rows[:: max(len(rows) // _MOST_ROWS, 1)]


def _reference_channels(covariance: Array) -> tuple[int, ...]:
    """The channels whose mean is the reference, if it is that of all or of two among these."""
    if sum_cancels(covariance):
        return tuple(range(len(covariance)))
    pair_totals = np.diag(covariance)[:, None] + np.diag(covariance)
    pairs = np.argwhere(pair_totals + 2 * covariance < CANCELLED * pair_totals)
    return tuple(pairs[0]) if len(pairs) == 2 else ()


def _changes(model: Any, data: Observed, source: Data, centred: Array) -> dict[str, list[Array]]:
    """Each change between the fitted data and these that can be known, with its directions."""
    electrodes = np.array([kind == "eeg" for kind in data.kinds or ["eeg"] * centred.shape[1]])
    fitted = getattr(model, "_spatial_filters", [])
    current = data.spatial_filters
    changes = {}
    new_reference = False
    if fitted and current:
        new_reference = fitted[0] != current[0]
        projectors = set(fitted[1:]) ^ set(current[1:]) if eeg.is_mne(source) else set()
        for name in sorted(projectors):
            changes[f"the projector {name!r}"] = projected_out(source, [name], data.names or [])
    if hasattr(model, "mixing_") and len(centred) >= _FEWEST_ROWS and electrodes.sum() > 2:
        patterns = model.mixing_[electrodes]
        values = centred[:, electrodes]
        before = _reference_channels(patterns @ patterns.T)
        now = _reference_channels(values.T @ values)
        if before or now:  # the data themselves say more than their file does
            new_reference = before != now
    if new_reference and electrodes.any():
        changes["the reference"] = [electrodes.astype(np.float64)]
    return {name: directions for name, directions in changes.items() if directions}


def _carried(model: Any, data: Observed, directions: Array) -> tuple[Any, Array]:
    """A copy of a linear model for these data, and each new source's correlation with the old."""
    scale = np.where(model.scale_ > 0, model.scale_, 1.0)[:, None]
    mixing = model.mixing_ / scale
    unmixing = model.components_ * scale.T
    changed = orth(directions / scale)
    unchanged = null_space(changed.T)

    # The sources' best linear estimate from what is unchanged. What the model leaves of each
    # channel counts as noise.
    residual = np.eye(len(mixing)) - mixing @ unmixing
    noise = np.clip(1 - (mixing**2).sum(axis=1), 0, None) * (model.scale_ > 0)
    covariance = unchanged.T @ (mixing @ mixing.T + residual * noise @ residual.T) @ unchanged
    unmixing = mixing.T @ unchanged @ np.linalg.pinv(covariance, 1e-12, True) @ unchanged.T
    correlation = np.sqrt(np.diag(unmixing @ mixing).clip(0, 1))

    # The patterns along the changed directions, by regression on those sources.
    rows = _sampled_rows(data, _LAG)
    first = take(data.values, rows) / scale.T
    steps = take(data.values, rows + _LAG) / scale.T - first
    regressed = np.linalg.lstsq(steps @ unmixing.T, steps, rcond=1e-6)[0].T
    along = changed @ changed.T
    mean = model.mean_ / scale[:, 0]

    carried = copy(model)
    carried.components_ = unmixing / scale.T
    carried.mixing_ = (mixing + along @ (regressed - mixing)) * scale
    carried.mean_ = (mean + along @ (first.mean(axis=0) - mean)) * scale[:, 0]
    return carried, correlation


def flat_channels(model: Any, data: Observed) -> Array:
    """The positions of the channels that varied in the fitted data, and do not in these."""
    rows = take(data.values, _sampled_rows(data))
    if len(rows) < _FEWEST_ROWS:
        return np.empty(0, int)
    live = np.flatnonzero(model.scale_ > 0)
    ratios = rows[:, live].std(axis=0, dtype=np.float64) / model.scale_[live]
    return live[ratios < _FLAT * min(np.median(ratios), 1)]


def _heard(sources: Array) -> Array:
    """A mask of those that are not silent."""
    deviation = sources.std(axis=0)
    return deviation > _SILENT * deviation.max()


def _dead_channels(model: Any, data: Observed, centred: Array) -> list[str]:
    """The flat channels, but for those of a table that rest because their sources are silent."""
    flat = flat_channels(model, data)
    if len(flat) and not data.kinds:
        heard = _heard(centred @ model.components_.T)
        expected = np.linalg.norm(model.mixing_[flat][:, heard], axis=1)
        flat = flat[expected > _EXPECTED * model.scale_[flat]]
    return [data.labels()[k] for k in flat]


def _check_rank(model: Any, centred: Array, given_up: int) -> None:
    """Refuse data with fewer or more dimensions than a linear model's, beyond those `given_up`."""
    causes = "a new reference, a projector or an interpolated channel"
    sources = centred @ model.components_.T
    # A source that is silent, or was removed before, leaves the others as they were.
    standard = standardise(sources[:, _heard(sources)])
    variances = np.linalg.eigvalsh(standard.T @ standard / len(standard))
    lost = int((variances < CANCELLED).sum()) - given_up
    # A short stretch of slow signals has too few independent rows to show every dimension.
    roughness = np.square(np.diff(standard, axis=0)).mean(axis=0).clip(0, 2).sum() / 2
    enough_rows = len(centred) * roughness >= 10 * len(variances) ** 2
    # With many dimensions gone, only a few sources are active here, as in an evoked response.
    if enough_rows and 0 < lost <= len(variances) / 2:
        raise InputError(
            f"These data lack {lost} of the {len(variances)} dimensions that the model was fitted "
            f"on, as after {causes}, so its sources would be blends. {_REMEDY}"
        )
    live = model.scale_ > 0
    if model.n_components_ == model.rank_ < len(live) and not given_up:
        outside, total = (
            np.square(part[:, live] / model.scale_[live]).sum()
            for part in (centred - sources @ model.mixing_.T, centred)
        )
        if outside > _MOST_OUTSIDE * total:
            raise InputError(
                f"{outside / total:.1%} of these data's variance lies outside the "
                f"{model.rank_} dimensions of those fitted, which must have had {causes}. The "
                f"limit is {_MOST_OUTSIDE:.1%}. {_REMEDY}"
            )


def adapted(model: Any, data: Observed, source: Data, needed: Sequence[int] | None = None) -> Any:
    """The model as it holds for `data`, which were read from `source`.

    Raises `InputError` if it does not hold for the `needed` components, which by default are all.
    """
    if not (data.kinds or hasattr(model, "mixing_")):  # nothing is known to compare them by
        return model
    rows = take(data.values, _sampled_rows(data)).astype(np.float64)
    if not len(rows):
        return model
    centred = rows - rows.mean(axis=0)
    changes = _changes(model, data, source, centred)
    fewest_rows = max(_FEWEST_ROWS_FOR_RANK, 5 * model.n_components_)
    can_carry = hasattr(model, "components_") and len(rows) >= fewest_rows
    differ = f"These data differ from those fitted in {listing(changes)}"
    directions = [direction for change in changes.values() for direction in change]
    if changes and not can_carry:
        raise InputError(
            f"{differ}. Only a linear model carries over, and it needs {fewest_rows:,} rows of "
            f"them; there are {len(rows):,}. {_REMEDY}"
        )
    flat = [] if changes else _dead_channels(model, data, centred)
    if flat:
        raise InputError(
            f"The model needs {listing(flat)}, which is flat here: it is dead, or has been made "
            f"the reference. {_REMEDY}"
        )
    if changes:
        model, correlation = _carried(model, data, np.column_stack(directions))
        needed = range(model.n_components_) if needed is None else needed
        lost = [
            f"{k} ({correlation[k]:.2f})" for k in needed if correlation[k] < _LEAST_CORRELATION
        ]
        if lost:
            raise InputError(
                f"{differ}, which takes away much of component {listing(lost)}. The brackets "
                "give the correlation of what is left with the source, which must be at least "
                f"{_LEAST_CORRELATION}. {_REMEDY}"
            )
        least = correlation[list(needed)].min(initial=1)
        warn(
            f"{differ}, and the model was adapted to that. The sources that are used correlate "
            f"{np.floor(1000 * least) / 1000:.3f} or more with those it would have found before."
        )
    if can_carry:
        _check_rank(model, centred, np.linalg.matrix_rank(directions) if directions else 0)
    return model
