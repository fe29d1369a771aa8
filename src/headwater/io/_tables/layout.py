"""Find the table in a grid of cells: what lies above it, its header, and remarks among its rows.

The rules know no program by name. Most rows that hold numbers have one shape, and the data begin at
the first row of that shape. The header is the nearest row above that holds names rather than units.
A row that could be faulty data is read as data, so that its bad cell is reported.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.missing import is_missing
from headwater.core.text import plain_name, unguard_cell
from headwater.core.validation import MAX_CHANNELS, check_shape
from headwater.io._clock import CLOCK, seconds_in, stated_rate
from headwater.io._numbers import FAULT, is_number, is_word, unit_after, value_of
from headwater.io.columns import TRANSPOSE_HINT

Row = tuple[int, list[str]]  # a line number, and its cells without blanks around or after them

_UNIT = re.compile(
    r"[(\[].*[)\]]|[nµμumck]?(?:V|s|A|Hz|g|T|m|Pa|N|Nm|W|J|L|S|mol|Ω)|[\w°%^]+/[\w^²³/]+|°[CF]?|%|1|-|"
    r"(?i:\w*(?:volt|sec|second|meter|metre|ohm)s?|deg\w*(?: ?[cf])?|a\.u\.|mmHg|[br]pm|ppm|dB|bar"
    r"|counts|min|rad|years)"
)
# Patterns for the label of a row that sums up others. The second could also name a sample.
SUMMARY = (
    r"(?:grand |sub-? ?|zwischen|gesamt)?(?:total[es]?|sum|summe|ergebnis)|gesamt|mean|average|avg"
    r"|mittelwert|median|std|stdev|variance|minimum|maximum"
)
SUMMARY_OR_NAME = r"sd|sem|var|min|max|count|all"
_FOOTER_LABEL = re.compile(rf"(?i)(?:{SUMMARY}|(?P<also_a_name>{SUMMARY_OR_NAME}))[.:]?")
_INTEGER = re.compile(r"[+-]?[0-9]{1,15}")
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


def on_lines(numbers: Sequence[int]) -> str:
    """'line 3', 'lines 3 and 7'."""
    return f"line{'s' if len(numbers) > 1 else ''} {listing(numbers, 6)}"


def _is_marked(cells: list[str]) -> bool:
    """Whether a row begins as comments do. Errors such as #DIV/0! are cells."""
    return cells[0][:1] in ("#", "%") and not FAULT.fullmatch(cells[0]) and not is_missing(cells[0])


def _count_names(cells: list[str]) -> int:
    """How many different cells could name a column, unlike units, quantities and dates."""
    return sum(
        is_word(cell) and not (_UNIT.fullmatch(cell) or unit_after(cell) or CLOCK.match(cell))
        for cell in set(cells)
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
    spaced : bool
        Whether nothing but spaces part the cells.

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
    doubtful_footer : bool
        Whether `body` kept a last row with a label such as Max.
    """

    width: int

    def __init__(
        self, rows: Iterable[Row], path: Path, header_row: int | None, spaced: bool
    ) -> None:
        self.path, self.notes, self.doubtful_footer = path, list[str](), False
        self._find_shape(rows, header_row or 0)
        if header_row is None:
            header_at, self.start = self._guess_header(spaced)
        else:
            header_at, self.start = self._given_header(header_row)
        self.heading = [] if header_at is None else self._heading(header_at, spaced)
        self.header = _column_names(self.heading) if self.heading else None
        self.width = max(self.width, len(self.header or ()))
        above = self.head[: self.start]
        self.rate = next(filter(None, (stated_rate(" ".join(cells)) for _, cells in above)), None)
        skipped = [line for k, (line, _) in enumerate(above) if k != header_at]
        if skipped:
            self.notes.append(f"Skipped {on_lines(skipped)} of {path.name}, above the data.")

    def _find_shape(self, rows: Iterable[Row], header_line: int) -> None:
        """Find the width and the numeric columns of rows that are surely data."""
        self.head: list[Row] = []
        numbered, marked = list[list[str]](), list[list[str]]()
        for line, cells in rows:
            self.head.append((line, cells))
            if line > header_line and any(map(is_number, cells)):
                (marked if _is_marked(cells) else numbered).append(cells)
            if len(numbered) == _ROWS_EXAMINED:
                break
        usual = marked if len(numbered) < 2 < len(marked) else numbered  # labels such as #12
        divided = [cells for _, cells in self.head if len(cells) > 1 and not _is_marked(cells)]
        if len(divided) > max(10 * len(usual), 2):
            usual = divided  # a table of words
        if not usual:
            raise InputError(
                f"{self.path} holds no rows of data. Check that it is the right file; a text "
                "table may need --delimiter or --encoding."
            )
        sample = usual[len(usual) // 2 :][: max(_CELLS_EXAMINED // len(usual[-1]), 3)]
        self.width = Counter(map(len, sample)).most_common(1)[0][0]
        if self.width > MAX_CHANNELS:
            check_shape(len(self.head), self.width, TRANSPOSE_HINT)
        self.numeric = [
            k
            for k in range(self.width)
            if 2 * sum(k < len(cells) and is_number(cells[k]) for cells in sample) > len(sample)
        ]
        first = [cells[0] for cells in sample]
        steps = np.diff([value_of(cell) for cell in first])
        # The first column holds times or row numbers, or else perhaps the rows' labels.
        self.timed = bool(CLOCK.match(first[0])) or (steps > 0).sum() > 0.9 * max(len(steps), 10)
        self.labelled = not self.timed and 0 not in self.numeric and any(first)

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
        """Not if the mark begins a label, as in #12, with a number beside it."""
        label = self.labelled and cells[0][1:2] != " " and len(cells) <= self.width
        return _is_marked(cells) and not (label and any(map(is_number, self._measured(cells))))

    def _is_setting(self, cells: list[str]) -> bool:
        """Whether a row begins with a key, as "Range=" or "Gain" where the time should be."""
        key = cells[0].endswith(("=", ":")) or (self.timed and not re.search(r"\d", cells[0]))
        return key and not self.labelled and is_word(cells[0])

    def _share_recurring(self, index: int) -> float:
        """The share of a row's words that their columns hold again, as they do a category."""
        cells = self.head[index][1]
        below = [other for _, other in self.head[-_ROWS_EXAMINED:] if other != cells]
        words = [(k, cell) for k, cell in enumerate(cells[:50]) if is_word(cell)]
        again = sum(sum(other[k : k + 1] == [cell] for other in below) > 1 for k, cell in words)
        return again / max(len(words), 1)

    def _could_be_data(self, index: int, under_header: bool) -> bool:
        cells = self.head[index][1]
        if self._is_comment(cells) or self._is_setting(cells):
            return False
        measured = self._measured(cells)
        numbers, words = sum(map(is_number, measured)), sum(map(is_word, measured))
        if under_header and all(map(_UNIT.fullmatch, cells[self.labelled :])) and words >= numbers:
            return not any(measured) and self.labelled
        if under_header and (numbers or not words) and self.numeric:
            return not words or len(cells) >= self.width
        if numbers and numbers >= words:
            return 2 * numbers >= len(self.numeric) or not any(map(is_word, cells))
        if self.timed or len(cells) < self.width - 1:
            return under_header and bool(CLOCK.match(cells[0]))
        if under_header:
            return not self.numeric or self._share_recurring(index) >= 0.5
        return self._share_recurring(index) > 0.5

    def _could_name(self, cells: list[str]) -> bool:
        named, count = sum(map(bool, self._measured(cells))), len(self.numeric)
        wide = len(cells) >= (self.width - 1 if count else self.width)
        return wide and named >= max(count - 1, min(count, 2))

    def _first_data(self, after: int | None) -> tuple[int, bool]:
        """The first row of data below the header `after`, or in all; and if names came before."""
        under_header, first = after is not None, None
        for index in range(0 if after is None else after + 1, len(self.head)):
            cells = self.head[index][1]
            if self._could_be_data(index, under_header):
                first = index if first is None else first
                complete = sum(map(is_number, self._measured(cells))) == len(self.numeric)
                if after is not None or (complete and len(cells) >= self.width - 1):
                    break
            elif self._could_name(cells) and not _is_marked(cells):
                under_header, first = True, None  # so what looked like data was a setting
        if first is None:
            raise InputError(f"{self.path} has a header but no rows of data.")
        return first, under_header

    def _is_header_of_numbers(self, index: int) -> bool:
        """Whether a first row of numbers names the columns, as years or wavelengths do.

        Two signs of that decide it. One sign gives a warning of how the row was read.
        """
        line, cells = self.head[index]
        columns = [k for k in self.numeric if k < len(cells) and is_number(cells[k])][:64]
        below = [row for _, row in self.head[index + 1 : index + 200] if len(row) >= len(cells)]
        table = np.array([[value_of(row[k]) for k in columns] for row in (cells, *below)])
        table = table[np.isfinite(table).all(axis=1)]
        if not columns or len(table) < 2 or len(set(table[0])) < len(columns):
            return False
        values, rest, steps = table[0], table[1:], np.diff(table)
        ordered = (steps > 0).all(axis=1) | (steps < 0).all(axis=1)
        even = np.isclose(steps, steps[:, :1], rtol=1e-3, atol=0).all(axis=1)
        whole = all(_INTEGER.fullmatch(cells[k]) for k in columns) and values.min() >= 0
        outside = np.maximum(rest.min(axis=0) - values, values - rest.max(axis=0))
        worded = any(map(is_word, self._measured(cells))) or not cells[0]
        many = len(columns) > 1 and len(rest) >= 10
        counting = len(columns) > 1 and values.tolist() == list(range(len(columns)))
        spaced_evenly = many and len(columns) > 2 and even[0] and even[1:].mean() < 0.01
        # By chance, eight values are in order once in 20,000 rows.
        in_order = many and len(columns) >= 8 and ordered[0] and not ordered[1:].any()
        signs = [
            worded,
            whole and (worded or len(columns) > 1) and (rest % 1 != 0).mean() > 0.6,
            (worded or many) and (whole or ordered[0]) and (outside > np.ptp(rest, 0)).mean() > 0.5,
            spaced_evenly or in_order or (counting and len(columns) > 2),
        ]
        signs.append(counting and any(signs[:3]))
        header = sum(signs) > 1 or bool(signs[3] and (counting or len(columns) > 3))
        taken = f"The numbers on line {line} of {self.path.name} were taken for"
        if sum(signs) > 1:
            self.notes.append(f"{taken} a header.")
        elif any(signs[1:]):
            kind, other = ("a header", 0) if header else ("data", line)
            warn(f"{taken} {kind}. If that is wrong, give --header-row {other}.")
        return header

    def _guess_header(self, spaced: bool) -> tuple[int | None, int]:
        """The positions of the header and of the first row of data."""
        start, under_header = self._first_data(None)
        if not under_header and self._is_header_of_numbers(start):
            return start, self._first_data(start)[0]
        rows = [cells for _, cells in self.head[:start]]
        # Between spaces, any sentence has many cells.
        prose = [spaced and len(cells) - cells[0].endswith("=") > self.width for cells in rows]
        names = {
            k: _count_names(cells)
            for k, cells in enumerate(rows)
            if self._could_name(cells) and not (prose[k] and _is_marked(cells))
        }
        naming = [k for k in names if 2 * names[k] > sum(map(bool, rows[k]))]
        index = naming[-1] if naming else max(reversed(names), key=names.__getitem__, default=None)
        if index is None:
            last = rows[-1] if rows and not re.search("^[#%]|[=:]$", rows[-1][0]) else []
            if len(last) > 1 and all(map(is_word, last)):  # names, but too few of them
                raise self._mismatch(self.head[start - 1])
        elif prose[index]:
            raise self._mismatch(self.head[index])
        elif names.get(index - 1, 0) == self.width > 2 and not _is_marked(rows[index - 1]):
            warn(
                f"Line {self.head[index][0]} of {self.path.name} was taken for the header, though "
                "the line above could be. Say which with --header-row."
            )
        return index, start

    def _given_header(self, line: int) -> tuple[int | None, int]:
        """As `_guess_header`, for the line that the user gave."""
        lines = [number for number, _ in self.head]
        if line == 0:
            full = (len(c) >= self.width and not self._is_comment(c) for _, c in self.head)
            return None, int(np.argmax(list(full)))
        if line not in lines[:-1]:
            raise InputError(
                f"--header-row is {line}, but that line of {self.path} is blank or has no data "
                "below it. Lines count from 1."
            )
        return lines.index(line), self._first_data(lines.index(line))[0]

    def _heading(self, index: int, spaced: bool) -> list[list[str]]:
        """The header as written, with a cell over each column, and the rows of units below it."""
        first, *rest = header = self.head[index][1]
        if first.endswith("="):  # a key, which is no column's name
            header = [*[""] * (self.width - len(rest)), *rest]
        elif len(header) == self.width - 1:  # as R writes it, with no cell over the rows' names
            if 0 in self.numeric and not self.timed:
                raise self._mismatch(self.head[index])
            header = ["", *header]
        elif len(first) > 1 and re.match("#|%" if spaced else "#|% ", first):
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
        labels = Counter(next(filter(None, cells)) for _, cells in rows)
        count, summaries = 0, []
        for _, cells in rows[:0:-1][:_MOST_FOOTNOTES]:
            label = next(filter(None, cells))
            summary = _FOOTER_LABEL.fullmatch(label) if labels[label] == 1 else None
            if summary and self.numeric:
                summaries.append((count, summary))
            elif CLOCK.match(cells[0]) or not self._is_footnote(cells):
                break
            count += 1
        # A lone "Max" may be a person. If it does sum up the other rows, its values will show that.
        if len(summaries) == 1 and summaries[0][1]["also_a_name"] and self.labelled:
            self.doubtful_footer = True
            return summaries[0][0]
        return count

    def _is_remark(self, row: Row, above: dict[str, list[str]]) -> bool:
        """Whether a row among the data is a comment, or repeats one from `above` the data.

        An instrument that is restarted writes its heading again, which must say the same.
        """
        line, cells = row
        earlier = above.get(cells[0])
        if earlier and cells[0] and not is_number(cells[0]) and cells != earlier:
            is_header = self.heading and earlier[1:] == self.heading[0][-len(earlier) + 1 :]
            rate = stated_rate(" ".join(cells))
            if (is_header and all(map(is_word, cells))) or (rate and rate != self.rate):
                raise InputError(
                    f"Line {line} of {self.path} begins a block with other columns or another rate "
                    f"({' '.join(cells)[:60]!r}). Save each block as a file of its own."
                )
            return not self.labelled
        alone = len(cells) == 1 < self.width and not self.labelled and not CLOCK.match(cells[0])
        return cells == earlier or self._is_comment(cells) or (alone and is_word(cells[0]))

    def body(self, rows: list[Row]) -> list[Row]:
        """Of all the file's rows, the data: without comments, repeated headers and the footer."""
        above = [cells for _, cells in self.head[: self.start] if any(map(is_word, cells))]
        by_key, rows = {cells[0]: cells for cells in above}, rows[self.start :]
        stop = len(rows) - self._footer_length(rows)
        body, skipped = [], [line for line, _ in rows[stop:]]
        for line, cells in rows[:stop]:
            if cells in above or self._is_remark((line, cells), by_key):
                skipped.append(line)
                continue
            if len(cells) > self.width:  # a comment after the values becomes one more column
                comment = " ".join(cells[self.width :]).strip()
                sound = self.width - 1 in self.numeric and not is_word(cells[self.width - 1])
                worded = len(cells) < self.width + 20 and is_word(cells[-1])
                if not (comment[0] == "#" or (worded and (sound or not self.header))):
                    raise self._mismatch((line, cells))
                cells = [*cells[: self.width], comment]
            body.append((line, cells))
        if skipped:
            where = f"{on_lines(sorted(skipped))} of {self.path.name}"
            self.notes.append(f"Skipped {where}: headers, comments or totals.")
        return body


def _column_names(heading: list[list[str]]) -> list[str]:
    """The header's names, with any unit of time from the rows below, since that sets the rate."""
    header = [unguard_cell(" ".join(cell.split())) for cell in heading[0]]
    for units in heading[1:]:
        for k, (name, unit) in enumerate(zip(header, units, strict=False)):
            if seconds_in(unit) and len(plain_name(unit).split()) == 1 and not seconds_in(name):
                header[k] = f"{name} ({unit.strip('()[]')})"
    return header
