"""What a time column says: the sampling rate, and where the recording pauses or restarts."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from headwater.core.arrays import Array, column
from headwater.core.errors import counted, listing
from headwater.core.text import plain_name
from headwater.io.recording import Recording

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
CLOCK = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,9}:\d\d"
    rf"|\d\d?[-. ]{{1,2}}{_MONTH}[- ]\d\d|{_MONTH} \d\d?,? \d{{4}}",
    re.IGNORECASE,
)
_DAY = 86400
# The first that a name mentions is taken, so that "milliSec" is not seconds.
_SECONDS = {
    r"ms|msecs?|millis?|milliseconds?": 1e-3,
    r"[uμ]s|[uμ]secs?|micros?|microseconds?": 1e-6,
    r"ns|nsecs?|nanos?|nanoseconds?": 1e-9,
    r"s|secs?|seconds?|sekunden": 1.0,
    r"mins?|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
    r"d|days?": _DAY,
}
# How the lines above a table state its rate: "Sample Rate = 250 Hz", "fs,250", "2000 samples/sec";
# or its step: "Interval= 0.01 s", "1 msec/sample".
_NUMBER = r"(\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)"
_STATED_RATE = re.compile(
    r"(?:sampl(?:e|ing)[ _]?(?:rate|freq[a-z]*)|^\W*(?:fs|s?rate|sfreq))\W*(k?hz)?\W*"
    rf"{_NUMBER}(?![\d.,]* ?%) ?(khz)?|{_NUMBER} ?samples/s"
)
_STATED_STEP = re.compile(
    rf"^\W*(?:(?:sampl(?:e|ing)[ _]?(?:interval|period)|interval)\W*|(?=.*/sample\b))"
    rf"{_NUMBER} ?(\w+)"
)
_ROWS_EXAMINED = 100_000
_SHORTEST_PIECE = 200  # rows, on average; any more gaps than that are lost samples, not pauses


def seconds_in(name: str) -> float | None:
    """The length of the unit of time that a name mentions."""
    words = plain_name(name).split()
    for unit, seconds in _SECONDS.items():
        if any(re.fullmatch(unit, word) for word in words):
            return seconds
    return None


def stated_rate(line: str) -> float | None:
    """The sampling rate in Hz that a line above a table states, if it does."""

    def number(text: str) -> float:  # 1,000 is a thousand, and 2,5 is two and a half
        return float(re.sub(r"^([1-9]\d*),(\d00)$", r"\1\2", text).replace(",", "."))

    rate = _STATED_RATE.search(line.casefold())
    step = _STATED_STEP.match(line.casefold())
    if rate:
        return number(rate[2] or rate[4]) * (1000 if "khz" in rate.groups() else 1) or None
    seconds = step and number(step[1]) * (seconds_in(step[2]) or 0)
    return float(f"{1 / seconds:.6g}") if seconds else None


def _is_text(recording: Recording, k: int) -> bool:
    return k in recording.text and bool(np.isnan(recording.data[:, k]).mean() >= 0.5)


def clock_values(recording: Recording, k: int) -> Array:
    """A time column's numbers or, for text, seconds from its first midnight.

    Only dates that begin with the year are read, since others have no fixed order.
    """
    if not _is_text(recording, k):
        return column(recording.data, k).astype(float)
    text = pd.Series(recording.text[k], dtype=object).str[:80].str.replace(",", ".").str.lower()
    parts = text.str.extract(r"(\d{1,9}):(\d\d):(\d\d\.?\d*) ?([ap]m)?")
    hours, minutes, seconds = parts[[0, 1, 2]].astype(float).to_numpy().T
    hours = np.where(parts[3].isna(), hours, hours % 12 + 12 * (parts[3] == "pm").to_numpy(bool))
    clock = 3600 * hours + 60 * minutes + seconds
    known = np.isfinite(clock)
    dates = pd.to_datetime(text.str[:10], format="%Y-%m-%d", errors="coerce")
    if known.any() and dates[known].notna().all():
        return clock + (dates - dates[known].iloc[0]).dt.total_seconds().to_numpy()
    clock[known] = np.unwrap(clock[known], period=_DAY)
    return clock


def _sound_rows(values: Array) -> Array:
    """The rows that hold a time, less single outliers far from their two neighbours."""
    rows = np.flatnonzero(np.isfinite(values))
    if len(rows) < 5:
        return rows
    known = values[rows]
    reach = 4 * np.quantile(np.abs(np.diff(known)), 0.75) + 4 * np.ptp(known[1:4]) / len(known)
    beside = np.r_[known[1], known[:-1]], np.r_[known[1:], known[-2]]
    wild = (known > np.maximum(*beside) + reach) | (known < np.minimum(*beside) - reach)
    return rows[~wild]


def _even_step(values: Array) -> float | None:
    """The step of a column that counts evenly, up or down.

    It allows for rounding, jitter, gaps, restarts and a few bad cells.
    """
    rows = _sound_rows(values)
    if len(rows) < max(9, 0.8 * len(values)):
        return None
    known = values[rows]
    apart = np.diff(rows)
    sign = 1.0 if (np.diff(known) > 0).sum() >= (np.diff(known) < 0).sum() else -1.0
    steps = sign * np.diff(known) / apart
    usual, large = np.quantile(steps, [0.5, 0.9])
    regular = np.abs(steps - usual) <= 0.01 * usual
    allowed = max(0.03 * len(steps), 2 if len(steps) >= 15 else 0)
    if usual > 0 and np.count_nonzero(~regular & (steps != 0)) <= allowed > np.sum(steps == 0):
        return sign * float(steps[np.abs(steps - usual) < 0.45 * usual].mean())
    # Rounded or jittered times: each stretch between gaps must keep close to a line.
    unbroken = (steps >= 0) & (steps <= 5 * large)
    span = (steps * apart)[unbroken].sum()
    if np.count_nonzero(~unbroken) > allowed or not span:
        return None
    step = span / apart[unbroken].sum()
    drift = np.cumsum(((steps - step) * apart)[unbroken])
    return sign * float(step) if np.abs(drift).max() <= min(2 * large, 0.02 * span) else None


def _breaks(clock: Array, step: float) -> tuple[list[int], int]:
    """The rows that follow a pause or a restart, and how many shorter gaps were passed over."""
    rows = _sound_rows(clock)
    late = np.diff(clock[rows]) / step - np.diff(rows)  # in samples
    jitter = max(3 * float(np.quantile(np.abs(late), 0.9)), 0.5)
    gaps = (late > jitter) | (late < -1 - jitter)
    # A mistyped time is late and then early by as much.
    cancelled = (gaps[:-1] | gaps[1:]) & (np.abs(late[:-1] + late[1:]) < jitter)
    gaps &= ~(np.r_[cancelled, False] | np.r_[False, cancelled])
    most = max(len(clock) // _SHORTEST_PIECE, 3)
    pauses = gaps if gaps.sum() <= most else gaps & ((late > 10 * jitter + 10) | (late < 0))
    return rows[1:][pauses].tolist(), int(gaps.sum() - pauses.sum())


def is_steady(values: Array) -> bool:
    """Whether the steps are a clock's. Those of a sorted sample vary as much as their mean."""
    steps = np.diff(values[np.isfinite(values)])
    low, usual, high = np.quantile(steps, [0.15, 0.5, 0.85])
    steady = usual != 0 and high - low <= (0.6 if len(steps) >= 30 else 0.02) * abs(usual)
    return bool(steady and (steps * usual < 0).mean() <= 0.03) or _even_step(values) is not None


def _timed_by(recording: Recording, k: int) -> Recording:
    """With the rate and the pauses of this time column, if it counts evenly."""
    clock = clock_values(recording, k)
    name = recording.names[k]
    file = recording.paths[0].name
    step = _even_step(clock[:_ROWS_EXAMINED])
    if step is None:
        return recording
    breaks, lost = _breaks(clock, step)
    where = listing(map(recording.place, breaks), 4)
    notes = {
        f"The rows of {file} run from newest to oldest.": step < 0,
        f"The time in {file} jumps at {where}; the stretches are kept apart.": breaks,
        f"The time in {file} has {counted(lost, 'short gap')}, left unfilled.": lost,
    }
    recording = replace(recording, starts=(0, *breaks)).noting(*filter(notes.get, notes))
    unit = 1.0 if _is_text(recording, k) else seconds_in(name)
    # Not seconds, or not surely: whole steps, a spreadsheet's days, or some other stated unit.
    other = not 1e-6 <= abs(step) < 1 or 20_000 < np.nanmin(clock) < 80_000
    if unit is None and (other or re.search(r"[(\[]\D", name)):
        return recording
    source = f"the time column ({name})" + ("" if unit else ", taken to be in seconds")
    return replace(recording, rate=float(f"{1 / abs(step * (unit or 1)):.6g}"), rate_source=source)


def with_timing(recording: Recording) -> Recording:
    """With the rate and the pauses of a time column, preferring one that gives a rate."""
    timed = [_timed_by(recording, k) for k in recording.having("time")[:3]]
    return max(timed, key=lambda choice: bool(choice.rate), default=recording)
