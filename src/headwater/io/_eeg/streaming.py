"""An MNE `Raw` that reads from a table on disk, so that a long recording is never loaded whole."""

from dataclasses import dataclass
from typing import Any

import mne
import numpy as np

from headwater.core.arrays import Array, release


@dataclass(frozen=True)
class _Table:
    rows: Array
    first: int
    calibrations: Array

    def __deepcopy__(self, _: Any) -> "_Table":
        return self


class _Backed(mne.io.BaseRaw):
    def _read_segment_file(
        self, data: Array, idx: Any, fi: int, start: int, stop: int, cals: Any, mult: Any
    ) -> None:
        """As MNE asks of a format's reader. `mult` includes the calibrations, as `rows` do."""
        table = self._raw_extras[fi]["table"]
        block = table.rows[start - table.first : stop - table.first, idx].T
        data[:] = block if mult is None else mult @ (block / table.calibrations[idx, None])
        release(table.rows)


def backed(info: Any, first: int, annotations: Any, rows: Array) -> Any:
    """The annotations' onsets count from the first row."""
    calibrations = np.array([channel["cal"] * channel["range"] for channel in info["chs"]])
    raw = _Backed(
        info.copy(),
        first_samps=[first],
        last_samps=[first + len(rows) - 1],
        raw_extras=[{"table": _Table(rows, first, calibrations)}],
        verbose="error",
    )
    return raw.set_annotations(annotations, verbose="error")


def own_annotations(raw: Any) -> Any:
    """Its annotations, with onsets that count from its first sample."""
    notes = raw.annotations
    return mne.Annotations(
        notes.onset - raw.first_time, notes.duration, notes.description, ch_names=notes.ch_names
    )


def holding(raw: Any, rows: Array) -> Any:
    """A recording like this one, of other samples."""
    return backed(raw.info, raw.first_samp, own_annotations(raw), rows)
