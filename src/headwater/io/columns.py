"""Give each column a name and a role, and let the user overrule the roles."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from headwater.core.arrays import Array, blocks_of
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.validation import MAX_CHANNELS, check_shape
from headwater.io._clock import clock_values, timing
from headwater.io._roles import Guess, number_role, text_role
from headwater.io.recording import Kind, Recording, Role, positional_names

_ROWS_EXAMINED = 100_000
TRANSPOSE_HINT = "add --transpose"


def _unique_names(header: Sequence[str], count: int) -> tuple[list[str], list[str]]:
    names = [*header, *[""] * (count - len(header))]
    names = [
        name or fallback for name, fallback in zip(names, positional_names(count), strict=True)
    ]
    repeated = [name for name, times in Counter(names).items() if times > 1]
    names = [f"{name} (column {k})" if name in repeated else name for k, name in enumerate(names)]
    note = f"Several columns are called {listing(map(repr, repeated))}; their positions were added."
    return names, [note] if repeated else []


def _looks_like_labels(first: Array, below: Array) -> bool:
    """Whether a row of numbers, such as wavelengths, runs in order and is unlike those below."""
    known = np.isfinite(first) & np.isfinite(below).all(axis=0)
    first, below = first[known], below[:, known]
    steps = np.diff(first)
    if len(first) < 2 or len(below) < 10 or not ((steps > 0).all() or (steps < 0).all()):
        return False
    low, high = below.min(axis=0), below.max(axis=0)
    if np.mean(np.maximum(low - first, first - high) > high - low) > 0.5:
        return True
    gaps = np.diff(np.vstack([first, below]), axis=1)
    even = np.ptp(gaps, axis=1) < 1e-3 * np.abs(gaps).max(axis=1)
    in_order = (gaps * steps).min(axis=1) > 0
    # By chance, eight values are in order once in 20,000 rows.
    return bool(
        (len(first) >= 3 and even[0] and even[1:].mean() < 0.01)
        or (len(first) >= 8 and not in_order[1:].any())
    )


def _column(data: Array, k: int) -> Array:
    return np.concatenate([block[:, k].astype(np.float64) for block in blocks_of(data)])


def _guesses(data: Array, header: Sequence[str] | None, text: dict[int, Array]) -> list[Guess]:
    head = data[:_ROWS_EXAMINED]
    varied = sum(len(np.unique(column[:5000])) > 64 for column in head.T) >= 2
    guesses = []
    for k in range(data.shape[1]):
        name = header[k] if header and k < len(header) else None
        role = text_role(name, data[:, k], text[k]) if k in text else None
        guess = Guess(role) if role else number_role(name, head[:, k].astype(np.float64), varied)
        if guess.role in ("trigger", "empty") and len(data) > len(head):  # it may come alive later
            guess = number_role(name, _column(data, k), varied)
        guesses.append(guess)
    # Where several columns number the rows, the table is one of ranks.
    shuffled = [k for k, guess in enumerate(guesses) if "out of order" in guess.doubt]
    for k in shuffled if len(shuffled) > 1 else ():
        guesses[k] = Guess("signal")
    return guesses


def _with_timing(recording: Recording) -> Recording:
    """With the rate and the pauses of a time column, preferring one that gives a rate."""
    columns, name = recording.having("time"), recording.paths[0].name
    found = {
        k: timing(recording.names[k], _column(recording.data, k), recording.text.get(k))
        for k in columns[:3]
    }
    if not found:
        return recording
    k = next((k for k in found if found[k].rate), columns[0])
    clock, notes = found[k], []
    if clock.backwards:
        notes.append(f"The rows of {name} run from newest to oldest, and were kept in that order.")
    if breaks := list(clock.starts[1:]):
        places = breaks if recording.lines is None else recording.lines[breaks].tolist()
        where = f"{'row' if recording.lines is None else 'line'} {listing(places, 4)}"
        notes.append(f"The time in {name} jumps at {where}; the stretches are kept apart.")
    if clock.lost:
        notes.append(f"The time in {name} has {counted(clock.lost, 'short gap')}, left unfilled.")
    return replace(
        recording,
        rate=clock.rate,
        rate_source=clock.source,
        starts=clock.starts,
        notes=(*recording.notes, *notes),
    )


def in_time_order(recording: Recording) -> bool:
    """Whether it has a time column, other than one that merely dates unsorted records."""
    for k in recording.having("time"):
        steps = np.diff(clock_values(_column(recording.data, k), recording.text.get(k)))
        if min((steps > 0).mean(), (steps < 0).mean()) < 0.25:
            return True
    return False


def from_columns(
    kind: Kind,
    path: Path,
    data: Array,
    header: Sequence[str] | None,
    text: dict[int, Array],
    lines: Array | None,
    notes: Sequence[str],
) -> Recording:
    """A recording with a role for each column, and the rate and pauses that a time column gives."""
    rows, count = data.shape
    if count > MAX_CHANNELS:
        check_shape(rows, count, TRANSPOSE_HINT)
    names, renamed = _unique_names(header or (), count)
    in_structs = header and kind == "array"  # a field is known by its own name
    guesses = _guesses(data, [n.rpartition(".")[2] for n in names] if in_structs else header, text)
    recording = Recording(
        kind,
        (path,),
        data,
        tuple(names),
        tuple(guess.role for guess in guesses),
        named=header is not None,
        text=text,
        lines=lines,
        notes=(*notes, *renamed),
        doubts={k: guess.doubt for k, guess in enumerate(guesses) if guess.doubt},
    )
    return _with_timing(recording)


def warn_of_numbers_as_header(recording: Recording) -> None:
    """For a table that was found to have no header."""
    head = recording.data[:1000, recording.having("signal")]
    if _looks_like_labels(head[0], head[1:]):
        shown = listing((f"{value:g}" for value in head[0]), 5)
        line = 1 if recording.lines is None else recording.lines[0]
        warn(
            f"The first row of {recording.paths[0].name} ({shown}) looks like a header of numbers, "
            f"and was read as data. If it is a header, give --header-row {line}."
        )


def warn_of_doubts(recording: Recording) -> None:
    """Name the columns whose role is a guess that could well be wrong."""
    alike: dict[str, list[str]] = {}
    for k, doubt in recording.doubts.items():
        alike.setdefault(doubt, []).append(repr(recording.names[k]))
    for doubt, names in alike.items():
        subject = f"each of {listing(names)}" if len(names) > 1 else names[0]
        warn(
            f"In {recording.paths[0].name}, {subject} {doubt}. If that is wrong, name the "
            "measurements with --columns."
        )


def _positions(token: str, recording: Recording, option: str) -> list[int]:
    names = recording.names
    if token in names:
        return [names.index(token)]
    if entries := [k for k, name in enumerate(names) if re.sub(r"_\d+$", "", name) == token]:
        return entries
    if span := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", token):
        first, last = int(span.group(1)), int(span.group(2) or span.group(1))
        if first <= last < len(names):
            return list(range(first, last + 1))
        raise InputError(
            f"{option} asks for {token}, but the positions in {recording.paths[0]} run from 0 to "
            f"{len(names) - 1}."
        )
    raise InputError(
        f"{recording.paths[0]} has no column {token!r}; it has {listing(map(repr, names))}."
        + suggestion(token, names)
    )


def with_signals(recording: Recording, chosen: Sequence[int]) -> Recording:
    """The recording with exactly these columns as its signals."""
    roles: list[Role] = ["not chosen" if role == "signal" else role for role in recording.roles]
    for k in chosen:
        roles[k] = "signal"
    return replace(recording, roles=tuple(roles))


def column_positions(recording: Recording, wanted: str, option: str) -> list[int]:
    """Of names, positions from 0, or ranges of positions, between commas."""
    tokens = [token.strip() for token in wanted.split(",") if token.strip()]
    return [k for token in tokens for k in _positions(token, recording, option)]


def choose_columns(recording: Recording, wanted: str) -> Recording:
    """The recording with the signals that --columns names."""
    return with_signals(recording, column_positions(recording, wanted, "--columns"))
