"""Write EEG and MEG files, and hold long recordings on disk on their way there."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import mne
import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array, blocks_of, release
from headwater.core.errors import InputError, counted, warn
from headwater.io._arrays import replace_in_hdf5
from headwater.io._eeg.edf import write_edf
from headwater.io._matlab import replace_in_mat
from headwater.io.eeg import optional
from headwater.io.recording import Recording


@dataclass(frozen=True)
class _Table:
    rows: Array
    first: int
    calibrations: Array

    def __deepcopy__(self, _: object) -> "_Table":
        return self


class _Backed(mne.io.BaseRaw):
    """A `Raw` that reads from a table on disk, so that a long one is never loaded whole."""

    def _read_segment_file(
        self,
        data: Array,
        idx: Array | slice,
        fi: int,
        start: int,
        stop: int,
        cals: Array,
        mult: Array | None,
    ) -> None:
        """As MNE asks of a format's reader. `mult` includes the calibrations, as `rows` do."""
        table = self._raw_extras[fi]["table"]
        block = table.rows[start - table.first : stop - table.first, idx].T
        data[:] = block if mult is None else mult @ (block / table.calibrations[idx, None])
        release(table.rows)


def holding(raw: mne.io.BaseRaw, rows: Array, other: mne.Info | None = None) -> mne.io.BaseRaw:
    """A recording like this one, of other samples; and perhaps of `other` channels."""
    info = other or raw.info
    calibrations = np.array([channel["cal"] * channel["range"] for channel in info["chs"]])
    backed = _Backed(
        info.copy(),
        first_samps=[raw.first_samp],
        last_samps=[raw.first_samp + len(rows) - 1],
        raw_extras=[{"table": _Table(rows, raw.first_samp, calibrations)}],
        verbose="error",
    )
    notes = raw.annotations
    onsets = notes.onset - raw.first_time  # they count from the first row
    about = None if other else notes.ch_names
    notes = mne.Annotations(onsets, notes.duration, notes.description, ch_names=about)
    return backed.set_annotations(notes, verbose="error")


def as_sources(native: "eeg.Recorded", sources: Array, names: Sequence[str]) -> "eeg.Recorded":
    """An MNE object like `native`, with its events, whose channels are the sources."""
    info = mne.create_info(list(names), native.info["sfreq"], "misc")
    info.set_meas_date(native.info["meas_date"])
    if eeg.is_epochs(native):
        stacked = sources.reshape(len(native), -1, len(names)).swapaxes(1, 2)
        return mne.EpochsArray(
            stacked,
            info,
            native.events,
            native.tmin,
            native.event_id,
            on_missing="ignore",
            metadata=native.metadata,
            verbose="error",
        )
    return holding(native, sources, info)


def _exportable(native: "eeg.Recorded") -> "eeg.Recorded":
    """A copy for MNE's exporters."""
    native = native.copy().load_data()
    if eeg.is_raw(native):  # the exporter drops the triggers of one that came from other files
        native.filenames = [None] * len(native.filenames)
    return native


def _write_fif(path: Path, recording: Recording) -> None:
    """In single precision only if every input was, since 24-bit samples need more."""
    native = recording.native
    if len(recording.origins) == 1 and recording.origins[0].evokeds:
        evokeds = [evoked.copy() for evoked in recording.origins[0].evokeds]
        for evoked, samples in zip(evokeds, native.get_data(), strict=True):
            evoked.data = samples
        mne.write_evokeds(path, evokeds, verbose="error")
        return
    precisions = {origin.precision for origin in recording.origins}
    native.save(path, fmt="single" if precisions == {"single"} else "double", verbose="error")
    if not eeg.is_epochs(native):
        onsets = native.annotations.onset
        shifts = abs(onsets.astype(np.float32) - onsets) * native.info["sfreq"]
        moved = int((shifts >= 0.45).sum())
        if moved:
            warn(
                f"FIF times annotations to 7 digits, so in {path.name} {counted(moved, 'onset')} "
                f"moved by up to {shifts.max():.1f} samples. A trigger channel or .bdf is exact."
            )


def _write_eeglab(path: Path, recording: Recording) -> None:
    """If it came from one .set file, a copy of that with the new samples inside."""
    import h5py

    if len(recording.origins) != 1 or recording.paths[0].suffix.lower() != ".set":
        optional("eeglabio", f"Writing {path.name}", "study")
        _exportable(recording.native).export(path, verbose="error")
        return
    (origin,) = recording.origins
    trials = (len(recording.native),) if eeg.is_epochs(recording.native) else ()
    samples = (1e6 * recording.data).reshape(*trials, -1, len(recording.names))
    samples = samples.astype(np.float32 if origin.precision == "single" else np.float64)
    if h5py.is_hdf5(origin.path):
        with h5py.File(origin.path) as file:
            name = "EEG/data" if "EEG" in file else "data"
        replace_in_hdf5(origin.path, path, {name: samples})
    else:
        replace_in_mat(origin.path, path, dict.fromkeys(("EEG.data", "data"), samples.T))


def _setting(text: bytes, **values: str) -> bytes:
    """The text with other values for these keys, in the code page that it names."""
    encoding = "utf-8" if re.search(rb"(?im)^Codepage=UTF-8", text) else "cp1252"
    for key, value in values.items():
        line = f"{key}={value}".encode(encoding).replace(b"\\", b"\\\\")
        text = re.sub(rb"(?im)^%b *=[^\r\n]*" % key.encode(), line, text)
    return text


def _copy_brainvision(path: Path, recording: Recording, source: Path, header: bytes) -> None:
    """The input's own header and markers, around new samples."""
    samples = path.with_suffix(".eeg")
    markers = path.with_suffix(".vmrk")
    layout = {"DataOrientation": "MULTIPLEXED", "BinaryFormat": "IEEE_FLOAT_32"}
    path.write_bytes(_setting(header, DataFile=samples.name, MarkerFile=markers.name, **layout))
    markers.write_bytes(_setting(source.with_suffix(".vmrk").read_bytes(), DataFile=samples.name))
    steps = np.array([ch["cal"] * ch["range"] for ch in recording.native.info["chs"]])
    with samples.open("wb") as file:
        for block in blocks_of(recording.data):
            file.write((block / steps).astype("<f4").tobytes())


def _write_brainvision(path: Path, recording: Recording) -> None:
    source = recording.paths[0]
    if len(recording.origins) == 1 and source.suffix.lower() == ".vhdr":
        header = source.read_bytes()
        if (
            re.search(rb"(?im)^DataFormat *= *BINARY", header)
            and source.with_suffix(".vmrk").exists()
        ):
            _copy_brainvision(path, recording, source, header)
            return
    optional("pybv", f"Writing {path.name}", "study")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of float32, and of units other than microvolts
        raw = _exportable(recording.native)
        nudge = 0.5 / raw.info["sfreq"]  # since the exporter rounds times down
        raw.annotations.onset += nudge
        raw.annotations.duration += nudge
        raw.export(path, verbose="error")


def write_eeg(path: Path, recording: Recording) -> None:
    """In the format that the path ends in."""
    writers = {
        ".edf": write_edf,
        ".bdf": write_edf,
        ".set": _write_eeglab,
        ".vhdr": _write_brainvision,
    }
    write = writers.get(path.suffix.lower(), _write_fif)
    native = recording.native
    if write is not _write_fif:
        if {"mag", "grad"} & set(native.get_channel_types()):
            raise InputError(f"{path.name} cannot hold MEG. Write .fif instead.")
        if eeg.is_epochs(native) and write is not _write_eeglab:
            raise InputError(f"{path.name} cannot hold epochs. Write .fif or .set instead.")
        if native.info["bads"]:
            warn(f"{path.name} cannot mark channels as bad; .fif keeps that.")
    write(path, recording)
