"""Write sources and cleaned recordings, in the format that a path's ending names."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.storage.scratch import by_rows
from headwater.io._binary.writing import write_array
from headwater.io._label_columns import row_labels
from headwater.io._tables.writing import SEPARATORS, write_text, write_workbook
from headwater.io.reading import ending
from headwater.io.recording import Recording, Role

_ARRAYS = (".npy", ".npz", ".mat", ".h5", ".hdf5")
_AUDIO = (".wav", ".flac")
_EEG = (".fif", ".fif.gz", ".edf", ".bdf", ".set", ".vhdr")
_EXCEL_ROWS = 1_048_575


def is_audio(path: Path) -> bool:
    """Whether the path ends in a format for sound."""
    return ending(path) in _AUDIO


def with_companions(path: Path) -> list[Path]:
    """All the files that writing this one makes."""
    return [path, *(path.with_suffix(end) for end in (".eeg", ".vmrk") if ending(path) == ".vhdr")]


def check_writable(path: Path, recording: Recording) -> None:
    """Refuse a format that cannot hold this kind of recording."""
    own = {"audio": _AUDIO, "eeg": _EEG}.get(recording.kind, ())
    allowed = (*own, *SEPARATORS, ".xlsx", *_ARRAYS)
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


def own_ending(recording: Recording) -> str:
    """The ending of the format that the recording was read from, or the nearest one written."""
    suffix = ending(recording.paths[0])
    if recording.kind == "eeg":
        return (
            ".fif" if suffix == ".set" and recording.paths[1:] else eeg_ending(recording.paths[0])
        )
    if suffix == ".safetensors":
        return ".npy"
    if recording.kind != "table" or suffix in SEPARATORS:
        return suffix
    return ".xlsx" if suffix in (".xlsx", ".xlsm") else ".csv"


def _warn_of_what_is_left(path: Path, recording: Recording) -> None:
    """For cleaned data in a format that holds only their columns."""
    others = dict.fromkeys(n for origin in recording.origins for n in getattr(origin, "others", ()))
    if others:
        warn(
            f"{path.name} does not hold {listing(others)}. Other variables are kept when one file "
            "is written in its own format."
        )
    if recording.kind == "eeg" and recording.origins:
        native = recording.native
        if events := len(native.events if eeg.is_epochs(native) else native.annotations):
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
    suffix, complete = ending(path), False
    if suffix in SEPARATORS:
        write_text(path, recording, SEPARATORS[suffix])
    elif suffix == ".xlsx":
        write_workbook(path, recording)
    elif suffix in _ARRAYS:
        complete = write_array(path, recording)
    elif suffix in _AUDIO:
        from headwater.io._binary.audio import write_audio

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
    text = {k: cells for k, cells in recording.text.items() if k not in columns}
    others = sorted(set(range(len(recording.names))) - set(columns))
    kept = dict(zip(others, recording.as_written(others), strict=True))
    return replace(recording, data=data, native=native, text=text, cells=None, kept=kept)


def sources_recording(recording: Recording, sources: Array) -> Recording:
    """The sources as a recording of the same kind, after a table's time or index column."""
    names = tuple(f"source_{k}" for k in range(sources.shape[1]))
    lead = (recording.having("time") or recording.having("index"))[: recording.kind == "table"]
    signals: list[Role] = ["signal"] * len(names)
    native = None
    if recording.kind == "eeg":
        from headwater.io._eeg.writing import as_sources

        native = as_sources(recording.native, sources, names)
    lead_names = [
        recording.roles[k] if recording.names[k] == f"column {k}" else recording.names[k]
        for k in lead
    ]
    return replace(
        recording,
        data=np.hstack([recording.data[:, lead], sources]) if lead else sources,
        names=(*lead_names, *names),
        roles=(*(recording.roles[k] for k in lead), *signals),
        named=True,
        text={at: recording.text[k] for at, k in enumerate(lead) if k in recording.text},
        native=native,
        doubts={},
        heading=(),
        cells=None,
        origins=(),
        kept=dict(enumerate(recording.as_written(lead))),
    )


def labelled_sources(path: Path, recording: Recording, sources: Array) -> Recording:
    """As `sources_recording`, after the rows' labels if the path's format holds text."""
    found = sources_recording(recording, sources)
    if ending(path) not in (*SEPARATORS, ".xlsx") or (labels := row_labels(recording)) is None:
        return found
    cells = np.array([label.replace("\0", r"\x00") for label in labels[1]], dtype=object)
    return replace(
        found,
        data=by_rows(lambda rows: np.insert(rows, 0, np.nan, axis=1), found.data),
        names=(labels[0], *found.names),
        roles=("text", *found.roles),
        text={0: cells} | {k + 1: own for k, own in found.text.items()},
        kept={0: cells} | {k + 1: own for k, own in found.kept.items()},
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
        from headwater.io._binary.audio import write_audio

        for k, source in enumerate(sources.T):
            write_audio(folder / f"{stem}.{k}.wav", source, recording.rate, loud=True)
    else:
        suffix = {"table": "csv", "array": "npy", "eeg": "fif"}[recording.kind]
        path = folder / f"{stem}.{'csv' if recording.labels else suffix}"
        write_recording(path, labelled_sources(path, recording, sources))
