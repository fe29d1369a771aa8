"""A recording as read from files: every column, with the part that each one plays."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.result import Notes
from headwater.core.storage.scratch import by_rows
from headwater.core.validation import check_finite, is_missing

Kind = Literal["table", "array", "audio", "eeg"]
Role = Literal[
    "signal",
    "time",
    "index",
    "trigger",
    "text",
    "empty",
    "EOG",
    "ECG",
    "bad",
    "other",
    "not chosen",
]
# From positions to those columns as the file has them. They are fetched only to be written.
Cells = Callable[[Sequence[int]], list[Array]]


@dataclass(frozen=True)
class Recording:
    """Every column of one or several files, and what is needed to write them again.

    Attributes
    ----------
    data : ndarray of shape (rows, columns)
        NaN where a cell is not a number.
    names, roles : tuple of length columns
        Only columns whose role is "signal" are fitted.
    named : bool
        Whether the names come from the file.
    starts, runs : tuple of int
        The first row of each unbroken stretch or epoch, and of each file.
    usable : ndarray of shape (rows,) or None
        A mask of the rows outside BAD annotations.
    """

    kind: Kind
    paths: tuple[Path, ...]
    data: Array
    names: tuple[str, ...]
    roles: tuple[Role, ...]
    named: bool
    text: dict[int, Array] = field(default_factory=dict)  # columns that are not all numbers
    lines: Array | None = None  # each row's number in its file
    rate: float | None = None
    rate_source: str = ""
    starts: tuple[int, ...] = (0,)
    runs: tuple[int, ...] = (0,)
    usable: Array | None = None
    native: Any = None  # the MNE object
    notes: Notes = ()
    doubts: dict[int, str] = field(default_factory=dict)  # why a column's role is a mere guess
    missing_codes: dict[int, float] = field(default_factory=dict)  # such as -999; NaN in `data`
    heading: Sequence[Sequence[str]] = ()  # a table's header and rows of units, as written
    cells: Cells | None = None  # None if `data` and `text` hold them exactly
    origins: tuple[Any, ...] = ()  # for each file, what its format's writer needs to keep the rest
    kept: dict[int, Array] = field(default_factory=dict)  # columns to write from these, not `data`
    labels: tuple[str, list[str]] | None = None  # a heading and a name for each row, if given

    def noting(self, *notes: str) -> Self:
        """The recording with further remarks on how it was read."""
        return replace(self, notes=(*self.notes, *notes))

    def place(self, row: int) -> str:
        """A row as the user can find it: 'line 7' of a table, 'row 6' of an array."""
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def having(self, *roles: Role) -> list[int]:
        """The positions of the columns with any of these roles."""
        return [k for k, role in enumerate(self.roles) if role in roles]

    def with_role(self, role: Role, columns: Container[int]) -> Self:
        """The recording with this role for these columns."""
        roles = tuple(role if k in columns else old for k, old in enumerate(self.roles))
        return replace(self, roles=roles)

    def values(self, columns: list[int]) -> Array:
        """These columns, which must be finite outside BAD spans; no copy if they are all."""
        values = self.data
        if columns != list(range(len(self.names))):
            values = by_rows(lambda rows: rows[:, columns], values)

        def cell_place(row: int, k: int) -> str:
            column = columns[k]
            where = self.place(row)
            where += f", column {self.names[column]!r}" if self.named else f", column {column}"
            where += f" of {self.paths[0]}" if len(self.paths) == 1 else ""
            cell = self.text[column][row] if column in self.text else ""
            if not is_missing(cell) and np.isnan(values[row, k]):
                header = " If it is part of the header, give --header-row." if row < 3 else ""
                raise InputError(
                    f"{cell[:40]!r} at {where} is not a number. Correct it, or leave the column "
                    f"out with --columns.{header}"
                )
            if cell:
                where += f", written {cell!r}"
            elif column in self.missing_codes:
                where += f", where the code {self.missing_codes[column]:g} marks missing values"
            return where

        check_finite(values, cell_place, self.usable)
        return values

    def as_written(self, columns: Sequence[int]) -> list[Array]:
        """These columns as the file has them: a table's own spelling, or an array's own type."""
        if self.cells is None or not columns:
            return [self.text.get(k, self.data[:, k]) for k in columns]
        return self.cells(columns)

    def pieces(self) -> list[slice]:
        """The unbroken stretches of usable rows."""
        cuts = {*self.starts, len(self.data)}
        if self.usable is not None:
            cuts.update((np.flatnonzero(np.diff(self.usable)) + 1).tolist())
        stretches = [slice(start, stop) for start, stop in pairwise(sorted(cuts))]
        return [piece for piece in stretches if self.usable is None or self.usable[piece.start]]
