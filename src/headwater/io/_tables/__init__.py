"""Tables: from the cells of a text file or a sheet to a recording of their samples alone.

`layout` finds the rows of data by their spelling. Here their values are parsed, and then the rows
that only their values give away are taken out: counts under the header, events, and subtotals.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, warn
from headwater.core.missing import is_missing
from headwater.core.validation import MAX_CHANNELS
from headwater.io._numbers import is_decorated, is_word, parse_columns, with_point
from headwater.io._tables.layout import (
    SUMMARY,
    SUMMARY_OR_NAME,
    Row,
    TableLayout,
    filled_rows,
    on_lines,
)
from headwater.io.columns import from_columns, without_missing_codes
from headwater.io.options import ReadOptions
from headwater.io.recording import Cells, Recording

_TOTAL_LABEL = re.compile(rf"(?i)^(?:{SUMMARY})\b|\b(?:{SUMMARY}|{SUMMARY_OR_NAME})\W?$")
_SUBTOTAL = re.compile(r"(?i)^(?:sub-? ?total|zwischensumme)")
_MOST_WITH_TOTALS = 200_000  # rows; a longer table is a recording, not a report
_RATES_AGREE = 0.02  # more than a crystal drifts, or timestamps are rounded


@dataclass(frozen=True)
class SourceTable:
    """What writing a table again needs of its file."""

    path: Path
    sheet: str | None
    events: Sequence[tuple[int, Sequence[str]]]  # the sample that each precedes, and its cells

    @property
    def others(self) -> list[str]:
        return ["the rows of events"] if self.events else []


def _count_rows(head: Array, rows: int) -> int:
    """How many of a table's first rows give its number of `rows`, or a setting for each column.

    A setting, such as the start or the rate, is the same in every column and unlike the data.
    """
    if min(head.shape) < 2 or rows < 20:
        return 0
    low, high = np.fmin.reduce(head[3:]), np.fmax.reduce(head[3:])
    for row, values in enumerate(head[:3]):
        far = np.maximum(low - values, values - high) > 3 * (high - low)
        setting = np.ptp(values) == 0 < values[0] and (row > 0 or far.all())
        if not (setting or (np.abs(values - (rows - row - 1)) <= 1).all()):
            return row
    return 3


def _event_rows(recording: Recording, measured: list[int]) -> Array:
    """A mask of the rows that hold no measurement, and mark an event in a column kept for that.

    A row that is only blank is a missing sample.
    """
    blank = np.isnan(recording.data[:, measured]).all(axis=1)
    events = np.zeros_like(blank)
    if not blank.any() or blank.all():
        return events
    for k in set(range(len(recording.names))) - set(measured):
        cells = recording.text.get(k, recording.data[:, k])
        usual, times = Counter(cells[~blank]).most_common(1)[0]
        if times >= 0.9 * (~blank).sum():
            events[blank] |= [cell != usual and not is_missing(str(cell)) for cell in cells[blank]]
    if len(measured) > 2 and recording.having("time"):  # a time, and a message in place of values
        first, second = (recording.text[k][blank] for k in measured[:2])
        events[blank] |= np.array(list(map(is_word, first))) & (second == "")
    return events


def _summing_rows(values: Array, candidates: Array, labelled: bool) -> Array:
    """A mask of the candidates that are the sum, or the mean, of the rows above.

    Those rows are taken from the top or from an earlier total, as subtotals nest. A `labelled`
    candidate need only be near, to allow for rounding; any other must be exact.
    """
    mask, filled = np.zeros(len(values), bool), np.nan_to_num(values, posinf=0, neginf=0)
    near = 0.05 * np.median(np.abs(np.diff(filled, axis=0)), axis=0) if labelled else 0
    table = np.column_stack([filled, np.ones(len(values))])  # the ones count the rows
    above = np.cumsum(table, axis=0) - table
    of_totals, starts = above[0], [above[0]]
    for row in np.flatnonzero(candidates):
        blocks = above[row] - of_totals - np.array([starts[0], *starts[-100:]])
        sums, counts = blocks[:, :-1], np.maximum(blocks[:, -1:], 1)
        is_sum = np.isclose(sums, values[row], 0.01 if labelled else 1e-7, 0) & (sums != 0)
        is_mean = np.isclose(sums / counts, values[row], 1e-7, near) & (sums != 0)
        is_mean[1:-1] = False  # among so many blocks, some mean would be near by chance
        agreeing = 2 * (is_sum | is_mean).sum(axis=1) + (is_sum.any(axis=1) & labelled)
        mask[row] = agreeing.max() > np.count_nonzero(filled[row]) > 0
        if mask[row] or labelled:
            starts.append(above[row] - of_totals)
            of_totals = of_totals + table[row]
    return mask


def _labelled_totals(recording: Recording, values: Array) -> Array:
    """A mask of the rows with a label such as "North Total", if their values bear it out.

    They need to, since "total" may be a kind of surgery, and "average" a rating.
    """
    labelled, certain = np.zeros((2, len(values)), bool)
    for k, cells in recording.text.items():
        rows = pd.Series(cells).isin(list(filter(_TOTAL_LABEL.search, set(cells)))).to_numpy()
        labelled |= rows
        among_numbers = recording.roles[k] in ("signal", "time", "index")
        certain[rows] |= among_numbers or np.array(
            [bool(_SUBTOTAL.search(c)) for c in cells[rows]], bool
        )
    if not labelled.any() or len(values) < 3:
        return certain
    summing = _summing_rows(values, labelled, True)
    summing |= _summing_rows(values[::-1], labelled[::-1], True)[::-1]  # totals above their rows
    # A mean vouches for the standard deviation and the maximum next to it.
    run = np.cumsum(labelled & ~np.r_[False, labelled[:-1]]) * labelled
    borne_out = np.unique(run[summing])
    return certain | (np.isin(run, borne_out) & (2 * len(borne_out) >= run.max()))


def _unlabelled_totals(values: Array) -> Array:
    """A mask of the rows that are exact sums of those above, in any language or with no label."""
    values = values[:, [len(np.unique(column)) >= 30 for column in values.T]]
    candidates = np.zeros(len(values), bool)
    if values.shape[1] > 1:
        sizes = np.abs(values)
        candidates[3:] = (sizes[3:] >= sizes[:-3] + sizes[1:-2] + sizes[2:-1]).mean(axis=1) > 0.5
        candidates[-1] = True
    totals = _summing_rows(values, candidates, False) if candidates.any() else candidates
    # One agreement within the table could be chance.
    return totals & (totals[-1] or totals.sum() > 1)


def _keep_rows(recording: Recording, layout: TableLayout, lines: Array, keep: Array) -> Recording:
    """The table with only these rows, and with its columns' roles found anew."""
    text = {k: cells[keep] for k, cells in recording.text.items()}
    return replace(
        from_columns("table", layout.path, recording.data[keep], layout.header, text, lines[keep]),
        cells=lambda wanted: [cells[keep] for cells in recording.as_written(wanted)],
    )


def _with_stated_rate(recording: Recording, rate: float) -> Recording:
    """With the rate that the header states, unless a sound time column shows it to be out of date.

    Times that often jump are those at which packets of samples arrived, and times that are far off
    are in another unit than was assumed.
    """
    stated = replace(recording, rate=rate, rate_source="the file's header")
    ratio = (recording.rate or rate) / rate
    if abs(ratio - 1) <= _RATES_AGREE:
        return stated
    sound = len(recording.starts) <= 3 and 1 / 50 < ratio < 50
    chosen = recording if sound else replace(stated, starts=(0,))
    warn(
        f"The header of {recording.paths[0].name} says {rate:g} Hz, and its time column gives "
        f"{recording.rate:g} Hz. If it is not {chosen.rate:g} Hz, give --rate."
    )
    return chosen


def from_values(
    layout: TableLayout,
    data: Array,
    text: dict[int, Array],
    lines: Array,
    cells: Cells,
    sheet: str | None = None,
) -> Recording:
    """A recording of the rows of a parsed table that are samples. See `Recording` for the parts."""
    path, notes = layout.path, layout.notes
    recording = replace(from_columns("table", path, data, layout.header, text, lines), cells=cells)
    signals = recording.having("signal")
    measured = [k for k in signals if k not in text or np.isnan(data[:, k]).mean() < 0.9]
    counts, events, totals = np.zeros((3, len(data)), bool)
    if measured:
        counts[: _count_rows(data[:1000, measured], len(data))] = True
        events = _event_rows(recording, measured)
    if measured and len(data) <= _MOST_WITH_TOTALS:
        values = np.where(counts[:, None], np.nan, data[:, measured[:50]])
        totals = _labelled_totals(recording, values)
        if totals.sum() < 2:
            totals |= _unlabelled_totals(values)
    if layout.doubtful_footer and not totals[-1]:
        warn(
            f"The last row of {path.name} is labelled like a summary, and was read as data. If it "
            "does sum up the rows above, delete it."
        )
    reasons = {"counts or settings": counts, "events without values": events, "totals": totals}
    for reason, mask in reasons.items():
        if mask.any():
            notes.append(f"Skipped {on_lines(lines[mask].tolist())} of {path.name}: {reason}.")
    keep, kept_events = ~(counts | events | totals), []
    if events.any():
        rows = zip(*(column[events] for column in cells(range(data.shape[1]))), strict=True)
        kept_events = list(zip(np.cumsum(keep)[events].tolist(), rows, strict=True))
    if keep.any() and not keep.all():
        recording = _keep_rows(recording, layout, lines, keep)
    recording = replace(
        without_missing_codes(replace(recording, notes=(*notes, *recording.notes))),
        heading=layout.heading,
        origins=(SourceTable(path, sheet, kept_events),),
    )
    return _with_stated_rate(recording, layout.rate) if layout.rate else recording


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
    longest = max(map(len, table), default=0)
    if longest * len(table) > 20 * sum(map(len, table)) + 10**6:
        raise InputError(f"The rows of {path} differ in length. Give each channel all its samples.")
    return list(filled_rows(enumerate(zip_longest(*table, fillvalue=""), 1)))


def parse_rows(
    body: list[Row], layout: TableLayout, options: ReadOptions, semicolons: bool
) -> tuple[list[Sequence[str]], Array, list[str]]:
    """The rows' cells by column, their values, and each column's decimal mark."""
    columns: list[Sequence[str]] = list(zip_longest(*(cells for _, cells in body), fillvalue=""))
    columns += [("",) * len(body)] * (layout.width - len(columns))

    def place(row: int) -> str:
        return f"line {body[row][0]} of {layout.path}"

    return columns, *parse_columns(columns, options.decimal, place, semicolons)


def from_rows(
    rows: list[Row],
    layout: TableLayout,
    options: ReadOptions,
    semicolons: bool = False,
    sheet: str | None = None,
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
    columns, data, marks = parse_rows(body, layout, options, semicolons)
    text = {
        k: np.array(cells, dtype=object)
        for k, cells in enumerate(columns)
        if not (np.abs(data[:, k]) <= 2**53).all() or is_decorated(cells)
    }

    def as_written(wanted: Sequence[int]) -> list[Array]:
        """A text file's numbers are always written again with a decimal point."""
        commas = [mark == "," and not sheet for mark in marks]
        spelled = (list(map(with_point, columns[k])) if commas[k] else columns[k] for k in wanted)
        return [np.array(cells, dtype=object) for cells in spelled]

    return from_values(layout, data, text, np.array([line for line, _ in body]), as_written, sheet)
