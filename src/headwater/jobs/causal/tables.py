"""Files as the tables that `headwater discover` fits."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from headwater.causal.measurements import quoted, varies
from headwater.cli.separate.describing import left_out
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.text import MISSING
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.io.recording import Recording

# Among words these are states, such as a treatment of "none", and not gaps.
_STATES = {"none", "-"}


def with_names(recording: Recording) -> Recording:
    """With columns called X0, X1, ... if the file does not name them."""
    names = tuple(f"X{k}" for k in range(len(recording.names)))
    return recording if recording.named else replace(recording, names=names)


def _read(path: Path, options: ReadOptions) -> Recording:
    # Whatever is left out gets a warning of its own, which covers the reader's doubts.
    recording = read_recording([path], options, guessing=False)
    for note in recording.notes:
        warn(note)
    return with_names(recording)


def numeric_table(path: Path, options: ReadOptions) -> tuple[pd.DataFrame, dict[str, str]]:
    """The measurements that vary, which must be complete; and why each other column is left out."""
    recording = _read(path, options)
    chosen = recording.having("signal")
    values = recording.values(chosen).astype(np.float64)
    values = values if recording.usable is None else values[recording.usable]
    names = [recording.names[k] for k in chosen]
    live = varies(values) | (len(values) < 2)
    aside = left_out(recording) | {names[k]: "constant" for k in np.flatnonzero(~live)}
    _check_enough(int(live.sum()), path, aside)
    return pd.DataFrame(values, columns=names).loc[:, live], aside


def _check_enough(count: int, path: Path, aside: dict[str, str]) -> None:
    if count < 2:
        reasons = listing(f"{name!r} ({role})" for name, role in aside.items())
        raise InputError(
            f"{path} has {counted(count, 'column')} of varying measurements, and at least 2 "
            "are needed." + f" Left out were {reasons}; choose with --columns." * bool(aside)
        )


def _labels(recording: Recording, k: int) -> Array:
    """A column's own spelling, with None in its gaps."""
    cells = recording.as_written([k])[0]
    texts = [f"{x:.15g}" if isinstance(x, float | np.floating) else str(x).strip() for x in cells]
    gaps = MISSING - _STATES
    return np.array([None if text.casefold() in gaps else text for text in texts], object)


def _column(recording: Recording, k: int) -> pd.Series:
    numbers, role = recording.data[:, k].astype(np.float64), recording.roles[k]
    gaps = np.isnan(numbers)
    if k in recording.text:
        gaps &= np.array([cell.casefold() in MISSING for cell in recording.text[k]])
    words = np.isnan(numbers) & ~gaps
    # The codes of subjects or sessions have no order, unlike counts that are mostly 0.
    coded = role == "trigger" and (numbers == 0).mean() < 0.9 and len(np.unique(numbers)) > 2
    if role == "text" or coded or 2 * words.sum() > (~gaps).sum():
        return pd.Series(_labels(recording, k), dtype="category")
    usable = ~gaps if recording.usable is None else ~gaps & recording.usable
    replace(recording, usable=usable).values([k])  # names the line of any cell that is no number
    return pd.Series(np.where(usable, numbers, np.nan))


def _used(recording: Recording, options: ReadOptions) -> set[str]:
    categories = options.columns is None and recording.kind in ("table", "array")
    roles = ("signal", "text", "trigger") if categories else ("signal",)
    return {
        name for name, role in zip(recording.names, recording.roles, strict=True) if role in roles
    }


def _place(recording: Recording, name: str) -> int:
    if name not in recording.names:
        hint = suggestion(name, recording.names) or f" It has {quoted(recording.names)}."
        raise InputError(f"{recording.paths[0]} has no column {name!r}.{hint}")
    return recording.names.index(name)


def mixed_table(
    paths: Sequence[Path], options: ReadOptions, by: str | None
) -> tuple[pd.DataFrame, str | None, dict[str, str]]:
    """Numbers and categories, with gaps; its column of conditions; and the columns left out.

    Without `by`, each of several files is a condition, named after it.
    """
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A file is given twice. Give each condition's file once.")
    recordings = [_read(path, options) for path in paths]
    used = set().union(*(_used(recording, options) for recording in recordings)) - {by}
    names = list(dict.fromkeys(n for found in recordings for n in found.names if n in used))
    aside = {
        name: role
        for recording in recordings
        for name, role in left_out(recording).items()
        if name not in used and name != by
    }
    _check_enough(len(names), paths[0], aside)
    titles = [path.stem for path in paths]
    titles = titles if len(set(titles)) == len(titles) else list(map(str, paths))
    key, parts = by or (None if len(paths) == 1 else max(names, key=len) + " (file)"), []
    for title, recording in zip(titles, recordings, strict=True):
        parts.append(pd.DataFrame({n: _column(recording, _place(recording, n)) for n in names}))
        if key is not None:
            parts[-1][key] = title if by is None else _labels(recording, _place(recording, by))
    frame = pd.concat(parts, ignore_index=True)
    worded = [n for n in names if any(part[n].dtype == "category" for part in parts)]
    return frame.astype(dict.fromkeys(worded, "category")), key, aside
