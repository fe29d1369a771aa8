"""A recording from the cells of a text file or a sheet."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, warn
from headwater.core.validation import MAX_CHANNELS
from headwater.io._tables.layout import Layout, Row, body_of, find_layout
from headwater.io._tables.numbers import is_decorated, parse_columns, with_point
from headwater.io.columns import from_columns, warn_of_numbers_as_header
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording


def warn_of_gaps(lines: Array, path: Path) -> list[str]:
    """A blank row is usually layout, but several together may be samples that were lost."""
    blank = np.diff(lines) - 1
    if not blank.any():
        return []
    text = f"Skipped {counted(int(blank.sum()), 'blank row')} within the data of {path.name}"
    if blank.max() < 3:
        return [f"{text}."]
    warn(
        f"{text}, {blank.max()} of them after line {lines[blank.argmax()]}. If they are lost "
        "samples, all later rows have moved up in time: fill them in to prevent that."
    )
    return []


def _with_blanks(recording: Recording, lines: Array, blank: Array) -> Recording:
    """Put the blank lines back as rows, so that those after them keep their place in time."""
    places = np.searchsorted(lines, blank)
    return replace(
        recording,
        data=np.insert(recording.data.astype(np.float64), places, np.nan, axis=0),
        text={k: np.insert(cells, places, "") for k, cells in recording.text.items()},
        lines=np.insert(lines, places, blank),
        cells=lambda columns: [np.insert(c, places, "") for c in recording.as_written(columns)],
    )


def transposed(rows: list[Row], path: Path) -> list[Row]:
    table = [cells for _, cells in rows if len(cells) > 1]
    if len(table) > MAX_CHANNELS:
        raise InputError(
            f"With --transpose, {path} has {len(table):,} channels or more, and the limit is "
            f"{MAX_CHANNELS:,}. Leave out --transpose if its rows are samples."
        )
    longest = max(map(len, table), default=0)
    if longest * len(table) > 20 * sum(map(len, table)) + 10**6:
        raise InputError(f"The rows of {path} differ in length. Give each channel all its samples.")
    flipped = []
    for line, column in enumerate(zip_longest(*table, fillvalue=""), 1):
        cells = list(column)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            flipped.append((line, cells))
    return flipped


def respelled(cells: Sequence[str], mark: str) -> Array:
    """A column as it is written again, where numbers always have a decimal point."""
    return np.array(cells if mark == "." else list(map(with_point, cells)), dtype=object)


def assembled(
    data: Array,
    text: dict[int, Array],
    lines: Array,
    layout: Layout,
    path: Path,
    options: ReadOptions,
) -> Recording:
    for message in layout.warnings:
        warn(message)
    recording = from_columns("table", path, data, layout.header, text, lines, layout.notes)
    if layout.header is None and options.header_row is None and not layout.warnings:
        warn_of_numbers_as_header(recording)
    return replace(recording, heading=layout.heading)


def from_grid(
    rows: list[Row],
    path: Path,
    options: ReadOptions,
    separator: str = "",
    restore: Callable[[Sequence[str], str], Array] = respelled,
) -> Recording:
    """From the rows that are not blank. `restore` makes a column fit to be written again."""
    if options.transpose:
        rows = transposed(rows, path)
    layout = find_layout(rows, path, options.header_row, separator == " ")
    as_view = options.join == "views"
    body, notes, unsure = body_of(rows, layout, path)
    if not body:
        raise InputError(f"{path} has a header but no rows of data.")
    lines = np.array([line for line, _ in body])
    if not as_view:
        filled = np.array([line for line, _ in rows[layout.start :] if line <= lines[-1]])
        notes = [*warn_of_gaps(filled, path), *notes]
    columns = list(zip_longest(*(cells for _, cells in body), fillvalue=""))
    columns += [("",) * len(body)] * (layout.width - len(columns))
    data, marks = parse_columns(
        columns, options.decimal, lambda row: f"line {lines[row]} of {path}", separator == ";"
    )
    text = {
        k: np.array(cells, dtype=object)
        for k, cells in enumerate(columns)
        if np.isnan(data[:, k]).any() or np.abs(data[:, k]).max() > 2**53 or is_decorated(cells)
    }
    layout = replace(layout, notes=layout.notes + notes, warnings=layout.warnings + unsure)
    recording = replace(
        assembled(data, text, lines, layout, path, options),
        cells=lambda wanted: [restore(columns[k], marks[k]) for k in wanted],
    )
    if not as_view or recording.having("time"):  # a missing sample would still have its time
        return recording
    first = rows[layout.start - 1][0] + 1 if layout.start else 1
    return _with_blanks(
        recording, lines, np.setdiff1d(range(first, lines[-1]), [n for n, _ in rows])
    )
