"""Excel workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
from openpyxl.worksheet.formula import ArrayFormula

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.storage.limits import check_unpacked
from headwater.core.text import printable
from headwater.io._tables.grid import from_grid
from headwater.io._tables.layout import Row
from headwater.io._tables.numbers import Typed, is_number
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

# Twice what Excel's sheets hold. A few bytes of a file can place a cell any distance down.
MAX_BLANK_ROWS = 2**21
# Each cell is a Python string until it is parsed, which takes more room than its XML.
_GROWTH = 2
_UNSAVED = "Open the workbook in a spreadsheet program and save it, which stores their values."


@dataclass(frozen=True)
class SourceSheet:
    path: Path
    title: str


def _cell(value: Any) -> str:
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
        return Typed(value.isoformat(timespec="microseconds"), value)
    return Typed(str(value).strip(), value)


def _restored(cells: Sequence[str], _: str) -> Array:
    def number(cell: str) -> float:
        return int(cell) if re.fullmatch(r"-?\d+", cell) else float(cell)

    return np.array([number(c) if c and type(c) is str else c for c in cells], dtype=object)


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[Any]:
    with warnings.catch_warnings(), path.open("rb") as handle:
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        yield openpyxl.load_workbook(handle, read_only=True, data_only=values)


def _filled_rows(sheet: Any, path: Path) -> dict[int, list[Any]]:
    """By their number, and without the blank cells at their ends."""
    sheet.reset_dimensions()  # some writers state a size that would cut the data short
    rows: dict[int, list[Any]] = {}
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


def _fill_in_formulas(rows: dict[int, list[Any]], path: Path, title: str) -> list[str]:
    """Put in each formula's saved value, and list the cells that have none."""
    formulas = {
        line: places
        for line, row in rows.items()
        if (places := [k for k, value in enumerate(row) if _is_formula(value)])
    }
    unsaved: list[str] = []
    if formulas:
        with _opened(path, values=True) as book:
            (sheet := book[title]).reset_dimensions()
            for line, row in enumerate(sheet.iter_rows(max_row=max(formulas)), 1):
                for k in formulas.get(line, ()):
                    if row[k].value is None and row[k].data_type == "n":
                        unsaved.append(row[k].coordinate)
                        rows[line][k] = getattr(rows[line][k], "text", rows[line][k])
                    else:
                        rows[line][k] = row[k].value
    return unsaved


def _is_formula(value: Any) -> bool:
    return isinstance(value, ArrayFormula) or (isinstance(value, str) and value[:1] == "=")


def _as_text(values: dict[int, list[Any]]) -> list[Row]:
    rows = []
    for line, row in values.items():
        cells = list(map(_cell, row))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((line, cells))
    margin = min((next(k for k, c in enumerate(cells) if c) for _, cells in rows), default=0)
    return [(line, cells[margin:]) for line, cells in rows] if margin else rows


def _has_numbers(rows: list[Row]) -> bool:
    return sum(any(map(is_number, cells)) for _, cells in rows[:400]) > 1


def read_excel(path: Path, options: ReadOptions) -> Recording:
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
        values = {name: _filled_rows(book[name], path) for name in wanted}
    unsaved = {name: _fill_in_formulas(rows, path, name) for name, rows in values.items()}
    sheets = {name: _as_text(values.pop(name)) for name in wanted}
    tables = [name for name, rows in sheets.items() if _has_numbers(rows)]
    if len(tables) > 1:
        raise InputError(
            f"{path} has numbers on the sheets {listing(map(repr, tables))}. "
            "Choose one with --variable."
        )
    title = (tables or [name for name in wanted if unsaved[name]] or wanted)[0]
    if cells := unsaved[title]:
        message = (
            f"{path} has {counted(len(cells), 'formula')} without a saved value, the first in "
            f"{cells[0]} of sheet {title!r}. {_UNSAVED}"
        )
        # A few are a row of totals; more are a column, which must not pass for text.
        if not tables or 2 * len({re.sub(r"\D", "", cell) for cell in cells}) > len(sheets[title]):
            raise InputError(message)
        warn(message)
    recording = from_grid(sheets[title], path, options, restore=_restored)
    return replace(recording, origins=(SourceSheet(path, title),))


def _append(sheet: Any, rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        value = value.value if isinstance(value, Typed) else value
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


def write_excel(path: Path, rows: Iterable[Sequence[Any]], origin: SourceSheet | None) -> None:
    """With the values of the other sheets, if the table came from a workbook."""
    book = openpyxl.Workbook(write_only=True)
    try:
        if origin is None:
            _append(book.create_sheet("Sheet1"), rows)
        else:
            with _opened(origin.path, values=True) as source:
                for sheet in source.worksheets:
                    sheet.reset_dimensions()
                    own = sheet.title == origin.title
                    _append(book.create_sheet(sheet.title), rows if own else sheet.values)
        with path.open("wb") as handle, zipfile.ZipFile(handle, "w", zipfile.ZIP_DEFLATED) as file:
            openpyxl.writer.excel.ExcelWriter(book, file).save()
    except BaseException:
        # Left to the garbage collector, each unfinished sheet would print a traceback.
        for sheet in book.worksheets:
            for stream in (sheet._rows, sheet._writer and sheet._writer.xf):
                with suppress(Exception):
                    stream.close()
        raise
