"""EDF and BDF files. MNE reads their samples, and edfio reads their fields and writes them.

Three things are done here, since neither library does them: a file is checked against its header;
the time at which each record begins is read, which places events after a pause; and those times
are written in decimal, since EDFlib refuses the floating-point sums that edfio would write.
"""

import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import edfio
import numpy as np
import scipy.signal

from headwater.core import eeg
from headwater.core.arrays import Array, column
from headwater.core.errors import InputError, counted, listing, warn
from headwater.io.recording import Recording

if TYPE_CHECKING:
    from mne.io import BaseRaw

Signal = edfio.EdfSignal | edfio.BdfSignal

# The bytes of the header's fixed part that hold these fields, by the EDF specification.
_SUBJECT_AND_START = slice(8, 184)
_HEADER_SIZE = slice(184, 192)
_VARIANT = slice(192, 236)
_RECORD_COUNT = slice(236, 244)
_RECORD_DURATION = slice(244, 252)
_SIGNAL_COUNT = slice(252, 256)

# edfio hides a signal that is labelled as annotations, so to edfio it goes by this label.
_ANNOTATIONS = "Timed annotation"
_ANNOTATIONS_LABEL = re.compile(rb"[EB]DF Annotations ")
# A time-stamped annotation list of EDF+: an onset, perhaps a duration, and texts.
_ANNOTATION_LIST = re.compile(rb"([+-]\d+\.?\d*)(?:\x15(\d+\.?\d*))?\x14(.*)", re.DOTALL)
# Greek mu in Latin-1, UTF-8 (two ways) and Shift JIS, as Latin-1 shows them.
_MICRO = re.compile("\xc2\xb5|\xce\xbc|\xb5|\x83\xca")
_VOLTS = {"v": 1.0, "mv": 1e-3, "uv": 1e-6, "nv": 1e-9, "microv": 1e-6, "milliv": 1e-3}
# By FIFF's code: the unit as written, and how many of it make MNE's.
_UNITS = {107: ("uV", 1e6), 3: ("s", 1.0), 6: ("mol", 1.0), 110: ("S", 1.0), 114: ("degC", 1.0)}
_MOST_IN_A_RECORD = 2**21  # samples of all channels; EDFlib refuses records past 10 MB
_COARSE = 0.003  # a step of more than this share of a channel's usual variation is announced
_RECORDS_INSPECTED = 500  # of a file whose size is not what its header says


class Event(NamedTuple):
    onset: Decimal  # in seconds from the header's start time
    duration: Decimal | None
    text: bytes


class Timeline(NamedTuple):
    onsets: list[Decimal]  # of the records
    events: list[Event]


def volts_in(unit: str) -> float | None:
    """None for a unit that is not a voltage."""
    return _VOLTS.get(re.sub(r"(?<=v)olts?$|(?<=v)o$", "", _MICRO.sub("u", unit).lower()))


def _parsed(content: bytes) -> edfio.Edf | edfio.Bdf:
    read = edfio.read_bdf if content.startswith(b"\xff") else edfio.read_edf
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the number of records, which `read_header` checks
        return read(content, header_encoding="latin-1")


@dataclass(frozen=True)
class EdfFile:
    """What a file's header says. Its samples stay on disk."""

    path: Path
    header: bytes
    width: int  # of a sample, in bytes
    duration: Decimal  # of a record, in seconds
    signals: list[Signal]  # without samples, and without the annotations
    annotation_places: list[slice]  # the bytes of a record that hold annotations
    record_size: int

    def rates(self) -> list[float]:
        return [float(signal.samples_per_data_record / self.duration) for signal in self.signals]

    def records(self) -> Array:
        """A row of bytes for each whole record."""
        count = (self.path.stat().st_size - len(self.header)) // self.record_size
        return np.memmap(self.path, np.uint8, "r", len(self.header), (count, self.record_size))

    def load(self) -> edfio.Edf | edfio.Bdf:
        with self.path.open("rb") as file:
            file.seek(len(self.header))
            return _parsed(self.header + file.read())

    def timeline(self) -> Timeline:
        stated: dict[int, Decimal] = {}
        events, records = [], self.records()
        for channel, place in enumerate(self.annotation_places):
            for record, row in enumerate(np.array(records[:, place])):
                lists = map(_ANNOTATION_LIST.fullmatch, row.tobytes().rstrip(b"\0").split(b"\0"))
                for k, match in enumerate(filter(None, lists)):
                    onset, texts = Decimal(match[1].decode()), match[3].split(b"\x14")
                    if channel == k == 0 and not texts[0]:
                        stated[record] = onset
                    length = Decimal(match[2].decode()) if match[2] else None
                    events += [Event(onset, length, text) for text in texts if text]
        # A record that begins within half a sample of the last one's end follows it unbroken.
        slack = Decimal(0.5 / max(self.rates()))
        onsets = [round(stated.get(0, Decimal(0)), 7)]
        for record in range(1, len(records)):
            late = record in stated and record - 1 in stated
            late = late and abs(stated[record] - stated[record - 1] - self.duration) > slack
            onsets.append(round(stated[record], 7) if late else onsets[-1] + self.duration)
        return Timeline(onsets, events)


def _is_shifted(file: EdfFile) -> bool:
    """Whether bytes were added or lost among the records, rather than at the file's end."""
    records = file.records()
    records = records[np.linspace(0, len(records) - 1, _RECORDS_INSPECTED).astype(int)]
    if file.annotation_places:  # each record's annotations open with its time
        stamps = (row.tobytes() for row in records[:, file.annotation_places[0]])
        stamped = [bool(_ANNOTATION_LIST.match(stamp)) for stamp in stamps]
        if any(stamped):
            return not all(stamped)
    # In place, a sample's highest byte changes far less than its lowest.
    samples = records.view(np.int8).reshape(len(records), -1, file.width).astype(np.int16)
    roughness = np.abs(np.diff(samples, axis=1)).mean(axis=1)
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
        [slice(*place) for signal, place in places if signal.label == _ANNOTATIONS],
        ends[-1],
    )
    _check_size(file)
    return file


class _Channel(NamedTuple):
    """A channel on its way into a file."""

    values: Array  # in its own unit
    fields: dict[str, str]  # by edfio's names
    is_code: bool = False
    step: float | None = None  # between the values that its source could hold


def _step(signal: Signal) -> float:
    return float(np.ptp(signal.physical_range) / (np.ptp(signal.digital_range) or 1))


def _ascii(text: object) -> str:
    spelt = unicodedata.normalize("NFKD", _MICRO.sub("u", str(text or "")))
    return re.sub("[^ -~]", "", spelt)


def _fields(signal: Signal) -> dict[str, str]:
    names = ("label", "transducer_type", "physical_dimension", "prefiltering")
    return {name: _ascii(getattr(signal, name)) for name in names}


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


def _encoded(
    channels: Iterator[_Channel], path: Path, width: int, records: int
) -> Iterator[Signal]:
    """The channels as edfio's signals, each with its samples a record given as its rate."""
    signal_type = edfio.BdfSignal if width == 3 else edfio.EdfSignal
    levels, written = 2 ** (8 * width), []
    for values, fields, is_code, source_step in channels:
        gaps, limits = ~np.isfinite(values), None
        if gaps.any():
            warn(f"{path.name} cannot hold NaN, so gaps in {fields['label']} hold its median.")
            values = np.where(gaps, 0 if gaps.all() else np.median(values[~gaps]), values)
        enough = source_step or _COARSE * _usual_variation(values)
        if np.array_equal(values, values.round()):
            if is_code and np.ptp(values) >= levels:
                warn(f"{path.name} holds only the lowest {8 * width} bits of {fields['label']}.")
                values = values % levels
            # Whole numbers stay exact with a step of 1, if such a range fits the header's fields.
            for low in (int(values.min()), 0, -levels // 2):
                high = low + levels - 1
                if -1e7 < low <= values.min() and values.max() <= high < 1e8:
                    limits, enough = (low, high), 1
        signal = signal_type(values, len(values) // records, physical_range=limits, **fields)
        written.append((signal, enough if np.ptp(values) else np.inf))
        yield signal
    _warn_if_coarse(path, written)


def _as_cleaned(recording: Recording, k: int, signals: Sequence[Signal]) -> Array:
    """Channel k of each run, at its own rate and in its own unit, plus what cleaning changed."""
    runs = np.split(column(recording.data, k), recording.runs[1:])
    cleaned = []
    for signal, run, origin in zip(signals, runs, recording.origins, strict=True):
        change = (run - column(origin.data, k)) / (volts_in(signal.physical_dimension) or 1.0)
        values = signal.data
        if len(change) != len(values):
            change = scipy.signal.resample(change, len(values))
        cleaned.append(values + change)
    return np.concatenate(cleaned)


def _rewrite(path: Path, recording: Recording, source: EdfFile) -> None:
    """A copy of the source in which only the cleaned channels differ."""
    file, written = source.load(), []
    for k, signal in enumerate(file.signals):
        if not np.array_equal(column(recording.data, k), column(recording.origins[0].data, k)):
            written.append((signal, _step(signal)))
            signal.update_data(_as_cleaned(recording, k, [signal]))
    _warn_if_coarse(path, written)
    file.write(path)


def _carried(recording: Recording, sources: Sequence[EdfFile]) -> Iterator[_Channel]:
    """The channels of files with one layout, each at its own rate."""
    kinds = recording.native.get_channel_types()
    by_channel = zip(*(source.load().signals for source in sources), strict=True)
    for k, signals in enumerate(by_channel):
        is_code = kinds[k] == "stim"
        if is_code and sources[0].width == 3:  # BDF's codes are digital, whatever the scale says
            values = np.concatenate([signal.digital for signal in signals]).astype(float)
        else:
            values = _as_cleaned(recording, k, signals)
        values = values.round(6) if is_code else values
        yield _Channel(values, _fields(signals[0]), is_code, min(map(_step, signals)))


def _converted(recording: Recording, source: EdfFile | None, padding: int) -> Iterator[_Channel]:
    """The channels as MNE holds them. `source` is the first of runs whose layouts differ."""
    info, kinds = recording.native.info, recording.native.get_channel_types()
    band = f"HP:{info['highpass']:g}Hz LP:{info['lowpass']:g}Hz"
    for k, name in enumerate(recording.names):
        if len(name) > 16 or name != _ascii(name):
            raise InputError(
                f"EDF cannot hold the channel name {name!r}: the limit is 16 ASCII characters. "
                "Write .fif instead."
            )
        is_code = kinds[k] == "stim"
        unit, factor = ("", 1.0) if is_code else _UNITS.get(info["chs"][k]["unit"], ("", 1.0))
        fields = {"physical_dimension": unit, "prefiltering": "" if is_code else band}
        if source:
            fields = _fields(source.signals[k])
            factor = 1 / (volts_in(fields["physical_dimension"]) or 1.0)
        values = column(recording.data, k) * factor
        values = np.pad(values, (0, padding), "constant" if is_code else "edge")
        yield _Channel(values, fields | {"label": name}, is_code)


def _record_length(samples: int, rate: float, channels: int) -> tuple[int, Decimal]:
    """In samples and in seconds: true to the rate, and then dividing `samples` if it can."""
    lengths = np.arange(1, max(min(round(60 * rate), _MOST_IN_A_RECORD // channels), 1) + 1)
    scale = 10.0 ** (6 - np.floor(np.log10(np.maximum(lengths / rate, 1))))  # to 8 characters
    durations = np.maximum(np.round(lengths / rate * scale), 1) / scale
    error = np.abs(lengths / durations / rate - 1)
    # FIF stores the rate as float32, so within that there is nothing to be true to.
    costs = np.abs(lengths - rate), -samples % lengths, error > 0, np.maximum(error, 6e-8)
    best = np.lexsort(costs)[0]
    if error[best] * samples > 0.5:
        warn(
            f"EDF cannot state a rate of {rate!r} Hz, so it became "
            f"{lengths[best] / durations[best]:.9g} Hz. Write .fif to keep it."
        )
    return int(lengths[best]), Decimal(np.format_float_positional(durations[best], trim="-"))


def _word(text: object) -> str:
    return "_".join(_ascii(text).split())[:30] or "X"


def _subject_and_start(raw: "BaseRaw", source: EdfFile | None) -> tuple[bytes, Decimal]:
    """Those fields of the header, and the fraction of a second that they cannot hold."""
    if source and source.annotation_places:
        return source.header[_SUBJECT_AND_START], source.timeline().onsets[0]
    subject, start = raw.info["subject_info"] or {}, raw.info["meas_date"]
    start = start and start + timedelta(seconds=raw.first_time)
    start = start if start and 1985 <= start.year <= 2084 else None
    name = " ".join(subject.get(f"{part}_name") or "" for part in ("first", "middle", "last"))
    patient = edfio.Patient(
        code=_word(subject.get("his_id")),
        sex={1: "M", 2: "F"}.get(subject.get("sex") or 0, "X"),  # type: ignore[arg-type]
        birthdate=subject.get("birthday"),
        name=_word(name),
    )
    blank = edfio.Edf(
        [],
        patient=patient,
        recording=edfio.Recording(startdate=start and start.date()),
        starttime=start and start.time().replace(microsecond=0),
        annotations=[edfio.EdfAnnotation(0, None, "")],
    )
    if source:  # EDF+ allows a plain file's free text only after its own subfields
        texts = _parsed(source.header)
        blank.local_patient_identification = _ascii(
            f"X X X X {texts.local_patient_identification}"
        )[:80]
        blank.local_recording_identification = _ascii(
            f"{blank.local_recording_identification} {texts.local_recording_identification}"
        )[:80]
    return blank.to_bytes()[_SUBJECT_AND_START], Decimal(start.microsecond if start else 0) / 10**6


def _events(raw: "BaseRaw", first: Decimal) -> list[Event]:
    events = []
    for note in raw.annotations:
        onset = first + round(Decimal(note["onset"] - raw.first_time), 7)
        text = re.sub("[\0\x14\x15]", " ", note["description"])
        # As MNE marks an annotation that is about some channels only.
        for label in [f"{text}@@{channel}" for channel in note.get("ch_names", ())] or [text]:
            events.append(Event(onset, round(Decimal(note["duration"]), 7), label.encode()))
    return events


def _annotation_signal(timeline: Timeline, width: int) -> Signal:
    """Events are spread over the records, since all records get the length of the longest."""
    rows = [f"{onset.normalize():+f}\x14\x14\0".encode() for onset in timeline.onsets]
    each = -(-len(timeline.events) // len(rows))
    for k, (onset, duration, text) in enumerate(timeline.events):
        length = "" if duration is None else f"\x15{duration.normalize():f}"
        rows[k // each] += f"{onset.normalize():+f}{length}\x14".encode() + text + b"\x14\0"
    samples = -(-max(map(len, rows)) // width)
    content = np.array(rows, f"S{samples * width}").view(np.uint8).reshape(-1, width)
    digital = np.pad(content, [(0, 0), (4 - width, 0)]).view("<i4")[:, 0] >> 8 * (4 - width)
    if width == 3:
        return edfio.BdfSignal.from_digital(digital, samples, label=_ANNOTATIONS)
    return edfio.EdfSignal.from_digital(digital.astype(np.int16), samples, label=_ANNOTATIONS)


def write_with_timeline(
    path: Path, signals: Sequence[Signal], duration: Decimal, timeline: Timeline, subject: bytes
) -> None:
    """Write EDF+ or BDF+. Each signal's rate is its number of samples in a record."""
    name, width = ("BDF", 3) if isinstance(signals[0], edfio.BdfSignal) else ("EDF", 2)
    file_type = edfio.Bdf if width == 3 else edfio.Edf
    every = [*signals, _annotation_signal(timeline, width)]
    file_type(every, data_record_duration=1).write(path)  # type: ignore[arg-type]
    unbroken = timeline.onsets[-1] - timeline.onsets[0] == (len(timeline.onsets) - 1) * duration
    fields = {
        _SUBJECT_AND_START.start: subject,
        _VARIANT.start: f"{name}+{'C' if unbroken else 'D'}".encode(),
        _RECORD_DURATION.start: f"{duration:<8f}".encode(),
        256 + 16 * len(signals): f"{name} Annotations ".encode(),
    }
    with path.open("r+b") as file:
        for place, text in fields.items():
            file.seek(place)
            file.write(text)


def _layout(file: EdfFile) -> tuple[object, ...]:
    signals = ((s.label, s.physical_dimension, s.samples_per_data_record) for s in file.signals)
    return file.width, file.duration, *signals


def write_edf(path: Path, recording: Recording) -> None:
    """MNE's exporter is not used: it changes trigger codes, and pads to whole seconds."""
    raw, width = recording.native, 3 if path.suffix.lower() == ".bdf" else 2
    if eeg.is_epochs(raw) or {"mag", "grad"} & set(raw.get_channel_types()):
        raise InputError("EDF and BDF cannot hold epochs or MEG. Write .fif instead.")
    if raw.info["bads"]:
        warn(f"{path.name} cannot mark channels as bad; .fif keeps that.")
    sources = [origin.edf for origin in recording.origins]
    source = sources[0] if sources else None
    if source and len(sources) == 1 and source.width == width:
        _rewrite(path, recording, source)
        return
    subject, first = _subject_and_start(raw, source)
    events, samples, rate = _events(raw, first), len(recording.data), raw.info["sfreq"]
    if source and all(sources) and len(set(map(_layout, sources))) == 1:
        channels, duration = _carried(recording, sources), source.duration
        records = sum(len(file.records()) for file in sources)
    else:
        length, duration = _record_length(samples, rate, len(recording.names))
        padding, records = -samples % length, -(-samples // length)
        if padding:
            onset, seconds = (round(Decimal(count / rate), 7) for count in (samples, padding))
            events.append(Event(first + onset, seconds, b"BAD_ACQ_SKIP"))
            added = counted(padding, "sample")
            warn(f"EDF holds whole records, so {path.name} ends in {added} marked BAD_ACQ_SKIP.")
        channels = _converted(recording, source, padding)
    timeline = Timeline([first + k * duration for k in range(records)], events)
    if source and len(sources) == 1 and source.annotation_places:
        timeline = source.timeline()  # with its pauses
    signals = list(_encoded(channels, path, width, records))
    write_with_timeline(path, signals, duration, timeline, subject)
