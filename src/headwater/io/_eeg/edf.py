"""The layout that EDF and BDF share: a header of fixed-width text, and then records of samples.

MNE reads the samples. This gives what MNE drops: units, each channel's own rate and fields, and
when each record begins. It also writes, since edfio times records in floating point, which
EDFlib refuses.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headwater.core.arrays import Array, row_blocks

_GENERAL = {
    "version": 8,
    "patient": 80,
    "recording": 80,
    "date": 8,
    "time": 8,
    "header_bytes": 8,
    "reserved": 44,
    "records": 8,
    "duration": 8,
    "signals": 4,
}
_SIGNAL = {
    "label": 16,
    "transducer": 80,
    "unit": 8,
    "physical_min": 8,
    "physical_max": 8,
    "digital_min": 8,
    "digital_max": 8,
    "prefilter": 80,
    "samples": 8,
    "reserved": 32,
}
SCALE = ("physical_min", "physical_max", "digital_min", "digital_max")
_TAL = re.compile(rb"([+-]\d+\.?\d*)(?:\x15(\d+\.?\d*))?\x14(.*)", re.DOTALL)
# Greek mu in Latin-1, UTF-8 (two ways) and Shift JIS, as Latin-1 shows them.
_MICRO = re.compile("\xc2\xb5|\xce\xbc|\xb5|\x83\xca")
_VOLTS = {"v": 1.0, "mv": 1e-3, "uv": 1e-6, "nv": 1e-9, "microv": 1e-6, "milliv": 1e-3}

Fields = dict[str, str]


class Event(NamedTuple):
    onset: Decimal  # in seconds from the header's start time
    duration: Decimal | None
    text: bytes


def number(field: str) -> float:
    return float(field.replace(",", "."))


def volts_in(unit: str) -> float | None:
    """None for a unit that is not a voltage."""
    return _VOLTS.get(re.sub(r"(?<=v)olts?$|(?<=v)o$", "", unit.lower()))


def step_of(fields: Fields) -> float:
    low, high, digital_low, digital_high = (number(fields[name]) for name in SCALE)
    return (high - low or 1) / (digital_high - digital_low or 1)


def to_physical(digital: Array, fields: Fields) -> Array:
    steps = digital - number(fields["digital_min"])
    return steps * step_of(fields) + number(fields["physical_min"])


def to_digital(values: Array, fields: Fields) -> Array:
    steps = (values - number(fields["physical_min"])) / step_of(fields)
    return steps + number(fields["digital_min"])


@dataclass(frozen=True)
class EdfFile:
    path: Path
    width: int  # of a sample, in bytes
    general: Fields
    signals: list[Fields]
    places: list[slice]  # of each signal's bytes within a record
    annotation_places: list[slice]
    records: int

    @property
    def duration(self) -> Decimal:
        return Decimal(self.general["duration"]) or Decimal(1)

    def rates(self) -> list[float]:
        return [float(int(signal["samples"]) / self.duration) for signal in self.signals]

    def _bytes(self, place: slice) -> Array:
        size = max(place.stop for place in (*self.places, *self.annotation_places))
        start = int(self.general["header_bytes"])
        return np.array(np.memmap(self.path, np.uint8, "r", start, (self.records, size))[:, place])

    def digital(self, k: int) -> Array:
        """One signal's samples, at its own rate."""
        padded = np.zeros((self.records * int(self.signals[k]["samples"]), 4), np.uint8)
        padded[:, 4 - self.width :] = self._bytes(self.places[k]).reshape(-1, self.width)
        return padded.view("<i4")[:, 0] >> 8 * (4 - self.width)

    def timeline(self) -> tuple[list[Decimal], list[Event]]:
        """When each record begins, and the events."""
        stated: dict[int, Decimal] = {}
        events = []
        for channel, place in enumerate(self.annotation_places):
            for record, row in enumerate(self._bytes(place)):
                for k, tal in enumerate(row.tobytes().rstrip(b"\0").split(b"\0")):
                    if match := _TAL.fullmatch(tal):
                        onset, texts = Decimal(match[1].decode()), match[3].split(b"\x14")
                        if channel == k == 0 and not texts[0]:
                            stated[record] = onset
                        length = Decimal(match[2].decode()) if match[2] else None
                        events += [Event(onset, length, text) for text in texts if text]
        # A record that begins within half a sample of the last one's end follows it unbroken.
        duration, slack = self.duration, Decimal(0.5 / max(self.rates()))
        onsets = [round(stated.get(0, Decimal(0)), 7)]
        for record in range(1, self.records):
            late = record in stated and record - 1 in stated
            late = late and abs(stated[record] - stated[record - 1] - duration) > slack
            onsets.append(round(stated[record], 7) if late else onsets[-1] + duration)
        return onsets, events


def _text(field: bytes) -> str:
    return field.decode("latin-1").partition("\0")[0].strip()


def read_header(path: Path) -> EdfFile:
    with path.open("rb") as handle:
        general = {name: _text(handle.read(size)) for name, size in _GENERAL.items()}
        count = int(general["signals"])
        columns = [[_text(handle.read(size)) for _ in range(count)] for size in _SIGNAL.values()]
    width = 3 if general["version"].startswith("\xff") else 2
    every = [dict(zip(_SIGNAL, fields, strict=True)) for fields in zip(*columns, strict=True)]
    ends = list(accumulate((width * int(fields["samples"]) for fields in every), initial=0))
    signals, places, annotation_places = [], [], []
    for fields, start, stop in zip(every, ends, ends[1:], strict=False):
        if fields["label"] in ("EDF Annotations", "BDF Annotations"):
            annotation_places.append(slice(start, stop))
        else:
            signals.append(
                fields | {"unit": _MICRO.sub("u", fields["unit"]), "spelling": fields["unit"]}
            )
            places.append(slice(start, stop))
    records = (path.stat().st_size - int(general["header_bytes"])) // ends[-1]
    return EdfFile(path, width, general, signals, places, annotation_places, records)


def _seconds(value: Decimal, sign: str = "") -> bytes:
    return f"{value.normalize():{sign}f}".encode()


def _annotations(onsets: Sequence[Decimal], events: Sequence[Event], width: int) -> Array:
    """A row of bytes for each record. Events are spread out, since all rows get one length."""
    rows = [_seconds(onset, "+") + b"\x14\x14\0" for onset in onsets]
    each = -(-len(events) // len(rows))
    for k, (onset, duration, text) in enumerate(events):
        length = b"" if duration is None else b"\x15" + _seconds(duration)
        rows[k // each] += _seconds(onset, "+") + length + b"\x14" + text + b"\x14\0"
    size = max(map(len, rows))
    return np.array(rows, f"S{size + -size % width}").view(np.uint8).reshape(len(rows), -1)


def write_file(
    path: Path,
    width: int,
    general: Fields,
    signals: Sequence[tuple[Fields, Array]],
    timeline: tuple[Sequence[Decimal], Sequence[Event]] | None,
) -> None:
    """`signals` have digital values. Without a `timeline` the file is plain EDF or BDF."""
    name, every = "BDF" if width == 3 else "EDF", [fields for fields, _ in signals]
    records = len(signals[0][1]) // int(every[0]["samples"])
    notes, reserved = np.empty((records, 0), np.uint8), "24BIT" * (width == 3)
    if timeline is not None:
        notes, top = _annotations(*timeline, width), 2 ** (8 * width - 1)
        scale = dict(zip(SCALE, map(str, (-1, 1, -top, top - 1)), strict=True))
        every.append(
            scale | {"label": f"{name} Annotations", "samples": str(notes.shape[1] // width)}
        )
        unbroken = timeline[0][-1] - timeline[0][0] == (records - 1) * Decimal(general["duration"])
        reserved = f"{name}+{'C' if unbroken else 'D'}"
    general = general | {
        "version": "\xffBIOSEMI" if width == 3 else "0",
        "header_bytes": str(256 * (len(every) + 1)),
        "reserved": reserved,
        "records": str(records),
        "signals": str(len(every)),
    }
    header = [general[key].ljust(size)[:size] for key, size in _GENERAL.items()]
    header += [f.get(key, "").ljust(size)[:size] for key, size in _SIGNAL.items() for f in every]
    tables = [digital.reshape(records, -1) for _, digital in signals]
    with path.open("wb") as handle:
        handle.write("".join(header).encode("latin-1"))
        for rows in row_blocks(records, sum(table.shape[1] for table in tables)):
            block = np.hstack([table[rows] for table in tables]).astype("<i4", order="C")
            samples = block.view(np.uint8).reshape(len(block), -1, 4)[..., :width]
            handle.write(np.hstack([samples.reshape(len(block), -1), notes[rows]]).tobytes())
