"""Write sources and cleaned recordings, in the format that a path's ending names."""

import csv
import heapq
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array, walk
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.storage.scratch import by_rows
from headwater.core.text import guard_cell
from headwater.io._arrays import write_array
from headwater.io._tables import SourceTable
from headwater.io.columns import row_labels
from headwater.io.reading import ending
from headwater.io.recording import Recording

SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t", ".dat": "\t"}
_ARRAYS = (".npy", ".npz", ".mat", ".h5", ".hdf5")
_AUDIO = (".wav", ".flac")
_EEG = (".fif", ".fif.gz", ".edf", ".bdf", ".set", ".vhdr")
_EXCEL_ROWS = 1_048_575  # below a header
_PLAIN = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[eE][+-]\d+)?")


def is_audio(path: Path) -> bool:
    """Whether the path ends in a format for sound."""
    return ending(path) in _AUDIO


def with_companions(path: Path) -> list[Path]:
    """All the files that writing this one makes."""
    return [path, *map(path.with_suffix, (".eeg", ".vmrk") if ending(path) == ".vhdr" else ())]


def check_writable(path: Path, recording: Recording) -> None:
    """Refuse a format that cannot hold this kind of recording."""
    native = {"audio": _AUDIO, "eeg": _EEG}.get(recording.kind, ())
    allowed = (*native, *SEPARATORS, ".xlsx", *_ARRAYS)
    if ending(path) not in allowed:
        raise InputError(
            f"{path.name} does not name a format for {recording.kind} data. "
            f"End it in one of {', '.join(allowed)}."
        )
    if ending(path) == ".xlsx" and len(recording.data) > _EXCEL_ROWS:
        raise InputError(
            f"There are {len(recording.data):,} rows and a sheet holds {_EXCEL_ROWS:,}. Write .csv."
        )


def eeg_ending(path: Path) -> str:
    """The ending of an EEG file's format if that can be written, and otherwise FIF's."""
    return ending(path) if ending(path) in _EEG else ".fif"


def _source_table(recording: Recording) -> SourceTable:
    """What is known of the recording's file, which is nothing unless it is one text or workbook."""
    origin = recording.origins[0] if len(recording.origins) == 1 else None
    return origin if isinstance(origin, SourceTable) else SourceTable(recording.paths[0])


def _table_rows(
    recording: Recording, kept: dict[int, Array], spell: Callable[[Array], Sequence[object]]
) -> Iterator[Sequence[object]]:
    """The heading, the samples and any events among them, with `spell` applied to their cells."""
    columns = [kept.get(k, column) for k, column in enumerate(recording.data.T)]
    blocks = ([spell(column[rows]) for column in columns] for rows in walk(recording.data))
    samples = (row for block in blocks for row in zip(*block, strict=True))
    heading = recording.heading or ([recording.names] if recording.named else [])
    # Each is numbered by the sample that it goes before.
    others = [*((0, cells) for cells in heading), *_source_table(recording).events]
    blanks = [""] * len(columns)
    padded = ((k, spell(np.array([*cells, *blanks], object)[: len(blanks)])) for k, cells in others)
    return (row for _, row in heapq.merge(padded, enumerate(samples), key=itemgetter(0)))


def _spelled(column: Array) -> Sequence[object]:
    """A column as the cells of a text file."""
    if column.dtype == object:
        return [guard_cell(cell) if isinstance(cell, str) else cell for cell in column]
    # As Python floats, float32 values would gain digits that they never had.
    cells = column.astype(str if column.dtype.itemsize < 8 else object)
    return list(np.where(np.isnan(column), "", cells))


def _as_numbers(column: Array) -> Array:
    """A text file's column as numbers, unless its spelling says more, as in 007 or 1.10 and 1.1."""
    cells = set(column) - {""}
    if not all(type(cell) is str and _PLAIN.fullmatch(cell) for cell in cells):
        return column
    distinct = len(set(map(float, cells))) == len(cells)
    return (
        np.array([float(cell) if cell else "" for cell in column], object) if distinct else column
    )


def _warn_of_what_is_left(path: Path, recording: Recording) -> None:
    """Name what the input had beside its columns, for a format that holds only those."""
    others = dict.fromkeys(n for origin in recording.origins for n in getattr(origin, "others", ()))
    if others:
        warn(
            f"{path.name} does not hold {listing(others)}. The rest is kept when one file "
            "is written in its own format."
        )
    if recording.kind == "eeg" and recording.origins:
        native = recording.native
        events = len(native.events if eeg.is_epochs(native) else native.annotations)
        if events:
            warn(f"{path.name} does not hold the {counted(events, 'event')}; .fif keeps them.")


def write_recording(path: Path, recording: Recording) -> None:
    """Write every column, in the format that the path ends in.

    Parameters
    ----------
    path : Path
        The caller stages it, and has called `check_writable`.
    recording : Recording
        As `with_values` or `sources_recording` gives it.
    """
    suffix = ending(path)
    source = _source_table(recording)
    complete = bool(source.events)
    if suffix in SEPARATORS:
        with path.open("w", encoding="utf-8", newline="") as text:
            writer = csv.writer(text, delimiter=SEPARATORS[suffix], lineterminator="\n")
            writer.writerows(_table_rows(recording, recording.kept, _spelled))
    elif suffix == ".xlsx":
        from headwater.io._tables.excel import write_excel

        kept = {k: _as_numbers(column) for k, column in recording.kept.items()}
        write_excel(path, _table_rows(recording, kept, np.ndarray.tolist), source)
    elif suffix in _ARRAYS:
        complete = write_array(path, recording)
    elif suffix in _AUDIO:
        from headwater.io._audio import write_audio

        write_audio(path, recording.data, recording.rate, recording.origins)
    else:
        from headwater.io._eeg.writing import write_eeg

        write_eeg(path, recording)
        complete = True
    if not complete:
        _warn_of_what_is_left(path, recording)


def with_values(recording: Recording, columns: list[int], values: Array) -> Recording:
    """The recording with new values in some columns, and the others to be written as they came.

    Parameters
    ----------
    recording : Recording
    columns : list of int
    values : ndarray of shape (rows, len(columns))

    Returns
    -------
    Recording
    """

    def merged(old: Array, new: Array) -> Array:
        rows = old.astype(np.float64)
        rows[:, columns] = new
        return rows

    everything = columns == list(range(len(recording.names))) and values.dtype == np.float64
    data = values if everything else by_rows(merged, recording.data, values)
    native = recording.native
    if recording.kind == "eeg" and not native.preload:
        from headwater.io._eeg.writing import holding

        native = holding(native, data)
    elif recording.kind == "eeg":
        native = eeg.with_rows(native, [recording.names[k] for k in columns], values)
    others = sorted(set(range(len(recording.names))) - set(columns))
    kept = dict(zip(others, recording.as_written(others), strict=True))
    return replace(recording, data=data, native=native, kept=kept)


def sources_recording(path: Path, recording: Recording, sources: Array) -> Recording:
    """The sources as a recording of the same kind, after a table's time or index column.

    Any labels of the rows come first of all, if the path's format holds text.
    """
    lead = (recording.having("time") or recording.having("index"))[: recording.kind == "table"]
    names = [recording.names[k].replace(f"column {k}", recording.roles[k]) for k in lead]
    kept = recording.as_written(lead)
    numbers = recording.data[:, lead]
    labels = row_labels(recording) if ending(path) in (*SEPARATORS, ".xlsx") else None
    if labels:
        cells = np.array([label.replace("\0", r"\x00") for label in labels[1]], dtype=object)
        names = [labels[0], *names]
        kept = [cells, *kept]
        numbers = np.insert(numbers.astype(float), 0, np.nan, axis=1)
    source_names = tuple(f"source_{k}" for k in range(sources.shape[1]))
    native = None
    if recording.kind == "eeg":
        from headwater.io._eeg.writing import as_sources

        native = as_sources(recording.native, sources, source_names)
    return replace(
        recording,
        data=by_rows(lambda *blocks: np.hstack(blocks), numbers, sources) if kept else sources,
        names=(*names, *source_names),
        roles=tuple("signal" for _ in (*names, *source_names)),
        named=True,
        text={},
        cells=None,
        native=native,
        heading=(),
        origins=(),
        kept=dict(enumerate(kept)),
    )


def write_sources(
    folder: Path, recording: Recording, sources: Array, stem: str = "sources"
) -> None:
    """Write the sources in the form that suits the input.

    Parameters
    ----------
    folder : Path
    recording : Recording
        What they were found in.
    sources : ndarray of shape (rows, components)
    stem : str
        The files' name, without its ending.
    """
    if recording.kind == "audio":
        from headwater.io._audio import write_audio

        for k, source in enumerate(sources.T):
            write_audio(folder / f"{stem}.{k}.wav", source, recording.rate, loud=True)
    else:
        suffix = {"table": "csv", "array": "npy", "eeg": "fif"}[recording.kind]
        path = folder / f"{stem}.{'csv' if recording.labels else suffix}"
        write_recording(path, sources_recording(path, recording, sources))
