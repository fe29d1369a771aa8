"""Offsets, baselines and drift in the data that a model is fitted on, or removes a part of."""

from copy import copy
from typing import Any

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array, column_means, column_variances
from headwater.core.errors import listing, warn
from headwater.core.stats.filtering import DRIFTING, drift_share
from headwater.core.validation import Data, Observed
from headwater.separate.contract import cleaned
from headwater.separate.transfer import adapted

_FEWEST_ROWS = 200  # for means that are sure enough to show a filter
_FEWEST_ROWS_FOR_A_MEAN = 20
# Offsets, in standard deviations: one that no stretch of the fitted data would have, and none.
_IMPLAUSIBLE = 4.0
_NEGLIGIBLE = 0.1


def warn_of_projectors(source: Data, data: Observed) -> None:
    """Warn if an MNE `source` that is about to be fitted has projectors that wait."""
    pending = eeg.pending_projectors(source.info, data.names or []) if eeg.is_mne(source) else []
    if pending:
        warn(
            f"The projector {listing(map(repr, pending))} has not been applied, and MNE applies "
            "it when it cuts epochs. That would hide part of each source from the model. Call "
            "apply_proj() or del_proj() before fitting."
        )


def warn_if_unprepared(source: Data, data: Observed) -> None:
    """Of an MNE `source` that is about to be fitted."""
    if not eeg.is_mne(source):
        return
    if eeg.baseline_rows(source) is not None:
        warn(
            "These epochs are baseline-corrected, which adds a step to each and makes components "
            "less reliable. Fit on epochs cut with baseline=None, and apply the model to these."
        )
    window = round(source.info["sfreq"])
    rows = len(data.values) if data.usable is None else data.usable.sum()
    if source.info["highpass"] < 0.5 and 20 <= window <= rows / 5:
        share = drift_share(data.usable_values(), window)
        if share > DRIFTING:
            warn(
                f"These data are not high-passed at 1 Hz, and slow drift makes up {share:.0%} of a "
                "typical channel's variance, which spoils the fit. Fit on copy().filter(1, None), "
                "and apply the model to the original."
            )


def _recentred(model: Any, data: Observed, components: list[int]) -> Any:
    """The model, or a copy centred on these data if their offsets are not those fitted.

    Otherwise removing a component would add its share of the difference to every channel.
    """
    values = data.usable_values()
    live = model.scale_ > 0
    if len(values) < _FEWEST_ROWS_FOR_A_MEAN or not hasattr(model, "mean_"):
        return model
    mean = column_means(values)
    deviation = np.maximum(np.sqrt(column_variances(values, mean)), model.scale_)[live]
    moved = np.abs(mean - model.mean_)[live] / deviation
    centred = [
        (np.abs(level[live]) < _NEGLIGIBLE * deviation).all() for level in (mean, model.mean_)
    ]
    # Data that were filtered or demeaned since the fit, or far from the fitted ones in any way.
    filtered = centred[0] and not centred[1] and len(values) >= _FEWEST_ROWS
    # What the components themselves add may be an artefact that lasts throughout these rows.
    others = mean - model.contribution(mean[None], components)[0] - model.mean_
    far = (np.abs(others[live]) / model.scale_[live] * (moved >= _IMPLAUSIBLE)).max() > 1
    if not (filtered and moved.max() > 2 * _NEGLIGIBLE) and not far:
        return model
    seen = (
        f"The channels' means differ from those fitted by up to {moved.max():.3g} standard "
        "deviations, as after filtering or in another session."
    )
    if not hasattr(model, "components_"):
        warn(f"{seen} Only a linear model carries over: prepare the data as for the fit.")
        return model
    warn(f"{seen} The components were held at their means here, so each channel keeps its own.")
    shifted = copy(model)
    shifted.mean_ = mean
    return shifted


def without(model: Any, data: Observed, components: list[int], source: Data) -> Array:
    """The rows less these components. `source` is what they were read from."""
    model = adapted(model, data, source, components)
    baseline = eeg.baseline_rows(source)
    if baseline is None:
        return cleaned(_recentred(model, data, components), data, components)
    rows = cleaned(model, data, components)
    change = (rows - data.values).reshape(-1, len(baseline), rows.shape[1])
    return rows - change[:, baseline].mean(axis=1).repeat(len(baseline), axis=0)
