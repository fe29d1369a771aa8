"""Tables: from the cells of a text file or a sheet to a recording of their samples alone.

`layout` finds the rows of data by their spelling. Here their values are parsed, and then the rows
that only their values give away are taken out: counts under the header, events, and subtotals.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError, counted, warn
from headwater.core.storage.limits import check_unpacked
from headwater.core.validation import MAX_CHANNELS, is_missing
from headwater.io._numbers import is_decorated, is_word, parse_columns, with_point
from headwater.io._tables.layout import (
    SUMMARY,
    SUMMARY_OR_NAME,
    Row,
    TableLayout,
    filled_rows,
)
from headwater.io.columns import from_columns, without_missing_codes
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

Restore = Callable[[str], object]

_EVENTS = "events without values"
_TOTAL_LABEL = re.compile(
    rf"(?i)(?:{SUMMARY})\b|(?:\S{{1,30}} ){{0,5}}(?:{SUMMARY}|{SUMMARY_OR_NAME}|all)\W?$"
)
_MOST_IN_A_REPORT = 20_000  # rows; a longer table is a recording, and has no unlabelled totals
_COLUMNS_SUMMED = 50  # enough to tell a total from a sample
_RATES_AGREE = 0.02  # more than a crystal drifts, or timestamps are rounded


class SourceTable(NamedTuple):
    """What writing a table again needs of its file."""

    path: Path
    sheet: str = ""
    events: Sequence[Row] = ()  # the sample that each precedes, and its cells
    others: Sequence[str] = ()  # what a format other than a table's cannot hold


def _count_rows(head: Array, rows: int) -> Array:
    """A mask of the first rows that give the number of `rows`, or a setting for each column.

    A setting, such as the start or the rate, is the same in every column, and the first is far from
    the data. So must counts be, if they leave out missing values.
    """
    mask = np.zeros(rows, bool)
    if head.shape[1] > 1 and rows > 20:
        top = head[:3]
        below = np.nan_to_num(head[3:])
        far = (np.abs(top[0] - below[0]) > 4 * np.ptp(below, axis=0)).all()
        setting = far & (np.ptp(top, axis=1) == 0) & (top[:, 0] > 0)
        counts = (np.abs(top - rows + 1) <= (rows / 2 if far else 2)).all(axis=1)
        mask[:3] = np.cumprod(setting | counts)
    return mask


def _event_rows(recording: Recording, measured: list[int]) -> Array:
    """A mask of the rows that hold no measurement, and mark an event.

    The mark is in a column that is otherwise nearly constant, or follows a time in place of the
    values. A row that is only blank is a missing sample.
    """
    blank = np.isnan(recording.data[:, measured]).all(axis=1)
    events = np.zeros_like(blank)
    for k in range(len(recording.names)) if blank.any() and not blank.all() else ():
        cells = recording.text.get(k, recording.data[:, k])
        usual, times = Counter(cells[~blank]).most_common(1)[0]
        if k not in measured and times >= 0.9 * (~blank).sum():
            events[blank] |= [cell != usual and not is_missing(str(cell)) for cell in cells[blank]]
        elif k == measured[0] and len(measured) > 2 and recording.having("time"):
            alone = recording.text[measured[1]][blank] == ""
            events[blank] |= alone & list(map(is_word, cells[blank]))
    return events


def _summing_rows(table: pd.DataFrame, candidates: Array, labelled: bool) -> Array:
    """A mask of the candidates that are the sum, or the mean, of the rows above.

    Those rows are taken from the top, or from the last total. A `labelled` candidate is allowed
    more rounding than one that nothing but its values marks.
    """
    near = 0.03 * table.diff().abs().median().to_numpy() if labelled else 0
    mask = np.zeros(len(table), bool)
    values = np.nan_to_num(table, posinf=0, neginf=0)
    sums = np.zeros((2, table.shape[1]))
    counts = np.zeros((2, 1))
    start = 0
    for row in np.flatnonzero(candidates).tolist():
        sums = sums + values[start:row].sum(axis=0)
        counts = counts + row - start
        is_sum = np.isclose(sums, values[row], rtol=0.01 if labelled else 0.002, atol=0)
        is_mean = np.isclose(sums / np.maximum(counts, 1), values[row], rtol=1e-7, atol=near)
        agreeing = ((is_sum | is_mean) & (sums != 0) & (counts > 1)).sum(axis=1).max()
        mask[row] = 2 * agreeing + (labelled and is_sum.any()) > np.count_nonzero(values[row]) > 0
        start = row
        if mask[row] or labelled:
            sums[1] = 0
            counts[1] = 0
            start = row + 1
    return mask


def _total_rows(recording: Recording, measured: list[int]) -> Array:
    """A mask of the rows that sum up others.

    A label such as "North Total" must be borne out by the values, since "total" may be a kind of
    surgery, and "average" a rating. With a label in another language, or none, the values decide.
    """
    labelled, totals = np.zeros((2, len(recording.data)), bool)
    for k, cells in recording.text.items():
        among_numbers = recording.roles[k] in ("signal", "time", "index")
        for label in filter(_TOTAL_LABEL.match, set(cells)):
            labelled |= cells == label
            totals |= (cells == label) & (among_numbers or "subtotal" in label.lower())
    if len(totals) > _MOST_IN_A_REPORT and not labelled.any():
        return totals
    # Columns of few different values would add up by chance.
    table = pd.DataFrame(recording.data[:, measured[:_COLUMNS_SUMMED]])
    table = table.loc[:, table.nunique() >= 10]
    summing = _summing_rows(table, labelled, True)
    summing |= _summing_rows(table[::-1], labelled[::-1], True)[::-1]  # totals above their rows
    # A few adjacent labelled rows count as one, since a mean vouches for the standard deviation.
    # Many are a group of samples, such as the condition "all", and one will be near the mean.
    run = np.cumsum(np.diff(labelled, prepend=False) & labelled)
    borne_out = 2 * len(set(run[summing])) >= max(run[-1], labelled.sum() / 4)
    if borne_out and labelled.mean() < 0.4:  # each total has at least two rows of its own
        totals |= labelled
    table = table.loc[:, table.nunique() >= 30]
    if totals.sum() < 2 <= table.shape[1]:
        large = (abs(table) >= abs(table).rolling(3).sum().shift()).mean(axis=1) > 0.5
        summing = _summing_rows(table, np.r_[large.iloc[:-1], True], False)
        # One match within the table could still be chance.
        totals |= summing & (summing[-1] or summing.sum() > 1)
    return totals


def other_rows(recording: Recording) -> Arrays:
    """The rows that are no samples, as a mask for each reason that applies."""
    data = recording.data
    measured = [k for k in recording.having("signal") if np.isnan(data[:, k]).mean() < 0.9]
    if not measured:
        return {}
    masks = {
        "counts or settings": _count_rows(data[:1000, measured], len(data)),
        _EVENTS: _event_rows(recording, measured),
        "totals": _total_rows(recording, measured),
    }
    return {reason: mask for reason, mask in masks.items() if mask.any()}


def completed(recording: Recording, layout: TableLayout, origin: SourceTable) -> Recording:
    """A table's samples, with what the rows above them say.

    A stated rate is believed, unless a sound time column shows it to be out of date. Times that
    often jump are those at which packets arrived, and times far off are in another unit.
    """
    notes = (*layout.notes, *recording.notes)
    recording = replace(recording, notes=notes, heading=layout.heading, origins=(origin,))
    if layout.rate:
        timed = recording
        ratio = (recording.rate or layout.rate) / layout.rate
        recording = replace(recording, rate=layout.rate, rate_source="the file's header")
        if abs(ratio - 1) > _RATES_AGREE:
            sound = len(timed.starts) <= 3 and 1 / 50 < ratio < 50
            recording = timed if sound else replace(recording, starts=(0,))
            warn(
                f"The header of {layout.path.name} says {layout.rate:g} Hz, and its time column "
                f"gives {timed.rate:g} Hz. If it is not {recording.rate:g} Hz, give --rate."
            )
    return without_missing_codes(recording)


def _note_blank_rows(lines: Array, layout: TableLayout) -> None:
    """A blank row is usually layout, but several together may be samples that were lost."""
    blank = np.diff(lines) - 1
    text = f"Skipped {counted(blank.sum(), 'blank row')} within the data of {layout.path.name}"
    if (blank >= 3).any():
        warn(
            f"{text}, {blank.max()} of them after line {lines[blank.argmax()]}. If they are lost "
            "samples, all later rows have moved up in time: fill them in to prevent that."
        )
    elif blank.any():
        layout.notes.append(f"{text}.")


def transposed(rows: list[Row], path: Path) -> list[Row]:
    """The columns of a grid as its rows, numbered from 1."""
    table = [cells for _, cells in rows if len(cells) > 1]
    if len(table) > MAX_CHANNELS:
        raise InputError(
            f"With --transpose, {path} has {len(table):,} channels or more, and the limit is "
            f"{MAX_CHANNELS:,}. Leave out --transpose if its rows are samples."
        )
    check_unpacked(path, 8 * len(table) * max(map(len, table), default=0), "Save it as .npy.")
    return list(filled_rows(enumerate(zip_longest(*table, fillvalue=""), 1)))


def parse_rows(
    body: list[Row], layout: TableLayout, decimal: str | None, restore: Restore | None = None
) -> Recording:
    """A recording of exactly these rows. `restore` makes a cell fit to be written again."""
    columns = list(zip_longest(*(cells for _, cells in body), fillvalue=""))
    columns += [("",) * len(body)] * (layout.width - len(columns))
    lines = np.array([line for line, _ in body])
    data, marks = parse_columns(
        columns, decimal, lambda row: f"line {lines[row]} of {layout.path}", layout.separator == ";"
    )
    text = {
        k: np.array(cells, dtype=object)
        for k, cells in enumerate(columns)
        if not (np.abs(data[:, k]) <= 2**53).all() or is_decorated(cells)
    }

    def as_written(k: int) -> Array:
        """A text file's numbers are always written again with a decimal point."""
        spell = restore or (with_point if marks[k] == "," else str)
        return np.array(list(map(spell, columns[k])), dtype=object)

    recording = from_columns("table", layout.path, data, layout.header, text, lines)
    return replace(recording, cells=lambda wanted: list(map(as_written, wanted)))


def from_rows(
    rows: list[Row],
    layout: TableLayout,
    options: ReadOptions,
    sheet: str = "",
    restore: Restore | None = None,
) -> Recording:
    """A recording from all the rows that are not blank, of a text file or of the `sheet`."""
    body = layout.body(rows)
    filled = np.array([line for line, _ in rows[layout.start :] if line <= body[-1][0]])
    # In a view, a blank row is a missing sample. In a timed one, that would still have its time.
    if options.join == "views" and not layout.timed:
        first = rows[layout.start - 1][0] + 1 if layout.start else 1
        body = sorted([*body, *((line, []) for line in set(range(first, filled[-1])) - {*filled})])
    else:
        _note_blank_rows(filled, layout)
    recording = parse_rows(body, layout, options.decimal, restore)
    keep = np.ones(len(body), bool)
    events = []
    masks = other_rows(recording)
    for reason, mask in masks.items():
        layout.note_skipped(list(compress(body, mask)), reason)
        keep &= ~mask
    if masks:
        places = zip(np.cumsum(keep), (cells for _, cells in body), strict=True)
        events = list(compress(places, masks.get(_EVENTS, ())))
        recording = parse_rows(list(compress(body, keep)), layout, options.decimal, restore)
    origin = SourceTable(layout.path, sheet, events, [f"the {_EVENTS}"] if events else [])
    return completed(recording, layout, origin)
