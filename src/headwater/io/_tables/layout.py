"""Find the table in a grid of cells: titles above it, its header, and notes below it.

A row that could be faulty data is read as data, so that its bad cell is reported.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from headwater.core.errors import InputError, counted, listing
from headwater.core.text import MISSING, unguard_cell
from headwater.core.validation import MAX_CHANNELS, check_shape
from headwater.io._clock import CLOCK
from headwater.io._names import plain_name, seconds_in
from headwater.io._tables.numbers import is_censored, is_number, value_of
from headwater.io.columns import TRANSPOSE_HINT

Row = tuple[int, list[str]]  # a line number, and its cells without blanks around or after them

_UNIT = re.compile(
    r"[(\[].*[)\]]|[µμumk]?(?:V|s|A|Hz|g|T|m|Pa)|\w+/\w+\^?\d?|\w*(?:volt|sec|second)s?|°C|%|a\.u\.|-|"
)
_FAULT = re.compile(
    r"#[A-Z/0]+[!?]?|err(?:or)?|over\w*|under\w*|ovf|ol|n\.?d\.?|bdl|b?lo[dq]|missing|invalid|fail\w*",
    re.IGNORECASE,
)
_SUMMARY = re.compile(
    r"(?:grand )?(?:totals?|sum|summe|mean|average|avg|gesamt|median|std|stdev|variance|minimum"
    r"|maximum|(?P<also_a_name>sd|sem|var|min|max|count))[.:]?",
    re.IGNORECASE,
)
_MOST_FOOTNOTES = 20
_MOST_DETAILS = 100
_SAMPLE_ROWS = 400
_INTEGER = re.compile(r"[+-]?[0-9]{1,15}")


@dataclass(frozen=True)
class Layout:
    header: list[str] | None
    heading: tuple[tuple[str, ...], ...]  # the header and the rows of units, as written
    start: int  # the index of the first row of data
    width: int
    numeric: list[int]  # the columns that are mostly numbers
    notes: list[str]
    warnings: list[str]


def tidy(cells: Sequence[str]) -> list[str]:
    stripped = list(map(str.strip, cells))
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _is_word(cell: str) -> bool:
    return not is_number(cell) and cell.casefold() not in MISSING


def _is_marked(cells: list[str]) -> bool:
    """Whether a row begins as comments do. Errors such as #DIV/0! are cells."""
    return cells[0][:1] in ("#", "%") and not _FAULT.fullmatch(cells[0])


def _lines(numbers: list[int]) -> str:
    return f"line{'s' if len(numbers) > 1 else ''} {listing(numbers, 6)}"


def mismatch(row: Row, width: int, path: Path) -> InputError:
    return InputError(
        f"Line {row[0]} of {path} has {counted(len(row[1]), 'field')} where the table has {width}. "
        "Make every row the same length, and quote fields that contain the separator; or give "
        "--delimiter or --header-row."
    )


class _Grid:
    """Rows, with the width and the numeric columns of those that are surely data."""

    def __init__(self, rows: list[Row], path: Path) -> None:
        self.rows, self.path = rows, path
        numbered = (cells for _, cells in rows if any(map(is_number, cells)))
        found = list(islice(numbered, _SAMPLE_ROWS))
        if sum(map(_is_marked, found)) == _SAMPLE_ROWS:  # a long preamble, or labels such as #12
            unmarked = (c for _, c in rows if not _is_marked(c) and any(map(is_number, c)))
            found += islice(unmarked, _SAMPLE_ROWS)
        found = [cells for cells in found if not _is_marked(cells)] or found
        if not found:
            raise InputError(
                f"{path} holds no rows of numbers. Check that it is the right file; a text table "
                "may need --delimiter or --encoding."
            )
        self.sample = found[len(found) // 2 :][: max(20_000 // len(found[-1]), 3)]
        self.width = Counter(map(len, self.sample)).most_common(1)[0][0]
        if self.width > MAX_CHANNELS:
            check_shape(len(rows), self.width, TRANSPOSE_HINT)
        self.numeric = [
            k
            for k in range(self.width)
            if 2 * sum(k < len(c) and is_number(c[k]) for c in self.sample) > len(self.sample)
        ]

    def measured(self, index: int) -> list[str]:
        """A row's cells in the numeric columns."""
        cells = self.rows[index][1]
        return [cells[k] for k in self.numeric if k < len(cells)]

    def could_name(self, index: int) -> bool:
        named, count = sum(map(bool, self.measured(index))), len(self.numeric)
        return len(self.rows[index][1]) >= self.width - 1 and named >= max(count - 1, min(count, 2))

    def is_names(self, index: int) -> bool:
        """Whether a row of the table's width has a word over every numeric column."""
        if index < 0 or len(self.rows[index][1]) < self.width:
            return False
        found = self.measured(index)[not self.rows[index][1][0] and 0 in self.numeric :]
        return all(_is_word(cell) and not is_censored(cell) for cell in found)

    def is_comment(self, index: int) -> bool:
        """Not if the mark begins a label, as in #12, beside a full row of numbers."""
        cells = self.rows[index][1]
        labelled = 0 not in self.numeric and len(cells) == self.width and cells[0][1:2] != " "
        return _is_marked(cells) and not (labelled and any(map(is_number, self.measured(index))))

    def is_data(self, index: int, under_names: bool) -> bool:
        """Whether a row is data, perhaps faulty. `under_names`: a header has come before it."""
        if self.is_comment(index):
            return False
        cells, found = self.rows[index][1], self.measured(index)
        numbers = [cell for cell in found if is_number(cell) or is_censored(cell)]
        words = sum(map(_is_word, found)) - sum(map(is_censored, found))
        if not numbers:
            gaps = all(cell.casefold() in MISSING or _FAULT.fullmatch(cell) for cell in found)
            dated = len(cells) == self.width and CLOCK.match(cells[0])
            return under_names and bool(dated or (gaps and not all(map(_UNIT.fullmatch, cells))))
        if under_names and len(cells) >= self.width:
            return True
        if words:  # data with a typo, unless the numbers are labels, as in time,400,410
            fractions = not all(map(_INTEGER.fullmatch, numbers))
            if len(cells) == self.width and self.is_typical(index) and not _counts_evenly(numbers):
                return True
            return fractions and (under_names or len(numbers) > words)
        return under_names or 2 * len(numbers) >= len(self.numeric) or not any(map(_is_word, cells))

    def is_typical(self, index: int) -> bool:
        """Whether most of a row's numbers are in or near the range of their columns."""
        cells, near = self.rows[index][1], []
        for k in self.numeric[:64]:
            if k < len(cells) and is_number(cells[k]):
                below = [value_of(c[k]) for c in self.sample if k < len(c) and is_number(c[k])]
                spread = max(below) - min(below)
                near.append(min(below) - spread <= value_of(cells[k]) <= max(below) + spread)
        return 2 * sum(near) > len(near)

    def first_data(self, after: int | None) -> int:
        """The first row of data below the header `after`, or else in the whole grid."""
        named, faulty = after is not None, None
        for index in range(0 if after is None else after + 1, len(self.rows)):
            if self.is_data(index, named):
                found = self.measured(index)
                sound = len(found) == len(self.numeric) and not any(map(_is_word, found))
                if sound or after is not None:
                    return index if faulty is None else faulty
                faulty = index if faulty is None else faulty
            elif self.is_names(index) and not _is_marked(self.rows[index][1]):
                named, faulty = True, None  # "Rate,250" above a header is a detail of the export
            if faulty is not None and index > faulty + _MOST_DETAILS:
                break
        return faulty or 0

    def numbers_as_header(self, index: int) -> tuple[bool, bool]:
        """Whether a first row of numbers is a header, as pandas' 0,1,2 is, and if that is sure."""
        cells = self.rows[index][1]
        labels = cells[1:] if not cells[0] else cells
        if len(labels) < 2 or not all(map(_INTEGER.fullmatch, labels)):
            return False, True
        numbers = [int(cell) for cell in labels]
        body = [cell for row in self.sample for cell in row[1:] if is_number(cell)]
        fractional = sum(not _INTEGER.fullmatch(cell) for cell in body) > 0.9 * len(body)
        if numbers == list(range(len(numbers))) and (len(numbers) > 2 or not cells[0]):
            return True, fractional or not cells[0] or not self.is_typical(index)
        if not fractional or min(numbers) < 0 or len(set(numbers)) < len(numbers):
            return False, True
        labelled = _counts_evenly(labels) or not self.is_typical(index)
        return labelled, labelled

    def header_above(self, start: int) -> int | None:
        """The last row above the data that names its columns, passing over rows of units."""

        def are_units(cells: list[str], above: list[str]) -> bool:
            repeats = len(set(cells)) < len(set(above)) == len(cells)
            return repeats or all(map(_UNIT.fullmatch, cells))

        found = [k for k in range(start) if self.could_name(k)]
        while len(found) > 1 and are_units(self.rows[found[-1]][1], self.rows[found[-2]][1]):
            found.pop()
        return found[-1] if found else None

    def header_at(self, index: int) -> list[str]:
        """A row as written, with a blank first if it is R's, which leaves row names unnamed."""
        cells = self.rows[index][1]
        if len(cells) != self.width - 1:
            return cells
        first = [row[0] for row in self.sample]
        counts = all(map(_INTEGER.fullmatch, first)) and first == sorted(set(first), key=int)
        if 0 in self.numeric and not counts:
            raise mismatch(self.rows[index], self.width, self.path)
        return ["", *cells]


def _counts_evenly(labels: list[str]) -> bool:
    whole = all(map(_INTEGER.fullmatch, labels))
    steps = set(np.diff([int(cell) for cell in labels]).tolist()) if whole else set()
    return (
        len(labels) >= 2
        and len(steps) == 1
        and (steps == {1} or (len(labels) > 2 and steps != {0}))
    )


def _guess(
    grid: _Grid, spaced: bool, notes: list[str], unsure: list[str]
) -> tuple[int | None, int]:
    """The indices of the header and of the first row of data."""
    rows, path, start = grid.rows, grid.path, grid.first_data(None)
    if not any(map(grid.is_names, range(max(start - 5, 0), start))):
        is_header, sure = grid.numbers_as_header(start)
        taken = f"The numbers on line {rows[start][0]} of {path.name} were taken for "
        if not sure:
            other = 0 if is_header else rows[start][0]
            taken += "a header" if is_header else "data"
            unsure.append(f"{taken}. If that is wrong, give --header-row {other}.")
        elif is_header:
            notes.append(f"{taken}a header.")
        start += is_header
    index = grid.header_above(start)
    if index is not None and spaced and len(rows[index][1]) > grid.width:
        if not _is_marked(rows[index][1]):
            raise mismatch(rows[index], grid.width, path)
        index = None
    above = rows[start - 1][1] if start and index is None else []
    if len(above) > 1 and all(map(_is_word, above)) and not _is_marked(above):
        raise mismatch(rows[start - 1], grid.width, path)
    if index and grid.is_names(index - 1) and rows[index - 1][0] + 1 == rows[index][0]:
        rival = rows[index - 1][1]
        if len(set(rival)) == len(rival) == grid.width > 2 and not _is_marked(rival):
            unsure.append(
                f"Line {rows[index][0]} of {path.name} was taken for the header, though the line "
                "above could be. Say which with --header-row."
            )
    return index, start


def _given(grid: _Grid, line: int) -> tuple[int | None, int]:
    rows = grid.rows
    if line == 0:
        full = (k for k, (_, cells) in enumerate(rows) if len(cells) >= grid.width)
        return None, min(grid.first_data(None), next(k for k in full if not grid.is_comment(k)))
    index = next((k for k, row in enumerate(rows) if row[0] == line), None)
    if index is None or index == len(rows) - 1:
        raise InputError(
            f"--header-row is {line}, but that line of {grid.path} is blank or has no data below "
            f"it. Lines count from 1, and the last is {rows[-1][0]}."
        )
    return index, max(grid.first_data(index), index + 1)


def _names(heading: list[list[str]]) -> list[str]:
    header = [unguard_cell(" ".join(cell.split())) for cell in heading[0]]
    for units in heading[1:]:  # a unit of time decides the sampling rate
        for k, (name, unit) in enumerate(zip(header, units, strict=False)):
            if seconds_in(unit) and len(plain_name(unit).split()) == 1 and not seconds_in(name):
                header[k] = f"{name} ({unit.strip('()[]')})"
    return header


def find_layout(rows: list[Row], path: Path, header_row: int | None, spaced: bool) -> Layout:
    """Work out where the data begin. `spaced` says that nothing but spaces part the cells."""
    grid = _Grid(rows, path)
    notes: list[str] = []
    unsure: list[str] = []
    index, start = (
        _guess(grid, spaced, notes, unsure) if header_row is None else _given(grid, header_row)
    )
    header, heading = None, []
    if index is not None:
        first, *rest = grid.header_at(index)
        # NumPy writes its header as a comment; "#" and "%CO2" are names.
        if len(first) > 1 and (
            first[0] == "#" or first[:2] == "% " or (spaced and first[0] == "%")
        ):
            first = first.lstrip("#% ")
        units = [c for _, c in rows[index + 1 : start] if len(c) > 1 and not _is_marked(c)]
        heading = [[first, *rest], *units]
        header = _names(heading)
    if skipped := [rows[k][0] for k in range(start) if k != index]:
        notes.append(f"Skipped {_lines(skipped)} of {path.name}, above the data.")
    width = max(grid.width, len(header or ()))
    return Layout(header, tuple(map(tuple, heading)), start, width, grid.numeric, notes, unsure)


def _is_footnote(cells: list[str], layout: Layout) -> bool:
    """Not a row of the table's width, nor one with a label and a number, which may be faulty."""
    if not any(map(_is_word, cells)) or any(_FAULT.fullmatch(c) or is_censored(c) for c in cells):
        return False
    if not any(map(is_number, cells)):
        labelled = 0 not in layout.numeric and len(cells) > 1
        return len(cells) < layout.width and not labelled
    return _is_word(cells[0]) and 0 in layout.numeric and 2 * len(cells) <= layout.width


def _footer(body: list[Row], layout: Layout, path: Path) -> tuple[int, list[str]]:
    """How many of the last rows are totals and footnotes, and any warning about that."""
    summaries = []
    count = 0
    for _, cells in body[:0:-1][:_MOST_FOOTNOTES]:
        summary = _SUMMARY.fullmatch(next(filter(None, cells)))
        if CLOCK.match(cells[0]) or not (summary or _is_footnote(cells, layout)):
            break
        count += 1
        if summary:
            summaries.append((count, summary))
    if len(summaries) == 1 and summaries[0][1]["also_a_name"] and 0 not in layout.numeric:
        place, summary = summaries[0]
        if not CLOCK.match(body[0][1][0]):
            return place - 1, [
                f"Line {body[-place][0]} of {path.name}, labelled {summary[0]!r}, was read as "
                "data. If it is a summary of the rows above, delete it."
            ]
    return count, []


def body_of(rows: list[Row], layout: Layout, path: Path) -> tuple[list[Row], list[str], list[str]]:
    """The rows of data, less comments, repeated headers, totals and footnotes; notes; warnings."""
    body = rows[layout.start :]
    count, unsure = _footer(body, layout, path)
    skipped = [line for line, _ in body[len(body) - count :]]
    headings = [*map(list, layout.heading), layout.header]
    kept = []
    for row in body[: len(body) - count]:
        cells = row[1]
        if cells in headings or (_is_marked(cells) and _is_remark(cells, layout)):
            skipped.append(row[0])
        elif len(cells) > layout.width and (
            layout.header or len(cells) > 2 * layout.width + 8 or is_number(cells[-1])
        ):
            raise mismatch(row, layout.width, path)
        else:
            kept.append(row)
    note = f"Skipped {_lines(sorted(skipped))} of {path.name}: headers, comments or totals."
    return kept, [note] if skipped else [], unsure


def _is_remark(cells: list[str], layout: Layout) -> bool:
    """Whether a marked row within the data is a comment, and not a label such as #12."""
    if not any(map(is_number, cells[1:])):
        return True
    labelled = 0 not in layout.numeric and cells[0][1:2] != " " and len(cells) < layout.width
    return len(cells) != layout.width and not labelled
