"""Give each column a name and a role, and let the user overrule the roles.

Measurements are told from time, index, trigger and text columns, with a doubt if that is a guess.
A measurement must keep its role however the rows are sorted, so order alone decides only where the
steps are as regular as a clock's.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from headwater.core.arrays import Array, column
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.labels import names_rows
from headwater.core.text import plain_name, unguard_cell
from headwater.core.validation import MAX_CHANNELS, check_shape, is_missing, missing_code
from headwater.io._clock import CLOCK, clock_values, is_steady, with_timing
from headwater.io._numbers import FAULT, is_censored, unit_after
from headwater.io.recording import Kind, Recording, Role

# All are matched against `plain_name`, or against "?" where the file has no header.
_STAMP_NAME = re.compile(r"\b(?:time ?stamps?|date|datetime|datum|utc|unix|posix|zeitstempel)\b")
_CLOCK_NAME = re.compile(
    r"(?:t|time|times|zeit|temps|tiempo|clock|elapsed(?: time)?)(?: \w{1,12})?"
)
_TIME_NAME = re.compile(
    r"\btime|times?\b|\b(?:zeit|temps|tiempo|clock|elapsed)\b"
    r"|^(?:t|s|secs?|seconds?|ms|millis?|milliseconds?|minutes?|hours?)\b"
)
_IDENTIFIER_NAME = re.compile(
    r"ids?(?: .*)?|.* ids?(?: \d+)?|attention mask \d+"
    r"|(?:[pus]|user|subj|subject|patient|participant|sample|record|row)id"
    r"|(?:subject|patient|participant|sample|record|row|case|serial|order|trial) (?:n[or]|num\w*)"
    r"|participant|patient|zip ?code|post(?:al)? ?code"
)
_LONG_CODE_NAME = re.compile(r"(?:serial|zip|phone|telephone|account|barcode)(?: n[or]| num\w*)?")
_ROW_NAME = re.compile(r"|unnamed.*|index|idx|row|key|no|nr")
_COUNTER_NAME = re.compile(r"|unnamed.*|(?:index|idx|row|samples?|frame|counter|n|no|nr)(?: .*)?")
# "session 2" and "event code" hold codes. "sessions" and "event count" are measurements.
_CODE_NAME = re.compile(
    r"(?:(?:stim|stimulus|sti|status|marker|event|class|condition|flag|trial|epoch|run|subject"
    r"|segment|block|session|target)|(?:label|marker|annotation|flag)s?)"
    r"(?: ?\d+| (?:ids?|idx|index|n[or]|num\w*|codes?|type|label|value|ch|channel)(?: ?\d+)?)?"
)
_TRIGGER_NAME = re.compile(r"(?:trig|trigger|ttl)s?(?: .*|\d+)?")  # which may be analogue
_UNUSED_NAMES = ("other", "not used", "unused", "reserved", "spare")  # if there are several
_CYCLE_NAME = re.compile(r"\?|\b(?:frame|count|counter|seq|sequence|index|packet|sample)\b")
_STATE_NAME = re.compile(r"\b(?:phase|stage|state|group|code|mode|task|cond|part|batch)s?\b")
_FEW_CODES = 16  # different values; a trigger seldom has more
_FEW_STATES = 8  # different values; a measurement seldom has fewer
_ROWS_EXAMINED = 100_000
# Among words these are states, such as the region NA or the treatment "none", and not gaps.
_STATES = ("na", "none", "-")
_SHUFFLED = "numbers the rows out of order, and was left out as an index"
TRANSPOSE_HINT = "add --transpose"


def is_identifier(name: str | None) -> bool:
    """Whether a column's name, such as patient_id, says that it identifies the rows."""
    return bool(name and _IDENTIFIER_NAME.fullmatch(plain_name(name)))


def _text_role(name: str | None, values: Array, cells: Array) -> Role | None:
    """The role of a column that is not all numbers.

    It is None for a measurement with bad cells, which stays a signal so that they are reported.
    """
    words = [cell for cell in cells[np.isnan(values)] if not is_missing(cell)]
    numbers = values[~np.isnan(values)]
    if not words:
        return None if len(numbers) else "empty"
    if is_identifier(name):
        return "text"
    levels = len(np.unique(numbers))
    counts = Counter(words[:5000])
    if len(numbers) >= len(words):
        # A state such as "5more" recurs among few numbers, which a typing error does not.
        states = levels <= _FEW_CODES and min(counts.values()) >= 3
        return "text" if states and not any(map(FAULT.fullmatch, counts)) else None
    if np.mean([bool(CLOCK.search(cell)) for cell in words[:200]]) >= 0.8:
        return "time"
    censored = sum(map(is_censored, counts))
    units = list(filter(None, map(unit_after, counts)))
    measured = levels + censored + (len(units) if len(set(units)) <= 3 else 0)
    codes = len(counts) - censored - len(units)  # such as ND or BDL
    below_limit = censored == len(counts) <= 2 and levels > 0
    return None if below_limit or (measured > _FEW_STATES and codes <= 3) else "text"


def _is_unix_time(known: Array) -> bool:
    """Whether these could be seconds, or thousandths and so on, from 2001 to 2039."""
    low, high = np.quantile(known, [0.05, 0.95])
    return any(low / unit >= 1e9 and high / unit <= 2.2e9 for unit in (1, 1e3, 1e6, 1e9))


def _number_role(name: str | None, values: Array, beside_continuous: bool) -> tuple[Role, str]:
    """The role of a column of numbers, and any doubt, which completes "Column 'x' ...".

    A name decides only if the values bear it out. It is None where the file has no header.
    """
    known = values[np.isfinite(values)].astype(float)
    if not len(known):
        return "empty", ""
    plain = "?" if name is None else plain_name(name)
    whole = (known % 1 == 0).all()
    distinct = len(np.unique(known))
    steps = np.diff(known)
    against, along = sorted([np.sum(steps > 0), np.sum(steps < 0)])
    ordered = 1 - against / len(steps) if along > 2 * against else 0
    long = ordered >= 0.95 and len(steps) >= 9
    strictly_ordered = along >= 0.95 * len(steps)

    if _STAMP_NAME.search(plain) or ((long or _TIME_NAME.search(plain)) and _is_unix_time(known)):
        return "time", ""
    # A device's counter of packets rises by one, and starts again after the same number of rows.
    cycles = distinct > 3 and np.unique(steps).tolist() == [1 - distinct, 1]
    if whole and (
        (is_identifier(name) and not _CODE_NAME.fullmatch(plain))
        or (known.min() >= 1000 and _LONG_CODE_NAME.fullmatch(plain))
        or (ordered >= 0.95 and _COUNTER_NAME.fullmatch(plain))
        or (distinct == len(known) >= 10 and _ROW_NAME.fullmatch(plain))
        or (cycles and _CYCLE_NAME.search(plain))
    ):
        return "index", ""
    steady = ordered >= 0.75 and is_steady(values.astype(float))
    # T is also a temperature, and a reaction time is a measurement that can be sorted.
    plainly_time = _CLOCK_NAME.fullmatch(plain) and not re.match(r"T\b", str(name))
    if ordered >= 0.75 and _TIME_NAME.search(plain) and (plainly_time or steady):
        return "time", ""
    # A target is a class in one table, and an amount in the next.
    codes = distinct <= _FEW_CODES or (whole and plain != "target")
    if _TRIGGER_NAME.fullmatch(plain) or (codes and _CODE_NAME.fullmatch(plain)):
        return "trigger", ""

    # Sorted levels of a dose repeat, as a rounded clock does, but they have a name.
    if long and steady and (name is None or strictly_ordered):
        role: Role = "index" if whole and abs(np.median(steps)) == 1 else "time"
        return role, f"steps evenly, and was left out as the {role}" if name else ""
    coded = whole and beside_continuous and distinct > 1
    state = _STATE_NAME.search(plain)
    is_sorted = ordered == 1 and len(steps) >= 50 and (strictly_ordered or (name and coded))
    if is_sorted and not (state and distinct <= _FEW_CODES):
        return "signal", "is sorted but steps unevenly, and was taken for a measurement"
    if coded and distinct == len(known) == np.ptp(known) + 1 >= 30:
        return "index", _SHUFFLED
    if coded and (
        (distinct <= _FEW_CODES and (steps != 0).mean() < 0.25) or (known == 0).mean() > 0.9
    ):
        return (
            "trigger",
            "" if state or not name else "seldom changes, and was left out as a trigger",
        )
    return "signal", ""


def _guesses(
    data: Array, names: Sequence[str | None], text: dict[int, Array]
) -> list[tuple[Role, str]]:
    """The role of each column and any doubt about it, in the light of the other columns."""
    head = data[:_ROWS_EXAMINED]
    varied = sum(len(np.unique(values)) > 64 for values in head[:5000].T) >= 2
    guesses = []
    for k, name in enumerate(names):
        role = _text_role(name, data[:, k], text[k]) if k in text else None
        if str(name).casefold() in _UNUSED_NAMES and names.count(name) > 1:
            role = "other"
        guess = (role, "") if role else _number_role(name, head[:, k], varied)
        if guess[0] in ("trigger", "empty") and len(data) > len(head):  # it may come alive later
            guess = _number_role(name, column(data, k), varied)
        guesses.append(guess)
    if guesses.count(("index", _SHUFFLED)) > 1:  # so the table is one of ranks
        guesses = [("signal", "") if guess[1] == _SHUFFLED else guess for guess in guesses]
    # The integers before rows of fractions, as in the vectors of a graph's nodes.
    fractional = (np.modf(head[:200])[0] != 0).any(axis=0)
    keyed = (
        names[0] is None and len(names) > _FEW_STATES and not fractional[0] and fractional[1:].all()
    )
    if keyed and guesses[0][0] == "signal" and len(np.unique(head[:, 0])) == len(head):
        guesses[0] = "index", "holds a different integer in each row, and was taken for IDs"
    return guesses


def in_time_order(recording: Recording) -> bool:
    """Whether it has a time column, other than one that merely dates unsorted records."""
    steps = (np.diff(clock_values(recording, k)) for k in recording.having("time"))
    return any(min((step > 0).mean(), (step < 0).mean()) < 0.25 for step in steps)


def from_columns(
    kind: Kind,
    path: Path,
    data: Array,
    header: Sequence[str] | None = None,
    text: dict[int, Array] | None = None,
    lines: Array | None = None,
) -> Recording:
    """A recording with a role for each column, and the rate and pauses that a time column gives."""
    rows, count = data.shape
    if count > MAX_CHANNELS:
        check_shape(rows, count, TRANSPOSE_HINT)
    given: list[str | None] = [*(header or ()), *[None] * count][:count]
    names = [name or f"column {k}" for k, name in enumerate(given)]
    repeated = [name for name, times in Counter(names).items() if times > 1]
    note = f"Several columns are called {listing(map(repr, repeated))}; their positions were added."
    if kind == "array":  # a struct's field is known by its own name
        given = [name and name.rpartition(".")[2] for name in given]
    guesses = _guesses(data, given, text or {})
    recording = Recording(
        kind,
        (path,),
        data,
        tuple(f"{name} (column {k})" if name in repeated else name for k, name in enumerate(names)),
        tuple(role for role, _ in guesses),
        named=header is not None,
        text=text or {},
        lines=lines,
        notes=(note,) if repeated else (),
        doubts={k: doubt for k, (_, doubt) in enumerate(guesses) if doubt},
    )
    return with_timing(recording)


def without_missing_codes(recording: Recording) -> Recording:
    """A newly read table, with NaN wherever a measurement holds a code such as -999."""
    codes = {}
    notes = []
    for k in recording.having("signal"):
        values = recording.data[:, k]
        code = missing_code(values)
        if code is not None:
            gaps = values == code
            codes[k] = code
            values[gaps] = np.nan
            if k in recording.text:
                recording.text[k][gaps] = ""
            notes.append(
                f"In {recording.paths[0].name}, {code:g} in {counted(gaps.sum(), 'row')} of "
                f"{recording.names[k]!r} was taken to mark a missing value."
            )
    return replace(recording, missing_codes=codes).noting(*notes)


def column_values(recording: Recording, k: int) -> pd.Series:
    """A column as numbers or as categories, whichever its values are, with NaN in its gaps.

    A word among numbers, as from a typing error, is refused with its place in the file.
    """
    numbers = recording.data[:, k].astype(float)
    usable = ~np.isnan(numbers)
    if k in recording.text:
        cells = pd.Series(recording.text[k]).map(unguard_cell)
        gaps = cells.map(is_missing).to_numpy(bool)
        worded = recording.roles[k] == "text" or _text_role(None, numbers, recording.text[k])
        if worded and not (usable | gaps).all():
            return cells.mask(gaps & ~cells.str.casefold().isin(_STATES)).astype("category")
        usable = ~gaps
    if recording.usable is not None:
        usable = usable & recording.usable
    replace(recording, usable=usable).values([k])
    return pd.Series(numbers).where(usable)


def column_labels(recording: Recording, k: int) -> list[str]:
    """A column's cells as text, spelled as in the file."""
    return [unguard_cell(str(cell)) for cell in recording.as_written([k])[0].tolist()]


def label_column(recording: Recording, named: str | None = None) -> int | None:
    """The column called `named`, or without a name, the first whose text tells the rows apart."""
    if named is not None:
        return recording.names.index(named) if named in recording.names else None
    columns = recording.having("text")
    return next((k for k in columns if names_rows(column_labels(recording, k))), None)


def row_labels(recording: Recording) -> tuple[str, list[str]] | None:
    """The labels that the user gave, or else those of a column of text, with their heading."""
    k = None if recording.labels else label_column(recording)
    if k is None:
        return recording.labels
    name = recording.names[k]
    return "label" if name == f"column {k}" else name, column_labels(recording, k)


def row_names(recording: Recording) -> tuple[str, list[str]] | None:
    """As `row_labels`, or else from what is surely an index, and tells the rows apart."""
    sure = (k for k in recording.having("index") if k not in recording.doubts)
    indexes = ((recording.names[k], column_labels(recording, k)) for k in sure)
    return row_labels(recording) or next((index for index in indexes if names_rows(index[1])), None)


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
    # The entries of a vector, such as embedding_0 and embedding_1; or a range.
    positions = [k for k, name in enumerate(names) if re.sub(r"_\d+$", "", name) == token]
    span = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", token)
    if span and int(span[2] or span[1]) < len(names):
        positions = positions or list(range(int(span[1]), int(span[2] or span[1]) + 1))
    if not positions:
        raise InputError(
            f"{recording.paths[0]} has no column {token!r} for {option}. It has "
            f"{listing(map(repr, names))}, and the positions run from 0 to {len(names) - 1}."
            + suggestion(token, names)
        )
    return positions


def with_signals(recording: Recording, chosen: Sequence[int]) -> Recording:
    """The recording with exactly these columns as its signals."""
    return recording.with_role("not chosen", recording.having("signal")).with_role("signal", chosen)


def column_positions(recording: Recording, wanted: str, option: str) -> list[int]:
    """The columns that `wanted` lists between commas: names, positions from 0, or their ranges."""
    tokens = filter(None, map(str.strip, wanted.split(",")))
    return [k for token in tokens for k in _positions(token, recording, option)]


def choose_columns(recording: Recording, wanted: str) -> Recording:
    """The recording with the signals that --columns names."""
    return with_signals(recording, column_positions(recording, wanted, "--columns"))
