"""Excel workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
from openpyxl.worksheet._read_only import ReadOnlyWorksheet

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.storage.limits import check_unpacked
from headwater.core.text import printable
from headwater.io._numbers import is_number
from headwater.io._tables import SourceTable, from_rows, transposed
from headwater.io._tables.layout import Row, TableLayout, filled_rows
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

# Twice what Excel's sheets hold. A few bytes of a file can place a cell any distance down.
MAX_BLANK_ROWS = 2**21
# Each cell is a Python string until it is parsed, which takes more room than its XML.
_GROWTH = 2

Grid = dict[int, list[object]]  # a sheet's rows that are not blank, by their number


class _Typed(str):
    """A cell that is not a number, with the value that it is written again as."""

    value: object

    def __new__(cls, text: str, value: object = None) -> Self:
        cell = super().__new__(cls, text)
        cell.value = value
        return cell

    def strip(self, characters: str | None = None) -> Self:
        return self  # it was made without spaces, and must not become a plain string


def _cell(value: object) -> str:
    """A number's digits, or else text that remembers what it was."""
    if value is None:
        return ""
    if type(value) is float:
        # A fourth decimal keeps 1.234 from being read as thousands beside text such as 1,5.
        text = repr(value)
        return f"{text}0" if text[-4:-3] == "." and text[-3:].isdigit() else text
    if type(value) is int:
        return str(value)
    if isinstance(value, datetime.datetime | datetime.time):
        return _Typed(value.isoformat(timespec="microseconds"), value)
    return _Typed(str(value).strip(), value)


def _as_stored(cell: str) -> object:
    """Undo `_cell` for a number."""
    if not cell or isinstance(cell, _Typed):
        return cell
    return int(cell) if re.fullmatch(r"-?\d+", cell) else float(cell)


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[openpyxl.Workbook]:
    with warnings.catch_warnings(), path.open("rb") as handle:
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        yield openpyxl.load_workbook(handle, read_only=True, data_only=values)


def _grid(sheet: ReadOnlyWorksheet, path: Path) -> Grid:
    sheet.reset_dimensions()  # some writers state a size that would cut the data short
    rows: Grid = {}
    cells = blank = 0
    for line, row in enumerate(sheet.iter_rows(values_only=True), 1):
        cells, blank = cells + len(row), blank + row.count(None)
        if row.count(None) < len(row):
            rows[line] = list(row)
        elif line - len(rows) > MAX_BLANK_ROWS:
            raise InputError(
                f"Sheet {sheet.title!r} of {path} has {line - len(rows):,} or more blank rows, and "
                f"the limit is {MAX_BLANK_ROWS:,}. Copy the table to a new workbook."
            )
        if blank > 4 * MAX_BLANK_ROWS + 200 * (cells - blank):
            raise InputError(
                f"Sheet {sheet.title!r} of {path} has {blank:,} blank cells among its "
                f"{cells - blank:,} values, by row {line:,}. Copy the table to a new workbook."
            )
    return rows


def _fill_in_formulas(rows: Grid, path: Path, title: str) -> list[str]:
    """Put in each formula's saved value, and list the cells that have none.

    Programs that cannot calculate save nothing, or 0, and ask for a calculation on opening. In such
    a workbook, a column whose formulas all give 0 has no values.
    """
    formulas = {
        line: [k for k, value in enumerate(row) if str(getattr(value, "text", value))[:1] == "="]
        for line, row in rows.items()
    }
    if not any(formulas.values()):
        return []
    with zipfile.ZipFile(path) as archive:  # openpyxl reports this as set where it is absent
        uncalculated = re.search(rb'fullCalcOnLoad="[1t]', archive.read("xl/workbook.xml"))
    with _opened(path, values=True) as book:
        book[title].reset_dimensions()
        saved = [
            (line, k, row[k])
            for line, row in enumerate(book[title].iter_rows(max_row=max(formulas)), 1)
            for k in formulas.get(line, ())
        ]
    calculated = {k for _, k, cell in saved if cell.value or not uncalculated}
    unsaved = []
    for line, k, cell in saved:
        if cell.data_type == "n" and (cell.value is None or k not in calculated):
            unsaved.append(cell.coordinate)
            rows[line][k] = getattr(rows[line][k], "text", rows[line][k])
        else:
            rows[line][k] = cell.value
    return unsaved


def _without_values(cells: list[str], path: Path, title: str) -> str:
    return (
        f"{path} has {counted(len(cells), 'formula')} without a saved value, the first in "
        f"{cells[0]} of sheet {title!r}. Open the workbook in a spreadsheet program, recalculate "
        "and save it, which stores their values."
    )


def _as_text(grid: Grid) -> list[Row]:
    """Without the blank columns to the left of the table."""
    rows = list(filled_rows((line, list(map(_cell, row))) for line, row in grid.items()))
    margin = min((next(k for k, c in enumerate(cells) if c) for _, cells in rows), default=0)
    return [(line, cells[margin:]) for line, cells in rows]


def _has_numbers(rows: list[Row]) -> bool:
    return sum(any(map(is_number, cells)) for _, cells in rows[:400]) > 1


def read_excel(path: Path, options: ReadOptions) -> Recording:
    """The sheet that --variable names, or else the only one with numbers."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_unpacked(path, _GROWTH * size, "Save the table as .csv or .npy.")
    with _opened(path, values=False) as book:
        names = [sheet.title for sheet in book.worksheets]
        if options.variable is not None and options.variable not in names:
            raise InputError(
                f"{path} has no sheet {options.variable!r}, only {listing(map(repr, names))}."
                + suggestion(options.variable, names)
            )
        wanted = names if options.variable is None else [options.variable]
        values = {name: _grid(book[name], path) for name in wanted}
    unsaved = {name: _fill_in_formulas(rows, path, name) for name, rows in values.items()}
    sheets = {name: _as_text(values.pop(name)) for name in wanted}
    tables = [name for name, rows in sheets.items() if _has_numbers(rows)]
    if len(tables) > 1:
        raise InputError(
            f"{path} has numbers on the sheets {listing(map(repr, tables))}. "
            "Choose one with --variable."
        )
    longest = max(wanted, key=lambda name: len(sheets[name]))
    title = tables[0] if tables else longest
    rows = sheets[title]
    if unsaved[title]:
        # A few are a row of totals; more are a column, which must not pass for text.
        if 2 * len({re.sub(r"\D", "", cell) for cell in unsaved[title]}) > len(rows):
            raise InputError(_without_values(unsaved[title], path, title))
        warn(_without_values(unsaved[title], path, title))
    rows = transposed(rows, path) if options.transpose else rows
    layout = TableLayout(rows, path, options.header_row, spaced=False)
    recording = from_rows(rows, layout, options, sheet=title)

    def as_stored(wanted: Sequence[int]) -> list[Array]:
        return [np.array(list(map(_as_stored, c)), object) for c in recording.as_written(wanted)]

    return replace(recording, cells=as_stored)


def _append(book: openpyxl.Workbook, title: str, rows: Iterable[Sequence[object]]) -> None:
    """Add a sheet, in which text stays text and floats keep every digit."""
    sheet = book.create_sheet(title)

    def cell(value: object) -> object:
        value = value.value if isinstance(value, _Typed) else value
        if isinstance(value, float) and not np.isfinite(value):
            value = None if np.isnan(value) else str(value)
        if isinstance(value, int) and abs(value) > 2**53:
            value = str(value)
        if value == "" or not isinstance(value, str | float):
            return None if value == "" else value
        # openpyxl would make a formula of "=1", and round a float to 16 digits.
        kind, text = ("s", value) if isinstance(value, str) else ("n", repr(value))
        made = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(lambda m: printable(m[0]), text))
        made.data_type = kind
        return made

    for row in rows:
        sheet.append([cell(value) for value in row])


def _values(sheet: ReadOnlyWorksheet, path: Path) -> list[list[object]]:
    """Every row of a sheet, with a formula as its value; or, lacking one, as text."""
    grid = _grid(sheet, path)
    unsaved = _fill_in_formulas(grid, path, sheet.title)
    if unsaved:
        warn(f"{_without_values(unsaved, path, sheet.title)} They were written as text.")
    return [grid.get(line, []) for line in range(1, max(grid, default=0) + 1)]


def write_excel(path: Path, rows: Iterable[Sequence[object]], origin: SourceTable | None) -> None:
    """Write the rows, with the values of the other sheets if the table came from a workbook."""
    book = openpyxl.Workbook(write_only=True)
    try:
        if origin is None or origin.sheet is None:
            _append(book, "Sheet1", rows)
        else:
            with _opened(origin.path, values=False) as source:
                for sheet in source.worksheets:
                    read = sheet.title == origin.sheet
                    _append(book, sheet.title, rows if read else _values(sheet, origin.path))
        with path.open("wb") as handle, zipfile.ZipFile(handle, "w", zipfile.ZIP_DEFLATED) as file:
            openpyxl.writer.excel.ExcelWriter(book, file).save()
    except BaseException:
        # Left to the garbage collector, each unfinished sheet would print a traceback.
        for sheet in book.worksheets:
            for stream in (sheet._rows, sheet._writer and sheet._writer.xf):
                with suppress(Exception):
                    stream.close()
        raise
