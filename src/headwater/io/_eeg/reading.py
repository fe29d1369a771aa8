"""EEG and MEG files, through MNE."""

import gzip
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array, row_blocks
from headwater.core.errors import InputError, counted, listing, silenced, warn
from headwater.core.storage.limits import check_unpacked, memory
from headwater.core.storage.scratch import Spool, goes_to_disk
from headwater.io._eeg.edf import EdfFile, read_header, volts_in
from headwater.io._matlab import check_mat
from headwater.io.eeg import optional
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording, Role

if TYPE_CHECKING:
    from mne import Evoked
    from mne.io import BaseRaw


_ROLE_TYPES: dict[str, Role] = {"eog": "EOG", "ecg": "ECG", "stim": "trigger"}
_KNOWN_TO_MNE = {"uV": 1e-6, "\xb5V": 1e-6, "\x83\xcaV": 1e-6, "mV": 1e-3}
_MOST_GZIP_RATIO = 1032  # the most that DEFLATE can compress


@dataclass(frozen=True)
class EegFile:
    """One file of a recording."""

    path: Path
    data: Array  # as it was read
    precision: str  # "single" if float32 holds its samples
    edf: EdfFile | None
    evokeds: "tuple[Evoked, ...]" = ()  # a file of averages, which are read as epochs


def _roles(info: "eeg.Info") -> tuple[Role, ...]:
    brain = set(eeg.brain_channels(info))
    true_types = eeg.types_by_name(info)
    roles: list[Role] = []
    for name, kind in eeg.channel_types(info).items():
        if name in info["bads"]:
            roles.append("bad")
        elif name in brain and name not in true_types:
            roles.append("signal")
        else:
            roles.append(_ROLE_TYPES.get(true_types.get(name, kind), "other"))
    if "signal" not in roles:  # in a recording of no voltages, the other channels are the signals
        return tuple("signal" if role == "other" else role for role in roles)
    return tuple(roles)


def _samples(native: "eeg.Recorded", factors: Array | float) -> "tuple[eeg.Recorded, Array]":
    """The recording times these factors, and its rows. Those of a long one are kept on disk."""
    if not (eeg.is_raw(native) and goes_to_disk((native.n_times, len(native.ch_names)))):
        native = native.load_data(verbose="error") if eeg.is_raw(native) else native
        rows = eeg.rows_of(native, native.ch_names)
        if np.any(factors != 1):
            rows = rows * factors
            native = eeg.with_rows(native, native.ch_names, rows)
        return native, rows
    from headwater.io._eeg.writing import holding

    shape = int(native.n_times), len(native.ch_names)
    blocks = (native.get_data(None, part.start, part.stop).T for part in row_blocks(*shape))
    rows = Spool(shape, float).fill(block * factors for block in blocks)
    return holding(native, rows), rows


def _from_mne(
    native: "eeg.Recorded", paths: Sequence[Path], factors: Array | float = 1.0
) -> Recording:
    native, rows = _samples(native, factors)
    return Recording(
        "eeg",
        tuple(paths),
        rows,
        tuple(native.ch_names),
        _roles(native.info),
        named=True,
        rate=float(native.info["sfreq"]),
        rate_source="the file's header",
        starts=tuple(eeg.run_starts(native).tolist()),
        usable=eeg.usable_rows(native),
        native=native,
    )


def _unit_factors(raw: "BaseRaw", file: EdfFile) -> Array:
    """MNE takes every channel for EEG, and knows only some spellings of micro and millivolts."""
    others = {}
    factors = np.ones(len(raw.ch_names))
    for k, (name, kind) in enumerate(eeg.channel_types(raw.info).items()):
        unit = file.signals[k].physical_dimension.strip()
        if kind == "stim" or not unit:
            continue
        volts = volts_in(unit)
        if volts is None:
            others[name] = "misc"
        else:
            factors[k] = volts / _KNOWN_TO_MNE.get(unit, 1.0)
    raw.set_channel_types(others, on_unit_change="ignore")
    return factors


def _join_stretches(raw: "BaseRaw", file: EdfFile) -> None:
    """Mark the pauses of EDF+D, and put each event on its own sample, which MNE does not."""
    import mne

    begins = file.onsets()
    duration = float(file.duration)
    begins -= begins[0]
    # A record that begins within half a sample of the last one's end follows it unbroken.
    pauses = np.flatnonzero(abs(np.diff(begins) - duration) > 0.5 / raw.info["sfreq"]) + 1
    if not len(pauses):
        return
    if not (np.diff(begins) >= 0).all():
        raise InputError(
            f"The records of {file.path} are not in order of time, so its events cannot be placed. "
            "Export it again from the program that recorded it."
        )
    warn(
        f"{file.path.name} is discontinuous (EDF+D), with {counted(len(pauses), 'pause')} of "
        f"{begins[-1] - (len(begins) - 1) * duration:g} s in all. Its stretches were joined end to "
        "end with a boundary marked, and each event stays with its samples."
    )
    # The seconds of samples before each record's start and end, between which events are placed.
    clock = (begins[:, None] + [0, duration]).ravel()
    recorded = (duration * (np.arange(len(begins))[:, None] + [0, 1])).ravel()
    notes = mne.Annotations([], [], [])
    for onset, length, text in file.load().annotations:
        start, stop = np.interp([onset, onset + (length or 0)], clock, recorded)
        notes.append(start, stop - start, text)
    for text in ("BAD boundary", "EDGE boundary"):
        notes.append(pauses * duration, 0, text)
    raw.set_annotations(notes)


def _read_edf(path: Path, encoding: str | None) -> "tuple[BaseRaw, EdfFile]":
    import mne

    file = read_header(path)
    ending = ".bdf" if file.width == 3 else ".edf"
    if path.suffix.lower() != ending:
        raise InputError(f"{path} holds {8 * file.width}-bit samples, so end its name in {ending}.")
    rates = sorted({float(each.samples_per_data_record / file.duration) for each in file.signals})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(Omitted|Limited) \d+ annotation")  # placed below
        warnings.filterwarnings("ignore", "Number of records")  # which `read_header` has checked
        try:  # MNE resamples well only what it has loaded whole
            raw = mne.io.read_raw(path, preload=len(rates) > 1, encoding=encoding or "utf-8")
        except Exception as error:
            if not isinstance(error.__cause__, UnicodeDecodeError):
                raise
            raise InputError(
                f"The annotations of {path} are not in {encoding or 'UTF-8'}. Give its "
                "--encoding, such as cp1252."
            ) from None
    with raw.info._unlock():  # MNE divides in floating point, and gets 500.00000000000006
        raw.info["sfreq"] = min(rates, key=lambda rate: abs(rate - raw.info["sfreq"]))
    if len(rates) > 1:
        warn(
            f"The channels of {path.name} have different sampling rates "
            f"({listing(f'{rate:g}' for rate in rates)} Hz), and all were resampled to "
            f"{raw.info['sfreq']:g} Hz. Cleaned in this format, each keeps its own."
        )
    _join_stretches(raw, file)
    return raw, file


def _check_gzip(path: Path) -> None:
    """Its stated size wraps round at 4 GiB, so one that could be too large is counted."""
    if path.stat().st_size * _MOST_GZIP_RATIO > memory():
        with gzip.open(path) as stream:
            while stream.read(2**20):
                check_unpacked(path, stream.tell(), "Crop it in MNE, and save the parts.")


def _as_epochs(evokeds: "list[Evoked]") -> "eeg.Recorded":
    """One epoch for each of a file's responses."""
    import mne

    first = evokeds[0]
    if any(not np.array_equal(other.times, first.times) for other in evokeds):
        raise InputError("The file's responses differ in their times. Save each in its own file.")
    samples = np.array([evoked.data for evoked in evokeds])
    epochs = mne.EpochsArray(samples, first.info, tmin=first.tmin, proj=False)
    epochs.baseline = first.baseline
    return epochs


def _read_native(path: Path) -> "tuple[eeg.Recorded, tuple[Evoked, ...]]":
    """The recording, and the responses that it was made of if the file holds averages."""
    import mne

    try:
        return mne.io.read_raw(path, preload=path.suffix.lower() in (".gz", ".set")), ()
    except (ValueError, TypeError) as not_raw:
        is_fif = path.name.lower().endswith((".fif", ".fif.gz"))
        if is_fif and mne.what(path) == "evoked":
            evokeds = mne.read_evokeds(path, proj=False)
            return _as_epochs(evokeds), tuple(evokeds)
        with suppress(ValueError, TypeError):
            if path.suffix.lower() == ".set":
                return mne.read_epochs_eeglab(path), ()
            if is_fif:
                return mne.read_epochs(path, proj=False), ()
        raise not_raw from None


def _precision(native: "eeg.Recorded", path: Path, data: Array) -> str:
    if path.suffix.lower() == ".set":
        head = 1e6 * data[:1000]
        return "single" if np.allclose(head.astype(np.float32), head, 1e-13, 0, True) else "double"
    return "single" if getattr(native, "orig_format", "") in ("single", "short") else "double"


def read_eeg(path: Path, options: ReadOptions) -> Recording:
    import h5py

    mne = optional("mne", f"Reading {path}")
    suffix = path.suffix.lower()
    if suffix == ".set" and h5py.is_hdf5(path):
        optional("pymatreader", f"Reading {path}, which is in MATLAB's v7.3 format,")
    if suffix in (".gz", ".set"):
        (_check_gzip if suffix == ".gz" else check_mat)(path)
    evokeds: tuple[Evoked, ...] = ()
    with warnings.catch_warnings(record=True) as caught, mne.use_log_level("warning"):
        warnings.simplefilter("always", RuntimeWarning)
        with silenced() as ours:
            edf = None
            if suffix in (".edf", ".bdf"):
                native, edf = _read_edf(path, options.encoding)
            else:
                native, evokeds = _read_native(path)
            recording = _from_mne(native, [path], _unit_factors(native, edf) if edf else 1.0)
    for message in dict.fromkeys(str(w.message) for w in caught if w.category is RuntimeWarning):
        if "naming conventions" not in message:
            warn(f"{path.name}: {message}")
    for message in ours:
        warn(message)
    origin = EegFile(path, recording.data, _precision(native, path, recording.data), edf, evokeds)
    return replace(recording, origins=(origin,))


def join_eeg(runs: Sequence[Recording]) -> Recording:
    """Runs with the same channels, end to end; a channel that is bad in one is bad in all."""
    import mne

    bads = sorted({name for run in runs for name in run.native.info["bads"]})
    parts = [run.native.copy().reorder_channels(list(runs[0].names)) for run in runs]
    for part in parts:
        part.info["bads"] = bads
    join = mne.concatenate_epochs if eeg.is_epochs(parts[0]) else mne.concatenate_raws
    try:
        joined = join(parts, verbose="error")
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The recordings cannot be joined as runs: {error}") from None
    offsets = accumulate((len(run.data) for run in runs), initial=0)
    return replace(
        _from_mne(joined, [run.paths[0] for run in runs]),
        starts=tuple(at + k for run, at in zip(runs, offsets, strict=False) for k in run.starts),
        origins=tuple(origin for run in runs for origin in run.origins),
    )
