"""EDF and BDF files. MNE reads their samples, and edfio reads their fields and writes them.

Three things are done here, since neither library does them: a file is checked against its header;
the time at which each record begins is read, which places events after a pause; and those times
are written in decimal, since EDFlib refuses the floating-point sums that edfio would write.
"""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import edfio
import numpy as np
import scipy.signal

from headwater.core.arrays import Array, column
from headwater.core.errors import InputError, counted, listing, warn
from headwater.io.recording import Recording

if TYPE_CHECKING:
    from mne.io import BaseRaw

Signal = edfio.EdfSignal | edfio.BdfSignal

# The bytes of the header's fixed part that hold these fields, by the EDF specification.
_HEADER_SIZE = slice(184, 192)
_VARIANT = 192
_RECORD_COUNT = slice(236, 244)
_RECORD_DURATION = slice(244, 252)
_SIGNAL_COUNT = slice(252, 256)

# edfio hides a signal that is labelled as annotations, so to edfio it goes by this label.
_ANNOTATIONS = "Timed annotation"
_ANNOTATIONS_LABEL = re.compile(rb"[EB]DF Annotations ")
_TIME_STAMP = re.compile(rb"[+-]\d+\.?\d*(?=\x14)")  # with which a record's annotations open
# Greek mu in Latin-1, UTF-8 (two ways) and Shift JIS, as Latin-1 shows them.
_MICRO = re.compile("\xc2\xb5|\xce\xbc|\xb5|\x83\xca")
_VOLTS = {"v": 1.0, "mv": 1e-3, "uv": 1e-6, "nv": 1e-9, "microv": 1e-6, "milliv": 1e-3}
_UNITS = {107: "uV", 3: "s", 6: "mol", 110: "S", 114: "degC"}  # by FIFF's code
_MOST_IN_A_RECORD = 2**21  # samples of all channels; EDFlib refuses records past 10 MB
_NO_START = datetime(1985, 1, 1)  # as EDF+ writes an unknown one
_COARSE = 0.003  # a step of more than this share of a channel's usual variation is announced
_RECORDS_INSPECTED = 500  # of a file whose size is not what its header says


def volts_in(unit: str) -> float | None:
    """None for a unit that is not a voltage."""
    return _VOLTS.get(re.sub(r"(?<=v)olts?$|(?<=v)o$", "", _MICRO.sub("u", unit).lower()))


def _parsed(content: bytes) -> edfio.Edf:
    """Or a `Bdf`, which has the same methods."""
    read = edfio.read_bdf if content.startswith(b"\xff") else edfio.read_edf
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the number of records, which `read_header` checks
        return read(content, header_encoding="latin-1")  # type: ignore[return-value]


@dataclass(frozen=True)
class EdfFile:
    """What a file's header says. Its samples stay on disk."""

    path: Path
    header: bytes
    width: int  # of a sample, in bytes
    duration: Decimal  # of a record, in seconds
    signals: list[Signal]  # without samples, and without the annotations
    stamp_place: slice | None  # the bytes of a record that open with its time, in EDF+ and BDF+
    record_size: int

    def records(self) -> Array:
        """A row of bytes for each whole record."""
        count = (self.path.stat().st_size - len(self.header)) // self.record_size
        return np.memmap(self.path, np.uint8, "r", len(self.header), (count, self.record_size))

    def load(self) -> edfio.Edf:
        with self.path.open("rb") as file:
            file.seek(len(self.header))
            return _parsed(self.header + file.read())

    def onsets(self) -> Array:
        """When each record says that it begins, in seconds; NaN where it does not say."""
        rows = self.records()[:, self.stamp_place or slice(0)]
        stamps = (_TIME_STAMP.match(row.tobytes()) for row in rows)
        return np.array([float(stamp[0]) if stamp else np.nan for stamp in stamps])


def _is_shifted(file: EdfFile) -> bool:
    """Whether bytes were added or lost among the records, rather than at the file's end."""
    stamped = np.isfinite(file.onsets())
    if stamped.any():
        return not stamped.all()
    # In place, a sample's highest byte changes far less than its lowest.
    records = file.records()[:: -(-len(stamped) // _RECORDS_INSPECTED)]
    samples = records.view(np.int8).reshape(len(records), -1, file.width).astype(np.int16)
    roughness = abs(np.diff(samples, axis=1)).mean(axis=1)
    return bool((roughness[:, -1] > 0.9 * roughness[:, 0] + 1).any())


def _check_size(file: EdfFile) -> None:
    """Refuse a file that disagrees with its header, unless its whole records are sound."""
    stated = int(file.header[_RECORD_COUNT])
    size = file.path.stat().st_size - len(file.header)
    whole, spare = divmod(size, file.record_size)
    if whole < 1:
        raise InputError(f"{file.path} holds no samples after its header. Copy it again.")
    if whole == stated and not spare:
        return
    counts = f"{counted(whole, 'record')} and {counted(spare, 'spare byte')}"
    disagreement = f"{file.path} holds {counts}, where its header says {stated:,} records"
    if _is_shifted(file):
        raise InputError(
            f"{disagreement}, and its samples are out of place. A transfer in text mode does "
            "that. Copy it again as a binary file, or export it again."
        )
    if stated != -1 or spare:  # a recorder writes -1 until it has finished
        warn(f"{disagreement}. The whole records were read.")


def read_header(path: Path) -> EdfFile:
    with path.open("rb") as handle:
        header = bytearray(handle.read(256).replace(b"\0", b" "))
        count = int(header[_SIGNAL_COUNT])
        header += handle.read(256 * max(count, 0)).replace(b"\0", b" ")
    if int(header[_HEADER_SIZE]) != len(header):
        raise InputError(
            f"The header of {path} is {len(header):,} bytes long, and says that it is "
            f"{int(header[_HEADER_SIZE]):,}. Copy or export the file again."
        )
    # Mend what some programs write and edfio does not read: decimal commas, and a duration of 0.
    ranges = slice(256 + 104 * count, 256 + 120 * count)
    header[ranges] = header[ranges].replace(b",", b".")
    if not float(header[_RECORD_DURATION]):
        header[_RECORD_DURATION] = b"1".ljust(8)
    width = 3 if header.startswith(b"\xff") else 2
    every = _parsed(_ANNOTATIONS_LABEL.sub(_ANNOTATIONS.encode(), header)).signals
    ends = list(accumulate((width * signal.samples_per_data_record for signal in every), initial=0))
    places = zip(every, pairwise(ends), strict=True)
    file = EdfFile(
        path,
        bytes(header),
        width,
        Decimal(header[_RECORD_DURATION].decode()),
        [signal for signal in every if signal.label != _ANNOTATIONS],
        next((slice(*place) for signal, place in places if signal.label == _ANNOTATIONS), None),
        ends[-1],
    )
    _check_size(file)
    return file


def _step(signal: Signal) -> float:
    return float(np.ptp(signal.physical_range) / (np.ptp(signal.digital_range) or 1))


def _ascii(text: object) -> str:
    spelt = unicodedata.normalize("NFKD", _MICRO.sub("u", str(text or "")))
    return re.sub("[^ -~]", "", spelt)


def _usual_variation(values: Array) -> float:
    """Over short stretches, so that neither drift nor artefacts count."""
    length = min(len(values), 200)
    spreads = values[: len(values) // length * length].reshape(-1, length).std(axis=1)
    return float(np.median(spreads[spreads > 0])) if spreads.any() else np.inf


def _warn_if_coarse(path: Path, written: Sequence[tuple[Signal, float]]) -> None:
    """Each signal comes with the largest step that loses nothing of note."""
    coarse = [
        f"{signal.label} ({_step(signal):.2g} {signal.physical_dimension}".strip() + ")"
        for signal, enough in written
        if _step(signal) > 1.01 * enough
    ]
    if coarse:
        finer = ".bdf or .fif" if path.suffix.lower() == ".edf" else ".fif"
        warn(
            f"{path.name} spreads its bits over each channel's whole range, artefacts and drift "
            f"included, so resolution was lost. The step is coarse in {listing(coarse, 5)}. "
            f"Write {finer} to keep it."
        )


def _rewrite(path: Path, recording: Recording, source: EdfFile) -> None:
    """A copy of the source in which only the cleaned channels differ, each at its own rate."""
    file = source.load()
    written = []
    for k, signal in enumerate(file.signals):
        change = column(recording.data, k) - column(recording.origins[0].data, k)
        if change.any():
            values = signal.data
            written.append((signal, max(_step(signal), _COARSE * _usual_variation(values))))
            volts = volts_in(signal.physical_dimension) or 1.0
            if len(change) != len(values):
                change = scipy.signal.resample(change, len(values))
            signal.update_data(values + change / volts)
    _warn_if_coarse(path, written)
    file.write(path)


def _fields(recording: Recording, k: int, source: EdfFile | None) -> dict[str, str]:
    """A channel's text fields, by edfio's names."""
    name = recording.names[k]
    info = recording.native.info
    if len(name) > 16 or name != _ascii(name):
        raise InputError(
            f"EDF cannot hold the channel name {name!r}: the limit is 16 ASCII characters. "
            "Write .fif instead."
        )
    if source:
        texts = ("transducer_type", "physical_dimension", "prefiltering")
        return {"label": name} | {text: _ascii(getattr(source.signals[k], text)) for text in texts}
    band = f"HP:{info['highpass']:g}Hz LP:{info['lowpass']:g}Hz"
    unit = _UNITS.get(info["chs"][k]["unit"], "")
    return {"label": name, "physical_dimension": unit, "prefiltering": band}


def _signals(
    path: Path, recording: Recording, source: EdfFile | None, length: int, width: int
) -> list[Signal]:
    """The channels in whole records of that length, which edfio is given as their rate."""
    signal_type = edfio.BdfSignal if width == 3 else edfio.EdfSignal
    levels = 2 ** (8 * width)
    written = []
    for k, kind in enumerate(recording.native.get_channel_types()):
        fields = _fields(recording, k, source)
        values = column(recording.data, k)
        if kind == "stim":
            fields["physical_dimension"] = ""
        values = values / (volts_in(fields["physical_dimension"]) or 1.0)
        values = np.pad(
            values, (0, -len(values) % length), "constant" if kind == "stim" else "edge"
        )
        gaps = ~np.isfinite(values)
        if gaps.any():
            warn(f"{path.name} cannot hold NaN, so gaps in {fields['label']} hold its median.")
            values[gaps] = 0 if gaps.all() else np.median(values[~gaps])
        limits = None
        enough = _COARSE * _usual_variation(values)
        if source:
            enough = max(enough, _step(source.signals[k]))
        if kind == "stim" and np.array_equal(values, values.round()):  # codes stay exact
            if not 0 <= values.min() <= values.max() < levels:
                warn(f"{path.name} holds only the lowest {8 * width} bits of {fields['label']}.")
            values %= levels
            low = 0 if values.max() >= levels // 2 else -levels // 2
            limits = (low, low + levels - 1)
            enough = 1
        signal = signal_type(values, length, physical_range=limits, **fields)  # type: ignore[arg-type]
        written.append((signal, enough))
    _warn_if_coarse(path, written)
    return [signal for signal, _ in written]


def _record_length(samples: int, rate: float, channels: int) -> tuple[int, Decimal]:
    """In samples and in seconds: true to the rate, and then dividing `samples` if it can."""
    lengths = np.arange(1, max(min(round(60 * rate), _MOST_IN_A_RECORD // channels), 1) + 1)
    scale = 10.0 ** (6 - np.floor(np.log10(np.maximum(lengths / rate, 1))))  # to 8 characters
    durations = np.maximum(np.round(lengths / rate * scale), 1) / scale
    error = abs(lengths / durations / rate - 1)
    # FIF stores the rate as float32, so within that there is nothing to be true to.
    costs = abs(lengths - rate), -samples % lengths, error > 0, np.maximum(error, 6e-8)
    best = np.lexsort(costs)[0]
    if error[best] * samples > 0.5:
        warn(
            f"EDF cannot state a rate of {rate!r} Hz, so it became "
            f"{lengths[best] / durations[best]:.9g} Hz. Write .fif to keep it."
        )
    return int(lengths[best]), Decimal(np.format_float_positional(durations[best], trim="-"))


def _word(text: object) -> str:
    return "_".join(_ascii(text).split())[:30] or "X"


def _annotation_signal(
    events: Sequence[tuple[float, float, str]], onsets: Sequence[Decimal], width: int
) -> Signal:
    """Each record's onset, and the events spread evenly, since all records get one length."""
    rows = [f"{onset:+f}\x14\x14\0" for onset in onsets]
    each = -(-len(events) // len(rows))
    for k, (onset, duration, text) in enumerate(events):
        text = re.sub("[\0\x14\x15]", " ", text)
        rows[k // each] += f"{onset + float(onsets[0]):+.7f}\x15{duration:.7f}\x14{text}\x14\0"
    encoded = [row.encode() for row in rows]
    samples = -(-max(map(len, encoded)) // width)
    content = np.array(encoded, f"S{samples * width}").view(np.uint8).reshape(-1, width)
    digital = np.pad(content, [(0, 0), (4 - width, 0)]).view("<i4")[:, 0] >> 8 * (4 - width)
    if width == 3:
        return edfio.BdfSignal.from_digital(digital, samples, label=_ANNOTATIONS)
    return edfio.EdfSignal.from_digital(digital.astype(np.int16), samples, label=_ANNOTATIONS)


def _patient(raw: "BaseRaw") -> edfio.Patient:
    subject = raw.info["subject_info"] or {}
    name = " ".join(subject.get(f"{part}_name") or "" for part in ("first", "middle", "last"))
    return edfio.Patient(
        code=_word(subject.get("his_id")),
        sex={1: "M", 2: "F"}.get(subject.get("sex") or 0, "X"),  # type: ignore[arg-type]
        birthdate=subject.get("birthday"),
        name=_word(name),
    )


def _convert(path: Path, recording: Recording, source: EdfFile | None, width: int) -> None:
    """Write EDF+ or BDF+ from MNE's channels. `source` is the first input, if it is either."""
    raw = recording.native
    samples = len(recording.data)
    rate = raw.info["sfreq"]
    start = raw.info["meas_date"]
    start = start + timedelta(seconds=raw.first_time) if start else _NO_START
    start = start if 1985 <= start.year <= 2084 else _NO_START
    events = [  # with "@@" as MNE marks an annotation that is about some channels only
        (note["onset"] - raw.first_time, note["duration"], note["description"] + suffix)
        for note in raw.annotations
        for suffix in [f"@@{channel}" for channel in note.get("ch_names", ())] or [""]
    ]
    length, duration = _record_length(samples, rate, len(recording.names))
    padding = -samples % length
    if padding:
        events.append((samples / rate, padding / rate, "BAD_ACQ_SKIP"))
        added = counted(padding, "sample")
        warn(f"EDF holds whole records, so {path.name} ends in {added} marked BAD_ACQ_SKIP.")
    first = Decimal(start.microsecond) / 10**6
    onsets = [first + k * duration for k in range((samples + padding) // length)]
    signals = _signals(path, recording, source, length, width)
    file_type, name = (edfio.Bdf, "BDF") if width == 3 else (edfio.Edf, "EDF")
    file_type(
        [*signals, _annotation_signal(events, onsets, width)],  # type: ignore[list-item]
        patient=_patient(raw),
        recording=edfio.Recording(startdate=None if start is _NO_START else start.date()),
        starttime=start.time().replace(microsecond=0),
        data_record_duration=1,
    ).write(path)
    # edfio wrote a plain file with records of a second, which these fields make what it is.
    fields = {
        _VARIANT: f"{name}+C",
        _RECORD_DURATION.start: f"{duration:<8f}",
        256 + 16 * len(signals): f"{name} Annotations ",
    }
    with path.open("r+b") as file:
        for place, text in fields.items():
            file.seek(place)
            file.write(text.encode())


def write_edf(path: Path, recording: Recording) -> None:
    """MNE's exporter is not used: it changes trigger codes, and pads to whole seconds."""
    width = 3 if path.suffix.lower() == ".bdf" else 2
    source = recording.origins[0].edf if recording.origins else None
    if source and len(recording.origins) == 1 and source.width == width:
        _rewrite(path, recording, source)
    else:
        _convert(path, recording, source, width)
