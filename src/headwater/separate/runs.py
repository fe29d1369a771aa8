"""Read one or several recordings as rows in time order, with the places where time breaks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array, blocks_of, every
from headwater.core.errors import InputError, inside, listing
from headwater.core.stats.marginals import ranked
from headwater.core.storage.scratch import Spool
from headwater.core.validation import Observed, as_observed

_MOST_PAIRS = 100_000
# For an encoder of counts.
_FEWEST_CELLS = 12  # each half of them must still say something
_FEWEST_ROWS = 1000  # for a fifth of them to choose the window
_REMEMBERING = 0.2  # the share of cells that follow their past, from which the rows are in order


def is_several(X: Any) -> bool:
    """Whether this is a list of tables, rather than a list of rows."""
    return isinstance(X, list | tuple) and len(X) > 0 and (eeg.is_mne(X[0]) or np.ndim(X[0]) == 2)


def as_runs(X: Any, channels: Sequence[str] | None = None) -> Observed:
    """One recording, or a list of them end to end."""
    if not is_several(X):
        return as_observed(X, channels)
    if any(eeg.is_mne(part) for part in X):
        raise InputError("Join MNE recordings with mne.concatenate_raws, and pass the result.")
    parts = []
    for k, part in enumerate(X):
        with inside(f"In recording {k}"):
            parts.append(as_observed(part))
    layouts = [part.names or part.values.shape[1] for part in parts]
    if any(layout != layouts[0] for layout in layouts):
        raise InputError(
            f"The recordings need the same channels in the same order, but they have "
            f"{listing(layouts, 4)}."
        )
    values = parts[0].values
    tables = [part.values for part in parts]
    if len(tables) > 1:
        whole = Spool((sum(map(len, tables)), values.shape[1]), np.result_type(*tables))
        values = whole.fill(block for table in tables for block in blocks_of(table))
    return Observed(values, parts[0].names, starts=np.cumsum([0, *map(len, tables[:-1])]))


def stretches(rows: int, most: int, count: int = 8) -> Array:
    """All the rows, or `most` of them in a few unbroken stretches that are spread evenly."""
    if rows <= most:
        return np.arange(rows)
    starts = np.linspace(0, rows - most // count, count).astype(int)
    return (starts[:, None] + np.arange(most // count)).ravel()


def having_past(data: Observed, lags: int) -> Array:
    """The rows of compact data that come `lags` or more after the start of their run."""
    rows = len(data.values)
    early = (data.starts[:, None] + np.arange(lags)).ravel()
    following = np.ones(rows, bool)
    following[early[early < rows]] = False
    return np.flatnonzero(following)


def are_counts(values: Array) -> bool:
    """Whether these are whole numbers from many channels, and mostly zeros."""
    if len(values) < _FEWEST_ROWS or values.shape[1] < _FEWEST_CELLS:
        return False
    some = every(values, len(values) // _FEWEST_ROWS)
    return bool(some.min() == 0 and (some % 1 == 0).all() and 0.5 < (some == 0).mean() < 1)


def has_memory(sources: Array, present: Array, lags: int) -> Array:
    """For each source, whether its value or size at the rows `present` follows its past."""
    present = present[:: -(-len(present) // _MOST_PAIRS)]
    limit = max(0.05, 5 / np.sqrt(len(present)))
    remembers = np.zeros(sources.shape[1], bool)
    for values in (sources, np.abs(sources - np.median(sources, axis=0))):
        now = ranked(values[present])
        for lag in range(1, lags + 1):
            before = ranked(values[present - lag])
            remembers |= np.abs((now * before).mean(axis=0)) > limit
    return remembers


def are_counts_in_time(values: Array) -> bool:
    head = values[: 10 * _FEWEST_ROWS, :256]
    return are_counts(values) and has_memory(head, np.arange(1, len(head)), 1).mean() > _REMEMBERING
