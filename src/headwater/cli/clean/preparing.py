"""One recording, filtered and referenced as asked, and the copy that the fit learns from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headwater.cli.clean import bids
from headwater.cli.clean.options import FIT_HIGHPASS, CleanOptions
from headwater.cli.clean.subjects import Subject
from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.validation import Observed, as_observed
from headwater.eeg import bad_channels, bad_spans
from headwater.io.eeg import role_types
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.io.recording import Recording

_FEWEST_SECONDS, _FEWEST_CHANNELS = 10, 3
_BREAKS = ("edge", "bad_acq_skip", "boundary", "new segment")


@dataclass(frozen=True)
class Prepared:
    recording: Recording  # as it was read
    native: Any  # filtered and referenced as asked
    learnt: Observed  # the good channels, high-passed, with bad spans marked
    bad: dict[str, str]  # each bad channel, and why it is
    spans: list[list[float]]  # those found bad, in seconds of samples


def _native(subject: Subject, recording: Recording) -> Any:
    """A copy with the channels' true types."""
    native = recording.native.copy().load_data()
    native.info["projs"].clear()  # the fit and the output are of the samples as they are
    kinds = role_types(recording)
    if subject.bids_path:
        told = bids.described(subject.bids_path)
        if told.ch_names != native.ch_names:
            raise InputError("Its channels.tsv names other channels than the file. Correct that.")
        pairs = zip(told.ch_names, told.get_channel_types(), strict=True)
        kinds = {name: kinds.get(name, kind) if kind == "eeg" else kind for name, kind in pairs}
        native.info["bads"] = told.info["bads"]
    native.set_channel_types(kinds, on_unit_change="ignore")
    if subject.bids_path:
        native.set_montage(told.get_montage() or native.get_montage(), on_missing="ignore")
        for note in told.annotations if eeg.is_raw(native) else ():
            if note["description"].lower().startswith("bad"):
                onset = note["onset"] - told.first_time + native.first_time
                native.annotations.append(onset, note["duration"], note["description"])
    return native


def _mark_gaps(native: Any) -> dict[str, str]:
    """Mark as bad the channels that mostly lack values, and the spans in which others do."""
    names = eeg.brain_channels(native.info)
    missing = ~np.isfinite(eeg.rows_of(native, names))
    empty = missing.mean(axis=0) > 0.5
    native.info["bads"] += [name for name, own in zip(names, empty, strict=True) if own]
    gaps, usable = missing[:, ~empty].sum(axis=1) > 0, eeg.usable_rows(native)
    if eeg.is_raw(native) and (gaps if usable is None else gaps & usable).any():
        spans = _spans(gaps, native.info["sfreq"])
        for start, stop in spans:
            native.annotations.append(start + native.first_time, stop - start, "BAD_missing")
        warn(f"Values are missing in {counted(len(spans), 'span')}, which the fit left out.")
    return {name: "missing values" for name, own in zip(names, empty, strict=True) if own}


def _own_reference(native: Any, passed: Any) -> str | None:
    """The electrode recorded against: it is all zeros, and unlike a dead one has quiet neighbours.

    `passed` is a high-passed copy.
    """
    kinds = zip(native.ch_names, native.get_channel_types(), strict=True)
    names = [name for name, kind in kinds if kind == "eeg" and name not in native.info["bads"]]
    if not names or (info := eeg.placed(eeg.sub_info(native.info, names))) is None:
        return None
    sizes, places = np.nanstd(eeg.rows_of(passed, names), axis=0), eeg.flattened(info)
    if len(zero := np.flatnonzero(sizes == 0)) != 1:
        return None
    nearest = np.argsort(np.linalg.norm(places - places[zero], axis=1))[1:4]
    return names[zero[0]] if sizes[nearest].max() < np.median(sizes) else None


def _breaks(native: Any) -> tuple[str, ...]:
    """The annotations that no filter crosses. BAD spans are among them if they hold gaps."""
    return (*_BREAKS, *(() if np.isfinite(native.get_data()).all() else ("bad",)))


def _filtered(native: Any, names: list[str], low: float | None, high: float | None) -> Any:
    """In place. Epochs are too short for a finite filter."""
    if (top := max(low or 0, high or 0)) >= (limit := native.info["sfreq"] / 2):
        raise InputError(f"A filter at {top:g} Hz is past half the sampling rate, {limit:g} Hz.")
    if eeg.is_raw(native):
        return native.filter(low, high, names, skip_by_annotation=_breaks(native))
    return native.filter(low, high, names, method="iir")


def _notched(native: Any, names: list[str], hertz: float) -> None:
    import mne

    rate = native.info["sfreq"]
    if not len(lines := np.arange(hertz, rate / 2 - 1.5, hertz)):
        raise InputError(f"--notch is {hertz:g} Hz, and the limit here is {rate / 2 - 1.5:g} Hz.")
    if eeg.is_raw(native):
        native.notch_filter(lines, names, skip_by_annotation=_breaks(native))
        return
    for line in lines:
        native.apply_function(mne.filter.notch_filter, names, Fs=rate, freqs=line, method="iir")


def _referenced(native: Any, reference: str) -> None:
    names = [name.strip() for name in reference.split(",")]
    if reference != "average":
        for name in set(names) - set(native.ch_names):
            raise InputError(
                f"--reference names no channel {name!r}.{suggestion(name, native.ch_names)}"
            )
        if bad := set(names) & set(native.info["bads"]):
            raise InputError(f"The reference {listing(bad)} is a bad channel. Choose another.")
    native.set_eeg_reference(reference if reference == "average" else names, projection=False)


def _bad_channels(data: Observed, rate: float) -> dict[str, str]:
    values, bad = data.usable_values(), dict[str, str]()
    for kind in dict.fromkeys(data.kinds or ()):
        picks = np.flatnonzero(np.array(data.kinds) == kind)
        found = bad_channels(values[:, picks], rate)
        bad |= {(data.names or [])[picks[k]]: reason for k, reason in found.items()}
    return bad


def _spans(mask: Array, rate: float) -> list[list[float]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return (edges.reshape(-1, 2) / rate).tolist()


def prepare(subject: Subject, options: CleanOptions) -> Prepared:
    recording = read_recording([subject.source], ReadOptions())
    if recording.kind != "eeg":
        raise InputError(f"It holds {recording.kind} data, not EEG or MEG. Use headwater separate.")
    native, rate = _native(subject, recording), recording.native.info["sfreq"]
    missing = _mark_gaps(native)
    seconds = len(as_observed(native).usable_values()) / rate
    if seconds < _FEWEST_SECONDS:
        raise InputError(
            f"It has {seconds:.3g} s of usable data, and a fit needs {_FEWEST_SECONDS}. Clean a "
            "longer recording, and pass its model to headwater apply, with --remove and the "
            "numbers that its table marks as bad."
        )
    marked, native.info["bads"] = list(native.info["bads"]), []
    names = eeg.brain_channels(native.info)
    native.info["bads"] = marked
    if options.notch:
        _notched(native, names, options.notch)
    if options.highpass or options.lowpass:
        _filtered(native, names, options.highpass, options.lowpass)
    copy = native.copy()
    if (options.highpass or 0) < FIT_HIGHPASS:
        _filtered(copy, names, FIT_HIGHPASS, None)
    bad = dict.fromkeys(marked, "marked bad") | missing | _bad_channels(as_observed(copy), rate)
    if options.reference and (electrode := _own_reference(native, copy)):
        bad.pop(electrode, None)
        warn(f"{electrode} is all zeros, and was taken for the reference. If it is dead, mark it.")
    for own in (native, copy):
        own.info["bads"] = list(bad)
        if options.reference:
            _referenced(own, options.reference)
    if len(good := eeg.brain_channels(copy.info)) < _FEWEST_CHANNELS:
        raise InputError(f"It has {len(good)} good channels, and needs {_FEWEST_CHANNELS}.")
    learnt = as_observed(copy)
    usable = np.ones(len(learnt.values), bool) if learnt.usable is None else learnt.usable.copy()
    wild = np.zeros_like(usable)
    window = round(rate) if eeg.is_raw(copy) else len(copy.times)
    wild[usable] = bad_spans(learnt.values[usable], window, ringing=eeg.is_raw(copy))
    return Prepared(
        recording, native, replace(learnt, usable=usable & ~wild), bad, _spans(wild, rate)
    )
