"""Find the table in a grid of cells: what lies above it, its header, and remarks among its rows.

The rules know no program by name. Most rows that hold numbers have one shape, and the data begin at
the first row of that shape. The header is the nearest row above that holds names rather than units.
A row that could be faulty data is read as data, so that its bad cell is reported.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from statistics import mode

import numpy as np

from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.text import plain_name, unguard_cell
from headwater.core.validation import MAX_CHANNELS, is_missing
from headwater.io._clock import CLOCK, seconds_in, stated_rate
from headwater.io._numbers import FAULT, is_number, is_word, unit_after, value_of

Row = tuple[int, list[str]]  # a line number, and its cells without blanks around or after them

_UNIT = re.compile(
    r"[(\[{].*[)\]}]|[-=]*|1|"
    r"[nµμumck]?(?:V|s|A|Hz|g|T|m|Pa|N|Nm|W|J|L|S|mol|Ω)|[\w°%^]+/[\w^²³/]+|°[CF]?|%|"
    r"(?i:\w*(?:volt|sec|second|meter|metre|ohm)s?|deg\w*(?: ?[cf])?|a\.u\.|mmHg|[br]pm|ppm|dB|bar"
    r"|counts|min|rad|years)"
)
# Patterns for the label of a row that sums up others. The second could also name a sample.
SUMMARY = (
    r"(?:grand |sub-? ?|zwischen|gesamt)?(?:total[es]?|sum|summe|ergebnis)|gesamt|mean|average|avg"
    r"|mittelwert|median|std|stdev|variance|minimum|maximum"
)
SUMMARY_OR_NAME = r"sd|sem|var|min|max|count"
_FOOTER_LABEL = re.compile(rf"(?i)(?:{SUMMARY}|{SUMMARY_OR_NAME})[.:]?")
# What else pandas' describe() writes between "count" or "min" and "max". Elsewhere, 25% is a dose.
_DESCRIBE_LABEL = re.compile(r"[\d.]+%|unique|top|freq")
_REMARK = re.compile(r"\D{3}")  # unlike a date, or a state such as 3+
_MOST_FOOTNOTES = 20
_ROWS_EXAMINED = 1000
_CELLS_EXAMINED = 20_000


def tidy(cells: Sequence[str]) -> list[str]:
    """Without spaces around the cells, or blank cells at the end."""
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def filled_rows(rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Row]:
    """The numbered rows that are not blank, made `tidy`."""
    tidied = ((line, tidy(cells)) for line, cells in rows)
    return (row for row in tidied if row[1])


def _is_marked(cells: list[str]) -> bool:
    """Whether a row begins as comments do. Errors such as #DIV/0! are cells."""
    return cells[0][:1] in ("#", "%") and not FAULT.fullmatch(cells[0]) and not is_missing(cells[0])


def _count_names(cells: list[str]) -> int:
    """How many different cells could name a column, unlike units, quantities and dates."""
    return sum(
        is_word(cell) and not (_UNIT.fullmatch(cell) or unit_after(cell) or CLOCK.match(cell))
        for cell in {cell.strip("'") for cell in cells}
        if not cell.endswith("=")
    )


class TableLayout:
    """Where a table's data begin, and what the rows above them say.

    Parameters
    ----------
    rows : iterable of Row
        Those that are not blank. Only as many are taken as show the table's shape.
    path : Path
    header_row : int or None
        The header's line, if the user gave it; 0 for no header.
    separator : str
        What parted the cells; empty for a sheet.

    Attributes
    ----------
    head : list of Row
        The rows that were taken.
    start : int
        The position of the first row of data among them.
    width : int
    header : list of str or None
    heading : list of list of str
        The header and the rows of units below it, as written.
    rate : float or None
        The sampling rate that a line above the data states.
    notes : list of str
    """

    width: int

    def __init__(
        self, rows: Iterable[Row], path: Path, header_row: int | None, separator: str
    ) -> None:
        self.path = path
        self.separator = separator
        self.notes: list[str] = []
        self._find_shape(rows, header_row or 0)
        at, self.start = self._guess_header() if header_row is None else self._given(header_row)
        self.heading = [] if at is None else self._heading(at)
        self.header = _column_names(self.heading) if self.heading else None
        self.width = max(self.width, len(self.header or ()))
        skipped = [row for k, row in enumerate(self.head[: self.start]) if k != at]
        self.rate = next(filter(None, (stated_rate(" ".join(cells)) for _, cells in skipped)), None)
        self.note_skipped(skipped, "above the data")

    def _find_shape(self, rows: Iterable[Row], header_line: int) -> None:
        """Find the width and the numeric columns of rows that are surely data."""
        self.head: list[Row] = []
        numbered = []
        for line, cells in rows:
            self.head.append((line, cells))
            if len(cells) > MAX_CHANNELS and is_number(cells[-1]) and self.head[1:]:
                raise InputError(
                    f"Line {line} of {self.path} has {len(cells):,} fields, and the limit is "
                    f"{MAX_CHANNELS:,} channels. If its rows are channels, add --transpose."
                )
            if line > header_line and any(map(is_number, cells)) and not _is_marked(cells):
                numbered.append(cells)
            if len(numbered) == _ROWS_EXAMINED:
                break
        divided = [cells for _, cells in self.head if len(cells) > 1]
        # Few such rows mean a table of words, or one with labels such as #12.
        usual = divided if len(divided) > max(10 * len(numbered), 2) else numbered
        if not usual:
            raise self._empty()
        sample = usual[len(usual) // 2 :][: max(_CELLS_EXAMINED // len(usual[-1]), 3)]
        self.width = mode(map(len, sample))
        columns = list(zip_longest(*sample, fillvalue=""))[: self.width]
        self.numeric = [k for k, c in enumerate(columns) if 2 * sum(map(is_number, c)) > len(c)]
        # The first column holds times or row numbers, or else perhaps the rows' labels.
        rising = np.sum(np.diff(list(map(value_of, columns[0]))) > 0)
        self.timed = bool(CLOCK.match(sample[0][0])) or rising > 0.9 * max(len(sample) - 1, 3)
        self.labelled = not self.timed and 0 not in self.numeric and any(columns[0])

    def note_skipped(self, rows: Sequence[Row], reason: str) -> None:
        """List these rows, if there are any, in the notes."""
        if rows:
            lines = listing(sorted(dict(rows)), 6)
            self.notes.append(
                f"Skipped {'lines' if rows[1:] else 'line'} {lines} of {self.path.name}: {reason}."
            )

    def _empty(self) -> InputError:
        return InputError(
            f"{self.path} holds no rows of data. Check that it is the right file; a text table may "
            "need --delimiter or --encoding."
        )

    def _measured(self, cells: list[str]) -> list[str]:
        """A row's cells in the numeric columns."""
        return [cells[k] for k in self.numeric if k < len(cells)]

    def _mismatch(self, row: Row) -> InputError:
        return InputError(
            f"Line {row[0]} of {self.path} has {counted(len(row[1]), 'field')} where the table has "
            f"{self.width}. Make every row the same length, and quote fields that contain the "
            "separator; or give --delimiter or --header-row."
        )

    def _is_comment(self, cells: list[str]) -> bool:
        """Not if the mark begins a label, as in #12, with other cells beside it."""
        label = self.labelled and cells[0][1:2] != " " and 1 < len(cells) <= self.width
        return _is_marked(cells) and not label

    def _share_recurring(self, cells: list[str]) -> float:
        """The share of a row's words that their columns hold again, as they do a category.

        Where there are numeric columns, only the words in those count.
        """
        others = [other for _, other in self.head[-_ROWS_EXAMINED:] if other != cells]
        words = [
            (k, cell)
            for k, cell in enumerate(cells[:50])
            if is_word(cell) and (k in self.numeric if self.numeric else not CLOCK.match(cell))
        ]
        again = sum(sum(other[k : k + 1] == [cell] for other in others) > 1 for k, cell in words)
        return again / max(len(words), 1)

    def _could_be_data(self, cells: list[str], under_header: bool) -> bool:
        """Whether a row near the top is data, perhaps faulty, and not a title, setting or unit."""
        # A setting begins with a key, such as "Range=", or "Gain" where the time should be.
        key = cells[0].endswith(("=", ":")) or (self.timed and not re.search(r"\d", cells[0]))
        if self._is_comment(cells) or (key and not self.labelled and is_word(cells[0])):
            return False
        measured = self._measured(cells)
        numbers = sum(map(is_number, measured))
        words = sum(map(is_word, measured))
        if not under_header and numbers >= max(words, 1):
            return 2 * numbers >= len(self.numeric) or not any(map(is_word, cells))
        if not under_header:
            return len(cells) >= self.width - 1 and self._share_recurring(cells) > 0.5
        if CLOCK.match(cells[0]) or not self.numeric:
            return True
        if any(measured) and words >= numbers and all(map(_UNIT.fullmatch, measured)):
            return False
        if numbers or not words:
            return words < max(numbers, 1) or len(cells) >= self.width
        return self._share_recurring(cells) >= 0.5

    def _could_name(self, cells: list[str]) -> bool:
        named = sum(map(bool, self._measured(cells)))
        count = len(self.numeric)
        wide = len(cells) >= (self.width - 1 if count else self.width)
        return wide and named >= max(count - 1, min(count, 2))

    def _first_data(self, after: int | None) -> tuple[int, bool]:
        """The first row of data below the header `after`, or in all; and if names came before."""
        under_header = after is not None
        first = None
        for index in range(0 if after is None else after + 1, len(self.head)):
            cells = self.head[index][1]
            if self._could_be_data(cells, under_header):
                first = index if first is None else first
                complete = sum(map(is_number, self._measured(cells))) == len(self.numeric)
                if after is not None or (complete and len(cells) >= self.width - 1):
                    break
            elif self._could_name(cells) and not _is_marked(cells):
                under_header = True
                if any(map(is_word, self._measured(cells))) or not self.numeric:
                    first = None  # so what looked like data was a setting
        if first is None:
            raise self._empty()
        return first, under_header

    def _is_header_of_numbers(self, index: int) -> bool:
        """Whether a first row of numbers names the columns, as years or wavelengths do.

        Two signs of that decide it. With one, it is read as data, with a warning.
        """
        line, cells = self.head[index]
        columns = [k for k in self.numeric if k < len(cells) and is_number(cells[k])][:64]
        rows = [row for _, row in self.head[index : index + 200] if len(row) >= len(cells)]
        table = np.array([[value_of(row[k]) for k in columns] for row in rows])
        table = table[np.isfinite(table).all(axis=1)]
        worded = any(map(is_word, self._measured(cells))) or not cells[0]
        if len(table) < 2 or len(set(table[0])) < max(len(columns), 2 - worded):
            return False
        values = table[0]
        rest = table[1:]
        steps = np.diff(table)
        ordered = np.abs(np.sign(steps).sum(axis=1)) == len(columns) - 1
        # By chance, eight values are in order once in 20,000 rows. Fewer must be evenly spaced.
        regular = ordered & (
            np.isclose(steps, steps[:, :1], 1e-3).all(axis=1) | (len(columns) >= 8)
        )
        whole = all(cells[k].isdecimal() for k in columns)
        far = np.mean(np.abs(values - np.median(rest, axis=0)) > 1.5 * np.ptp(rest, axis=0)) > 0.5
        counting = values.tolist() == list(range(len(columns)))  # as pandas names columns
        signs = [
            whole and (rest % 1 != 0).mean() > 0.6,
            len(rest) >= 10 and far and (whole or ordered[0]),
            len(rest) >= 10 and len(columns) > 2 and regular[0] and regular[1:].mean() < 0.01,
        ]
        # Long runs and years are signs enough on their own.
        strong = len(columns) > 2 and (counting or (signs[2] and (columns[3:] or steps[0, 0] == 1)))
        taken = f"The numbers on line {line} of {self.path.name} were taken for"
        if strong or sum(signs) + worded + counting > 1:
            self.notes.append(f"{taken} a header; --header-row 0 reads them as data.")
            return True
        if any(signs):
            warn(f"{taken} data. If that is wrong, give --header-row {line}.")
        return False

    def _guess_header(self) -> tuple[int | None, int]:
        """The positions of the header and of the first row of data."""
        start, under_header = self._first_data(None)
        if not under_header and self._is_header_of_numbers(start):
            return start, self._first_data(start)[0]
        rows = [cells for _, cells in self.head[:start]]
        # Between spaces, any sentence has many cells.
        widest = self.width if self.separator == " " else np.inf
        fitting = [k for k, c in enumerate(rows) if len(c) - c[0].endswith("=") <= widest]
        names = {k: _count_names(rows[k]) for k in fitting if self._could_name(rows[k])}
        naming = [k for k in names if 2 * names[k] > sum(map(bool, rows[k]))]
        index = naming[-1] if naming else max(reversed(names), key=names.__getitem__, default=None)
        if index is None:
            last = rows[-1] if rows and not re.search("^[#%]|[=:]$", rows[-1][0]) else []
            if len(last) > 1 and (all(map(is_word, last)) or len(last) > widest):
                raise self._mismatch(self.head[start - 1])
        elif names.get(index - 1) == self.width > 2 and not _is_marked(rows[index - 1]):
            warn(
                f"Line {self.head[index][0]} of {self.path.name} was taken for the header, though "
                "the line above could be. Say which with --header-row."
            )
        return index, start

    def _given(self, line: int) -> tuple[int | None, int]:
        """As `_guess_header`, for the line that the user gave."""
        lines = list(dict(self.head))
        if line == 0:
            full = (len(c) >= self.width and not self._is_comment(c) for _, c in self.head)
            return None, int(np.argmax(list(full)))
        if line not in lines[:-1]:
            raise InputError(
                f"--header-row is {line}, but that line of {self.path} is blank or has no data "
                "below it. Lines count from 1."
            )
        return lines.index(line), self._first_data(lines.index(line))[0]

    def _heading(self, index: int) -> list[list[str]]:
        """The header as written, with a cell over each column, and the rows of units below it."""
        first, *rest = header = self.head[index][1]
        if first.endswith("="):  # a key, which is no column's name
            header = [*[""] * (self.width - len(rest)), *rest]
        elif len(header) == self.width - 1:  # as R writes it, with no cell over the rows' names
            if 0 in self.numeric and not (self.timed and self.head[-1][1][0].isdecimal()):
                raise self._mismatch(self.head[index])
            header = ["", *header]
        elif len(first) > 1 and re.match("#|%" if self.separator == " " else "#|% ", first):
            header = [first.lstrip("#% "), *rest]  # as NumPy writes it; "#" and "%CO2" are names
        below = [cells for _, cells in self.head[index + 1 : self.start]]
        return [header, *(cells for cells in below if len(cells) > 1 and not _is_marked(cells))]

    def _is_footnote(self, cells: list[str]) -> bool:
        """Not a row of the table's width, nor a label with a number, which may be faulty data."""
        if any(map(is_number, cells)):
            return is_word(cells[0]) and 0 in self.numeric and 2 * len(cells) <= self.width
        worded = all(map(is_word, filter(None, cells))) and not (self.labelled and len(cells) > 1)
        return worded and len(cells) < self.width

    def _footer_length(self, rows: list[Row]) -> int:
        """How many of the last rows are totals and footnotes."""
        labels = [next(filter(None, cells)) for _, cells in rows[-_ROWS_EXAMINED:]][::-1]
        count = 0
        summaries = []
        for label, (_, cells) in zip(labels[:_MOST_FOOTNOTES], rows[:0:-1], strict=False):
            above = labels[count:_MOST_FOOTNOTES]
            between = "max" in labels[:count] and ("count" in above or "min" in above)
            summary = labels.count(label) == 1 and _FOOTER_LABEL.fullmatch(label)
            if self.numeric and (summary or (between and _DESCRIBE_LABEL.fullmatch(label))):
                summaries.append(count)
            elif CLOCK.match(label) or not self._is_footnote(cells):
                break
            count += 1
        lone = labels[summaries[0]] if len(summaries) == 1 and self.labelled else ""
        if not re.fullmatch(SUMMARY_OR_NAME, lone.lower()):
            return count
        warn(
            f"The row of {self.path.name} that is labelled like a summary, {lone!r}, may be a "
            "name, and was read as data. If it does sum up the rows above, delete it."
        )
        return summaries[0]

    def _is_remark(self, row: Row, above: dict[str, list[str]]) -> bool:
        """Whether a row among the data is a comment, or begins like one from `above` the data.

        An instrument that is restarted writes its heading again, which must say the same.
        """
        line, cells = row
        if cells[0] in above and self.numeric:
            is_header = self.heading and above[cells[0]][-1] == self.heading[0][-1]
            renamed = is_header and all(map(is_word, cells))
            if renamed or stated_rate(" ".join(cells)) not in (None, self.rate):
                raise InputError(
                    f"Line {line} of {self.path} begins a block with other columns or another "
                    "rate. Save each block as a file of its own."
                )
        alone = len(cells) == 1 < self.width and _REMARK.match(cells[0]) and is_word(cells[0])
        return self._is_comment(cells) or (not self.labelled and (alone or cells[0] in above))

    def body(self, rows: list[Row]) -> list[Row]:
        """Of all the file's rows, the data: without comments, repeated headers and the footer."""
        above = [cells for _, cells in self.head[: self.start] if any(map(is_word, cells))]
        by_key = {cells[0]: cells for cells in above if is_word(cells[0])}
        rows = rows[self.start :]
        stop = len(rows) - self._footer_length(rows)
        body = []
        skipped = rows[stop:]
        for row in rows[:stop]:
            line, cells = row
            if cells in above or self._is_remark(row, by_key):
                skipped.append(row)
                continue
            if len(cells) > self.width:  # a comment after the values becomes one more column
                comment = " ".join(cells[self.width :]).strip()
                sound = self.width - 1 in self.numeric and not is_word(cells[self.width - 1])
                worded = len(cells) < self.width + 20 and is_word(cells[-1])
                if not (comment[0] == "#" or (worded and (sound or not self.header))):
                    raise self._mismatch(row)
                row = line, [*cells[: self.width], comment]
            body.append(row)
        if not body:
            raise self._empty()
        self.note_skipped(skipped, "headers, comments or totals")
        return body


def _column_names(heading: list[list[str]]) -> list[str]:
    """The header's names, with any unit of time from the rows below, since that sets the rate."""
    header = [unguard_cell(" ".join(cell.split())) for cell in heading[0]]
    for units in heading[1:2]:
        for k, (name, unit) in enumerate(zip(header, units, strict=False)):
            if seconds_in(unit) and plain_name(unit).isalpha() and not seconds_in(name):
                header[k] = f"{name} ({unit.strip('()[]')})"
    return header
