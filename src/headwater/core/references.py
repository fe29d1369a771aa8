"""The EEG reference and the projectors that a recording has been through.

Each replaces the channels by linear combinations of them, so a model that was fitted before it
does not hold after it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array

# A sum of channels cancels if its variance is below this share of what it would be without the
# cancelling. Rounding to EDF's 16 bits leaves far less, and real channels far more.
CANCELLED = 1e-4
_ROWS_READ = 2000
_EPOCHS_READ = 8


def sum_cancels(covariance: Array) -> bool:
    """Whether these channels add up to zero, as they do after they were made the reference."""
    return bool(covariance.sum() < CANCELLED * np.trace(covariance))


def _reference(source: Any) -> str:
    kinds = np.array(source.get_channel_types())
    electrodes = np.flatnonzero(np.isin(kinds, ("eeg", "eog")))
    if len(electrodes) < 2:
        return "as recorded"
    if eeg.is_raw(source):
        start = max(source.n_times - _ROWS_READ, 0) // 2
        values = source.get_data(electrodes, start, start + _ROWS_READ, verbose="error")
    elif eeg.is_epochs(source):
        values = np.hstack(source.get_data(electrodes, slice(_EPOCHS_READ), verbose="error"))
    else:
        values = source.get_data(electrodes)
    covariance = np.cov(np.nan_to_num(values), bias=True)
    bad = np.isin(source.ch_names, source.info["bads"])
    good_eeg = ((kinds == "eeg") & ~bad)[electrodes]
    if sum_cancels(covariance) or sum_cancels(covariance[np.ix_(good_eeg, good_eeg)]):
        return "average"
    return "custom" if source.info["custom_ref_applied"] else "as recorded"


def spatial_filters(source: Any) -> list[str]:
    """An MNE object's kind of reference, and then the names of its applied projectors."""
    applied = [projector["desc"] for projector in source.info["projs"] if projector["active"]]
    return [_reference(source), *applied]


def projected_out(source: Any, chosen: Iterable[str], names: Sequence[str]) -> list[Array]:
    """The directions that the `chosen` projectors remove, each over the channels `names`."""
    directions = []
    for projector in source.info["projs"]:
        if projector["desc"] in chosen:
            for row in projector["data"]["data"]:
                weights = dict(zip(projector["data"]["col_names"], row, strict=True))
                directions.append(np.array([weights.get(name, 0.0) for name in names]))
    return [direction for direction in directions if direction.any()]
