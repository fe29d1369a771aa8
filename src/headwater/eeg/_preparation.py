"""A recording made ready for a fit: typed, filtered, screened for damage, and referenced.

Damage is found by the criteria of PREP (Bigdely-Shamlo et al., 2015). Blinks and other artefacts
that a component can take must not count.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.linalg import norm
from scipy import fft
from scipy.ndimage import binary_dilation

from headwater.core import eeg
from headwater.core.arrays import Array, cross_correlation
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.validation import Observed, as_observed
from headwater.eeg._evidence import HIGHPASS, Stretches

if TYPE_CHECKING:
    from headwater.eeg._cleaning import CleanOptions

_FEWEST_SECONDS = 10
_FEWEST_GOOD_CHANNELS = 3
_FEWEST_TO_COMPARE = 8  # channels; among fewer, only a flat one is known to be bad
_MOST_WINDOWS = 120  # of two seconds, in which channels are compared
_SCREENED_BELOW = 45.0  # Hz, which leaves out the mains
_NOTCH_REACH = 1.5  # Hz, to either side
_FLAT = 1e-3  # of the usual channel's size
_LOUD = 8.0  # times the usual channel's size
_UNRELATED = 0.4  # PREP's least correlation with some other channel
_MOST_UNRELATED = 0.25  # where more of the channels are, the electrodes are just far apart
_REMOTE = 2.0  # times the usual distance to the nearest sensor
_OFTEN = 0.1  # the share of the time for which a good channel may fail
_WILD = 4.0  # times the usual range
_MOST_STATUS_LEVELS = 32  # distinct values; even 8-bit EEG has more
_BREAK = (
    "EDGE of a stretch"  # marks, on our own copy, what no filter may cross; it counts as a join
)


class DamagedRecordingError(InputError):
    """Most of a recording's channels are bad."""


def _live(sizes: Array) -> Array:
    """From (windows, channels), the windows in which most channels are not flat."""
    typical = np.median(sizes, axis=1)
    return typical >= _FLAT * np.quantile(typical, 0.9)


def _often(failing: Array, reason: str) -> dict[int, str]:
    shares = enumerate(failing.mean(axis=0))
    return {k: f"{reason} for {share:.0%} of the time" for k, share in shares if share > _OFTEN}


def _unlike_the_rest(windows: Array, least_size: Array) -> dict[int, str]:
    """Channels that are loud, or unrelated to the others and `least_size` times the usual one."""
    levels = windows.std(axis=1)
    relative = levels / (np.median(levels, axis=1, keepdims=True) + 1e-300)
    apart = 1 - np.eye(windows.shape[2])
    related = np.array([(abs(cross_correlation(w, w)) * apart).max(axis=1) for w in windows])
    size = np.median(relative, axis=0)
    best = np.median(related, axis=0)
    bad = _often((relative > _LOUD) & (related < _UNRELATED), "loud and unrelated to the others")
    for k in np.flatnonzero(size > _LOUD).tolist():
        bad[k] = f"{size[k]:.0f} times as loud as the others"
    if (best < _UNRELATED).mean() <= _MOST_UNRELATED:
        for k in np.flatnonzero((best < _UNRELATED) & (size >= least_size)).tolist():
            bad[k] = f"unrelated to the others, at r = {best[k]:.2f}"
    return bad


def bad_channels(values: Array, rate: float, places: Array) -> dict[int, str]:
    """Of high-passed channels of one type, each bad one with the reason. Places may be NaN."""
    rows, count = values.shape
    length = min(max(round(2 * rate), 32), rows)
    windows = values[: rows // length * length].reshape(-1, length, count)
    windows = windows[:: -(-len(windows) // _MOST_WINDOWS)]
    levels = windows.std(axis=1)
    usual = np.quantile(levels, 0.75, axis=1, keepdims=True)
    live = _live(usual)
    flat = (levels <= _FLAT * usual)[live]
    bad = _often(flat, "flat")
    bad |= dict.fromkeys(np.flatnonzero(flat.mean(axis=0) > 0.5).tolist(), "flat")
    others = [k for k in range(count) if k not in bad]
    if count < _FEWEST_TO_COMPARE or len(others) < _FEWEST_GOOD_CHANNELS:
        return bad
    band = round(2 * length * _SCREENED_BELOW / rate)
    windows = fft.idct(fft.dct(windows[live][:, :, others], axis=1)[:, :band], axis=1)
    # What all the channels share, as without a reference, makes even a broken one look related.
    # Without that, a quiet channel near the middle can look unrelated, so it must be large too.
    distinct = windows - np.median(windows, axis=2, keepdims=True)
    # A sensor that is far from all the others is unrelated to them by nature.
    nearest = np.sort(norm(places[others, None] - places[others], axis=2))[:, 1]
    exempt = np.where(nearest > _REMOTE * np.median(nearest), np.inf, 0)
    unlike = _unlike_the_rest(windows, exempt)
    if windows.std() > 2 * distinct.std():
        unlike = _unlike_the_rest(distinct, exempt + 1.5) | unlike
    return bad | {others[k]: reason for k, reason in unlike.items()}


def bad_spans(values: Array, length: int, ringing: bool = True) -> Array:
    """A mask of the rows in windows of that length in which most channels are wild or flat.

    With `ringing`, as from a filter, the windows to either side of a wild one count too.
    """
    starts = np.arange(0, max(len(values) - length // 2, 1), length)
    ranges = np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)
    usual = np.median(ranges[_live(ranges)], axis=0)
    typical = np.median(ranges / np.where(usual > 0, usual, 1), axis=1)
    wild = typical > _WILD
    if ringing and wild.mean() < 0.25:  # or too little would be left
        wild = binary_dilation(wild)
    return (wild | (typical < 0.05)).repeat(np.diff(starts, append=len(values)))


def spans(mask: Array, rate: float) -> list[list[float]]:
    """The start and stop of each run of marked rows, in seconds."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return (edges.reshape(-1, 2) / rate).tolist()


def highpassed(data: Observed, rate: float, epoch: int = 0) -> tuple[Observed, Array]:
    """The channels without their drift, and with wild rows not usable; and a mask of those.

    Epochs of so many rows are judged whole, and a continuous recording by the second.
    """
    usable = np.ones(len(data.values), bool) if data.usable is None else data.usable
    values = Stretches(rate, data.starts, usable).band(np.nan_to_num(data.values), HIGHPASS)
    wild = np.zeros_like(usable)
    wild[usable] = bad_spans(values[usable], epoch or round(rate), ringing=not epoch)
    return replace(data, values=values, usable=usable & ~wild), wild


def check_among(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            hint = suggestion(str(name), known)
            raise InputError(f"{what} {name!r} is none of {listing(known, 16)}.{hint}")


def set_montage(recording: "eeg.Recorded", montage: str) -> None:
    """In place, from a file or one of MNE's. Names match as in `EEG Fp1-Pz` and `Fp1.`."""
    import mne

    known = mne.channels.get_builtin_montages()
    try:
        is_file = Path(montage).is_file()
        read = mne.channels.read_custom_montage if is_file else mne.channels.make_standard_montage
        places = eeg.montage_positions(read(montage))
    except ValueError as error:
        raise InputError(
            f"The montage {montage!r} cannot be used.{suggestion(montage, known)} {error}"
        ) from None
    names = eeg.scalp_channels(recording.info)
    pairs = zip(names, eeg.electrodes_of(names), strict=True)
    matched = {
        name: places[key]
        for name, bare in pairs
        for key in (bare, name.casefold())
        if key in places
    }
    if not matched:
        raise InputError(f"The montage {montage!r} has none of these electrodes' names.")
    placed = mne.channels.make_dig_montage(matched, coord_frame="head")
    recording.set_montage(placed, on_missing="ignore")


def _status_channels(recording: "eeg.Recorded", names: list[str]) -> list[str]:
    """Those without a position that step among a few levels, as no electrode does."""
    placed = eeg.placed_channels(eeg.sub_info(recording.info, names))
    status = []
    for name in np.delete(names, placed).tolist():
        values = eeg.rows_of(recording, [name])[:, 0]
        # A constant channel may be a dead electrode, unless the electrodes have positions.
        if (len(placed) or np.ptp(values) > 0) and len(np.unique(values)) <= _MOST_STATUS_LEVELS:
            status.append(name)
    return status


def _set_types(native: "eeg.Recorded", options: "CleanOptions") -> dict[str, str]:
    """Give the channels their true types, in place. Returns the type of each EOG and ECG lead."""
    given = dict.fromkeys(options.eog, "eog") | dict.fromkeys(options.ecg, "ecg")
    # An electrode of the scalp that stands in for a lead is cleaned like the rest.
    scalp = {native.ch_names[k] for k in eeg.placed_channels(native.info)}
    types = {name: kind for name, kind in given.items() if name not in scalp}
    types = eeg.types_by_name(native.info) | types | dict.fromkeys(options.exclude, "misc")
    native.set_channel_types(types, on_unit_change="ignore")
    names = eeg.all_brain_channels(native.info)
    if not names:
        raise InputError("It has no EEG or MEG channels. Check the channels' types and names.")
    status = _status_channels(native, names)
    if status:
        warn(f"{listing(status)} held only a few states, not EEG, and stayed untouched.")
        native.set_channel_types(dict.fromkeys(status, "misc"), on_unit_change="ignore")
    kinds = eeg.channel_types(native.info) | given
    good = (name for name in kinds if name not in (*native.info["bads"], *options.exclude))
    return {name: kinds[name] for name in good if kinds[name] in ("eog", "ecg")}


def _mark_breaks(native: "eeg.Recorded", names: list[str]) -> list[str]:
    """Mark the joins and gaps, in place. Returns the channels that mostly lack values.

    A join is an instant. The duration of EEGLAB's counts samples that were cut out.
    """
    missing = ~np.isfinite(eeg.rows_of(native, names))
    empty = missing.mean(axis=0) > 0.5
    if eeg.is_raw(native):
        rate = native.info["sfreq"]
        notes = native.annotations
        gaps = missing[:, ~empty & ~np.isin(names, native.info["bads"])].sum(axis=1) > 0
        edges = spans(gaps, rate)
        if edges:
            warn(f"Values are missing in {counted(len(edges), 'span')}, which the fit left out.")
        for start, stop in np.add(edges, native.first_time):
            notes.append([start, start], stop - start, ["BAD_missing", _BREAK])
            notes.append(stop, 0, _BREAK)
        for row in eeg.run_starts(native)[1:]:
            notes.append(row / rate + native.first_time, 0, _BREAK)
    return list(compress(names, empty))


def _filter(native: "eeg.Recorded", names: list[str], options: "CleanOptions") -> None:
    """As asked, in place. Epochs are too short for a finite filter."""
    import mne

    rate = native.info["sfreq"]
    notch = options.notch or 0
    top = max(*options.filters().values(), notch + _NOTCH_REACH)
    if top >= rate / 2:
        raise InputError(f"A filter reaches {top:g} Hz, past half the sampling rate of {rate:g}.")
    lines = np.arange(notch, rate / 2 - _NOTCH_REACH, notch) if notch else ()
    if eeg.is_raw(native):
        skipped = _BREAK, "bad_acq_skip"
        if notch:
            native.notch_filter(lines, names, skip_by_annotation=skipped)
        native.filter(options.highpass, options.lowpass, names, skip_by_annotation=skipped)
        return
    for line in lines:
        native.apply_function(mne.filter.notch_filter, names, Fs=rate, freqs=line, method="iir")
    if options.highpass or options.lowpass:
        native.filter(options.highpass, options.lowpass, names, method="iir")


def recorded_reference(names: list[str], places: Array, sizes: Array) -> str:
    """The electrode recorded against: all zeros, and unlike a dead one with quiet neighbours."""
    zero = np.flatnonzero(sizes == 0)
    if len(zero) != 1 or np.isnan(places[zero]).any():
        return ""
    nearest = np.argsort(norm(places - places[zero], axis=1))[1:4]
    return names[zero[0]] if sizes[nearest].max() < np.median(sizes) else ""


def check_enough_good(bad: Mapping[str, str], names: list[str]) -> None:
    good = len(set(names) - set(bad))
    if good < len(names) / 2:
        which = listing((f"{name} ({reason})" for name, reason in bad.items()), 4)
        raise DamagedRecordingError(
            f"{len(names) - good} of its {len(names)} channels are bad: {which}. If some were "
            "never connected, leave them out with --exclude."
        )
    if good < _FEWEST_GOOD_CHANNELS:
        raise InputError(f"It has {good} good channels, and needs {_FEWEST_GOOD_CHANNELS}.")


@dataclass(frozen=True)
class Run:
    """One recording on its way through cleaning."""

    given: "eeg.Recorded"  # as it came, but for a new rate or montage
    native: "eeg.Recorded"  # with true types, and filtered as asked
    names: list[str]  # of the brain channels, with the bad ones
    leads: dict[str, str]  # the type of each EOG and ECG lead
    bad: dict[str, str]  # each bad channel, and why it is

    def rereference(self, bad: Mapping[str, str], reference: str | None) -> None:
        """In place, with these bad channels, which keep their old reference."""
        electrodes = [name.strip() for name in (reference or "").split(",")]
        if reference not in (None, "average"):
            check_among("The reference", electrodes, self.native.ch_names)
            which = listing(bad.keys() & electrodes)
            if which:
                raise InputError(f"The reference {which} is a bad channel. Choose another.")
        self.native.info["bads"] = [name for name in bad if name in self.native.ch_names]
        if reference:
            self.native.set_eeg_reference(reference if reference == "average" else electrodes)


def prepare(recording: "eeg.Recorded", options: "CleanOptions") -> Run:
    """Everything that is done to a recording before it joins the others of its session."""
    if not eeg.is_mne(recording):
        raise InputError(f"Cleaning needs an MNE Raw or Epochs, not a {type(recording).__name__}.")
    check_among("The channel", [*options.exclude, *options.eog, *options.ecg], recording.ch_names)
    if options.montage or options.resample or not recording.preload:
        recording = recording.copy().load_data()
    if options.montage:
        set_montage(recording, options.montage)
    if options.resample:
        recording.resample(options.resample, method="polyphase")
    native = recording.copy()
    info = native.info
    # The fit and the output are of the samples as they are, without the projectors that wait.
    info["projs"][:] = [each for each in info["projs"] if each["active"]]
    leads = _set_types(native, options)
    names = eeg.all_brain_channels(info)
    bad = dict.fromkeys(info["bads"], "marked bad")
    bad |= dict.fromkeys(_mark_breaks(native, names), "missing values")
    check_enough_good(bad, names)
    info["bads"] = list(bad)
    if options.filters():
        _filter(native, names, options)
    data = as_observed(native)
    seconds = len(data.usable_values()) / info["sfreq"]
    if seconds < _FEWEST_SECONDS:
        raise InputError(
            f"It has {seconds:.3g} s of usable data, and a fit needs {_FEWEST_SECONDS}. Join it "
            "to other recordings of its session, as mne.concatenate_raws does."
        )
    kept, wild = highpassed(data, info["sfreq"])
    for kind in dict.fromkeys(data.kinds or ()):
        of_kind = np.array(data.kinds) == kind
        good = np.array(data.names)[of_kind].tolist()
        values = kept.values[kept.usable | wild][:, of_kind]
        places = eeg.positions(eeg.sub_info(info, good))
        bad |= {good[k]: why for k, why in bad_channels(values, info["sfreq"], places).items()}
        if options.reference and kind == "eeg":
            name = recorded_reference(good, places, values.std(axis=0))
            if bad.pop(name, None):
                warn(f"{name} is all zeros, and was taken for the reference. If dead, mark it bad.")
    check_enough_good(bad, names)
    return Run(recording, native, names, leads, bad)
