"""Write a table as text or as a workbook, with its unfitted columns as they were."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headwater.core.arrays import Array, blocks_of, walk
from headwater.core.text import guard_cell
from headwater.io.recording import Recording

SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t", ".dat": "\t"}
_PLAIN = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.(\d+))?(?:[eE][+-]\d+)?")


def _heading(recording: Recording) -> list[list[str]]:
    rows = recording.heading or [recording.names] * recording.named
    width = len(recording.names)
    return [[*row, *[""] * (width - len(row))][:width] for row in rows]


def _blocks(recording: Recording, kept: dict[int, Array]) -> Iterator[list[Array]]:
    """The columns, a block of rows at a time, with each spelled one way throughout."""
    data = recording.data
    whole = np.ones(data.shape[1], bool)
    for block in blocks_of(data):
        whole &= ((np.abs(block) < 2**53) & (block == np.round(block))).all(axis=0)
    for rows in walk(data):
        columns = [kept[k][rows] if k in kept else data[rows, k] for k in range(data.shape[1])]
        yield [
            column.astype(np.int64) if whole[k] and column.dtype.kind in "fb" else column
            for k, column in enumerate(columns)
        ]


def _spelled(column: Array) -> Sequence[Any]:
    if column.dtype == object:
        return [guard_cell(cell) if isinstance(cell, str) else cell for cell in column]
    # As Python floats, float32 values would gain digits that they never had.
    cells = column.astype(str if column.dtype.itemsize < 8 else object).astype(object)
    if column.dtype.kind == "f":
        cells[np.isnan(column)] = ""
    return list(cells)


def write_text(path: Path, recording: Recording, separator: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as text:
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        writer.writerows([map(guard_cell, row) for row in _heading(recording)])
        for columns in _blocks(recording, recording.kept):
            writer.writerows(zip(*map(_spelled, columns), strict=True))


def _as_numbers(column: Array) -> Array:
    """A text file's column as numbers, unless its spelling says more, as in 007 or 1.10 and 1.1."""
    if column.dtype != object or any(type(cell) is not str for cell in column):
        return column
    found = [_PLAIN.fullmatch(cell) for cell in set(column) - {""}]
    decimals = [match[1] or "" for match in found if match]
    padded = any(len(digits) > 1 and digits.endswith("0") for digits in decimals)
    if len(decimals) < len(found) or (padded and len(set(map(len, decimals))) > 1):
        return column
    return np.array([float(cell) if cell else "" for cell in column], dtype=object)


def write_workbook(path: Path, recording: Recording) -> None:
    from headwater.io._tables.excel import SourceSheet, write_excel

    def rows() -> Iterator[Sequence[Any]]:
        yield from _heading(recording)
        kept = {k: _as_numbers(column) for k, column in recording.kept.items()}
        for columns in _blocks(recording, kept):
            yield from zip(*(column.tolist() for column in columns), strict=True)

    origin = recording.origins[0] if len(recording.origins) == 1 else None
    write_excel(path, rows(), origin if isinstance(origin, SourceSheet) else None)
