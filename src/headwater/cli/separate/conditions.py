"""A recording's auxiliary variable: some of its columns, equal segments, or each run's file."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from headwater.cli.separate.options import FitOptions
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing
from headwater.io.columns import column_positions, with_signals
from headwater.io.recording import Recording

_ROWS_A_SEGMENT = 20


@dataclass(frozen=True)
class Auxiliary:
    values: pd.DataFrame  # of the usable rows
    origin: str


def _column(recording: Recording, k: int) -> Array:
    if recording.roles[k] != "text":
        if k in recording.text and np.isnan(recording.data[:, k]).all():
            raise InputError(
                f"--auxiliary names {recording.names[k]!r}, which holds dates or nothing. Give "
                "labels or numbers, or cut time into stretches with --segments."
            )
        return recording.values([k])[:, 0]
    cells = recording.text[k]
    blank = np.array([not cell.strip() or cell.casefold() == "nan" for cell in cells])
    if (blank := blank if recording.usable is None else blank & recording.usable).any():
        row = int(blank.argmax())
        where = f"row {row}" if recording.lines is None else f"line {recording.lines[row]}"
        raise InputError(f"{recording.names[k]!r} has no label at {where}. Give every row one.")
    return cells


def with_auxiliary(recording: Recording, options: FitOptions) -> tuple[Recording, Auxiliary | None]:
    """The recording without the auxiliary columns among its signals, and the variable."""
    usable = np.ones(len(recording.data), bool) if recording.usable is None else recording.usable
    rows, runs = int(usable.sum()), len(recording.runs)
    if options.auxiliary is not None:
        chosen = column_positions(recording, options.auxiliary, "--auxiliary")
        table = pd.DataFrame({recording.names[k]: _column(recording, k)[usable] for k in chosen})
        signals = [k for k in recording.having("signal") if k not in chosen]
        return with_signals(recording, signals), Auxiliary(table, listing(table.columns))
    if (count := options.segments) is not None:
        if count * _ROWS_A_SEGMENT > rows:
            raise InputError(
                f"--segments is {count:,}, and {rows:,} rows make at most "
                f"{rows // _ROWS_A_SEGMENT:,} of {_ROWS_A_SEGMENT} rows each. Ask for fewer."
            )
        labels = pd.DataFrame({"segment": np.arange(rows) * count // rows}, dtype="category")
        return recording, Auxiliary(labels, f"{count} equal segments")
    # Fewer runs than this cannot identify nonlinear mixing, so they are not worth trying unasked.
    enough = runs > (options.components or len(recording.having("signal")))
    if runs > 1 and (options.method == "auxiliary" or (options.method == "auto" and enough)):
        run = np.searchsorted(recording.runs, np.flatnonzero(usable), "right")
        labels = pd.DataFrame({"run": run - 1}, dtype="category")
        return recording, Auxiliary(labels, f"which of the {runs} files a row came from")
    if options.method == "auxiliary":
        raise InputError(
            "--method auxiliary needs an auxiliary variable: --auxiliary COLUMN, --segments N, or "
            "several files with --as runs."
        )
    return recording, None
