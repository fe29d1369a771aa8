"""Excel workbooks."""

import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
from openpyxl.worksheet._read_only import ReadOnlyWorksheet

from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.storage.limits import check_unpacked
from headwater.core.text import printable
from headwater.io._numbers import is_number
from headwater.io._tables import SourceTable, from_rows, transposed
from headwater.io._tables.layout import TableLayout, filled_rows
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

# Twice what Excel's sheets hold. A few bytes of a file can place a cell any distance down.
MAX_BLANK_ROWS = 2**21
_CELLS_IN_A_BLANK_ROW = 64  # a cell far to the right is as cheap to place
# Each cell is a Python string until it is parsed, which takes more room than its XML.
_GROWTH = 2

Grid = dict[int, list[object]]  # a sheet's rows that are not blank, by their number


class _Typed(str):
    """A cell that is not a number, with the value that it is written again as."""

    value: object

    def strip(self, characters: str | None = None) -> Self:
        return self  # it was made without spaces, and must not become a plain string


def _cell(value: object) -> str:
    """A number's digits, or else text that remembers what it was."""
    if value is None:
        return ""
    if type(value) in (int, float):
        # A fourth decimal keeps 1.234 from being read as thousands beside text such as 1,5.
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(value))
    cell = _Typed(str(value).strip())
    cell.value = value
    return cell


def _as_stored(cell: str) -> object:
    """Undo `_cell` for a number."""
    return json.loads(cell) if cell and type(cell) is str else cell


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[openpyxl.Workbook]:
    with warnings.catch_warnings(), path.open("rb") as handle:
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        yield openpyxl.load_workbook(handle, read_only=True, data_only=values)


def _grid(sheet: ReadOnlyWorksheet, path: Path) -> Grid:
    sheet.reset_dimensions()  # some writers state a size that would cut the data short
    rows = Grid()
    blank = 0
    for line, row in enumerate(sheet.iter_rows(values_only=True), 1):
        if row.count(None) < len(row):
            rows[line] = [getattr(value, "text", value) for value in row]  # of an array formula
        blank += (line not in rows) + row.count(None) // _CELLS_IN_A_BLANK_ROW
        if blank > MAX_BLANK_ROWS:
            raise InputError(
                f"Sheet {sheet.title!r} of {path} has the cells of {blank:,} or more blank rows, "
                f"and the limit is {MAX_BLANK_ROWS:,}. Copy the table to a new workbook."
            )
    return rows


def _fill_in_formulas(grid: Grid, path: Path, title: str, most_unsaved: float) -> None:
    """Put in each formula's saved value. One that has none stays as text, with a warning.

    Programs that cannot calculate save nothing, or 0, and ask for a calculation on opening. In such
    a workbook, a column whose formulas all give 0 has no values. The sheet is refused if more than
    `most_unsaved` rows lack some.
    """
    if not any(str(value).startswith("=") for row in grid.values() for value in row):
        return
    with zipfile.ZipFile(path) as archive:  # openpyxl reports this as set where it is absent
        uncalculated = re.search(rb'fullCalcOnLoad="[1t]', archive.read("xl/workbook.xml"))
    with _opened(path, values=True) as book:
        book[title].reset_dimensions()
        saved = [
            (line, k, row[k])
            for line, row in enumerate(book[title].iter_rows(), 1)
            for k, value in enumerate(grid.get(line, ()))
            if str(value).startswith("=")
        ]
    calculated = {k for _, k, cell in saved if cell.value or not uncalculated}
    unsaved = []
    for line, k, cell in saved:
        if cell.data_type == "n" and (cell.value is None or k not in calculated):
            unsaved.append(cell)
        else:
            grid[line][k] = cell.value
    if unsaved:
        message = (
            f"{path} has {counted(len(unsaved), 'formula')} without a saved value, the first in "
            f"{unsaved[0].coordinate} of sheet {title!r}. Open the workbook in a spreadsheet "
            "program, recalculate and save it, which stores their values."
        )
        if len({cell.row for cell in unsaved}) > most_unsaved:
            raise InputError(message)
        warn(message)


def _has_numbers(grid: Grid) -> bool:
    """Whether several rows hold a number or a formula."""
    rows = (map(str, row) for row in islice(grid.values(), 400))
    return sum(any(is_number(cell) or cell[:1] == "=" for cell in row) for row in rows) > 1


def read_excel(path: Path, options: ReadOptions) -> Recording:
    """The sheet that --variable names, or else the only one with numbers, or else the longest."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_unpacked(path, _GROWTH * size, "Save the table as .csv or .npy.")
    with _opened(path, values=False) as book:
        names = [sheet.title for sheet in book.worksheets]
        grids = {
            name: _grid(book[name], path) for name in names if options.variable in (None, name)
        }
    tables = [name for name, grid in grids.items() if _has_numbers(grid)]
    if len(tables) > 1 or not grids:
        raise InputError(
            f"{path} has the sheets {listing(map(repr, tables or names))}. Choose one of those "
            "with --variable." + suggestion(options.variable or "", names)
        )
    title = max(tables or grids, key=lambda name: len(grids[name]))
    # A few unsaved formulas are totals. More are a column, which must not pass for text.
    _fill_in_formulas(grids[title], path, title, len(grids[title]) / 2)
    rows = list(filled_rows((line, list(map(_cell, row))) for line, row in grids[title].items()))
    margin = min((next(k for k, c in enumerate(cells) if c) for _, cells in rows), default=0)
    rows = [(line, cells[margin:]) for line, cells in rows]
    rows = transposed(rows, path) if options.transpose else rows
    layout = TableLayout(rows, path, options.header_row, separator="")
    return from_rows(rows, layout, options, title, _as_stored)


def _append(book: openpyxl.Workbook, title: str, rows: Iterable[Sequence[object]]) -> None:
    """Add a sheet, in which text stays text and floats keep every digit."""
    sheet = book.create_sheet(title)

    def cell(value: object) -> object:
        value = value.value if isinstance(value, _Typed) else value
        if value == "" or value != value:  # blank, or NaN
            return None
        if value in (np.inf, -np.inf) or (isinstance(value, int) and abs(value) > 2**53):
            value = str(value)
        if not isinstance(value, str | float):
            return value
        # openpyxl would make a formula of "=1", and round a float to 16 digits.
        kind, text = ("s", value) if isinstance(value, str) else ("n", repr(value))
        made = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(lambda m: printable(m[0]), text))
        made.data_type = kind
        return made

    for row in rows:
        sheet.append([cell(value) for value in row])


def write_excel(path: Path, rows: Iterable[Sequence[object]], origin: SourceTable) -> None:
    """Write the rows, with the values of the other sheets if the table came from a workbook."""
    sheets = {"Sheet1": rows}
    if origin.sheet:
        with _opened(origin.path, values=False) as source:
            sheets = dict.fromkeys((sheet.title for sheet in source.worksheets), rows)
            for title in sheets.keys() - {origin.sheet}:
                grid = _grid(source[title], origin.path)
                _fill_in_formulas(grid, origin.path, title, np.inf)
                sheets[title] = [grid.get(line + 1, []) for line in range(max(grid, default=0))]
    book = openpyxl.Workbook(write_only=True)
    try:
        for title, content in sheets.items():
            _append(book, title, content)
        with path.open("wb") as handle, zipfile.ZipFile(handle, "w", zipfile.ZIP_DEFLATED) as file:
            openpyxl.writer.excel.ExcelWriter(book, file).save()
    except BaseException:
        # Left to the garbage collector, each unfinished sheet would print a traceback.
        for sheet in book.worksheets:
            for stream in (sheet._rows, sheet._writer and sheet._writer.xf):
                with suppress(Exception):
                    stream.close()
        raise
