"""Write a recording as EDF or BDF.

From such files, every field, rate and unfitted sample is carried over. From others they are made
up here: MNE's exporter changes trigger codes, and pads the recording to whole seconds.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.signal

from headwater.core import eeg
from headwater.core.arrays import Array, column
from headwater.core.errors import InputError, counted, listing, warn
from headwater.io._eeg import edf
from headwater.io._eeg.edf import SCALE, EdfFile, Event, Fields
from headwater.io._eeg.reading import Session
from headwater.io.recording import Recording

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
# By FIFF's code: the unit as written, and how many of it make MNE's.
_UNITS = {107: ("uV", 1e6), 3: ("s", 1.0), 6: ("mol", 1.0), 110: ("S", 1.0), 114: ("degC", 1.0)}
_MOST_IN_A_RECORD = 2**21  # samples of all channels; EDFlib refuses records past 10 MB
_COARSE = 0.003  # a step of more than this share of a channel's usual variation is announced


class _Channel(NamedTuple):
    fields: Fields
    values: Array  # in the unit of its fields
    is_code: bool
    step: float | None = None  # between the values that its source could hold


def _in_eight(value: float, rounding: str) -> str:
    """The nearest number on one side that fits a field of 8 characters."""
    exact, spellings = Decimal(value), []
    for digits in range(7):
        if abs(value) < 1e8:
            spellings.append(f"{exact.quantize(Decimal(10) ** -digits, rounding):f}")
        unit = Decimal(10) ** (exact.adjusted() - digits)
        spellings.append(f"{(exact / unit).to_integral_value(rounding) * unit:.{digits}E}")
    return min((s for s in spellings if len(s) <= 8), key=lambda s: abs(Decimal(s) - exact))


def _scales(channel: _Channel, top: int) -> Iterator[Fields]:
    """The scales to try, best first; the last holds any values."""
    low, high = float(channel.values.min()), float(channel.values.max())
    if "digital_min" in channel.fields:
        yield {name: channel.fields[name] for name in SCALE}
    for start in (-top, 0, int(low)):  # whole numbers stay exact
        if len(str(start)) <= 8 >= len(str(start + 2 * top - 1)):
            yield dict(
                zip(SCALE, map(str, (start, start + 2 * top - 1, -top, top - 1)), strict=True)
            )
    high = high if high > low else low + (abs(low) or 1)
    limits = _in_eight(low, ROUND_FLOOR), _in_eight(high, ROUND_CEILING), str(-top), str(top - 1)
    yield dict(zip(SCALE, limits, strict=True))


def _quantised(channel: _Channel, top: int) -> tuple[Fields, Array, bool]:
    """Its fields, its digital values, and whether they are exact."""
    for scale in _scales(channel, top):
        digital = edf.to_digital(channel.values, scale)
        rounded, (least, most) = np.round(digital), (edf.number(scale[name]) for name in SCALE[2:])
        # Tiny values, in a scale for whole numbers, are close to 0 without being it.
        size = float(np.abs(channel.values).max() / abs(edf.step_of(scale)))
        close = np.abs(digital - rounded).max() <= 1e-5 * min(size or 1.0, 1.0)
        if close and -top <= least <= rounded.min() and rounded.max() <= most < top:
            return channel.fields | scale, rounded.astype(np.int32), True
    return channel.fields | scale, np.clip(rounded, -top, top - 1).astype(np.int32), False


def _usual_variation(values: Array) -> float:
    """Over short stretches, so that neither drift nor artefacts count."""
    length = min(len(values), 200)
    spreads = values[: len(values) // length * length].reshape(-1, length).std(axis=1)
    return float(np.median(spreads[spreads > 0])) if spreads.any() else np.inf


def _signals(channels: Iterator[_Channel], path: Path, top: int) -> list[tuple[Fields, Array]]:
    signals, coarse, filled, cut = [], {}, [], []
    for channel in channels:
        values, name = channel.values, channel.fields["label"]
        if not (finite := np.isfinite(values)).all():
            filled.append(name)
            values = np.where(finite, values, np.median(values[finite]) if finite.any() else 0)
        whole = channel.is_code and (np.abs(values - np.round(values)) < 1e-6).all()
        if (
            whole
            and "digital_min" not in channel.fields
            and not -top <= values.min() <= values.max() < 2 * top
        ):
            cut.append(name)
            values = np.round(values) % (2 * top)
        fields, digital, exact = _quantised(channel._replace(values=values), top)
        signals.append((fields, digital))
        enough = 1.01 * channel.step if channel.step else _COARSE * _usual_variation(values)
        if not exact and abs(edf.step_of(fields)) > enough:
            coarse[name] = f"{name} ({abs(edf.step_of(fields)):.2g} {fields['unit']})".replace(
                " )", ")"
            )
    bits, finer = top.bit_length(), ".bdf or .fif" if top == 2**15 else ".fif"
    if filled:
        warn(f"{path.name} cannot hold NaN, so gaps in {listing(filled)} hold the median instead.")
    if cut:
        warn(f"{path.name} holds only the lowest {bits} bits of {listing(cut)}; {finer} holds all.")
    if coarse:
        warn(
            f"{path.name} spreads {bits} bits over each channel's whole range, artefacts and drift "
            f"included, so resolution was lost. The step is coarse in "
            f"{listing(coarse.values(), 5)}. Write {finer} to keep it."
        )
    return signals


def _carried(recording: Recording, sessions: Sequence[Session], top: int) -> Iterator[_Channel]:
    """Each channel at its own rate and in its own unit, plus whatever cleaning changed."""
    files = [session.edf for session in sessions if session.edf]
    kinds = recording.native.get_channel_types()
    for k, fields in enumerate(files[0].signals):
        runs = [edf.to_physical(file.digital(k), file.signals[k]) for file in files]
        if kinds[k] == "stim" and top != 2 ** (8 * files[0].width - 1):
            # In BDF the codes are the digital values, whatever the scale says.
            if files[0].width == 3:
                runs = [file.digital(k).astype(float) for file in files]
            fields = {name: text for name, text in fields.items() if name not in SCALE}
        if k not in recording.kept:
            volts = edf.volts_in(fields["unit"]) or 1.0
            cleaned = np.split(column(recording.data, k), recording.runs[1:])
            for run, new, session in zip(runs, cleaned, sessions, strict=True):
                change = (new - column(session.data, k)) / volts
                run += (
                    change if len(change) == len(run) else scipy.signal.resample(change, len(run))
                )
        step = min(abs(edf.step_of(file.signals[k])) for file in files)
        yield _Channel(fields, np.concatenate(runs), kinds[k] == "stim", step)


def _record(samples: int, rate: float, channels: int) -> tuple[int, str]:
    """A record's length and duration: true to the rate, and then dividing `samples` if it can."""
    lengths = np.arange(1, max(min(round(60 * rate), _MOST_IN_A_RECORD // channels), 1) + 1)
    scale = 10.0 ** (6 - np.floor(np.log10(np.maximum(lengths / rate, 1))))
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
    return int(lengths[best]), np.format_float_positional(durations[best], trim="-")


def _made_up(recording: Recording, length: int, padding: int) -> Iterator[_Channel]:
    info, kinds = recording.native.info, recording.native.get_channel_types()
    source = recording.origins[0].edf if recording.origins else None
    band = f"HP:{info['highpass']:g}Hz LP:{info['lowpass']:g}Hz"
    for k, name in enumerate(recording.names):
        if len(name) > 16 or not (name.isascii() and name.isprintable()):
            raise InputError(
                f"EDF cannot hold the channel name {name!r}: the limit is 16 ASCII characters. "
                "Write .fif instead."
            )
        is_code = kinds[k] == "stim"
        unit, factor = ("", 1.0) if is_code else _UNITS.get(info["chs"][k]["unit"], ("", 1.0))
        fields = {
            "label": name,
            "unit": unit,
            "samples": str(length),
            "prefilter": band * (not is_code),
        }
        if source:  # runs whose layouts differ
            own = source.signals[k]
            fields |= {key: own[key] for key in ("transducer", "prefilter")}
            fields["unit"] = unit if edf.volts_in(own["unit"]) else own["unit"]
            factor = factor if edf.volts_in(own["unit"]) else 1.0
        values = np.pad(
            column(recording.data, k) * factor, (0, padding), "constant" if is_code else "edge"
        )
        yield _Channel(fields, values, is_code)


def _word(text: object) -> str:
    plain = unicodedata.normalize("NFKD", str(text or "")).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[!-~]+", plain))[:30] or "X"


def _day(day: date | None) -> str:
    return f"{day.day:02}-{_MONTHS[day.month - 1]}-{day.year:04}" if day else "X"


def _general(raw: Any) -> tuple[Fields, Decimal]:
    """The fields about the subject and the start, and the fraction of a second that they lack."""
    subject, start = raw.info["subject_info"] or {}, raw.info["meas_date"]
    start = start and start + timedelta(seconds=raw.first_time)
    start = start if start and 1985 <= start.year <= 2084 else None
    name = " ".join(subject.get(f"{part}_name") or "" for part in ("first", "middle", "last"))
    sex = {1: "M", 2: "F"}.get(subject.get("sex") or 0, "X")
    patient = _word(subject.get("his_id")), sex, _day(subject.get("birthday")), _word(name)
    return {
        "patient": " ".join(patient),
        "recording": f"Startdate {_day(start)} X X X",
        "date": f"{start:%d.%m.%y}" if start else "01.01.85",
        "time": f"{start:%H.%M.%S}" if start else "00.00.00",
    }, Decimal(start.microsecond if start else 0) / 10**6


def _events(raw: Any, first: Decimal) -> list[Event]:
    notes, events = raw.annotations, []
    for onset, duration, text, channels in zip(
        notes.onset - raw.first_time, notes.duration, notes.description, notes.ch_names, strict=True
    ):
        timing = first + round(Decimal(onset), 7), round(Decimal(duration), 7)
        plain = re.sub("[\0\x14\x15]", " ", text)
        # As MNE marks an annotation that is about some channels only.
        for label in [f"{plain}@@{channel}" for channel in channels] or [plain]:
            events.append(Event(*timing, label.encode()))
    return events


def _same_layout(files: Sequence[EdfFile | None]) -> bool:
    layouts = {
        file
        and (
            file.width,
            file.duration,
            *((s["label"], s["unit"], s["samples"]) for s in file.signals),
        )
        for file in files
    }
    return len(layouts) == 1 and None not in layouts


def write_edf(path: Path, recording: Recording) -> None:
    raw, width = recording.native, 3 if path.suffix.lower() == ".bdf" else 2
    if eeg.is_epochs(raw) or {"mag", "grad"} & set(raw.get_channel_types()):
        raise InputError("EDF and BDF cannot hold epochs or MEG. Write .fif instead.")
    if raw.info["bads"]:
        warn(f"{path.name} cannot mark channels as bad; .fif keeps that.")
    top, (general, first), extra = 2 ** (8 * width - 1), _general(raw), []
    files = [session.edf for session in recording.origins]
    if _same_layout(files):
        signals = _signals(_carried(recording, recording.origins, top), path, top)
        source = files[0]
        if len(files) == 1:
            timeline = source.timeline() if source.annotation_places else None
            edf.write_file(path, width, source.general, signals, timeline)
            return
        if source.annotation_places:
            general, first = source.general, source.timeline()[0][0]
        else:  # EDF+ allows free text only after its own subfields
            general["patient"] = f"X X X X {source.general['patient']}"
            general["recording"] += f" {source.general['recording']}"
        duration = str(source.duration)
    else:
        rate, samples = raw.info["sfreq"], len(recording.data)
        length, duration = _record(samples, rate, len(recording.names))
        if padding := -samples % length:
            timing = (round(Decimal(count / rate), 7) for count in (samples, padding))
            extra = [Event(first + next(timing), next(timing), b"BAD_ACQ_SKIP")]
            added = counted(padding, "sample")
            warn(f"EDF holds whole records, so {path.name} ends in {added} marked BAD_ACQ_SKIP.")
        signals = _signals(_made_up(recording, length, padding), path, top)
    records = len(signals[0][1]) // int(signals[0][0]["samples"])
    onsets = [first + k * Decimal(duration) for k in range(records)]
    timeline = onsets, _events(raw, first) + extra
    edf.write_file(path, width, general | {"duration": duration}, signals, timeline)
