"""Write FIF and EEGLAB files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, warn
from headwater.io._binary.replacing import replace_in_hdf5, replace_in_mat
from headwater.io.eeg import optional
from headwater.io.recording import Recording


def as_sources(native: Any, sources: Array, names: Sequence[str]) -> Any:
    """An MNE object like `native`, with its events, whose channels are the sources."""
    import mne

    info = mne.create_info(list(names), native.info["sfreq"], "misc")
    info.set_meas_date(native.info["meas_date"])
    if eeg.is_epochs(native):
        stacked = sources.reshape(len(native), -1, len(names)).swapaxes(1, 2)
        events = {"events": native.events, "event_id": native.event_id, "on_missing": "ignore"}
        return mne.EpochsArray(
            stacked, info, tmin=native.tmin, metadata=native.metadata, verbose="error", **events
        )
    from headwater.io._eeg.streaming import backed

    notes = native.annotations
    notes = mne.Annotations(notes.onset - native.first_time, notes.duration, notes.description)
    return backed(info, native.first_samp, notes, sources)


def exportable(path: Path, native: Any, nudge: float = 0.0) -> Any:
    """A copy for MNE's exporters, with its annotations later by so many samples."""
    if {"mag", "grad"} & set(native.get_channel_types()):
        raise InputError(f"{path.name} cannot hold MEG. Write .fif instead.")
    if native.info["bads"]:
        warn(f"{path.name} cannot mark channels as bad; .fif keeps that.")
    native = native.copy().load_data()
    if eeg.is_raw(native):  # the exporter drops the triggers of one that came from other files
        native.filenames = [None] * len(native.filenames)
    if nudge:
        native.annotations.onset += nudge / native.info["sfreq"]
        native.annotations.duration += nudge / native.info["sfreq"]
    return native


def write_fif(path: Path, recording: Recording) -> None:
    """In single precision only if every input was, since 24-bit samples need more."""
    native = recording.native
    if len(recording.origins) == 1 and (evokeds := recording.origins[0].evokeds):
        import mne

        evokeds = [own.copy() for own in evokeds]
        for own, samples in zip(evokeds, native.get_data(), strict=True):
            own.data = samples
        mne.write_evokeds(path, evokeds, verbose="error")
        return
    precisions = [session.precision for session in recording.origins] or ["double"]
    native.save(path, fmt="single" if {*precisions} == {"single"} else "double", verbose="error")
    if not eeg.is_epochs(native):
        onsets = native.annotations.onset
        shifts = np.abs(onsets.astype(np.float32) - onsets) * native.info["sfreq"]
        if moved := int((shifts >= 0.45).sum()):
            warn(
                f"FIF times annotations to 7 digits, so in {path.name} {counted(moved, 'onset')} "
                f"moved by up to {shifts.max():.1f} samples. A trigger channel or .bdf is exact."
            )


def write_eeglab(path: Path, recording: Recording) -> None:
    """If it came from one .set file, a copy of that with the new samples inside."""
    import h5py

    if len(recording.origins) != 1 or recording.paths[0].suffix.lower() != ".set":
        optional("eeglabio", f"Writing {path.name}", "study")
        exportable(path, recording.native).export(path, verbose="error")
        return
    native, (session,) = recording.native, recording.origins
    trials = (len(native),) if eeg.is_epochs(native) else ()
    samples = (1e6 * recording.data).reshape(*trials, -1, len(recording.names))
    samples = samples.astype(np.float32 if session.precision == "single" else np.float64)
    if h5py.is_hdf5(session.path):
        with h5py.File(session.path) as file:
            name = "EEG/data" if "EEG" in file else "data"
        replace_in_hdf5(session.path, path, {name: samples})
    else:
        replace_in_mat(session.path, path, dict.fromkeys(("EEG.data", "data"), samples.T))
